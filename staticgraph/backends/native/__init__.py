"""The default executor: prints C for a program, compiles it, and runs the step in one foreign call."""
