import numpy as np
import pytest

import staticgraph as sg
from tests.loops import test_unused_work
from tests.loops.bodies import InGraph, RandomLoop, assert_agree, expected
from tests.loops.test_layers import Recorded


@pytest.mark.parametrize("seed", range(5))
def test_random_loops(seed, backend):
    case = RandomLoop(seed, InGraph, named=seed % 2)
    function = sg.compile(case.inputs, case.outputs, backend=backend, check_numerics=seed == 3)
    for _ in range(2):  # The second call replays what it can.
        assert_agree(function(*case.arrays), expected(seed))


@pytest.mark.parametrize("name", ["lstm_everything", "gru"])
def test_recurrent_layers(name, backend):
    case = Recorded(name, "f4")
    got = sg.compile(case.inputs, case.results | case.gradients, backend=backend)(**case.feed)
    case.check({key: array.get() for key, array in got.items()}, 2e-5)


def test_new_lengths_share_their_kernels(backend):
    x = sg.input("x", ("time", 2, 3))
    function = sg.compile([x], sg.scan(lambda total, row: (total + row,) * 2, x[0] * 0, x[:, ::-1])[1], backend=backend)
    for time in (4, 5, 6, 7, 30):
        values = np.arange(time * 6.0).reshape(time, 2, 3)
        np.testing.assert_array_equal(function(values).get(), values[:, ::-1].cumsum(0))
    assert function._backend.compiler.compilations <= 2


def test_unused_work_reaches_no_gradient(backend):
    test_unused_work.test_a_last_carry(backend, reverse=False)
    test_unused_work.test_a_scan_of_no_steps(backend)
    test_unused_work.test_a_forbidden_tag_of_a_crf(backend, np.s_[:, 0])
