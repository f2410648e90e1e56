"""Any contraction of two strided operands, as strided batched products of cuBLAS.

Axes are merged into batch, rows, depth and columns in the order that leaves least to copy. An operand
or a result that is no stack of matrices in that order goes through the workspace.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from staticgraph.backends.cupy.commands import Gemm, ceil_div
from staticgraph.backends.cupy.script import Script
from staticgraph.backends.cupy.views import column_pitch, narrow, reshape, transposed, try_reshape
from staticgraph.ir.dtypes import FLOAT32
from staticgraph.ir.program import Access
from staticgraph.ops.broadcast import Sum
from staticgraph.ops.einsum import Roles
from staticgraph.ops.shaping import Ints

MOST_DEPTH = 4096  # A longer float32 sum could drift, so it is made in pieces, which are added in float64.
MOST_PARTIALS = 1 << 24  # Elements of those pieces together.
LEAST_SIDE = 64  # Smaller matrices are better copied into one than multiplied one by one.
SHORT_AXIS = 8


class Labelled(NamedTuple):
    access: Access
    labels: Ints

    def stride(self, label: int) -> int:
        return self.access.strides[self.labels.index(label)] if label in self.labels else 0


class _Product:
    def __init__(self, script: Script, a: Labelled, b: Labelled, c: Labelled) -> None:
        self.script, self.a, self.b, self.c = script, a, b, c
        pairs = (pair for x in (a, b) for pair in zip(x.labels, x.access.shape, strict=True))
        self.sizes = {label: size for label, size in pairs if size != 1}
        self.roles = min(self._candidates(), key=self._copied_elements)

    def _count(self, labels: Ints) -> int:
        return math.prod(self.sizes.get(label, 1) for label in labels)

    def _candidates(self) -> Iterator[Roles]:
        a, b, c = self.a, self.b, self.c
        holders = ((c, a, b), (c, a), (a, b), (c, b))
        absent = ((), b.labels, c.labels, a.labels)
        orders = []
        for operands, others in zip(holders, absent, strict=True):
            labels = [n for n in self.sizes if n not in others and all(n in x.labels for x in operands)]
            orders.append(dict.fromkeys(tuple(sorted(labels, key=lambda n: -abs(x.stride(n)))) for x in operands))
        for batch, rows, depth, columns in itertools.product(*orders):
            yield Roles(batch, rows, depth, columns)
            # An outer axis of one operand can be the batch, with the other operand repeated.
            if not batch and self._count(rows[1:]) >= LEAST_SIDE:
                yield Roles(rows[:1], rows[1:], depth, columns)
            if not batch and self._count(columns[1:]) >= LEAST_SIDE:
                yield Roles(columns[:1], rows, depth, columns[1:])

    def _arranged(self, x: Labelled, labels: Ints) -> Access:
        return replace(x.access, shape=tuple(self.sizes[n] for n in labels), strides=tuple(map(x.stride, labels)))

    def _stack(self, x: Labelled, *groups: Ints) -> Access | None:
        """``x`` as matrices that cuBLAS takes, if it lies that way."""
        stack = try_reshape(self._arranged(x, sum(groups, ())), tuple(map(self._count, groups)))
        return stack if stack is not None and (column_pitch(stack) or column_pitch(transposed(stack))) else None

    def _copied_elements(self, roles: Roles) -> int:
        batch, rows, depth, columns = roles
        sides = ((self.a, rows, depth), (self.b, depth, columns), (self.c, rows, columns))
        return sum(self._count(x.labels) for x, *groups in sides if self._stack(x, batch, *groups) is None)

    def _stand_in(self, x: Labelled, down: Ints, across: Ints) -> tuple[Labelled, Access]:
        """Workspace for ``x``, and its stack. It is innermost where ``x`` is, so that the copy reads in runs."""

        def fineness(labels: Ints) -> tuple[bool, float]:
            ranks = ((self.sizes[n] < SHORT_AXIS, abs(x.stride(n)) or math.inf) for n in labels)
            return min(ranks, default=(True, math.inf))

        batch = self.roles.batch
        labels = tuple(n for n in batch if n in x.labels)
        labels += down + across if fineness(across) <= fineness(down) else across + down
        spare = Labelled(self.script.take(tuple(self.sizes[n] for n in labels), x.access.dtype), labels)
        return spare, reshape(self._arranged(spare, batch + down + across), (*map(self._count, (batch, down, across)),))

    def _operand(self, x: Labelled, down: Ints, across: Ints) -> Access:
        stack = self._stack(x, self.roles.batch, down, across)
        if stack is None:
            spare, stack = self._stand_in(x, down, across)
            self.script.copy(spare.access, self._arranged(x, spare.labels))
        return stack

    def run(self, accumulate: bool) -> None:
        (batch, rows, depth, columns), script, c = self.roles, self.script, self.c
        a, b = self._operand(self.a, rows, depth), self._operand(self.b, depth, columns)
        pieces = min(ceil_div(self._count(depth), MOST_DEPTH), MOST_PARTIALS // self._count(c.labels))
        direct = self._stack(c, batch, rows, columns)
        if pieces > 1 and a.dtype == FLOAT32:
            result = self._arranged(c, batch + rows + columns)
            partials = self._in_pieces(a, b, ceil_div(a.shape[2], pieces))
            total = script.take(result.shape, a.dtype) if accumulate else result
            each = reshape(partials, (partials.shape[0], *result.shape))
            script.compute(Sum((0,)), reshape(total, (1, *result.shape)), each)
            if accumulate:
                script.copy(result, total, accumulate)
        elif direct is not None and direct.buffer.home is None:  # cuBLAS would write state after a bad index, too.
            script.steps.append(Gemm(a, b, direct, accumulate))
        else:
            spare, stack = self._stand_in(c, rows, columns)
            script.steps.append(Gemm(a, b, stack))
            script.copy(self._arranged(c, spare.labels), spare.access, accumulate)

    def _in_pieces(self, a: Access, b: Access, length: int) -> Access:
        """``(pieces, batch, rows, columns)``: the product over each ``length`` of the depth."""
        (batch, rows, depth), columns = a.shape, b.shape[2]
        whole, pieces = depth // length, ceil_div(depth, length)
        partials = self.script.take((pieces, batch, rows, columns), a.dtype)
        stacked = whole if batch < whole else 0  # The longer of pieces and batch goes into one call.
        for index in range(batch if stacked else 0):
            left, right = (narrow(x, 0, index, 1) for x in (a, b))
            left = replace(left, shape=(whole, rows, length), strides=(length * a.strides[2], *a.strides[1:]))
            right = replace(right, shape=(whole, length, columns), strides=(length * b.strides[1], *b.strides[1:]))
            part = narrow(narrow(partials, 1, index, 1), 0, 0, whole)
            self.script.steps.append(Gemm(left, right, reshape(part, (whole, rows, columns))))
        for piece in range(stacked, pieces):
            part = reshape(narrow(partials, 0, piece, 1), (batch, rows, columns))
            self.script.steps.append(
                Gemm(narrow(a, 2, piece * length, length), narrow(b, 1, piece * length, length), part)
            )
        return partials


def contract(script: Script, a: Labelled, b: Labelled, c: Labelled, accumulate: bool = False) -> None:
    """``c = a * b``, or ``c += a * b``, summed over the labels that ``c`` lacks."""
    with script.scope():
        _Product(script, a, b, c).run(accumulate)
