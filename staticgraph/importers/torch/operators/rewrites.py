"""Operators that are written with other operators of PyTorch, where its own decompositions would not do.

A rewrite takes all arguments of its operator's schema by position. ``NotImplemented`` leaves a call to the converter.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from staticgraph.importers.torch.operators.table import require
from staticgraph.importers.torch.sizes import branch_on

aten = torch.ops.aten
BAG_MEAN, BAG_MAX = 1, 2  # ATen's codes for a mode.
UNREDUCED, MEAN = 0, 1  # And for a loss's reduction.
_FOR_EACH: dict[str, Callable[..., Any]] = {
    "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
    "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
    "copy": lambda x, source, *rest: source,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": torch.linalg.vector_norm,
    "zero": torch.zeros_like,
}


def for_each(op: Any, *args: Any, **kwargs: Any) -> list[torch.Tensor] | None:
    """``_foreach_add`` and its kin, one tensor at a time."""
    stem = op._opname.removeprefix("_foreach_").removesuffix("_")
    function = _FOR_EACH.get(stem) or getattr(torch, stem, None)
    require(function is not None and "out" not in kwargs, op._opname)
    assert function is not None
    count = next(len(x) for x in args if isinstance(x, list | tuple))
    results = []
    for place in range(count):
        own = [x[place] if isinstance(x, list | tuple) else x for x in args]
        result = function(*own, **kwargs)
        results.append(own[0].copy_(result) if op._schema.is_mutable else result)
    return None if op._schema.is_mutable else results


def _batch_norm(
    x: torch.Tensor, gamma: Any, beta: Any, mean: Any, var: Any, training: bool, momentum: Any, eps: float
) -> Any:
    """Its schema does not say that it writes the running statistics."""
    if mean is None:
        return aten._native_batch_norm_legit.no_stats(x, gamma, beta, training, momentum, eps)
    if not training:
        return aten._native_batch_norm_legit_no_training(x, gamma, beta, mean, var, momentum, eps)
    *results, new_mean, new_var = aten._native_batch_norm_legit_functional(
        x, gamma, beta, mean, var, True, momentum, eps
    )
    with torch.no_grad():
        mean.copy_(new_mean)
        var.copy_(new_var)
    return tuple(results)


def _is_mask(index: Any) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _without_masks(indices: Sequence[Any]) -> list[Any]:
    return [own for index in indices for own in (index.nonzero().unbind(1) if _is_mask(index) else [index])]


def _index(x: torch.Tensor, indices: Sequence[Any]) -> Any:
    return aten.index.Tensor(x, _without_masks(indices)) if any(map(_is_mask, indices)) else NotImplemented


def _index_put(x: torch.Tensor, indices: Sequence[Any], values: torch.Tensor, adds: bool) -> Any:
    given = [index for index in indices if index is not None]
    is_one_value = all(isinstance(size, int) and size == 1 for size in values.shape)
    if not any(map(_is_mask, given)) or (len(given) == 1 and given[0].dtype == torch.bool and is_one_value):
        return NotImplemented
    return aten.index_put.default(x, _without_masks(indices), values, adds)


def _masked_select(x: torch.Tensor, mask: torch.Tensor) -> Any:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1)[mask.reshape(-1)]


def _embedding_bag(
    table: torch.Tensor,
    ids: torch.Tensor,
    offsets: torch.Tensor,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Any,
    has_end: bool,
    padding: int | None = None,
) -> Any:
    """What belongs to no bag goes into a spare one. Only the first result is for users."""
    count, offsets = offsets.shape[0] - has_end, offsets.long()
    starts = offsets.new_zeros(ids.shape[0] + 1).index_add(0, offsets, torch.ones_like(offsets))
    bags = starts.cumsum(0)[:-1] - 1
    if padding is not None:
        bags = bags.masked_fill(ids == padding % table.shape[0], count)
    rows = aten.embedding(table, ids, -1, by_frequency)
    rows = rows if weights is None else rows * weights[:, None]
    empty = rows.new_zeros((count + 1, rows.shape[1]))
    if mode == BAG_MAX:  # The first of equal values gets all the gradient.
        spread, places = bags[:, None].expand_as(rows), torch.arange(ids.shape[0])[:, None]
        best = empty.scatter_reduce(0, spread, rows.detach(), "amax", include_self=False)
        places = places.expand_as(rows).masked_fill((rows != best[bags]) & ~rows.isnan(), ids.shape[0])
        firsts = torch.full(empty.shape, ids.shape[0]).scatter_reduce(0, spread, places, "amin")
        pooled = torch.cat([rows, empty[:1]]).gather(0, firsts)
    else:
        pooled = empty.index_add(0, bags, rows)
    if mode == BAG_MEAN:
        pooled = pooled / empty.new_zeros(count + 1).index_add(0, bags, rows.new_ones(ids.shape)).clamp(min=1)[:, None]
    return pooled[:count].clone(), *(ids.new_empty(0) for _ in range(3))


def _multiply_add(a: Any, b: Any, c: Any) -> Any:
    return a * b + c


def _median(x: torch.Tensor) -> Any:
    """Tied elements share the gradient."""
    middle = x.detach().flatten().median(0).values
    ties = (x == middle) | (x.isnan() & middle.isnan())
    moving = torch.where(ties & x.isfinite(), x - middle, 0).sum() / ties.sum()
    return middle + moving if x.is_floating_point() else middle


def _multilabel_margin(x: torch.Tensor, target: torch.Tensor, reduction: int) -> Any:
    """PyTorch's decomposition takes each place after the end of the labels for class 0."""
    scores, labels = torch.atleast_2d(x, target)
    is_listed = (labels < 0).cumsum(1) == 0
    is_label = ((labels[:, :, None] == torch.arange(scores.shape[1])) & is_listed[:, :, None]).any(1)
    margins = (1 - scores.gather(1, labels * is_listed)[:, :, None] + scores[:, None]).relu()
    losses = torch.where(is_listed[:, :, None] & ~is_label[:, None], margins, 0).sum((1, 2)) / scores.shape[1]
    if reduction == UNREDUCED and x.ndim == 2:
        return losses
    return losses.mean() if reduction == MEAN else losses.sum()


def _multi_margin(x: torch.Tensor, target: torch.Tensor, *options: Any) -> Any:
    """PyTorch's decomposition gives a lone example a batch axis."""
    return NotImplemented if target.ndim else aten.multi_margin_loss(x, target[None], *options).sum()


def _squeeze(x: torch.Tensor, dims: Any = None) -> Any:
    """Its shape depends on whether a free size is 1, which PyTorch does not note."""
    for dim in range(x.ndim) if dims is None or not x.ndim else [dims] if isinstance(dims, int) else dims:
        if isinstance(size := x.shape[dim], torch.SymInt):
            branch_on(size == 1)
    return NotImplemented


REWRITES: dict[str, Callable[..., Any]] = {
    "native_batch_norm": _batch_norm,
    "_native_batch_norm_legit": _batch_norm,
    "batch_norm": lambda *args: _batch_norm(*args[:-1])[0],
    "embedding_bag": _embedding_bag,
    "embedding_bag.padding_idx": _embedding_bag,
    "median": _median,
    "prims.fma": _multiply_add,
    "multi_margin_loss": _multi_margin,
    "multilabel_margin_loss": _multilabel_margin,
    "squeeze": _squeeze,
    "squeeze.dims": _squeeze,
    "squeeze.dim": _squeeze,
    "index.Tensor": _index,
    "index_put": _index_put,
    "masked_select": _masked_select,
}
