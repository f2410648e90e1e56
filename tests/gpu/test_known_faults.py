"""The known faults of tests/test_known_faults.py, with results brought to the host."""

import textwrap

import pytest

from staticgraph.backends.cupy.executable import CupyExecutable
from tests import test_known_faults as known

# CUDA does not survive a fork. test_executor.py checks that the child is told so.
globals().update({name: test for name, test in vars(known).items() if name.startswith("test_") and "fork" not in name})


@pytest.fixture(autouse=True)
def on_the_host(monkeypatch):
    def run_here(source, backend):
        exec(textwrap.dedent(source), {**vars(known), "backend": backend})

    run = CupyExecutable.run
    monkeypatch.setattr(CupyExecutable, "run", lambda *args: [result.get() for result in run(*args)])
    monkeypatch.setattr(known, "run_isolated", run_here)
