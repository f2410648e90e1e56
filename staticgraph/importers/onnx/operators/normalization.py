"""The normalizations."""

from __future__ import annotations

import staticgraph.functions as F
from staticgraph.errors import ShapeError
from staticgraph.functions.checks import at_least, floats, within
from staticgraph.functions.normalization import over_neighbouring_channels
from staticgraph.importers.onnx.call import Call, Converter
from staticgraph.importers.onnx.files import element_type
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import broadcast, full
from staticgraph.ops.cast import Cast, cast, widen
from staticgraph.ops.elementwise import where
from staticgraph.ops.normalization import Normalization
from staticgraph.ops.reductions import BatchMean, Variance
from staticgraph.ops.shaping import Ints, reshape
from staticgraph.runtime.state import Variable


def _with_channels(x: Tensor) -> Tensor:
    if x.ndim < 2:
        raise ShapeError(f"got shape {x.shape}, expected (n, c, ...)")
    return widen(floats("normalization", x))


def _normalized(call: Call, x: Tensor, axes: Ints, scale: Tensor, bias: Tensor) -> Tensor:
    epsilon = within("normalization", "epsilon", call["epsilon"], 0)
    return Normalization(axes, epsilon)(x, scale, bias, BatchMean(axes)(x), Variance(axes)(x))


def _before_casts(x: Tensor) -> Tensor:
    return _before_casts(x.inputs[0]) if isinstance(x.op, Cast) else x


def _batch(call: Call, x: Tensor, *operands: Tensor) -> list[Tensor]:
    wide = _with_channels(reshape(x, (x.size, 1)) if x.ndim == 1 else x)
    scale, bias, mean, var = (cast(operand, wide.dtype) for operand in operands)
    saved_in_training = call.get("training_mode", call.wants(1))
    stored = [source for source in map(_before_casts, operands[2:]) if isinstance(source, Variable)]
    for statistic in stored:
        statistic.decay = call["momentum"]
    states = [state for state in stored if not (state.trainable or state.frozen)]
    # Statistics that are not state could not follow the batches, so they stay in use.
    follows = call.train and len(states) == 2
    if not saved_in_training and not follows:
        y = F.fixed_batch_normalization(wide, scale, bias, mean, var, call["epsilon"])
        return [reshape(cast(y, x.dtype), x.shape)]
    running_mean, running_var = states if follows else (None, None)
    decay, axes = call["momentum"], (0, *range(1 + scale.ndim, wide.ndim))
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


def _group(call: Call, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    groups = call["num_groups"]
    if call.node.version < 21:  # Before that, one scale served a whole group.
        scale, bias = (F.repeat(operand, _with_channels(x).shape[1] // groups) for operand in (scale, bias))
    return F.group_normalization(x, groups, scale, bias, call["epsilon"])


def _lp(call: Call, x: Tensor) -> Tensor:
    length = F.norm(widen(x), call["p"], call.axis(x.ndim), keepdims=True)
    return cast(widen(x) / where(F.equal(length, 0), 1, length), x.dtype)


def _local_response(call: Call, x: Tensor) -> Tensor:
    taps = at_least("LRN", "size", call["size"], 1)
    reach = (taps - 1) // 2, taps // 2
    return over_neighbouring_channels("LRN", x, *reach, call["bias"], call["alpha"] / taps, call["beta"])


CONVERTERS: dict[str, Converter] = {
    "BatchNormalization": _batch,
    "GroupNormalization": _group,
    "InstanceNormalization": lambda call, x, scale, bias: F.instance_normalization(x, scale, bias, call["epsilon"]),
    "LRN": _local_response,
    "LayerNormalization": _layer,
    "LpNormalization": _lp,
}
