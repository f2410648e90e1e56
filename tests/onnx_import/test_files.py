"""Files that are damaged, unsupported, or have their weights beside them."""

import os

import numpy as np
import onnx
import pytest

import staticgraph as sg
from tests.onnx_import.models import assert_same, compiled, normal, parse
from tests.onnx_import.test_module import classifier

WEIGHTS = normal(2, 3)


def external(folder, location="weights.bin", **entries):
    """The path of a model whose weights are said to be at ``location``."""
    model = parse("float[2, 3] x", "y = Add(x, w)", w=WEIGHTS)
    (tensor,) = model.graph.initializer
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_external_data_is_read_from_the_folder_of_the_model(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "weights.bin").write_bytes(bytes(5) + WEIGHTS.tobytes() + bytes(3))
    module = sg.import_onnx(external(tmp_path, "data/weights.bin", offset=5, length=24))
    assert_same([module.state_dict()["w"]], [WEIGHTS], 0)


def test_a_download_cache_of_links_is_read(tmp_path):
    blob = external(tmp_path / "blobs")
    (tmp_path / "blobs" / "123").write_bytes(WEIGHTS.tobytes())
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot" / "model.onnx").symlink_to(blob)
    (tmp_path / "snapshot" / "weights.bin").symlink_to(tmp_path / "blobs" / "123")
    assert_same([sg.import_onnx(tmp_path / "snapshot" / "model.onnx").state_dict()["w"]], [WEIGHTS], 0)


@pytest.mark.parametrize("location", ["../other.bin", "..\\other.bin", "{}/other.bin", "link.bin", "up/other.bin"])
def test_external_data_outside_the_folder_is_refused(tmp_path, location):
    (tmp_path / "other.bin").write_bytes(WEIGHTS.tobytes())
    path = external(tmp_path / "model", location.format(tmp_path))
    (path.parent / "link.bin").symlink_to(tmp_path / "other.bin")
    (path.parent / "up").symlink_to(tmp_path)
    with pytest.raises(sg.FormatError, match="outside the model's folder"):
        sg.import_onnx(path)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"offset": 4}, "expected 24 bytes"),
        ({"offset": -4}, "expected 24 bytes"),
        ({"length": 20}, "expected 24 bytes"),
        ({"offset": "far"}, "damaged"),
        ({"location": "missing.bin"}, "not a file"),
        ({"location": "pipe"}, "not a file"),
        ({"location": "x" * 5000}, "external data"),
    ],
)
def test_bad_external_data_is_refused(tmp_path, entries, message):
    (tmp_path / "weights.bin").write_bytes(WEIGHTS.tobytes())
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(sg.FormatError, match=f"tensor 'w'.*{message}"):
        sg.import_onnx(external(tmp_path, **entries))


def test_a_proto_does_not_read_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "weights.bin").write_bytes(WEIGHTS.tobytes())
    monkeypatch.chdir(tmp_path)
    with pytest.raises(sg.FormatError, match="pass the model's path"):
        sg.import_onnx(onnx.load(external(tmp_path), load_external_data=False))


def test_what_is_no_model_is_refused(tmp_path):
    (tmp_path / "notes.onnx").write_text("version https://git-lfs\n")
    for name in ("notes.onnx", "missing.onnx", ""):
        with pytest.raises(sg.FormatError, match=name or "cannot read"):
            sg.import_onnx(tmp_path / name)
    with pytest.raises(sg.DTypeError, match="expected a path"):
        sg.import_onnx(3)


def test_a_file_cut_short_is_refused():
    model = classifier()
    del model.opset_import[1]
    data = model.SerializeToString()
    for length in range(len(data)):
        with pytest.raises(sg.FormatError):
            sg.import_onnx(data[:length])


def test_a_changed_byte_gives_a_model_or_an_error_of_ours():
    data, rng, refused = classifier().SerializeToString(), np.random.default_rng(0), 0
    for place in range(len(data)):
        damaged = bytearray(data)
        damaged[place] = rng.integers(256)
        try:
            module = sg.import_onnx(bytes(damaged))
            module(*module.inputs, train=True)
        except sg.Error:
            refused += 1
    assert refused > len(data) // 4


def test_one_error_lists_every_unsupported_operator():
    nodes = """a = NonZero(x)  b = custom.Fancy(x)  c = NonZero(x)  d = Gelu(x)
        y = If(on) <then_branch = t () => (float[] p) { p = Unique(x) },
            else_branch = e () => (float[] q) { q = Abs(x) }>"""
    with pytest.raises(sg.FormatError, match=r"\(opset 18\): Gelu, NonZero, Unique, custom.Fancy$"):
        sg.import_onnx(parse("float[2, 2] x", nodes, on=True))


@pytest.mark.parametrize(
    ("inputs", "nodes", "opset", "message"),
    [
        ("float[2] x", "y = Relu(x)", 99, "got opset 99"),
        ("float[2] x", "y = Add <broadcast = 1> (x, x)", 6, "Add; convert the model"),
        ("float[2] x", "y = Relu(z)", 18, "'z' is used"),
        ("float[2] x", "y = Add(x, y)", 18, "'y' is used"),
        ("float[2] x", "y = Add(x)", 18, "got 1 inputs, expected 2"),
        ("float[2] x", "y = Concat(x, x)", 18, "'axis' is missing"),
        ("float[2] x", "y = ReduceMax <axes = [0]> (x)", 18, "does not have in opset 18"),
        ("float[2] x", 'y = Softmax <axis = "0"> (x)', 18, "expected INT"),
        ("float[2] x, float[3] z", "y = Add(x, z)", 18, r"Add node 'y'.*\(2,\) and \(3,\)"),
        ("uint16[2] x", "y = Identity(x)", 18, "input 'x'.*uint16"),
        ("float[] x", "y = Relu(x)", 18, "declares no shape"),
    ],
)
def test_a_bad_graph_is_refused_with_its_cause(inputs, nodes, opset, message):
    with pytest.raises(sg.Error, match=message):
        sg.import_onnx(parse(inputs, nodes, opset))


def with_function(nodes):
    model = parse("float[2, 3] x", "y = custom.Layer <slope = 0.5> (x, w)", w=WEIGHTS)
    header = '<domain: "custom", opset_import: ["" : 18, "custom" : 1]> Layer <slope> (a, b) => (c)'
    model.functions.append(onnx.parser.parse_function(f"{header} {{ {nodes} }}"))
    return model


def test_functions_of_the_model_are_expanded():
    module = sg.import_onnx(with_function("s = Add(a, b)  c = LeakyRelu <alpha: float = @slope> (s)"))
    assert_same(compiled(module)(WEIGHTS), [np.where(WEIGHTS > 0, 2 * WEIGHTS, WEIGHTS)])
    assert len(module.parameters()) == 1


def test_a_function_that_calls_itself_is_refused():
    with pytest.raises(sg.FormatError, match="calls itself"):
        sg.import_onnx(with_function("c = custom.Layer(a, b)"))
