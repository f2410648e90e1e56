"""Checking gradients against finite differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from staticgraph.errors import ArgumentError, DTypeError, Error
from staticgraph.functions.checks import whole, within
from staticgraph.ir.dtypes import FLOAT64, Array, as_array, is_float
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import full
from staticgraph.passes.transforms.autodiff import grad
from staticgraph.runtime import placeholders
from staticgraph.runtime.function import compile

WHERE = "check_gradients"
DIRECTIONS = 2  # For each input. One could by chance be nearly orthogonal to the error.
MOST_ELEMENTS_SEARCHED = 512


class GradientMismatch(Error, AssertionError):
    """A gradient that differs from finite differences."""


class _Slopes(NamedTuple):
    analytic: float
    numeric: float
    allowed: float

    @property
    def excess(self) -> float:
        """Above 0 if the two disagree."""
        gap = abs(self.analytic - self.numeric) - self.allowed
        return gap if np.isfinite(gap) else np.inf


class _Order(NamedTuple):
    """``grads`` are those of ``outputs``, under the inputs called ``seeds``, for the inputs called ``names``."""

    outputs: list[Tensor]
    seeds: list[str]
    names: list[str]
    grads: list[Tensor]


class _Probe:
    """One compiled function that gives the outputs and gradients of every order."""

    def __init__(self, backend: str | None, step: float, rtol: float, atol: float) -> None:
        self.backend, self.step, self.rtol, self.atol = backend, step, rtol, atol
        self.random = np.random.default_rng(0)
        self.inputs: dict[str, Tensor] = {}
        self.values: dict[str, Array] = {}
        self.levels: list[_Order] = []

    def add_input(self, name: str, value: Array) -> Tensor:
        self.inputs[name], self.values[name] = placeholders.input(name, value.shape, value.dtype), value
        return self.inputs[name]

    def differentiate(self, outputs: list[Tensor]) -> list[Tensor]:
        """Add one order. Its seeds are inputs, so the next order also checks the dependence on them."""
        names = [name for name, x in self.inputs.items() if x.dtype == FLOAT64]
        seeds = [f"seed {place} of order {len(self.levels) + 1}" for place in range(len(outputs))]
        for name, y in zip(seeds, outputs, strict=True):
            self.add_input(name, np.asarray(self.random.standard_normal(y.dims)))
        xs = [self.inputs[name] for name in names]
        found = grad(outputs, xs, [self.inputs[name] for name in seeds])
        grads = [full(x.shape, 0, FLOAT64) if g is None else g for x, g in zip(xs, found, strict=True)]
        self.levels.append(_Order(outputs, seeds, names, grads))
        return grads

    def check(self) -> None:
        tensors = [(order.outputs, order.grads) for order in self.levels]
        self.function = compile(self.inputs.values(), tensors, backend=self.backend)
        for level, (_, gradients) in enumerate(self._run({})):
            for name, gradient in zip(self.levels[level].names, gradients, strict=True):
                for _ in range(DIRECTIONS if gradient.size else 0):
                    slopes = self._slopes(level, name, gradient, self.random.standard_normal(gradient.shape))
                    if slopes.excess > 0:
                        raise GradientMismatch(self._explain(level, name, gradient, slopes))

    def _run(self, changed: dict[str, Array]) -> list[tuple[list[Array], list[Array]]]:
        """Every run starts from the same state, and so draws the same dropout masks."""
        before = {variable: variable.value for variable in self.function.step.updates}
        try:
            results = self.function(**(self.values | changed))
        finally:
            for variable, value in before.items():
                variable.value = value
        return [([_on_host(y) for y in outputs], [_on_host(g) for g in grads]) for outputs, grads in results]

    def _slopes(self, level: int, name: str, gradient: Array, direction: Array) -> _Slopes:
        moved = (np.asarray(self.values[name] + sign * self.step * direction) for sign in (1, -1))
        above, below = (self._run({name: value})[level][0] for value in moved)
        numeric = noise = 0.0
        with np.errstate(all="ignore"):
            for seed, high, low in zip(self.levels[level].seeds, above, below, strict=True):
                same = high == low  # Also an infinity that stays one.
                numeric += float(np.sum(self.values[seed] * np.where(same, 0, high - low))) / (2 * self.step)
                noise += float(np.linalg.norm(self.values[seed] * np.where(same, 0, high)))
            terms = gradient * direction
            allowed = self.atol + self.rtol * np.linalg.norm(terms) + 4 * np.finfo(FLOAT64).eps * noise / self.step
            return _Slopes(float(terms.sum()), numeric, float(allowed))

    def _explain(self, level: int, name: str, gradient: Array, slopes: _Slopes) -> str:
        """Name the element that is most wrong, where a search finds one."""
        place, worst = "along a random direction", 0.0
        for flat in self.random.permutation(gradient.size)[:MOST_ELEMENTS_SEARCHED]:
            index = tuple(map(int, np.unravel_index(flat, gradient.shape)))
            unit, alone = np.zeros(gradient.shape), np.zeros(gradient.shape)
            unit[index], alone[index] = 1, gradient[index]
            single = self._slopes(level, name, alone, unit)
            if single.excess > worst:
                place, worst, slopes = f"at element {index}", single.excess, single
        return (
            f"{WHERE}: the derivative of order {level + 1} with respect to {name} is wrong {place}: sg.grad gives "
            f"{slopes.analytic:.9g}, finite differences give {slopes.numeric:.9g}. The outputs were summed with random "
            f"weights (seeds). An input within about {self.step:g} of a kink, a tie or a pole fails too."
        )


def _on_host(result: Any) -> Array:
    return np.asarray(result.get() if hasattr(result, "__cuda_array_interface__") else result)


def _sample(value: Any) -> Array:
    array = as_array(value, WHERE)
    return as_array(value, WHERE, FLOAT64) if is_float(array.dtype) else array


def check_gradients(
    function: Callable[..., Any],
    inputs: Sequence[Any],
    *,
    order: int = 2,
    step: float = 1e-6,
    rtol: float = 1e-5,
    atol: float = 1e-7,
    backend: str | None = None,
) -> None:
    """Compare ``sg.grad`` of ``function`` with central finite differences, in float64, along random directions.

    Keep the inputs away from kinks and ties, where finite differences do not give the gradient.

    Args:
        function: Takes a tensor for each of ``inputs``, and returns a tensor or a list or tuple of them.
        inputs: Arrays. Floats become float64 and are checked; others are passed as they are.
        order: The highest derivative to check.
        step: The distance of the finite differences.
        rtol: The error allowed, as a share of the gradient's norm along the direction.
        atol: The error allowed beyond that.
        backend: As in ``sg.compile``.

    Raises an ``sg.Error`` that is also an ``AssertionError``, and names the order, the input and the element.

    >>> cube = sg.CustomOp(lambda x: x**3, gradient=lambda gy, y, x: gy * 3 * x * x)
    >>> check_gradients(cube, [np.array([0.5, -2.0])], backend="numpy")
    """
    if not callable(function) or not isinstance(inputs, list | tuple):
        got = f"{type(function).__name__} and {type(inputs).__name__}"
        raise DTypeError(f"{WHERE}: got {got}, expected a function and a list of arrays")
    if whole(WHERE, "order", order) < 1 or within(WHERE, "step", step, 0) == 0:
        raise ArgumentError(f"{WHERE}: got order={order} and step={step}, expected both above 0")
    probe = _Probe(backend, step, within(WHERE, "rtol", rtol, 0), within(WHERE, "atol", atol, 0))
    xs = [probe.add_input(f"input {place}", _sample(value)) for place, value in enumerate(inputs)]
    if not any(x.dtype == FLOAT64 for x in xs):
        raise DTypeError(f"{WHERE}: got inputs of {[str(x.dtype) for x in xs]}, expected at least one of floats")
    result = function(*xs)
    results = list(result) if isinstance(result, list | tuple) else [result]
    outputs = [y for y in results if not isinstance(y, Tensor) or is_float(y.dtype)]
    if not outputs or not all(isinstance(y, Tensor) and y.dtype == FLOAT64 for y in outputs):
        raise DTypeError(f"{WHERE}: the function returned {result!r}, expected float64 tensors")
    for _ in range(order):
        outputs = probe.differentiate(outputs)
    probe.check()
