"""Choosing an algorithm and blocks for each convolution pass, and filling in the tables that its driver reads."""
