"""PyTorch's tensors as arrays."""

from __future__ import annotations

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor

from staticgraph.errors import DTypeError
from staticgraph.ir.dtypes import BFLOAT16, TRAITS, Array, DType

_DTYPES = {getattr(torch, dtype.name): dtype for dtype in TRAITS}


def dtype_of(dtype: torch.dtype, what: str = "a tensor") -> DType:
    if dtype not in _DTYPES:
        raise DTypeError(f"got {what} of {dtype}, expected one of {', '.join(map(str, TRAITS))}; convert it with .to()")
    return _DTYPES[dtype]


def checked_dtype(tensor: torch.Tensor, what: str) -> DType:
    """That of a tensor whose memory we can use."""
    if tensor.device.type != "cpu" or tensor.layout != torch.strided or tensor.is_nested:
        raise DTypeError(f"got {what} as {tensor.layout} on {tensor.device}, expected a dense tensor on the CPU")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ and type(tensor) is not FakeTensor:
        raise DTypeError(f"got {what} as a {type(tensor).__name__}, expected a plain tensor")
    return dtype_of(tensor.dtype, what)


def array_of(tensor: torch.Tensor, what: str) -> Array:
    """A copy."""
    checked_dtype(tensor, what)
    return as_numpy(tensor.detach().clone())


def as_numpy(tensor: torch.Tensor) -> Array:
    """On the same memory."""
    if tensor.dtype is torch.bfloat16:
        return np.asarray(tensor.detach().resolve_neg().view(torch.int16).numpy()).view(BFLOAT16)
    return np.asarray(tensor.numpy(force=True))


def as_torch(array: Array) -> torch.Tensor:
    """On the same memory."""
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).detach()
    return torch.from_numpy(array)
