"""Scatters, padding, pooling and transposing loads at the sizes where the native backend takes another way."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import staticgraph as sg
import staticgraph.functions as F


@pytest.mark.parametrize("seed", range(4))
def test_batches_of_entries_add_up_whether_or_not_their_rows_are_apart(seed):
    rng = np.random.default_rng(seed)
    columns = int(rng.integers(1, 4))
    table, index = sg.input("table", ("rows", columns)), sg.input("index", ("samples", "each"), "int64")
    values = sg.input("values", ("samples", "each", columns))
    y = F.scatter_add(table, index, values)
    function = sg.compile([table, index, values], [y, F.sum(y, 0)], backend="native", threads=1 + seed % 3)
    for samples, each, overlap in (70, 600, 0), (67, 555, 1), (65, 513, 40), (128, 1024, 0), (99, 700, -20):
        own = 50 + 60 * np.arange(samples)[:, None] + rng.integers(60 + overlap, size=(samples, each))
        start = rng.normal(size=(8192, columns)).astype("f4")
        added = rng.normal(size=(samples, each, columns)).astype("f4")
        expected = start.astype("f8")
        np.add.at(expected, own, added)
        got, sums = function(start, own, added)
        assert_allclose(got, expected, atol=1e-5)
        assert_allclose(sums, expected.sum(0), atol=1e-2)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_long_and_empty_lists_along_any_axis(axis):
    rng = np.random.default_rng(axis)
    counts = [0, 1, 255, 256, 257, 512, 513, 0, 3000]
    index = rng.permutation(np.repeat(np.arange(len(counts)), counts))
    values = np.moveaxis(rng.uniform(size=(len(index), 5, 23)).astype("f4"), 0, axis).copy()
    expected = np.zeros((len(counts), 5, 23))
    np.add.at(expected, index, np.moveaxis(values, axis, 0))
    x, places = sg.input("x", values.shape), sg.input("places", index.shape, "int64")
    zeros = F.zeros(np.moveaxis(expected, 0, axis).shape)
    function = sg.compile([x, places], F.scatter_add(zeros, (*[slice(None)] * axis, places), x), backend="native")
    assert_allclose(np.moveaxis(function(values, index), axis, 0), expected, rtol=2e-6)


@pytest.mark.parametrize("mode", ["edge", "reflect", "wrap"])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_padding_with_elements_at_any_size(mode, order):
    rng, widths = np.random.default_rng(0), [(0, 0), (3, 1), (2, 4)]
    x = sg.input("x", ("a", "b", "c"))
    function = sg.compile([x], F.pad(F.transpose(x, order), widths, mode) + 1, backend="native")
    for shape in (5, 6, 1100), (7, 5, 1025), (6, 8, 5):
        array = rng.normal(size=shape).astype("f4")
        assert_array_equal(function(array), np.pad(array.transpose(order), widths, mode) + 1)


@pytest.mark.parametrize(("kernel", "stride"), [((5, 5), 1), ((9, 7), 2), ((3, 3, 3), 1)])
def test_overlapping_maxima_keep_nan(kernel, stride):
    array = np.random.default_rng(0).normal(size=(2, 3, *(11 + k for k in kernel))).astype("f4")
    array.flat[::401] = np.nan
    x, pad, axes = sg.input("x", array.shape), [k // 2 for k in kernel], tuple(range(2, array.ndim))
    function = sg.compile([x], F.max_pooling_nd(x, kernel, stride, pad, cover_all=False), backend="native")
    padded = np.pad(array, [(0, 0), (0, 0), *zip(pad, pad)], constant_values=-np.inf)
    maxima = sliding_window_view(padded, kernel, axes).max(tuple(range(-len(kernel), 0)))
    assert_array_equal(function(array), maxima[(..., *[slice(None, None, stride)] * len(kernel))])


@pytest.mark.parametrize(("channels", "groups", "kernel", "stride"), [(19, 1, 1, 1), (24, 24, 3, 1), (16, 1, 3, 2)])
def test_large_images_with_their_channels_first(channels, groups, kernel, stride):
    rng = np.random.default_rng(channels)
    w, b = (rng.normal(size=shape).astype("f4") for shape in ((channels, channels // groups, kernel, kernel), channels))
    x = sg.input("x", ("n", channels, "height", "width"))
    y = F.relu(F.convolution_2d(x * 2, w, b, stride, kernel // 2, groups=groups))
    function, oracle = sg.compile([x], y, backend="native"), sg.compile([x], y, backend="numpy", optimize=False)
    for shape in (2, channels, 77, 91), (2, channels, 70, 67):
        array = rng.normal(size=shape).astype("f4")
        assert_allclose(function(array), oracle(array), atol=2e-4)
