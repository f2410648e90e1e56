import pytest

from tests.transformers import test_layers, test_rows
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
