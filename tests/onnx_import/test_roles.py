"""What each array becomes, the user's choice, and files that were saved when arrays had other roles."""

import copy
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import checkpoint, nn, optim
from tests.onnx_import.models import compiled, normal, parse

ONES, ZEROS = np.ones(3, "f4"), np.zeros(3, "f4")


def roles(model, **options):
    return {name: decision.role for name, decision in sg.import_onnx(model, **options).decisions().items()}


def from_pytorch(*args, **arrays):
    model = parse(*args, **arrays)
    model.producer_name = "pytorch"
    return model


def block():
    nodes = """n = InstanceNormalization(x, val_1, val_2)  r = Resize(n, , scales)  h = MatMul(r, w)
        p = Pow(h, two)  g = Mul(p, gain)  k = Mul(g, val_3)  y = Mul(k, factor)"""
    numbers = {"two": 2.0, "gain": 0.7, "val_3": 0.5, "factor": 3.0}
    return parse("float[n, 3, 2] x", nodes, val_1=ONES, val_2=ZEROS, scales=[1.0, 1.0, 2.0], w=normal(4, 2), **numbers)


def language_model():
    table = normal(7, 3)
    return from_pytorch("int64[n] ids", "h = Gather(table, ids)  y = MatMul(h, val_5)", table=table, val_5=table.T)


def training_step(module):
    loss = F.sum(F.tanh(module(*module.inputs, train=True)))
    return sg.compile(module.inputs, loss, updates=optim.Adam(module.parameters()).minimize(loss), backend="numpy")


def test_every_float_array_is_a_member_with_a_role_and_a_reason():
    module = sg.import_onnx(block())
    expected = {"val_1": "state", "val_2": "state", "scales": "constant", "w": "parameter", "two": "constant"}
    assert roles(block()) == expected | {"gain": "parameter", "val_3": "constant", "factor": "constant"}
    assert module.members().keys() == roles(block()).keys()
    assert "scales  constant   it shapes the graph" in module.explain().splitlines()


def test_patterns_choose():
    chosen = roles(block(), parameters="*", state=["w", "val_[12]"])
    assert {name for name, role in chosen.items() if role == "parameter"} == {"two", "gain", "val_3", "factor"}
    with pytest.raises(sg.ArgumentError, match="'head' matches nothing"):
        roles(block(), state="head")
    with pytest.raises(sg.ArgumentError, match="shapes the graph"):
        roles(block(), parameters="scales")


def test_a_constant_that_was_thawed_trains_and_loads_into_a_fresh_model():
    module, fresh, x = sg.import_onnx(block()), sg.import_onnx(block()), normal(2, 3, 2)
    module.members()["val_3"].trainable = True
    training_step(module)(x)
    assert module.members()["val_3"].value != 0.5
    fresh.load_state_dict(copy.deepcopy(module).state_dict())
    assert_array_equal(compiled(fresh)(x), compiled(module)(x))


def test_a_constant_cannot_change_behind_a_graph():
    module = sg.import_onnx(block())
    module(*module.inputs)
    with pytest.raises(sg.ArgumentError, match="'two' is a constant"):
        module.members()["two"].value = 3.0


def test_what_pytorch_declares_holds():
    model = from_pytorch("float[3] x", "a = Add(x, pe)  b = Mul(a, t)  y = Mul(b, full)", pe=normal(3), t=0.5, full=2.0)
    for name, kind in [("pe", "BUFFER"), ("t", "PARAMETER")]:
        entries = model.graph.value_info.add(name=name).metadata_props
        entries.add(key="pkg.torch.export.graph_signature.InputSpec.kind", value=kind)
    assert roles(model) == {"pe": "state", "t": "parameter", "full": "constant"}


@pytest.mark.parametrize(("first", "role"), [(np.zeros((2, 1, 3), "f4"), "state"), (normal(2, 1, 3), "parameter")])
def test_a_first_state_is_trained_only_if_it_was_learned(first, role):
    nodes = "a = Expand(h0, shape)  b, c = Split <num_outputs = 2> (a)  y = GRU <hidden_size = 3> (x, w, r, , , b)"
    model = parse("float[4, 2, 3] x", nodes, h0=first, shape=[2, 2, 3], w=normal(1, 9, 3), r=normal(1, 9, 3, seed=1))
    assert roles(model)["h0"] == role


def test_copies_of_a_table_are_tied_and_cloned_layers_are_not():
    nodes = "other = Identity(w)  a = {0}(w, i)  b = {0}(other, i)  y = Add(a, b)"
    assert roles(from_pytorch("int64[2] i", nodes.format("Gather"), w=normal(3, 3)))["other"] == "tied"
    assert roles(from_pytorch("float[3] i", nodes.format("MatMul"), w=normal(3, 3)))["other"] == "parameter"
    assert roles(language_model(), tie=False)["val_5"] == "parameter"


