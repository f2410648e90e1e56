"""Cutting Dynamo's graph into the parts that we run, and the nodes between them that PyTorch runs.

Nodes keep their order. A part hands out only tensors with memory of their own. PyTorch then takes again those of its
views that later nodes use, so that they share memory and history as they do in eager code.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._guards import TracingContext

from staticgraph.errors import ArgumentError
from staticgraph.importers.torch.backend.parts import Part
from staticgraph.importers.torch.backend.report import CompiledGraph, Left
from staticgraph.importers.torch.backend.signature import signature_of
from staticgraph.importers.torch.backend.survey import (
    Survey,
    Values,
    changes_mode,
    example,
    is_setting,
    name_of,
    run_node,
    tensors_in,
)
from staticgraph.importers.torch.capture.lowering import Lowering, cause_of
from staticgraph.importers.torch.places import Names

LEAST_NODES = 2  # Of a part between PyTorch's nodes. One operator alone gains less than its call costs.


def _changes_a_tensors_form(node: fx.Node) -> bool:
    """Dynamo's fake then shows only the last form."""
    packet = getattr(torch.ops.aten, name_of(node), None) if name_of(node).endswith("_") else None
    overloads = packet.overloads() if isinstance(packet, torch._ops.OpOverloadPacket) else ()
    return any(torch.Tag.inplace_view in getattr(packet, overload).tags for overload in overloads)


def _is_constant(node: fx.Node) -> bool:
    """A subgraph, or a number that follows from the graph's arguments. Each part that uses it works it out itself."""
    if node.op == "placeholder" or tensors_in(example(node)) or not node.all_input_nodes:
        return node.op == "get_attr" and not tensors_in(example(node))
    is_read = name_of(node) == "item" and not getattr(node.args[0].meta.get("grapharg"), "pass_arg_as_tensor", False)
    return not is_read and all(x.op == "placeholder" or _is_constant(x) for x in node.all_input_nodes)


def _at_complex_borders(nodes: list[fx.Node]) -> Iterator[fx.Node]:
    def is_complex(node: fx.Node) -> bool:
        return any(x.is_complex() for x in tensors_in(example(node)))

    inside = set(nodes)
    for node in nodes:
        takes = any(x not in inside and is_complex(x) for x in node.all_input_nodes)
        if takes or (is_complex(node) and not inside.issuperset(node.users)):
            yield node


def _inline_checkpoints(module: fx.GraphModule) -> None:
    """The plan decides what to compute again, by ``memory_limit``."""
    graph = module.graph
    while calls := graph.find_nodes(op="call_function", target=torch.ops.higher_order.tag_activation_checkpoint):
        (source, *args), users = calls[0].args, list(calls[0].users)
        body = operator.attrgetter(source.target)(module).graph
        copies = dict(zip(body.find_nodes(op="placeholder"), args, strict=True))
        with graph.inserting_before(calls[0]):
            results = graph.graph_copy(body, copies)
        for node in body.find_nodes(op="get_attr"):
            copies[node].target = f"{source.target}.{node.target}"
        for user in users:
            user.replace_all_uses_with(results[user.args[1]])
            graph.erase_node(user)
        graph.erase_node(calls[0])


