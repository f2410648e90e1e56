"""The way from a program to loaded code: an image, and a library for each function in it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from staticgraph.backends.native.code_loader import CodeLoader, runner
from staticgraph.backends.native.executable import NativeExecutable
from staticgraph.backends.native.image import Image, make_image
from staticgraph.backends.native.lending import lendable, with_inputs_apart
from staticgraph.backends.native.lowerings import builder_of
from staticgraph.backends.native.target import NativeTarget
from staticgraph.backends.native.unit import RUNTIME, Unit
from staticgraph.backends.protocol import Compiler, Loader, SavedCode
from staticgraph.ir.program import Program


def image_of(
    program: Program, target: NativeTarget, literal: bool = True, lends: bool = False, workers: int | None = None
) -> Image:
    pitch = target.scratch_pitch(program)
    if lends:
        program = with_inputs_apart(program)
    launches = [None if k.on_host else builder_of(k, target.machine).launch(literal) for k in program.kernels]
    return make_image(program, launches, pitch, lendable(program) if lends else {}, workers or target.threads)


class NativeCompiler(Compiler):
    def __init__(self, target: NativeTarget, loader: CodeLoader, workers: int | None) -> None:
        super().__init__()
        self._target, self._loader, self._workers = target, loader, workers

    def _image(self, program: Program, literal: bool) -> Image:
        return image_of(program, self._target, literal, lends=True, workers=self._workers)

    def compile(self, program: Program, settled: bool = False) -> Loader:
        printed = functools.cache(functools.partial(self._image, program))
        image = self._at_hand(printed, settled)
        if image is None:
            image = self.choose_code(printed, lambda image: self._loader.has(image.units), settled)
        libraries = self._loader.load(image.units)
        run = runner(libraries[RUNTIME])
        return lambda executor: NativeExecutable(program, image, libraries, executor.arena, executor.scratch, run)

    def _at_hand(self, printed: Callable[[bool], Image], settled: bool) -> Image | None:
        """Either form of the code, if it was saved or nothing can be compiled. They give the same bits."""

        def either(saved_only: bool) -> Image | None:
            for literal in (True, False):
                if self._loader.has(printed(literal).units, saved_only):
                    self.sizes_vary |= not literal
                    return printed(literal)
            return None

        saved = either(saved_only=True) if self._loader.has_saved_code and not settled else None
        return saved or (None if self._loader.can_compile else either(saved_only=False))

    @property
    def can_compile_ahead(self) -> bool:
        return self._loader.can_compile

    def units(self, program: Program, literal: bool) -> list[Unit]:
        return self._image(program, literal).units

    def compile_ahead(self, units: Sequence[Unit]) -> None:
        self._loader.load(units)

    def saved_code(self) -> SavedCode:
        return self._loader.rows()
