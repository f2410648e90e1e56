"""Nodes of the graph, and the operators that make them."""

from __future__ import annotations

import dataclasses
import enum
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn, Self, cast

from staticgraph.errors import DTypeError, ShapeError
from staticgraph.ir.dtypes import Array, DType
from staticgraph.ir.origin import Origin, current_origin
from staticgraph.ir.sizes import Dim, Shape, Size, evaluate, product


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


@dataclasses.dataclass(frozen=True)
class Op:
    """An operator. Its fields are its attributes, so equal operators compare equal."""

    kind: ClassVar[Kind]
    # Below zero it is scheduled as soon as it can run, and above zero only when nothing else can.
    patience: ClassVar[int] = 0

    @property
    def name(self) -> str:
        return "".join(f"_{c.lower()}" if c.isupper() else c for c in type(self).__name__)[1:]

    def __call__(self, *inputs: Tensor) -> Tensor:
        return Tensor(self, inputs, *self.infer(*inputs))

    # Each operator takes its own number of operands, which only this loose form lets it declare.
    def infer(self, *inputs: Any, **unused: Any) -> Spec:
        """Check the operands and give the result's type. It runs again when named sizes are bound."""
        raise NotImplementedError(self.name)

    def reference(self, *arrays: Any, **unused: Any) -> Array:
        """The value of a primitive, by NumPy."""
        raise NotImplementedError(self.name)

    def execute(self, operands: Sequence[Array], out: Array) -> None:
        """Run a host operator on the planned memory itself."""
        out[...] = self.reference(*operands)

    def expand(self, *inputs: Any, **unused: Any) -> Tensor:
        """The value of a composite, from simpler operators."""
        raise NotImplementedError(self.name)

    def gradient(self, *gy_y_inputs: Any, **unused: Any) -> Sequence[Tensor | None]:
        """Given ``gy``, the result and the operands, the gradient of each operand."""
        raise NotImplementedError(self.name)

    def flops(self, node: Tensor) -> int:
        return node.count

    def bind(self, sizes: Mapping[str, int]) -> Self:
        return cast(Self, _bind(self, sizes))


def _bind(value: Any, sizes: Mapping[str, int]) -> Any:
    if isinstance(value, Size):
        return evaluate(value, sizes)
    if type(value) is tuple:
        return tuple(_bind(item, sizes) for item in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.compare}
        bound = {name: new for name, old in fields.items() if (new := _bind(old, sizes)) is not old}
        return dataclasses.replace(value, **bound) if bound else value
    return value


@dataclasses.dataclass(frozen=True)
class Cells:
    """Element ``i`` is cell ``offset + sum(i * strides)`` of a row of cells."""

    shape: Shape
    strides: Shape
    offset: Dim


class LogicalView(NamedTuple):
    """What ``F.as_strided`` sees. It has nothing to do with the layout that the compiler picks."""

    base: Tensor
    cells: Cells


# The layers above fill this in, so that this one need not import them.
OPERATORS: dict[str, Callable[..., Tensor]] = {}
_ids = itertools.count()


def _binary(name: str, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Tensor:
        return OPERATORS[name](other, self) if reflected else OPERATORS[name](self, other)

    return method


class Tensor:
    """A symbolic array: one node of the graph. It is immutable, and hashed by identity."""

    __slots__ = ("__weakref__", "_dtype", "_shape", "attached", "id", "inputs", "op", "origin", "view")
    __array_ufunc__ = None  # An array on the left defers to the reflected operators.

    def __init__(self, op: Op, inputs: tuple[Tensor, ...], shape: Shape, dtype: DType) -> None:
        self.id = next(_ids)  # Operands are older, so ids are a topological order.
        self.op, self.inputs, self._shape, self._dtype = op, inputs, shape, dtype
        self.origin: Origin = current_origin()
        self.view: LogicalView | None = None
        # State that any function holding this node updates, each with the rule for its next value.
        self.attached: tuple[tuple[Tensor, Callable[[Tensor], Tensor]], ...] = ()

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
        return cast(int, product(self._shape))

    @property
    def nbytes(self) -> int:
        return self.count * self._dtype.itemsize

    @property
    def name(self) -> str | None:
        return getattr(self.op, "label", None)

    @property
    def T(self) -> Tensor:
        return OPERATORS["transpose"](self)

    def reshape(self, *shape: Any) -> Tensor:
        return OPERATORS["reshape"](self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Tensor:
        return OPERATORS["transpose"](self, axes[0] if len(axes) == 1 else axes or None)

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", True)
    __pow__, __rpow__ = _binary("power"), _binary("power", True)
    __matmul__, __rmatmul__ = _binary("matmul"), _binary("matmul", True)
    __lt__, __gt__ = _binary("less"), _binary("less", True)
    __le__, __ge__ = _binary("less_equal"), _binary("less_equal", True)
    __and__, __rand__ = _binary("logical_and"), _binary("logical_and", True)
    __or__, __ror__ = _binary("logical_or"), _binary("logical_or", True)
    __getitem__ = _binary("get_item")

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise DTypeError("a tensor is immutable; build a new one with F.where, or assign to a parameter's .value")

    def __neg__(self) -> Tensor:
        return OPERATORS["negative"](self)

    def __abs__(self) -> Tensor:
        return OPERATORS["absolute"](self)

    def __invert__(self) -> Tensor:
        return OPERATORS["logical_not"](self)

    def __len__(self) -> int:
        if not self._shape or isinstance(self._shape[0], Size):
            raise DTypeError(f"a tensor of shape {self._shape} has no fixed length; use .shape")
        return self._shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        if not self._shape or isinstance(self._shape[0], Size):
            raise ShapeError(f"cannot loop over a tensor of shape {self._shape}: its first axis needs a fixed size")
        return (self[row] for row in range(len(self)))

    def __bool__(self) -> NoReturn:
        raise DTypeError("a tensor has no truth value while the graph is built; choose with F.where(condition, x, y)")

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
