"""The GPU executor. Only device.py and cublas.py need a GPU; the rest plans and prints without one."""
