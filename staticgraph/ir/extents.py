"""Planning once for a range of sizes.

An ``Extent`` stands for an int that changes with the named sizes. The passes and the kernel builders compute with it as
with any int, and it records what they do as ``Formulas``. It knows its value at the *anchor*, the sizes that the plan
was asked for, and at a fixed grid of *samples* of the range.

Whatever the planner learns about an extent becomes a guard, which each new size is checked against. So a plan is never
used where it does not hold, whatever the samples show. They only tell which guards are worth having:

- A result that is the same at all samples is an int, and two that agree at all samples are one object. So ``==`` is
  identity, and "unequal" means "not known to be equal". Only ``== 0`` asks for the values, as in ``a - b == 0``.
- A comparison that differs among the samples splits the range. Planning starts again with the part that has the anchor.
- Code that needs the number itself, such as ``range(n)``, ends the attempt. Those sizes get a plan each.
- A choice that changes only the speed takes the ``typical`` value, that at the largest sample, and leaves no guard.

No choice looks at the anchor without a guard. So the plan of a size does not depend on which sizes came before, unless
one of those behaved like none of the samples, and had to become a sample itself.
"""

from __future__ import annotations

import functools
import itertools
import math
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, TypeAlias, cast

import numpy as np

from staticgraph.ir.dtypes import Array
from staticgraph.ir.formulas import GUARD, OPERATIONS, Formulas, Row

Bounds: TypeAlias = tuple[tuple[int, int], ...]  # The lowest and the highest value of each name.

MOST_SAMPLES = 1024
ROUND_SIZES = 8  # Of one name in one range.
LARGEST = 1 << 56  # Beyond it the samples, which have 64 bits, could overflow.


class SamplesChanged(Exception):
    """The range has been split, or has needed one more sample, so planning must start again."""


class NeedsExactSizes(Exception):
    """No size that passes the guards so far can share a plan."""


class OutsideRange(Exception):
    """The sizes have turned out to fail a guard."""


