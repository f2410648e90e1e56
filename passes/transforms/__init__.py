"""Passes that users call, and that add more graph."""
