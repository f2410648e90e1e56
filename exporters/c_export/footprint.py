"""Upper bounds on the memory of portable C, found with no compiler.

Arrays are counted exactly. The stack and the code are estimated from the text, with rates that leave room above what
GCC and Clang make of it. The tests hold them against the linker and against the stack that a run has touched.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from staticgraph.backends.native.cpu import round_up
from staticgraph.backends.native.microkernels import F32
from staticgraph.backends.native.source import with_includes
from staticgraph.backends.native.target import NativeTarget
from staticgraph.backends.native.unit import Unit
from staticgraph.exporters.c_export.memory import PORTABLE_ALIGNMENT
from staticgraph.exporters.c_export.printed import Needs, Printed
from staticgraph.exporters.c_export.saved import SavedState
from staticgraph.exporters.c_export.sizes import SizeTables
from staticgraph.ir.extents import maximum
from staticgraph.ir.program import Program
from staticgraph.ops.leaves import Constant
from staticgraph.ops.planned_loop import all_kernels, loop_of

WIDEST_WORD = 8
PLAN_WORDS = 11  # An sg_plan, and the spare words of its two arrays.
LIBRARY_RAM = 1200  # For errno, which newlib's libm keeps in a struct of 1064 bytes.
DRIVER_STACK = 3072  # The deepest driver with the kernel list above it and libm below, or reading a checkpoint.
LOOP_STACK = 768  # For each level of nested loops.
STACK_PER_LINE = 8  # Of a generated function, for the values that find no register.
LIBRARY_CODE = 32 << 10  # Checkpoints, libm, mem* and arithmetic that the processor lacks.
TILE_CODE = 24 << 10  # The microkernel, whose loops are unrolled.
CODE_PER_DRIVER_TOKEN = 4
CODE_PER_LINE = 24  # Of a generated function.
CODE_PER_CALL = 160  # Of scalar.h, which is inlined.

_ARRAY = re.compile(r"^ *(\w+) \w+\[(\d+)\]", re.MULTILINE)
_COMMENT = re.compile(r"/\*.*?\*/", re.DOTALL)
_TOKEN = re.compile(r"\w+|\S")
_CALL = re.compile(r"\b(?:sg_\w+|SG_VECTORIZED|SG_CHECK_INDEX)\(")


def constants_of(program: Program) -> set[Constant]:
    accesses = (access for _, access in program.outputs)
    buffers = [
        *(buffer for kernel in all_kernels(program) for buffer in kernel.buffers()),
        *(x.buffer for x in accesses),
    ]
    homes = (buffer.home for buffer in buffers if buffer.home is not None)
    return {home.op for home in homes if isinstance(home.op, Constant)}


def _aligned(nbytes: int) -> int:
    return round_up(maximum(1, nbytes), PORTABLE_ALIGNMENT)


def _frame_bytes(unit: Unit) -> int:
    arrays = sum(int(count) * (4 if kind in ("float", "sg_i32") else 8) for kind, count in _ARRAY.findall(unit.text))
    return arrays + STACK_PER_LINE * unit.text.count("\n")


def _count_tokens(text: str) -> int:
    return len(_TOKEN.findall(_COMMENT.sub("", text)))


def _depth(program: Program) -> int:
    loops = filter(None, map(loop_of, program.kernels))
    return max((1 + _depth(body) for loop in loops for body in loop.programs), default=0)


class Footprint:
    def __init__(self, plans: Sequence[Printed], needs: Needs, target: NativeTarget, saved: SavedState) -> None:
        """Only ``ram`` depends on where the buffers of a program lie, so they need not be placed yet."""
        self.plans, self.needs, self.saved = plans, needs, saved
        self.microkernel = target.cpu.microkernel(F32)  # That of float64 has the same headers.
        self.units = list(dict.fromkeys(unit for plan in plans for unit in plan.image.units))
        loops = max(_depth(plan.program) for plan in plans)
        self.stack = round_up(DRIVER_STACK + LOOP_STACK * loops + max(map(_frame_bytes, self.units), default=0), 16)
        self._size_tables = [SizeTables(plan) for plan in plans if plan.formulas is not None]
        values = max((8 * len(tables.rows) for tables in self._size_tables), default=0)
        moving = [WIDEST_WORD * (1 + sum(map(len, plan.tables()[1]))) for plan in plans]
        self.for_other_sizes = values + sum(moving) - min(moving)  # More than one plan takes alone.
        self.beside_arena = {
            "state": sum(_aligned(variable.nbytes) for variable in saved.variables.values()),
            "scratch": _aligned(needs.scratch_pitch),
            "stack": self.stack,
            "the caller's inputs and outputs": sum(needs.arguments),
            "pointers, flags, padding and errno": values + sum(moving) + LIBRARY_RAM,
        }

    @property
    def ram(self) -> dict[str, int]:
        return {"arena": self.needs.arena_and_hoisted} | self.beside_arena

    def _code_bytes(self) -> int:
        total = LIBRARY_CODE
        for operand in {unit.operand for unit in self.units}:
            drivers = (unit.header for unit in self.units if unit.operand == operand and not unit.text)
            headers = with_includes(drivers, self.microkernel)
            # The microkernel has its own figure, and portable C compiles none of the guard.
            left_out = [*with_includes(["tile.h"], self.microkernel), "guard.h"]
            tokens = sum(_count_tokens(text) for name, text in headers.items() if name not in left_out)
            total += CODE_PER_DRIVER_TOKEN * tokens
            if "tile.h" in headers:
                total += TILE_CODE
        for unit in self.units:
            total += CODE_PER_LINE * unit.text.count("\n") + CODE_PER_CALL * len(_CALL.findall(unit.text))
        return total

    def flash(self, word_bytes: int) -> dict[str, int]:
        saved, arrays = self.saved, len(self.saved.variables) + 1
        texts = _aligned(len(saved.pieces[0]) + 1) + _aligned(len(saved.frozen_json) + 1)
        constants = set().union(*(constants_of(plan.program) for plan in self.plans))
        words = sum(len(plan.image.words) + PLAN_WORDS for plan in self.plans) + 5 * arrays
        return {
            "frozen weights and constants": sum(_aligned(len(constant.data)) for constant in constants),
            "the first state": saved.embedded_bytes + PORTABLE_ALIGNMENT * arrays,
            "tables": word_bytes * words + texts + sum(own.flash_bytes(word_bytes) for own in self._size_tables),
            "code, at most": self._code_bytes(),
        }
