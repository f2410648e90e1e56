"""Exported files keep the edges of windows, tiny values and the refusal of a bad index."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import staticgraph as sg
import staticgraph.functions as F
from tests.onnx_export.runtime import session
from tests.operators.checks import normal, run


def on_onnxruntime(build, tmp_path, *arrays):
    xs = [sg.input(f"x{place}", array.shape, array.dtype) for place, array in enumerate(arrays)]
    sg.export_onnx(sg.compile(xs, build(*xs)), tmp_path / "model.onnx")
    runtime = session(tmp_path / "model.onnx")
    return lambda *given: runtime.run(None, {x.name: array for x, array in zip(xs, given)})


@pytest.mark.parametrize(
    ("ksize", "stride", "pad", "cover_all", "size"),
    [(2, 2, 0, True, (4, 3)), (3, 2, 1, True, (4, 4)), (3, 2, 0, False, (3, 2))],
)
def test_exported_pooling_keeps_its_edge_windows(backend, tmp_path, ksize, stride, pad, cover_all, size):
    """Exported max pooling has the same partial windows, and padding never wins the maximum."""
    data = -1 - np.abs(normal(2, 3, 7, 6))
    margins = [(0, 0), (0, 0), (pad, pad + stride), (pad, pad + stride)]
    padded = np.pad(data, margins, constant_values=-np.inf)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (ksize, ksize), (2, 3))
    expected = windows[:, :, ::stride, ::stride].max((4, 5))[:, :, : size[0], : size[1]]
    x = sg.input("x", ("batch", 3, 7, 6))
    y = F.max_pooling_2d(x, ksize, stride=stride, pad=pad, cover_all=cover_all)
    f = sg.compile([x], y, backend=backend)
    assert_array_equal(f(data), expected)
    path = str(tmp_path / "pool.onnx")
    sg.export_onnx(f, path)
    assert_array_equal(session(path).run(None, {"x": data})[0], expected)


def test_small_logarithms_of_a_softmax(tmp_path):
    def loss_and_slope(x):
        loss = F.softmax_cross_entropy(x, [1])
        return [loss, -sg.grad(loss, x)[0, 1]]

    x = np.float32([[0, 25, 0]])
    assert_allclose(on_onnxruntime(loss_and_slope, tmp_path, x)(x), 2 * np.exp(-25), rtol=1e-5)


@pytest.mark.parametrize(
    "use",
    [
        lambda t: F.embed_id(t, np.eye(3, dtype="float32")),
        lambda t: F.softmax_cross_entropy(np.eye(2, 3, dtype="float32"), t),
        lambda t: F.one_hot(t, 3),
        lambda t: sg.grad(F.select_item(w := sg.parameter(np.eye(2, 3)), t), w),
    ],
)
def test_exported_onnx_refuses_an_index_out_of_range(tmp_path, use):
    good = np.int32([0, 2])
    exported = on_onnxruntime(use, tmp_path, good)
    assert_allclose(exported(good)[0], run("numpy", use, good), rtol=1e-6)
    for bad in (-2, 3):
        with pytest.raises(Exception, match="out of data bounds"):
            exported(np.int32([0, bad]))
