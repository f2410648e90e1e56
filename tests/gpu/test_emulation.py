"""What only the emulated GPU can show: the executor's traffic, and that the shim catches what it should."""

import gc
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import staticgraph as sg
import staticgraph.functions as F
from staticgraph.backends.cupy.commands import Launch
from staticgraph.backends.cupy.device import open_device
from staticgraph.ir.tensor import Kind, Op, Spec
from tests import small_workloads
from tests.gpu import shim
from tests.gpu.shim.machine import Violation

KERNELS = """
SG_KERNEL poke(float *x, sg_i64 at) { x[at] = 1; }
SG_KERNEL diverge(sg_i64 leaver) { if (threadIdx.x != leaver) __syncthreads(); }
"""


@pytest.fixture
def cupy():
    with shim.emulated() as module:
        yield module


def launcher(name, *words):
    device, launch = open_device(), Launch(name, KERNELS, 1, ())
    device.compile([launch], threads=1)
    return device.bind(launch, words)


def test_a_later_step_is_one_graph_and_moves_no_state(cupy):
    work = small_workloads.build("lenet")
    step, counts = work.step(backend="cupy"), cupy.machine.counts
    step(*work.batch())
    assert counts["launches"] and counts["products"] and not counts["graph launches"]
    step(*work.batch())
    counts.clear()
    step(*work.batch())
    assert counts.pop("kernels run")
    # Two pinned inputs go up, the loss is copied on the device, and the flag for bad labels comes down.
    assert counts == {"graph launches": 1, "uploads": 2, "device copies": 1, "downloads": 1, "synchronizations": 1}


@pytest.mark.parametrize("kind", ["plain", "checked", "loop"])
def test_an_arena_that_grows_is_never_held_twice(cupy, monkeypatch, kind):
    x, machine = sg.input("x", ("batch", 256)), cupy.machine
    y = sg.cond(F.sum(x) > 0, F.tanh, F.exp, x) if kind == "loop" else F.tanh(x)
    f = sg.compile([x], F.sum(y), backend="cupy", check_numerics=kind == "checked")
    shared, held, register = machine.held_bytes(), [], machine.register
    monkeypatch.setattr(machine, "register", lambda new: (register(new), held.append(machine.held_bytes())))
    gc.disable()  # Nothing may count on the collector to come by.
    try:
        for size in (40, 40, 41, 41, 42):
            assert float(f(np.zeros((size, 256), "f4") + 100)) == size * 256
    finally:
        gc.enable()
    assert max(held) - shared < 1.1 * f.plan(batch=42).peak_bytes


def test_tf32_when_asked_for(cupy, monkeypatch):
    monkeypatch.setenv("STATICGRAPH_TF32", "1")
    x = sg.input("x", (2, 2))
    assert_array_equal(sg.compile([x], x @ x, backend="cupy")(np.eye(2) * (1 + 2**-20)).get(), np.eye(2))


def test_bfloat16_products_when_asked_for(cupy):
    x, data = sg.input("x", (2, 2)), np.eye(2) * (1 + 2**-9)
    assert_array_equal(sg.compile([x], x @ x, backend="cupy", precision="bfloat16")(data).get(), np.eye(2))
    assert_array_equal(sg.compile([x], x @ x, backend="cupy")(data).get(), data @ data)


def test_an_operator_that_takes_device_arrays_runs_on_our_stream(cupy):
    @dataclass(frozen=True)
    class Relay(Op):
        kind = Kind.HOST

        def infer(self, x):
            return Spec(x.shape, x.dtype)

        def execute_on_device(self, operands, out):
            out[...] = operands[0]

    x = sg.input("x", (5,))
    f = sg.compile([x], Relay()(x + 1) * 2, backend="cupy")
    for value in range(3):
        assert_array_equal(f(np.full(5, value, "f4")).get(), np.full(5, 2 * value + 2))
    assert not cupy.machine.counts["pageable downloads"]


def test_cubins_are_cached_and_a_damaged_one_is_rebuilt(monkeypatch, tmp_path):
    def run():
        with shim.emulated():
            x = sg.input("x", (3,))
            assert_array_equal(sg.compile([x], -x, backend="cupy")([1, 2, 3]).get(), [-1, -2, -3])
        return len(compiled)

    compiled, compile_source = [], shim.Compiler.compile
    monkeypatch.setenv("STATICGRAPH_CACHE", str(tmp_path))
    monkeypatch.setattr(shim.Compiler, "compile", lambda *args: compiled.append(args) or compile_source(*args))
    assert (run(), run()) == (1, 1)
    (cubin,) = tmp_path.glob("*.bin")
    cubin.write_bytes(cubin.read_bytes()[:100])
    assert (run(), run()) == (2, 2)


def no_driver():
    raise RuntimeError("cudaErrorInsufficientDriver")


@pytest.mark.parametrize(
    ("module", "advice"),
    [
        (None, "pip install 'cupy-cuda12x"),
        (
            SimpleNamespace(cuda=SimpleNamespace(runtime=SimpleNamespace(getDeviceCount=no_driver))),
            "install NVIDIA's driver",
        ),
    ],
)
def test_without_cupy_or_a_gpu_the_error_says_what_to_install(cupy, monkeypatch, module, advice):
    with monkeypatch.context() as patch, pytest.raises(sg.BackendError, match=advice):
        patch.setitem(sys.modules, "cupy", module)
        sg.compile([x := sg.input("x", (3,))], x, backend="cupy")


def test_the_shim_refuses_mixed_memory(cupy):
    device, host, array = open_device(), np.zeros(4, "f4"), cupy.empty((4,), "f4")
    mistakes = [
        lambda: np.asarray(array),
        lambda: array.__setitem__(..., host),
        lambda: device.upload(host.ctypes.data, host),
        lambda: device.upload(array.data.ptr + 4, host),
        lambda: device.copy(array.data.ptr, host.ctypes.data, 16),
        launcher("poke", host.ctypes.data, 0),
        launcher("poke", cupy.empty((4,), "f4").data.ptr, 0),  # It is freed at once.
        launcher("poke", array.data.ptr, 4),
        launcher("diverge", 0),
        launcher("diverge", 100),
    ]
    for mistake in mistakes:
        with pytest.raises(Violation):
            mistake()
            device.synchronize()


def test_the_shim_refuses_allocation_and_waiting_during_capture(cupy):
    device, array = open_device(), cupy.empty((4,), "f4")
    mistakes = [
        lambda: device.empty((4,)),
        lambda: device.pinned((4,), array.dtype),
        lambda: device.upload(array.data.ptr, np.zeros(4, "f4")),
        device.synchronize,
        device.follow_caller,
        array.get,
    ]
    for mistake in mistakes:
        with pytest.raises(Violation, match="during capture"):
            device.capture([mistake])


def test_the_shim_runs_nothing_before_it_is_waited_for(cupy):
    device, array = open_device(), cupy.empty((1,), "f4")
    device.capture([launcher("poke", array.data.ptr, 0)])()
    assert np.isnan(array.get())
    device.synchronize()
    assert array.get() == 1
