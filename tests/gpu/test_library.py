import pytest

from tests.library.test_accuracy import check_sort
from tests.library.test_algebra import check_matrices_without_an_answer
from tests.library.test_functions import check_together
from tests.library.test_random import check_same_draws
from tests.operators.test_int16_and_fills import check_answers, function_on


def test_the_new_primitives(backend):
    check_together(
        ["arctan2", "lgamma", "sinh", "fmod", "cumsum", "cumprod", "sort", "top_k", "inv"], "float32", backend
    )


def test_linear_algebra_and_spectra(backend):
    check_together(["cholesky", "det", "solve", "solve_triangular upper", "stft", "irfft 75"], "float32", backend)
    check_matrices_without_an_answer(backend, 3, 2)


@pytest.mark.parametrize(
    ("length", "dtype", "descending"), [(1, "f4", False), (300, "f4", True), (77, "f8", False), (20, "i8", True)]
)
def test_sorting(backend, length, dtype, descending):
    check_sort(backend, length, 3, length, dtype, descending)


def test_random_values(backend):
    check_same_draws(backend)


def test_int16_fills_and_division(backend):
    function = function_on(backend)
    check_answers(lambda samples: [result.get() for result in function(samples)])
