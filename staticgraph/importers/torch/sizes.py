"""The sizes of a trace: for which inputs it holds, and its formulas as named sizes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch

from staticgraph.errors import ShapeError
from staticgraph.ir.sizes import Dim, Size, larger, smaller

Sizes = Mapping[sympy.Symbol, Dim]
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
DEPENDS_ON_DATA = (
    "a shape or a Python value depends on the data; use torch.where or a mask, or do this outside the step"
)

_FUNCTIONS: dict[str, Callable[[Any, Any], Dim]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": lambda base, power: functools.reduce(operator.mul, [base] * power),
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": larger,
    "Min": smaller,
}


def _formula(expression: Any, sizes: Sizes) -> Dim:
    if expression.is_Integer or expression.is_Symbol:
        return sizes[expression] if expression.is_Symbol else int(expression)
    return functools.reduce(_FUNCTIONS[type(expression).__name__], (_formula(x, sizes) for x in expression.args))


def value_of(symbolic: Any, sizes: Sizes) -> Any:
    """A number of a trace, with these sizes for its symbols."""
    if not isinstance(symbolic, SYMBOLIC):
        return symbolic
    expression = symbolic.node.expr
    if not expression.free_symbols <= sizes.keys():
        raise ShapeError(DEPENDS_ON_DATA)
    if any(isinstance(sizes[symbol], Size) for symbol in expression.free_symbols):
        return _formula(expression, sizes)
    numbers = {symbol: sympy.Integer(sizes[symbol]) for symbol in expression.free_symbols}
    return symbolic.node.pytype(expression.xreplace(numbers))


class Guards:
    """What Python took for granted about the shapes of the inputs while it was traced."""

    def __init__(self, fakes: Sequence[torch.Tensor], examples: Sequence[torch.Tensor]) -> None:
        self.fakes = fakes
        self._dims = [size for fake in fakes for size in fake.shape]
        self._example = [size for example in examples for size in example.shape]
        free = {place: size for place, size in enumerate(self._dims) if isinstance(size, torch.SymInt)}
        self.places = {size.node.expr: place for place, size in reversed(free.items()) if size.node.expr.is_Symbol}
        self._conditions: list[Any] = []
        for facts in {size.node.shape_env for size in free.values()}:
            late = (check for checks in facts.deferred_runtime_asserts.values() for check in checks)
            self._conditions += [facts.replace(guard.expr) for guard in (*facts.guards, *late)]
            for symbol in self.places:
                self._conditions += [
                    symbol >= facts.var_to_range[symbol].lower,
                    symbol <= facts.var_to_range[symbol].upper,
                ]

    def bind(self, shapes: Sequence[Sequence[Dim]]) -> dict[sympy.Symbol, Dim] | None:
        """The size of each symbol; None if the trace does not hold for these shapes."""
        given = [size for shape in shapes for size in shape]
        if len(given) != len(self._dims):
            return None
        sizes = {symbol: given[place] for symbol, place in self.places.items()}
        if given == self._example:
            return sizes
        numbers = {symbol: sympy.Integer(size) for symbol, size in sizes.items() if isinstance(size, int)}
        if len(numbers) < len(sizes):  # A named size can be anything, so only the fixed ones can be checked.
            fixed = ((own, size) for own, size in zip(self._dims, given, strict=True) if isinstance(own, int))
            return sizes if all(own == size for own, size in fixed) else None
        holds = all(sympy.sympify(condition).xreplace(numbers) == sympy.true for condition in self._conditions)
        known = all(isinstance(own, int) or own.node.expr.free_symbols <= sizes.keys() for own in self._dims)
        return sizes if holds and known and [value_of(own, sizes) for own in self._dims] == given else None
