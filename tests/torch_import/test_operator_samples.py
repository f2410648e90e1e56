"""PyTorch's own samples of its operators."""

import functools

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db

from tests.torch_import.samples import Sample, check

OUT_OF_SCOPE = ("linalg.", "fft.", "special.", "sparse.", "signal.", "masked.", "jiterator", "_", "torch.ops")
UNSET = ("empty", "new_empty")
FACTORIZATIONS = """cholesky cholesky_inverse cholesky_solve logdet lu lu_solve lu_unpack matrix_exp norm.nuc ormqr
pinverse qr svd triangular_solve"""
DEPEND_ON_DATA = """argwhere combinations corrcoef cov masked_select narrow nn.functional.ctc_loss
nn.functional.gaussian_nll_loss nonzero"""
OTHERS = """angle as_strided_scatter cummax cummin frexp histc i0 logcumsumexp mode nanmedian nextafter
nn.functional.embedding nn.functional.linear_cross_entropy.chunked_none nn.functional.pdist nn.functional.rrelu
nonzero_static sgn stft"""  # The embedding's sample has max_norm.
REFUSED = {*FACTORIZATIONS.split(), *DEPEND_ON_DATA.split(), *OTHERS.split()}
OPERATORS = [
    info
    for info in op_db
    if torch.float32 in info.supported_dtypes("cpu") and not info.name.startswith(OUT_OF_SCOPE + UNSET)
]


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
