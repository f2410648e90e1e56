"""PyTorch's own samples of its operators, and calls for the rows of the importer's table that they miss.

They stand in one file so that one process runs them all, and its last test knows which rows they have reached.
"""

import functools

import numpy as np
import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db

import staticgraph as sg
from staticgraph.importers.torch.operators import CONVERTERS
from staticgraph.importers.torch.operators.rewrites import REWRITES
from tests.torch_import.rare_calls import EXACT, RANDOM
from tests.torch_import.samples import Formula, Sample, assert_agrees, check

OUT_OF_SCOPE = ("linalg.", "fft.", "special.", "sparse.", "signal.", "masked.", "jiterator", "_", "torch.ops")
UNSET = ("empty", "new_empty")
FACTORIZATIONS = """lu lu_solve lu_unpack matrix_exp norm.nuc ormqr pinverse qr svd triangular_solve"""
DEPEND_ON_DATA = """argwhere combinations corrcoef cov masked_select narrow nn.functional.ctc_loss
nn.functional.gaussian_nll_loss nonzero"""
OTHERS = """angle as_strided_scatter cummax cummin frexp histc i0 logcumsumexp mode nanmedian nextafter
nn.functional.embedding nn.functional.linear_cross_entropy.chunked_none nn.functional.pdist nn.functional.rrelu
nonzero_static sgn"""  # The embedding's sample has max_norm.
REFUSED = {*FACTORIZATIONS.split(), *DEPEND_ON_DATA.split(), *OTHERS.split()}
OPERATORS = [
    info
    for info in op_db
    if torch.float32 in info.supported_dtypes("cpu") and not info.name.startswith(OUT_OF_SCOPE + UNSET)
]


@pytest.fixture(scope="module")
def record():
    """The rows that have not been reached yet, and the tests that have started."""
    unreached, started = set(), set()

    def watched(key, row):
        def call(*args):
            unreached.discard(key)
            return row(*args)

        unreached.add(key)
        return call

    with pytest.MonkeyPatch.context() as patch:
        for kind, table in (("converter", CONVERTERS), ("rewrite", REWRITES)):
            for name, row in table.items():
                patch.setitem(table, name, watched((kind, name), row))
        yield unreached, started


@pytest.fixture(autouse=True)
def recorded(record, request):
    record[1].add(request.node.nodeid)


@pytest.mark.parametrize("info", OPERATORS, ids=lambda info: info.full_name)
def test_operator(info, monkeypatch):
    def makers():
        samples = info.sample_inputs("cpu", torch.float32)
        return [functools.partial(Sample, info.op, (own.input, *own.args), own.kwargs) for own in samples]

    # The suite seeds dropout and attention inside the call, which a trace refuses. Random samples are left out anyway.
    monkeypatch.setattr("torch.testing._internal.common_methods_invocations.wrapper_set_seed", unseeded)
    check(makers, info.full_name in REFUSED)


def unseeded(op, *args, **kwargs):
    return op(*args, **kwargs)


@pytest.mark.filterwarnings("ignore:The reduce argument of torch.scatter")
@pytest.mark.parametrize("name", EXACT)
def test_rare_calls(name):
    torch.manual_seed(0)
    assert_agrees(EXACT[name], torch.randn(2, 4, 5, 6, dtype=torch.float64))


@pytest.mark.parametrize("name", RANDOM)
def test_draws_have_the_moments_of_pytorchs(name):
    torch.manual_seed(0)
    sg.seed(0)
    p = torch.full((20_000, 2), 0.3)
    model = sg.from_torch(Formula(RANDOM[name]), p)
    draws = sg.compile(model.inputs, model(*model.inputs, train=True), backend="numpy")(p)
    for got, wanted in zip(draws, (y.numpy() for y in RANDOM[name](p)), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose([got.mean(), got.std()], [wanted.mean(), wanted.std()], 0, 0.04 * wanted.std())


def test_every_row_has_been_reached(record):
    unreached, started = record
    if len(started) <= len(OPERATORS) + len(EXACT) + len(RANDOM):
        pytest.skip("it needs all other tests of this file to run before it, in one process")
    assert sorted(unreached) == []
