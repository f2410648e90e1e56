"""ONNX nodes before they have names, and the shape arithmetic among them.

Where an operator of onnxruntime would give another result than ours, the file gets a few more nodes, called *guards*. A
guard is written only where the shapes and dtypes can need it, and the importer leaves it out again.

- MaxPool may skip a NaN, and has no minus infinity. An AveragePool over the same windows carries the NaN, and the
  pooling works on halved values unless it follows a Relu.
- ReduceMax, ArgMax and TopK may pass over a NaN. Extremes are checked for NaN, and a sort puts it above infinity.
- Long float32 sums drift. A sum or mean that may have more than 4,096 terms is added in float64, and so is a product
  with a vector that may have more than 32,768. The mean of nothing is made NaN.
- Integer sums pass through float64, so they are read from a CumSum.
- Sigmoid is 0 far below zero. It is scaled by an Exp, unless it only feeds products or convolutions, as a gate does.
- LSTM and GRU end the process on an empty input, and turn NaN into numbers. An empty input gets one row of padding, and
  a row is NaN from the step whose input holds a NaN or several infinities.

Rounding still differs: the runtime adds in its own order, and does not round float16 between operators.
"""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from onnx import helper

from staticgraph.errors import ShapeError
from staticgraph.ir.dtypes import BFLOAT16, BOOL, FLOAT32, FLOAT64, INT16, INT32, INT64, Array, DType
from staticgraph.ir.sizes import Atom, Dim, Shape, atoms_behind, is_static, plain_name

END = 2**63 - 1  # Of a slice, on any axis.
# Runtimes have few kernels for these dtypes. Most operators work in the wider one, between two casts.
WIDER = {BFLOAT16: FLOAT32, INT16: INT32}
TAKE_ANY_DTYPE = set(
    "Cast Shape Identity Reshape Transpose Slice Split Concat Gather Squeeze Unsqueeze Loop If".split()
)
GUARD = "staticgraph.guard of operand "


@dataclass(eq=False)
class Node:
    """A value and what makes it: an operator, or a further result of ``first``; else an input or an initializer."""

    label: str
    op_type: str = ""
    inputs: tuple[Value, ...] = ()
    attributes: dict[str, Any] = field(default_factory=dict)
    array: Array | None = None
    first: Node | None = None
    further: tuple[Node, ...] = ()


class Value(NamedTuple):
    node: Node
    dtype: DType
    shape: Shape | None = None  # None where nothing depends on it.


@dataclass(eq=False, repr=False)
class Subgraph:
    """The body of a loop or a branch. It may use the values around it."""

    nodes: list[Node] = field(default_factory=list)
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)

    def input(self, dtype: DType, shape: Shape) -> Value:
        self.inputs.append(Value(Node("step"), dtype, shape))
        return self.inputs[-1]


def element_type(dtype: DType) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype))


def axis_name(label: str, axis: int) -> str:
    """The name of a size that is read from this very axis of an input."""
    return f"{label}.shape[{axis}]"


