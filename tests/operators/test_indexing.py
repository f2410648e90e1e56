"""Indices against NumPy, and those that are out of range."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import staticgraph as sg
import staticgraph.functions as F
from tests.operators.cases import draw_case
from tests.operators.checks import normal, run


@pytest.mark.parametrize("named", [False, True], ids=["fixed", "named"])
def test_random_index_mixes_match_numpy(named):
    for seed in range(150):
        case = draw_case("get_item", seed, smallest=seed % 4 > 0)
        (data,), index, (x,) = case.arrays, case.options["slices"], case.placeholders(named=named)
        weights, slope = np.random.default_rng(seed).integers(1, 9, data[index].shape) * 1.0, np.zeros(data.shape)
        np.add.at(slope, index, weights)
        computed = [
            F.cast(i, i.dtype)
            if seed % 2 and np.asarray(i).dtype.kind == "i" and np.ndim(i) and isinstance(i, np.ndarray)
            else i
            for i in index
        ]
        y = x[tuple(computed)]
        got = sg.compile([x], [y, sg.grad(y, x, [np.asarray(weights)])], backend="numpy")(data)
        assert_array_equal(got[0], data[index], err_msg=repr(case), strict=True)
        assert_array_equal(got[1], slope, err_msg=repr(case))


def test_any_dtype_with_index_inputs(backend):
    arrays = [(np.arange(24) % 5).reshape(2, 3, 4).astype(d) for d in ("float16", "int64", "uint8", "int8", "bool")]
    rows, columns = np.int32([[1], [-2]]), np.int64([3, -4, 3])
    results = run(backend, lambda i, j, *xs: [x[i, ::-2, j] for x in xs], rows, columns, *arrays)
    for got, array in zip(results, arrays):
        assert_array_equal(got, array[rows, ::-2, columns], strict=True)


def test_repeated_indices_add_their_gradients(backend):
    """An element picked several times receives the sum of the gradients of its copies."""
    x = sg.input("x", (4,))
    picked = x[np.array([0, 2, 0, 0, 3, -1])]
    slope = sg.grad(F.sum(picked * np.float32([1, 2, 4, 8, 16, 32])), x)
    assert_array_equal(sg.compile([x], slope, backend=backend)(normal(4)), [13, 0, 2, 48])


def test_bounds_made_of_named_sizes_follow_python():
    def select(x, n, k):
        return [
            x[:k],
            x[-k:],
            x[:-k],
            x[n - 3 :],
            x[: n - 1],
            x[k - 2 :: -1],
            x[n // 2 :],
            x[k : -k - 3 : -2],
            x[:: 10**30],
        ]

    x, other = sg.input("x", ("n",), "int32"), sg.input("other", ("k",))
    outputs = select(x, x.shape[0], other.shape[0])
    for n in range(6):
        function = sg.compile([x, other], outputs, backend="numpy", optimize=False)
        for k in range(7):
            got = function(np.arange(n), np.zeros(k))
            assert [part.tolist() for part in got] == select(list(range(n)), n, k), (n, k)


RUN_TIME = {  # Each takes a table of (4, 2) and two indices, and lists values that are out of range.
    "get_item": (lambda w, i: w[i], [4, -5]),
    "get_item on two axes": (lambda w, i: w[np.array([0, 1]), i], [2, -3]),
    "embed_id": (lambda w, i: F.embed_id(i, w), [4, -1]),
    "embed_id with ignore_label": (lambda w, i: F.embed_id(i, w, ignore_label=-1), [4, -2]),
    "softmax_cross_entropy": (lambda w, i: F.softmax_cross_entropy(w[:2], i, class_weight=[1.0, 2.0]), [2, -2]),
    "sigmoid_cross_entropy": (lambda w, i: F.sigmoid_cross_entropy(w[0], i), [2, -2]),
}


@pytest.mark.parametrize("name", RUN_TIME)
def test_out_of_range_at_run_time_is_refused_and_changes_nothing(backend, name):
    build, wrong = RUN_TIME[name]
    table, index = sg.parameter(np.ones((4, 2), np.float32)), sg.input("index", (2,), "int64")
    step = sg.compile([index], [], updates={table: table - sg.grad(build(table, index), table)}, backend=backend)
    for value in [*wrong, 2**32, 2**63 - 1, -(2**63)]:
        with pytest.raises(sg.BoundsError, match=f"{name.split()[0]}.* {value} .*expected"):
            step([0, value])
    assert_array_equal(table.value, np.ones((4, 2)))
    step([0, 1])
    assert (table.value != 1).any()


@pytest.mark.parametrize("index", [3, -4, [0, 3], (slice(None), 2), ([0], [-3]), 2**70, np.uint64([2**64 - 1])])
def test_constant_out_of_range_is_refused_once_the_size_is_known(index):
    with pytest.raises(sg.BoundsError, match="get_item.*expected"):
        sg.input("x", (3, 2))[index]
    x = sg.input("x", ("n", "m"))
    with pytest.raises(sg.BoundsError, match="get_item.*expected"):
        sg.compile([x], x[index], backend="numpy")(np.ones((3, 2)))
