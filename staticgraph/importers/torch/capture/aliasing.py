"""PyTorch's views, writes in place and autograd history, as pure values on a tape.

Each tensor is an ``Alias``. Aliases form a tree over one piece of memory, whose root holds the memory's latest value.
Reading replays the views down from the root, and writing scatters the new value up through them.

Autograd follows the same tree, but is cut at each alias that has a history of its own: the root, and what ``detach``
gives. So a write under ``no_grad``, or through a detached alias, changes a tensor's value and leaves its history.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from staticgraph.importers.torch.operators.table import name_of
from staticgraph.importers.torch.tape import Node, Own

aten = torch.ops.aten
Emit = Callable[[Any, tuple[Any, ...], Any], Node]
RESHAPES = ("alias", "view", "squeeze.dim", "squeeze.dims", "unsqueeze")


class View(NamedTuple):
    op: Any
    args: tuple[Any, ...]  # Those after the tensor.
    layout: Any
    part: int | None = None  # Its place among several results.


class Memory:
    def __init__(self, value: Node) -> None:
        self.first = self.value = value
        self.last_read, self.first_write = -1, -1


class Alias:
    def __init__(self, emit: Emit, memory: Memory, parent: Alias | None = None, view: View | None = None) -> None:
        """Without a view, it is all of its parent, and has no history yet."""
        self._emit, self.memory, self._parent, self._view = emit, memory, parent, view
        self._history: Node | None = None
        self._history_holds_for: Node | None = None  # The value that the history gave.
        self._leaf: Node | None = None
        self._cache: dict[tuple[Any, ...], Node] = {}

    @staticmethod
    def of(emit: Emit, value: Node, tracked: bool = True) -> Alias:
        """A tensor with memory of its own."""
        alias = Alias(emit, Memory(value))
        if tracked:
            alias._history = alias._history_holds_for = value
        return alias

    @property
    def is_whole(self) -> bool:
        return self._view is None and (self._parent is None or self._parent.is_whole)

    @property
    def has_new_history(self) -> bool:
        """For an input: whether autograd has recorded a write to it."""
        return self._history is not (self._leaf or self.memory.first)

    def viewed(self, view: View) -> Alias:
        return Alias(self._emit, self.memory, self, view)

    def detached(self) -> Alias:
        return Alias(self._emit, self.memory, self)

    def with_data(self, source: Alias) -> Alias:
        """After ``self.data = source``."""
        alias = source.detached()
        alias._history, alias._leaf = self.history(), self._leaf
        return alias

    def with_history(self, history: Node) -> Alias:
        """The same memory, as the result of an ``autograd.Function``."""
        alias = self.detached()
        alias._history, alias._history_holds_for = history, alias.data()
        return alias

    def requiring_grad(self, requires: bool) -> Alias:
        """For a tensor without a ``grad_fn``. A leaf that was frozen for a while is the same leaf again."""
        alias = self if self._view is None else self.detached()
        if requires and alias._leaf is None:
            alias._leaf = self._emit(aten.alias.default, (alias.read(),), alias.data().layout)
            alias._history_holds_for = alias.data()
        alias._history = alias._leaf if requires else None
        return alias

    def _once(self, op: Any, operands: tuple[Node, ...], rest: tuple[Any, ...], layout: Any) -> Node:
        key = (op, *operands)
        if key not in self._cache:
            self._cache[key] = self._emit(op, (*operands, *rest), layout)
        return self._cache[key]

    def _through_view(self, whole: Node) -> Node:
        if (view := self._view) is None:
            return whole
        assert self._parent is not None
        if view.part is None:
            return self._once(view.op, (whole,), view.args, view.layout)
        shared = self._parent._cache  # The parts of one split stay one operator, whose gradient is a concatenation.
        key = (id(view.layout), whole)
        if key not in shared:
            shared[key] = self._emit(view.op, (whole, *view.args), view.layout)
        return self._once(Own.RESULT, (shared[key],), (view.part,), view.layout[view.part])

    def data(self) -> Node:
        """The value, for a use that takes no gradient."""
        return self.memory.value if self._parent is None else self._through_view(self._parent.data())

    def history(self) -> Node | None:
        """The node that gets this tensor's gradient."""
        return self._history if self._view is None else self.read()

    def read(self) -> Node:
        if self._parent is not None and self._view is not None:
            return self._through_view(self._parent.read())
        data = self.data()
        if self._history is None:
            return self._once(Own.STOP_GRADIENT, (data,), (), data.layout)
        if data is self._history_holds_for:
            return self._history
        return self._once(Own.WITH_HISTORY, (data, self._history), (), data.layout)

    def write(self, value: Node, tracked: bool) -> None:
        if self.memory.first_write < 0:
            self.memory.first_write = value.number
        if self._parent is None:
            self.memory.value = value
        elif self._view is None:
            self._parent.write(value, tracked=False)
        else:
            whole = self._parent.read() if tracked else self._parent.data()
            self._parent.write(self._scattered(whole, value, self._view), tracked)
        if tracked and self._view is None:
            self._history, self._history_holds_for = value, self.data()

    def _scattered(self, whole: Node, part: Node, view: View) -> Node:
        """``whole``, with ``part`` in place of what the view shows."""
        name, layout = name_of(view.op), whole.layout
        if name in RESHAPES:
            return self._emit(aten.view.default, (part, layout.shape), layout)
        if name == "permute":
            axes = [axis % len(layout.shape) for axis in view.args[0]]
            return self._emit(view.op, (part, [axes.index(axis) for axis in range(len(axes))]), layout)
        if name in ("slice.Tensor", "select.int"):
            scatter = aten.slice_scatter if name == "slice.Tensor" else aten.select_scatter
            return self._emit(scatter.default, (whole, part, *view.args), layout)
        positions = self._emit(Own.POSITIONS, (), layout._replace(dtype=torch.int64))
        if view.part is None:
            shown = self._emit(view.op, (positions, *view.args), view.layout._replace(dtype=torch.int64))
        else:
            layouts = [own._replace(dtype=torch.int64) for own in view.layout]
            parts = self._emit(view.op, (positions, *view.args), layouts)
            shown = self._emit(Own.RESULT, (parts, view.part), layouts[view.part])
        return self._emit(aten.put.default, (whole, shown, part, False), layout)
