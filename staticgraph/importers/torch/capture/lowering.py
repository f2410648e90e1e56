"""From Dynamo's graph to a tape. Its nodes are run under the recorder, but for those that speak to autograd."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch.autograd_function import autograd_function_apply
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from staticgraph.errors import ArgumentError, Error
from staticgraph.importers.torch.capture import stand_ins
from staticgraph.importers.torch.capture.aliasing import Memory
from staticgraph.importers.torch.capture.recording import Recorder
from staticgraph.importers.torch.places import DEPENDS_ON_DATA, Names, refusal
from staticgraph.importers.torch.tape import SYMBOLIC, Backward, Layout, Node, Output, Own, Tape, leaves, symbols_in

# Below autograd, these would give values without derivatives.
_TRANSFORMS = ("_grad_increment_nesting", "_jvp_increment_nesting", "_enter_dual_level", "enter_dual_level")


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _refuse_complex(values: Sequence[Any], what: str) -> None:
    if any(isinstance(x, torch.Tensor) and x.is_complex() for x in values):
        raise ArgumentError(f"{what}; take its abs(), real, imag or view_as_real first")


class Lowering:
    """It ``take``s the inputs, runs nodes while it is ``active``, and then gives the ``tape``."""

    def __init__(self, fake_mode: Any, names: Names) -> None:
        self.recorder, self._fake_mode, self._names = Recorder(fake_mode.shape_env), fake_mode, names
        self.inputs: dict[int, Node] = {}  # By the id of the fake.
        self.fakes: dict[Node, Any] = {}  # Of all inputs, in order.
        self._memories: dict[Node, Memory] = {}

    def take(self, source: fx.Node, example: Any) -> Any:
        recorder, place = self.recorder, len(self.fakes)
        recorder.origin = self._names.origin(source)
        if isinstance(example, torch.Tensor):
            fake = self.fake_like(example)
            node = self.inputs[id(fake)] = recorder.emit(Own.INPUT, (place,), Layout.of(fake))
            recorder.define(fake, node)
            recorder.structural.append(node.layout.shape)
            self._memories[node] = recorder.alias(fake).memory
            if example.requires_grad:
                recorder.alias(fake).requiring_grad(True)
        else:
            fake = source.meta["example_value"]
            node = recorder.emit(Own.INPUT, (place,), fake)
            recorder.scalars.append((fake, node))
        self.fakes[node] = fake
        return fake

    def fake_like(self, x: torch.Tensor) -> torch.Tensor:
        if not isinstance(x, FakeTensor):
            return self._fake_mode.from_tensor(x).detach()
        with self._fake_mode:  # Dynamo's own belong to another mode.
            return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with (
            torch._C._AutoDispatchBelowAutograd(),
            torch.set_grad_enabled(torch.is_grad_enabled()),
            self._fake_mode.shape_env.ignore_fresh_unbacked_symbols(),
            enable_python_dispatcher(),
            self._fake_mode,
        ):
            yield

    def run(self, module: fx.GraphModule, args: Sequence[Any]) -> Any:
        values: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), args, strict=True))
        for node in module.graph.nodes:
            if node.op not in ("placeholder", "output"):
                values[node] = self.value(node, values)
        return fx.node.map_arg(module.graph.output_node().args[0], values.__getitem__)

    def value(self, node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
        if node.op == "get_attr":
            return operator.attrgetter(node.target)(node.graph.owning_module)
        self.recorder.origin = self._names.origin(node)
        return self._call(node, *fx.node.map_arg((node.args, node.kwargs), values.__getitem__))

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        if node.target in _HANDLERS:
            return _HANDLERS[node.target](self, node, *args, **kwargs)
        if str(node.target).startswith("profiler."):
            return None
        name = getattr(node.target, "__name__", node.target)
        if isinstance(node.target, torch._ops.HigherOrderOperator) or name in _TRANSFORMS or node.op == "call_module":
            raise ArgumentError(f"{name} is not supported")
        with self.recorder:
            if node.op == "call_method":
                return getattr(args[0], node.target)(*args[1:], **kwargs)
            return node.target(*args, **kwargs)

    def _item(self, node: fx.Node, x: torch.Tensor) -> Any:
        return self.recorder.item(x, node.meta["example_value"])

    def _detach_in_place(self, node: fx.Node, x: torch.Tensor) -> torch.Tensor:
        self.recorder.bind(x, self.recorder.alias(x).detached())
        return x

    def _set_requires_grad(self, node: fx.Node, x: torch.Tensor, requires: bool) -> None:
        self.recorder.bind(x, self.recorder.alias(x).requiring_grad(requires))

    def _set_data(self, node: fx.Node, x: torch.Tensor, data: torch.Tensor) -> None:
        self.recorder.read(data)
        self.recorder.bind(x, self.recorder.alias(x).with_data(self.recorder.alias(data)))
        x.data = data  # For its strides and offset.

    def _grad(
        self,
        node: fx.Node,
        outputs: Any,
        inputs: Any,
        grad_outputs: Any = None,
        retain_graph: Any = None,
        create_graph: bool = False,
        **options: Any,
    ) -> tuple[Any, ...]:
        if options.get("is_grads_batched"):
            raise ArgumentError("autograd.grad with is_grads_batched is not supported")
        recorder, ys, xs = self.recorder, _listed(outputs), _listed(inputs)
        seeds = recorder.read(_listed(grad_outputs)) if grad_outputs is not None else [None] * len(ys)
        args = recorder.read(ys), [recorder.alias(x).history() for x in xs], seeds
        # Dynamo has run PyTorch's own autograd, which tells a gradient of zero from none at all.
        pairs = zip(xs, node.meta["example_value"], strict=True)
        results = [None if known is None else torch.empty_like(x) for x, known in pairs]
        layouts = [None if result is None else Layout.of(result) for result in results]
        recorder.define_all(results, recorder.emit(Own.GRAD, args, layouts), tracked=create_graph)
        return tuple(results)

    def _update(
        self, node: fx.Node, group: int, weights: Sequence[Any], gradients: Sequence[Any], assigned: dict[str, Any]
    ) -> None:
        recorder = self.recorder
        if not all(id(weight) in self.inputs for weight in weights):
            raise ArgumentError("an optimizer's parameter is made inside the function")
        places = [self.inputs[id(weight)].args[0] for weight in weights]
        args = node.meta["optimizer"], group, places, *recorder.read([weights, gradients, assigned])
        update = recorder.emit(Own.UPDATE, args, [Layout.of(weight) for weight in weights])
        recorder.effects.append(update)
        for index, weight in enumerate(weights):
            recorder.alias(weight).write(recorder.emit(Own.RESULT, (update, index), Layout.of(weight)), tracked=False)

    def _checkpoint(self, node: fx.Node, body: fx.GraphModule, *args: Any, **options: Any) -> Any:
        """The plan decides what to compute again, by ``memory_limit``."""
        memories = [self.recorder.alias(x).memory for x in args if isinstance(x, torch.Tensor)]
        before = [memory.value for memory in memories]
        results = self.run(body, args)
        if before != [memory.value for memory in memories]:
            raise ArgumentError("a checkpointed function changes a tensor, which PyTorch would do twice")
        return results

    def _custom(
        self, node: fx.Node, forward: fx.GraphModule, backward: fx.GraphModule, *args: Any, **notes: Any
    ) -> Any:
        """An ``autograd.Function``."""
        recorder, origin = self.recorder, self.recorder.origin
        _refuse_complex(args, "an autograd.Function takes a complex value")
        places = [place for place, x in enumerate(args) if isinstance(x, torch.Tensor) and x.is_floating_point()]
        operands = recorder.read([args[place] for place in places])
        with torch.no_grad():
            outputs, saved = self.run(forward, args)
        ys = _listed(outputs)
        _refuse_complex(ys, "an autograd.Function gives a complex value")
        skipped = notes["non_differentiable_idx"]
        is_float = [isinstance(y, torch.Tensor) and y.is_floating_point() for y in ys]
        moving = [y for place, y in enumerate(ys) if is_float[place] and place not in skipped]
        plan = Backward([], {}, [])

        def port(like: torch.Tensor) -> tuple[torch.Tensor, Node]:
            fake = torch.empty_like(like)
            recorder.define(fake, recorder.emit(Own.PORT, (), Layout.of(fake)))
            return fake, recorder.read(fake)

        given = []
        for y in ys:
            if any(y is own for own in moving):
                fake, seed = port(y)
                plan.seeds.append(seed)
            else:
                with recorder:
                    fake = torch.zeros_like(y) if isinstance(y, torch.Tensor) else None
            given.append(fake)
        for x in saved:
            fake = x
            if isinstance(x, torch.Tensor):
                fake, inner = port(x)
                plan.saved[inner] = next((place for place, y in enumerate(moving) if y is x), recorder.read(x))
            given.append(fake)
        with torch.enable_grad():  # For a second derivative.
            gradients = _listed(self.run(backward, given))
        plan.gradients = recorder.read([gradients[place] for place in places])
        recorder.origin = origin
        kept = [source for source in plan.saved.values() if isinstance(source, Node)]
        custom = recorder.emit(Own.CUSTOM, (recorder.read(moving), operands, kept, plan), list(map(Layout.of, moving)))
        for index, y in enumerate(moving):
            recorder.bind(y, recorder.alias(y).with_history(recorder.emit(Own.RESULT, (custom, index), Layout.of(y))))
        return outputs

    def output(self, x: Any, known: Any) -> Any:
        """``known`` is Dynamo's fake of it."""
        if not isinstance(x, torch.Tensor):
            return x
        _refuse_complex([x], "a complex value leaves the function")
        alias = self.recorder.alias(x)
        memory = alias.memory.first if alias.memory.first.op is Own.INPUT else alias.memory.value
        if memory.layout.dtype.is_complex:  # Its parts do not lie as PyTorch's do.
            return Output(alias.read(), alias.read(), None, known.requires_grad, known.grad_fn is None)
        view = None if alias.is_whole else Layout.of(x)._replace(offset=x.storage_offset() - memory.layout.offset)
        return Output(alias.read(), memory, view, known.requires_grad, known.grad_fn is None)

    def tape(self, outputs: list[Any]) -> Tape:
        recorder, memories = self.recorder, self._memories
        tensors = {node: self.fakes[node] for node in memories}
        moved = {
            node: self.output(x, x)
            for node, x in tensors.items()
            if recorder.alias(x).memory is not memories[node] or not recorder.alias(x).is_whole
        }
        sizes = {size.node.expr for x in tensors.values() for size in leaves(x.shape) if isinstance(size, SYMBOLIC)}
        scalars = {x.node.expr: node for x, node in reversed(recorder.scalars) if isinstance(x, SYMBOLIC)}
        return Tape(
            list(self.fakes),
            outputs,
            written={node: memory.value for node, memory in memories.items() if memory.value is not node},
            moved=moved,
            effects=recorder.effects,
            scalars={symbol: node for symbol, node in scalars.items() if symbol.is_Symbol and symbol not in sizes},
            structural=symbols_in(recorder.structural),
            last_read={node: memory.last_read for node, memory in memories.items()},
            first_write={node: memory.first_write for node, memory in memories.items()},
        )


