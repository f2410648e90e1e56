"""The module: its inputs, which arrays it trains, and what ``train=True`` does."""

import copy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim
from tests.onnx_import.models import assert_same, compiled, normal, on_runtime, parse

ROOT = Path(__file__).parents[2]


def classifier():
    nodes = """c = Conv(x, k)  n = BatchNormalization <momentum = 0.75> (c, gain, bias, mean, var)  r = Relu(n)
        p = GlobalAveragePool(r)  f = Flatten(p)  d = Dropout(f, ratio)  y = Gemm <transB = 1> (d, w, b)"""
    norm = {"gain": normal(4), "bias": normal(4, seed=1), "mean": normal(4, seed=2), "var": 1 + normal(4) ** 2}
    return parse("float[batch, 1, 6, 6] x", nodes, k=normal(4, 1, 3, 3), **norm, ratio=0.1, w=normal(3, 4), b=normal(3))


def trained(model):
    return sorted(name for name, _ in sg.import_onnx(model).named_parameters())


def test_weights_keep_their_names_and_statistics_are_state():
    module = sg.import_onnx(classifier())
    assert isinstance(module, nn.Module)
    assert trained(classifier()) == ["b", "bias", "gain", "k", "w"]
    assert set(module.state_dict()) == {"b", "bias", "gain", "k", "w", "mean", "var"}
    assert set(compiled(module).state) == set(module.state_dict())


def test_inputs_keep_names_sizes_and_dtypes():
    model = parse("float[?, seq, 3] x, int64[?] t, float[3] w", "y = Mul(x, w)", w=normal(3))
    inputs = sg.import_onnx(model).inputs
    assert [(x.name, x.shape, x.dtype) for x in inputs] == [
        ("x", ("batch", "seq", 3), "float32"),
        ("t", ("t_0",), "int64"),
    ]


def test_masks_scalars_and_settings_are_not_trained():
    nodes = """a = Mul(w, pruned)  h = MatMul(x, a)  i = MatMul(h, eye)  s = Add(i, hidden)  m = Mul(s, scale)
        o = Add(m, zeros)  p = Pow(o, powers)  q = Resize(p, , scales)  r = MatMul(q, column)  y = Add(r, lone_bias)"""
    lower = np.tril(np.ones((3, 3), np.float32))
    arrays = {"w": normal(3, 3), "pruned": lower, "eye": np.eye(3, dtype="f4"), "hidden": (1 - lower) * -1e9}
    arrays |= {"scale": [0.5], "zeros": [0.0] * 3, "powers": [1.0, 2.0, 3.0], "scales": [1.0, 2.0], "unused": normal(2)}
    model = parse("float[3, 3] x", nodes, **arrays, column=normal(6, 1), lone_bias=[0.5])
    assert trained(model) == ["column", "eye", "lone_bias", "w", "zeros"]


@pytest.mark.parametrize(
    "nodes",
    [
        "zero = CastLike(nothing, h)  y = Pad(h, pads, zero)",
        "top = ReduceMax <keepdims = 0> (h)  y = Pad(h, pads, top)",
        "top = ReduceMax <keepdims = 0> (w)  y = Clip(h, , top)",
        "y = Pow(x, h)",
        "q = Unsqueeze(x, front)  b = Tanh(w)  y = Attention(q, q, q, b)",
    ],
)
def test_a_weight_behind_a_setting_or_a_mask_is_still_trained(nodes):
    arrays = {"w": normal(3, 3), "nothing": 0.0, "pads": [1] * 4, "front": [0, 1]}
    assert trained(parse("float[3, 3] x", f"h = MatMul(x, w)  {nodes}", 23, **arrays)) == ["w"]


def test_weights_that_pytorch_stored_once_train_apart():
    model = parse("float[n, 3] x", "second = Identity(first)  h = Add(x, first)  y = Mul(h, second)", first=normal(3))
    assert trained(model) == ["first"]
    model.producer_name = "pytorch"
    assert trained(model) == ["first", "second"]


def test_weights_written_as_constant_nodes_are_trained():
    nodes = "w = Constant <value = float[2, 2] {1, 2, 3, 4}> ()  y = MatMul(x, w)"
    assert trained(parse("float[n, 2] x", nodes)) == ["w"]


def test_statistics_merged_with_a_gain_do_not_move_it():
    ones, zeros = np.ones(3, np.float32), np.zeros(3, np.float32)
    module = sg.import_onnx(parse("float[n, 3] x", "y = BatchNormalization(x, g, b, b, g)", g=ones, b=zeros))
    compiled(module, train=True)(normal(5, 3))
    state = module.state_dict()
    assert_same([state["g"], state["b"], state["y.running_mean"]], [ones, zeros, 0.1 * normal(5, 3).mean(0)])
    assert len(module.parameters()) == 2


