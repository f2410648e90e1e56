"""Ctrl-C ends a native loop that would run for years, and no update is applied."""

import sys

import pytest

from tests.runtime.models import run_python

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a timer that signals")

PROGRAM = """
import faulthandler, signal, numpy as np, staticgraph as sg, staticgraph.functions as F
faulthandler.dump_traceback_later(100, exit=True)

def halved(x):
    return sg.while_loop(lambda v: F.max(v) > 1e-3, lambda v: v / 2, x, max_steps=10**18)

def in_partitions(x):
    rows = F.broadcast_to(x, (64, 64))
    return sg.cond(x > 9, lambda: F.sum(sg.scan(lambda h, _: (F.sin(h), None), rows, length=10**15)[0]), lambda: x)

def on_a_worker(x):
    # The caller's own steps end at once, and it waits for the other thread.
    rows = F.where(F.arange(64)[:, None] == 63, x, np.zeros((64, 64), "f4"))
    return F.sum(sg.scan(lambda _, row: (None, halved(row)), None, rows)[1])

x, count = sg.input("x", ()), sg.state(np.zeros(3, "f4"))
step = sg.compile([x], {loop}(x), updates={{count: count + 1}}, backend="native", threads=2)
step(1.0)
seen = []

def third_time(number, frame):
    seen.append(count.value.tolist())
    if len(seen) == 3:
        raise KeyboardInterrupt("from the handler")
    signal.setitimer(signal.ITIMER_REAL, 0.02)

signal.signal(signal.SIGALRM, third_time)
signal.setitimer(signal.ITIMER_REAL, 0.05)
try:
    step(float("inf"))
except KeyboardInterrupt as error:
    print(error, seen == [[1, 1, 1]] * 3, count.value)
step(1.0)
print(count.value)
"""


@pytest.mark.parametrize("loop", ["halved", "in_partitions", "on_a_worker"])
def test_a_handler_runs_during_the_loop_and_ends_it_by_raising(loop):
    done = run_python(PROGRAM.format(loop=loop))
    assert done.stdout.splitlines() == ["from the handler True [1. 1. 1.]", "[2. 2. 2.]"], done.stderr
