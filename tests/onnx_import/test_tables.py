"""Fixed tables are never trained unasked, weights always are, and weights that an exporter merged train apart."""

import numpy as np
import pytest
import scipy.fft
import scipy.signal
from numpy.testing import assert_allclose, assert_array_equal

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim
from tests.onnx_import.models import compiled, normal, parse


def positions(length, width, interleaved=True):
    angles = np.arange(length)[:, None] / 10000 ** (np.arange(0, width, 2) / width)
    return np.stack([np.sin(angles), np.cos(angles)], 2 if interleaved else 1).reshape(length, width)


def fourier(size, window="boxcar"):
    basis = np.fft.rfft(np.eye(size)).T
    return np.concatenate([basis.real, basis.imag]) * scipy.signal.get_window(window, size)


def triangles(bands, bins):
    edges = np.geomspace(2, bins - 1, bands + 2)
    return np.stack([np.interp(np.arange(bins), edges[k : k + 3], [0, 1, 0]) for k in range(bands)], 1)


def grid(side, width):
    rows = positions(side, width // 2, False)
    return np.concatenate([np.zeros((1, width)), np.hstack([np.repeat(rows, side, 0), np.tile(rows, (side, 1))])])


def applied(operator, table, name="t"):
    """A layer, and then ``table`` under that operator."""
    shape = {"MatMul": table.shape[:1], "Conv": (1, *table.shape[1:]), "Gather": (4,)}.get(operator, table.shape)
    if operator == "Gather":
        return parse(
            "int64[4] x", f"h = Gather({name}, x)  y = MatMul(h, w)", **{name: table, "w": normal(table.shape[1], 2)}
        )
    nodes = f"h = MatMul(x, w)  y = {operator}(h, {name})"
    return parse(f"float[{', '.join(map(str, shape))}] x", nodes, **{name: table, "w": normal(shape[-1], shape[-1])})


def role(model, name="t", **options):
    return sg.import_onnx(model, **options).decisions()[name].role


def one_step(module, x):
    loss = F.sum(F.tanh(module(*module.inputs, train=True)))
    sg.compile(module.inputs, loss, updates=optim.SGD(module.parameters(), 0.1).minimize(loss), backend="numpy")(x)


WAVES = {
    "positions": ("Add", positions(50, 16)[None]),
    "few positions": ("Add", positions(4, 8)),
    "many positions, looked up": ("Gather", positions(5000, 64, False)),
    "scaled positions": ("Add", positions(128, 32) / 8),
    "positions on a grid": ("Add", grid(14, 64)),
    "rotary cosines": ("Gather", np.tile(positions(2048, 64, False)[:, 32:], 2)),
    "Fourier basis": ("MatMul", fourier(16).T),
    "Hann": ("Conv", fourier(400, "hann")[:, None]),
    "Blackman": ("Conv", fourier(64, "blackman")[:, None]),
    "cosine basis": ("MatMul", scipy.fft.dct(np.eye(40), norm="ortho")[:, :13]),
}
DOUBTFUL = {
    "window": ("Mul", scipy.signal.get_window("hann", 32)),
    "slopes": ("Mul", 2.0 ** -np.arange(1, 9)),
    "expectation over bins": ("Conv", np.arange(16).reshape(1, 16, 1, 1)),
    "filter bank": ("MatMul", triangles(20, 129)),
    "edge filter": ("Conv", np.outer([1, 2, 1], [1, 0, -1])[None, None]),
    "blur": ("Conv", np.full((1, 1, 3, 3), 1 / 9)),
    "statistic": ("Sub", normal(5)),
}


@pytest.mark.parametrize("name", WAVES)
def test_a_table_of_waves_is_not_trained(name):
    operator, table = WAVES[name]
    table = table.astype("f4")
    module = sg.import_onnx(applied(operator, table))
    one_step(module, np.ones(module.inputs[0].shape, module.inputs[0].dtype))
    assert_array_equal(module.state_dict()["t"], table)
    assert [name for name, _ in module.named_parameters()] == ["w"]


@pytest.mark.parametrize("name", DOUBTFUL)
def test_training_asks_about_what_may_be_a_table(name, tmp_path):
    model = applied(DOUBTFUL[name][0], DOUBTFUL[name][1].astype("f4"))
    module = sg.import_onnx(model)
    exported = sg.export_onnx(compiled(module), tmp_path / "again.onnx")
    assert "2 parameters" in repr(module)
    for holder in (module, nn.Sequential(module), sg.import_onnx(exported)):
        with pytest.raises(sg.ArgumentError, match=r"parameters=.*state=.*\n  (0\.)?t: it"):
            holder.parameters()
    assert len(module.freeze("t").parameters()) == len(sg.import_onnx(model, state="t").parameters()) == 1
    assert len(sg.import_onnx(model, parameters="t").parameters()) == 2


@pytest.mark.parametrize("operator", ["Add", "Mul", "MatMul", "Conv", "Gather"])
def test_fresh_learned_pruned_and_rounded_weights_are_trained_unasked(operator):
    for seed, size in enumerate([1, 2, 3, 7, 8, 16, 100] * 3):
        shape = (4, 2, size) if operator == "Conv" else (size + 1, 7 + seed)
        noise = normal(*shape, seed=seed)
        tuned = np.resize(positions(shape[0], 2 * shape[-1])[:, : shape[-1]], shape) + 0.02 * noise
        for weight in (noise, 1 + 1e-3 * noise, noise * (abs(noise) > 1), np.round(4 * noise), 0 * noise, tuned):
            assert role(applied(operator, weight.astype("f4"))) == "parameter", (seed, weight)


def test_what_standardizes_an_input_is_not_trained():
    nodes = "c = Sub(x, a)  u = Div(c, b)  h = MatMul(u, w)  y = Mul(h, std)"
    module = sg.import_onnx(parse("float[n, 3] x", nodes, a=normal(3), b=normal(3), w=normal(3, 2), std=normal(2)))
    assert [name for name, _ in module.named_parameters()] == ["w"]


@pytest.mark.parametrize(("values", "expected"), [(0.3 ** np.arange(8), "state"), (normal(8), "undecided")])
def test_frequencies(values, expected):
    nodes = "a = MatMul(x, t)  s = Sin(a)  c = Cos(a)  y = Concat <axis = 1> (s, c)"
    assert role(parse("float[n, 1] x", nodes, t=np.float32(values)[None])) == expected


def test_pytorch_calls_a_frozen_table_a_parameter():
    model = applied("Gather", positions(20, 8).astype("f4"))
    entries = model.graph.value_info.add(name="t").metadata_props
    entries.add(key="pkg.torch.export.graph_signature.InputSpec.kind", value="PARAMETER")
    assert role(model) == "undecided"


def test_a_step_that_trained_a_table_resumes(tmp_path):
    def program(**options):
        module = sg.import_onnx(applied("Add", positions(9, 8).astype("f4")), **options)
        loss = F.sum(F.tanh(module(*module.inputs)))
        return sg.compile(module.inputs, loss, updates=optim.Adam(module.parameters()).minimize(loss), backend="numpy")

    earlier, now = program(parameters="t"), program()
    earlier(normal(9, 8))
    earlier.save_state(tmp_path / "state.safetensors")
    now.load_state(tmp_path / "state.safetensors")
    assert now(normal(9, 8)) == earlier(normal(9, 8))


def merged_gains():
    """As torch.onnx.export writes ``x * g * b.weight * b.weight`` while both gains are ones."""
    model = parse("float[3] x", "h = Mul(x, g)  k = Mul(h, g)  y = Mul(k, g)", g=np.ones(3, "f4"))
    signature = "\n# inputs\np_g: PARAMETER target='g'\np_b_weight: PARAMETER target='b.weight'\nx: USER_INPUT\n"
    model.graph.metadata_props.add(key="pkg.torch.export.ExportedProgram.graph_signature", value=signature)
    for node, name in zip(model.graph.node, ("p_g", "p_b_weight", "p_b_weight")):
        call = f"%mul = call_function[target=torch.ops.aten.mul.Tensor](args = (%x, %{name}), kwargs = {{}})"
        node.metadata_props.add(key="pkg.torch.onnx.fx_node", value=call)
    return model


def test_weights_that_the_exporter_merged_train_apart():
    module, x = sg.import_onnx(merged_gains()), normal(3)
    one_step(module, x)
    step = 0.1 * x * (1 - np.tanh(x) ** 2)
    assert_allclose(module.state_dict()["g"], 1 - step, rtol=1e-6)
    assert_allclose(module.state_dict()["b.weight"], 1 - 2 * step, rtol=1e-6)
    module.load_state_dict({"g": x})  # As it was saved while they were one.
    assert_allclose(compiled(module)(x)[0], x**4, rtol=1e-6)
