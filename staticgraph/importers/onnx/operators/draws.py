"""Random values. They come from the streams of ``sg.seed``, since a node's own seed means something to one runtime."""

from __future__ import annotations

import math
from collections.abc import Callable

from staticgraph.functions import random
from staticgraph.functions.checks import at_least
from staticgraph.importers.onnx.call import Call, Converter, counted
from staticgraph.importers.onnx.files import element_type
from staticgraph.ir.dtypes import DType
from staticgraph.ir.sizes import Shape
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import Broadcast, broadcast
from staticgraph.ops.cast import Cast, cast
from staticgraph.ops.elementwise import is_function


def _dtype(call: Call, like: Tensor | None) -> DType:
    return like.dtype if like is not None and call.get("dtype") is None else element_type(call["dtype"])


def _filled(draw: Callable[[Call, Shape, DType], Tensor]) -> Converter:
    return lambda call, like=None: draw(call, call["shape"] if like is None else like.shape, _dtype(call, like))


def _normal(call: Call, shape: Shape, dtype: DType) -> Tensor:
    return random.normal(shape, dtype=dtype) * float(call["scale"]) + float(call["mean"])


def _uniform(call: Call, shape: Shape, dtype: DType) -> Tensor:
    y = random.uniform(shape, call["low"], call["high"], dtype=dtype)
    if (call["low"], call["high"]) == (0, 1):
        call.known.unit_draws.add(y)
    return y


def _source(x: Tensor) -> Tensor:
    return _source(x.inputs[0]) if isinstance(x.op, Broadcast | Cast) else x


def is_dropout_mask(call: Call, kept: Tensor, divisor: Tensor) -> bool:
    """Whether the quotient is ``(uniform < p) / p``, as PyTorch writes the dropout of whole channels or samples."""
    test = _source(kept)
    if not is_function(test, "less") or _source(test.inputs[0]) not in map(_source, call.known.unit_draws):
        return False
    chance, scale = (call.if_known(_source(x)) for x in (test.inputs[1], divisor))
    if chance is None or scale is None or not chance.size == scale.size == 1:
        return False
    return math.isclose(chance.item(), scale.item(), rel_tol=1e-3)  # One of them may be a float16.


def _multinomial(call: Call, logits: Tensor) -> Tensor:
    batch, classes = counted("sizes of the input", logits.shape, 2)
    count = at_least("Multinomial", "sample_size", call["sample_size"], 1)
    return cast(random.categorical(broadcast(logits[:, None], (batch, count, classes))), _dtype(call, None))


CONVERTERS: dict[str, Converter] = {
    "Bernoulli": lambda call, p: cast(random.bernoulli(p), _dtype(call, p)),
    "Multinomial": _multinomial,
    **dict.fromkeys(("RandomNormal", "RandomNormalLike"), _filled(_normal)),
    **dict.fromkeys(("RandomUniform", "RandomUniformLike"), _filled(_uniform)),
}
