"""Matrix products and Einstein sums."""

from __future__ import annotations

import re
from collections.abc import Collection

import staticgraph.functions as F
from staticgraph.errors import FormatError, ShapeError
from staticgraph.importers.onnx.call import Call, Converter, floating
from staticgraph.ir.sizes import Dim
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import broadcast, common_shape
from staticgraph.ops.cast import cast, expect
from staticgraph.ops.einsum import einsum
from staticgraph.ops.elementwise import ANY, same_dtype, where
from staticgraph.ops.leaves import positions
from staticgraph.ops.shaping import reshape, resized, transpose

TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"


def _matmul(call: Call, a: Tensor, b: Tensor) -> Tensor:
    a, b = same_dtype("matmul", (a, b), ANY)
    return cast(F.matmul(floating(a), floating(b)), a.dtype)


def _gemm(call: Call, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    if b.ndim != 2 or (a.ndim != 2 and call.node.version < 29):  # Since then, A may have any number of axes.
        raise ShapeError(f"got {a.shape} and {b.shape}, expected two matrices")
    y = F.matmul(floating(a), floating(b), bool(call["transA"]), bool(call["transB"]))
    if call["alpha"] != 1:
        y = y * call["alpha"]
    if c is not None and call["beta"] != 0:
        y = y + broadcast(floating(c) if call["beta"] == 1 else floating(c) * call["beta"], y.shape)
    return cast(y, a.dtype)


def _labels(term: str, extra: int) -> list[str]:
    """The axes under an ellipsis are numbered from the last, so that they broadcast."""
    front, dots, back = term.partition("...")
    return [*front, *(map(str, range(-extra, 0)) if dots else ()), *back]


def _parse(equation: str, xs: tuple[Tensor, ...]) -> tuple[list[list[str]], list[str]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(xs) or not all(re.fullmatch(TERM, term) for term in (*terms, right)):
        raise FormatError(f"got the equation {equation!r}, expected one with {len(xs)} operands")
    extras = [x.ndim - len(term.replace("...", "")) for term, x in zip(terms, xs, strict=True)]
    inputs = list(map(_labels, terms, extras))
    once = "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    output = _labels(right if arrow else "..." + once, max(extras))
    fits = all(len(labels) == x.ndim for labels, x in zip(inputs, xs, strict=True))
    if not fits or len(set(output)) != len(output) or not set(output) <= set().union(*inputs):
        raise ShapeError(f"got the equation {equation!r}, expected one that fits {[x.shape for x in xs]}")
    return inputs, output


def _diagonal(x: Tensor, labels: list[str]) -> tuple[Tensor, list[str]]:
    """Each label once."""
    for axis in reversed(range(x.ndim)):
        first = labels.index(labels[axis])
        if first != axis:
            x = expect(x, resized(x.shape, axis, x.shape[first]), "einsum: an operand with a repeated label")
            x = F.sum(where(F.equal(positions(x.shape, first), positions(x.shape, axis)), x, 0), axis)
    return x, list(dict.fromkeys(labels))


def _summed(x: Tensor, labels: list[str], needed: Collection[str]) -> tuple[Tensor, list[str]]:
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    return F.sum(x, axes) if axes else x, [label for label in labels if label in needed]


def _einsum(call: Call, *xs: Tensor) -> Tensor:
    inputs, output = _parse(call["equation"], xs)
    sizes: dict[str, Dim] = {}
    for x, labels in zip(xs, inputs, strict=True):
        for label, size in zip(labels, x.shape, strict=True):
            (sizes[label],) = common_shape(f"einsum: label {label}", [(sizes.get(label, 1),), (size,)])
    operands = []
    for x, labels in zip(same_dtype("einsum", xs, ANY), inputs, strict=True):
        # Without its axes of length 1, an operand broadcasts along them at no cost.
        own = [label for label, size in zip(labels, x.shape, strict=True) if size != 1]
        squeezed = reshape(floating(x), [size for size in x.shape if size != 1])
        operands.append(_diagonal(broadcast(squeezed, tuple(sizes[label] for label in own)), own))
    y, labels = operands.pop(0)
    while operands:
        x, others = operands.pop(0)
        later = set(output).union(*(rest for _, rest in operands))
        (y, labels), (x, others) = _summed(y, labels, later | set(others)), _summed(x, others, later | set(labels))
        kept = [label for label in dict.fromkeys(output + labels + others) if label in later & {*labels, *others}]
        y, labels = (
            einsum(y, labels, x, others, kept) if labels and others else _scaled(y, labels, x, others, kept),
            kept,
        )
    y, labels = _summed(y, labels, output)
    y = transpose(y, [labels.index(label) for label in output if label in labels])
    return cast(reshape(y, [sizes[label] for label in output]), xs[0].dtype)


def _scaled(a: Tensor, a_labels: list[str], b: Tensor, b_labels: list[str], output: list[str]) -> Tensor:
    """The product where one operand is a scalar."""
    return transpose(a * b, [(a_labels or b_labels).index(label) for label in output])


CONVERTERS: dict[str, Converter] = {"Einsum": _einsum, "Gemm": _gemm, "MatMul": _matmul}
