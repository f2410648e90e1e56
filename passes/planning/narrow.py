"""Choosing the values that wait for the backward pass as bfloat16.

The graph stays in float32. Only the memory of such a value is narrow, and the kernels convert as they store and load.
If the forward pass reads it too, it must lie next to a product, where that much rounding is expected. So coordinates,
angles and the like never change a forward result.

Where products run in bfloat16, a value that only they read is narrow too, in either pass. They would round it anyway.

Only values of 64 kB or more are narrowed, and never an output, state or the result of a reduction.
"""

from __future__ import annotations

from collections.abc import Sequence

from staticgraph.ir.extents import typical
from staticgraph.ir.graph import StepGraph
from staticgraph.ir.target import Target
from staticgraph.ir.tensor import Kind, Tensor
from staticgraph.ops.precision import EXACT, is_product, may_round
from staticgraph.passes.planning.groups import Group
from staticgraph.passes.planning.layout import Places, in_state

LEAST_BYTES = 64 << 10  # A smaller one saves nothing that would show.


def _is_backward(group: Group) -> bool:
    """A kernel of the forward pass may also compute slopes for later."""
    return all(node.origin.backward for node in ([group.anchor] if group.anchor is not None else group.outputs))


def _is_exact(group: Group) -> bool:
    return any(node.origin.composite in EXACT for node in (*group.body, group.anchor) if node is not None)


def _only_multiplied(step: Sequence[Group], places: Places) -> set[Tensor]:
    read: dict[bool, set[Tensor]] = {False: set(), True: set()}
    for group in step:
        anchor = group.anchor
        rounded = anchor.inputs if anchor is not None and is_product(anchor) and may_round(anchor) else ()
        for x, _ in group.operands():
            read[x in rounded].add(places[x].base)
    return read[True] - read[False]


def narrow_values(step: Sequence[Group], graph: StepGraph, places: Places, target: Target) -> set[Tensor]:
    """Their bases."""
    if not target.rounds:
        return set()
    whole = {places[x].base for x in (*graph.outputs, *in_state(graph))}
    # Under int8, the size of a batch must not decide how its examples are rounded.
    in_pairs = target.multiplies_pairs and target.lowest_precision == "bfloat16"
    operands = _only_multiplied(step, places) if in_pairs else set()
    writers: dict[Tensor, Group] = {}
    beside_products: set[Tensor] = set()
    read: dict[bool, set[Tensor]] = {False: set(), True: set()}  # By whether it is the backward pass that reads.
    for group in step:
        anchor, is_backward, is_exact = group.anchor, _is_backward(group), _is_exact(group)
        for x in group.outputs:
            base, by = places[x].base, anchor if x is anchor or x.op.kind is Kind.RESULT else None
            if (
                (is_backward and base not in operands)
                or is_exact
                or x.op.kind is Kind.REDUCE
                or not target.takes_narrow(by, x)
            ):
                whole.add(base)
            writers[base] = group
            beside_products.update([base] * (anchor is not None))
        for x, _ in group.operands():
            base, by = places[x].base, anchor if anchor is not None and x in anchor.inputs else None
            is_repeated = by is not None and typical(x.count) > typical(base.count)  # It would be converted each time.
            if is_exact or is_repeated or not target.takes_narrow(by, x):
                whole.add(base)
            read[is_backward].add(base)
            beside_products.update([base] * (anchor is not None and not is_backward))
    able = writers.keys() - whole - (read[False] - beside_products)
    able = {x for x in able if may_round(x) and typical(x.nbytes) >= LEAST_BYTES}
    kept = able & (read[True] | operands)
    # What one of them could be written over, as logits are by their gradient.
    earlier = {y for x in kept for y, is_pointwise in writers[x].operands() if is_pointwise and y.shape == x.shape}
    return kept | {places[y].base for y in earlier} & able
