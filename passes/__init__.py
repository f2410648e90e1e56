"""From a graph to a program. The header of each pass says what it guarantees, and pipeline.py has their order.

All passes leave their argument alone, walk the graph in loops and take near-linear time. None depends on hashing or
addresses, so the same graph gives the same program, and the same C, in every process.
"""
