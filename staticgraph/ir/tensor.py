"""Nodes of the graph, and the operators that make them."""

from __future__ import annotations

import copy
import dataclasses
import enum
import functools
import itertools
import math
import operator
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn, Self, TypeAlias, cast

import numpy as np

from staticgraph import hints, spellings
from staticgraph.errors import DTypeError, ShapeError
from staticgraph.ir.dtypes import BOOL, Array, DType, is_float
from staticgraph.ir.extents import Extent
from staticgraph.ir.origin import Origin, current_origin, inherited
from staticgraph.ir.sizes import Dim, Shape, Size, product


class Spec(NamedTuple):
    shape: Shape
    dtype: DType


class Kind(enum.Enum):
    """How the compiler treats an operator."""

    LEAF = "has its value before the step starts"
    COMPOSITE = "expands into other operators once sizes are bound"
    VIEW = "addresses its operand's memory with other strides"
    MAP = "computes each element from the same element of each operand"
    REDUCE = "folds some axes to length 1"
    SCAN = "carries a value along one axis"
    GATHER = "computes each element from any elements of its operands, which must be in memory"
    CONCAT = "is the memory that its operands are written into"
    HEAVY = "has a kernel of its own"
    HOST = "runs in Python"
    RESULT = "is one of the several results of its operand"


class Order(enum.Enum):
    """The order in which an operator would have the axes of its result in memory."""

    ROW_MAJOR = enum.auto()
    LIKE_OPERANDS = enum.auto()
    CHANNELS_LAST = enum.auto()  # Where the target prefers that, else row-major.
    ANY = enum.auto()  # Whichever spares its users a copy.


@dataclasses.dataclass(frozen=True)
class Op:
    """An operator. Its fields are its attributes, so equal operators compare equal."""

    kind: ClassVar[Kind]
    reads_dense: ClassVar[bool] = False  # Its kernel needs each operand in row-major order, without gaps.
    has_own_gradient: ClassVar[bool] = True  # A composite without one is differentiated as its expansion.

    @property
    def name(self) -> str:
        return "".join(f"_{c.lower()}" if c.isupper() else c for c in type(self).__name__)[1:]

    @property
    def may_refuse(self) -> bool:
        """Whether it can raise an error."""
        return self.kind is Kind.HOST

    @property
    def precedes_updates(self) -> bool:
        """Whether the call can end in it, by a refusal or by Ctrl-C, so that no state may be written before it."""
        return self.may_refuse

    @property
    def cheap(self) -> bool:
        """Whether computing an element again costs less than loading it."""
        return False

    @property
    def varies(self) -> bool:
        """For a leaf, whether each run of its program gives it another value."""
        return False

    @property
    def why_not_in_a_loop(self) -> str | None:
        return None

    def starts_from(self, result: int) -> int | None:
        """For a heavy operator, the operand whose memory that result may take over."""
        return None

    def passes_gradients(self, node: Tensor) -> bool:
        return is_float(node.dtype)

    def order(self, node: Tensor) -> Order:
        return Order.ROW_MAJOR if self.kind in (Kind.LEAF, Kind.HEAVY, Kind.HOST) else Order.LIKE_OPERANDS

    def __call__(self, *inputs: Tensor) -> Tensor:
        return Tensor(self, inputs, *self.infer(*inputs))

    # Each operator takes its own number of operands, which only this loose form lets it declare.
    def infer(self, *inputs: Any, **unused: Any) -> Spec:
        """Check the operands and give the result's type. It runs again when named sizes are bound.

        It refuses sizes by ``below`` and ``differ``, and uses those for nothing else, so an export can list its checks.
        """
        raise NotImplementedError(self.name)

    def reference(self, *arrays: Any, **unused: Any) -> Array:
        """The value of a primitive, by NumPy."""
        raise NotImplementedError(self.name)

    def execute(self, operands: Sequence[Array], results: Mapping[int, Array]) -> None:
        """Write the results that are wanted, by their number, into the planned memory itself."""
        results[0][...] = self.reference(*operands)

    def without_empty_operands(self, node: Tensor) -> Tensor:
        """``node``, which has elements, in a form whose kernels read no empty tensor."""
        if self.kind is not Kind.HOST:
            raise NotImplementedError(self.name)
        return node

    def expand(self, *inputs: Any, **unused: Any) -> Tensor:
        """The value of a composite, from simpler operators."""
        raise NotImplementedError(self.name)

    def gradient(self, *gy_y_inputs: Any, **unused: Any) -> Sequence[Tensor | None]:
        """Given ``gy``, the result and the operands, the gradient of each operand."""
        raise NotImplementedError(self.name)

    def flops(self, node: Tensor) -> int:
        return node.count

    def sent_bytes(self, node: Tensor) -> int:
        """What it hands to other processes."""
        return 0

    @functools.cached_property
    def is_fixed(self) -> bool:
        """Whether it holds no named size and no extent."""
        return self.bind(lambda size: 0) is self

    def bind(self, value_of: Callable[[Any], int]) -> Self:
        """The same operator, with a number for each named size."""
        return cast(Self, bound_to(self, value_of))


