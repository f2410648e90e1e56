"""Running an update only in the calls that take it.

The next value ``where(is_due, new, state)`` computes ``new`` and rewrites the state in every call, as an optimizer that
accumulates gradients would. All next values that one scalar chooses in this way become the carries of a loop of one
step or none. Each starts from its second choice, and the step computes the first. The planner runs such a loop in the
state's own memory, so a call that takes no step touches neither the weights nor their slots.
"""

from __future__ import annotations

import operator
from collections import defaultdict

from staticgraph.ir.dtypes import INT64
from staticgraph.ir.graph import StepGraph, moved, nodes_behind
from staticgraph.ir.origin import inheriting
from staticgraph.ir.tensor import Kind, Tensor
from staticgraph.ops.broadcast import Broadcast
from staticgraph.ops.cast import cast
from staticgraph.ops.elementwise import is_function
from staticgraph.ops.leaves import Input, State
from staticgraph.ops.loop import Draft, transplant
from staticgraph.ops.shaping import Reshape, reshape
from staticgraph.passes.loops.prune import prune

LIGHT = (Kind.LEAF, Kind.VIEW, Kind.MAP, Kind.REDUCE)


def _predicate(value: Tensor) -> Tensor | None:
    """The one boolean that chooses all its elements."""
    if not is_function(value, "where"):
        return None
    condition = value.inputs[0]
    while isinstance(condition.op, Broadcast | Reshape):
        (condition,) = condition.inputs
    return condition if all(size == 1 for size in condition.shape) else None


def _can_skip(choices: dict[Tensor, Tensor]) -> bool:
    """``choices`` are next values by their state.

    The step may read only state and the loop's own carries. A gradient from outside would have to be stored until the
    loop runs, where otherwise its update is the epilogue that consumes it.
    """
    if not any(value.inputs[2] is state and state.count > 1 for state, value in choices.items()):
        return False
    values = set(choices.values())
    starts = {value.inputs[2] for value in values}
    step = nodes_behind(*(value.inputs[1] for value in values), known=starts)
    if any(node.op.kind not in LIGHT or node.op.may_refuse or isinstance(node.op, Input) for node in step):
        return False
    return values.isdisjoint(nodes_behind(*(x for value in values for x in value.inputs)))


def _in_a_loop(predicate: Tensor, values: list[Tensor]) -> dict[Tensor, Tensor]:
    """The result of the loop that stands for each of the ``values``."""
    draft = Draft(1, limited=True)
    draft.carry(cast(reshape(predicate, ()), INT64))
    carries = {value: draft.carry(value.inputs[2]) for value in values}
    ports = {value.inputs[2]: carry for value, carry in carries.items()}

    def port_for(node: Tensor) -> Tensor | None:
        if node in ports:
            return ports[node]
        return draft.capture(node) if isinstance(node.op, State) else None

    inside = transplant([value.inputs[1] for value in values], port_for)
    draft.next |= {carry: inside[value.inputs[1]] for value, carry in carries.items()}
    results = draft.finish({})
    return {value: results.last(carry) for value, carry in carries.items()}


def skip_rare_updates(graph: StepGraph) -> StepGraph:
    """The same graph if it has none."""
    by_predicate: dict[Tensor, dict[Tensor, Tensor]] = defaultdict(dict)
    for state, value in graph.updates.items():
        if isinstance(state.op, State) and (predicate := _predicate(value)) is not None:
            by_predicate[predicate][state] = value
    for predicate, choices in by_predicate.items():
        if _can_skip(choices):
            values = list(dict.fromkeys(choices.values()))
            with inheriting(values[0].origin):
                results = _in_a_loop(predicate, values)
            return skip_rare_updates(_replaced(graph, results))
    return graph


def _replaced(graph: StepGraph, results: dict[Tensor, Tensor]) -> StepGraph:
    def build(old: Tensor, inputs: tuple[Tensor, ...]) -> Tensor:
        if old in results:
            return results[old]
        # The loop reads the old nodes, so those must stay.
        return old if all(map(operator.is_, inputs, old.inputs)) else moved(old, inputs)

    return prune(graph.rebuild(build))
