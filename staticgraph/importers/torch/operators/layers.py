"""Dense layers, normalization, attention and losses, in their fused forms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import staticgraph.functions as F
from staticgraph.functions.losses import soft_binary_losses
from staticgraph.importers.torch.operators.table import Call, converts, in_dtype
from staticgraph.ir.dtypes import is_float
from staticgraph.ir.sizes import Dim, product
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import full
from staticgraph.ops.cast import cast, widen
from staticgraph.ops.indexing import CheckIndex
from staticgraph.ops.reductions import BatchMean, Variance, extent
from staticgraph.ops.shaping import reshape

NONE, MEAN = 0, 1  # ATen's codes for a reduction.


@converts("linear")
def _linear(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.ndim > 1 and weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1]):
        return F.linear(x, weight, bias, x.ndim - 1)
    return x @ weight.T if bias is None else x @ weight.T + bias


def _affine(x: Tensor, size: Dim, gamma: Tensor | None, beta: Tensor | None) -> list[Tensor]:
    pairs = ((gamma, 1), (beta, 0))
    return [
        full((size,), usual, x.dtype) if own is None else reshape(cast(own, x.dtype), (size,)) for own, usual in pairs
    ]


def _rows(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    return reshape(x, (*(x.shape[: x.ndim - len(shape)] or [1]), product(shape)))


@converts("layer_norm")
def _layer_norm(call: Call, x: Tensor, shape: Sequence[Dim], gamma: Any, beta: Any, eps: float, *rest: Any) -> Tensor:
    gamma, beta = _affine(x, product(shape), gamma, beta)
    return reshape(F.layer_normalization(_rows(x, shape), gamma, beta, eps), x.shape)


@converts("native_layer_norm")
def _layer_norm_with_statistics(call: Call, x: Tensor, shape: Sequence[Dim], gamma: Any, beta: Any, eps: float) -> Any:
    rows = F.stop_gradient(_rows(x, shape))
    statistics = F.mean(rows, -1), F.rsqrt(F.var(rows, -1) + eps)
    return _layer_norm(call, x, shape, gamma, beta, eps), *(reshape(own, call.shapes[1]) for own in statistics)


@converts("rms_norm")
def _rms_norm(call: Call, x: Tensor, shape: Sequence[Dim], gamma: Any, eps: float | None) -> Tensor:
    eps = float(np.finfo(widen(x).dtype).eps) if eps is None else eps
    return reshape(F.rms_normalization(_rows(x, shape), _affine(x, product(shape), gamma, None)[0], eps), x.shape)


@converts("group_norm")
def _group_norm(call: Call, x: Tensor, groups: int, gamma: Any, beta: Any, eps: float, *rest: Any) -> Tensor:
    gamma, beta = _affine(x, x.shape[1], gamma, beta)
    return F.group_normalization(x, groups, gamma, beta, eps)


@converts("_native_batch_norm_legit_no_training")
def _fixed_batch_norm(
    call: Call, x: Tensor, gamma: Any, beta: Any, mean: Tensor, var: Tensor, momentum: float, eps: float
) -> Tensor:
    x = widen(x)
    gamma, beta = _affine(x, x.shape[1], gamma, beta)
    return F.fixed_batch_normalization(x, gamma, beta, cast(mean, x.dtype), cast(var, x.dtype), eps)


@converts("_native_batch_norm_legit_functional")
def _batch_norm(
    call: Call, x: Tensor, gamma: Any, beta: Any, mean: Any, var: Any, training: bool, momentum: float, eps: float
) -> list[Tensor | None]:
    if not training:
        return [_fixed_batch_norm(call, x, gamma, beta, mean, var, momentum, eps), None, None, mean, var]
    x, axes = widen(x), (0, *range(2, x.ndim))
    gamma, beta = _affine(x, x.shape[1], gamma, beta)
    own_mean, own_var = (F.stop_gradient(reshape(op(axes)(x), x.shape[1:2])) for op in (BatchMean, Variance))
    pairs = (mean, own_mean), (var, own_var * extent(x, axes) / (extent(x, axes) - 1))
    running = [old if old is None else cast(old, x.dtype) * (1 - momentum) + new * momentum for old, new in pairs]
    return [F.batch_normalization(x, gamma, beta, eps=eps), own_mean, F.rsqrt(own_var + eps), *running]


@converts("_native_batch_norm_legit.no_stats")
def _batch_norm_without_statistics(call: Call, x: Tensor, gamma: Any, beta: Any, *options: Any) -> list[Tensor | None]:
    return _batch_norm(call, x, gamma, beta, None, None, *options)[:3]


@converts("native_dropout")
def _dropout(call: Call, x: Tensor, ratio: float, training: bool | None) -> Tensor:
    return x if training is False else x * 0 if ratio == 1 else F.dropout(x, ratio)


@converts("scaled_dot_product_attention")
def _attention(
    call: Call, q: Tensor, k: Tensor, v: Tensor, mask: Any, dropout: float, causal: bool, scale: Any, grouped: bool
) -> Tensor:
    mask = cast(mask, q.dtype) if mask is not None and is_float(mask.dtype) else mask
    return F.scaled_dot_product_attention(q, k, v, mask, causal=causal, scale=scale, dropout=dropout)


def _reduced(call: Call, losses: Tensor, reduction: int, weights: Tensor | None = None) -> Tensor:
    if reduction != MEAN:
        return reshape(losses, call.shape) if reduction == NONE else F.sum(losses)
    return F.mean(losses) if weights is None else F.sum(losses) / F.sum(weights)


def _weights_of(labels: Tensor, x: Tensor, by_class: Tensor | None, ignored: int) -> Tensor:
    counted = F.not_equal(labels, ignored)
    return (
        cast(counted, x.dtype)
        if by_class is None
        else F.where(counted, cast(by_class, x.dtype)[F.where(counted, labels, 0)], 0)
    )


@converts("cross_entropy_loss")
def _cross_entropy(
    call: Call, x: Tensor, t: Tensor, by_class: Any, reduction: int, ignored: int, smoothing: float
) -> Tensor:
    x, is_soft = widen(x), is_float(t.dtype)
    x, t = (x, t) if x.ndim > 1 else (x[None], reshape(t, (1, *x.shape * is_soft)))
    if is_soft and by_class is not None:  # Here the weights have a gradient.
        targets = F.scale(t * (1 - smoothing) + in_dtype(smoothing, t.dtype) / x.shape[1], by_class)
        return _reduced(call, F.softmax_cross_entropy(x, targets, reduce="no"), reduction)
    losses = F.softmax_cross_entropy(
        x, t, class_weight=by_class, ignore_label=ignored, reduce="no", label_smoothing=smoothing
    )
    return _reduced(call, losses, reduction, None if is_soft else _weights_of(t, x, by_class, ignored))


@converts("nll_loss_nd")
def _negative_log_likelihood(call: Call, x: Tensor, t: Tensor, by_class: Any, reduction: int, ignored: int) -> Tensor:
    x, t = (widen(x), t) if x.ndim > 1 else (widen(x)[None], reshape(t, (1,)))
    counted, weights = F.not_equal(t, ignored), _weights_of(t, x, by_class, ignored)
    labels = CheckIndex(0, x.shape[1], "nll_loss: label")(F.where(counted, t, 0))
    return _reduced(
        call, F.where(counted, -F.take_along_axis(x, labels[:, None], 1)[:, 0] * weights, 0), reduction, weights
    )


@converts("binary_cross_entropy_with_logits")
def _binary_cross_entropy(call: Call, x: Tensor, t: Tensor, weights: Any, positive: Any, reduction: int) -> Tensor:
    x, t = call.promoted(x), call.promoted(t)
    losses = soft_binary_losses(x, t)
    losses = losses if positive is None else losses + (call.promoted(positive) - 1) * t * F.softplus(-x)
    return _reduced(call, losses if weights is None else losses * call.promoted(weights), reduction)


@converts("binary_cross_entropy")
def _binary_cross_entropy_of_probabilities(call: Call, p: Tensor, t: Tensor, weights: Any, reduction: int) -> Tensor:
    """PyTorch limits each logarithm to -100, and its slope to 1e12."""
    p, t = call.promoted(p), call.promoted(t)
    fixed = F.stop_gradient(p)
    slope = F.where((fixed * (1 - fixed)) < 1e-12, F.stop_gradient(p - t) * 1e12, 0)
    inner = F.where(fixed * (1 - fixed) < 1e-12, fixed, p)
    losses = (t - 1) * F.maximum(F.log1p(-inner), -100) - t * F.maximum(F.log(inner), -100) + (p - fixed) * slope
    return _reduced(call, losses if weights is None else losses * call.promoted(weights), reduction)
