"""Building the graph of a tape, node by node."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

import staticgraph.functions as F
from staticgraph.errors import ArgumentError, Error, ShapeError
from staticgraph.importers.torch.operators import COMPLEX_CONVERTERS, CONVERTERS, name_of
from staticgraph.importers.torch.operators.table import PRODUCTS, Call, in_dtype, require, working
from staticgraph.importers.torch.places import DEPENDS_ON_DATA, refusal
from staticgraph.importers.torch.sizes import NeedsNumbers, Sizes, scalar_of, value_of
from staticgraph.importers.torch.tape import SYMBOLIC, Backward, Layout, Node, Own, Tape, leaves, mapped, nodes_behind
from staticgraph.importers.torch.tensors import array_of, dtype_of
from staticgraph.ir.dtypes import BOOL, FLOAT32, INT32, INT64, is_float
from staticgraph.ir.origin import Layer, current_layer, inheriting
from staticgraph.ir.sizes import Shape, Size, differ
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import full
from staticgraph.ops.cast import Identity, cast, expect
from staticgraph.ops.formulas import WithGradient
from staticgraph.ops.fourier import Complex
from staticgraph.ops.indexing import CheckIndex
from staticgraph.ops.leaves import Iota, constant
from staticgraph.ops.shaping import reshape
from staticgraph.ops.slicing import split
from staticgraph.ops.widening import narrows
from staticgraph.passes.transforms.autodiff import pull_back

# Takes the arguments of Own.UPDATE.
Step = Callable[..., Sequence[Tensor]]


def _joined(xs: Sequence[Tensor]) -> Tensor:
    """One tensor, so that one rule gets the gradients of all."""
    widest = max((x.dtype for x in xs), key=lambda dtype: dtype.itemsize)
    return xs[0] if len(xs) == 1 else F.concat([reshape(cast(x, widest), (x.size,)) for x in xs], 0)


def _parted(whole: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    if len(like) == 1:
        return [whole]
    parts = split(whole, 0, [x.size for x in like])
    return [cast(reshape(part, x.shape), x.dtype) for part, x in zip(parts, like, strict=True)]


def _is_complex(x: Any) -> bool:
    layouts = (x.layout if isinstance(x.layout, list) else [x.layout]) if isinstance(x, Node) else []
    return isinstance(x, complex) or any(isinstance(own, Layout) and own.dtype.is_complex for own in layouts)


def packed(z: Complex) -> Tensor:
    """A scalar gets an axis for its parts to stand before."""
    return z.stacked() if z.real.ndim else z.each(lambda part: reshape(part, (1,))).stacked()


def _unpacked(x: Tensor, layout: Layout) -> Complex:
    return Complex.unstacked(x) if layout.shape else Complex.unstacked(x).each(lambda part: reshape(part, ()))


def _constant(x: torch.Tensor) -> Tensor | Complex:
    if x.is_complex():
        return Complex(*(constant(array_of(part, "a constant")) for part in (x.real, x.imag)))
    return constant(array_of(x, "a constant"))


def _unrounded(product: Tensor) -> Tensor:
    """Rounded first, it would swallow a small addend, such as LoRA's. Its gradient is rounded as PyTorch's is."""
    (wide,) = product.inputs
    return WithGradient("cast", lambda gy, y, x: cast(cast(gy, product.dtype), x.dtype))(wide, wide)


class Converter:
    """``values`` has a tensor for each input that is needed, and for the places that a mask selects."""

    def __init__(self, tape: Tape, sizes: Sizes, values: Mapping[Node, Any], step: Step | None = None) -> None:
        self._tape, self._sizes, self._values, self._step = tape, sizes, dict(values), step
        self._scalars = {symbol: node for symbol, node in tape.scalars.items() if symbol not in sizes}
        self._outer = current_layer.get()
        self._targets: set[Node] = set()

    def __call__(self, values: Iterable[Any]) -> Any:
        """The same nest, with tensors in place of nodes and numbers in place of symbols."""
        values = list(values)
        nodes = nodes_behind(values, self._scalars, self._values)
        self._targets.update(x for node in nodes if node.op is Own.GRAD for x in node.args[1])
        for node in nodes:
            self._values[node] = self._convert_or_refuse(node)
        return mapped(self._value, values)

    def _convert_or_refuse(self, node: Node) -> Any:
        path = ".".join(filter(None, (self._outer.path, node.origin.layer.path)))
        with inheriting(node.origin._replace(layer=Layer(path, self._outer.root))):
            try:
                return self._convert(node)
            except NeedsNumbers:
                raise
            except Error as error:
                why = str(error) if isinstance(node.op, Own) else f"{name_of(node.op)}: {error}"
                error.args = refusal(node.origin, why).args
                raise

    def shape(self, layout: Layout) -> Shape:
        return tuple(value_of(size, self._sizes) for size in layout.shape)

    def _value(self, x: Any) -> Any:
        if isinstance(x, Node):
            return self._values[x]
        if not isinstance(x, SYMBOLIC):
            return x
        symbols = x.node.expr.free_symbols
        if symbols <= self._sizes.keys() and (
            isinstance(x, torch.SymInt) or not any(isinstance(self._sizes[symbol], Size) for symbol in symbols)
        ):
            return value_of(x, self._sizes)
        return scalar_of(x, self._symbol_value)

    def _symbol_value(self, symbol: Any) -> Any:
        if symbol in self._sizes:
            return self._sizes[symbol]
        if symbol not in self._scalars:
            raise ShapeError(DEPENDS_ON_DATA)
        return reshape(self([self._scalars[symbol]])[0], ())

    def _convert(self, node: Node) -> Any:
        made = _OWN[node.op](self, node, *node.args) if isinstance(node.op, Own) else self._operator(node)
        if isinstance(made, Complex):
            made = [made]
        if isinstance(node.layout, list):
            made = [*(made if isinstance(made, list | tuple) else [made]), *[None] * len(node.layout)]
            return [self._fitted(y, layout) for y, layout in zip(made, node.layout, strict=False)]
        result = self._fitted(made[0] if isinstance(made, list | tuple) else made, node.layout)
        # A converter may hand back its operand, whose other uses must not count towards this one's gradient.
        return Identity()(result) if node in self._targets and result is not None else result

    def _fitted(self, result: Tensor | Complex | None, layout: Layout | None) -> Tensor | None:
        if isinstance(result, Complex):
            result = packed(result) if layout is not None and layout.dtype.is_complex else result.real
        if result is None or layout is None:
            return result
        shape = self.shape(layout)
        if layout.dtype.is_complex:
            shape = (*shape[:-1], 2, *(shape[-1:] or (1,)))
        if result.ndim != len(shape) or any(map(differ, result.shape, shape)):
            raise ShapeError(f"these arguments are not supported: they give {result.shape}, and in PyTorch {shape}")
        return cast(result, dtype_of(layout.dtype.to_real()))

    def _operator(self, node: Node) -> Any:
        layouts = node.layout if isinstance(node.layout, list) else [node.layout]
        dtype = dtype_of(layouts[0].dtype.to_real())

        def argument(x: Any) -> Any:
            value = self._value(x)
            if isinstance(x, Node) and _is_complex(x):
                return _unpacked(value, x.layout)
            if dtype == FLOAT32 and isinstance(x, Node) and name_of(x.op) in PRODUCTS and narrows(value):
                return _unrounded(value)
            is_scalar = isinstance(x, torch.SymFloat) and isinstance(value, Tensor)
            return cast(value, working(dtype)) if is_scalar and is_float(dtype) else value

        shapes = [() if layout is None else self.shape(layout) for layout in layouts]
        call = Call(shapes, dtype, mapped(lambda x: x.layout if isinstance(x, Node) else x, node.args))
        name, args = name_of(node.op), mapped(argument, node.args)
        if not any(map(_is_complex, (node, *leaves(node.args)))):
            require(name in CONVERTERS, "writing through this view")
            return CONVERTERS[name](call, *args)
        require(name in COMPLEX_CONVERTERS and (_is_complex(node) or dtype != BOOL), "this use of a complex value")
        return COMPLEX_CONVERTERS[name](call, *args)

    def _result(self, node: Node, several: Node, index: int) -> Tensor:
        result: Tensor | None = self._values[several][index]
        if result is None:
            raise ArgumentError(f"this result of {name_of(several.op)} is not supported")
        return result

    def _with_history(self, node: Node, value: Node, history: Node) -> Tensor:
        old = self._values[history]
        return WithGradient("with_history", lambda gy, y, x: gy)(expect(self._values[value], old.shape, "data"), old)

    def _grad(self, node: Node, *nodes: Any) -> list[Tensor | None]:
        ys, xs, seeds = mapped(self._value, nodes)
        require(not any(map(_is_complex, nodes[0])), "autograd.grad of a complex value")
        pairs = [
            (y, full(y.shape, 1, y.dtype) if seed is None else expect(cast(seed, y.dtype), y.shape, "a seed"))
            for y, seed in zip(ys, seeds, strict=True)
        ]
        gradients = pull_back(pairs, xs)
        return [full(x.shape, 0, x.dtype) if g is None else g for x, g in zip(xs, gradients, strict=True)]

    def _custom(self, node: Node, *args: Any) -> list[Tensor]:
        (values, operands, kept), backward = mapped(self._value, args[:3]), args[3]
        assert isinstance(backward, Backward)

        def rule(gy: Tensor, y: Tensor, *given: Tensor) -> list[Any]:
            outputs, saved = _parted(y, values), iter(given[len(operands) :])
            ports = dict(zip(backward.seeds, _parted(gy, values), strict=True))
            ports |= {port: outputs[x] if isinstance(x, int) else next(saved) for port, x in backward.saved.items()}
            gradients = Converter(self._tape, self._sizes, self._values | ports)(backward.gradients)
            pairs = zip(gradients, given, strict=False)
            return [g if g is None else cast(F.sum_to(g, x.shape), x.dtype) for g, x in pairs] + [None] * len(kept)

        return _parted(WithGradient("autograd_function", rule)(_joined(values), *operands, *kept), values)

    def _update(self, node: Node, *args: Any) -> Sequence[Tensor]:
        if self._step is None:
            raise ArgumentError("an optimizer's step is not supported here")
        return self._step(*mapped(self._value, args))

    def _check(self, node: Node, condition: Any, message: str) -> Tensor:
        holds = in_dtype(self._value(condition), INT32) if not isinstance(condition, Node) else self._values[condition]
        return CheckIndex(1, 2, f"{node.origin}: {message} failed: its truth value")(cast(cast(holds, BOOL), INT32))

    def _unknown(self, node: Node, *args: Any) -> None:
        raise ShapeError(DEPENDS_ON_DATA)


_OWN: dict[Own, Callable[..., Any]] = {
    Own.CONSTANT: lambda converter, node, tensor: _constant(tensor),
    Own.POSITIONS: lambda converter, node: Iota(converter.shape(node.layout), INT64)(),
    Own.STOP_GRADIENT: lambda converter, node, x: F.stop_gradient(converter._value(x)),
    Own.RESULT: Converter._result,
    Own.WITH_HISTORY: Converter._with_history,
    Own.GRAD: Converter._grad,
    Own.CUSTOM: Converter._custom,
    Own.UPDATE: Converter._update,
    Own.CHECK: Converter._check,
    Own.NONZERO: Converter._unknown,
}
