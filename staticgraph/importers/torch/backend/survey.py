"""Finding out which nodes of Dynamo's graph we can run, by lowering and converting them all once.

Where a node fails, its results are made up from Dynamo's fakes, and the survey goes on.
"""

from __future__ import annotations

import bisect
import inspect
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from staticgraph.errors import ArgumentError
from staticgraph.importers.torch.capture.lowering import Lowering, cause_of
from staticgraph.importers.torch.convert import Converter, packed
from staticgraph.importers.torch.places import Names
from staticgraph.importers.torch.tape import Layout, Node, Own, example_of, leaves, mapped
from staticgraph.importers.torch.tensors import checked_dtype, dtype_of
from staticgraph.ir.dtypes import FLOAT32, TRAITS
from staticgraph.ops.fourier import Complex
from staticgraph.runtime import placeholders

# Between these, PyTorch is in another mode. Such a region runs on one side whole.
_ENTERS = re.compile(r"_?enter_(autocast|dual_level|inference_mode)|_\w+_increment_nesting")
_EXITS = re.compile(r"_?exit_(autocast|dual_level|inference_mode)|_\w+_decrement_nesting")
_SPEAK_TO_AUTOGRAD = ("grad", "backward", "retain_grad", "register_hook", "_enter_inference_mode")
_EMBEDDINGS = (torch.nn.functional.embedding, torch.nn.functional.embedding_bag)


def name_of(node: fx.Node) -> str:
    target = getattr(node.target, "overloadpacket", node.target)
    return str(getattr(target, "__name__", target))


def example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [x for x in leaves(value) if isinstance(x, torch.Tensor)]


def is_setting(node: fx.Node) -> bool:
    """A call that only changes a setting of PyTorch, such as whether it records gradients."""
    return node.op == "call_function" and not node.users and not node.all_input_nodes and not tensors_in(example(node))


def regions(nodes: Sequence[fx.Node]) -> Iterator[list[fx.Node]]:
    """Most are a single node."""
    region, depth = [], 0
    for node in nodes:
        region.append(node)
        depth += bool(_ENTERS.fullmatch(name_of(node))) - bool(_EXITS.fullmatch(name_of(node)))
        if not depth:
            yield region
            region = []
    if region:
        raise ArgumentError(f"{name_of(region[0])} has no end in the graph")


def _check(node: fx.Node) -> None:
    """For what would be lowered without an error, but not as PyTorch runs it."""
    for x in tensors_in([example(own) for own in (node, *node.all_input_nodes)]):
        if not x.is_complex() or x.device.type != "cpu":
            checked_dtype(x, "a value")
    if name_of(node) in _SPEAK_TO_AUTOGRAD:
        raise ArgumentError("it speaks to autograd")
    if name_of(node) == "item" and not getattr(node.args[0].meta.get("grapharg"), "pass_arg_as_tensor", False):
        raise ArgumentError("Python reads a value")
    options = node.kwargs
    if node.target in _EMBEDDINGS:
        options = inspect.signature(node.target).bind(*node.args, **node.kwargs).arguments
    if (options.get("sparse") or options.get("sparse_grad")) and example(node).requires_grad:
        raise ArgumentError("its gradient is sparse")


class Values(dict[fx.Node, Any]):
    def __init__(self, missing: Callable[[fx.Node], Any]) -> None:
        self._missing = missing

    def __missing__(self, node: fx.Node) -> Any:
        self[node] = self._missing(node)
        return self[node]


class _Trial(Converter):
    """It notes where a conversion fails, and goes on."""

    failures: dict[Node, str]

    def _convert_or_refuse(self, node: Node) -> Any:
        try:
            return self._made_up(node.layout) if node.op in (Own.INPUT, Own.PORT) else self._convert(node)
        except Exception as error:
            self.failures[node] = cause_of(error)
            return self._made_up(node.layout)

    def _made_up(self, layout: Any) -> Any:
        if isinstance(layout, list):
            return [*map(self._made_up, layout)]
        if not isinstance(layout, Layout):
            return placeholders.input("", (), "int64")
        dtype = layout.dtype.to_real()
        is_known = str(dtype).removeprefix("torch.") in map(str, TRAITS)
        x = placeholders.input("", [*map(example_of, layout.shape)], dtype_of(dtype) if is_known else FLOAT32)
        return packed(Complex(x, x)) if layout.dtype.is_complex else x


