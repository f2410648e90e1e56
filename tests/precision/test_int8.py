"""``precision="int8"``, through each way in and out."""

import subprocess
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim
from staticgraph.backends.native.cpu import Cpu
from staticgraph.exporters.c_export.processors import PROCESSORS, Processor
from tests.c_export.machines import MACHINES, trace
from tests.operators.checks import normal


def close(got, wanted, share=0.03):
    assert_allclose(got, wanted, atol=share * np.abs(wanted).max())


def network():
    sg.seed(0)
    layers = [nn.Convolution2D(16, 32, 3, stride=2), nn.BatchNormalization(32), F.relu, nn.Convolution2D(32, 32, 1)]
    model = nn.Sequential(*layers, F.relu, nn.Linear(200), F.tanh, nn.Linear(5))
    return sg.input("x", ("batch", 16, 9, 9)), model, normal(6, 16, 9, 9)


def precisions(function, **sizes):
    return [
        kernel.precision for kernel in function.plan(**sizes).kernels if kernel.precision and kernel.phase != "setup"
    ]


def test_results_are_near_and_do_not_depend_on_the_batch(backend):
    x, model, data = network()
    function = sg.compile([x], model(x), backend=backend, precision="int8")
    # Each of eight operands reaches five deviations at most, so its rounding is 5 / 127 / sqrt(12) of one.
    wanted = sg.compile([x], model(x), backend="numpy")(data)
    assert np.linalg.norm(function(data) - wanted) < 0.012 * 8**0.5 * np.linalg.norm(wanted)
    other = data * np.float32([1, 1e6, 1e-6, np.nan, np.inf, 0]).reshape(6, 1, 1, 1)
    assert_array_equal(function(other)[0], function(data)[0])
    assert np.isnan(function(other)[3:5]).all()
    assert backend == "cupy" or precisions(function, batch=6) == ["int8"] * 4


@pytest.mark.parametrize("optimize", [True, False])
def test_the_rounding_is_that_of_the_manual(optimize):
    w, data = normal(20, 256), normal(3, 256, seed=1) * np.repeat(np.float32([1, 100]), 128)

    def rounded(x):
        step = np.abs(x).max(-1, keepdims=True) / 127
        return np.rint(x / step) * step

    x = sg.input("x", data.shape)
    wanted = rounded(data.reshape(3, 2, 128)).reshape(3, 256) @ rounded(w).T
    for backend in ("numpy", "native"):
        function = sg.compile([x], F.linear(x, sg.parameter(w)), backend=backend, precision="int8", optimize=optimize)
        close(function(data), wanted, 1e-5 if optimize or backend == "numpy" else 0.03)


def test_the_errors_of_a_filters_taps_cancel_on_a_smooth_image(backend):
    w, x = normal(40, 16, 5, 5), sg.input("x", (1, 16, 5, 5))
    function = sg.compile([x], F.convolution_2d(x, sg.parameter(w), stride=2), backend=backend, precision="int8")
    steps = (np.ravel(function(np.ones(x.shape, "f4")).tolist()) - w.sum((1, 2, 3))) / np.abs(w).max((1, 2, 3)) * 127
    assert steps.std() < 1.5 * (16 / 12) ** 0.5  # One rounding for each channel, and not 25.


def test_small_first_layers_stay_in_float32():
    sg.seed(0)
    x, model = sg.input("x", (4, 32)), nn.Sequential(nn.Linear(32), nn.Linear(32), nn.Linear(512), nn.Linear(512))
    small = sg.compile([x], model(x), backend="native", precision="int8").quantized()
    assert [name for name in small.state if name.endswith("int8")] == ["1.W.int8", "2.W.int8", "3.W.int8"]
    assert precisions(small) == ["float32", "int8", "int8", "int8"]


def test_a_head_trains_on_a_frozen_body_and_gradients_pass_through_it(backend):
    results = []
    for precision in ("float32", "int8"):
        x, model, data = network()
        loss = F.softmax_cross_entropy(model(x), np.arange(6, dtype="i4") % 5)
        updates = optim.SGD(model.parameters()[-2:], 0.1).minimize(loss)
        step = sg.compile([x], [loss, sg.grad(loss, x)], updates=updates, backend=backend, precision=precision)
        results.append([[np.asarray(y.tolist()) for y in step(data)] for _ in range(4)])
    for (loss, slope), (wanted_loss, wanted_slope) in zip(*results[::-1]):
        assert_allclose(loss, wanted_loss, rtol=0.02)
        assert np.vdot(slope, wanted_slope) > 0.98 * np.linalg.norm(slope) * np.linalg.norm(wanted_slope)
    assert precisions(step, batch=6).count("int8") == (0 if backend == "cupy" else 6)


