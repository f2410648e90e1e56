"""Large inputs and results are used where the caller has them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import staticgraph as sg
import staticgraph.functions as F

SHAPE = (256, 256)
VALUES = np.random.default_rng(0).normal(size=SHAPE).astype(np.float32)


def at_byte(offset):
    array = np.zeros(VALUES.nbytes + 128, np.uint8)
    start = -array.ctypes.data % 64 + offset
    view = array[start : start + VALUES.nbytes].view(np.float32).reshape(SHAPE)
    view[...] = VALUES
    return view


@pytest.mark.parametrize(
    ("build", "reference"),
    [
        (lambda x: [F.tanh(x) * 2], lambda x: [np.tanh(x) * 2]),
        (lambda x: [x, y := x + 1, y, y.T], lambda x: [x, x + 1, x + 1, x.T + 1]),
        (lambda x: [(x + 1) @ (x + 1) / 256], lambda x: [(x + 1) @ (x + 1) / 256]),
        (lambda x: [F.concat([x * 2, x])], lambda x: [np.hstack([x * 2, x])]),
        (lambda x: [F.put_at(x, 255, np.ones((1, 256), "f4"))], lambda x: [np.vstack([x[:255], np.ones(256)])]),
        (lambda x: [sg.scan(lambda c, _: (c * 0.5 + 1, None), x, length=2)[0]], lambda x: [x / 4 + 1.5]),
    ],
)
def test_any_array_gives_the_same_and_nothing_of_the_callers_changes(build, reference):
    x = sg.input("x", SHAPE)
    function, earlier = sg.compile([x], build(x), backend="native"), []
    read_only = np.frombuffer(VALUES.tobytes(), np.float32).reshape(SHAPE)
    for given in (at_byte(0), np.asfortranarray(VALUES), at_byte(4), at_byte(1), read_only, at_byte(0)):
        earlier.append(function(given))
        function.profile(-given)
        assert_array_equal(given, VALUES)
    for results in earlier:
        for got, expected in zip(results, reference(VALUES), strict=True):
            assert_allclose(got, expected, atol=1e-5)
            got[...] = np.nan  # Which no other result may see.


def test_an_input_that_becomes_state_is_copied():
    x, kept = sg.input("x", SHAPE), sg.state(np.zeros(SHAPE, np.float32))
    given = VALUES.copy()
    sg.compile([x], [], updates={kept: x}, backend="native")(given)
    given[...] = 0
    assert_array_equal(kept.value, VALUES)
