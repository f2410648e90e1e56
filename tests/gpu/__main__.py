"""Runs the vectors, the random graphs, the workloads and the promises of a call on a real GPU.

python -m tests.gpu [--graphs N] [--emulate] [pytest's options]

Run it also under ``compute-sanitizer --report-api-errors no``, with ``--graphs 10``.
"""

import argparse
import os
import sys
from pathlib import Path

import pytest

import staticgraph as sg
from staticgraph.backends import backend_module
from staticgraph.backends.options import CompileOptions

SUBJECTS = ("agreement", "promises", "kernels", "executor", "library", "loops", "transformers")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu", description=__doc__.splitlines()[0])
    parser.add_argument("--graphs", type=int, default=100, help="how many random graphs (default: %(default)s)")
    parser.add_argument("--emulate", action="store_true", help="run the same on the CPU, through the shim")
    options, others = parser.parse_known_args()
    try:
        if not options.emulate:
            backend_module("cupy").open_backend(CompileOptions())
    except sg.BackendError as error:
        return str(error)
    os.environ["STATICGRAPH_TEST_DEVICE"] = "shim" if options.emulate else "gpu"
    os.environ["STATICGRAPH_TEST_GRAPHS"] = str(options.graphs)
    return pytest.main(["-q", *(str(Path(__file__).with_name(f"test_{name}.py")) for name in SUBJECTS), *others])


if __name__ == "__main__":
    sys.exit(main())
