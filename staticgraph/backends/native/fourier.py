"""The plans and the launches of fourier.h."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np

from staticgraph.backends.native import contract
from staticgraph.backends.native.contract import Part, Parts, Stack, Stacked
from staticgraph.backends.native.cpu import TASKS_PER_THREAD, Machine, Scratch, ceil_div
from staticgraph.backends.native.image import Launch
from staticgraph.backends.native.unit import driver
from staticgraph.codegen.scalar import value_type
from staticgraph.ir.dtypes import Array
from staticgraph.ir.extents import minimum, typical
from staticgraph.ir.program import Kernel
from staticgraph.ir.tensor import Kind, Order, Result, Several, Spec, Tensor
from staticgraph.ops.fourier import (
    MOST_DIRECT,
    Complex,
    Fourier,
    Irfft,
    Rfft,
    chirp_and_response,
    convolution_lengths,
    is_fixed,
    roots,
)
from staticgraph.ops.leaves import constant

MOST_RADIX = 97  # A pass costs its radix for each point. Beyond this, a convolution costs less.
# A longer transform is expanded into two short ones. Those fill the lanes and the threads, and stay in the cache.
MOST_LENGTH_OF_FEW, MOST_LENGTH = MOST_DIRECT, 32768
FEW_SIGNALS = 2
CYCLES_PER_FLOP = 0.6  # Of a vector.


class Design(NamedTuple):
    points: int  # Of the complex transform.
    padded_points: int  # More, if that is a convolution.
    radices: list[int]


def _prime_factors(number: int) -> list[int]:
    factors = []
    for factor in range(2, math.isqrt(number) + 1):
        while number % factor == 0:
            factors.append(factor)
            number //= factor
    return factors if number == 1 else [*factors, number]


def _radices(points: int) -> list[int]:
    factors = _prime_factors(points)
    fours, twos = divmod(factors.count(2), 2)
    return [4] * fours + [2] * twos + [factor for factor in factors if factor != 2]


@functools.lru_cache(maxsize=256)
def _design(length: int, is_real: bool) -> Design:
    points = length // 2 if is_real and length % 2 == 0 else length
    if max(_prime_factors(points), default=1) <= MOST_RADIX:
        return Design(points, points, _radices(points))
    padded = min(convolution_lengths(points), key=lambda size: size * len(_radices(size)))
    return Design(points, padded, _radices(padded))


@functools.lru_cache(maxsize=8)
def _tables(length: int, is_real: bool) -> list[Array]:
    """The roots of the passes, those that mix two halves, and the chirp and the response of a convolution."""
    points, padded, _ = _design(length, is_real)
    half_roots = roots(np.arange(points // 2 + 1 if points < length else 0), length)
    convolution = chirp_and_response(points, padded) if padded > points else (half_roots[:0],) * 2
    return [roots(np.arange(padded), padded), half_roots, *convolution]


@dataclass(frozen=True)
class PlannedFourier(Several):
    """From a table and the operands of the ``transform``, to the real part of its result and any imaginary one."""

    kind = Kind.HEAVY
    transform: Fourier
    length: int

    @property
    def name(self) -> str:
        return self.transform.name

    @property
    def is_real(self) -> bool:
        return isinstance(self.transform, Rfft | Irfft)

    def result(self, index: int, node: Tensor) -> Spec:
        x = node.inputs[1]
        return Spec((*x.shape[:-1], self.length // 2 + 1 if isinstance(self.transform, Rfft) else self.length), x.dtype)

    def order(self, node: Tensor) -> Order:
        return Order.ANY

    def flops(self, node: Tensor) -> int:
        points, padded, _ = _design(self.length, self.is_real)
        transforms = math.prod(node.inputs[1].dims[:-1]) * (1 if padded == points else 2)
        return transforms * 5 * padded * padded.bit_length()


def keeps(node: Tensor) -> bool:
    x = node.inputs[0]
    length = cast(Fourier, node.op).length_of(x)
    if not is_fixed(length) or not x.count:
        return False
    return int(length) <= (MOST_LENGTH_OF_FEW if typical(math.prod(x.dims[:-1])) <= FEW_SIGNALS else MOST_LENGTH)


def lower(node: Tensor, invariant: Collection[int], machine: Machine) -> Tensor:
    transform = cast(Fourier, node.op)
    op = PlannedFourier(transform, int(transform.length_of(node.inputs[0])))
    table = np.concatenate(_tables(op.length, op.is_real)).view(np.float64).astype(node.dtype)
    planned = op(constant(table), *node.inputs)
    if isinstance(transform, Irfft):
        return Result(0)(planned)
    return Complex(Result(0)(planned), Result(1)(planned)).stacked()


class FourierKernel:
    workspace_bytes = 0

    def __init__(self, kernel: Kernel, node: Tensor, machine: Machine) -> None:
        op = cast(PlannedFourier, node.op)
        design = _design(op.length, op.is_real)
        stack = node.inputs[1].dims[:-1]
        count = math.prod(stack)
        groups = ceil_div(count, machine.lanes)
        cycles = CYCLES_PER_FLOP * typical(op.flops(node)) / machine.lanes
        self.threads = min(typical(groups), machine.threads_for(cycles))
        scratch = Scratch()
        buffer_bytes = (design.padded_points + 1) * 2 * machine.lanes * machine.itemsize
        scratch.take(buffer_bytes)
        spare_at = scratch.take(buffer_bytes)
        self.scratch_bytes = scratch.nbytes

        accesses = [*(kernel.reads[x] for x in node.inputs), *kernel.results.values()]
        signals = [
            Stacked(arg=arg, down=0, across=access.strides[-1], stride=access.strides[:-1])
            for arg, access in enumerate(accesses)
        ]
        operands = dict(enumerate(signals[1 : len(node.inputs)]))
        results = dict(zip(kernel.results, signals[len(node.inputs) :], strict=True))
        absent = Stacked(arg=-1, down=0, across=0, stride=())
        half_roots_at, chirp_at, response_at, _ = itertools.accumulate(map(len, _tables(op.length, op.is_real)))
        self.params = contract.Fourier(
            from_real=isinstance(op.transform, Rfft),
            to_real=isinstance(op.transform, Irfft),
            divides=op.transform.divides,
            length=op.length,
            points=design.points,
            padded_points=design.padded_points,
            radices=[*design.radices, 0],
            half_roots_at=half_roots_at,
            chirp_at=chirp_at,
            response_at=response_at,
            stack=Stack(axes=len(stack), extent=stack, count=count),
            real_in=operands[0],
            imaginary_in=operands.get(1, absent),
            real_out=results.get(0, absent),
            imaginary_out=results.get(1, absent),
            tasks=minimum(groups, self.threads * TASKS_PER_THREAD),
            spare_at=spare_at,
        )
        function = driver("fourier.h", "sg_run_fourier", value_type(node.inputs[0].dtype))
        self.entry = Part(function=function, args=accesses)

    def launch(self, literal: bool) -> Launch:
        return Launch(Parts(entry=self.entry), self.params, self.threads)
