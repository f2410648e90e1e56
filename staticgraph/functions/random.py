"""Random tensors, as ``sg.random``. Each call of a compiled function draws new values.

They come from the streams that dropout uses, so every backend draws the same, and a resumed run repeats them.

Each step of a loop also draws anew. Within a call a tensor has one value, which its gradient shares. A value is a hash
of a key, a count of calls and its position, so both exports draw the same values up to rounding. ``sg.seed`` fixes the
keys of what is built next. The values are not fit for cryptography.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from staticgraph.errors import ArgumentError, DTypeError
from staticgraph.functions import reduction
from staticgraph.functions.checks import Operand, floats, integers, one_axis
from staticgraph.functions.special import erfcinv
from staticgraph.ir.dtypes import FLOAT64, INT64, TRAITS, DType, as_dtype, finfo, is_float
from staticgraph.ir.sizes import Shape, as_shape
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import broadcast
from staticgraph.ops.cast import cast, widen
from staticgraph.ops.elementwise import apply, where
from staticgraph.ops.leaves import as_tensor, constant
from staticgraph.ops.ordering import Argsort
from staticgraph.ops.random import random_bits

__all__ = ["bernoulli", "categorical", "gumbel", "normal", "permutation", "randint", "uniform"]


def _request(name: str, shape: Any, dtype: Any) -> tuple[Shape, DType]:
    if not is_float(chosen := as_dtype(dtype, name)):
        raise DTypeError(f"random.{name}: got dtype {chosen}, expected float16, bfloat16, float32 or float64")
    return as_shape(shape, f"random.{name}"), chosen


def _unit(shape: Shape, dtype: DType) -> Tensor:
    """Evenly spaced values from 0 up to 1, as close as the dtype has them just below 1."""
    digits = int(finfo(dtype).nmant) + 1
    steps = cast(random_bits(shape), FLOAT64) + 2.0**31
    if digits > 32:
        return (
            steps * 2.0 ** (digits - 32)
            + apply("floor", (cast(random_bits(shape), FLOAT64) + 2.0**31) * 2.0 ** (digits - 64))
        ) * 2.0**-digits
    return cast(apply("floor", steps * 2.0 ** (digits - 32)) * 2.0**-digits, dtype)


def _signed_tail(shape: Shape, dtype: DType) -> Tensor:
    """Uniform from -1 to 1, and never 0. Near zero it has every digit, which is what a distribution's tail needs."""
    finer = _unit(shape, dtype) * (1 - 2.0**-20) + 2.0**-21 if dtype == FLOAT64 else 0.5
    return (cast(random_bits(shape), dtype) + finer) * 2.0**-31


def uniform(shape: Any = (), low: Any = 0.0, high: Any = 1.0, *, dtype: Any = "float32") -> Tensor:
    """Uniform from ``low`` up to ``high``, which is left out. Both may be tensors.

    >>> sg.random.uniform((2, 3)).shape
    (2, 3)
    """
    shape, dtype = _request("uniform", shape, dtype)
    start = as_tensor(low, "random.uniform", dtype)
    values = start + _unit(shape, dtype) * (high - start)
    # What rounds up to the end goes to the start, which no value rounds up to.
    return broadcast(where(apply("equal", values, high), start, values), shape, "random.uniform")


def normal(shape: Any = (), *, dtype: Any = "float32") -> Tensor:
    """From the standard normal distribution.

    >>> sg.random.normal(sg.input("x", ("batch", 3)).shape).shape
    ('batch', 3)
    """
    shape, dtype = _request("normal", shape, dtype)
    tail = _signed_tail(shape, TRAITS[dtype].accumulator)
    return cast(apply("copysign", erfcinv(abs(tail)) * math.sqrt(2), tail), dtype)


def gumbel(shape: Any = (), *, dtype: Any = "float32") -> Tensor:
    """From the standard Gumbel distribution.

    >>> sg.random.gumbel(4).shape
    (4,)
    """
    shape, dtype = _request("gumbel", shape, dtype)
    tail = _signed_tail(shape, TRAITS[dtype].accumulator) * 0.5  # Each sign stands for one end.
    return cast(-apply("log", -where(tail > 0, apply("log", abs(tail)), apply("log1p", tail))), dtype)


def randint(low: Any, high: Any, shape: Any = (), *, dtype: Any = "int32") -> Tensor:
    """Integers from ``low`` up to ``high``, which is left out. Both may be tensors or named sizes.

    >>> sorted(set(run(sg.random.randint(-1, 2, 100))))
    [-1, 0, 1]
    """
    name, shape, dtype = "random.randint", as_shape(shape, "random.randint"), as_dtype(dtype, "random.randint")
    integers(name, constant(np.zeros((), dtype)), "a dtype")
    start, end = (cast(integers(name, as_tensor(bound, name, INT64), "a bound"), INT64) for bound in (low, high))
    if isinstance(low, int | np.integer) and isinstance(high, int | np.integer):
        limits = np.iinfo(dtype)
        if not limits.min <= low < high <= limits.max + 1 or int(high) - int(low) > 2**48:
            raise ArgumentError(f"{name}: got low={low} and high={high}, expected 1 to 2**48 values that {dtype} holds")
    steps = cast(_unit(shape, FLOAT64) * cast(end - start, FLOAT64), INT64)
    return broadcast(cast(start + steps, dtype), shape, name)


def bernoulli(p: Operand, shape: Any = None) -> Tensor:
    """True with probability ``p``, as bool. The shape defaults to that of p.

    >>> run(sg.random.bernoulli([0.0, 1.0]))
    [False, True]
    """
    p = floats("random.bernoulli", p)
    shape = p.shape if shape is None else as_shape(shape, "random.bernoulli")
    return cast(random_bits(shape), FLOAT64) < broadcast(
        cast(p, FLOAT64) * 2.0**32 - 2.0**31, shape, "random.bernoulli"
    )


def categorical(logits: Operand, axis: int = -1) -> Tensor:
    """An int32 index along ``axis``, which leaves the shape, with the probabilities ``softmax(logits)``.

    >>> run(sg.random.categorical([[-np.inf, 0.0], [0.0, -np.inf]]))
    [1, 0]
    """
    wide = widen(floats("random.categorical", logits))
    axis = one_axis("random.categorical", axis, wide.ndim)
    shifted = wide - reduction.max(wide, axis, keepdims=True)  # Beside large logits the noise would round away.
    return reduction.argmax(shifted + gumbel(wide.shape, dtype=wide.dtype), axis)


def permutation(n: Any) -> Tensor:
    """The integers from 0 up to ``n`` in random order, as int64.

    >>> sorted(run(sg.random.permutation(4)))
    [0, 1, 2, 3]
    """
    shape = as_shape((n,), "random.permutation")
    return Argsort(shape[0], False)(_unit(shape, FLOAT64))
