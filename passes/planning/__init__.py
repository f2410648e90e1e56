"""Passes from a graph of primitives to kernels over one arena."""
