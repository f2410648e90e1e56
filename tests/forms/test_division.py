"""``//`` and ``%`` against NumPy's, which round as Python's do."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import staticgraph as sg
import staticgraph.functions as F
from tests.onnx_export.runtime import assert_exports

FLOATS = [-np.inf, -6e4, -7.5, -3, -1, -0.1, -0.0, 0, 1e-4, 0.1, 1, 3, 7.5, 6e4, np.inf, np.nan]


def pairs(dtype):
    if np.dtype(dtype).kind == "f":
        far = np.random.default_rng(0).uniform(-1, 1, 40) * 2.0 ** (np.finfo(dtype).nmant + 2)
        return np.meshgrid(np.array([*FLOATS, *far], dtype), np.array(FLOATS, dtype))
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = np.array([least, least + 1, -7, -3, -1, 1, 2, 3, 7, most - 1, most], dtype)
    return np.meshgrid(np.append(values, values.dtype.type(0)), values)


def placeholders(*arrays):
    return [sg.input(name, array.shape, array.dtype) for name, array in zip("ab", arrays)]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "int16", "int32", "int64"])
def test_every_pair_of_awkward_values(dtype, backend):
    a, b = placeholders(*(arrays := pairs(dtype)))
    with np.errstate(all="ignore"):
        results, expected = sg.compile([a, b], [a // b, a % b], backend=backend)(*arrays), np.divmod(*arrays)
    for got, wanted in zip(results, expected):
        assert_array_equal(got, wanted, strict=True)
        assert_array_equal(np.signbit(got[got == 0]), np.signbit(wanted[wanted == 0]))


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "int64"])
def test_the_ends_of_the_integers_through_onnxruntime(dtype, tmp_path):
    a, b = placeholders(*(arrays := pairs(dtype)))
    assert_exports(tmp_path / "division.onnx", [a, b], [a // b, a % b], list(arrays))


def test_numbers_arrays_and_named_sizes_on_either_side():
    x, values = sg.input("x", ("n",), "int32"), np.int32([-7, 2, 35])
    (n,) = x.shape
    ys = [x // 16, x % -16, 9 // x, 9 % x, values[::-1] // x, x // n, x % n, n // x, n % x]
    expected = [values // 16, values % -16, 9 // values, 9 % values, values[::-1] // values]
    assert_array_equal(sg.compile([x], ys)(values), [*expected, *divmod(values, 3), *divmod(3, values)])


@pytest.mark.parametrize("function", [F.floor_divide, F.remainder])
def test_what_is_refused(function, backend):
    x = sg.input("x", (2,), "int32")
    with pytest.raises(sg.BoundsError, match="division by zero"):
        sg.compile([x], function(7, x), backend=backend)([1, 0])
    with pytest.raises(sg.BoundsError, match="division by zero"):
        sg.compile([x], function(x, 0), backend=backend)([1, 2])
    with pytest.raises(sg.DTypeError, match=function.__name__):
        function(x, F.cast(x, "float32"))


def test_gradients_where_the_remainder_or_the_divisor_is_zero():
    a, b = sg.constant([6.0, -6.0, 1.0]), sg.constant([-3.0, 3.0, 0.0])
    assert_array_equal(sg.compile([], sg.grad(a // b, [a, b]))(), np.zeros((2, 3)))
    assert_array_equal(sg.compile([], [g[:2] for g in sg.grad(a % b, [a, b])])(), [[1, 1], [2, 2]])