def test_a_state_dict_with_tables_that_were_trained_apart_loads_whole():
    state, ids = {"0.table": normal(7, 3, seed=1), "0.val_5": normal(3, 7, seed=2)}, np.int64([1, 4])
    module = sg.import_onnx(language_model())
    with pytest.raises(sg.FormatError, match="unexpected"):
        nn.Sequential(module).load_state_dict(state | {"other": ONES})
    assert len(module.parameters()) == 1
    nn.Sequential(module).load_state_dict(state)
    assert_allclose(compiled(module)(ids)[0], state["0.table"][ids] @ state["0.val_5"], atol=1e-6)


def test_tied_graphs_take_only_equal_tables():
    module, table, ids = sg.import_onnx(language_model()), normal(7, 3, seed=1), np.int64([1, 4])
    function = compiled(module)
    module.load_state_dict({"table": table, "val_5": table.T})
    with pytest.raises(sg.FormatError, match="tie=False"):
        module.load_state_dict({"table": 2 * table, "val_5": table.T})
    assert_allclose(function(ids)[0], table[ids] @ table.T, atol=1e-6)


@pytest.mark.parametrize("version", [1, 2])
def test_a_step_that_trained_fillers_and_lacked_scalars_resumes(tmp_path, version):
    earlier, module = sg.import_onnx(block(), parameters="val_[12]"), sg.import_onnx(block())
    earlier.members()["gain"].trainable = earlier.members()["gain"].live = False
    first, second, x = training_step(earlier), training_step(module), normal(2, 3, 2)
    first(x)
    first.save_state(tmp_path / "state.safetensors")
    second(x)
    if version == 1:  # It does not say which parameters the step counts belong to.
        stored = replace(checkpoint.read(tmp_path / "state.safetensors"), serves={})
        with mock.patch.object(checkpoint, "read", return_value=stored):
            second.load_state(tmp_path / "state.safetensors")
        assert second.state["adam.t"].value.tolist() == [1, 0]
    else:
        second.load_state(tmp_path / "state.safetensors")
    assert_array_equal(second.state["w.adam.m"].value, first.state["w.adam.m"].value)
    assert_allclose(second(x), first(x), rtol=1e-6)
    assert "gain" not in earlier.state_dict()
    module.load_state_dict(earlier.state_dict())
    with pytest.raises(sg.FormatError, match="missing: w"):
        module.load_state_dict({"val_1": ONES, "val_2": ZEROS})


def test_own_files_say_what_is_trained_whatever_its_name(tmp_path):
    x = sg.input("x", (3,))
    y = (x - sg.state(normal(3), "centre")) * sg.parameter(ONES, "mask") * sg.parameter(2.0, "constant") + normal(3)
    model = sg.export_onnx(sg.compile([x], y, backend="numpy"), tmp_path / "model.onnx")
    assert roles(model) == {"centre": "state", "mask": "parameter", "constant": "parameter", "constant_1": "constant"}


def test_momentum_survives_two_exports(tmp_path):
    x = sg.input("x", (4, 3))
    first = sg.export_onnx(sg.compile([x], nn.BatchNormalization(3, decay=0.75)(x), backend="numpy"), tmp_path / "a")
    module = sg.import_onnx(sg.export_onnx(compiled(sg.import_onnx(first)), tmp_path / "b"))
    compiled(module, train=True)(np.full((4, 3), 8, "f4"))
    assert_allclose(module.state_dict()["avg_mean"], [2, 2, 2])


def test_train_decides_a_dropout_that_was_saved_in_training():
    module, x = sg.import_onnx(parse("float[n] x", "y = Dropout(x, ratio, on)", ratio=0.5, on=True)), np.ones(200, "f4")
    assert set(compiled(module)(x)[0]) == {1}
    assert set(compiled(module, train=True)(x)[0]) == {0, 2}


def test_merged_statistics_behind_casts_get_their_own_state():
    nodes = "a = Cast <to = 1> (g)  b = Cast <to = 1> (z)  y = BatchNormalization(x, a, b, b, a)"
    module = sg.import_onnx(parse("float[n, 3] x", nodes, g=ONES.astype("f2"), z=ZEROS.astype("f2")))
    compiled(module, train=True)(normal(5, 3))
    assert_allclose(module.state_dict()["y.running_mean"], 0.1 * normal(5, 3).mean(0), rtol=2e-3)
    assert [name for name, _ in module.named_parameters()] == ["g", "z"]
