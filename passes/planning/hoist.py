"""Taking invariant work, such as the packing of frozen weights, out of the call.

That work becomes setup kernels, which run again when the state that they read has changed. A hoisted value is named by
how it is computed, so the plans for all sizes share it. What changes with the sizes stays in the call.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

import networkx as nx

from staticgraph.ir.extents import typical, varies
from staticgraph.ir.graph import StepGraph, nodes_behind
from staticgraph.ir.program import Buffer, Hoisted, Program, sources
from staticgraph.ir.tensor import Op, Tensor
from staticgraph.ops.leaves import State
from staticgraph.passes.planning.groups import Group, dependencies
from staticgraph.passes.planning.layout import Places

MOST_GROWTH = 16  # A result that is much larger than its operands is not worth keeping between calls.
SMALL_BYTES = 1 << 16


def _following_sizes(values: Iterable[Tensor]) -> set[Tensor]:
    following: set[Tensor] = set()
    for node in nodes_behind(*values):
        if not following.isdisjoint(node.inputs) or varies(*node.shape) or not node.op.is_fixed:
            following.add(node)
    return following


def hoist(groups: Sequence[Group], graph: StepGraph, places: Places, is_body: bool) -> tuple[list[Group], list[Group]]:
    """Split groups, producers first, into the setup and the step. All the steps of a loop have the same sizes."""
    returned = {value for output in graph.outputs for value in sources(output)}

    def must_run_in_each_call(group: Group) -> bool:
        if group.may_refuse:
            return True
        if any(value.op.varies or value in graph.updates for value in group.needs):
            return True
        if any(places[value].base is not value or value in returned for value in group.outputs):
            return True  # Its memory is not its own to keep.
        allowance = SMALL_BYTES + MOST_GROWTH * sum(typical(value.nbytes) for value in group.needs)
        return sum(typical(value.nbytes) for value in group.outputs) > allowance

    in_step = set().union(*nx.bfs_layers(dependencies(groups), list(filter(must_run_in_each_call, groups))))
    if not is_body:
        following = _following_sizes(value for group in groups if group not in in_step for value in group.outputs)
        in_step.update(group for group in groups if not following.isdisjoint(group.outputs))
    return [group for group in groups if group not in in_step], [group for group in groups if group in in_step]


@dataclass(eq=False)
class Recipe:
    """How an invariant value is computed. Equal recipes are one object, in all programs."""

    source: Op | Tensor  # The last operator, or a variable.
    operands: tuple[Recipe, ...]
    state: tuple[Tensor, ...]  # All that it reads.

    def interned(self) -> Recipe:
        return _recipes.setdefault((self.source, self.operands), self)


_recipes: weakref.WeakValueDictionary[Hashable, Recipe] = weakref.WeakValueDictionary()


def _recipe(node: Tensor, operands: tuple[Recipe, ...]) -> Recipe:
    if isinstance(node.op, State):
        return Recipe(node, (), (node,)).interned()
    state = tuple(dict.fromkeys(variable for operand in operands for variable in operand.state))
    return Recipe(node.op, operands, state).interned()


def with_hoisted(program: Program) -> Program:
    """Notes what the step reads of the setup, so that a function can keep each such value for all its programs."""
    setup = program.kernels[: program.setup]
    recipes: dict[Tensor, Recipe] = {}
    for node in nodes_behind(*(value for kernel in setup for value in kernel.writes)):
        recipes[node] = _recipe(node, tuple(recipes[x] for x in node.inputs))
    read_by_step = {access.buffer for kernel in program.kernels[program.setup :] for access in kernel.reads.values()}
    needed: dict[Buffer, set[int]] = {}
    hoisted = {}
    for index, kernel in enumerate(setup):
        kernels = {index}.union(*(needed.get(read.buffer, ()) for read in kernel.reads.values()))
        for value, write in kernel.writes.items():
            needed[write.buffer] = kernels
            if write.buffer in read_by_step:
                recipe = recipes[value]
                key = (recipe, write.strides)
                hoisted[write.buffer] = Hoisted(key, tuple(sorted(kernels)), recipe.state)
    return replace(program, hoisted=hoisted)