_HANDLERS: dict[Any, Callable[..., Any]] = {
    "item": Lowering._item,
    "detach_": Lowering._detach_in_place,
    torch._C._autograd._get_data_attr: lambda lowering, node, x: lowering.recorder.detach(x),
    stand_ins.set_requires_grad: Lowering._set_requires_grad,
    stand_ins.set_data: Lowering._set_data,
    stand_ins.update: Lowering._update,
    torch.autograd.grad: Lowering._grad,
    torch.ops.higher_order.tag_activation_checkpoint: Lowering._checkpoint,
    autograd_function_apply: Lowering._custom,
}


def cause_of(error: Exception) -> str:
    if isinstance(error, GuardOnDataDependentSymNode):
        return DEPENDS_ON_DATA
    first_line = str(error).strip().partition("\n")[0]
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {first_line}"


def lower(module: fx.GraphModule, examples: Sequence[Any], fake_mode: Any, names: Names) -> Tape:
    lowering = Lowering(fake_mode, names)
    fakes = list(map(lowering.take, module.graph.find_nodes(op="placeholder"), examples))
    known = [getattr(x, "meta", {}).get("example_value") for x in module.graph.output_node().args[0]]
    try:
        with lowering.active():
            return lowering.tape(list(map(lowering.output, lowering.run(module, fakes), known)))
    except Exception as error:
        raise refusal(lowering.recorder.origin, cause_of(error)) from error
