"""A step as plain data, and the code that a saved function takes along."""
