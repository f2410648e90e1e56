"""Operators on complex values, which exist only inside a graph.

On the tape such a value is one real tensor, with its two parts on the last axis but one. PyTorch's gradient of it is
then that of the parts. The converters here take and give a ``Complex`` in its place, and ``call.dtype`` is a part's.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import staticgraph.functions as F
from staticgraph.importers.torch.operators.table import COMPLEX_CONVERTERS, CONVERTERS, Call, require
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import full
from staticgraph.ops.cast import StopGradient
from staticgraph.ops.formulas import WithGradient
from staticgraph.ops.fourier import Complex

# The operators that treat both parts alike, by the places of the arguments that hold values.
LINEAR = {
    (0,): """alias clone _to_copy prims.convert_element_type view _unsafe_view squeeze.dim squeeze.dims unsqueeze expand
        permute flip select.int slice.Tensor split_with_sizes repeat diagonal cat index.Tensor index_select neg
        sum sum.dim_IntList mean mean.dim cumsum scalar_tensor empty_like""",
    (0, 1): """add.Tensor add.Scalar sub.Tensor sub.Scalar slice_scatter select_scatter copy full full_like
        fill.Scalar fill.Tensor""",
    (0, 2): "constant_pad_nd",
    (1, 2): "where.self",
    (): "empty.memory_format empty_strided empty_permuted",
}
PRODUCTS = "mul.Tensor mul.Scalar mm bmm matmul"
MOST_POWER = 8


def _is_complex(x: Any) -> bool:
    return isinstance(x, Complex | complex)


def _real(x: Any) -> Any:
    return [*map(_real, x)] if isinstance(x, list) else x.real if _is_complex(x) else x


def _imag(x: Any) -> Any:
    if isinstance(x, list):
        return [*map(_imag, x)]
    return x.imag if _is_complex(x) else full(x.shape, 0, x.dtype) if isinstance(x, Tensor) else 0


def _part_by_part(name: str, places: tuple[int, ...], call: Call, *args: Any) -> Complex | list[Complex]:
    require(not any(_is_complex(x) for place, x in enumerate(args) if place not in places), "a complex factor")
    real, imag = (
        CONVERTERS[name](call, *(part(x) if place in places else x for place, x in enumerate(args)))
        for part in (_real, _imag)
    )
    return Complex(real, imag) if isinstance(real, Tensor) else [*map(Complex, real, imag)]


def _product(name: str, call: Call, a: Any, b: Any) -> Complex:
    times = functools.partial(CONVERTERS[name], call)
    if not _is_complex(a):
        return Complex(times(a, b.real), times(a, b.imag))
    if not _is_complex(b):
        return Complex(times(a.real, b), times(a.imag, b))
    return Complex(times(a.real, b.real) - times(a.imag, b.imag), times(a.real, b.imag) + times(a.imag, b.real))


def _scaled(z: Complex) -> tuple[Complex, Tensor]:
    """Parts whose squares neither overflow nor vanish, and the factor that was taken out."""
    larger = StopGradient()(F.maximum(abs(z.real), abs(z.imag)))
    scale = F.where((larger > 0) & (larger < math.inf), larger, 1)
    return z.each(lambda part: part / scale), scale


def _magnitude_gradients(gy: Tensor, y: Tensor, real: Tensor, imag: Tensor) -> tuple[Tensor, Tensor]:
    """At zero they are zero."""
    divisor = F.where(y > 0, y, 1)
    return gy * (real / divisor), gy * (imag / divisor)


def _magnitude(call: Call, z: Complex) -> Tensor:
    (real, imag), scale = _scaled(z)
    return WithGradient("abs", _magnitude_gradients)(F.sqrt(real * real + imag * imag) * scale, *z)


def _angle(call: Call, z: Complex) -> Tensor:
    """At zero it has no gradient."""
    is_zero = F.equal(z.real, 0) & F.equal(z.imag, 0)
    return F.where(is_zero, StopGradient()(F.arctan2(z.imag, z.real)), F.arctan2(z.imag, F.where(is_zero, 1, z.real)))


def _reciprocal(call: Call, z: Complex) -> Complex:
    (real, imag), scale = _scaled(z.each(call.promoted))
    return Complex(real, -imag).each(lambda part: part / (real * real + imag * imag) / scale)


def _quotient(call: Call, a: Any, b: Any) -> Complex:
    if _is_complex(b):
        return _product("mul.Tensor", call, a, _reciprocal(call, b) if isinstance(b, Complex) else 1 / b)
    return Complex(*(call.promoted(part) / call.promoted(b) for part in (a.real, a.imag)))


def _power(call: Call, z: Any, exponent: Any) -> Complex:
    require(isinstance(z, Complex) and exponent in range(1, MOST_POWER + 1), "this power of a complex value")
    product: Complex = functools.reduce(Complex.times, [z] * int(exponent))
    return product


def _polar(call: Call, magnitude: Tensor, angle: Tensor) -> Complex:
    return Complex(magnitude * F.cos(angle), magnitude * F.sin(angle))


def _rows() -> dict[str, Callable[..., Any]]:
    rows: dict[str, Callable[..., Any]] = {
        "real": lambda call, z: z.real,
        "imag": lambda call, z: z.imag,
        "view_as_real": lambda call, z: F.stack(list(z), -1),
        "view_as_complex": lambda call, x: Complex(x[..., 0], x[..., 1]),
        "complex": lambda call, real, imag: Complex(*F.broadcast(real, imag)),
        "polar": _polar,
        "_conj _conj_physical prims.conj_physical": lambda call, z: Complex(z.real, -z.imag),
        "abs": _magnitude,
        "angle": _angle,
        "exp": lambda call, z: _polar(call, F.exp(z.real), z.imag),
        "reciprocal": _reciprocal,
        "div.Tensor div.Scalar": _quotient,
        "pow.Tensor_Scalar": _power,
    }
    rows |= {name: functools.partial(_product, name) for name in PRODUCTS.split()}
    for places, names in LINEAR.items():
        rows |= {name: functools.partial(_part_by_part, name, places) for name in names.split()}
    return {name: row for names, row in rows.items() for name in names.split()}


COMPLEX_CONVERTERS.update(_rows())