def bound_to(value: Any, value_of: Callable[[Any], int]) -> Any:
    """``value``, with a number for each named size or extent in its tuples and fields."""
    if isinstance(value, Size | Extent):
        return value_of(value)
    if isinstance(value, tuple):
        bound = tuple([item if type(item) is int else bound_to(item, value_of) for item in value])
        if all(map(operator.is_, bound, value)):
            return value
        return bound if type(value) is tuple else cast(Any, value)._make(bound)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.compare}
        changed = {name: new for name, old in fields.items() if (new := bound_to(old, value_of)) is not old}
        return dataclasses.replace(value, **changed) if changed else value
    return value


@dataclasses.dataclass(frozen=True)
class Several(Op):
    """An operator with several results. Its node holds no elements, and only ``Result`` nodes use it.

    ``reference`` gives a sequence of arrays, and ``gradients`` stands for ``gradient``.
    """

    @property
    def result_count(self) -> int:
        raise NotImplementedError(self.name)

    def result(self, index: int, node: Tensor) -> Spec:
        raise NotImplementedError(self.name)

    def infer(self, *inputs: Any, **unused: Any) -> Spec:
        return Spec((), BOOL)

    def passes_gradients(self, node: Tensor) -> bool:
        return True

    def execute(self, operands: Sequence[Array], results: Mapping[int, Array]) -> None:
        values = self.reference(*operands)
        for index, result in results.items():
            result[...] = values[index]

    def gradients(
        self, gys: Mapping[int, Tensor], node: Tensor, wanted: Sequence[bool], pull_back: PullBack
    ) -> Sequence[Tensor | None]:
        """Given those of some results, the gradient of each operand that is ``wanted``."""
        raise NotImplementedError(self.name)


@dataclasses.dataclass(frozen=True)
class Result(Op):
    kind = Kind.RESULT
    index: int

    def infer(self, several: Tensor) -> Spec:
        assert isinstance(several.op, Several)
        return several.op.result(self.index, several)

    def reference(self, values: Sequence[Array]) -> Array:
        return values[self.index]

    def order(self, node: Tensor) -> Order:
        return node.inputs[0].op.order(node.inputs[0])

    def flops(self, node: Tensor) -> int:
        return 0


@dataclasses.dataclass(frozen=True)
class Cells:
    """Element ``i`` is cell ``offset + sum(i * strides)`` of a row of cells."""

    shape: Shape
    strides: Shape
    offset: Dim


# From a node, its operand and the gradient that it gives that operand, to the gradient that arrives.
Gate: TypeAlias = "Callable[[Tensor, Tensor, Tensor], Tensor]"
# From pairs of a tensor and its gradient, to the gradients of some tensors behind them.
PullBack: TypeAlias = "Callable[[Sequence[tuple[Tensor, Tensor]], Sequence[Tensor], Gate | None], list[Tensor | None]]"
next_id = itertools.count().__next__


@functools.cache
def _meaning(syntax: str) -> Callable[..., Tensor]:
    """What ``x + y`` builds is up to the layers above. It is looked up at first use, when they are complete."""
    return cast("Callable[..., Tensor]", pkgutil.resolve_name("staticgraph.functions.syntax:SYNTAX")[syntax])


