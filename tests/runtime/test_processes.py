"""Threads, forks, the choice of backend, and memory over a long run."""

import os
import platform
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import cores
from staticgraph.backends.numpy.backend import NumpyCompiler
from staticgraph.runtime import planner
from tests.runtime.models import run_python


def test_threads_take_turns_and_lose_no_update(backend):
    count, x = sg.state(np.zeros(5000, "i4")), sg.input("x", ("n",))
    steps = [
        sg.compile([x], [count[0], x * 2], updates={count: count + 1}, backend=name) for name in (backend, "numpy")
    ]

    def work(worker):
        seen = []
        for index in range(100):
            ticket, doubled = steps[index % 2](np.full(1 + worker % 2, worker, "f4"))
            assert doubled.tolist() == [2 * worker] * (1 + worker % 2) and np.ptp(count.value) == 0
            seen.append(int(ticket))
        return seen

    with ThreadPoolExecutor(4) as pool:
        tickets = [ticket for seen in pool.map(work, range(4)) for ticket in seen]
    assert sorted(tickets) == list(range(400)) and (count.value == 400).all()


def test_same_inputs_and_threads_give_the_same_bits(backend):
    data, x = np.random.default_rng(0).normal(size=(300, 700)).astype("f4"), sg.input("x", (300, 700))
    functions = [sg.compile([x], [F.sum(x), F.sum(x, 0), x @ x.T], backend=backend, threads=3) for _ in range(2)]
    assert len({b"".join(y.tobytes() for y in function(data)) for function in functions * 4}) == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_product_on_several_threads_runs_on_both_sides_of_a_fork(backend):
    code = """if True:
        import os, signal, sys, numpy as np, staticgraph as sg, staticgraph.functions as F
        x = sg.input("x", (384, 384))
        f = sg.compile([x], F.relu(x @ x), backend=sys.argv[1], threads=2)
        ones = np.ones((384, 384), np.float32)
        assert (f(ones) == 384).all()
        child = os.fork()
        if child == 0:
            signal.alarm(30)
            os._exit(0 if (f(ones * 2) == 1536).all() else 1)
        assert os.waitpid(child, 0)[1] == 0, "the child hung, crashed or was wrong"
        assert (f(ones * 3) == 3456).all()
    """
    done = run_python(code, backend)
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_child_has_its_own_state_even_if_a_thread_was_stepping(backend):
    code = """if True:
        import os, signal, sys, threading, numpy as np, staticgraph as sg
        a, b = sg.state(np.zeros(300_000, "f4")), sg.state(np.zeros(300_000, "f4"))
        step = sg.compile([], [], updates={a: a + 1, b: b - 1}, backend=sys.argv[1], threads=2)
        step()
        worker = threading.Thread(target=lambda: [step() for _ in range(299)])
        worker.start()
        for _ in range(4):
            if (child := os.fork()) == 0:
                signal.alarm(30)
                before = a.value[0]
                step()
                os._exit(0 if (a.value == before + 1).all() and (b.value == -before - 1).all() else 1)
            assert os.waitpid(child, 0)[1] == 0
        worker.join()
        assert (a.value == 300).all()
    """
    done = run_python(code, backend)
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_flat_over_steps_and_bounded_over_sizes(backend):
    code = """if True:
        import gc, resource, sys, numpy as np, staticgraph as sg
        from tests.runtime.models import batch, training
        def held():
            gc.collect()
            return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize(), sys.getallocatedblocks()
        step, data = training(sys.argv[1])[0], batch(0)
        for _ in range(200):
            step(*data)
        start = held()
        for _ in range(3000):
            step(*data)
        print(*np.subtract(held(), start))
        sg.runtime.planner.KEPT_BYTES = 100_000
        x = sg.input("x", ("batch", 16384))
        double = sg.compile([x], x + x, backend=sys.argv[1], threads=1)
        for size in range(101, 161):
            assert double(np.ones((size, 16384), "f4")).sum() == 2 * size * 16384
            if size == 120:
                start = held()
        print(*np.subtract(held(), start), double.plan(batch=160).peak_bytes)
    """
    done = run_python(code, backend)
    assert done.returncode == 0, done.stderr
    step_bytes, step_objects, size_bytes, size_objects, peak = map(int, done.stdout.split())
    assert step_bytes < 300_000 and step_objects < 300
    assert size_bytes < peak and size_objects < 2000  # An arena for each size would take ten times the peak.


