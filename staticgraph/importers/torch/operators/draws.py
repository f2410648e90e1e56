"""Random values, from staticgraph's streams."""

from __future__ import annotations

from typing import Any

import staticgraph.functions as F
from staticgraph.functions import random
from staticgraph.importers.torch.operators.table import Call, add_rows, converts, in_dtype, working
from staticgraph.ir.dtypes import INT32, INT64
from staticgraph.ir.sizes import Shape
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import broadcast
from staticgraph.ops.cast import cast
from staticgraph.ops.indexing import CheckIndex


def _checked(x: Tensor, holds: Tensor, what: str) -> Tensor:
    """``x``, in a call that is refused unless all of ``holds`` is true."""
    return x * cast(CheckIndex(1, 2, f"{what}, but its truth value")(cast(holds, INT32)), x.dtype)


def _bernoulli(p: Any, shape: Shape | None = None) -> Tensor:
    if isinstance(p, Tensor):
        p = _checked(p, (p >= 0) & (p <= 1), "bernoulli: expected probabilities from 0 to 1")
    return random.bernoulli(p, shape)


@converts("normal.Tensor_Tensor normal.Tensor_float normal.float_Tensor normal.float_float")
def _normal(call: Call, mean: Any, deviation: Any, *rest: Any) -> Tensor:
    """In PyTorch its gradient is zero."""
    dtype = working(call.dtype)
    spread = in_dtype(deviation, dtype)
    if isinstance(deviation, Tensor):
        spread = _checked(spread, spread >= 0, "normal: expected a deviation of at least 0")
    return F.stop_gradient(random.normal(call.shape, dtype=dtype) * spread + in_dtype(mean, dtype))


@converts("multinomial")
def _multinomial(call: Call, weights: Tensor, count: int, replacement: bool, generator: Any) -> Tensor:
    weights = in_dtype(weights, working(weights.dtype))
    are_fit = (weights >= 0) & F.isfinite(weights) & (F.sum(weights, -1, keepdims=True) > 0)
    logits = F.log(_checked(weights, are_fit, "multinomial: expected finite weights of at least 0, not all 0"))
    if replacement or count == 1:
        return random.categorical(broadcast(logits[..., None, :], (*call.shape, weights.shape[-1])))
    return F.top_k(logits + random.gumbel(logits.shape, dtype=logits.dtype), count)[1]


add_rows(
    {
        "uniform": lambda call, x, low, high, *rest: random.uniform(call.shape, low, high, dtype=call.dtype),
        "rand rand_like": lambda call, *rest: random.uniform(call.shape, dtype=call.dtype),
        "randn randn_like": lambda call, *rest: _normal(call, 0.0, 1.0),
        "normal_functional": lambda call, x, mean, deviation, *rest: _normal(call, mean, deviation),
        "bernoulli": lambda call, p, *rest: _bernoulli(p),
        "bernoulli.p bernoulli.Tensor": lambda call, x, p, *rest: _bernoulli(p, call.shape),
        "randint": lambda call, high, *rest: random.randint(0, high, call.shape, dtype=INT64),
        "randint.low": lambda call, low, high, *rest: random.randint(low, high, call.shape, dtype=INT64),
        "randperm": lambda call, n, *rest: random.permutation(n),
    }
)
