"""Attention, and rotary positions."""

from __future__ import annotations

from typing import Any

import numpy as np

from staticgraph.errors import ArgumentError, DTypeError, ShapeError
from staticgraph.functions.checks import Operand, floats, number, share
from staticgraph.ir.dtypes import BOOL, FLOAT64, is_float, refuse_masked
from staticgraph.ir.sizes import Dim, Shape, differ
from staticgraph.ir.tensor import Tensor
from staticgraph.ops import leaves
from staticgraph.ops.attention import Guard, Terms, attend, score_shape
from staticgraph.ops.broadcast import broadcast, common_shape, full
from staticgraph.ops.cast import cast, expect, widen
from staticgraph.ops.elementwise import apply, same_dtype, where
from staticgraph.ops.leaves import as_tensor, constant
from staticgraph.ops.random import survivors
from staticgraph.ops.shaping import reshape
from staticgraph.ops.slicing import Concat, split

__all__ = ["rotary_embedding", "scaled_dot_product_attention"]

NAME = "scaled_dot_product_attention"


def scaled_dot_product_attention(
    q: Operand,
    k: Operand,
    v: Operand,
    mask: Operand | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """``softmax(scale * q @ k.T + mask) @ v`` on ``(..., heads, time, width)``, in memory that is linear in time.

    ``k`` and ``v`` may have fewer heads, each of which serves a run of those of ``q``. ``mask`` broadcasts to
    ``(..., heads, queries, keys)``, and is bool (true attends) or added. With ``causal``, query i sees keys 0 to i.
    A query that sees nothing gives zeros. ``scale`` defaults to ``width ** -0.5``. ``dropout`` acts on the weights.

    A key is masked by ``causal``, by false in a bool mask, or by minus infinity in an added mask. Whatever a masked key
    or its value holds, even NaN, reaches no result and no gradient of that query. A finite number such as -1e9 is added
    to the score like any other, and an added mask has a gradient.

    Attention that is written out, in ``F`` or in an ONNX file, becomes this operator if its scores and weights have no
    other use. The native kernel, which exported C has too, skips the tiles that a mask empties. The other backends,
    second derivatives, heads wider than 1,024 and the gradient of a large mask run the plain formula, over blocks once
    the scores pass 16 MB. ``optimize=False``, ``check_numerics=True`` and an exported ONNX file hold the scores whole.
    On the cupy backend and in an ONNX file, keeping masked values out takes a second product.

    >>> run(F.scaled_dot_product_attention([[0.0], [0.0]], [[1.0], [2.0]], [[2.0], [4.0]], causal=True))
    [[2.0], [3.0]]
    """
    q, k, v = same_dtype(NAME, (q, k, v))
    if min(q.ndim, k.ndim, v.ndim) < 2 or differ(q.shape[-1], k.shape[-1]) or differ(k.shape[-2], v.shape[-2]):
        raise ShapeError(
            f"{NAME}: got q of {q.shape}, k of {k.shape} and v of {v.shape}, "
            "expected (..., queries, width), (..., keys, width) and (..., keys, any width)"
        )
    dropout = share(NAME, "dropout", dropout)
    k = expect(k, (*k.shape[:-1], q.shape[-1]), f"{NAME}: k")
    v = expect(v, (*v.shape[:-2], k.shape[-2], v.shape[-1]), f"{NAME}: v")
    dtype, width, groups = q.dtype, q.shape[-1], _groups(q, k, v)
    q, k, v = _in_groups(widen(q), groups, _heads(q)), *(_in_groups(widen(x), groups, groups) for x in (k, v))
    batch = common_shape(f"{NAME}: before the last two axes", [x.shape[:-2] for x in (q, k, v)])
    q, k, v = (broadcast(x, (*batch, *x.shape[-2:]), NAME) for x in (q, k, v))
    heads = batch if groups is None else (*batch[:-2], batch[-2] * batch[-1])

    terms = Terms() if mask is None else _mask(mask, q, (*heads, *score_shape(q, k)[-2:]), groups)
    if dropout:
        kept = survivors(score_shape(q, k), dropout)
        terms = terms._replace(factor=where(kept, full((), 1 / (1 - dropout), q.dtype), 0))
    if scale is None and not isinstance(width, int):
        q, scale = q * as_tensor(width, NAME, q.dtype) ** -0.5, 1.0
    factor = max(int(width), 1) ** -0.5 if scale is None else number(NAME, "scale", scale)
    y = attend(q, k, v, terms, factor, bool(causal), Guard.EMPTY_ROWS)
    return cast(reshape(y, (*heads, *y.shape[-2:])), dtype)


def _heads(x: Tensor) -> Dim:
    return x.shape[-3] if x.ndim > 2 else 1


def _groups(q: Tensor, k: Tensor, v: Tensor) -> Dim | None:
    """The heads of k and v, unless broadcasting serves."""
    (groups,) = common_shape(f"{NAME}: the heads of k and v", [(_heads(k),), (_heads(v),)])
    if groups in (1, _heads(q)) or _heads(q) == 1:
        return None
    if groups == 0 or differ(_heads(q) % groups, 0):
        raise ShapeError(f"{NAME}: got {_heads(q)} heads in q and {groups} in k and v, expected a multiple in q")
    return groups


def _in_groups(x: Tensor, groups: Dim | None, heads: Dim | None) -> Tensor:
    """The axis of the heads as two: the group, and the head within it."""
    if groups is None or heads is None or x.ndim < 3:
        return x
    lead, matrix = x.shape[:-3], x.shape[-2:]
    if _heads(x) == 1:
        return reshape(x, (*lead, 1, 1, *matrix))
    return reshape(broadcast(x, (*lead, heads, *matrix), NAME), (*lead, groups, heads // groups, *matrix))


def attention_mask(name: str, given: Operand) -> Tensor:
    refuse_masked(given, name)
    mask = given if isinstance(given, Tensor) else as_tensor(np.asarray(given), name)
    if mask.dtype != BOOL and not is_float(mask.dtype):
        raise DTypeError(f"{name}: got a mask of {mask.dtype}, expected bool (true attends) or floats to add")
    return mask


def _mask(given: Operand, q: Tensor, scores: Shape, groups: Dim | None) -> Terms:
    mask = attention_mask(NAME, given)
    broadcast(mask, scores, f"{NAME}: the mask")
    mask = _in_groups(mask, groups, scores[-3] if len(scores) > 2 else None)
    return Terms(visible=mask) if mask.dtype == BOOL else Terms(bias=cast(mask, q.dtype))


def rotary_embedding(x: Operand, positions: Any = None, *, base: float = 10000.0, interleaved: bool = False) -> Tensor:
    """Turn pair j of the last axis by the angle ``position * base ** (-2j / width)``, in the shape of x.

    x is ``(..., time, width)``. ``positions`` broadcasts to ``x.shape[:-1]``, and counts from 0 by default. A pair is
    elements j and ``j + width / 2``, as in Llama's published weights, or with ``interleaved`` 2j and ``2j + 1``.

    >>> run(F.rotary_embedding([[1.0, 0.0], [1.0, 0.0]]))
    [[1.0, 0.0], [0.54, 0.841]]
    """
    name = "rotary_embedding"
    x = floats(name, x)
    if x.ndim < 2 or not isinstance(width := x.shape[-1], int) or width % 2:
        raise ShapeError(f"{name}: got x of shape {x.shape}, expected (..., time, width) with a fixed, even width")
    if not number(name, "base", base) > 0:
        raise ArgumentError(f"{name}: got base={base}, expected more than 0")
    places = leaves.positions(x.shape[-2:-1], 0) if positions is None else as_tensor(positions, name)
    broadcast(places, x.shape[:-1], f"{name}: positions")
    # In float32 the angles of late positions would lose several digits.
    angles = reshape(cast(places, FLOAT64), (*places.shape, 1)) * constant(base ** (-np.arange(0, width, 2) / width))
    wide = widen(x)
    turns = apply("rint", angles * (0.5 / np.pi)) * (2 * np.pi)
    cos, sin = (apply(function, cast(angles - turns, wide.dtype)) for function in ("cos", "sin"))
    if interleaved:
        wide = reshape(wide, (*x.shape[:-1], width // 2, 2))
        cos, sin = (reshape(part, (*part.shape, 1)) for part in (cos, sin))
    axis = wide.ndim - 1
    a, b = split(wide, axis, [wide.shape[axis] // 2] * 2)
    return cast(reshape(Concat(axis)(a * cos - b * sin, a * sin + b * cos), x.shape), x.dtype)
