"""Recording ATen's operators on a tape, while PyTorch runs them on fake tensors.

The recorder stands below autograd, where operators such as ``linear`` and attention are still whole. It keeps those
that have a converter, and has PyTorch decompose the others. An operator that writes becomes its pure form and a write.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from staticgraph.errors import ArgumentError
from staticgraph.importers.torch.capture.aliasing import Alias, View
from staticgraph.importers.torch.operators import COMPLEX_CONVERTERS, CONVERTERS, name_of
from staticgraph.importers.torch.operators.rewrites import REWRITES, for_each
from staticgraph.importers.torch.operators.table import MAKE_COMPLEX
from staticgraph.importers.torch.tape import SYMBOLIC, Layout, Node, Own, leaves, mapped, symbols_in
from staticgraph.ir.origin import current_origin

aten = torch.ops.aten
UNSUPPORTED = "this operator is not supported; write it with others"
# The last two only with ``check_errors``.
RAISE_FOR_A_MATRIX = (
    "cholesky",
    "linalg_cholesky",
    "linalg_inv",
    "linalg_solve",
    "linalg_cholesky_ex",
    "linalg_inv_ex",
)


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    return {**torch._decomp.decomposition_table, **torch.export.default_decompositions().materialize()}


def _is_written(argument: Any) -> bool:
    return argument.alias_info is not None and argument.alias_info.is_write


@functools.cache
def _pure_form(op: Any) -> Any:
    """``add`` for ``add_`` and for ``add`` with ``out=``. None if there is none."""

    def operands(own: Any) -> list[str]:
        return [str(argument.type) for argument in own._schema.arguments if not argument.is_out]

    stem = op._opname.removesuffix("_")
    packets = [getattr(aten, name) for name in (stem, f"{stem}_functional") if hasattr(aten, name)]
    forms = (getattr(packet, overload) for packet in packets for overload in packet.overloads())
    return next((form for form in forms if not form._schema.is_mutable and operands(form) == operands(op)), None)


def _by_position(op: Any, args: Any, kwargs: Any) -> list[Any]:
    rest = op._schema.arguments[len(args) :]
    return [*args, *(kwargs.get(argument.name, argument.default_value) for argument in rest)]


def _is_kept_for_complex(name: str, args: Any) -> bool:
    if name not in COMPLEX_CONVERTERS:
        return False
    return name in MAKE_COMPLEX or any(isinstance(x, torch.Tensor) and x.is_complex() for x in leaves(args))


def _check_matrix(name: str, result: torch.Tensor, operands: list[Any]) -> None:
    """Where PyTorch raises an error, our solvers give NaN."""
    failed = result.detach().isnan().any()
    for x in operands:
        if isinstance(x, torch.Tensor):
            failed = failed & x.detach().isfinite().all()
    torch._assert_async(~failed, f"{name}: the check that the matrix can be factored")


def _layouts(result: Any) -> Any:
    return mapped(lambda x: Layout.of(x) if isinstance(x, torch.Tensor) else x, result)


class Recorder(TorchDispatchMode):
    def __init__(self, shape_env: Any) -> None:
        super().__init__()
        self.shape_env, self.origin = shape_env, current_origin()
        self.effects: list[Node] = []
        self.scalars: list[tuple[Any, Node]] = []  # Symbolic numbers, and the nodes that they were read from.
        self.structural: list[Any] = []
        self._aliases: dict[int, tuple[Alias, torch.Tensor]] = {}  # The tensor is kept, so that its id stays its own.
        self.computed = 0  # How many operators it has met that are no views.
        self._nonzero: dict[Node, Node] = {}
        self.latest = -1  # The number of the last node.

    def emit(self, op: Any, args: tuple[Any, ...], layout: Any) -> Node:
        node = Node(op, args, layout, self.origin)
        self.latest = node.number
        return node

    def alias(self, x: torch.Tensor) -> Alias:
        if id(x) not in self._aliases:
            raise ArgumentError("a tensor that Dynamo has not seen is used")
        return self._aliases[id(x)][0]

    def bind(self, x: torch.Tensor, alias: Alias) -> None:
        self._aliases[id(x)] = alias, x

    def define(self, x: torch.Tensor, node: Node, tracked: bool = True) -> None:
        self.bind(x, Alias.of(self.emit, node, tracked))

    def read(self, value: Any) -> Any:
        """With a node in place of each tensor."""

        def node_of(x: Any) -> Any:
            if not isinstance(x, torch.Tensor):
                return x
            self.alias(x).memory.last_read = self.latest
            return self.alias(x).read()

        return mapped(node_of, value)

    def define_all(self, results: Any, node: Node, tracked: bool) -> None:
        for index, result in enumerate(results):
            if result is not None:
                self.define(result, self.emit(Own.RESULT, (node, index), node.layout[index]), tracked)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(op), kwargs or {}
        if name in _SPECIAL:
            return _SPECIAL[name](self, *_by_position(op, args, kwargs))
        if op.namespace == "prim" or name.startswith(("sym_", "is_")):  # Questions about a tensor's layout.
            return op(*args, **kwargs)
        if any(isinstance(x, torch.Generator) for x in (*args, *kwargs.values())):
            raise ArgumentError(f"{name}: a generator of your own is not supported; leave it to PyTorch's default one")
        if name.startswith("_foreach_"):
            return self._again(for_each, op, *args, **kwargs)
        if name in REWRITES:
            rewritten = self._again(REWRITES[name], *_by_position(op, args, kwargs))
            if rewritten is not NotImplemented:
                return rewritten
        if op._schema.is_mutable and _pure_form(op) is not None:
            return self._write(op, args, kwargs)
        if name in CONVERTERS or _is_kept_for_complex(name, args):
            return self._record(op, args, kwargs)
        result = self._again(_decompositions().get(op, op.decompose), *args, **kwargs)
        if result is NotImplemented:
            result = self._again(op.decompose, *args, **kwargs)
        if result is NotImplemented:
            raise ArgumentError(f"{name}: {UNSUPPORTED}")
        return result

    def _again(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self:
            return function(*args, **kwargs)

    def _record(self, op: Any, args: Any, kwargs: Any) -> Any:
        # A fake convolution asks which library would run it, and would make the batch size a condition of the trace.
        with self.shape_env.suppress_guards() if name_of(op) == "convolution" else contextlib.nullcontext():
            operands, result = _by_position(op, args, kwargs), op(*args, **kwargs)
        layout, is_several = _layouts(result), isinstance(result, list | tuple)
        self.structural += [own.shape for own in (layout if is_several else [layout]) if own is not None]
        if name_of(op) != "select.int":  # Its index may be a tensor.
            pairs = zip(op._schema.arguments, operands, strict=True)
            self.structural += [x for argument, x in pairs if "int" in str(argument.type) and symbols_in(x)]
        if op.is_view:
            base = self.alias(args[0]) if torch.is_grad_enabled() else self.alias(args[0]).detached()
            for index, part in enumerate(result) if is_several else [(None, result)]:
                self.bind(part, base.viewed(View(op, tuple(operands[1:]), layout, index)))
            return result
        self.computed += 1
        node = self.emit(op, tuple(self.read(operands)), layout)
        inputs = list(leaves(operands))
        result = mapped(lambda y: aten.clone.default(y) if any(y is x for x in inputs if y is not None) else y, result)
        if is_several:
            self.define_all(result, node, torch.is_grad_enabled())
        else:
            self.define(result, node, torch.is_grad_enabled())
        if name_of(op) in RAISE_FOR_A_MATRIX and (not is_several or operands[-1]):
            self._again(_check_matrix, name_of(op), result[0] if is_several else result, operands)
        return result

    def _write(self, op: Any, args: Any, kwargs: Any) -> Any:
        outs = [argument.name for argument in op._schema.arguments if argument.is_out]
        operands = {key: value for key, value in kwargs.items() if key not in outs}
        targets = [kwargs[name] for name in outs] or [args[0]]
        pure = _pure_form(op)
        if sum(map(_is_written, op._schema.arguments)) != len(targets) or name_of(pure).startswith(("set", "resize")):
            raise ArgumentError(f"{name_of(op)}: {UNSUPPORTED}")
        made = self._again(pure, *args, **operands)
        for target, new in zip(targets, leaves(made), strict=True):
            if torch.Tag.inplace_view in op.tags:
                self.bind(target, self.alias(new))
            else:
                self.overwrite(target, new)
        return op(*args, **kwargs)  # For what the fakes know: their layouts, and the values of constants.

    def overwrite(self, target: torch.Tensor, new: torch.Tensor) -> None:
        if tuple(target.shape) != tuple(new.shape):
            raise ArgumentError("an operator that resizes its out= tensor is not supported")
        in_its_layout = self.emit(aten.alias.default, (self.read(new),), Layout.of(target))
        self.alias(target).write(in_its_layout, torch.is_grad_enabled())

    def detach(self, x: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = aten.detach.default(x)
        self.bind(y, self.alias(x).detached())
        return y

    def _constant(self, x: torch.Tensor) -> torch.Tensor:
        if id(x) in self._aliases:
            return x
        y: torch.Tensor = aten.lift_fresh.default(x)
        self.define(y, self.emit(Own.CONSTANT, (x,), Layout.of(y)))
        return y

    def item(self, x: torch.Tensor, number: Any = None) -> Any:
        """``number`` is the symbol that Dynamo has for it."""
        if number is None and x.constant is not None:
            return aten._local_scalar_dense.default(x)
        if number is None:
            kind = "float" if x.is_floating_point() else "bool" if x.dtype == torch.bool else "int"
            number = getattr(self.shape_env, f"create_unbacked_sym{kind}")()
        if isinstance(number, SYMBOLIC):
            self.scalars.append((number, self.read(x)))
        return number

    def _places_of(self, mask: torch.Tensor) -> torch.Tensor:
        """Tensors that one mask selects from get the same size."""
        node = self.read(mask)
        if node not in self._nonzero:
            self._nonzero[node] = self.emit(Own.NONZERO, (node,), Layout.of(aten.nonzero(aten.clone(mask))))
        layout = self._nonzero[node].layout
        places = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype)
        self.define(places, self._nonzero[node])
        return places

    def _check(self, condition: Any, message: str = "an assertion") -> None:
        if condition is not True:
            self.effects.append(self.emit(Own.CHECK, (self.read(condition), message), None))


_SPECIAL: dict[str, Callable[..., Any]] = {
    "detach": Recorder.detach,
    "lift_fresh": Recorder._constant,
    "_local_scalar_dense": Recorder.item,
    "nonzero": Recorder._places_of,
    "_assert_async": Recorder._check,
    "_assert_async.msg": Recorder._check,
    "_assert_scalar": Recorder._check,
    "_assert_tensor_metadata": lambda *args: None,
}
