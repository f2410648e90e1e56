"""Winograd's F(m, r): its matrices, by the Toom-Cook construction, and C for the transforms.

On one axis, F(m, r) gives m outputs of a kernel of r taps from m + r - 1 products, which are called points. Three small
matrices take the pixels and the weights to the points, and the points to the outputs. With several axes, each has its
own. A transform is printed as straight-line code for its matrices, and its vectors run along the channels.

The cost model considers it for float32 convolutions of stride 1, with kernels of up to 7 on each axis. The weight
gradient of a 7x7 kernel would round too much, so it is always computed directly. kernels/guard.h keeps outliers local,
and tests/native/test_outliers.py holds the error to 1e-4 of the sum of magnitudes in each window.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from staticgraph.backends.native.contract import Part
from staticgraph.backends.native.unit import generated
from staticgraph.codegen.nest import braces
from staticgraph.ops.shaping import Ints

Matrix = tuple[tuple[Fraction, ...], ...]
# Besides 0 and infinity, each of these and its negative. They are exact in float32, and give less error than 1 and 2.
POINTS = {4: ("1",), 6: ("5/8", "3/2"), 8: ("1/2", "1", "2")}
ZERO = Fraction(0)
MOST_TAPS = 125
MOST_POINTS = 216
RATIO_SCALE = 100  # Data at the edge of `safe_ratio` then has about a third of the error allowed.
LEAST_RATIO = 4


class Matrices(NamedTuple):
    """``y = output @ ((filter @ w) * (input @ x))`` on one axis."""

    input: Matrix
    filter: Matrix
    output: Matrix


def _roots_to_coefficients(roots: Sequence[Fraction], length: int) -> tuple[Fraction, ...]:
    coefficients = [Fraction(1)]
    for root in roots:
        coefficients = [a - root * b for a, b in zip([ZERO, *coefficients], [*coefficients, ZERO], strict=True)]
    return (*coefficients, *[Fraction(0)] * (length - len(coefficients)))


def _unit_row(place: int, length: int) -> tuple[Fraction, ...]:
    return tuple(Fraction(index == place) for index in range(length))


def transposed(matrix: Matrix) -> Matrix:
    return tuple(zip(*matrix, strict=True))


@functools.cache
def matrices(m: int, r: int) -> Matrices:
    span = m + r - 1
    if m == 1:  # The direct sum, for an axis that is not worth transforming.
        identity = tuple(_unit_row(place, r) for place in range(r))
        return Matrices(identity, identity, ((Fraction(1),) * r,))
    points = [Fraction(0), *(sign * Fraction(text) for text in POINTS[span] for sign in (1, -1))]
    others = [[q for q in points if q != p] for p in points]
    weights = [1 / math.prod(p - q for q in rest) for p, rest in zip(points, others, strict=True)]
    return Matrices(
        tuple(_roots_to_coefficients(roots, span) for roots in (*others, points)),
        (
            *(tuple(p**k * Fraction(w) for k in range(r)) for p, w in zip(points, weights, strict=True)),
            _unit_row(r - 1, r),
        ),
        transposed((*(tuple(p**k for k in range(m)) for p in points), _unit_row(m - 1, m))),
    )


@functools.cache
def _error_growth(m: int, r: int) -> float:
    """The rounding error of the worst output on one axis, as a multiple of the direct sum's, for random operands."""
    inputs, filters, outputs = (np.array(matrix, float) ** 2 for matrix in matrices(m, r))
    return math.sqrt((outputs @ (inputs.sum(1) * filters.sum(1))).max() / r)


def safe_ratio(tile: Ints, kernel: Ints, channels: int) -> int:
    """How many times a tile's largest pixel may exceed the mean of a window, for an error within 1e-4 of its sum."""
    growth = math.prod(map(_error_growth, tile, kernel))
    growth *= math.sqrt(max(1, channels / 32))  # Each channel that is added to a huge one rounds at that one's size.
    return max(LEAST_RATIO, int(RATIO_SCALE * math.sqrt(math.prod(kernel)) / growth))


