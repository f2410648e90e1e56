"""Activations, the softmax family and dropout."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

import staticgraph.functions as F
from staticgraph.errors import FormatError
from staticgraph.importers.onnx.call import Call, Converter, numeric
from staticgraph.importers.onnx.operators.arithmetic import log_of_sum
from staticgraph.ir.dtypes import BOOL, FLOAT64, HALVES, INT32, finfo, is_float
from staticgraph.ir.sizes import product
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import full
from staticgraph.ops.cast import cast, widen
from staticgraph.ops.elementwise import where
from staticgraph.ops.leaves import constant, positions
from staticgraph.ops.random import random_bits
from staticgraph.ops.reductions import Argmax
from staticgraph.ops.shaping import reshape


def _celu(call: Call, x: Tensor) -> Tensor:
    return cast(where(x > 0, widen(x), call["alpha"] * F.expm1(F.minimum(widen(x), 0) / call["alpha"])), x.dtype)


def _over_rows(function: Callable[[Tensor, int], Tensor]) -> Converter:
    """Before opset 13, ``axis`` and all the axes after it are one row."""

    def convert(call: Call, x: Tensor) -> Tensor:
        axis = call.axis(x.ndim)
        rows = x if call.node.version >= 13 else reshape(x, (*x.shape[:axis], product(x.shape[axis:])))
        return reshape(function(rows, axis), x.shape)

    return convert


def _softmax(x: Tensor, axis: int) -> Tensor:
    if x.dtype not in HALVES or x.size == 0:
        return F.softmax(x, axis)
    # The standard's definition rounds each step to float16. Only a sum too large for it stays wide.
    weights = widen(F.exp(x - F.stop_gradient(F.max(x, axis, keepdims=True))))
    total = F.sum(weights, axis, keepdims=True)
    return cast(weights / where(total < float(finfo(x.dtype).max), widen(cast(total, x.dtype)), total), x.dtype)


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    if x.size == 0:
        return x
    shifted = widen(x) - F.stop_gradient(F.max(widen(x), axis, keepdims=True))
    return cast(shifted - log_of_sum(F.exp(shifted), (axis,)), x.dtype)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return cast(F.equal(Argmax((axis,))(widen(x)), positions(x.shape, axis, INT32)), x.dtype)


def _dropout(call: Call, x: Tensor, given: Tensor | None = None, training: Tensor | None = None) -> list[Tensor]:
    mask_dtype = BOOL if call.node.version >= 10 else x.dtype
    ratio = call.operand("ratio", given)
    ratio = constant(np.array(0.5)) if ratio is None else cast(reshape(ratio, ()), FLOAT64)
    # A stored flag only tells the mode that the model was saved in. One that is fed still decides outside training.
    off = training is None or (call.node.inputs[2] not in call.fed and call.if_known(training) is not None)
    if training is not None and not off and not call.train:
        ratio = where(reshape(training, ()), ratio, 0)
    share = call.if_known(ratio)
    if share == 0 or (off and not call.train):
        return [x, full(x.shape, 1, mask_dtype)]
    if share is not None and not 0 <= share < 1:
        raise FormatError(f"got ratio={share}, expected at least 0 and below 1")
    if not call.train and call.get("seed") is not None:
        raise FormatError("it asks for the random mask of a seed, which only the runtime that made it can repeat")
    kept = random_bits(x.shape, for_mask=True) >= cast(ratio * 2**32 - 2**31, INT32)
    wide = widen(x)
    return [cast(where(kept, wide * cast(1 / (1 - ratio), wide.dtype), 0), x.dtype), cast(kept, mask_dtype)]


CONVERTERS: dict[str, Converter] = {
    "Celu": _celu,
    "Dropout": _dropout,
    "Elu": lambda call, x: F.elu(x, call["alpha"]),
    "Gelu": lambda call, x: F.gelu(x, call.choice("approximate", ("none", "tanh"))),
    "HardSigmoid": lambda call, x: F.hard_sigmoid(x, call["alpha"], call["beta"]),
    "HardSwish": lambda call, x: F.hard_swish(x),
    "Hardmax": _over_rows(_hardmax),
    "LeakyRelu": lambda call, x: F.leaky_relu(x, call["alpha"]),
    "LogSoftmax": _over_rows(_log_softmax),
    "PRelu": lambda call, x, slope: where(x > 0, x, x * slope),
    "Relu": lambda call, x: F.relu(x) if is_float(x.dtype) else cast(F.maximum(numeric(x), 0), x.dtype),
    "Selu": lambda call, x: F.selu(x, call["alpha"], call["gamma"]),
    "Sigmoid": lambda call, x: F.sigmoid(x),
    "Softmax": _over_rows(_softmax),
    "Softplus": lambda call, x: F.softplus(x),
    "Tanh": lambda call, x: F.tanh(x),
}
