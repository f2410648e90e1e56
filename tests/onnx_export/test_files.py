"""Names, refusals and storage."""

import errno
import os

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import staticgraph as sg
import staticgraph.functions as F
from staticgraph.exporters.onnx_export import storage
from staticgraph.files.writing import replace_files
from tests import small_workloads
from tests.onnx_export.runtime import assert_close, assert_exports, session, train

ONES = np.ones(2, "float32")


def compiled(inputs, outputs, **options):
    return sg.compile(inputs, outputs, backend="numpy", **options)


def names(entries):
    return [entry.name for entry in entries]


def test_the_file_is_the_returned_model_and_is_repeatable(tmp_path):
    first, second = (
        sg.export_onnx(small_workloads.build("lenet").inference(backend="numpy"), tmp_path / name) for name in "ab"
    )
    assert first == second == onnx.load(tmp_path / "a")
    assert (first.ir_version, [(entry.domain, entry.version) for entry in first.opset_import]) == (8, [("", 18)])
    for value, expected in ((first.graph.input[0], ["batch", 1, 12, 12]), (first.graph.output[0], ["batch", 5])):
        assert [size.dim_param or size.dim_value for size in value.type.tensor_type.shape.dim] == expected
    assert {"0.W", "0.b", "6.0.W"} <= set(names(first.graph.initializer))
    assert {"0/Conv", "3/Conv", "6.0/Gemm", "6.2/Gemm"} <= set(names(first.graph.node))


def test_outputs_may_be_inputs_constants_state_repeats_or_empty(tmp_path):
    x, unused, w = sg.input("x", ("n",)), sg.input("unused", (2,)), sg.parameter(ONES * 3)
    y = x * 2
    outputs = [x, x, y, y, x * 2, w, sg.constant(5), F.stop_gradient(x), x[:0], sg.constant(np.zeros((0, 2), "int8"))]
    assert_exports(tmp_path / "m.onnx", [x, unused], outputs, [ONES, ONES])


def test_clashing_names_give_way_to_the_inputs(tmp_path):
    inputs = [sg.input(name, (2,)) for name in ("x", "state", "state_1.next", "Add", "constant", "naïve /\n")]
    fixed, count = sg.parameter(ONES * 10, "x"), sg.state(ONES)
    total = sum(inputs) + fixed
    step = compiled(inputs, {"x": total, "sum": total + count, "": -total}, updates={count: count + 1})
    model = sg.export_onnx(step, tmp_path / "m.onnx", state="io")
    assert names(model.graph.input) == [*(x.name for x in inputs), "state_2"]
    assert names(model.graph.output) == ["x_1", "sum", "value", "state_2.next"]
    results, _ = train(session(tmp_path / "m.onnx"), [{x.name: ONES for x in inputs}] * 2)
    assert_array_equal(np.array(results)[:, :, 0], [[16, 17, -16], [16, 18, -16]])


def test_a_scan_shadows_no_name(tmp_path):
    x, W, b = sg.input("carry", (1, 1, 2)), sg.input("Scan/a", (3, 1)), sg.input("b", (2,))
    assert_exports(tmp_path / "m.onnx", [x, W, b], F.sru(x, W, b), [np.ones(v.shape, "f4") for v in (x, W, b)])


def refused():
    x, nameless = sg.input("x", (2,)), sg.input("", (2,))
    w, twin, late = sg.state(ONES, "w"), sg.state(ONES, "x"), sg.state(ONES, "w.next")
    custom = sg.CustomOp(np.cbrt, name="cube_root")(x) + sg.CustomOp(np.sort, name="ordered")(x)
    yield compiled([x], custom), None, "'cube_root' .*test_files.py.*'ordered'"
    yield compiled([x], x, updates={w: custom}), "io", "cube_root"
    yield compiled([x], x, updates={w: x}), None, "updates w; pass state='io'"
    yield compiled([x], F.dropout(x)), None, "state='frozen'"
    yield compiled([x], x), "both", "got state='both'"
    yield compiled([x], [], updates={w: x}), "frozen", "no outputs"
    yield compiled([nameless], nameless), None, "an input is named ''"
    yield compiled([x], x, updates={twin: x}), "io", "the name 'x'"
    yield compiled([x], x, updates={w: x, late: x}), "io", "the name 'w.next'"
    yield compiled([x], F.broadcast_to(x, ("rows", 2))), None, "'rows' is in the shape of no input"
    yield x, None, "expected a function"


@pytest.mark.parametrize(("function", "state", "message"), list(refused()))
def test_a_refusal_names_its_cause_and_writes_nothing(tmp_path, function, state, message):
    with pytest.raises(sg.Error, match=message):
        sg.export_onnx(function, tmp_path / "m.onnx", state=state)
    assert not list(tmp_path.iterdir())


