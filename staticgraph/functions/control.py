"""Loops and branches that stay in the graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from staticgraph.errors import ArgumentError, DTypeError, ShapeError
from staticgraph.ir.dtypes import BOOL, INT64, is_float
from staticgraph.ir.graph import Older, moved, nodes_behind
from staticgraph.ir.origin import inheriting
from staticgraph.ir.sizes import Dim, as_dim, below, shapes_differ
from staticgraph.ir.tensor import Kind, Tensor
from staticgraph.ir.tree import Path, filled, leaves, spelled
from staticgraph.ops.broadcast import Broadcast, full
from staticgraph.ops.cast import StopGradient, cast, expect
from staticgraph.ops.elementwise import where
from staticgraph.ops.leaves import Constant, as_tensor, constant
from staticgraph.ops.loop import Draft, Results, transplant
from staticgraph.ops.random import in_step
from staticgraph.ops.shaping import reshape

Named = dict[Path, Tensor]


def scan(
    body: Callable[[Any, Any], tuple[Any, Any]],
    carry: Any,
    xs: Any = None,
    *,
    length: Any = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Apply ``body(carry, x) -> (carry, y)`` to each row of ``xs``. Returns the last carry, and the ``y`` stacked.

    All are trees: tensors, ``None``, or tuples, lists and dicts of them. ``body`` is called once, and may use any
    outer tensor or layer. ``length`` is needed only without ``xs``. It may be a named size, or zero.

    These rules also hold for ``while_loop`` and ``cond``:

    - A carry keeps its shape and dtype, and a value leaves the body only as a carry or a ``y``.
    - Dropout in the body draws a new mask in each step. Batch normalization in training, and
      ``distributed.all_reduce``, are refused there.
    - A last carry that nothing uses takes no part in a gradient, so the work behind it may give a NaN. The same holds
      for the body of a loop that takes no step.
    - Ctrl-C ends a long loop, and the call then applies no update. A native loop counts as long if its steps could take
      about a second. It then runs Python's signal handlers every 50 ms, if the main thread made the call.

    The gradient keeps some values of every step. Under ``memory_limit``, a scan keeps about the square root of that,
    and runs its steps twice. The gradient of a ``while_loop`` gains nothing from the limit.

    >>> total, running = sg.scan(lambda total, x: (total + x, total + x), 0.0, np.float32([1, 2, 3]))
    >>> run(total), run(running)
    (6.0, [1.0, 3.0, 6.0])
    """
    rows = _tensors("scan", xs)
    steps = _length(rows, length)
    trace = _Trace("scan", Draft(steps, bool(reverse)))
    carries = trace.carry(_tensors("scan", carry))
    whole = (expect(x, (steps, *x.shape[1:]), f"scan: {spelled('xs', path)}") for path, x in rows.items())
    slices = [trace.draft.slice(x) for x in whole]
    with in_step(trace.counter()):
        returned = body(filled(carry, iter(carries.values())), filled(xs, iter(slices)))
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise DTypeError(
            f"scan: the body returned {type(returned).__name__}, expected a pair (carry, y); y may be None"
        )
    trace.set_next(carries, returned[0], "the body's carry")
    ys = list(_tensors("scan", returned[1]).values())
    results, inside = trace.finish(ys)
    return filled(carry, map(results.last, carries.values())), filled(
        returned[1], (results.stacked(inside[y]) for y in ys)
    )


def while_loop(condition: Callable[[Any], Any], body: Callable[[Any], Any], carry: Any, *, max_steps: Any) -> Any:
    """Apply ``body`` to the carry while ``condition(carry)`` holds, at most ``max_steps`` times, and return it.

    It costs only the steps that it takes. The memory of its gradient is planned for ``max_steps``.

    >>> run(sg.while_loop(lambda x: x < 100, lambda x: x * 3, 1.0, max_steps=50))
    243.0
    """
    most, start = _count("while_loop", "max_steps", max_steps), _tensors("while_loop", carry)

    def holds(values: Sequence[Tensor]) -> Tensor:
        return _predicate("while_loop", "the condition", condition(filled(carry, iter(values))))

    first_limit = where(holds(list(start.values())), as_tensor(most, "while_loop", INT64), 0)
    trace = _Trace("while_loop", Draft(most, limited=True))
    limit, carries, step = trace.draft.carry(first_limit), trace.carry(start), trace.counter()
    with in_step(step):
        trace.set_next(carries, body(filled(carry, iter(carries.values()))), "the body's carry")
        goes_on = holds([trace.draft.next[port] for port in carries.values()])
    trace.draft.next[limit] = where(goes_on, limit, trace.draft.next[step])
    return filled(carry, map(trace.finish([])[0].last, carries.values()))


