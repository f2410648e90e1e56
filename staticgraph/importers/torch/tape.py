"""A traced function as pure values: nothing in it is changed in place, and autograd's rules are explicit.

A node applies an operator of ATen, or one of ``Own``. Its arguments are nodes, symbolic numbers and constants, nested
in lists and dicts.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import optimization_hint

from staticgraph.ir.origin import Origin

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Own(enum.Enum):
    """What ATen has no operator for. Each value lists the arguments."""

    INPUT = "the place among the inputs"
    CONSTANT = "a tensor"
    RESULT = "a node with several results, and the place of one"
    STOP_GRADIENT = "x"
    WITH_HISTORY = "a value, and the node that gets its gradient"
    GRAD = "outputs, inputs, seeds"
    CUSTOM = "the values that forward gave, its operands, the tensors that it saved, a Backward"
    PORT = "nothing: it stands for a gradient or a saved tensor inside a Backward"
    POSITIONS = "nothing: each element is its own place in row-major order"
    NONZERO = "a mask"
    UPDATE = "an optimizer, the place of a group, the input of each weight, weights, gradients, assigned numbers"
    CHECK = "a condition and a message"


def example_of(number: Any) -> int:
    """Its value in the traced call. Comparing the symbol itself would add a condition to the trace."""
    return int(optimization_hint(number, fallback=2))


class Layout(NamedTuple):
    """Of a tensor in eager PyTorch. The numbers may be symbolic."""

    shape: tuple[Any, ...]
    dtype: torch.dtype
    strides: tuple[Any, ...]
    offset: Any

    @staticmethod
    def of(x: torch.Tensor) -> Layout:
        return Layout(tuple(x.shape), x.dtype, tuple(x.stride()), x.storage_offset())

    def memory_order(self) -> list[int]:
        """The axes, from the outermost in memory to the innermost. Those of length 1 stay where they are."""
        order = list(range(len(self.shape)))
        long = [axis for axis in order if example_of(self.shape[axis]) != 1]
        for place, axis in zip(long, sorted(long, key=lambda axis: -example_of(self.strides[axis])), strict=True):
            order[place] = axis
        return order

    def is_dense(self) -> bool:
        step = 1
        for axis in reversed(self.memory_order()):
            if example_of(self.shape[axis]) > 1 and example_of(self.strides[axis]) != step:
                return False
            step *= example_of(self.shape[axis])
        return True


@dataclass(eq=False)
class Node:
    op: Any
    args: tuple[Any, ...]
    layout: Any  # A Layout, a list of them for several results, or a symbolic number.
    origin: Origin
    number: int = field(default_factory=itertools.count().__next__)  # Operands have lower ones.


@dataclass
class Backward:
    """That of an ``autograd.Function``. Each of ``saved`` is an operand of the node, or the place of an output."""

    seeds: list[Node]
    saved: dict[Node, Node | int]
    gradients: list[Node | None]


class Output(NamedTuple):
    """A tensor that the function hands out, and where eager PyTorch would have it."""

    value: Node
    memory: Node  # The dense tensor that it is, or is a view of. If that is an input, then the input's node.
    view: Layout | None  # Its offset counts from the start of ``memory``.
    requires_grad: bool = False
    is_leaf: bool = True


@dataclass
class Tape:
    inputs: list[Node]
    outputs: list[Any]  # Each an Output, a symbolic number or a constant.
    written: dict[Node, Node]  # The last value of each input that is changed in place.
    moved: dict[Node, Output]  # The inputs whose ``.data`` is assigned.
    effects: list[Node]  # Updates and checks, which run whether or not anything uses them.
    scalars: dict[Any, Node]  # The node that gives each symbol its value, unless that is the size of an input.
    structural: set[Any]  # The symbols that shapes depend on.
    last_read: dict[Node, int]  # For each input, by the numbers of nodes.
    first_write: dict[Node, int]

    def free_axes(self) -> dict[Any, tuple[int, int]]:
        """For each symbol that is the size of an input, the place of the first such input, and the axis."""
        found: dict[Any, tuple[int, int]] = {}
        for place, node in enumerate(self.inputs):
            for axis, size in enumerate(node.layout.shape if isinstance(node.layout, Layout) else ()):
                if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                    found.setdefault(size.node.expr, (place, axis))
        return found


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: mapped(function, item) for key, item in value.items()}
    return [mapped(function, item) for item in value] if isinstance(value, list | tuple) else function(value)


def symbols_in(value: Any) -> set[Any]:
    return {symbol for leaf in leaves(value) if isinstance(leaf, SYMBOLIC) for symbol in leaf.node.expr.free_symbols}


def nodes_behind(values: Iterable[Any], scalars: Mapping[Any, Node], known: Container[Node] = ()) -> list[Node]:
    """The nodes that ``values`` depend on, also by way of ``scalars``, operands first. The walk stops at ``known``."""
    found: set[Node] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        nodes = [leaf for leaf in leaves(value) if isinstance(leaf, Node)]
        for node in nodes + [scalars[symbol] for symbol in symbols_in(value) if symbol in scalars]:
            if node not in found and node not in known:
                found.add(node)
                pending.append(node.args)
    return sorted(found, key=attrgetter("number"))