def test_a_softmaxs_gradient_keeps_its_small_entries(backend):
    """The rows of a language model's table share a large part, which cancels only if no entry is lost."""
    table, x, labels = normal(400, 64) + 10, sg.input("x", (8, 64)), np.arange(8, dtype="i4")
    loss = F.softmax_cross_entropy(F.linear(x, sg.parameter(table)), labels)
    got = sg.compile([x], sg.grad(loss, x), backend=backend, precision="int8")(np.zeros(x.shape, "f4"))
    close(got, (table.mean(0) - table[labels]) / 8)


def test_a_new_weight_is_quantized_again():
    w, x, data = sg.parameter(normal(30, 64)), sg.input("x", (4, 64)), normal(4, 64, seed=1)
    function = sg.compile([x], F.linear(x, w), backend="native", precision="int8")
    function(data)
    w.value = normal(30, 64, seed=2) * 1000
    close(function(data), data @ w.value.T)


def test_loops_and_tables():
    table, w, ids = (
        sg.parameter(normal(400, 64)),
        sg.parameter(normal(64, 64, seed=1) / 16),
        sg.input("ids", (5, 3), "i4"),
    )
    state = sg.state(normal(400, 64, seed=2))
    last, _ = sg.scan(lambda h, row: (F.tanh(h @ w + row), None), np.zeros((3, 64), "f4"), table[ids])
    function, data = (
        sg.compile([ids], [last, state[ids]], backend="native", precision="int8"),
        np.arange(15).reshape(5, 3),
    )
    close(function(data)[0], sg.compile([ids], last, backend="numpy")(data))
    assert_array_equal(function(data)[1], state.value[data])
    assert "int8" in [kernel.precision for loop in function.plan().kernels for kernel in loop.body]


def test_what_is_shipped_holds_only_bytes(tmp_path):
    x, model, data = network()
    function = sg.compile([x], model(x), backend="native", precision="int8")
    wanted, floats = function(data), sum(weight.nbytes for weight in model.parameters())

    small = function.quantized()
    small.save(tmp_path / "function", sizes=[])
    close(sg.load(tmp_path / "function")(data), wanted, 0.005)
    assert sum(variable.nbytes for variable in small.state.values()) < 0.27 * floats

    sg.export_onnx(function, tmp_path / "model.onnx")
    close(onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": data})[0], wanted)
    assert (tmp_path / "model.onnx").stat().st_size < 0.35 * floats

    for name in ("portable", "wasm32"):
        sg.export_c(function, tmp_path / name, processor=name, batch=6)
        close(trace(MACHINES[name], tmp_path / name, [(data,)]).outputs[0][0], wanted, 0.005)
    assert (tmp_path / "wasm32" / "model.safetensors").stat().st_size < 0.3 * floats
    header = (tmp_path / "portable" / "model.h").read_text()
    assert int(header.partition("  frozen weights")[0].split()[-1]) < 0.3 * floats


@pytest.mark.cross
def test_arms_dot_product(tmp_path, monkeypatch):
    """Both with activations that are quantized as they come, and with bytes at the ends of their range."""
    monkeypatch.setitem(PROCESSORS, "aarch64", Processor("aarch64", Cpu(("neon", "dotprod"))))
    machine = replace(MACHINES["aarch64"], flags=(*MACHINES["aarch64"].flags, "-march=armv8.2-a+dotprod"))
    x, model, data = network()
    rng, b = np.random.default_rng(0), sg.input("b", (9, 70), "uint8")
    ends, w = rng.choice(np.uint8([0, 255]), b.shape), rng.choice(np.int8([-128, 127]), (33, 70))
    outputs = [model(x), F.linear(F.cast(b, "float32") - 3, F.cast(w, "float32"))]
    function = sg.compile([x, b], outputs, backend="numpy", precision="int8")
    sg.export_c(function, tmp_path, processor="aarch64", batch=6)
    scores, sums = trace(machine, tmp_path, [(data, ends)]).outputs[0]
    close(scores, function(data, ends)[0], 0.005)
    assert_array_equal(sums, (ends - 3.0) @ w.T)
    assert subprocess.check_output(["aarch64-linux-gnu-objdump", "-d", tmp_path / "model.o"]).count(b"sdot") >= 24
