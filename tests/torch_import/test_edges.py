"""Elementwise operators and their gradients at zero, at kinks and far out, where PyTorch's samples do not go."""

import pytest
import torch
from torch.testing._internal.common_methods_invocations import BinaryUfuncInfo, UnaryUfuncInfo

import staticgraph as sg
from tests.torch_import.test_operator_samples import OPERATORS, REFUSED

EDGES = torch.tensor([-200, -30, -2, -1, -0.5, -1e-8, 0, 1e-8, 0.5, 1, 2, 30, 200])
WITHOUT_DERIVATIVE = {"floor_divide", "heaviside", "igamma", "igammac"}
OTHER_DTYPES = {"cdouble", "cfloat", "chalf", "complex", "polar"}
ELEMENTWISE = [
    info
    for info in OPERATORS
    if isinstance(info, UnaryUfuncInfo | BinaryUfuncInfo)
    and info.full_name not in REFUSED | WITHOUT_DERIVATIVE | OTHER_DTYPES
]


def with_gradients(function):
    def step(*args):
        xs = [x.detach().requires_grad_() for x in args]
        y = function(*xs)
        return y.detach(), *(torch.autograd.grad(y.sum(), xs, materialize_grads=True) if y.requires_grad else ())

    return step


@pytest.mark.parametrize("info", ELEMENTWISE, ids=lambda info: info.full_name)
def test_wherever_pytorch_is_finite(info):
    args = (
        [EDGES]
        if isinstance(info, UnaryUfuncInfo)
        else [x.clone() for x in torch.meshgrid(EDGES, EDGES, indexing="ij")]
    )
    options = info.sample_kwargs("cpu", torch.float32, EDGES)[0]
    step = with_gradients(lambda *xs: info.op(*xs, **options))
    wanted, got = step(*args), sg.compile_torch(step, backend="numpy")(*args)
    for ours, theirs in zip(got, wanted, strict=True):
        is_finite = wanted[0].isfinite() & theirs.isfinite()
        torch.testing.assert_close(ours[is_finite], theirs[is_finite], rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_the_margin_loss_of_a_lone_example_has_no_batch_axis(reduction):
    label, x = torch.tensor(2), torch.tensor([0.3, -0.2, 0.5])
    step = with_gradients(lambda x: torch.nn.functional.multi_margin_loss(x, label, reduction=reduction))
    torch.testing.assert_close(sg.compile_torch(step, backend="numpy")(x), step(x))
