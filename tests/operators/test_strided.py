"""``as_strided`` against a model of logical views that tracks the cell of every element."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import staticgraph as sg
import staticgraph.functions as F
from tests.operators import models
from tests.operators.cases import Draw, draw_view
from tests.operators.checks import run

A = np.arange(12.0).reshape(3, 4)
EXAMPLES = [  # The base, how x derives from it, x's strides and offset, the arguments, y, and the gradient of x.
    (np.arange(4.0), lambda a: a[:], (1,), 0, ((4,), (-1,), 3), [3, 2, 1, 0], np.ones(4)),
    (A.ravel(), lambda a: a.reshape(3, 4), (4, 1), 0, ((2, 3, 4), (0, 4, 1), 0), [A, A], np.full((3, 4), 2)),
    (A, lambda a: a[::-1], (-4, 1), 8, ((12,), (1,), 0), np.arange(12), np.ones((3, 4))),
    (
        np.arange(8.0),
        lambda a: F.as_strided(a, (3, 3), (-1, 2), 3),
        (-1, 2),
        3,
        ((3, 3), (1, 2), 0),
        [[0, 2, 4], [1, 3, 5], [2, 4, 6]],
        [[0.5, 0.5, 0], [2, 2, 1], [1, 0.5, 0.5]],
    ),
]


@pytest.mark.parametrize("declared", [False, True], ids=["derived", "declared"])
@pytest.mark.parametrize("example", EXAMPLES, ids=["reversed", "repeated", "flipped", "overlapping"])
def test_the_four_examples(backend, example, declared):
    base, derive, strides, offset, arguments, expected, slope = example
    if declared:
        base = base.ravel()[models.cells(np.shape(slope), strides, offset)]
        source = x = sg.input("x", base.shape, "float64", strides=strides, storage_offset=offset)
    else:
        source = sg.input("base", base.shape, "float64")
        x = derive(source * 1)
    y = F.as_strided(x, *arguments)
    got, gradient = sg.compile([source], [y, sg.grad(y, x)], backend=backend)(base)
    assert_array_equal(got, expected)
    assert_array_equal(gradient, slope)


def derive(draw, x, cells, length):
    """One random view of ``x``, and the cell of each of its elements."""
    kind = draw.int(0, 4) if cells.ndim else 3
    if kind == 0:
        ends = [slice(draw.one_of(None, draw.axis(size)), None, draw.one_of(1, -1, 2)) for size in cells.shape]
        index = (*[draw.one_of(span, span, draw.axis(size)) for span, size in zip(ends, cells.shape)], None)
        return x[index], cells[index]
    if kind == 1:
        axes = draw.rng.permutation(cells.ndim)
        return F.transpose(x, axes), cells.transpose(axes)
    if kind == 2 and (np.diff(cells.ravel()) == 1).all():
        return F.reshape(x, cells.shape[::-1]), cells.reshape(cells.shape[::-1])
    if kind == 3:
        shape = (2, *(size + (size == 1) for size in cells.shape))
        return F.broadcast_to(x, shape), np.broadcast_to(cells, shape)
    view = draw_view(draw, length)
    return F.as_strided(x, *view), models.cells(*view)


def shared(sums, cells):
    return sums[cells] / np.bincount(cells.ravel(), minlength=len(sums))[cells]


@pytest.mark.parametrize("seed", range(60))
def test_chains_of_views_match_the_model(seed):
    draw, declared = Draw(seed), seed % 2
    if declared:
        shape, strides, offset = draw_view(draw, 14)
        own = models.cells(shape, strides, offset)
        source = sg.input("x", shape, "float64", strides=strides, storage_offset=offset)
    else:
        shape = draw.shape(1, 3)
        own = np.arange(np.prod(shape)).reshape(shape)
        source = sg.input("x", shape, "float64")
    row = np.zeros(own.max() + 1)
    row[own] = draw.normal(*shape)
    x, cells = source, own
    for _ in range(draw.int(0, 3)):
        x, cells = derive(draw, x, cells, len(row))
    view = draw_view(draw, len(row))
    read = models.cells(*view)
    y, gy = F.as_strided(x, *view), draw.normal(*read.shape)
    outputs = [y, F.as_strided(x, (), ()), *sg.grad(y, [x, source], [gy])]
    got, first, gx, whole = sg.compile([source], outputs, backend="numpy")(np.asarray(row[own]))
    sums = np.bincount(read.ravel(), gy.ravel(), len(row))
    assert_array_equal(got, row[read])
    assert first == row[cells.flat[0]]
    assert_allclose(gx, shared(sums, cells), atol=1e-12)
    # Elements of a declared input that share a cell may split its sum in any way.
    covered = np.isin(np.arange(len(row)), own)
    assert_allclose(np.bincount(own.ravel(), whole.ravel()), sums * covered, atol=1e-12)


def test_other_operators_start_a_new_base():
    def build(a):
        x = a[::-1]
        fresh = [x + 0, F.cast(x, x.dtype), F.stop_gradient(x), F.sum(x, ()), F.pad(x, 0, "constant"), F.dropout(x, 0)]
        fresh += [F.squeeze(x), F.expand_dims(x, 0), F.flip(a, 0), F.concat([x]), *F.split_axis(x, 1, 0)]
        fresh += [x.reshape(12), a[[2, 1, 0]]]
        return [F.as_strided(y, (12,), (1,), 0) for y in fresh]

    for got in run("numpy", build, np.asfortranarray(A)):
        assert_array_equal(got, A[::-1].ravel())


def test_declared_input_of_any_dtype_reads_zero_in_gaps_and_the_first_of_a_shared_cell(backend):
    xs = [sg.input(name, (2, 2), name, strides=(2, 2), storage_offset=1) for name in ("float16", "int64", "bool")]
    function = sg.compile(xs, [F.as_strided(x, (6,), (1,), 0) for x in xs], backend=backend)
    for x, got in zip(xs, function(*(np.array([[1, 2], [0, 4]]).astype(x.dtype) for x in xs))):
        assert_array_equal(got, np.array([0, 1, 0, 2, 0, 4]).astype(x.dtype), strict=True)


def test_empty_and_single_views_take_no_stride(backend):
    def build(x):
        empty = F.as_strided(x, (0, 3), (2**62, -7), 99)
        return empty, sg.grad(empty, x), F.as_strided(x, (1, 2), (2**62, 1), 5)

    empty, slope, single = run(backend, build, A)
    assert empty.shape == (0, 3)
    assert_array_equal(slope, np.zeros_like(A))
    assert_array_equal(single, [[5, 6]])


def test_sliding_windows_over_a_named_length(backend):
    x = sg.input("x", ("n",))
    y = F.as_strided(x[::-1], (x.shape[0] - 2, 3), (-1, -1))
    function = sg.compile([x], [y, sg.grad(y, x)], backend=backend)
    for data, counts in [([1, 2, 3], [1, 1, 1]), ([1, 2, 3, 4, 5, 6], [1, 2, 3, 3, 2, 1])]:
        windows, slope = function(data)
        assert_array_equal(windows, np.lib.stride_tricks.sliding_window_view(data[::-1], 3))
        assert_array_equal(slope, counts)
    with pytest.raises(sg.ShapeError, match="as_strided.*n=1"):
        function([1])


def test_named_size_that_is_stretched_from_one_gets_stride_zero():
    x = sg.input("x", ("n", 2))
    wide = F.broadcast_to(x, (3, 2))
    function = sg.compile([x], sg.grad(F.as_strided(wide, (2,), (1,)), wide), backend="numpy")
    assert_allclose(function(np.ones((1, 2))), np.full((3, 2), 1 / 3))
    assert_array_equal(function(np.ones((3, 2))), [[1, 1], [0, 0], [0, 0]])


any_strides = st.integers(-12, 12) | st.sampled_from([-90, 200])


@settings(max_examples=150)
@given(
    st.lists(st.tuples(st.integers(1, 9), any_strides), max_size=4),
    st.integers(0, 3),
)
def test_the_gradient_adds_into_every_cell_of_any_view(axes, spare):
    shape, strides = [size for size, _ in axes], [stride for _, stride in axes]
    offset = spare - sum((size - 1) * stride for size, stride in axes if stride < 0)
    cells = models.cells(shape, strides, offset)
    gy, expected = np.random.default_rng(0).integers(-9, 9, shape).astype("f4"), np.zeros(cells.max() + 1 + spare, "f4")
    np.add.at(expected, cells, gy)
    x, seed = sg.input("x", expected.shape), sg.input("gy", shape)
    gradient = sg.grad(F.as_strided(x, shape, strides, offset), x, seed)
    assert_array_equal(sg.compile([x, seed], gradient, backend="numpy")(expected, gy), expected)
