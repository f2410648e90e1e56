"""Memos of what operators give for fake tensors, and of arithmetic on free sizes.

The layers of a model repeat the same few layouts. PyTorch has a cache for fakes too, but each hit checks the sizes of
its result by symbolic arithmetic, and that would be a third of a first step. Like the corrections, each function here
takes the place of a method, or gives None to leave the call to it.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from staticgraph.importers.torch.tape import leaves

_DEPEND_ON_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_PLAIN = {float, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}
_CPU = torch.device("cpu")
_dispatch = FakeTensorMode._cached_dispatch_impl


class _Result(NamedTuple):
    layout: tuple[Any, Any, Any]  # The arguments of as_strided.
    dtype: torch.dtype
    stored: Any  # The elements of its storage, or None for a view of the first operand.


class _UnusualError(Exception):
    """A key would not say all that matters about an argument."""


def _memo_of(owner: Any) -> dict[Hashable, Any]:
    memo: dict[Hashable, Any] = vars(owner).setdefault("staticgraph_memo", {})
    return memo


def _is_plain(x: Any) -> bool:
    if type(x) is not FakeTensor or x.constant is not None or x.fake_device != _CPU:
        return False
    return x.layout is torch.strided and not (x.is_conj() or x.is_neg() or x.is_inference())


def _key(value: Any) -> Any:
    kind = type(value)
    if kind is torch.SymInt:
        return value.node._expr
    if kind in _PLAIN:
        return kind, value
    if isinstance(value, list | tuple):
        return tuple([item if type(item) is int else _key(item) for item in value])
    if _is_plain(value):
        return _key((*value.shape, *value.stride(), value.storage_offset())), value.dtype
    raise _UnusualError


@functools.cache
def _follows_from_layouts(op: Any) -> bool:
    is_atens = isinstance(op, torch._ops.OpOverload) and op.namespace == "aten"
    return is_atens and not op._schema.is_mutable and _DEPEND_ON_DATA.isdisjoint(op.tags)


def _described(result: Any, args: Any, kwargs: Any) -> _Result | None:
    if not _is_plain(result) or has_free_unbacked_symbols(result):
        return None
    layout, storage = (result.shape, result.stride(), result.storage_offset()), result.untyped_storage()
    bases = [x for x in leaves([args, list(kwargs.values())]) if _is_plain(x) and x.untyped_storage() is storage]
    if not bases:
        return _Result(layout, result.dtype, storage.nbytes() // result.element_size())
    is_view = len(bases) == 1 and bases[0] is args[0] is not result and args[0].dtype == result.dtype
    return _Result(layout, result.dtype, None) if is_view else None


def _operator(mode: FakeTensorMode, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """The first call has added the operator's guards, unless they were suppressed."""
    if mode.shape_env is None or not _follows_from_layouts(op) or torch.is_inference_mode_enabled():
        return None
    settings = mode.shape_env._suppress_guards_tls(), torch.get_default_dtype(), torch._C._get_default_device()
    memo = _memo_of(mode)
    with contextlib.suppress(_UnusualError):
        if (key := (op, _key(args), _key(list(kwargs.items())), settings)) not in memo:
            result = _dispatch(mode, op, types, args, kwargs)
            memo[key] = _described(result, args, kwargs)
            return result
        if (known := memo[key]) is not None:
            with in_kernel_invocation_manager(mode), mode.shape_env.suppress_guards():
                base = args[0] if known.stored is None else torch.empty(known.stored, dtype=known.dtype, device="meta")
                made = base.as_strided(*known.layout)
            return FakeTensor(mode, made, _CPU)
    return None


def _arithmetic(method: Callable[[SymNode, SymNode], SymNode]) -> Callable[[SymNode, SymNode], SymNode | None]:
    def remembered(a: SymNode, b: SymNode) -> SymNode | None:
        if type(b) is not SymNode or a.pytype is not int or b.pytype is not int or get_proxy_mode():
            return None
        memo, key = _memo_of(a.shape_env), (method, a._expr, b._expr)
        if key not in memo:
            memo[key] = method(a, b)
        result: SymNode = memo[key]
        return result

    return remembered


MEMOS: list[tuple[Any, str, Callable[..., Any]]] = [
    (FakeTensorMode, "_cached_dispatch_impl", _operator),
    *((SymNode, name, _arithmetic(getattr(SymNode, name))) for name in ("add", "mul", "eq", "ne", "ge", "lt")),
]
