"""Attention as attention.h runs it.

``lower`` replaces ``Attention`` and its gradients by one forward and one backward operator. Masks and other terms of
the scores become formulas, which generated loads evaluate one tile at a time. Loads also convert keys and values that
are stored narrow. ``choose`` picks a design from the extents, and ``AttentionKernel`` fills the driver's record from
both, with no choice of its own.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from staticgraph.backends.native import contract
from staticgraph.backends.native.blocks import Tile, largest_read, load_part, needs_load
from staticgraph.backends.native.contract import Heads, Part, Parts
from staticgraph.backends.native.cpu import TASKS_PER_THREAD, Machine, Scratch, ceil_div
from staticgraph.backends.native.image import Launch
from staticgraph.backends.native.unit import driver
from staticgraph.codegen.scalar import value_type
from staticgraph.ir.dtypes import BFLOAT16
from staticgraph.ir.extents import known, maximum, minimum, typical, typical_shape, varies
from staticgraph.ir.graph import nodes_behind
from staticgraph.ir.program import Access, Kernel
from staticgraph.ir.sizes import Shape, product
from staticgraph.ir.tensor import Kind, Op, Order, Result, Several, Spec, Tensor
from staticgraph.ops.attention import Attention, AttentionGradient, Terms, score_shape
from staticgraph.ops.broadcast import Broadcast, broadcast
from staticgraph.ops.leaves import Iota, constant
from staticgraph.ops.shaping import Ints, Reshape, ints, reshape

MOST_WIDTH = 1024  # The products of a tile are not blocked along it.
MOST_BIAS_BYTES = 16 << 20  # The gradient of larger scores is left to the formula, which runs in blocks.
MOST_FORMULA_DEPTH = 8
LEAST_PAIRED_SIDE = 16
GRADIENTS = ("q", "k", "v", "bias")


class Formula(NamedTuple):
    """A term that the kernel computes tile by tile, so that a mask made from positions never exists whole."""

    op: Op
    operands: tuple[Formula | int, ...]  # An int is the number of an operand of the kernel.


@dataclass(frozen=True)
class BlockedAttention(Several):
    """From the scale, q, k, v and what the formulas read, to the result and what the gradient needs of the softmax."""

    kind = Kind.HEAVY
    attention: Attention
    formulas: tuple[Formula | int, ...]
    in_pairs: bool  # Of bfloat16.

    @property
    def name(self) -> str:
        return "attention"

    def result(self, index: int, node: Tensor) -> Spec:
        q, v = node.inputs[1], node.inputs[3]
        return Spec((*q.shape[:-1], 2 if index else v.shape[-1]), q.dtype)

    def order(self, node: Tensor) -> Order:
        return Order.ANY

    def flops(self, node: Tensor) -> int:
        return _products(node) * (node.inputs[1].dims[-1] + node.inputs[3].dims[-1])


@dataclass(frozen=True)
class BlockedAttentionGradient(BlockedAttention):
    """Its last operands are the two results of the forward pass, and ``gy``. Its results are the ``GRADIENTS``."""

    def result(self, index: int, node: Tensor) -> Spec:
        q, k, v = node.inputs[1:4]
        return Spec((q.shape, k.shape, v.shape, score_shape(q, k))[index], q.dtype)

    def flops(self, node: Tensor) -> int:
        return _products(node) * (3 * node.inputs[1].dims[-1] + 2 * node.inputs[3].dims[-1])


def _products(node: Tensor) -> int:
    """Twice the scores that a causal mask leaves."""
    *heads, queries, keys = ints(score_shape(*node.inputs[1:3]))
    side = minimum(queries, keys)
    causal = cast(BlockedAttention, node.op).attention.causal
    return math.prod(heads) * (side * (side + 1) + 2 * (queries - side) * keys if causal else 2 * queries * keys)


def _heads(node: Tensor) -> tuple[Tensor, ...]:
    """q, k and v."""
    return node.inputs[1:4] if isinstance(node.op, AttentionGradient) else node.inputs[:3]


def keeps(node: Tensor) -> bool:
    op, (q, k, v) = node.op, _heads(node)
    if isinstance(op, AttentionGradient) and (
        op.of == "factor" or (op.of == "bias" and typical(node.nbytes) > MOST_BIAS_BYTES)
    ):
        return False
    return all(x.count for x in (q, k, v)) and maximum(q.dims[-1], v.dims[-1]) <= MOST_WIDTH


def takes_narrow(node: Tensor, x: Tensor) -> bool:
    """All but what it keeps of the softmax, and the terms of the scores."""
    is_y = x.op == Result(0) and type(x.inputs[0].op) is BlockedAttention
    return is_y or (x in node.inputs[1:4] and x not in node.inputs[4:])


def _forward(op: Attention, in_pairs: bool, q: Tensor, k: Tensor, v: Tensor, *terms: Tensor) -> Tensor:
    shape = score_shape(q, k)
    read: dict[tuple[Tensor, Shape], int] = {}

    def formula(x: Tensor, frame: Shape, depth: int) -> Formula | int:
        """x broadcasts to ``frame``, which is the shape of the scores with its leading axes merged or split."""
        while isinstance(x.op, Broadcast | Reshape):
            (source,) = x.inputs
            if isinstance(x.op, Reshape) and _trimmed(x) != _trimmed(source):
                if x.size != product(shape) or source.shape[-2:] != shape[-2:]:
                    break
                frame = source.shape
            x = source
        if isinstance(x.op, Iota) and x.size == product(shape):
            return Formula(Iota(shape, x.dtype), ())
        if x.op.kind is Kind.MAP and x.op.cheap and x.shape[-2:] == shape[-2:] and depth:
            return Formula(x.op, tuple(formula(operand, frame, depth - 1) for operand in x.inputs))
        return 4 + read.setdefault((x, frame), len(read))

    formulas = tuple(formula(term, shape, MOST_FORMULA_DEPTH) for term in terms)
    operands = (reshape(broadcast(reshape(x, _trimmed(x)), frame), shape) for x, frame in read)
    return BlockedAttention(op, formulas, in_pairs)(constant(np.array(op.scale, q.dtype)), q, k, v, *operands)


def _trimmed(x: Tensor) -> Ints:
    """Its shape, as far as broadcasting cares."""
    return x.dims[next((axis for axis, size in enumerate(x.dims) if size != 1), x.ndim) :]


def lower(node: Tensor, invariant: Collection[int], machine: Machine) -> Tensor:
    """Equal nodes are merged afterwards, so one forward and one backward kernel serve all the gradients."""
    q, _, v = _heads(node)
    is_large = min(typical_shape((*q.dims[-2:], *v.dims[-2:]))) >= LEAST_PAIRED_SIDE
    # Operands of bfloat16 are no reason by themselves, since it would round its softmax too.
    in_pairs = is_large and machine.precision != "float32" and machine.for_product(node) is not None
    if isinstance(node.op, Attention):
        return Result(0)(_forward(node.op, in_pairs, *node.inputs))
    op, (gy, *operands) = cast(AttentionGradient, node.op), node.inputs
    forward = _forward(op.attention, in_pairs, *operands)
    backward = BlockedAttentionGradient(op.attention, cast(BlockedAttention, forward.op).formulas, in_pairs)
    return Result(GRADIENTS.index(op.of))(backward(*forward.inputs, Result(0)(forward), Result(1)(forward), gy))


class Extents(NamedTuple):
    heads: int
    queries: int
    keys: int
    width: int
    value_width: int


class Design(NamedTuple):
    threads: int
    splits: int  # Tasks of the gradient that divide the queries of one head.


def choose(extents: Extents, backward: bool, machine: Machine) -> Design:
    vectors = machine.vectors(extents.queries) * extents.heads * extents.keys
    threads = machine.threads_for(vectors * (extents.width + extents.value_width + 20))
    if not backward or extents.heads % threads == 0:
        return Design(threads, splits=1)
    # Four equal tasks for each thread hide an uneven end.
    blocks = ceil_div(extents.queries, machine.cpu.limits.attention_block)
    return Design(threads, splits=min(blocks, ceil_div(4 * threads, extents.heads)))


def _lies_along_keys(access: Access) -> bool:
    """As ``load_keys`` in attention.h decides."""
    return access.strides[-2] == 1


class AttentionKernel:
    def __init__(self, kernel: Kernel, node: Tensor, machine: Machine) -> None:
        self.kernel, self.node = kernel, node
        self.op = cast(BlockedAttention, node.op)
        self.backward = isinstance(self.op, BlockedAttentionGradient)
        *self.batch, queries, width = node.inputs[1].dims
        keys, value_width = node.inputs[3].dims[-2:]
        self.extents = Extents(math.prod(self.batch), queries, keys, width, value_width)
        self.machine = cast(Machine, machine.in_pairs) if self.op.in_pairs else machine
        self.design = choose(Extents(*typical_shape(self.extents)), self.backward, machine)

    @property
    def _sums_pitch(self) -> int:
        """Between the gradients of one key and its value, which lie side by side, and those of the next."""
        return self.machine.padded(self.extents.width) + self.machine.padded(self.extents.value_width)

    @property
    def scratch_bytes(self) -> int:
        """What the headers ``take``."""
        _, _, keys, width, value_width = self.extents
        block = self.machine.cpu.limits.attention_block
        tiles = 2 + len(self.op.formulas)
        count = block * (tiles * block + width + value_width + 3)
        for x in self.node.inputs[2:4]:
            if needs_load(self.kernel, x):
                count += block * self.machine.padded(x.dims[-1])
        if self.backward:
            count += block * (maximum(width, value_width) + self._sums_pitch)
        if self.backward and self.design.splits == 1:
            count += keys * self._sums_pitch
        return Scratch(count * self.machine.itemsize).nbytes

    @property
    def workspace_bytes(self) -> int:
        if self.design.splits == 1:
            return 0
        return self.extents.heads * self.design.splits * self.extents.keys * self._sums_pitch * self.machine.itemsize

    @property
    def _is_single(self) -> bool:
        """Whether attention_single.h can run it."""
        extents, lanes = self.extents, self.machine.lanes
        if varies(extents.queries, extents.width, extents.value_width) or extents.queries != 1 or lanes == 1:
            return False
        lie_well = all(largest_read(self.kernel, x).strides[-1] == 1 for x in self.node.inputs[2:4])
        is_plain = set(self.kernel.results) == {0} and "factor" not in self.op.attention.has
        return lie_well and is_plain and extents.width % lanes == extents.value_width % lanes == 0

    def _differs_among_queries(self, term: Formula | int) -> bool:
        if isinstance(term, int):
            stride = self.kernel.reads[self.node.inputs[term]].strides[-2]
            return varies(stride) or stride != 0
        return isinstance(term.op, Iota) or any(map(self._differs_among_queries, term.operands))

    def _term(self, formula: Formula | int, literal: bool) -> Part:
        def built(part: Formula | int) -> Tensor:
            return self.node.inputs[part] if isinstance(part, int) else part.op(*map(built, part.operands))

        term, axes = built(formula), tuple(range(self.node.inputs[1].ndim))
        loads = tuple(nodes_behind(term, known=self.kernel.reads))
        kernel = Kernel(term.dims, (), self.kernel.reads, {}, loads=loads)
        return load_part(kernel, term, Tile(axes[:-1], axes[-1:], ()), value_type(self.node.inputs[1].dtype), literal)

    def _load(self, x: Tensor, literal: bool) -> Part | None:
        """Of keys or values."""
        if not needs_load(self.kernel, x):
            return None
        *heads, keys, width = range(x.ndim)
        if _lies_along_keys(largest_read(self.kernel, x)):
            tile = Tile((*heads, width), (keys,), ())
        else:
            tile = Tile((*heads, keys), (width,), (known(x.dims[-1]),) if literal else ())
        return load_part(self.kernel, x, tile, value_type(x.dtype), literal)

    def launch(self, literal: bool) -> Launch:
        op, operands = self.op.attention, [largest_read(self.kernel, x) for x in self.node.inputs]
        accesses = dict(zip(("scale", "q", "k", "v"), operands, strict=False))
        if self.backward:
            accesses |= zip(("y", "kept", "gy"), operands[-3:], strict=True)
        results = [f"g{name}" for name in GRADIENTS] if self.backward else ["y", "kept"]
        accesses |= {results[index]: access for index, access in self.kernel.results.items()}
        axes = [axis for axis, size in enumerate(self.batch) if size != 1]

        def heads(name: str) -> Heads:
            if name not in accesses:
                return Heads(arg=-1, down=0, across=0, stride=(), is_narrow=False)
            strides = accesses[name].strides
            arg = list(accesses).index(name)
            stride, is_narrow = [strides[axis] for axis in axes], accesses[name].dtype == BFLOAT16
            return Heads(arg=arg, down=strides[-2], across=strides[-1], stride=stride, is_narrow=is_narrow)

        terms = {name: self._term(formula, literal) for name, formula in zip(op.has, self.op.formulas, strict=True)}
        masks = [formula for name, formula in zip(op.has, self.op.formulas, strict=True) if name != "factor"]
        members: dict[str, Any] = {name: terms.get(name) for name in Terms._fields}
        members |= {name: heads(name) for name in ("q", "k", "v", "y", "kept", "gy", "gq", "gk", "gv", "gbias")}
        blocks = ceil_div(self.extents.queries, self.machine.cpu.limits.attention_block)
        items = self.extents.heads * (self.design.splits if self.backward else blocks)
        params = contract.Attention(
            axes=len(axes),
            extent=[self.batch[axis] for axis in axes],
            **self.extents._asdict(),
            causal=op.causal,
            masks_keys_only=not any(map(self._differs_among_queries, masks)),
            guard=int(op.guard),
            blocks=blocks,
            splits=self.design.splits,
            tasks=minimum(items, 4 * TASKS_PER_THREAD * self.design.threads),
            **members,
        )
        stem = "attention_gradient" if self.backward else "attention_single" if self._is_single else "attention"
        function = driver(f"{stem}.h", f"sg_run_{stem}", self.machine.operand.c_type)
        entry = Part(function=function, args=list(accesses.values()))
        load_keys, load_values = (self._load(x, literal) for x in self.node.inputs[2:4])
        return Launch(Parts(entry=entry, load=load_keys, second_load=load_values), params, self.design.threads)
