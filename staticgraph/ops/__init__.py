"""Operators. The shape rule, NumPy reference and gradient of each stand together."""
