"""Forward-mode derivatives, and whole matrices of derivatives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from staticgraph.errors import ArgumentError, DTypeError
from staticgraph.ir.dtypes import is_float
from staticgraph.ir.tensor import Tensor
from staticgraph.ir.tree import filled, leaves
from staticgraph.ops.broadcast import full
from staticgraph.ops.cast import Identity, cast
from staticgraph.ops.elementwise import apply
from staticgraph.ops.leaves import positions
from staticgraph.ops.shaping import reshape
from staticgraph.passes.transforms.autodiff import grad, pull_back, seeded
from staticgraph.passes.transforms.vmap import vmap


def _tensors(name: str, what: str, tree: Any) -> list[Tensor]:
    tensors = [leaf for _, leaf in leaves(tree)]
    for x in tensors:
        if not isinstance(x, Tensor):
            raise DTypeError(f"{name}: got {type(x).__name__} in {what}, expected tensors")
    return tensors


def _or_zeros(values: Sequence[Tensor | None], likes: Sequence[Tensor]) -> list[Tensor]:
    return [full(x.shape, 0, x.dtype) if value is None else value for value, x in zip(values, likes, strict=True)]


def _beside(xs: Any, given: Any) -> list[Any]:
    """What stands in ``given`` where each tensor stands in ``xs``."""
    found = []
    for path, _ in leaves(xs):
        part, own = given, xs
        for key in path:
            if (
                not isinstance(part, list | tuple | dict)
                or len(part) != len(own)
                or (isinstance(own, dict) and key not in part)
            ):
                raise ArgumentError("jvp: got tangents in another form than xs, expected one for each x")
            part, own = part[key], own[key]
        found.append(part)
    return found


def jvp(ys: Any, xs: Any, tangents: Any) -> Any:
    """How ``ys`` change as ``xs`` move along ``tangents``, in the form of ``ys``. A tangent of ``None`` is zero.

    >>> x = sg.constant([1.0, 2.0])
    >>> run(sg.jvp(x**3, x, [1.0, 10.0]))
    [3.0, 120.0]
    """
    outputs, inputs = _tensors("jvp", "ys", ys), _tensors("jvp", "xs", xs)
    directions = [
        seeded([x], [tangent], "jvp", "a tangent") for x, tangent in zip(inputs, _beside(xs, tangents), strict=True)
    ]
    # A gradient is linear in its seeds, so its own gradient by them is the product that is wanted, whatever they are.
    seeds = [Identity()(full(y.shape, 0, y.dtype)) for y in outputs]
    gradients = zip(grad(outputs, inputs, seeds), directions, strict=True)
    pairs = [(gradient, tangent) for gradient, given in gradients if gradient is not None for _, tangent in given]
    return filled(ys, iter(_or_zeros(pull_back(pairs, seeds), outputs)))


def jacobian(y: Tensor, xs: Any) -> Any:
    """The derivative of each element of y by each of x, as ``(*y.shape, *x.shape)``, in the form of ``xs``.

    >>> x = sg.constant([1.0, 2.0])
    >>> run(sg.jacobian(x * x[0], x))
    [[2.0, 0.0], [2.0, 1.0]]
    """
    if not isinstance(y, Tensor) or not is_float(y.dtype):
        raise DTypeError(f"jacobian: got {y!r} as y, expected one tensor of floats")
    inputs, square = _tensors("jacobian", "xs", xs), (y.size, y.size)
    basis = reshape(cast(apply("equal", positions(square, 0), positions(square, 1)), y.dtype), (y.size, *y.shape))
    rows = vmap(lambda seed: _or_zeros(grad(y, inputs, seed), inputs))(basis)
    return filled(xs, (reshape(row, y.shape + x.shape) for row, x in zip(rows, inputs, strict=True)))


def _slopes(name: str, y: Tensor, xs: Any) -> Any:
    inputs = _tensors(name, "xs", xs)
    return filled(xs, iter(_or_zeros(grad(y, inputs), inputs)))


def hvp(y: Tensor, xs: Any, vectors: Any) -> Any:
    """The Hessian of the sum of y by ``xs``, times ``vectors``, in the form of ``xs``. The Hessian is never built.

    >>> x = sg.constant([1.0, 2.0])
    >>> run(sg.hvp(x**3, x, [1.0, 10.0]))
    [6.0, 120.0]
    """
    inputs = _tensors("hvp", "xs", xs)
    pairs = seeded(_slopes("hvp", y, inputs), _beside(xs, vectors), "hvp", "a vector")
    return filled(xs, iter(_or_zeros(pull_back(pairs, inputs), inputs)))


def hessian(y: Tensor, x: Tensor) -> Tensor:
    """The second derivatives of the sum of y by one tensor, as ``(*x.shape, *x.shape)``.

    >>> x = sg.constant([1.0, 2.0])
    >>> run(sg.hessian(x[0] * x[0] * x[1], x))
    [[4.0, 2.0], [2.0, 0.0]]
    """
    result: Tensor = jacobian(_slopes("hessian", y, x), x)
    return result