def cond(predicate: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any) -> Any:
    """``if_true(*operands)`` or ``if_false(*operands)``. Only one runs, so a NaN in the other reaches nothing.

    Both must give trees of the same shapes and dtypes.

    >>> x = sg.constant(-4.0)
    >>> run(sg.cond(x > 0, F.sqrt, F.negative, x))
    4.0
    """
    chosen = _predicate("cond", "the predicate", predicate)
    arguments = filled(operands, iter(_tensors("cond", operands).values()))
    template: Any = None
    values: Named | None = None
    # Each branch is a loop of one step or none, which carries the results.
    for branch, taken in ((if_true, chosen), (if_false, ~chosen)):
        limit = cast(taken, INT64)
        trace = _Trace("cond", Draft(1, limited=True))
        trace.draft.carry(limit)
        returned = branch(*arguments)
        if values is None:
            template, returned = returned, filled(returned, iter(_tensors("cond", returned).values()))
            values = {path: full(x.shape, 0, x.dtype) for path, x in leaves(returned)}
        carries = trace.carry(values)
        trace.set_next(carries, returned, "the result of if_false")
        results = trace.finish([])[0]
        values = {path: results.last(port) for path, port in carries.items()}
    return filled(template, iter((values or {}).values()))


def _tensors(name: str, tree: Any) -> Named:
    return {path: as_tensor(leaf, name) for path, leaf in leaves(tree)}


def _count(name: str, argument: str, value: Any) -> Dim:
    count = as_dim(value, f"{name}: {argument}")
    if below(count, 0):
        raise ShapeError(f"{name}: got {argument}={count}, expected at least 0")
    return count


def _length(rows: Named, given: Any) -> Dim:
    for path, x in rows.items():
        if not x.ndim:
            raise ShapeError(f"scan: {spelled('xs', path)} is a scalar, expected a first axis to cut along")
    if given is None and not rows:
        raise ArgumentError("scan: got neither xs nor length, expected one that gives the number of steps")
    return next(iter(rows.values())).shape[0] if given is None else _count("scan", "length", given)


def _predicate(name: str, what: str, value: Any) -> Tensor:
    x = as_tensor(value, name)
    if x.dtype != BOOL:
        raise DTypeError(f"{name}: {what} has dtype {x.dtype}, expected bool")
    return reshape(expect(x, (1,) * x.ndim, f"{name}: {what}"), ())


def _only_if_run(invariant: Sequence[Tensor], steps: Dim) -> dict[Tensor, Tensor]:
    """The work that a scan leaves outside, with no gradient unless there is a step: its slope may be infinite."""
    has_steps = as_tensor(steps, "scan", INT64) > 0
    copies: dict[Tensor, Tensor] = {}

    def operand(x: Tensor) -> Tensor:
        if x in copies or not is_float(x.dtype) or isinstance(x.op, Constant):
            return copies.get(x, x)
        return where(has_steps, x, StopGradient()(x))

    for node in invariant:
        if node.inputs and (node.op.kind is not Kind.VIEW or node.inputs[0] in copies):
            with inheriting(node.origin):
                copies[node] = moved(node, tuple(map(operand, node.inputs)))
    return copies


class _Trace:
    """Turns the nodes that are built from now on into the body of a loop."""

    def __init__(self, name: str, draft: Draft) -> None:
        self.name, self.draft, self.older = name, draft, Older()

    def carry(self, starts: Named) -> Named:
        return {path: self.draft.carry(x) for path, x in starts.items()}

    def counter(self) -> Tensor:
        """The steps taken so far. It is pruned if nothing uses it."""
        step = self.draft.carry(constant(np.zeros((), INT64)))
        self.draft.next[step] = step + 1
        return step

    def set_next(self, carries: Named, tree: Any, root: str) -> None:
        given = dict(leaves(tree))
        if given.keys() != carries.keys():
            got, expected = (
                ", ".join(spelled("tree", path) for path in paths) or "nothing" for paths in (given, carries)
            )
            raise ShapeError(f"{self.name}: {root} holds {got}, expected {expected}")
        for path, port in carries.items():
            what = f"{self.name}: {spelled(root, path)}"
            value = as_tensor(given[path], what, port.dtype)
            if value.dtype != port.dtype:
                raise DTypeError(f"{what} has dtype {value.dtype}, expected {port.dtype}")
            if shapes_differ(value.shape, port.shape):
                raise ShapeError(f"{what} has shape {value.shape}, expected {port.shape}")
            self.draft.next[port] = expect(value, port.shape, what)

    def finish(self, collected: Sequence[Tensor]) -> tuple[Results, Mapping[Tensor, Tensor]]:
        draft, outputs = self.draft, [*self.draft.next.values(), *collected]
        varying = set(draft.operands)
        for node in nodes_behind(*outputs, known=self.older):
            if (reason := node.op.why_not_in_a_loop) is not None:
                raise ArgumentError(f"{self.name}: {reason} ({node.origin}), which cannot happen inside {self.name}")
            # A loop that may take no step keeps all its work. A scan leaves outside what is the same in each step.
            if not varying.isdisjoint(node.inputs) or (draft.limited and node.op.kind is not Kind.LEAF):
                varying.add(node)

        invariant = [node for node in nodes_behind(*outputs, known=self.older) if node not in varying]
        moved_out = {} if isinstance(draft.length, int) and draft.length else _only_if_run(invariant, draft.length)

        def outside(node: Tensor) -> Tensor | None:
            if node in varying or isinstance(node.op, Broadcast) or (isinstance(node.op, Constant) and node.count == 1):
                return None
            return draft.capture(moved_out.get(node, node))

        inside = transplant(outputs, outside)
        return draft.finish(inside), inside
