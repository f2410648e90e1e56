"""Initial weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from staticgraph.errors import DTypeError, ShapeError
from staticgraph.ir.dtypes import as_array, as_dtype, is_float
from staticgraph.ir.sizes import Dim, Size
from staticgraph.nn.module import Module
from staticgraph.ops.random import generator
from staticgraph.runtime.state import Variable


def make_weight(
    layer: Module, shape: Sequence[Dim], initial: Any, dtype: Any, deviation: float | None = None
) -> Variable:
    """``initial`` is a number, an array, a function that fills (or returns) an array, or ``None``.

    ``None`` draws from a normal distribution, by default with a variance of 1 / (size of all axes but the first).
    """
    where = type(layer).__name__
    if any(isinstance(size, Size) or not isinstance(size, int | np.integer) or size < 0 for size in shape):
        raise ShapeError(f"{where}: got weights of shape {tuple(shape)}, expected fixed sizes of at least 0")
    value = np.zeros(tuple(map(int, shape)), as_dtype(dtype, where))
    if not is_float(value.dtype):
        raise DTypeError(f"{where}: got dtype {value.dtype}, expected float16, bfloat16, float32 or float64")
    if initial is None:
        scale = max(1, math.prod(value.shape[1:])) ** -0.5 if deviation is None else deviation
        value[...] = generator().standard_normal(value.shape, np.float32) * scale
    elif (given := initial(value) if callable(initial) else initial) is not None:
        array = as_array(given, f"{where}: the initial value", value.dtype)
        if array.shape not in ((), value.shape):
            raise ShapeError(f"{where}: got an initial value of shape {array.shape}, expected {value.shape}")
        value[...] = array
    return Variable(value, trainable=True)


def make_bias(layer: Module, shape: Sequence[Dim], initial: Any, dtype: Any) -> Variable:
    return make_weight(layer, shape, 0 if initial is None else initial, dtype)
