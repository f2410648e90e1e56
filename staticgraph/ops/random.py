"""Randomness. Masks hash a key, a step count and a position, so every backend draws the same ones."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np

from staticgraph.errors import ArgumentError
from staticgraph.ir.dtypes import INT32
from staticgraph.ir.sizes import Shape
from staticgraph.ir.tensor import Kind, Op, Spec, Tensor
from staticgraph.ops.cast import cast
from staticgraph.ops.elementwise import apply
from staticgraph.ops.leaves import Iota
from staticgraph.ops.shaping import reshape
from staticgraph.ops.slicing import split

_generator = np.random.default_rng()


def seed(n: int) -> None:
    """Fix the initial weights and the random streams of what is built next."""
    global _generator
    if not isinstance(n, int | np.integer) or n < 0:
        raise ArgumentError(f"seed: got {n!r}, expected an int of at least 0")
    _generator = np.random.default_rng(n)


def generator() -> np.random.Generator:
    return _generator


@dataclass(frozen=True)
class RandomStream(Op):
    """Stands for the state ``[key, step]``. Each compiled function keeps its own, and counts its calls in it."""

    kind = Kind.LEAF
    key: int

    def infer(self) -> Spec:
        return Spec((2,), INT32)


_loop_steps: ContextVar[tuple[Tensor, ...]] = ContextVar("loop steps", default=())


@contextmanager
def in_step(step: Tensor) -> Iterator[None]:
    """Random values that are built inside differ from step to step of a loop."""
    token = _loop_steps.set((*_loop_steps.get(), step))
    try:
        yield
    finally:
        _loop_steps.reset(token)


def random_bits(shape: Shape, for_mask: bool = False) -> Tensor:
    """Uniform int32 values, new at each call.

    The place that equals the number of calls so far hashes to 0, so places count from -2**31. A mask can bear one such
    element, and counts from 0, which keeps the masks of stored runs.
    """
    stream = RandomStream(int(_generator.integers(2**31)))()
    key, step = (reshape(part, ()) for part in split(stream, 0, (1, 1)))
    first = apply("scramble", apply("scramble", step, 0), key)
    for loop_step in _loop_steps.get():
        first = apply("scramble", apply("scramble", cast(loop_step, INT32), key), first)
    second = apply("scramble", first, step)
    # Two rounds, since after one the streams would be shuffles of each other.
    places = Iota(shape, INT32)()
    return apply("scramble", apply("scramble", places if for_mask else places + -(2**31), first), second)


def survivors(shape: Shape, ratio: float) -> Tensor:
    """Dropout's mask: each element is false with probability ``ratio``."""
    return random_bits(shape, for_mask=True) >= int(float(ratio) * 2**32) - 2**31
