"""The measurements behind the figures in the docs. `python -m examples.benchmarks` lists them."""
