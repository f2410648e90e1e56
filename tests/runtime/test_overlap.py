"""Calls from several threads, calls from inside a CustomOp, and calls that are cut short."""

import itertools
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import staticgraph as sg
import staticgraph.functions as F
from staticgraph.backends.native import library
from tests.runtime.models import run_python

PATIENCE = 30  # Seconds. It only ends a deadlock.
X = sg.input("x", (3,))
ONES = np.ones(3, "f4")


def together(*jobs):
    with ThreadPoolExecutor(len(jobs)) as pool:
        return [future.result(PATIENCE) for future in [pool.submit(job) for job in jobs]]


def meeting(barrier, then=lambda array: array):
    def meet(array):
        barrier.wait(PATIENCE)
        return then(array)

    return sg.CustomOp(meet)


def test_calls_that_only_read_the_same_state_are_in_their_steps_together(backend):
    w, barrier, counts = sg.parameter(2 * ONES), threading.Barrier(2), [sg.state(0), sg.state(0)]
    steps = [sg.compile([X], meeting(barrier)(X * w), updates={c: c + 1}, backend=backend) for c in counts]
    assert_array_equal(together(*(lambda step=step: step(ONES) for step in steps)), [2 * ONES] * 2)


def test_a_compile_blocks_no_other_call_even_of_the_same_function(monkeypatch):
    x, count, barrier = sg.input("x", ("n", "m")), sg.state(0), threading.Barrier(2)
    step = sg.compile([x], F.sum(x * 1.2345, 0), updates={count: count + 1}, backend="native")
    step(np.ones((2, 2)))
    compile_units = library._compile

    def slow_compile(*args):
        barrier.wait(PATIENCE), barrier.wait(PATIENCE)
        return compile_units(*args)

    def meanwhile():
        barrier.wait(PATIENCE)
        step(np.ones((2, 2)))
        seen = count.value
        barrier.wait(PATIENCE)
        return seen

    monkeypatch.setattr(library, "find", lambda *args: {})
    monkeypatch.setattr(library, "_compile", slow_compile)
    assert together(lambda: step(np.ones((3, 77))), meanwhile)[1] == 2 and count.value == 3


def test_trainers_and_readers_share_the_pool_and_see_whole_steps():
    """``./dev sanitize`` runs this under ThreadSanitizer."""
    size, x = 256, sg.input("x", (64, 256))
    ones = np.ones(x.shape, "f4")
    a, b, own = (sg.state(np.zeros((size, size), "f4")) for _ in range(3))
    options = {"backend": "native", "threads": 2}
    trainers = [sg.compile([x], F.sum(x @ a), updates={a: a + 1, b: b - 1}, **options) for _ in range(2)]
    readers = [sg.compile([x], [x @ a, x @ (b * 2)], **options) for _ in range(2)]
    apart = sg.compile([x], x @ own, updates={own: own + 1}, **options)

    def read(reader):
        for _ in range(40):
            up, down = reader(ones)
            assert np.ptp(up) == 0 and (down == -2 * up).all()

    def train_apart():
        for step in range(80):
            assert (apart(ones) == size * step).all()

    jobs = [lambda step=step: [step(ones) for _ in range(40)] for step in trainers]
    together(*jobs, *(lambda reader=reader: read(reader) for reader in readers), train_apart)
    assert (a.value == 80).all() and (b.value == -80).all()


def test_a_custom_op_calls_a_function_that_reads_what_the_step_updates(backend):
    w, calls = sg.state(ONES), sg.state(0)
    inner = sg.compile([X], X * (w * w), updates={calls: calls + 1}, backend=backend)
    outer = sg.compile([X], sg.CustomOp(inner)(X), updates={w: w + 1}, backend=backend)
    assert [outer(ONES)[0] for _ in range(3)] == [1, 4, 9] and inner(ONES)[0] == 16 and calls.value == 4


