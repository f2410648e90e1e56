"""Tracing Python with ``torch.export``, down to the operators of the table."""

from __future__ import annotations

import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.export.graph_signature import InputKind
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _pytree as tree

from staticgraph.errors import ArgumentError, Error
from staticgraph.importers.torch.detaching import mark_stopped_gradients
from staticgraph.importers.torch.operators import CONVERTERS, name_of
from staticgraph.importers.torch.operators.recurrent import keep_whole
from staticgraph.importers.torch.places import line_of_error, noting_the_line
from staticgraph.importers.torch.sizes import DEPENDS_ON_DATA, Guards
from staticgraph.importers.torch.watching import refuse_hooks, watching_python

DECOMPOSITION_ROUNDS = 3


@dataclass
class Nest:
    """The form of a tree of tensors, with its other leaves."""

    others: dict[int, Any]
    form: tree.TreeSpec

    @staticmethod
    def split(value: Any) -> tuple[list[torch.Tensor], Nest]:
        leaves, form = tree.tree_flatten(value)
        others = {place: leaf for place, leaf in enumerate(leaves) if not isinstance(leaf, torch.Tensor)}
        return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)], Nest(others, form)

    def filled(self, tensors: Sequence[Any]) -> Any:
        rest = iter(tensors)
        return self.form.unflatten(
            [self.others[i] if i in self.others else next(rest) for i in range(self.form.num_leaves)]
        )


@dataclass
class Trace:
    program: torch.export.ExportedProgram
    stored: dict[str, torch.Tensor]  # The user's own tensors, by the name that the program has for each.
    results: Nest
    guards: Guards


class _Interception(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == torch.Tensor.data.__get__:
            return args[0].detach()
        if func in (torch.Tensor.register_hook, torch.Tensor.backward, torch.autograd.grad):
            raise ArgumentError(
                f"{func.__name__} cannot be traced; import the model with sg.from_torch and use sg.grad"
            )
        with noting_the_line():
            return keep_whole(func, args) or func(*args, **kwargs or {})


def _refuse_function(cls: type, *args: Any, **kwargs: Any) -> None:
    raise ArgumentError(
        f"the backward of the autograd.Function {cls.__name__} cannot be traced; write it with plain operators and "
        "detach(), and use memory_limit in place of checkpointing"
    )


def _streams() -> tuple[Any, ...]:
    own = np.random.get_state(legacy=False)["state"]
    return random.getstate(), {key: np.asarray(value).tolist() for key, value in own.items()}


@contextmanager
def _faithful() -> Iterator[None]:
    """Refuses what a trace would silently leave out."""
    streams = _streams()
    with (
        _Interception(),
        mock.patch.object(torch.autograd.Function, "apply", classmethod(_refuse_function)),
        # It reads the mask's values, for a hint that changes no result.
        mock.patch("torch.nn.modules.transformer._detect_is_causal_mask", lambda _, given=None, *rest: given is True),
        mock.patch.object(torch.distributions.Distribution, "_validate_args", False),  # It branches on their values.
    ):
        yield
    if streams != _streams():
        raise ArgumentError("Python's or NumPy's random numbers would be drawn only once; use torch.rand")


class _Root(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, run: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.run = model, run

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.run(self.model, tensors)


def _decomposed(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """To core ATen, except for what the table has whole; and further, where it lacks an operator."""
    table = {op: rule for op, rule in torch.export.default_decompositions().items() if name_of(op) not in CONVERTERS}
    for _ in range(DECOMPOSITION_ROUNDS):
        program, known = program.run_decompositions(table), torch._decomp.decomposition_table
        missing = {node.target for node in program.graph.nodes if name_of(node.target) not in CONVERTERS}
        if not (further := {op: known[op] for op in missing if op in known and op not in table}):
            break
        table |= further
    return program


def capture(
    model: torch.nn.Module,
    function: Callable[..., Any],
    arguments: Nest,
    tensors: Sequence[torch.Tensor],
    free: Sequence[Any],
) -> Trace:
    """``function(model, *args, **kwargs)``. ``free`` has the dynamic shape of each tensor."""
    refuse_hooks(model)
    results: list[Nest] = []

    def run(model: torch.nn.Module, fakes: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        args, kwargs = arguments.filled(fakes)
        try:
            with watching_python(model, function), _faithful():
                outputs, nest = Nest.split(function(model, *args, **kwargs))
        except GuardOnDataDependentSymNode as error:  # For this one, PyTorch would print the whole graph so far.
            raise ArgumentError(DEPENDS_ON_DATA).with_traceback(error.__traceback__) from error
        results.append(nest)
        return outputs

    root, examples = _Root(model, run), tuple(x.detach().clone(memory_format=torch.contiguous_format) for x in tensors)
    try:
        with torch.enable_grad(), torch.fx.traceback.preserve_node_meta(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"torch\.|copyreg|contextlib")
            program = torch.export.export(root, examples, dynamic_shapes=(tuple(free),) if any(free) else None)
            nodes = dict(
                zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
            )
            mark_stopped_gradients(
                program.graph_module, {x for x, spec in nodes.items() if spec.kind is InputKind.BUFFER}
            )
            program = _decomposed(program)
    except Exception as error:
        said = str(error).strip().partition("\n")[0]
        is_data = "DataDependent" in type(error).__name__ or "data-dependent" in said
        why = said if isinstance(error, Error) else DEPENDS_ON_DATA if is_data else f"{type(error).__name__}: {said}"
        raise ArgumentError(f"cannot trace {line_of_error(error)}: {why}") from error
    own = dict([*root.named_parameters(remove_duplicate=False), *root.named_buffers(remove_duplicate=False)])
    specs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    fakes = [node.meta["val"] for node, spec in specs if spec.kind is InputKind.USER_INPUT]
    return Trace(program, dict(program.constants) | own, results[-1], Guards(fakes, examples))