def test_training_uses_the_batch_and_moves_the_statistics():
    arrays = {"g": normal(3), "b": normal(3, seed=1), "m": normal(3, seed=2), "v": 1 + normal(3) ** 2}
    model, x = (
        parse("float[n, 3] x", "y = BatchNormalization <momentum = 0.75> (x, g, b, m, v)", **arrays),
        normal(6, 3),
    )
    module = sg.import_onnx(model)
    assert_same(compiled(module)(x), on_runtime(model, {"x": x}))
    assert_same(
        compiled(module, train=True)(x), [(x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5) * arrays["g"] + arrays["b"]]
    )
    moved = [0.75 * arrays["m"] + 0.25 * x.mean(0), 0.75 * arrays["v"] + 0.25 * x.var(0, ddof=1)]
    assert_same([module.state_dict()[name] for name in "mv"], moved)


@pytest.mark.parametrize(("opset", "node"), [(9, "Dropout <ratio = 0.25> (x)"), (13, "Dropout(x, ratio, off)")])
def test_dropout_is_active_only_in_training(opset, node):
    sg.seed(0)
    module, x = sg.import_onnx(parse("float[n] x", f"y = {node}", opset, ratio=0.25, off=False)), np.ones(4000, "f4")
    assert_same(compiled(module)(x), [x])
    (y,) = compiled(module, train=True)(x)
    assert_same([np.unique(y)], [np.array([0, 4 / 3], "f4")])
    assert (y == 0).mean() == pytest.approx(0.25, abs=0.03)


def test_dropout_follows_a_training_mode_input():
    module = sg.import_onnx(parse("float[n] x, bool on", "y = Dropout(x, ratio, on)", ratio=0.5))
    function, x = compiled(module), np.ones(200, "f4")
    assert set(function(x, False)[0]) == {1}
    assert set(function(x, True)[0]) == {0, 2}


def test_fine_tuning_lowers_the_loss_and_spares_the_file(backend):
    sg.seed(0)
    model = classifier()
    before = model.SerializeToString()
    module, t = sg.import_onnx(model), sg.input("t", ("batch",), "int32")
    loss = F.softmax_cross_entropy(module(*module.inputs, train=True), t)
    updates = optim.Adam(module.parameters(), lr=0.05).minimize(loss)
    step = sg.compile([*module.inputs, t], loss, updates=updates, backend=backend)
    losses = [step(normal(9, 1, 6, 6), np.arange(9) % 3) for _ in range(200)]
    assert np.mean(losses[-10:]) < 0.7 * losses[0]
    assert model.SerializeToString() == before


def test_another_image_size_and_inputs_by_name():
    model, x, image = classifier(), sg.input("image", (2, 1, 9, 7)), normal(2, 1, 9, 7)
    result = sg.compile([x], [sg.import_onnx(model)(x=x)], backend="numpy")(image)
    model.graph.input[0].type.tensor_type.ClearField("shape")
    assert_same(result, on_runtime(model, {"x": image}))


def test_wrong_arguments_are_refused():
    module = sg.import_onnx(classifier())
    with pytest.raises(sg.ArgumentError, match="expected 1: x"):
        module()
    with pytest.raises(sg.ShapeError, match="expected 4 axes"):
        module(sg.input("x", (2, 36)))
    with pytest.raises(sg.DTypeError, match="expected float32"):
        module(sg.input("x", (2, 1, 6, 6), "int32"))
    with pytest.raises(sg.ShapeError, match="Conv node 'c'"):
        module(sg.input("x", (2, 3, 6, 6)))


def test_a_late_error_names_the_node_and_its_file(tmp_path):
    onnx.save(parse("float[n] x", "r = Relu(x)  y = Reshape(r, shape)", shape=[2, 2]), tmp_path / "square.onnx")
    with pytest.raises(sg.ShapeError, match=r"layer y, .*square\.onnx:1"):
        compiled(sg.import_onnx(tmp_path / "square.onnx"))(normal(5))


def test_a_copy_and_a_saved_file_hold_their_own_weights(tmp_path):
    module, x = sg.import_onnx(classifier()), normal(2, 1, 6, 6)
    teacher = copy.deepcopy(module)
    module.save(tmp_path / "weights.safetensors")
    module.members()["b"].value = normal(3) + 1
    gap = sg.compile(module.inputs, module(*module.inputs) - teacher(*module.inputs), backend="numpy")
    assert_same([gap(x)], [np.ones((2, 3), "f4")])
    module.load(tmp_path / "weights.safetensors")
    assert not gap(x).any()


def test_the_example_fine_tunes(tmp_path):
    command = [sys.executable, ROOT / "examples" / "fine_tune_onnx.py", "--quick", "--backend", "numpy"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    before, after = (float(line.split()[-1]) for line in printed.splitlines() if "accuracy" in line)
    assert after > before + 0.2
    onnx.checker.check_model(tmp_path / "fine_tuned.onnx", full_check=True)