def _binary(name: str, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Tensor:
        return _meaning(name)(other, self) if reflected else _meaning(name)(self, other)

    return method


def _reduction(name: str) -> Callable[..., Tensor]:
    def method(self: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
        return _meaning(name)(self, axis, keepdims=keepdims)

    method.__name__ = name
    return hints.with_keyword_hints(method)


@hints.missing_members(spellings.TENSOR_MEMBERS)
class Tensor:
    """A symbolic array: one node of the graph. It is immutable, and hashed by identity.

    It has ``shape``, ``dtype``, ``ndim`` and ``size``, and the methods ``reshape``, ``transpose``, ``sum``, ``mean``,
    ``max``, ``min`` and ``astype``. Arithmetic, ``@``, comparisons, ``&``, ``|``, ``~``, ``.T`` and indexing build more
    graph, as the functions of ``F`` do. Only as a truth value, as in ``if a == b`` or ``a in tensors``, do ``==`` and
    ``!=`` compare identities.
    """

    __slots__ = ("__weakref__", "_dtype", "_shape", "id", "inputs", "op", "origin")
    __array_ufunc__ = None  # An array on the left defers to the reflected operators.

    def __init__(
        self, op: Op, inputs: tuple[Tensor, ...], shape: Shape, dtype: DType, origin: Origin | None = None
    ) -> None:
        self.id = next_id()  # Operands are older, so ids are a topological order.
        self.op, self.inputs, self._shape, self._dtype = op, inputs, shape, dtype
        self.origin: Origin = origin or inherited.get() or current_origin()

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> Dim:
        return product(self._shape)

    @property
    def dims(self) -> tuple[int, ...]:
        """The shape, for code that runs after sizes are bound."""
        return cast("tuple[int, ...]", self._shape)

    @property
    def count(self) -> int:
        """The size, for code that runs after sizes are bound."""
        return math.prod(self._shape)  # type: ignore[arg-type]

    @property
    def nbytes(self) -> int:
        return self.count * self._dtype.itemsize

    @property
    def name(self) -> str | None:
        return getattr(self.op, "label", None)

    @property
    def T(self) -> Tensor:
        return _meaning("transpose")(self)

    def reshape(self, *shape: Any) -> Tensor:
        return _meaning("reshape")(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Tensor:
        return _meaning("transpose")(self, axes[0] if len(axes) == 1 else axes or None)

    def astype(self, dtype: Any) -> Tensor:
        return _meaning("cast")(self, dtype)

    sum, mean, max, min = _reduction("sum"), _reduction("mean"), _reduction("max"), _reduction("min")
    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", True)
    __floordiv__, __rfloordiv__ = _binary("floor_divide"), _binary("floor_divide", True)
    __mod__, __rmod__ = _binary("remainder"), _binary("remainder", True)
    __pow__, __rpow__ = _binary("power"), _binary("power", True)
    __matmul__, __rmatmul__ = _binary("matmul"), _binary("matmul", True)
    __lt__, __gt__ = _binary("less"), _binary("less", True)
    __le__, __ge__ = _binary("less_equal"), _binary("less_equal", True)
    __and__, __rand__ = _binary("logical_and"), _binary("logical_and", True)
    __or__, __ror__ = _binary("logical_or"), _binary("logical_or", True)
    __getitem__ = _binary("get_item")
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Tensor:  # type: ignore[override]
        return Comparison(self, other, True) if isinstance(other, _COMPARABLE) else NotImplemented

    def __ne__(self, other: object) -> Tensor:  # type: ignore[override]
        return Comparison(self, other, False) if isinstance(other, _COMPARABLE) else NotImplemented

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise DTypeError("a tensor is immutable; build a new one with F.where, or assign to a parameter's .value")

    def __neg__(self) -> Tensor:
        return _meaning("negative")(self)

    def __abs__(self) -> Tensor:
        return _meaning("absolute")(self)

    def __invert__(self) -> Tensor:
        return _meaning("logical_not")(self)

    def __len__(self) -> int:
        if not self._shape or isinstance(self._shape[0], Size):
            raise DTypeError(f"a tensor of shape {self._shape} has no fixed length; use .shape, or sg.scan")
        return self._shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        if not self._shape or isinstance(self._shape[0], Size):
            hint = "; sg.scan loops over a named one" * bool(self._shape)
            raise ShapeError(
                f"cannot loop over a tensor of shape {self._shape}: its first axis needs a fixed size" + hint
            )
        return (self[row] for row in range(len(self)))

    def __bool__(self) -> bool:
        raise DTypeError("a tensor has no truth value while the graph is built; choose with F.where or sg.cond")

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise DTypeError(
            "a tensor is symbolic and holds no values; compute it with sg.compile(inputs, tensor), "
            "or read a parameter or state with .value"
        )

    __float__ = __int__ = __array__

    def __deepcopy__(self, memo: object) -> Tensor:
        return self

    def __repr__(self) -> str:
        label = self.op.name if self.name is None else f"{self.op.name} {self.name!r}"
        return f"<Tensor {label}: {self._dtype}{self._shape}>"


_COMPARABLE = (Tensor, int, float, np.generic, np.ndarray, list, tuple, Size)


class Comparison(Tensor):
    """``a == b`` or ``a != b``: as a truth value it compares identities, and as a tensor elements.

    It becomes a node only when it is first used as one, since lists compare tensors that do not broadcast.
    """

    __slots__ = ("_is_equality", "_sides")

    def __init__(self, a: Tensor, b: object, is_equality: bool) -> None:
        self._sides, self._is_equality = (a, b if isinstance(b, Tensor | Size) else copy.copy(b)), is_equality

    def __bool__(self) -> bool:
        return (self._sides[0] is self._sides[1]) == self._is_equality

    def __getattr__(self, name: str) -> Any:
        if name not in Tensor.__slots__:
            return object.__getattribute__(self, name)
        node = _meaning("equal" if self._is_equality else "not_equal")(*self._sides)
        Tensor.__init__(self, node.op, node.inputs, node.shape, node.dtype)
        return getattr(self, name)