def tile_choices(kernel: Ints, outputs: Ints) -> list[Ints]:
    """The outputs per tile, on each axis, that keep the error within the operators' tolerance."""
    if math.prod(kernel) > MOST_TAPS or len(kernel) > 3:
        return []
    each = []
    for r, size in zip(kernel, outputs, strict=True):
        spans = (4, 6, 8) if r >= 5 and len(kernel) < 3 else (4, 6)
        each.append([span - r + 1 for span in spans if 1 < r < span and size > (span - r + 1) // 2] or [1])
    # Axes of one kernel size differ only by the outer ones taking smaller tiles, which keeps the search short.
    choices = (
        m for m in itertools.product(*each) if len(set(kernel)) > 1 or list(m) == sorted(m) or len(set(outputs)) > 1
    )
    return [
        m for m in choices if max(m) > 1 and math.prod(a + r - 1 for a, r in zip(m, kernel, strict=True)) <= MOST_POINTS
    ]


def _sum(terms: Sequence[tuple[Fraction, str]]) -> str:
    """Terms with a factor of 1 come first, so that each other one is a single fused multiply-add."""
    ordered = sorted((term for term in terms if term[0]), key=lambda term: (abs(term[0]) != 1, term[0] < 0))
    texts = (
        f"{'-' if c < 0 else '+'} {'' if abs(c) == 1 else f'{np.float32(abs(c))!s}f * '}{name}" for c, name in ordered
    )
    return " ".join(texts).removeprefix("+ ") or "(vec){0}"


def _is_mirror(a: Sequence[Fraction], b: Sequence[Fraction]) -> bool:
    """Those for the points p and -p: equal but for some signs."""
    signs = {x == y for x, y in zip(a, b, strict=True) if x}
    return len(signs) == 2 and all(abs(x) == abs(y) for x, y in zip(a, b, strict=True))


def _apply(matrix: Matrix, sources: Sequence[str], targets: Sequence[str]) -> list[str]:
    """Mirrored rows share their even and odd parts, and mirrored columns their sum and difference."""
    lines = [f"const vec x{k} = {source};" for k, source in enumerate(sources)]
    rows = [[(c, f"x{k}") for k, c in enumerate(row)] for row in matrix]
    columns = transposed(matrix)
    for k in range(1, len(columns) - 1, 2) if len(columns) > len(rows) else ():
        if _is_mirror(columns[k], columns[k + 1]):
            lines.append(f"const vec sum{k} = x{k} + x{k + 1}, gap{k} = x{k} - x{k + 1};")
            for row, (a, b) in zip(rows, zip(columns[k], columns[k + 1], strict=True), strict=True):
                row[k : k + 2] = [(a, f"sum{k}" if a == b else f"gap{k}"), (Fraction(0), "")]
    k = 0
    while k < len(rows):
        if k + 1 < len(rows) and len(columns) <= len(rows) and _is_mirror(matrix[k], matrix[k + 1]):
            even = [term for term, other in zip(rows[k], rows[k + 1], strict=True) if term == other]
            odd = [term for term, other in zip(rows[k], rows[k + 1], strict=True) if term != other]
            scale = odd[-1][0]
            lines.append(f"const vec even{k} = {_sum(even)}, odd{k} = {_sum([(c / scale, x) for c, x in odd])};")
            for row_index, sign in ((k, 1), (k + 1, -1)):
                lines.append(f"{targets[row_index]} = {_sum([(Fraction(1), f'even{k}'), (sign * scale, f'odd{k}')])};")
            k += 2
        else:
            lines.append(f"{targets[k]} = {_sum(rows[k])};")
            k += 1
    return lines


@functools.cache
def transform(per_axis: tuple[Matrix, ...]) -> Part:
    """A ``transform_function`` that applies one matrix along each axis, the last axis first."""
    ndim = len(per_axis)
    shape = [len(matrix[0]) for matrix in per_axis]
    stages: list[str] = []
    for axis in reversed(range(ndim)):
        matrix = per_axis[axis]

        def place(stage: int, k: int, axis: int = axis) -> str:
            indices = [str(k) if other == axis else f"j{other}" for other in range(ndim)]
            if 0 < stage < ndim:
                return f"stage{stage}" + "".join(f"[{index}]" for index in indices)
            name, kind = ("from", "const vec") if stage else ("to", "vec")
            steps = " + ".join(f"{index} * {name}{other}" for other, index in enumerate(indices))
            return f"*({kind} *)({name} + c + {steps})"

        lines = _apply(
            matrix, [place(axis + 1, k) for k in range(shape[axis])], [place(axis, k) for k in range(len(matrix))]
        )
        if axis == 0 and len(matrix) >= len(matrix[0]):  # The points lie far apart, and the next ones follow each.
            lines += [f"SG_PREFETCH_TO_WRITE(&{place(0, k)} + 1);" for k in range(len(matrix))]
        shape[axis] = len(matrix)
        loops = " ".join(f"for (sg_int j{k} = 0; j{k} < {size}; j{k}++)" for k, size in enumerate(shape) if k != axis)
        if axis > 0:
            stages.append(f"_Alignas(64) vec stage{axis}{''.join(f'[{size}]' for size in shape)};")
        stages += braces(loops, lines)
    strides = ", ".join(f"{name}{axis} = {name}_strides[{axis}]" for name in ("from", "to") for axis in range(ndim))
    parameters = "const real *from, const sg_int *from_strides, real *to, const sg_int *to_strides, sg_int count"
    body = [f"const sg_int {strides};", *braces("for (sg_int c = 0; c < count; c += LANES)", stages)]
    text = "\n".join([*braces(f"SG_EXPORT void @({parameters})", body), ""])
    return Part(function=generated("transform", text, "vector.h", "float"))


def transform_cycles(before: Ints, after: Ints) -> float:
    """For one vector of one tile."""
    total = 6.0
    shape = list(before)
    for axis in reversed(range(len(shape))):
        lines = math.prod(shape) // shape[axis]
        total += lines * (1 + 0.7 * (shape[axis] + after[axis]))
        shape[axis] = after[axis]
    return total
