"""bfloat16 as the dtype of tensors, of state and in files."""

import json

import numpy as np
import onnxruntime
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim
from tests.library.cases import CASES, SUMMARIES
from tests.operators.checks import run

EVERY_VALUE = np.arange(1 << 16, dtype="u2").view(bfloat16)
PARTS = 4


def through_bfloat16(label):
    """Inputs of float32 that bfloat16 holds, and the results of a case and their gradients as float32."""
    case = CASES[label].astype("float32")
    arrays = [x.astype(bfloat16).astype("f4") if x.dtype.kind == "f" else x for x in case.arrays]
    xs = [sg.input(f"{label}{place}", x.shape, x.dtype) for place, x in enumerate(arrays)]
    floats = [x for x in xs if x.dtype == "float32"]

    def results(dtype):
        ys = list(case.build(*(F.cast(x, dtype) if x in floats else x for x in xs)))
        moving = [y for y in ys if y.dtype == dtype and label not in SUMMARIES]
        slopes = [g for g in sg.grad(moving, floats) if g is not None] if moving else []
        return [F.cast(y, "float32") for y in ys], slopes

    return xs, arrays, results("bfloat16"), results("float32")


def assert_near(results, references, share):
    for got, wanted in zip(results, references, strict=True):
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0.125)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=share * scale)


@pytest.mark.parametrize("label", CASES)
def test_each_function_is_near_its_float32(label, tmp_path):
    xs, arrays, (narrow, slopes), (wide, _) = through_bfloat16(label)
    function = sg.compile(xs, narrow + slopes, backend="numpy")
    got = function(*arrays)
    assert_near(got[: len(wide)], sg.compile(xs, wide, backend="numpy")(*arrays), 0.03)
    sg.export_onnx(function, tmp_path / "model.onnx", state="frozen")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    feeds = {x.name: np.asarray(array) for x, array in zip(xs, arrays)}
    assert_near(session.run(None, {x.name: feeds[x.name] for x in session.get_inputs()}), got, 0.05)


def test_native_code_rounds_as_numpy_does():
    cases = [through_bfloat16(label) for label in list(CASES)[::PARTS]]
    xs, arrays, ys = (
        [x for case in cases for x in part(case)] for part in (lambda c: c[0], lambda c: c[1], lambda c: c[2][0])
    )
    assert_near(*(sg.compile(xs, ys, backend=backend)(*arrays) for backend in ("native", "numpy")), 0.02)


def test_conversions_are_those_of_ml_dtypes(backend):
    near_ties = (EVERY_VALUE.view("u2").astype("u4")[:, None] << 16) + np.uint32([0, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    wide = near_ties.view("f4")
    narrowed, widened = run(backend, lambda x, y: [F.cast(x, "bfloat16"), F.cast(y, "float32")], wide, EVERY_VALUE)
    assert narrowed.dtype == bfloat16
    with np.errstate(invalid="ignore"):
        assert_array_equal(narrowed.astype("f4"), wide.astype(bfloat16).astype("f4"))
        assert_array_equal(widened, EVERY_VALUE.astype("f4"))


def test_sums_and_products_accumulate_in_float32(backend):
    results = run(backend, lambda x: [F.sum(x), x @ x, F.mean(x) * 4096], np.ones(4096, bfloat16))
    assert [(float(y), y.dtype) for y in results] == [(4096, bfloat16)] * 3


def test_an_optimizer_keeps_steps_that_are_too_small_for_the_weight(backend):
    w = sg.parameter(np.ones(2, bfloat16), "w")
    step = sg.compile([], [], updates=optim.SGD([w], lr=2**-12).minimize(F.sum(w)), backend=backend)
    for _ in range(64):
        step()
    assert_array_equal(w.value, np.full(2, 1 - 2**-6, bfloat16), strict=True)


def test_files_keep_its_bits(tmp_path):
    w, x = sg.state(EVERY_VALUE, "w"), sg.input("x", ())
    function = sg.compile([x], [w, F.cast(x, "bfloat16") * bfloat16(3)], backend="numpy")
    function.save_state(tmp_path / "state")
    function.save(tmp_path / "function")
    sg.export_onnx(function, tmp_path / "model.onnx")
    model = sg.import_onnx(tmp_path / "model.onnx")
    imported = sg.compile(model.inputs, model(*model.inputs), backend="numpy")
    for got in (
        sg.read_checkpoint(tmp_path / "state").arrays["w"],
        sg.load(tmp_path / "function")(1.0)[0],
        imported(1.0)[0],
    ):
        assert (got.dtype, got.tobytes()) == (bfloat16, EVERY_VALUE.tobytes())


def test_weights_of_another_program_load_as_floats_of_another_width(tmp_path):
    header = {"W": ([1, 2], [0, 4]), "b": ([1], [4, 6])}
    text = json.dumps({k: {"dtype": "BF16", "shape": s, "data_offsets": o} for k, (s, o) in header.items()}).encode()
    (tmp_path / "w.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + b"\x80\x3f" * 3)
    layer = nn.Linear(2, 1)
    layer.load(tmp_path / "w.safetensors")
    assert layer.W.value.tolist() == [[1, 1]]
