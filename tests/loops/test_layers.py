"""LSTM, GRU and RNN against PyTorch's recorded results."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim
from tests.loops.record_pytorch import CASES, FILE, LENGTHS, OUT_SIZE
from tests.onnx_export.runtime import operators, session


class Recorded:
    def __init__(self, name, dtype):
        kind, layers, options, _, has_lengths = CASES[name]
        with np.load(FILE) as file:
            self.arrays = {key.partition("/")[2]: file[key].astype(dtype) for key in file if key.startswith(f"{name}/")}
        self.layer = getattr(nn, kind)(None, OUT_SIZE, layers, dtype=dtype, **options)
        self.layer.load_state_dict({k: a for k, a in self.arrays.items() if k[:4] in ("weig", "bias") and "." not in k})
        x = sg.input("x", ("batch", "time", self.arrays["x"].shape[2]), dtype)
        state = [sg.input(k, (len(self.arrays[k]), "batch", OUT_SIZE), dtype) for k in ("h0", "c0") if k in self.arrays]
        lengths = sg.input("lengths", ("batch",), "int32") if has_lengths else None
        self.inputs = [x, *state] + [lengths] * has_lengths
        self.feed = {x.name: self.arrays.get(x.name, np.int32(LENGTHS)) for x in self.inputs}
        for row, length in enumerate(LENGTHS * has_lengths):
            self.feed["x"][row, length:] = np.nan
        ys, last = self.layer(x, (tuple(state) if kind == "LSTM" else state[0]) if state else None, lengths)
        self.results = dict(zip(("ys", "h", "c"), [ys, *(last if kind == "LSTM" else [last])]))
        leaves = {x.name: x for x in (x, *state)} | dict(self.layer.named_parameters())
        gradients = sg.grad(sum(F.sum(F.sin(y)) for y in self.results.values()), list(leaves.values()))
        self.gradients = {f"{name}.grad": gradient for name, gradient in zip(leaves, gradients)}

    def check(self, got, tolerance):
        for name, array in got.items():
            assert_allclose(array, self.arrays[name], rtol=tolerance, atol=tolerance, err_msg=name, strict=True)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f8", 1e-11), ("f4", 2e-5)])
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, dtype, tolerance, backend):
    case = Recorded(name, dtype)
    case.check(sg.compile(case.inputs, case.results | case.gradients, backend=backend)(**case.feed), tolerance)


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_export_and_import(name, gradients, tmp_path):
    case, path = Recorded(name, "f4"), tmp_path / "layer.onnx"
    outputs = case.results | (case.gradients if gradients else {})
    written = operators(sg.export_onnx(sg.compile(case.inputs, outputs, backend="numpy"), path))
    as_loop = gradients or name == "rnn_relu"
    assert (CASES[name][0] in written, "Scan" in written) == (not as_loop, as_loop)
    case.check(dict(zip(outputs, session(path).run(None, case.feed))), 2e-5)
    module = sg.import_onnx(path)
    imported = sg.compile(module.inputs, module(*module.inputs), backend="numpy")
    case.check(dict(zip(outputs, imported(**case.feed))), 2e-5)
    assert {name for name, _ in module.named_parameters()} == dict(case.layer.named_parameters()).keys()


@pytest.mark.parametrize("reverse", [False, True])
def test_a_row_of_no_steps_keeps_its_state(reverse, backend, tmp_path):
    rng = np.random.default_rng(0)
    wx, wh, h, c, values = (
        rng.normal(size=shape).astype("f4") for shape in ((8, 3), (8, 2), (2, 2), (2, 2), (2, 4, 3))
    )
    x, lengths = sg.input("x", (2, "time", 3)), sg.input("lengths", (2,), "int64")
    ys, last = F.lstm_sequence(x, wx, wh, state=(h, c), lengths=lengths, reverse=reverse)
    function, feed = sg.compile([x, lengths], [ys, *last], backend=backend), {"x": values, "lengths": np.int64([0, 3])}
    sg.export_onnx(function, tmp_path / "m.onnx")
    for got in (function(**feed), session(tmp_path / "m.onnx").run(None, feed)):
        assert not got[0][0].any() and not got[0][1, 3:].any() and got[0][1, :3].all()
        assert_array_equal([got[1][0], got[2][0]], [h[0], c[0]])
    assert_array_equal(function(values[:, :0], [0, 0])[1:], [h, c])
    with pytest.raises(sg.BoundsError, match="length 5"):
        function(values, [5, 1])


def test_state_that_is_carried_between_calls_continues_the_sequence(backend):
    sg.seed(0)
    layer, x = nn.LSTM(3, 5, 2), sg.input("x", (2, "time", 3))
    state = tuple(sg.state(np.zeros((2, 2, 5), "f4")) for _ in range(2))
    ys, last = layer(x, state)
    updates = optim.SGD(layer.parameters(), 0.0).minimize(F.sum(ys)) | dict(zip(state, last))
    step, values = (
        sg.compile([x], ys, updates=updates, backend=backend),
        np.random.default_rng(0).normal(size=(2, 9, 3)),
    )
    pieces = [step(values[:, start : start + 3]) for start in (0, 3, 6)]
    assert_allclose(np.concatenate(pieces, 1), sg.compile([x], layer(x)[0], backend="numpy")(values), atol=1e-6)


def test_dropout_acts_only_between_layers_and_in_training():
    x = np.ones((2, 6, 3), "f4")
    for layers, train, varies in ((2, True, True), (2, False, False), (1, True, False)):
        function = sg.compile([], nn.GRU(3, 8, layers, dropout=0.5)(x, train=train)[0], backend="numpy")
        assert (not np.array_equal(function(), function())) == varies and function().all()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: nn.LSTM(4, 2)(x), r"Wx has shape \(8, 4\), expected \(8, 3\)"),
        (lambda x: nn.LSTM(3, 2)(x[0]), r"\(batch, time, features\)"),
        (lambda x: nn.LSTM(3, 2)(x, np.zeros((1, 5, 2), "f4")), r"the pair \(h, c\)"),
        (lambda x: nn.GRU(3, 2)(x, np.zeros((5, 2), "f4")), r"expected \(1, 5, 2\)"),
        (lambda x: nn.GRU(3, 2)(x, lengths=np.ones(5, "f4")), "lengths of float32"),
        (lambda x: nn.RNN(3, 2, nonlinearity="gelu"), "'tanh' or 'relu'"),
        (lambda x: F.gru_sequence(x, np.ones((8, 3)), np.ones((8, 2))), r"expected \(6, 3\)"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(sg.Error, match=message):
        build(sg.input("x", (5, "time", 3)))
