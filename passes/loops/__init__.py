"""Passes on loops: what they compute, what runs outside them, and how threads and memory share them."""
