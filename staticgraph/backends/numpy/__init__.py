"""The NumPy executor, which needs no compiler."""
