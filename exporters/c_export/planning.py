"""The program that is exported, and the reasons why there may be none."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from staticgraph.backends.native.attention import BlockedAttention
from staticgraph.backends.native.backend import host_cpu
from staticgraph.backends.native.compiler import image_of
from staticgraph.backends.native.image import Image
from staticgraph.backends.native.target import NativeTarget
from staticgraph.errors import ArgumentError, MemoryLimitError, ShapeError
from staticgraph.exporters.c_export.footprint import Footprint, constants_of
from staticgraph.exporters.c_export.frozen import FlashTarget, with_constants
from staticgraph.exporters.c_export.processors import Processor
from staticgraph.exporters.c_export.saved import SavedState
from staticgraph.ir.program import Kernel, Program
from staticgraph.ir.sizes import Binding, product
from staticgraph.ir.tensor import Kind
from staticgraph.ops.attention import score_shape
from staticgraph.ops.planned_loop import all_kernels, loop_of
from staticgraph.passes.pipeline import Limit, Pipeline
from staticgraph.runtime.function import Function
from staticgraph.runtime.plans import memory_outside, pass_options

MOST_STATIC_BYTES = 2**31 - 2**26  # What a linker can address in the usual code model, less room for the code.
MOST_INDEX = 2**31 - 2**16  # With 32 bits, less room for a loop to step past its end.


@dataclass(frozen=True)
class Export:
    processor: Processor
    target: NativeTarget
    program: Program
    image: Image
    saved: SavedState
    footprint: Footprint | None  # Of portable C.


def plan_export(function: Function, processor: Processor, sizes: Mapping[str, int], limit: int | None) -> Export:
    step, portable = function.step, processor.is_portable
    state_bytes = sum(variable.nbytes for variable in step.state.values())
    _check_static_bytes(state_bytes)
    options = replace(function.options, threads=function.threads if processor.has_threads else 1)
    target = (FlashTarget if portable else NativeTarget)(options, processor.cpu or host_cpu())
    frozen = step.frozen if portable else {}
    saved = SavedState(step, frozen)
    graph = with_constants(step.graph, {x: saved.values[x] for x in frozen.values()}) if frozen else step.graph
    value_of = Binding(sizes)
    input_bytes = sum(value_of(product(x.shape)) * x.dtype.itemsize for x in step.inputs)

    def argument_bytes(program: Program) -> int:
        return input_bytes + sum(node.nbytes for node, _ in program.outputs)

    def footprint(program: Program) -> Footprint:
        return Footprint(program, target, saved, argument_bytes(program))

    def beside_arena(program: Program) -> int:
        _check_for_python(program)
        parts = footprint(program).beside_arena if portable else memory_outside(step, sizes, target, program)
        return sum(parts.values())

    pipeline = Pipeline(graph, pass_options(target, options))
    program = pipeline.program(sizes, None if limit is None else Limit(limit, beside_arena))
    _check_for_python(program)
    constants = sum(node.nbytes for node in constants_of(program))
    arrays = saved.nbytes + portable * saved.embedded_bytes + constants + argument_bytes(program)
    _check_static_bytes(program.arena_bytes + target.scratch_bytes(program) + arrays)
    image = image_of(program, target)
    if processor.may_have_32_bits:
        _check_indices(program, image, processor)
    return Export(processor, target, program, image, saved, footprint(program) if portable else None)


def _check_for_python(program: Program) -> None:
    nodes = (node for kernel in all_kernels(program) if loop_of(kernel) is None for node in kernel.nodes)
    if in_python := sorted({f"{node.op.name} ({node.origin})" for node in nodes if node.op.kind is Kind.HOST}):
        raise ArgumentError(f"export_c: these operators run in Python, so they have no C: {', '.join(in_python)}")


def _check_static_bytes(needed: int) -> None:
    if needed > MOST_STATIC_BYTES:
        advice = f"expected at most {MOST_STATIC_BYTES}; use smaller sizes, or set memory_limit"
        raise MemoryLimitError(f"export_c: got {needed} bytes of static memory with the arguments, {advice}", needed)


def _counts(kernel: Kernel) -> Iterator[int]:
    """What its indices run through. That may be far more than lies in memory."""
    yield from (node.count for node in kernel.nodes)
    yield from (math.prod(access.shape) for access in kernel.reads.values())
    if kernel.anchor is not None and isinstance(kernel.anchor.op, BlockedAttention) and kernel.anchor.op.formulas:
        yield math.prod(map(int, score_shape(*kernel.anchor.inputs[1:3])))
    if (loop := loop_of(kernel)) is not None:
        yield int(loop.loop.length)


def _check_indices(program: Program, image: Image, processor: Processor) -> None:
    advice = f"expected at most {MOST_INDEX}, since indices may have 32 bits with processor={processor.name!r}"
    for kernel in all_kernels(program):
        if (count := max(_counts(kernel))) > MOST_INDEX:
            node = kernel.anchor or kernel.nodes[-1]
            raise ShapeError(f"export_c: {node.op.name} ({node.origin}) counts to {count}, {advice}")
    if (largest := max(map(abs, image.words), default=0)) > MOST_INDEX:
        raise ShapeError(f"export_c: got a size or a stride of {largest}, {advice}")
