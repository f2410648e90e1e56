"""Random calls of the operators on sequences."""

import numpy as np

import staticgraph.functions as F
from tests.operators import models
from tests.operators.cases import FIRST, maker
from tests.transformers import formula


@maker("rms_normalization")
def _(name, draw):
    size = draw.size(1)
    arrays = [draw.normal(*draw.shape(0, 3), size), draw.normal(size)]
    return lambda x, gamma, eps: gamma * x / np.sqrt((x * x).mean(-1, keepdims=True) + eps), arrays, {"eps": 0.05}


@maker("rotary_embedding", linear=FIRST)
def _(name, draw):
    shape, width = draw.shape(1, 3), 2 * draw.size(1)
    arrays = [draw.normal(*shape, width)] + [draw.labels(draw.narrower(shape), 0, 50_000)] * draw.flag()

    def function(x, *positions, **options):  # The width cannot be a named size.
        return F.rotary_embedding(x.reshape(*x.shape[:-1], width), *positions, **options)

    return models.rotary_embedding, arrays, {"base": draw.one_of(10, 10000), "interleaved": draw.flag()}, function


@maker("scaled_dot_product_attention")
def _(name, draw):
    model, (q, k, v, *mask), options = formula.draw_call(draw, longest=4, widest=3)
    mask = [x if x.dtype == bool else np.maximum(x, -3) for x in mask]  # An infinity has no finite difference.
    return model, [q, k, v, *mask], options


@maker("slice_at", "put_at", linear=FIRST)
def _(name, draw):
    x = draw.normal(*draw.shape(1, 3))
    axis = draw.axis(x.ndim)
    size = draw.int(min(draw.smallest, x.shape[axis]), x.shape[axis])
    start = draw.labels((), 0, x.shape[axis] - size + 1)
    where = (slice(None),) * (axis % x.ndim) + (slice(start, start + size),)
    if name == "slice_at":
        return lambda x, start, **_: x[where], [x, start], {"size": size, "axis": axis}

    def put(x, start, values, axis):
        y = x.copy()
        y[where] = values
        return y

    return put, [x, start, draw.normal(*x[where].shape)], {"axis": axis}
