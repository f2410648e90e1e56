"""What a part takes and gives: its tape, which results have a gradient, and which inputs stay as they are."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from staticgraph.importers.torch.backend.survey import example
from staticgraph.importers.torch.capture.lowering import Lowering
from staticgraph.importers.torch.operators import name_of
from staticgraph.importers.torch.operators.table import PRODUCTS
from staticgraph.importers.torch.places import Names
from staticgraph.importers.torch.tape import Layout, Node, Output, Own, Tape, example_of, leaves, nodes_behind

_STATIC = "_dynamo_static_input_type"
_TAKE_ONLY_A_SHAPE = re.compile(r"new_\w+|\w+_like")
# PyTorch saves the operands of these for its own backward pass, and so refuses a change to them too.
_SAVE_OPERANDS = (*PRODUCTS, "staticgraph.recurrent")


@dataclass
class Signature:
    """Its results are the tape's outputs, and then the new values of the inputs that it writes."""

    tape: Tape
    names: list[str]
    sources: dict[int, list[int]]  # For each result with a gradient, the inputs that this reaches.
    followers: dict[int, set[int]]  # For such a result, the others that are computed from it, if there are any.
    unchanging: set[int]  # The inputs that a program leaves alone until the backward pass.
    static: set[int]  # Parameters and buffers.
    has_own_backward: bool  # It calls an ``autograd.Function``.
    counts: list[int]  # The ints that are sizes. Each is passed as the length of a tensor without elements.

    @property
    def written(self) -> list[int]:
        return [node.args[0] for node in self.tape.written]


def _operands(node: Node) -> list[Node]:
    return [x for x in leaves(node.args) if isinstance(x, Node)]


def _reached(nodes: Sequence[Node], wanted: Sequence[Node]) -> dict[Node, int]:
    """For each node, a bit for each of the wanted ones that autograd would find behind it, by their order."""
    bits = {node: 1 << place for place, node in enumerate(wanted)}
    for node in nodes:
        operands = _operands(node)
        if node.op in (Own.WITH_HISTORY, Own.CUSTOM):
            operands = list(leaves(node.args[1]))
        is_float = not isinstance(node.layout, Layout) or node.layout.dtype.to_real().is_floating_point
        if is_float and node.op is not Own.STOP_GRADIENT and not _TAKE_ONLY_A_SHAPE.fullmatch(name_of(node.op)):
            bits[node] = functools.reduce(operator.or_, (bits.get(x, 0) for x in (node, *operands)))
    return bits


def _saved_by_products(nodes: Sequence[Node], bits: Mapping[Node, int]) -> set[int]:
    found: set[int] = set()
    for node in nodes:
        operands = _operands(node) if name_of(node.op) in _SAVE_OPERANDS else []
        for x in [x for x in operands if any(bits.get(other) for other in operands if other is not x)]:
            while getattr(x.op, "is_view", False) or x.op is Own.STOP_GRADIENT:
                x = x.args[0]
            found.update(x.args if x.op is Own.INPUT else ())
    return found


def _as_sizes(tape: Tape) -> list[int]:
    """Such an int would otherwise need a function for each of its values."""
    places = []
    for symbol, node in list(tape.scalars.items()):
        is_count = isinstance(node.layout, torch.SymInt) and example_of(node.layout) >= 0
        if is_count and node.op is Own.INPUT and symbol in tape.structural:
            node.layout = Layout((node.layout, 0), torch.bool, (1, 1), 0)
            del tape.scalars[symbol]
            places.append(node.args[0])
    return places


def _names_of(inputs: Sequence[fx.Node], names: Names) -> list[str]:
    found: dict[str, None] = {}
    for place, node in enumerate(inputs):
        source = getattr(node.meta.get("grapharg"), "source", None)
        name = node.name if source is None else names.of(source.name)
        found[f"{name}_{place}" if name in found else name] = None
    return list(found)


def signature_of(
    lowering: Lowering, inputs: Sequence[fx.Node], results: Mapping[fx.Node, Any], names: Names
) -> Signature:
    recorder = lowering.recorder
    values = [recorder.alias(x).read() for x in results.values()]
    tape = lowering.tape([Output(value, value, None) for value in values])
    may_move = [example(node).requires_grad for node in results]
    for node in tape.written:
        alias = recorder.alias(lowering.fakes[node])
        tape.written[node] = alias.read()
        may_move.append(alias.has_new_history)
    values += tape.written.values()
    nodes = nodes_behind(values, {})
    wanted = [node for node, x in zip(tape.inputs, inputs, strict=True) if getattr(example(x), "requires_grad", False)]
    bits = _reached(nodes, wanted)
    for node, value in tape.written.items():  # Even if nothing of it is left, autograd must learn of the write.
        bits[value] = bits.get(value, 0) | bits.get(node, 0)
    sources = {
        number: [node.args[0] for place, node in enumerate(wanted) if bits[value] >> place & 1]
        for number, value in enumerate(values)
        if may_move[number] and bits.get(value)
    }
    behind = _reached(nodes, [values[number] for number in sources])
    followers = {
        number: later
        for place, number in enumerate(sources)
        if (later := {other for other in sources if other != number and behind[values[other]] >> place & 1})
    }
    weights = {place for place, x in enumerate(inputs) if isinstance(example(x), torch.nn.Parameter)}
    buffers = {place for place, x in enumerate(inputs) if x.meta.get("tensor_dict", {}).get(_STATIC)}
    unchanging = (weights | _saved_by_products(nodes, bits)) - {node.args[0] for node in tape.written}
    return Signature(
        tape,
        _names_of(inputs, names),
        sources,
        followers,
        unchanging,
        weights | buffers,
        any(node.op is Own.CUSTOM for node in nodes),
        _as_sizes(tape),
    )
