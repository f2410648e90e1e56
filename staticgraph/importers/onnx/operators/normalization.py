"""The normalizations."""

from __future__ import annotations

import staticgraph.functions as F
from staticgraph.errors import ShapeError
from staticgraph.functions.checks import floats, within
from staticgraph.importers.onnx.call import Call, Converter, along
from staticgraph.importers.onnx.files import element_type
from staticgraph.importers.onnx.operators.reductions import norm
from staticgraph.ir.sizes import Dim
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import broadcast, full
from staticgraph.ops.cast import cast, expect, widen
from staticgraph.ops.elementwise import where
from staticgraph.ops.normalization import Normalization
from staticgraph.ops.reductions import BatchMean, Variance
from staticgraph.ops.shaping import Ints, reshape, resized
from staticgraph.ops.slicing import narrow, pad
from staticgraph.runtime.state import Variable


def _with_channels(x: Tensor) -> Tensor:
    if x.ndim < 2:
        raise ShapeError(f"got shape {x.shape}, expected (n, c, ...)")
    return widen(floats("normalization", x))


def _vector(value: Tensor, size: Dim, like: Tensor) -> Tensor:
    return cast(expect(value, (size,), "a scale or bias"), like.dtype)


def _normalized(call: Call, x: Tensor, axes: Ints, scale: Tensor, bias: Tensor) -> Tensor:
    epsilon = within("normalization", "epsilon", call["epsilon"], 0)
    return Normalization(axes, epsilon)(x, scale, bias, BatchMean(axes)(x), Variance(axes)(x))


def _batch(call: Call, x: Tensor, *operands: Tensor) -> list[Tensor]:
    wide = _with_channels(reshape(x, (x.size, 1)) if x.ndim == 1 else x)
    scale, bias, mean, var = (cast(operand, wide.dtype) for operand in operands)
    saved_in_training = call.get("training_mode", call.wants(1))
    states = [state for state in operands[2:] if isinstance(state, Variable) and not state.trainable]
    # Statistics that are not state could not follow the batches, so they stay in use.
    follows = call.train and len(states) == 2
    if not saved_in_training and not follows:
        y = F.fixed_batch_normalization(wide, scale, bias, mean, var, call["epsilon"])
        return [reshape(cast(y, x.dtype), x.shape)]
    running_mean, running_var = states if follows else (None, None)
    decay, axes = call["momentum"], (0, *range(2, wide.ndim))
    y = F.batch_normalization(
        wide, scale, bias, eps=call["epsilon"], running_mean=running_mean, running_var=running_var, decay=decay
    )
    pairs = zip((mean, var), (BatchMean(axes)(wide), Variance(axes)(wide)), operands[2:], strict=True)
    moved = [cast(old * decay + reshape(new, old.shape) * (1 - decay), like.dtype) for old, new, like in pairs]
    return [reshape(cast(y, x.dtype), x.shape), *moved]


def _layer(call: Call, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> list[Tensor]:
    wide, axes = widen(floats("normalization", x)), tuple(range(call.axis(x.ndim), x.ndim))

    def aligned(operand: Tensor) -> Tensor:
        broadcast(operand, x.shape)  # Refuses a shape that does not fit.
        return reshape(cast(operand, wide.dtype), (1,) * (x.ndim - operand.ndim) + operand.shape)

    y = _normalized(call, wide, axes, aligned(scale), aligned(full((), 0, wide.dtype) if bias is None else bias))
    if not call.wants(1):
        return [cast(y, x.dtype)]
    (mean, var), stash = y.inputs[3:], element_type(call["stash_type"])
    return [cast(y, x.dtype), cast(mean, stash), cast(F.rsqrt(var + call["epsilon"]), stash)]


def _instance(call: Call, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    wide = _with_channels(x)
    affine = (along(_vector(operand, x.shape[1], wide), 1, x.ndim) for operand in (scale, bias))
    return cast(_normalized(call, wide, tuple(range(2, x.ndim)), *affine), x.dtype)


def _group(call: Call, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    wide, groups = _with_channels(x), call["num_groups"]
    grouped = reshape(wide, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    each = grouped.shape[2] if call.node.version >= 21 else 1  # Before that, one scale served a whole group.
    shape = (1, groups, each) + (1,) * (x.ndim - 2)
    affine = (reshape(_vector(operand, groups * each, wide), shape) for operand in (scale, bias))
    return cast(reshape(_normalized(call, grouped, tuple(range(2, grouped.ndim)), *affine), x.shape), x.dtype)


def _lp(call: Call, x: Tensor) -> Tensor:
    length = norm(x, (call.axis(x.ndim),), call["p"])
    return cast(widen(x) / where(F.equal(length, 0), 1, length), x.dtype)


def _local_response(call: Call, x: Tensor) -> Tensor:
    wide, taps = _with_channels(x), call["size"]
    if not 1 <= taps <= 1024:
        raise ShapeError(f"got size={taps}, expected 1 to 1024")
    channels = x.shape[1]
    squares = pad(wide * wide, resized((0,) * x.ndim, 1, (taps - 1) // 2), resized(x.shape, 1, channels + taps - 1))
    first, *others = (narrow(squares, 1, tap, channels) for tap in range(taps))
    return cast(wide * (call["bias"] + call["alpha"] / taps * sum(others, first)) ** -call["beta"], x.dtype)


CONVERTERS: dict[str, Converter] = {
    "BatchNormalization": _batch,
    "GroupNormalization": _group,
    "InstanceNormalization": _instance,
    "LRN": _local_response,
    "LayerNormalization": _layer,
    "LpNormalization": _lp,
}