def test_plans_are_kept_by_their_memory(monkeypatch):
    x = sg.input("x", ("n",))
    function = sg.compile([x], x + 1, backend="numpy")
    first = [function.plan(n=size) for size in range(100)]
    assert all(function.plan(n=size) is plan for size, plan in enumerate(first))
    monkeypatch.setattr(planner, "KEPT_BYTES", 100_000)
    function.plan(n=100)
    assert function.plan(n=99) is first[99] and function.plan(n=1) is not first[1]


@pytest.mark.parametrize("compiles", [True, False])
def test_warning_when_new_sizes_keep_needing_the_compiler(compiles, monkeypatch):
    def counting(backend, program, *options):
        backend.compilations += compiles
        return compile_program(backend, program, *options)

    x, compile_program = sg.input("x", ("n",)), NumpyCompiler.compile
    monkeypatch.setattr(NumpyCompiler, "compile", counting)
    function = sg.compile([x], x + 1, backend="numpy")
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for size in [*range(16, 256, 16)] * 3:
            function(np.ones(size))
        assert not seen
        for size in range(300, 360):
            function(np.ones(size))
    assert [(item.filename, "new sizes" in str(item.message)) for item in seen] == [(__file__, True)] * compiles


def test_only_the_default_backend_gives_way_and_warns_once(monkeypatch):
    def broken(*arguments):
        raise sg.BackendError("no compiler in this test")

    monkeypatch.setattr("staticgraph.backends.native.backend.open_backend", broken)
    monkeypatch.delenv("STATICGRAPH_BACKEND", raising=False)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        assert [sg.compile([], 1.0).backend for _ in range(2)] == ["numpy", "numpy"]
    assert [(item.filename, "no compiler" in str(item.message)) for item in seen] == [(__file__, True)]
    with pytest.raises(sg.BackendError, match="no compiler"):
        sg.compile([], 1.0, backend="native")
    monkeypatch.setenv("STATICGRAPH_BACKEND", "native")
    with pytest.raises(sg.BackendError, match="no compiler"):
        sg.compile([], 1.0)


def test_defaults_come_from_the_environment(backend, monkeypatch):
    monkeypatch.setenv("STATICGRAPH_BACKEND", backend)
    monkeypatch.setenv("STATICGRAPH_THREADS", "3")
    function = sg.compile([], 1.0)
    assert (function.backend, function.threads, sg.compile([], 1.0, threads=2).threads) == (backend, 3, 2)
    monkeypatch.setenv("STATICGRAPH_THREADS", "many")
    with pytest.raises(sg.Error, match="STATICGRAPH_THREADS='many'"):
        sg.compile([], 1.0)


@pytest.mark.parametrize(
    ("membership", "files", "count"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("2:pids:/x\n1:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_threads_follow_the_quota(membership, files, count, tmp_path, monkeypatch):
    for name, text in {"proc/self/cgroup": membership, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cores._cgroup_cores, "__defaults__", (tmp_path,))
    monkeypatch.setattr(cores, "performance_cores", lambda: 8)
    monkeypatch.delenv("STATICGRAPH_THREADS", raising=False)
    assert sg.compile([], 1.0, backend="numpy").threads == count


SMALL_STACKS = """
import ctypes, threading, numpy as np, staticgraph as sg, staticgraph.functions as F
libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(128)
libc.pthread_attr_init(attributes)
libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(128 << 10))
assert libc.pthread_setattr_default_np(attributes) == 0
threading.stack_size(8 << 20)
x = sg.input("x", (256, 4096))
moments = sg.compile([x], [F.sum(x**k, 0) for k in range(1, 25)], threads=2, backend="native")
print({float(moments(np.ones(x.shape, "float32"))[-1].mean()) for _ in range(100)})
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="sets glibc's default")
def test_the_pool_does_not_depend_on_the_default_stack():
    """That of musl is too small for a wide kernel."""
    assert run_python(SMALL_STACKS).stdout.strip() == "{256.0}"
