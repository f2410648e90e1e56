"""Named sizes, and integer arithmetic on them."""

from __future__ import annotations

import functools
import hashlib
import math
import operator
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn, TypeAlias, cast

from staticgraph.errors import DTypeError, ShapeError
from staticgraph.ir.extents import maximum, minimum, varies


def _quotient(a: int, b: int) -> int:
    """``0 // 0`` is 0, as the free axis of an empty reshape needs."""
    if a and not b:
        raise ShapeError(f"cannot divide the size {a} by zero")
    return a // b if a else 0


_FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    "floordiv": _quotient,
    "max": maximum,
    "min": minimum,
    "mul": operator.mul,
}

LONGEST_TEXT = 100  # A longer formula is shown by its hash, since written out it may double with each layer.
MOST_TERMS = 256  # A product with more pairs of atoms is not multiplied out.
PROOF_DEPTH = 8  # How far ``at_most`` looks into nested ``max`` and ``min``.


class Atom:
    """A name with no operands, or one of ``_FUNCTIONS`` of two sizes.

    Formulas share their atoms. An atom keeps its text, its hash and its bound, so nothing walks a formula as a tree.
    """

    __slots__ = ("depth", "key", "least", "name", "operands", "text")

    def __init__(self, name: str, operands: tuple[Dim, ...] = ()) -> None:
        self.name, self.operands = name, operands
        spelled = [[([atom.key for atom in atoms], factor) for atoms, factor in _terms(x).items()] for x in operands]
        self.key: str = hashlib.blake2b(ascii((name, spelled)).encode(), digest_size=16).hexdigest()
        self.depth: int = 1 + max((atom.depth for x in operands for atom in _atoms(x)), default=0)
        self.text = f"{name}({operands[0]}, {operands[1]})" if operands else name
        if operands and len(self.text) > LONGEST_TEXT:
            self.text = f"{name}_{self.key[:12]}"
        self.least = _least_of_atom(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __lt__(self, other: Atom) -> bool:
        return (self.text, self.key) < (other.text, other.key)


Terms: TypeAlias = dict[tuple[Atom, ...], int]


class Size(str):
    """A size that is bound at each call: a polynomial of atoms, with whole coefficients.

    It is also its own text, so a shape compares equal to ``("batch", 10)``.
    """

    terms: Terms
    __array_ufunc__ = None  # NumPy integers defer to the reflected operators below.
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return self.terms == other.terms if isinstance(other, Size) else str.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return self.terms != other.terms if isinstance(other, Size) else str.__ne__(self, other)

    def __add__(self, other: Any) -> Any:
        if type(other) is str:
            return str(self) + other
        return _arithmetic(_add, self, other)

    def __radd__(self, other: Any) -> Any:
        return _arithmetic(_add, other, self)

    def __sub__(self, other: Any) -> Any:
        return _arithmetic(lambda a, b: _add(a, -b), self, other)

    def __rsub__(self, other: Any) -> Any:
        return _arithmetic(_add, other, -self)

    def __neg__(self) -> Dim:
        return _multiply(self, -1)

    def __mul__(self, other: Any) -> Any:
        return _arithmetic(_multiply, self, other)

    __rmul__ = __mul__

    def __floordiv__(self, other: Any) -> Any:
        return _arithmetic(_floordiv, self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return _arithmetic(_floordiv, other, self)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return NotImplemented if type(other) is str else other - other // self * self

    def __truediv__(self, other: Any) -> Any:
        return self._unbound() if isinstance(other, int | float | Size) else NotImplemented

    __rtruediv__ = __pow__ = __truediv__

    @property
    def _advice(self) -> str:
        return (
            f"the named size {self} has no value until the function is called; it takes + - * // % with ints, "
            "F.cast(size, dtype) makes it a tensor, F.arange counts up to it, and sg.scan loops over it"
        )

    def _unbound(self, *other: Any) -> NoReturn:
        raise ShapeError(self._advice)

    __lt__ = __le__ = __gt__ = __ge__ = __int__ = __float__ = _unbound

    def __index__(self) -> NoReturn:
        raise DTypeError(self._advice)

    def __deepcopy__(self, memo: object) -> Size:
        return self


Dim: TypeAlias = int | Size
Shape: TypeAlias = tuple[Dim, ...]


def named(name: str) -> Size:
    size = Size(name)
    size.terms = {(Atom(name),): 1}
    return size


def _terms(dim: Dim) -> Terms:
    return dim.terms if isinstance(dim, Size) else {(): dim}


def _atoms(dim: Dim) -> list[Atom]:
    return [atom for atoms in _terms(dim) for atom in atoms]


def _from_terms(terms: Terms) -> Dim:
    ordered = sorted((item for item in terms.items() if item[1]), key=lambda item: (not item[0], item[0]))
    if not any(atoms for atoms, _ in ordered):
        return terms.get((), 0)
    texts = []
    for atoms, factor in ordered:
        coefficient = [str(factor)] if factor != 1 or not atoms else []
        texts.append("*".join([*coefficient, *(atom.text for atom in atoms)]))
    size = Size(" + ".join(texts).replace("+ -", "- "))
    size.terms = dict(ordered)
    return size


def _arithmetic(function: Callable[[Dim, Dim], Dim], a: Any, b: Any) -> Any:
    try:
        a, b = (value if isinstance(value, Size) else operator.index(value) for value in (a, b))
    except TypeError:
        if isinstance(a, float) or isinstance(b, float):
            (a if isinstance(a, Size) else b)._unbound()
        return NotImplemented
    return function(a, b)


def _add(a: Dim, b: Dim) -> Dim:
    terms = dict(_terms(a))
    for atoms, factor in _terms(b).items():
        terms[atoms] = terms.get(atoms, 0) + factor
    return _from_terms(terms)


def _multiply(a: Dim, b: Dim) -> Dim:
    if isinstance(a, Size) and isinstance(b, Size) and len(_atoms(a)) * len(_atoms(b)) > MOST_TERMS:
        return _opaque("mul", min(a, b, key=str), max(a, b, key=str))
    return _multiplied_out(a, b)


def _multiplied_out(a: Dim, b: Dim) -> Dim:
    terms: Terms = {}
    for left, p in _terms(a).items():
        for right, q in _terms(b).items():
            atoms = tuple(sorted(left + right))
            terms[atoms] = terms.get(atoms, 0) + p * q
    return _from_terms(terms)


def _opaque(name: str, a: Dim, b: Dim) -> Dim:
    if not isinstance(a, Size) and not isinstance(b, Size):
        return _FUNCTIONS[name](a, b)
    return _from_terms({(Atom(name, (a, b)),): 1})


def _floordiv(a: Dim, b: Dim) -> Dim:
    """Long division as far as it is exact, so that a flatten keeps the batch free."""
    if b == 0:
        raise ShapeError(f"cannot divide the size {a} by zero")

    def leading(dim: Dim) -> tuple[tuple[Atom, ...], int]:
        return max(_terms(dim).items(), key=lambda item: (len(item[0]), item[0]))

    divisor, scale = leading(b)
    quotient: Dim = 0
    while a != 0:
        atoms, factor = leading(a)
        rest = list(atoms)
        for atom in divisor:
            if atom in rest:
                rest.remove(atom)
        if factor % scale or len(rest) != len(atoms) - len(divisor):
            return _add(quotient, _opaque("floordiv", a, b))
        part = _from_terms({tuple(rest): factor // scale})
        quotient, a = _add(quotient, part), _add(a, -_multiplied_out(part, b))
    return quotient


def _least_of_atom(atom: Atom) -> float:
    if not atom.operands:
        return 0
    a, b = map(_least, atom.operands)
    if atom.name in ("max", "min"):
        return max(a, b) if atom.name == "max" else min(a, b)
    if atom.name == "floordiv" and isinstance(atom.operands[1], int) and b > 0 and math.isfinite(a):
        return a // b
    return 0 if min(a, b) >= 0 else -math.inf


def _least(dim: Dim) -> float:
    """A lower bound, since every name is at least 0."""
    total: float = 0
    for atoms, factor in _terms(dim).items():
        if atoms and factor < 0:
            return -math.inf
        bounds = [atom.least for atom in atoms]
        if len(bounds) > 1 and min(bounds) < 0:
            return -math.inf
        total += factor * math.prod(bounds)
    return total


def _operands_of(name: str, dim: Dim) -> tuple[Dim, ...]:
    """The operands of ``dim``, if it is just one ``max`` or ``min``."""
    (atoms, factor), *others = _terms(dim).items()
    return atoms[0].operands if not others and factor == 1 and len(atoms) == 1 and atoms[0].name == name else ()


def at_most(a: Dim, b: Dim) -> bool:
    """Whether ``a <= b`` is certain, whatever the names are bound to."""

    @functools.cache
    def proved(a: Dim, b: Dim, depth: int) -> bool:
        if _least(b - a) >= 0:
            return True
        if not depth:
            return False
        if parts := _operands_of("max", a):
            return all(proved(part, b, depth - 1) for part in parts)
        if parts := _operands_of("min", b):
            return all(proved(a, part, depth - 1) for part in parts)
        if any(proved(part, b, depth - 1) for part in _operands_of("min", a)):
            return True
        return any(proved(a, part, depth - 1) for part in _operands_of("max", b))

    return proved(a, b, PROOF_DEPTH) if isinstance(a, Size) or isinstance(b, Size) else a <= b


def larger(a: Dim, b: Dim) -> Dim:
    if not isinstance(a, Size) and not isinstance(b, Size):
        return maximum(a, b)
    return a if at_most(b, a) else b if at_most(a, b) else _opaque("max", a, b)


def smaller(a: Dim, b: Dim) -> Dim:
    if not isinstance(a, Size) and not isinstance(b, Size):
        return minimum(a, b)
    return b if at_most(b, a) else a if at_most(a, b) else _opaque("min", a, b)


def positive(dim: Dim) -> Dim:
    """1 where ``dim`` is above 0, else 0."""
    return smaller(larger(dim, 0), 1)


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def atoms_behind(dim: Dim, known: Container[Atom]) -> list[Atom]:
    """Those that are not ``known`` yet, operands first."""
    found: dict[Atom, None] = {}
    pending = _atoms(dim)
    while pending:
        atom = pending.pop()
        if atom not in known and atom not in found:
            found[atom] = None
            pending += [inner for operand in atom.operands for inner in _atoms(operand)]
    return sorted(found, key=lambda atom: atom.depth)


class Binding:
    """Gives each size its value for these values of the names, and works each shared part out once."""

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self.sizes = sizes
        self._values: dict[Atom, int] = {}

    def __call__(self, dim: Dim) -> int:
        if not isinstance(dim, Size):
            return dim
        for atom in atoms_behind(dim, self._values):
            if atom.operands:
                self._values[atom] = _FUNCTIONS[atom.name](*map(self, atom.operands))
            elif atom.name in self.sizes:
                self._values[atom] = self.sizes[atom.name]
            else:
                raise ShapeError(f"the named size {atom.name!r} is in the shape of no input, so it has no value")
        return sum(factor * math.prod(self._values[atom] for atom in atoms) for atoms, factor in dim.terms.items())


def evaluate(dim: Dim, sizes: Mapping[str, int]) -> int:
    return Binding(sizes)(dim)


def plain_name(dim: Dim) -> str | None:
    """The name, if ``dim`` is just one."""
    if not isinstance(dim, Size) or len(dim.terms) != 1:
        return None
    ((atoms, factor),) = dim.terms.items()
    return atoms[0].name if factor == 1 and len(atoms) == 1 and not atoms[0].operands else None


_margins: ContextVar[list[Dim] | None] = ContextVar("margins", default=None)


@contextmanager
def open_checks() -> Iterator[list[Dim]]:
    """Collects what ``below`` and ``differ`` leave open inside, as margins: if one is negative, a check fails."""
    margins: list[Dim] = []
    token = _margins.set(margins)
    try:
        yield margins
    finally:
        _margins.reset(token)


def differ(a: Dim, b: Dim) -> bool:
    """Whether two sizes are unequal whatever the names are bound to."""
    gap = a - b
    if isinstance(gap, Size) and (margins := _margins.get()) is not None:
        margins += [gap, -gap]
    return not isinstance(gap, Size) and gap != 0


def shapes_differ(a: Shape, b: Shape) -> bool:
    return a != b and (len(a) != len(b) or any(map(differ, a, b)))


def below(dim: Dim, limit: Dim) -> bool:
    """Whether ``dim`` is already known to be less than ``limit``."""
    gap = dim - limit
    if isinstance(gap, Size) and (margins := _margins.get()) is not None:
        margins.append(gap)
    return not isinstance(gap, Size) and gap < 0


def is_static(dims: Iterable[Dim]) -> bool:
    return not any(isinstance(dim, Size) for dim in dims)


def row_major(shape: Shape) -> Shape:
    """The strides, in elements, of a dense array."""
    strides: list[Dim] = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def as_dim(value: Any, where: str) -> Dim:
    if isinstance(value, str):
        return value if isinstance(value, Size) else named(str(value))
    if varies(value):
        return cast(int, value)
    try:
        return operator.index(value)
    except TypeError:
        raise ShapeError(f"{where}: got {value!r} as a size, expected an int or the name of a size") from None


def is_many(value: Any) -> bool:
    """Whether ``value`` lists several values. A name does not, nor does an array without axes."""
    return isinstance(value, Iterable) and not isinstance(value, str) and getattr(value, "ndim", 1) > 0


def as_shape(value: Any, where: str) -> Shape:
    return tuple(as_dim(item, where) for item in (value if is_many(value) else (value,)))
