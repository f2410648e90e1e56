"""From a call of a Python function to a tape, and to the guards under which the tape holds."""
