"""What holds for every operator, over seeded random shapes and options."""

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
from staticgraph.functions import filled
from tests.library.cases import TESTED
from tests.operators import sequence_cases  # noqa: F401
from tests.operators.cases import LINEAR, MAKERS, draw_case
from tests.operators.checks import TOLERANCES, assert_close, derivatives, run

CORE = [name for name in MAKERS if any(word in name for word in ("conv", "2col", "2im", "sru", "strided", "item"))]
every_operator = pytest.mark.parametrize("name", MAKERS)


def seeds(name):
    return range(8 if name in CORE else 3)


def test_no_operator_is_left_out():
    tested_apart = {"accuracy", "argmax", "cast", "dropout", "equal", "not_equal", "pow", "stop_gradient"}
    assert set(F.__all__) == set(MAKERS) | TESTED | tested_apart | {
        *filled.__all__,
        "arange",
        "gru_sequence",
        "lstm_sequence",
        "rnn_sequence",
    }


@every_operator
def test_values_match_the_definition(name):
    for seed in seeds(name):
        for dtype in TOLERANCES:
            case = draw_case(name, seed, smallest=seed % 3 > 0).astype(dtype)
            for got, expected in zip(run("numpy", case.build, *case.arrays), case.expected(), strict=True):
                assert_close(got, expected, dtype, case)


@every_operator
def test_first_and_second_derivatives_match_finite_differences(name):
    for seed in seeds(name):
        case = draw_case(name, 100 + seed, smallest=seed != 2)
        sg.check_gradients(case.build, case.arrays, order=2, backend="numpy")


@pytest.mark.parametrize("name", LINEAR)
def test_gradient_is_the_adjoint(name):
    """``<A x, y> == <x, A' y>``, where ``A x`` is ``f(x) - f(0)``."""
    rng = np.random.default_rng(0)
    for seed in seeds(name):
        case = draw_case(name, 200 + seed)
        xs, weights = case.placeholders(), [np.asarray(rng.standard_normal(y.shape)) for y in case.expected()]
        ys = case.build(*xs)
        function = sg.compile(xs, [ys, [sg.grad(ys, xs[part], weights) for part in LINEAR[name]]], backend="numpy")
        outputs, gradients = function(*case.arrays)
        for part, grads in zip(LINEAR[name], gradients):
            zeroed = list(case.arrays)
            zeroed[part] = map(np.zeros_like, zeroed[part])
            forward = sum(np.sum((y - y0) * w) for y, y0, w in zip(outputs, function(*zeroed)[0], weights))
            backward = sum(np.sum(x * grad) for x, grad in zip(case.arrays[part], grads))
            assert forward == pytest.approx(backward, rel=1e-11, abs=1e-11), case


@every_operator
def test_named_sizes_on_every_axis_change_nothing(name):
    for seed in seeds(name)[::2]:
        case = draw_case(name, 300 + seed)
        results = []
        for named in (False, True):
            inputs, values, tensors = derivatives(case, named=named)
            results.append(sg.compile(inputs, tensors, backend="numpy", optimize=named)(*values))
        for fixed, free in zip(*results, strict=True):
            assert_close(free, fixed, "float64", case)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("names", [CORE, [name for name in MAKERS if name not in CORE]], ids=["core", "supporting"])
def test_backend_matches_the_reference(backend, names, dtype):
    """Values and gradients in every dtype, and second derivatives in float64."""
    inputs, values, tensors = [], [], {}
    for name in names:
        case = draw_case(name, 400 + np.dtype(dtype).itemsize, smallest=2, largest=5).astype(dtype)
        more_inputs, more_values, tensors[name] = derivatives(case, name, order=2 if dtype == "float64" else 1)
        inputs, values = inputs + more_inputs, values + more_values
    reference = sg.compile(inputs, tensors, backend="numpy", optimize=False)(*values)
    for name, results in sg.compile(inputs, tensors, backend=backend)(*values).items():
        for got, expected in zip(results, reference[name], strict=True):
            assert_close(got, expected, dtype, name)
