"""Random values. They come from the streams of ``sg.seed``, since a node's own seed means something to one runtime."""

from __future__ import annotations

from collections.abc import Callable

from staticgraph.functions import random
from staticgraph.functions.checks import at_least
from staticgraph.importers.onnx.call import Call, Converter, counted
from staticgraph.importers.onnx.files import element_type
from staticgraph.ir.dtypes import DType
from staticgraph.ir.sizes import Shape
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import broadcast
from staticgraph.ops.cast import cast


def _dtype(call: Call, like: Tensor | None) -> DType:
    return like.dtype if like is not None and call.get("dtype") is None else element_type(call["dtype"])


def _filled(draw: Callable[[Call, Shape, DType], Tensor]) -> Converter:
    return lambda call, like=None: draw(call, call["shape"] if like is None else like.shape, _dtype(call, like))


def _normal(call: Call, shape: Shape, dtype: DType) -> Tensor:
    return random.normal(shape, dtype=dtype) * float(call["scale"]) + float(call["mean"])


def _uniform(call: Call, shape: Shape, dtype: DType) -> Tensor:
    return random.uniform(shape, call["low"], call["high"], dtype=dtype)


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