class Survey:
    def __init__(self, module: fx.GraphModule, examples: Mapping[fx.Node, Any], fake_mode: Any, names: Names) -> None:
        self.lowering, self.values = Lowering(fake_mode, names), Values(self._made_up)
        self.refused: dict[fx.Node, str] = {}  # With the reason.
        self.aliases: set[fx.Node] = set()  # They compute nothing: views, sizes and settings.
        self.records_gradients: dict[fx.Node, bool] = {}
        self.regions = [*regions([node for node in module.graph.nodes if node not in examples and node.op != "output"])]
        self._starts: dict[fx.Node, int] = {}  # The tape's nodes for each have higher numbers.
        for node, x in examples.items():
            self.values[node] = self.lowering.take(node, x)
        with self.lowering.active():
            for region in self.regions:
                self._lower(region)
            users = [module.graph.output_node(), *self.refused]
            used = [self.values[x] for user in users for x in user.all_input_nodes if x not in self.refused]
            tape = self.lowering.tape(self.lowering.recorder.read(tensors_in(used)))
        shape_env = fake_mode.shape_env
        sizes = {symbol: int(size) for symbol, size in shape_env.backed_var_to_val.items() if symbol.is_integer}
        sizes |= dict.fromkeys(tape.structural - sizes.keys() - tape.scalars.keys(), 2)
        trial = _Trial(tape, sizes, {})
        trial.failures = {}
        trial([tape.outputs, tape.effects, list(tape.written.values())])
        nodes, starts = list(self._starts), list(self._starts.values())
        for failed, why in trial.failures.items():
            self.refused.setdefault(nodes[bisect.bisect_left(starts, failed.number) - 1], why)

    def _made_up(self, node: fx.Node) -> Any:
        def port(x: Any) -> Any:
            if isinstance(x, torch.Tensor):
                x = self.lowering.fake_like(x)
                recorder.define(x, recorder.emit(Own.PORT, (), Layout.of(x)))
            return x

        recorder = self.lowering.recorder
        return mapped(port, example(node))

    def _lower(self, region: list[fx.Node]) -> None:
        unclosed, skipped, has_failed = 0, 0, False
        for node in region:
            self.records_gradients[node], self._starts[node] = torch.is_grad_enabled(), self.lowering.recorder.latest
            enters, exits = (bool(pattern.fullmatch(name_of(node))) for pattern in (_ENTERS, _EXITS))
            if has_failed and not (exits and not skipped) and not switches_gradients(node):
                skipped += enters - exits
                continue
            try:
                self._lower_one(node, is_wrapped=unclosed > 0 and "autocast" not in name_of(region[0]))
                unclosed += enters - exits
            except Exception as error:
                self.refused[node], has_failed, skipped = cause_of(error), True, int(enters)

    def _lower_one(self, node: fx.Node, is_wrapped: bool) -> None:
        recorder, computed = self.lowering.recorder, self.lowering.recorder.computed
        source = node.args[0] if node.target is operator.getitem else None
        if source in self.refused and not isinstance(example(source), torch.Tensor):
            return
        _check(node)
        value = self.values[node] = run_node(self.lowering, node, self.values)
        operands = {id(self.values[x]): x for x in node.all_input_nodes}
        if source is not None and not isinstance(self.values[source], torch.Tensor):
            is_alias = source in self.aliases
        elif is_wrapped or changes_mode(node) or isinstance(node.target, torch._ops.HigherOrderOperator):
            is_alias = switches_gradients(node)
        else:
            memories = {recorder.alias(x).memory for x in tensors_in([*map(self.values.get, operands.values())])}
            is_alias = computed == recorder.computed and all(
                recorder.alias(x).memory in memories for x in tensors_in(value)
            )
            if any(x.is_complex() for x in tensors_in([*map(example, operands.values())])) and tensors_in(value):
                is_alias = False  # PyTorch could not take this view again, since it does not get the complex value.
            if not is_alias and isinstance(value, torch.Tensor) and id(value) in operands:
                node.replace_all_uses_with(operands[id(value)])  # It works in place, so one node stands for the tensor.
        if is_alias:
            self.aliases.add(node)


def switches_gradients(node: fx.Node) -> bool:
    return node.target is torch._C._set_grad_enabled


def changes_mode(node: fx.Node) -> bool:
    return any(pattern.fullmatch(name_of(node)) for pattern in (_ENTERS, _EXITS))


def run_node(lowering: Lowering, node: fx.Node, values: Values) -> Any:
    """Other settings change no value of ours, and would outlast the trace."""
    is_skipped = is_setting(node) and not switches_gradients(node) and not changes_mode(node)
    return None if is_skipped else lowering.value(node, values)
