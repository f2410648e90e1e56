"""Dynamo's symbolic numbers, as named sizes or as scalars of the graph."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import sympy
import torch

import staticgraph.functions as F
from staticgraph.errors import ArgumentError, ShapeError
from staticgraph.importers.torch.places import DEPENDS_ON_DATA
from staticgraph.importers.torch.tape import SYMBOLIC
from staticgraph.ir.dtypes import BOOL, FLOAT64, INT64
from staticgraph.ir.sizes import Dim, Size, larger, positive, smaller
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import cast
from staticgraph.ops.leaves import as_tensor

Sizes = Mapping[sympy.Symbol, Dim]


def _differs(a: Dim, b: Dim) -> Dim:
    return positive(a - b) + positive(b - a)


# A condition is 1 where it holds, and otherwise 0.
_OF_SIZES: dict[str, Callable[[Any, Any], Dim]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": lambda base, power: functools.reduce(operator.mul, [base] * power),
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": larger,
    "Min": smaller,
    "StrictLessThan": lambda a, b: positive(b - a),
    "StrictGreaterThan": lambda a, b: positive(a - b),
    "LessThan": lambda a, b: positive(b - a + 1),
    "GreaterThan": lambda a, b: positive(a - b + 1),
    "Unequality": _differs,
    "Equality": lambda a, b: 1 - _differs(a, b),
    "And": smaller,
    "Or": larger,
}
# In float64, which holds a Python float and any int that counts steps.
_OF_SCALARS: dict[str, Callable[..., Tensor]] = {
    **{
        name: lambda *xs, fold=fold: functools.reduce(fold, xs)
        for name, fold in {"Add": F.add, "Mul": F.multiply, "Max": F.maximum, "Min": F.minimum}.items()
    },
    **{f"OpaqueUnaryFn_{name}": getattr(F, name) for name in "sqrt exp log log2 cos sin tan cosh sinh tanh".split()},
    **{f"OpaqueUnaryFn_a{name}": getattr(F, f"arc{name}") for name in ("cos", "sin", "tan")},
    **dict.fromkeys(("Pow", "FloatPow", "PowByNatural"), operator.pow),
    **dict.fromkeys(("FloatTrueDiv", "IntTrueDiv"), operator.truediv),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), lambda a, b: F.floor(a / b)),
    **dict.fromkeys(("Mod", "PythonMod"), lambda a, b: a - F.floor(a / b) * b),
    **dict.fromkeys(("ToFloat", "Identity"), lambda x: x),
    **dict.fromkeys(("TruncToInt", "TruncToFloat"), F.fix),
    "FloorToInt": F.floor,
    "CeilToInt": F.ceil,
    "RoundToInt": F.rint,
    "RoundDecimal": lambda x, digits: F.rint(x * 10.0**digits) / 10.0**digits,
    "Abs": abs,
    "StrictLessThan": operator.lt,
    "StrictGreaterThan": operator.gt,
    "LessThan": operator.le,
    "GreaterThan": operator.ge,
    "Unequality": F.not_equal,
    "Equality": F.equal,
    "And": lambda *xs: functools.reduce(F.minimum, xs),
    "Or": lambda *xs: functools.reduce(F.maximum, xs),
    "Not": lambda x: 1 - x,
}


class NeedsNumbers(ShapeError):
    """A formula cannot be written with named sizes."""


def _size(expression: Any, sizes: Sizes) -> Dim:
    if expression.is_Integer or expression.is_Symbol:
        return sizes[expression] if expression.is_Symbol else int(expression)
    if (name := type(expression).__name__) not in _OF_SIZES:
        raise NeedsNumbers(f"{expression} needs a number for each size")
    return functools.reduce(_OF_SIZES[name], (_size(x, sizes) for x in expression.args))


def _value(expression: Any, sizes: Sizes, kind: Callable[[Any], Any]) -> Any:
    if not expression.free_symbols <= sizes.keys():
        raise ShapeError(DEPENDS_ON_DATA)
    if any(isinstance(sizes[symbol], Size) for symbol in expression.free_symbols):
        return _size(expression, sizes)
    return kind(expression.xreplace({symbol: sympy.sympify(sizes[symbol]) for symbol in expression.free_symbols}))


def value_of(number: Any, sizes: Sizes) -> Any:
    """A size of a trace, with these values for its symbols."""
    return _value(number.node.expr, sizes, number.node.pytype) if isinstance(number, SYMBOLIC) else number


def scalar_of(number: Any, symbol_value: Callable[[sympy.Symbol], Any]) -> Tensor:
    """Any symbolic number, as a tensor."""

    def walk(expression: Any) -> Tensor:
        if expression.is_Symbol or not expression.free_symbols:
            value = symbol_value(expression) if expression.is_Symbol else float(expression == sympy.true or expression)
            return cast(as_tensor(value, "a number", FLOAT64), FLOAT64)
        if (name := type(expression).__name__) not in _OF_SCALARS:
            raise ArgumentError(f"{name} of a number that changes is not supported; pass the number as a tensor")
        return cast(_OF_SCALARS[name](*map(walk, expression.args)), FLOAT64)

    kinds = {torch.SymInt: INT64, torch.SymFloat: FLOAT64, torch.SymBool: BOOL}
    return cast(walk(number.node.expr), kinds[type(number)])


_branches: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()  # For each trace's ShapeEnv.


def branch_on(truth: torch.SymBool) -> None:
    """Note that what is traced next depends on it, unless only the data can tell."""
    if truth.node.has_hint():
        _branches.setdefault(truth.node.shape_env, []).append(truth.node.expr if truth else sympy.Not(truth.node.expr))


def _only_rules_out_one(condition: Any) -> bool:
    """PyTorch's operators ask that to choose strides, which changes no value."""
    is_bound = isinstance(condition, sympy.Ge | sympy.Gt) and condition.rhs == 1 + isinstance(condition, sympy.Ge)
    is_product = isinstance(condition, sympy.Ne) and condition.lhs.is_polynomial() and condition.rhs.is_Integer
    return is_bound or (is_product and condition.xreplace(dict.fromkeys(condition.free_symbols, 1)) == sympy.false)


def conditions_of(shape_env: Any, symbols: Collection[sympy.Symbol], allows_ones: bool) -> list[Any]:
    """What was taken for granted about these sizes during a trace."""
    late = (check for checks in shape_env.deferred_runtime_asserts.values() for check in checks)
    found = [guard.expr for guard in (*shape_env.guards, *late) if not _only_rules_out_one(guard.expr)]
    found += _branches.get(shape_env, []) + ([] if allows_ones else [symbol >= 2 for symbol in symbols])
    current = dict.fromkeys(own.xreplace(shape_env.replacements) for own in found)
    return [own for own in current if own.free_symbols and own.free_symbols <= set(symbols)]


def truths_of(conditions: Iterable[Any], sizes: Sizes) -> dict[str, Dim]:
    """Each condition in words, and a size that is 1 where it holds and otherwise 0."""
    names = {symbol: sympy.Symbol(str(size)) for symbol, size in sizes.items()}
    return {str(own.xreplace(names)): _value(own, sizes, lambda truth: int(bool(truth))) for own in conditions}
