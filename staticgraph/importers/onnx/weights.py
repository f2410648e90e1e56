"""The stored arrays of an imported model, each in its role."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import onnx

from staticgraph.errors import ArgumentError, DTypeError
from staticgraph.importers.onnx.arrays import find_ties, with_hidden_weights, with_inner_arrays, with_own_statistics
from staticgraph.importers.onnx.members import Decision, Member, Role
from staticgraph.importers.onnx.merged import with_own_weights
from staticgraph.importers.onnx.roles import SHAPES_THE_GRAPH, STATISTIC, RoleClassifier
from staticgraph.importers.onnx.structure import Body
from staticgraph.importers.onnx.usage import Usage
from staticgraph.ir.dtypes import Array, is_float
from staticgraph.ir.tensor import Tensor
from staticgraph.nn.module import matches
from staticgraph.ops.leaves import constant

Patterns = str | Iterable[str]


class Weights:
    """``body`` is the model's graph without its arrays."""

    def __init__(self, model: onnx.ModelProto, graph: Body, chosen: Mapping[Role, Patterns], tie: bool) -> None:
        hoisted = with_inner_arrays(graph)
        whole, sources = with_own_statistics(with_hidden_weights(hoisted, untie=model.producer_name == "pytorch"))
        inner = {*hoisted.arrays, *(name for node in hoisted.nodes for name in node.outputs)}
        inner -= {*graph.arrays, *(name for node in graph.nodes for name in node.outputs)}
        floats, usage = {name: x for name, x in whole.arrays.items() if is_float(x.dtype)}, Usage(whole)
        classifier = RoleClassifier(model, usage)
        decisions = {name: classifier.decide(name, array) for name, array in floats.items()}
        decisions |= {name: replace(decisions[name], optional=True, revised=True) for name in inner & floats.keys()}
        trained = [name for name in floats if decisions[name].role in ("parameter", "undecided")]
        ties = find_ties(whole, usage, trained) if tie and model.producer_name != "staticgraph" else {}
        whole, copies = with_own_weights(model, whole, set(trained) - ties.keys())
        for name, source in copies.items():
            floats[name], sources[name] = floats[source], source
            reason = f"{decisions[source].reason}; the exporter had merged it with {source}"
            decisions[name] = Decision(decisions[source].role, reason, revised=True)
        for role, patterns in chosen.items():
            for name, pattern in _chosen(role, patterns, decisions):
                name = ties[name].source if name in ties else name
                decisions[name] = replace(decisions[name], role=role, reason=f"the pattern {pattern!r} chose it")

        self.body, self.built = replace(whole, arrays={}), False
        self._integers = {name: constant(array) for name, array in whole.arrays.items() if name not in floats}
        self._own = {name: Member(floats[name], name, decisions[name], sources.get(name)) for name in floats}
        for name, found in ties.items():
            self._own[found.source].twins[name] = found
            del self._own[name]

    def members(self) -> dict[str, Member]:
        return self._own | {twin: member for member in self._own.values() for twin in member.twins}

    def decisions(self) -> dict[str, Decision]:
        decisions = {}
        for name, member in self._own.items():
            role: Role = "parameter" if member.trainable else "state" if member.saved else "constant"
            is_unchanged = role == member.decision.role or member.doubt is not None
            decisions[name] = member.decision if is_unchanged else Decision(role, "it was changed since")
            for twin, tie in member.twins.items():
                decisions[twin] = Decision("tied", f"it is {'the transpose' if tie.transposed else 'a copy'} of {name}")
        return decisions

    def operands(self) -> dict[str, Tensor]:
        self.built = True
        twins = {twin: tie.of(member) for member in self._own.values() for twin, tie in member.twins.items()}
        return self._integers | {name: member.operand() for name, member in self._own.items()} | twins

    def forget_graphs(self) -> None:
        """The caller has kept none of those built so far."""
        self.built = False
        for member in self._own.values():
            member.copied = False

    @contextmanager
    def making_room(self, prefix: str, arrays: Mapping[str, Array]) -> Iterator[None]:
        """Give a variable to each constant that ``arrays`` holds, and to each twin that was trained apart."""
        before = [(member, member.live, dict(member.twins)) for member in self._own.values()]
        try:
            for member, _, twins in before:
                if not member.saved and prefix + member.key in arrays:
                    member.checked(arrays[prefix + member.key])
                    member.live = True
                for twin in () if self.built else member.differing_twins(prefix, arrays):
                    apart = Decision("parameter", f"the loaded weights set it apart from {member.key}")
                    self._own[twin] = Member(twins[twin].of(member.value).copy(), twin, apart)
                    self._own[twin].trainable, self._own[twin].frozen = member.trainable, member.frozen
                    del member.twins[twin]
            yield
        except BaseException:
            self._own = {member.key: member for member, _, _ in before}
            for member, live, twins in before:
                member.live, member.twins = live, twins
            raise


def _chosen(role: Role, patterns: Patterns, decisions: Mapping[str, Decision]) -> list[tuple[str, str]]:
    """Each name with its pattern. A wildcard passes over what cannot sensibly take the role."""
    argument = "parameters" if role == "parameter" else role
    unfit: Collection[str] = (SHAPES_THE_GRAPH.reason, STATISTIC.reason)
    found = []
    for pattern in patterns if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]:
        if not isinstance(pattern, str):
            raise DTypeError(f"got {type(pattern).__name__} in {argument}, expected patterns as strings")
        names = [name for name in decisions if matches(name, pattern)]
        if not names:
            raise ArgumentError(
                f"{argument}: {pattern!r} matches nothing; the names are {', '.join([*decisions][:5])}..."
            )
        if pattern in names and decisions[pattern].reason == SHAPES_THE_GRAPH.reason:
            raise ArgumentError(f"{argument}: {pattern!r} shapes the graph, so it must stay a constant")
        found += [(name, pattern) for name in names if name == pattern or decisions[name].reason not in unfit]
    return found
