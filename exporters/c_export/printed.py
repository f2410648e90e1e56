"""A plan with the image that the export prints, and the memory that it needs."""

from __future__ import annotations

import bisect
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from staticgraph.backends.native.compiler import launches_of
from staticgraph.backends.native.image import Image, step_writer
from staticgraph.backends.native.sizes import patched_slots
from staticgraph.backends.native.target import NativeTarget
from staticgraph.ir.extents import Values, assumed_at_most
from staticgraph.ir.formulas import Formulas
from staticgraph.ir.program import Program, aligned
from staticgraph.ir.tensor import Tensor


class Printed(NamedTuple):
    program: Program
    image: Image
    arguments_at: int  # A table in the image, with the address and the bytes of each input and output.
    formulas: Formulas | None = None  # If the step takes sizes.

    def tables(self) -> tuple[list[range], list[range]]:
        """Those that can be read-only, and those that loops or new sizes rewrite."""
        image = self.image
        tables = list(map(range, image.starts, [*image.starts[1:], len(image.words)]))
        changing = [*image.rewritten, *image.grids.values(), *patched_slots(image)]
        moving = {bisect.bisect_right(image.starts, place) - 1 for place in changing}
        return [own for number, own in enumerate(tables) if number not in moving], [tables[n] for n in sorted(moving)]


def print_plan(program: Program, target: NativeTarget, inputs: Sequence[Tensor], literal: bool) -> Printed:
    image = Image(target.scratch_pitch(program), target.threads, apart=set(program.hoisted))
    writer = step_writer(image, program)
    writer.kernels(launches_of(program, target, literal))
    used = {x.name: (access, x.nbytes) for x, access in program.inputs.items()}
    arguments = [used.get(x.name, (0, 0)) for x in inputs] + [(access, x.nbytes) for x, access in program.outputs]
    return Printed(program, image, writer.append([word for argument in arguments for word in argument]))


class Needs(NamedTuple):
    """In bytes. Hoisted values lie outside the arena, so that they last when the sizes change."""

    arena: int
    scratch_pitch: int
    hoisted: dict[Hashable, int]
    arguments: list[int]  # The inputs, and then the outputs.

    @property
    def arena_and_hoisted(self) -> int:
        return self.arena + sum(map(aligned, self.hoisted.values()))

    def at_most(self, highest: Values) -> Needs:
        def bound(nbytes: int) -> int:
            assumed_at_most(nbytes, highest(nbytes))
            return highest(nbytes)

        hoisted = {key: bound(nbytes) for key, nbytes in self.hoisted.items()}
        return Needs(bound(self.arena), bound(self.scratch_pitch), hoisted, list(map(bound, self.arguments)))

    @staticmethod
    def together(each: Sequence[Needs]) -> Needs:
        keys = dict.fromkeys(key for needs in each for key in needs.hoisted)
        return Needs(
            arena=max(needs.arena for needs in each),
            scratch_pitch=max(needs.scratch_pitch for needs in each),
            hoisted={key: max(needs.hoisted.get(key, 0) for needs in each) for key in keys},
            arguments=[max(own) for own in zip(*(needs.arguments for needs in each), strict=True)],
        )


def needs_of(plan: Printed, input_bytes: Sequence[int]) -> Needs:
    program = plan.program
    return Needs(
        arena=program.arena_bytes - sum(aligned(buffer.nbytes) for buffer in program.hoisted),
        scratch_pitch=plan.image.scratch_pitch,
        hoisted={value.key: buffer.nbytes for buffer, value in program.hoisted.items()},
        arguments=[*input_bytes, *(node.nbytes for node, _ in program.outputs)],
    )
