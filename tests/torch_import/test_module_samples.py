"""PyTorch's own samples of its modules."""

import functools

import pytest
import torch
from torch.testing._internal.common_modules import module_db

from tests.torch_import.samples import Sample, check

REFUSED = {"nn.CTCLoss", "nn.GaussianNLLLoss"}


@pytest.mark.parametrize("info", [info for info in module_db if not info.is_lazy], ids=lambda info: info.name)
def test_module(info):
    def make(built, called):
        return Sample(info.module_cls(*built.args, **built.kwargs), called.args, called.kwargs)

    def makers():
        samples = info.module_inputs_func(info, device="cpu", dtype=torch.float32, requires_grad=False, training=True)
        return [
            functools.partial(make, own.constructor_input, own.forward_input) for own in samples if own.forward_input
        ]

    check(makers, info.name in REFUSED)