class Builder:
    """Makes each distinct node once. Those that no output needs are left out of the file."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.initializers: list[Node] = []
        self.scope = ""  # What the labels of new nodes start with.
        self.absent = Value(Node(""), BOOL)  # An optional operand that is left out.
        self._constants: dict[tuple[Any, ...], Node] = {}
        self._known: ChainMap[tuple[Any, ...], Node] = ChainMap()
        self._sizes: ChainMap[Dim, Value] = ChainMap()
        self._atoms: ChainMap[Atom, Value] = ChainMap()
        self._measured: dict[str, tuple[Value, int]] = {}

    def _memos(self) -> list[ChainMap[Any, Any]]:
        return [self._known, self._sizes, self._atoms]

    @contextmanager
    def subgraph(self) -> Iterator[Subgraph]:
        """The nodes that are made inside belong to it, and are forgotten afterwards."""
        outer, inner = self.nodes, Subgraph()
        self.nodes = inner.nodes
        for memo in self._memos():
            memo.maps.insert(0, {})
        yield inner
        inner.outputs = [self.copy(value) for value in inner.outputs]  # Each needs a node of its own, inside.
        for memo in self._memos():
            del memo.maps[0]
        self.nodes = outer

    def copy(self, x: Value) -> Value:
        self.nodes.append(Node("Identity", "Identity", (x,)))
        return x._replace(node=self.nodes[-1])

    def several(self, op_type: str, inputs: Sequence[Value], like: Sequence[Value], **attributes: Any) -> list[Value]:
        """An operator with one result for each of ``like``, of that dtype."""
        first = self.op(op_type, *inputs, **attributes).node
        first.further = first.further or tuple(Node(first.label, first=first) for _ in like[1:])
        return [Value(node, value.dtype) for node, value in zip((first, *first.further), like, strict=True)]

    def _once(self, key: tuple[Any, ...], node: Node) -> Node:
        if self._known.setdefault(key, node) is node:
            self.nodes.append(node)
        return self._known[key]

    def leaf(self, label: str, dtype: DType, shape: Shape, array: Array | None = None) -> Value:
        value = Value(Node(label, array=array), dtype, shape)
        self.initializers += [] if array is None else [value.node]
        for axis, size in enumerate(shape):
            self._measured.setdefault(axis_name(label, axis), (value, axis))
            if (name := plain_name(size)) is not None:
                self._measured.setdefault(name, (value, axis))
        return value

    def constant(self, value: Any, dtype: DType = INT64) -> Value:
        array = np.asarray(value, dtype)
        key = (array.tobytes(), array.shape, dtype)
        if key not in self._constants:
            self._constants[key] = self.leaf("constant", dtype, array.shape, array).node
        return Value(self._constants[key], dtype, array.shape)

    def op(self, op_type: str, /, *inputs: Value, dtype: DType | None = None, **attributes: Any) -> Value:
        """The result has the dtype of the first operand, unless given."""
        if op_type not in TAKE_ANY_DTYPE and any(x.dtype in WIDER for x in inputs):
            wide = [self.cast(x, WIDER.get(x.dtype, x.dtype)) for x in inputs]
            result = inputs[0].dtype if dtype is None else dtype
            made = self.op(op_type, *wide, dtype=WIDER.get(result, result), **attributes)
            return self.cast(made, result)
        key = (op_type, tuple(x.node for x in inputs), repr(attributes))
        node = self._once(key, Node(self.scope + op_type, op_type, inputs, attributes))
        return Value(node, inputs[0].dtype if dtype is None else dtype)

    def guard(self, op_type: str, /, *inputs: Value, of: int = 0, **attributes: Any) -> Value:
        """A node that only makes up for a runtime's ways. Our importer takes operand ``of`` in its place."""
        return self.op(op_type, *inputs, doc_string=f"{GUARD}{of}", **attributes)

    def wide(self, x: Value) -> Value:
        """A float as float64, for an operator that a runtime gets right only so."""
        return x if x.dtype == FLOAT64 else self.guard("Cast", x, dtype=FLOAT64, to=element_type(FLOAT64))

    def cast(self, x: Value, dtype: DType) -> Value:
        if x.dtype == dtype:
            return x
        return self.op("Cast", x, dtype=dtype, to=element_type(dtype))._replace(shape=x.shape)

    def floor_divide(self, a: Value, b: Value, is_plain: bool = False) -> Value:
        """As NumPy does it. ``is_plain`` says that b is not zero, and that a is far from the ends of its dtype.

        Div alone rounds towards zero, and traps on a divisor of 0 and on the least integer over -1.
        """
        if is_plain:
            return self.op("Div", self.op("Sub", a, self.op("Mod", a, b)), b)
        one = self.constant(1, b.dtype)
        is_a_factor = self.op("Or", *(self.op("Equal", b, self.constant(n, b.dtype), dtype=BOOL) for n in (0, -1)))
        a = self.op("Mul", a, self.op("Where", is_a_factor, b, one, dtype=b.dtype))
        b = self.op("Where", is_a_factor, one, b, dtype=b.dtype)
        quotient = self.op("Div", a, b)
        rest = self.op("Sub", a, self.op("Mul", quotient, b))
        is_floor = self.op("Equal", rest, self.op("Mod", a, b), dtype=BOOL)
        return self.op("Where", is_floor, quotient, self.op("Sub", quotient, one), dtype=b.dtype)

    def size(self, dim: Dim) -> Value:
        """A size as a vector of one int64, computed from the shapes of the inputs."""
        if isinstance(dim, int):
            return self.constant([dim])
        if dim not in self._sizes:
            for atom in atoms_behind(dim, self._atoms):
                self._atoms[atom] = self._atom(atom)
            terms = []
            for atoms, factor in dim.terms.items():
                factors = [self._atoms[atom] for atom in atoms]
                factors += [self.size(factor)] if factor != 1 or not atoms else []
                terms.append(functools.reduce(functools.partial(self.op, "Mul"), factors))
            self._sizes[dim] = functools.reduce(functools.partial(self.op, "Add"), terms)._replace(shape=(1,))
        return self._sizes[dim]

    def _atom(self, atom: Atom) -> Value:
        if atom.operands:
            a, b = map(self.size, atom.operands)
            if atom.name == "floordiv":
                return self.floor_divide(a, b, is_plain=isinstance(atom.operands[1], int))
            return self.op(atom.name.title(), a, b)
        if atom.name not in self._measured:
            raise ShapeError(f"export_onnx: the named size {atom.name!r} is in the shape of no input")
        x, axis = self._measured[atom.name]
        return self.op("Shape", x, dtype=INT64, start=axis, end=axis + 1)

    def sizes(self, dims: Iterable[Dim]) -> Value:
        listed = list(dims)
        if is_static(listed):
            return self.constant(listed)
        return self.op("Concat", *map(self.size, listed), axis=0) if len(listed) > 1 else self.size(listed[0])

    def scalar(self, dim: Dim, dtype: DType) -> Value:
        if isinstance(dim, int):
            return self.constant(np.array(dim).astype(dtype), dtype)
        return self.cast(self.reshape(self.size(dim), ()), dtype)

    def reshape(self, x: Value, dims: Sequence[Dim]) -> Value:
        shape = tuple(dims)
        while x.shape != shape and x.node.op_type == "Reshape":
            x = x.node.inputs[0]
        if x.shape == shape:
            return x
        return self._reshaped(x, shape)._replace(shape=shape)

    def _reshaped(self, x: Value, shape: Shape) -> Value:
        """With a constant target wherever one says the same, which runtimes handle best."""
        free = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
        if 0 not in shape:
            if len(free) <= 1:
                return self.op("Reshape", x, self.constant([size if isinstance(size, int) else -1 for size in shape]))
            if x.shape is not None and all(axis < len(x.shape) and x.shape[axis] == shape[axis] for axis in free):
                return self.op("Reshape", x, self.constant([size if isinstance(size, int) else 0 for size in shape]))
        return self.op("Reshape", x, self.sizes(shape), allowzero=1)

    def transpose(self, x: Value, axes: Sequence[int]) -> Value:
        shape = None if x.shape is None else tuple(x.shape[axis] for axis in axes)
        if x.node.op_type == "Transpose":
            x, axes = x.node.inputs[0], [x.node.attributes["perm"][axis] for axis in axes]
        moved = x if list(axes) == sorted(axes) else self.op("Transpose", x, perm=tuple(axes))
        return moved._replace(shape=shape)

    def expand(self, x: Value, shape: Shape) -> Value:
        return x if x.shape == shape else self.op("Expand", x, self.sizes(shape))._replace(shape=shape)

    def pad(self, x: Value, before: Sequence[Dim], after: Sequence[Dim], fill: Value) -> Value:
        widths = [*before, *after]
        return x if all(width == 0 for width in widths) else self.op("Pad", x, self.sizes(widths), fill)

    def slice(self, x: Value, spans: Mapping[int, tuple[Dim, Dim, int]]) -> Value:
        """``spans`` has the start, end and step of some axes."""
        if not spans:
            return x
        starts, ends, steps = zip(*spans.values(), strict=True)
        return self.op("Slice", x, *map(self.sizes, (starts, ends, spans, steps)))