def test_a_custom_op_cannot_update_what_the_step_updates(backend):
    count = sg.state(0)
    inner = sg.compile([X], X, updates={count: count + 1}, backend=backend)
    outer = sg.compile([X], sg.CustomOp(inner)(X), updates={count: count + 1}, backend=backend)
    with pytest.raises(sg.BackendError, match="cannot write state"):
        outer(ONES)
    assert count.value == 0


def test_custom_ops_that_read_each_others_state_do_not_deadlock(backend):
    states, barrier = [sg.state(ONES), sg.state(2 * ONES)], threading.Barrier(2)
    steps = [
        sg.compile([X], [], updates={own: own + meeting(barrier, lambda _, s=other: s.value)(X)}, backend=backend)
        for own, other in (states, states[::-1])
    ]
    together(*(lambda step=step: step(ONES) for step in steps))
    assert [state.value[0] for state in states] in ([3, 5], [4, 3])


def signalled_at(event, call):
    """Press Ctrl-C at one of the places where Python handles signals. False if the call ends before it."""
    events = itertools.count()

    def profile(frame, kind, argument):
        if kind in ("call", "c_return") and next(events) == event:
            signal.raise_signal(signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        sys.setprofile(profile)
        call()
        sys.setprofile(None)
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
        restored = signal.signal(signal.SIGINT, handler) is signal.default_int_handler
        assert restored
    return False


@pytest.mark.parametrize("options", [{}, {"optimize": False}, {"check_numerics": True}])
def test_ctrl_c_anywhere_applies_the_whole_step_or_none_of_it(backend, options):
    first, second = sg.state(np.zeros(2, "f4")), sg.state(np.zeros(3, "f4"))
    step = sg.compile([], [], updates={first: first + 1, second: second + 1}, backend=backend, **options)
    hoisting = sg.compile([X], X * F.exp(second * 0) * F.sqrt(second * second), backend=backend)
    step()
    for event in itertools.count():
        stopped = signalled_at(event, step)
        assert first.value[0] == second.value[0] == hoisting(ONES)[0]
        if not stopped:
            break
    assert event > 5 and together(step) == [[]]


CALL_WITHOUT_MEMORY = """if True:
    import resource, sys, numpy as np, staticgraph as sg
    x, calls = sg.input("x", (4096,)), sg.state(np.zeros((), "f4"))
    step = sg.compile([x], x[:, None] * x, updates={calls: calls + 1}, threads=1, backend=sys.argv[1])
    ones = np.ones(4096, "f4")
    step(ones) if sys.argv[2] == "results" else step.plan()
    before, limits = calls.value, resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (1, limits[1]))
    try:
        step(ones)
    except sg.MemoryLimitError as error:
        resource.setrlimit(resource.RLIMIT_AS, limits)
        print(sys.argv[2] in str(error), int(calls.value - before))
        print(step(ones).sum() == 4096**2, int(calls.value - before))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
@pytest.mark.parametrize("what", ["arena", "results"])
def test_a_call_without_memory_changes_no_state_and_can_be_repeated(backend, what):
    done = run_python(CALL_WITHOUT_MEMORY, backend, what)
    assert done.stdout.split() == ["True", "0", "True", "1"], done.stderr


INTERRUPTED = """
import random, signal, threading, numpy as np, staticgraph as sg
count, dice = sg.state(np.zeros(2, "float32")), random.Random(0)
step = sg.compile([], [], updates={count: count + 1}, backend="numpy")
step()
signal.signal(signal.SIGALRM, signal.default_int_handler)
for _ in range(3000):
    try:
        signal.setitimer(signal.ITIMER_REAL, dice.uniform(1e-4, 3e-4))
        while True:
            step()
    except KeyboardInterrupt:
        pass
    (other := threading.Thread(target=step, daemon=True)).start()
    other.join(30)
    if other.is_alive():
        break
print("blocked" if other.is_alive() else "free")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs a timer that signals")
def test_an_interrupted_call_blocks_no_other_thread():
    """Python 3.14 can run a handler just after ``with`` has taken a lock."""
    assert run_python(INTERRUPTED).stdout.strip() == "free"
