"""Tensors that repeat one value. Their shapes may hold named sizes."""

from __future__ import annotations

from typing import Any

from staticgraph.errors import ShapeError
from staticgraph.functions.checks import Operand
from staticgraph.ir.dtypes import INT32, as_dtype
from staticgraph.ir.sizes import Size, as_shape
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import Broadcast
from staticgraph.ops.cast import cast
from staticgraph.ops.leaves import as_tensor

__all__ = ["full", "full_like", "ones", "ones_like", "zeros", "zeros_like"]


def _filled(where: str, shape: Any, fill_value: Operand | Size, dtype: Any) -> Tensor:
    if dtype is None:
        value = as_tensor(fill_value, where, INT32 if isinstance(fill_value, Size) else None)
    else:
        wanted = as_dtype(dtype, where)
        value = cast(as_tensor(fill_value, where, wanted), wanted)
    if value.ndim:
        raise ShapeError(f"{where}: got a value of shape {value.shape}, expected a scalar; F.broadcast_to repeats more")
    return Broadcast(as_shape(shape, where), where)(value)


def _filled_like(where: str, x: Operand, fill_value: Operand | Size, dtype: Any) -> Tensor:
    x = as_tensor(x, where)
    return _filled(where, x.shape, fill_value, x.dtype if dtype is None else dtype)


def zeros(shape: Any, dtype: Any = "float32") -> Tensor:
    """Zeros in ``shape``.

    >>> F.zeros((sg.input("x", ("batch", 3)).shape[0], 8)).shape, run(F.zeros(2))
    (('batch', 8), [0.0, 0.0])
    """
    return _filled("zeros", shape, 0, as_dtype(dtype, "zeros"))


def ones(shape: Any, dtype: Any = "float32") -> Tensor:
    """Ones in ``shape``.

    >>> run(F.ones((1, 2), "int32"))
    [[1, 1]]
    """
    return _filled("ones", shape, 1, as_dtype(dtype, "ones"))


def full(shape: Any, fill_value: Operand | Size, dtype: Any = None) -> Tensor:
    """``fill_value`` in ``shape``. It is a number, a named size, or a scalar tensor, which gets a gradient.

    Without ``dtype``, a Python float gives float32, and an int or a named size gives int32.

    >>> run(F.full(2, 0.5)), run(F.full(2, 7))
    ([0.5, 0.5], [7, 7])
    """
    return _filled("full", shape, fill_value, dtype)


def zeros_like(x: Operand, dtype: Any = None) -> Tensor:
    """Zeros in the shape of ``x``, and by default in its dtype. The values of ``x`` are not computed for it.

    >>> run(F.zeros_like([1.5, np.nan]))
    [0.0, 0.0]
    """
    return _filled_like("zeros_like", x, 0, dtype)


def ones_like(x: Operand, dtype: Any = None) -> Tensor:
    """Ones in the shape of ``x``, and by default in its dtype.

    >>> run(F.ones_like([3, 4], "bool"))
    [True, True]
    """
    return _filled_like("ones_like", x, 1, dtype)


def full_like(x: Operand, fill_value: Operand | Size, dtype: Any = None) -> Tensor:
    """``fill_value``, as for ``full``, in the shape of ``x``, and by default in its dtype.

    >>> run(F.full_like([1.5, 2.5], 7))
    [7.0, 7.0]
    """
    return _filled_like("full_like", x, fill_value, dtype)
