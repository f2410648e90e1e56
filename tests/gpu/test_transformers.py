import pytest

from tests.transformers import test_layers, test_masking, test_rows
from tests.transformers.conftest import small_blocks  # noqa: F401
from tests.transformers.formula import check, on, random_case


@pytest.mark.parametrize("seed", range(4))
def test_attention(seed, backend, request):
    if seed % 2:
        request.getfixturevalue("small_blocks")
    check(random_case(seed, "float32"), on(backend), order=1)


def test_row_updates(backend):
    test_rows.check_rows(backend, *test_rows.SPARSE[2], clip=0.5)


def test_puts(backend):
    test_rows.check_puts(backend)


def test_decoding(backend):
    test_layers.check_decoding(backend, "llama", 6)


@pytest.mark.parametrize("seed", range(4))
def test_outliers_under_a_mask(seed, backend):
    test_masking.check_outliers(seed, backend=backend)


def test_what_is_visible_and_what_is_not(backend):
    test_masking.test_a_visible_infinity_keeps_its_sign(backend)
    test_masking.test_tokens_that_a_cache_went_back_over_reach_nothing(backend, 3)