def test_frozen_drops_a_custom_operator_with_its_update(tmp_path):
    x, w = sg.input("x", (2,)), sg.state(ONES)
    sg.export_onnx(compiled([x], x + w, updates={w: sg.CustomOp(np.cbrt)(x)}), tmp_path / "m.onnx", state="frozen")
    assert_array_equal(session(tmp_path / "m.onnx").run(None, {"x": ONES})[0], [2, 2])


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    x = sg.input("x", (2,))
    function, path = compiled([x], -x), tmp_path / "m.onnx"
    path.write_bytes(b"old")
    for wrong in (tmp_path, tmp_path / "missing/m.onnx", None):
        with pytest.raises(sg.Error):
            sg.export_onnx(function, wrong)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(sg.FormatError, match="No space left"):
        sg.export_onnx(function, path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


def test_large_weights_go_beside_the_model_and_move_with_it(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "PROTOBUF_LIMIT", 30_000)
    work = small_workloads.build("mlp")
    step, (x, t) = work.step(backend="numpy"), work.batch()
    (tmp_path / "here").mkdir()
    for _ in range(2):  # The second replaces the first.
        step(x, t)
        sg.export_onnx(step, tmp_path / "here/m.onnx", state="io")
    folder = (tmp_path / "here").rename(tmp_path / "there")
    assert sorted(os.listdir(folder)) == ["m.onnx", "m.onnx.data"] and (folder / "m.onnx").stat().st_size < 30_000
    for (loss,) in train(session(folder / "m.onnx"), [{"x": x, "t": t}] * 2)[0]:
        assert_close(loss, step(x, t))


def test_external_weights_replace_only_those_of_the_replaced_model(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "PROTOBUF_LIMIT", 1000)
    x, weights = sg.input("x", (500,)), sg.parameter(np.ones(500, "float32"))
    function = compiled([x], x * weights)
    sg.export_onnx(function, tmp_path / "m.onnx")
    (tmp_path / "m.onnx").rename(tmp_path / "best.onnx")
    for value in (2, 3):
        weights.value = np.full(500, value, "float32")
        sg.export_onnx(function, tmp_path / "m.onnx")
    assert sorted(os.listdir(tmp_path)) == ["best.onnx", "m.onnx", "m.onnx.1.data", "m.onnx.data"]
    feed = {"x": np.ones(500, "float32")}
    assert [session(tmp_path / name).run(None, feed)[0][0] for name in ("best.onnx", "m.onnx")] == [1, 3]


def test_a_full_disk_does_not_give_the_old_model_new_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "PROTOBUF_LIMIT", 1000)
    x, weights = sg.input("x", (500,)), sg.parameter(np.ones(500, "float32"))
    sg.export_onnx(compiled([x], x * weights), tmp_path / "m.onnx")
    before, synced = {file: file.read_bytes() for file in tmp_path.iterdir()}, []

    def full_at_the_second_file(handle):
        synced.append(handle)
        if len(synced) > 1:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_at_the_second_file)
    weights.value = np.zeros(500, "float32")
    with pytest.raises(sg.FormatError, match="No space"):
        sg.export_onnx(compiled([x], x + weights), tmp_path / "m.onnx")
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_ctrl_c_between_the_weights_and_the_model_leaves_both_new(tmp_path, monkeypatch):
    weights, model, replace = tmp_path / "weights", tmp_path / "model", os.replace
    replace_files({str(weights): [b"old weights"], str(model): [b"old model"]})

    def interrupted(draft, target):
        replace(draft, target)
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        replace_files({str(weights): [b"new weights"], str(model): [b"new model"]})
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == {weights: b"new weights", model: b"new model"}


def test_a_deep_graph_needs_no_deep_stack(tmp_path):
    y = x = sg.input("x", (2,))
    for _ in range(1500):
        y = F.sin(y)
    assert len(sg.export_onnx(compiled([x], y), tmp_path / "m.onnx").graph.node) == 1500


def test_metadata_reaches_the_runtime(tmp_path):
    x, notes = sg.input("x", (2,)), {"classes": '["größer", "猫"]', "": "\0"}
    sg.export_onnx(sg.compile([x], -x, backend="numpy"), tmp_path / "m.onnx", metadata=notes)
    assert notes.items() <= session(tmp_path / "m.onnx").get_modelmeta().custom_metadata_map.items()


@pytest.mark.parametrize("metadata", [["a"], {"epoch": 3}, {3: "a"}, {"staticgraph.roles": "{}"}, {"a": "\ud800"}])
def test_bad_metadata_is_refused_before_anything_is_written(tmp_path, metadata):
    x = sg.input("x", (2,))
    with pytest.raises(sg.Error, match="metadata"):
        sg.export_onnx(sg.compile([x], -x, backend="numpy"), tmp_path / "m.onnx", metadata=metadata)
    assert not list(tmp_path.iterdir())
