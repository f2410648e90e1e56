"""The maxima of regions, whose loop runs for as long as the largest bin needs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import staticgraph as sg
import staticgraph.functions as F
from tests.library import models as M

X, ROIS, IMAGES = sg.input("x", (2, 3, "h", 9)), sg.input("rois", ("r", 4)), sg.input("images", ("r",), "int32")


def test_regions_of_any_size_and_place(backend):
    rng = np.random.default_rng(0)
    x, images = rng.normal(size=(2, 3, 7, 9)).astype("f4"), rng.integers(2, size=30, dtype="i4")
    rois = rng.uniform(-4, 13, (30, 4)).astype("f4")
    rois[:2] = [-90, -70, 60, 80], [0, 0, 7, 9]
    pooled = [pool(X, ROIS, IMAGES, (2, 3), 1.0) for pool in (F.roi_max_pooling_2d, F.roi_max_align_2d)]
    function = sg.compile([X, ROIS, IMAGES], pooled, backend=backend)
    whole, aligned = function(x, rois, images)
    assert_array_equal(whole, M.roi_pooling(np.max, x, rois, images, (2, 3), empty=-np.inf))
    assert_allclose(aligned, M.roi_align(True, x, rois.astype("f8"), images, (2, 3)), atol=1e-5)
    assert [y.shape for y in function(x, rois[:0], images[:0])] == [(0, 3, 2, 3)] * 2
    with pytest.raises(sg.BoundsError):
        function(x[:, :, :0], rois, images)


def test_the_gradient_goes_to_the_first_maximum_or_nan():
    x = np.zeros((2, 3, 4, 9), "f4")
    x[1, 1, 1, 4] = x[1, 1, 2, 2] = 1
    x[1, 2, 2, 3] = x[1, 2, 3, 2] = np.nan
    expected = np.zeros_like(x)
    expected[1, 0, 1, 2] = expected[1, 1, 1, 4] = expected[1, 2, 2, 3] = 1
    gradient = sg.grad(F.sum(F.roi_max_pooling_2d(X, ROIS, IMAGES, 1, 1.0)), X)
    function = sg.compile([X, ROIS, IMAGES], gradient, backend="numpy")
    assert_array_equal(function(x, [[1, 2, 4, 6]], [1]), expected)