def sample_points(bounds: Bounds, most: int = MOST_SAMPLES) -> Array:
    """One row for each sample, in order, with both corners. A small range has all its sizes."""
    if math.prod(high - low + 1 for low, high in bounds) <= most:
        return np.array(list(itertools.product(*(range(low, high + 1) for low, high in bounds))), np.int64)
    lows, highs = np.array(bounds, np.int64).T
    below_top = np.random.default_rng(0).integers(0, highs - lows + 1, (most - 2, len(bounds)))
    # Half of them are round, since models often need a multiple of a power of two.
    below_top[::2] -= below_top[::2] % np.maximum(1, (highs - lows + 1) // ROUND_SIZES)
    return np.unique([lows, highs, *(highs - below_top)], axis=0)


class SizeRange:
    """The extents of one plan."""

    def __init__(self, anchor: Mapping[str, int], bounds: Bounds) -> None:
        self.bounds = bounds
        self.formulas = Formulas(tuple(anchor), [])
        self.values = list(anchor.values())  # At the anchor, by slot.
        self.is_sealed = False  # The plan stands. What its code assumes can only add guards.
        self.has_own_sample = False  # Its guards may then also pass sizes of an earlier plan.
        self._points = sample_points(bounds)
        self._constants: dict[int, int] = {}
        self._locks: dict[int, threading.RLock] = {}  # By process, since a fork may come while one is held.
        for slot, (low, high) in enumerate(bounds):
            for below, above in ((self._slot(low - 1), slot), (slot, self._slot(high + 1))):
                self._guard(self._add(("<", below, above), 1), 1)

    def start(self) -> dict[str, int]:
        """The named sizes, for a new attempt at planning. Extents of an earlier attempt are void."""
        self._results: dict[tuple[str, Any, Any], Any] = {}
        self._by_samples: dict[bytes, Extent] = {}
        columns = np.ascontiguousarray(self._points.T)
        self.sizes = {name: self._number(slot, columns[slot]) for slot, name in enumerate(self.formulas.names)}
        return self.sizes

    @contextmanager
    def anchored(self, sizes: Sequence[int]) -> Iterator[None]:
        """For work on a sealed plan, at sizes that pass its guards."""
        with self._locks.setdefault(os.getpid(), threading.RLock()):
            values = self.formulas.evaluate(sizes)
            if values is None:
                raise OutsideRange
            self.values = values
            yield

    def _add(self, row: Row, value: int) -> int:
        self.values.append(value)
        return self.formulas.add(row)

    def _slot(self, number: Any) -> int:
        if type(number) is Extent:
            return number.slot
        if number not in self._constants:
            self._constants[number] = self._add(int(number), int(number))
        return self._constants[number]

    def _step(self, operation: str, a: Any, b: Any) -> tuple[int, Array]:
        """Its slot, and its value at each sample."""
        first, second = self._slot(a), self._slot(b)
        on_ints, on_arrays, _ = OPERATIONS[operation]
        value = on_ints(self.values[first], self.values[second])
        if abs(value) > LARGEST and not self.is_sealed:
            raise NeedsExactSizes
        with np.errstate(all="ignore"):
            samples = on_arrays(a.samples if type(a) is Extent else a, b.samples if type(b) is Extent else b)
        return self._add((operation, first, second), value), samples

    def _guard(self, slot: int, number: Any) -> None:
        self._add((GUARD, slot, self._slot(number)), 0)

    def _number(self, slot: int, samples: Array) -> Any:
        """An int, an older extent or a new one."""
        key = samples.tobytes()
        is_constant = key == key[:8] * len(samples)
        same = int(samples[0]) if is_constant else self._by_samples.get(key)
        if same is None:
            self._by_samples[key] = Extent(self, slot, samples)
            return self._by_samples[key]
        if known(same) == self.values[slot]:
            self._guard(slot, same)
            return same
        if not self.is_sealed:
            self._sample_anchor()
        return Extent(self, slot, samples)

    def _sample_anchor(self) -> NoReturn:
        """It differs from all the samples."""
        self.has_own_sample = True
        self._points = np.vstack([self.values[: len(self.formulas.names)], self._points])
        raise SamplesChanged

    def compute(self, operation: str, a: Any, b: Any) -> Any:
        key = (operation, a, b)
        if (result := self._results.get(key)) is None:
            if operation in ("//", "%") and not b:
                raise ZeroDivisionError("division by a size of zero")
            self._results[key] = result = self._number(*self._step(operation, a, b))
        return result

    def decide(self, comparison: str, a: Any, b: Any, splits: bool = True) -> bool:
        """The outcome at the anchor, which becomes a guard."""
        key = (comparison, a, b)
        if (outcome := self._results.get(key)) is None:
            slot, samples = self._step(comparison, a, b)
            outcome = bool(self.values[slot])
            self._guard(slot, int(outcome))
            agrees = samples == outcome
            if splits and not self.is_sealed and not agrees.all():
                self._points = self._points[agrees]
                if not agrees.any():
                    self._sample_anchor()
                raise SamplesChanged
            self._results[key] = outcome
        return cast(bool, outcome)


class Extent:
    """Type annotations call it an int."""

    __slots__ = ("range", "samples", "slot", "typical")
    __array_ufunc__ = None  # NumPy integers defer to the reflected operators below.
    __hash__ = object.__hash__

    def __init__(self, size_range: SizeRange, slot: int, samples: Array) -> None:
        self.range, self.slot, self.samples = size_range, slot, samples
        self.typical = int(samples[-1])

    def _compute(self, operation: str, a: Any, b: Any) -> Any:
        other = b if a is self else a
        if type(other) is int or type(other) is Extent:
            return self.range.compute(operation, a, b)
        if isinstance(other, bool | np.integer):
            return self._compute(operation, a if a is self else int(a), b if b is self else int(b))
        if isinstance(other, float | np.floating):
            function: Any = OPERATIONS[operation].on_ints
            return function(int(self), b) if a is self else function(a, int(self))
        return NotImplemented

    def __add__(self, other: Any) -> Any:
        return self if _is(other, 0) else self._compute("+", self, other)

    def __mul__(self, other: Any) -> Any:
        return self if _is(other, 1) else 0 if _is(other, 0) else self._compute("*", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Any) -> Any:
        return self if _is(other, 0) else self._compute("-", self, other)

    def __rsub__(self, other: Any) -> Any:
        return self._compute("-", other, self)

    def __floordiv__(self, other: Any) -> Any:
        return self if _is(other, 1) else self._compute("//", self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return self._compute("//", other, self)

    def __mod__(self, other: Any) -> Any:
        return self._compute("%", self, other)

    def __rmod__(self, other: Any) -> Any:
        return self._compute("%", other, self)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __truediv__(self, other: Any) -> Any:
        return int(self) / other if isinstance(other, int | float | np.number | Extent) else NotImplemented

    def __rtruediv__(self, other: Any) -> Any:
        return other / int(self)

    def __pow__(self, other: Any) -> Any:
        return int(self) ** other

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __lt__(self, other: Any) -> Any:
        return self.range.decide("<", self, other) if _is_number(other) else NotImplemented

    def __gt__(self, other: Any) -> Any:
        return self.range.decide("<", other, self) if _is_number(other) else NotImplemented

    def __le__(self, other: Any) -> Any:
        return not self > other if _is_number(other) else NotImplemented

    def __ge__(self, other: Any) -> Any:
        return not self < other if _is_number(other) else NotImplemented

    def __bool__(self) -> bool:
        return not self.range.decide("==", self, 0)

    def __eq__(self, other: object) -> Any:
        """No kernel takes an empty tensor, so a zero must be found wherever it can occur."""
        if type(other) is int:
            return other == 0 and not self
        return NotImplemented

    def __index__(self) -> int:
        if not self.range.is_sealed:
            raise NeedsExactSizes
        value = self.range.values[self.slot]
        self.range.decide("==", self, value)
        return value

    def __str__(self) -> str:
        return str(int(self))

    def __repr__(self) -> str:
        return f"<{self.samples.min()} to {self.samples.max()}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("an extent belongs to its plan, and cannot be copied")


def stored_extent(slot: int, typical: int) -> Extent:
    """Of a plan from the cache. ``Values`` can look it up, and nothing can compute with it."""
    return Extent(cast(SizeRange, None), slot, np.array([typical]))


class Values:
    """The extents of one plan at one set of sizes."""

    def __init__(self, by_slot: Sequence[int] = ()) -> None:
        self.by_slot = by_slot

    def __call__(self, number: Any) -> int:
        return self.by_slot[number.slot] if type(number) is Extent else cast(int, number)


def _is(value: Any, number: int) -> bool:
    return type(value) is int and value == number


def _is_number(value: Any) -> bool:
    return isinstance(value, int | np.integer | Extent)


def varies(*numbers: object) -> bool:
    return any(type(number) is Extent for number in numbers)


def typical(number: Any) -> int:
    """For a choice that is right for any size, and best for this one."""
    return number.typical if type(number) is Extent else cast(int, number)


def typical_shape(numbers: Sequence[Any]) -> tuple[int, ...]:
    return tuple(map(typical, numbers))


def lowest(number: Any) -> int:
    """A bound for every size of the plan."""
    if type(number) is not Extent:
        return cast(int, number)
    bound = min(int(number.samples.min()), known(number))
    assumed_at_most(bound - number, 0)
    return bound


def highest(number: int) -> int:
    return -lowest(-number)


def known(number: Any) -> int:
    """The value at the anchor, with no guard. Only for what serves those sizes alone."""
    return number.range.values[number.slot] if type(number) is Extent else cast(int, number)


def _by_formula(operation: str, a: Any, b: Any) -> Any:
    if type(a) is Extent or type(b) is Extent:
        return (a if type(a) is Extent else b).range.compute(operation, a, b)
    return OPERATIONS[operation].on_ints(a, b)


def minimum(a: int, b: int) -> int:
    """Unlike ``min`` it does not ask which, and so splits no range."""
    return a if a is b else cast(int, _by_formula("min", a, b))


def maximum(a: int, b: int) -> int:
    return a if a is b else cast(int, _by_formula("max", a, b))


def largest(numbers: Iterable[int]) -> int:
    """Or 0."""
    return functools.reduce(maximum, dict.fromkeys(numbers) or [0])


def assumed_at_most(a: Any, b: int) -> bool:
    """At the anchor. It is a guard like ``a <= b``, for when no planning follows that a narrower range would change."""
    return not a.range.decide("<", b, a, splits=False) if type(a) is Extent else bool(a <= b)


def surely_at_most(a: int, b: int) -> bool:
    """For every size of the range."""
    return minimum(a, b) == a


def surely_divides(divisor: int, number: int) -> bool:
    return _is(number % divisor, 0)