class _Splitter:
    def __init__(self, module: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any]) -> None:
        self._module, self._options, self._names = module, options, Names(None, {})
        self._fake_mode = TracingContext.get().fake_mode
        self._examples = dict(zip(module.graph.find_nodes(op="placeholder"), examples, strict=True))
        for node in module.graph.nodes:
            if node.op == "get_attr" and isinstance(held := operator.attrgetter(node.target)(module), torch.Tensor):
                self._examples[node] = held  # As an optimizer's parameters are.
            if name_of(node) in ("requires_grad_", "detach_", "set_") or name_of(node).startswith("set_autocast"):
                raise ArgumentError(f"it calls {name_of(node)}")
        self._survey = Survey(module, self._examples, self._fake_mode, self._names)
        self._graph = fx.Graph()
        self._copies = {node: self._graph.node_copy(node) for node in self._examples}
        self.pieces: list[Part | Left] = []

    def _stretches(self) -> Iterator[tuple[list[fx.Node], bool]]:
        """Each with whether we can run it."""
        own: dict[fx.Node, None] = {}
        for region in self._survey.regions:
            taken = {x for node in region for x in node.all_input_nodes if x not in own and x not in region}
            can_take = all(isinstance(example(x), torch.Tensor | torch.SymInt | int) or _is_constant(x) for x in taken)
            if can_take and self._survey.refused.keys().isdisjoint(region):
                own.update(dict.fromkeys(region))
                continue
            yield list(own), True
            yield region, False
            own = {}
        yield list(own), True

    def _with_complex_values_inside(self) -> list[tuple[list[fx.Node], bool]]:
        """A part neither takes a complex value nor hands one out, so PyTorch runs the nodes that would."""
        while True:
            stretches = list(self._stretches())
            crossing = [node for nodes, is_ours in stretches if is_ours for node in _at_complex_borders(nodes)]
            if not crossing:
                return stretches
            self._survey.refused.update(dict.fromkeys(crossing, "PyTorch makes or needs its complex value"))

    def module(self) -> fx.GraphModule:
        survey, stretches = self._survey, self._with_complex_values_inside()
        for nodes, is_ours in stretches:
            work = sum(node not in survey.aliases and not changes_mode(node) for node in nodes)
            if is_ours and work >= (LEAST_NODES if len(stretches) > 1 else 1):
                self._add_part(nodes, is_whole=len(stretches) == 1)
                continue
            for node in nodes:
                self._copy(node)
                if node in survey.refused:
                    self.pieces.append(Left(name_of(node), self._names.origin(node), survey.refused[node]))
        self._copy(self._module.graph.output_node())
        return fx.GraphModule(self._module, self._graph)

    def _copy(self, node: fx.Node) -> None:
        self._copies[node] = self._graph.node_copy(node, self._copies.__getitem__)

    def _handed_out(self, nodes: list[fx.Node]) -> tuple[list[fx.Node], list[fx.Node]]:
        """The results of a part, and the nodes that PyTorch repeats after it."""
        survey, inside = self._survey, set(nodes)
        needed = {node for node in nodes if not inside.issuperset(node.users)}
        needed.update(node for node in nodes if node in survey.aliases and is_setting(node))
        results, repeated = [], []
        for node in reversed(nodes):
            if node in needed and node in survey.aliases:
                needed.update(node.all_input_nodes)
                repeated.append(node)
            elif node in needed:
                results.append(node)
        return results[::-1], repeated[::-1]

    def _taken(self, nodes: list[fx.Node]) -> tuple[list[fx.Node], list[fx.Node]]:
        """The inputs of a part, and the constants that it needs. Any size may follow from any of the graph's ints."""
        inside, found = set(nodes), {x for x in self._examples if isinstance(example(x), torch.SymInt)}
        pending = list(nodes)
        while pending:
            new = set(pending.pop().all_input_nodes) - inside - found
            found |= new
            pending += filter(_is_constant, new)
        return [x for x in sorted(found) if not _is_constant(x)], [x for x in sorted(found) if _is_constant(x)]

    def _lowered(self, inputs: list[fx.Node], nodes: list[fx.Node], records: bool) -> tuple[Lowering, Values]:
        lowering, values = Lowering(self._fake_mode, self._names), Values(example)
        values.update({x: lowering.take(x, self._examples.get(x, example(x))) for x in inputs})
        with lowering.active():
            torch._C._set_grad_enabled(records)
            for node in nodes:
                values[node] = run_node(lowering, node, values)
        return lowering, values

    def _add_part(self, nodes: list[fx.Node], is_whole: bool) -> None:
        survey = self._survey
        results, repeated = self._handed_out(nodes)
        if is_whole:
            inputs, lowering, values = list(self._examples), survey.lowering, survey.values
        else:
            inputs, constants = self._taken(nodes)
            lowering, values = self._lowered(inputs, constants + nodes, survey.records_gradients[nodes[0]])
            nodes = constants + nodes
        with lowering.active():
            signature = signature_of(lowering, inputs, {node: values[node] for node in results}, self._names)
        takes_views = any(tensors_in(example(node)) for node in repeated)
        if not is_whole or takes_views or signature.tape.moved:
            for node in filter(_changes_a_tensors_form, self._module.graph.nodes):
                raise ArgumentError(f"it calls {name_of(node)}")
        first = next(node for node in nodes if node not in survey.aliases)
        part = Part(signature, self._alone(inputs, nodes, results), self._names.origin(first), self._options)
        self.pieces.append(part)
        call = self._graph.call_function(part.as_function(), tuple(self._copies[x] for x in inputs))
        for place, node in enumerate(results):
            self._copies[node] = self._graph.call_function(operator.getitem, (call, place))
        for node in repeated:
            self._copy(node)

    def _alone(self, inputs: list[fx.Node], nodes: list[fx.Node], results: list[fx.Node]) -> fx.GraphModule:
        graph = fx.Graph()
        copies = {x: graph.placeholder(x.name) for x in inputs}
        for node in nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([copies[node] for node in results])
        return fx.GraphModule(self._module, graph)


def split(module: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any]) -> Callable[..., Any]:
    try:
        _inline_checkpoints(module)
        splitter = _Splitter(module, examples, options)
        return CompiledGraph(splitter.module().forward, splitter.pieces, module)
    except Exception as error:
        first = next(node for node in module.graph.nodes if node.op != "placeholder")
        return CompiledGraph(
            module.forward, [Left("a whole graph", Names(None, {}).origin(first), cause_of(error))], module
        )
