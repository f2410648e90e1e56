"""``==`` and ``!=`` compare elements as operands, and identities as truth values."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import staticgraph as sg
import staticgraph.functions as F

IDS = np.int32([[0, 1, 3], [2, 0, 3]])


@pytest.mark.parametrize(
    "compare",
    [
        lambda ids: ids == 0,
        lambda ids: 0 != ids,  # noqa: SIM300
        lambda ids: np.int64(3) == ids,
        lambda ids: IDS[0] == ids,
        lambda ids: ids != [0, 1, 2],
        lambda ids: ids == ids[0],
        lambda ids: ids == ids.shape[1],
        lambda ids: ids.shape[0] != ids,
        lambda ids: ~(ids == 0) & (ids != 3),
        lambda ids: (ids == 0) == (ids < 2),
        lambda ids: (ids != 0)[:, None].astype("float32").sum(2),
    ],
)
def test_as_in_numpy(backend, compare):
    ids = sg.input("ids", ("rows", "columns"), "int32")
    assert_array_equal(sg.compile([ids], compare(ids), backend=backend)(IDS), compare(IDS))


def test_a_tensor_differs_from_itself_where_it_is_nan(backend):
    x = sg.input("x", (2,))
    assert sg.compile([x], F.where(x != x, 0, x), backend=backend)([np.nan, 1]).tolist() == [0, 1]


def test_as_the_condition_of_a_loop_and_a_branch(backend):
    n = sg.input("n", (), "int32")
    is_five = n == 5
    count = sg.while_loop(lambda i: i != n, lambda i: i + 1, n * 0, max_steps=9)
    function = sg.compile([n], sg.cond(is_five, lambda i: -i, lambda i: i, count), backend=backend)
    assert [function(5), function(3)] == [-5, 3]


def test_an_array_is_read_when_it_is_compared():
    ids, wanted = sg.input("ids", (3,), "int32"), IDS[0].copy()
    mask = ids == wanted
    wanted[...] = 7
    assert sg.compile([ids], mask)(IDS[0]).all()


def test_containers_and_conditions_go_by_identity():
    a, b, c = sg.input("a", (2,)), sg.input("b", (3,), "int32"), sg.parameter([1.0])
    mixed = [None, "a", 0.5, [1], b, c, a]
    assert mixed.index(a) == 6 and mixed.count(b) == 1 and a not in mixed[:-1]
    assert (a, b) == (a, b) != (b, a) and {a: 1, b: 2}[b] == 2
    assert a == a and a != b and not any([a == b, a != a, a == 0])
    with pytest.raises(sg.DTypeError, match="equal"):
        F.where(a == b, a, a)


def test_comparing_with_a_number_gives_a_mask(backend):
    """``ids == 0`` is how a padding mask is written, so it cannot be a plain False."""
    ids = sg.input("ids", (3,), "int32")
    x = F.cast(ids + 5, "float32")
    outputs = [F.where(ids == 0, 0.0, x), F.where(ids != 0, x, 0.0)]
    assert_array_equal(sg.compile([ids], outputs, backend=backend)([0, 1, 0]), [[0, 6, 0]] * 2)
    assert ids in [x, ids] and x not in [ids] and {ids: 1}[ids] == 1
