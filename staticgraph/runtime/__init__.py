"""Running a step: its arguments, its state, its plans, and which calls may overlap."""
