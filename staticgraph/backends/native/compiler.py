"""The way from a program to loaded code: an image, and a library for each function in it."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from staticgraph.backends.native.code_loader import CodeLoader
from staticgraph.backends.native.executable import NativeCode
from staticgraph.backends.native.image import Image, Launch, step_writer
from staticgraph.backends.native.lending import lendable, with_inputs_apart
from staticgraph.backends.native.lowerings import builder_of, likely_drivers
from staticgraph.backends.native.target import NativeTarget
from staticgraph.backends.native.toolchain import find_avx2_toolchain
from staticgraph.backends.native.unit import RUNTIME, Unit
from staticgraph.backends.options import CompileOptions
from staticgraph.backends.protocol import Code, Compiler, Loader, SavedCode
from staticgraph.cores import usable_cores
from staticgraph.ir.extents import typical_shape
from staticgraph.ir.program import Program
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.planned_loop import loop_of

BRIEF_ELEMENTS = 1 << 16  # That all kernels read and write.


def launches_of(program: Program, target: NativeTarget, literal: bool) -> list[Launch | None]:
    return [None if k.on_host else builder_of(k, target.machine).launch(literal) for k in program.kernels]


def _is_brief(program: Program) -> bool:
    kernels = program.kernels[program.setup :]
    accesses = (access for kernel in kernels for access in (*kernel.reads.values(), *kernel.writes.values()))
    elements = sum(math.prod(typical_shape(access.shape)) for access in accesses)
    return elements <= BRIEF_ELEMENTS and not any(map(loop_of, kernels))


def image_of(program: Program, target: NativeTarget, literal: bool = True, workers: int | None = None) -> Image:
    """Hoisted values lie outside the arena, and the caller's large arrays are used where they lie."""
    image = Image(target.scratch_pitch(program), workers or target.threads)
    program = with_inputs_apart(program)
    image.is_literal, image.is_brief = literal, _is_brief(program)
    image.lent = lendable(program)
    image.apart = {*image.lent, *program.hoisted}
    step_writer(image, program).kernels(launches_of(program, target, literal))
    return image


class NativeCompiler(Compiler):
    def __init__(self, options: CompileOptions, loader: CodeLoader, workers: int | None) -> None:
        super().__init__()
        self.target = NativeTarget(options, loader.cpu)
        self.identity = repr((loader.cpu, min(workers or options.threads, options.threads)))
        self._options, self._loader, self._workers = options, loader, workers
        self._printed_ahead: weakref.WeakKeyDictionary[Program, Image] = weakref.WeakKeyDictionary()

    def _image(self, program: Program, literal: bool) -> Image:
        if not literal and (image := self._printed_ahead.pop(program, None)) is not None:
            return image
        return image_of(program, self.target, literal, self._workers)

    def anticipate(self, nodes: Iterable[Tensor]) -> None:
        if usable_cores() > 1:
            self._loader.begin(likely_drivers(nodes, self.target.machine))

    def compile(self, program: Program, literal: bool) -> Code:
        printed = functools.cache(functools.partial(self._image, program))
        literal = self._form_at_hand(printed, literal)
        image = printed(literal)
        self.compilations += not self._loader.has(image.units)
        load = NativeCode(program, image, self._loader.load(image.units)).load
        return Code(load, literal, replace(image, starts=[], apart=()))

    def _form_at_hand(self, printed: Callable[[bool], Image], wanted: bool) -> bool:
        """Either form of the code will do if it was saved, or if nothing can be compiled. They give the same bits."""
        forms = (wanted, not wanted)
        for literal in forms if self._loader.has_saved_code else ():
            if self._loader.has(printed(literal).units, saved_only=True):
                return literal
        for literal in () if self._loader.can_compile else forms:
            if self._loader.has(printed(literal).units):
                return literal
        return wanted

    def restore(self, outline: Program, record: Image) -> Loader | None:
        if not self._loader.has([RUNTIME, *record.units]):
            return None
        return NativeCode(outline, record, self._loader.load(record.units)).load

    @property
    def can_compile_ahead(self) -> bool:
        return self._loader.can_compile

    def units(self, program: Program, literal: bool) -> list[Unit]:
        image = self._image(program, literal)
        if not literal:
            self._printed_ahead[program] = image
        return image.units

    def compile_ahead(self, units: Sequence[Unit]) -> None:
        self._loader.load(units)

    def saved_code(self) -> SavedCode:
        return self._loader.rows()

    def for_older_processors(self) -> tuple[NativeTarget, NativeCompiler] | None:
        if not self._loader.can_compile or (toolchain := find_avx2_toolchain()) is None:
            return None
        compiler = NativeCompiler(self._options, CodeLoader((), lambda: toolchain, is_usual=False), self._workers)
        return compiler.target, compiler
