"""int16, filled tensors and division, against NumPy, on each backend and through both exports."""

import subprocess

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import staticgraph as sg
import staticgraph.functions as F
from tests.c_export.test_export_c import build
from tests.onnx_export.runtime import session

SAMPLES = np.int16([[-32768, 16384, 32767], [-1, 0, 300]])


def values(lib, x, cast):
    """The same text for NumPy and for ``F``."""
    rows, real = x.shape[0], cast(x, "float32")
    converted = [real / 32768, cast(x, "int32"), cast(x, "bool"), cast(real / 3, "int16")]
    wrapped = [x + x, x * x, -x, lib.maximum(x, 2), lib.where(x > 0, x, x[::-1]), x.T, x.max(1), x.min(0)]
    padded = lib.pad(x, 1, "constant", constant_values=-300)
    divided = [x // 7, x % -7, real // 2.5, real % -2.5]
    shaped = [lib.zeros((rows, 2), "float32"), lib.ones(rows + 1, "int16"), lib.full((2, rows), rows, "float64")]
    alike = [lib.zeros_like(x), lib.ones_like(x, "bool"), lib.full_like(real, -np.inf), lib.full_like(x, x[0, 0])]
    return [*converted, *wrapped, padded, *divided, *shaped, *alike]


def function_on(backend):
    x = sg.input("x", ("rows", 3), "int16")
    return sg.compile([x], values(F, x, F.cast), backend=backend)


def check_answers(call):
    for samples in (SAMPLES, SAMPLES[:1]):
        for got, expected in zip(call(samples), values(np, samples, np.ndarray.astype), strict=True):
            assert_array_equal(got, expected, strict=True)


def test_on_each_backend(backend):
    check_answers(function_on(backend))


def test_through_onnx_and_back(tmp_path):
    sg.export_onnx(function_on("numpy"), path := tmp_path / "model.onnx")
    runtime, model = session(path), sg.import_onnx(path)
    check_answers(lambda samples: runtime.run(None, {"x": samples}))
    check_answers(sg.compile(model.inputs, model(*model.inputs), backend="numpy"))


def test_in_exported_c(tmp_path):
    x = sg.input("x", ("rows", 3), "int16")
    expected = values(np, SAMPLES, np.ndarray.astype)
    y = F.concat([F.cast(value, "float64").reshape(-1) for value in values(F, x, F.cast)], 0)
    sg.export_c(sg.compile([x], y, backend="numpy"), tmp_path, name="net", processor="portable", rows=2)
    (tmp_path / "user.c").write_text(
        '#include <stdio.h>\n#include "net.h"\n'
        f"static const int16_t x[] = {{{', '.join(map(str, SAMPLES.flat))}}};\n"
        f"static double y[{sum(value.size for value in expected)}];\n"
        "int main(void) { return net_step(x, y) || !fwrite(y, sizeof y, 1, stdout); }\n"
    )
    build(tmp_path, "user.c", "net.c")
    written = subprocess.run([tmp_path / "a.out"], capture_output=True, check=True).stdout
    assert_array_equal(np.frombuffer(written), np.concatenate([value.ravel() for value in expected]))


def test_int16_state_survives_a_checkpoint(tmp_path):
    kept = sg.state(SAMPLES, name="kept")
    function = sg.compile([], kept, updates={kept: kept[::-1]}, backend="numpy")
    function.save_state(tmp_path / "state")
    function()
    function.load_state(tmp_path / "state")
    assert_array_equal(kept.value, SAMPLES, strict=True)


def test_a_fill_value_gets_the_sum_of_the_gradients():
    x, value = sg.input("x", ("n",)), sg.constant(2.0)
    assert sg.compile([x], sg.grad(F.sum(F.full_like(x, value) * x), value), backend="numpy")([1, 2, 4]) == 7


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: F.zeros((2, -1)), "zeros"),
        (lambda: F.zeros(2, 3), "zeros: got dtype 3"),
        (lambda: F.ones((2.5,)), "ones"),
        (lambda: F.full(2, [1, 2]), "expected a scalar"),
        (lambda: F.full_like(SAMPLES, 0.5), "int16 cannot hold"),
        (lambda: F.full(2, 40000, "int16"), "int16 cannot hold"),
        (lambda: function_on("numpy")([[1, 2, 40000]]), "int16 cannot hold"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(sg.Error, match=words):
        call()
