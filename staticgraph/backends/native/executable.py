"""An image at real addresses, which one foreign call runs with the GIL released."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from itertools import starmap
from typing import Any, NoReturn

import numpy as np

from staticgraph.backends.host import HostExecutable, HostExecutor, home_bytes
from staticgraph.backends.native import interrupts, library
from staticgraph.backends.native.contract import INTERRUPTED, Memory
from staticgraph.backends.native.image import KERNEL_WORDS, WORD_BYTES, Image, Symbol
from staticgraph.backends.native.unit import Unit
from staticgraph.backends.storage import aligned_empty, on_a_line
from staticgraph.ir.dtypes import UINT8, Array
from staticgraph.ir.program import Program
from staticgraph.ir.target import Target
from staticgraph.ir.tensor import Tensor

KERNEL_BYTES = KERNEL_WORDS * WORD_BYTES


class NativeExecutor(HostExecutor):
    def __init__(self, target: Target) -> None:
        super().__init__()
        self._target = target
        self.scratch = np.empty(0, UINT8)

    def has_room(self, program: Program) -> bool:
        return super().has_room(program) and self._target.scratch_bytes(program) <= self.scratch.nbytes

    def reserve(self, program: Program) -> None:
        super().reserve(program)
        if (nbytes := self._target.scratch_bytes(program)) > self.scratch.nbytes:
            self.scratch = aligned_empty((nbytes,), UINT8, "scratch")


class NativeExecutable(HostExecutable):
    def __init__(
        self,
        program: Program,
        image: Image,
        libraries: Mapping[Unit, library.Library],
        arena: Array,
        scratch: Array,
        run: Callable[..., int],
    ) -> None:
        super().__init__(program, arena)
        self._run, self._checks, self._libraries = run, image.checks, libraries
        self._words, self._python = np.array(image.words, np.int64), interrupts.python_record()
        self._fault = np.array([0, 0, self._python.ctypes.data], np.int64)
        self._memory: dict[Symbol, Array] = {
            Memory.IMAGE: self._words,
            Memory.ARENA: arena,
            Memory.SCRATCH: scratch,
            Memory.FAULT: self._fault,
        }
        views = [*self.input_views, *self.output_views]
        self._lent = {
            place: np.array(image.relocations.get(buffer, []), np.intp) for buffer, place in image.lent.items()
        }
        self._memory |= {buffer: views[place] for buffer, place in image.lent.items()}
        self._words[image.relocations.get(Memory.IMAGE, [])] *= WORD_BYTES
        for symbol, places in image.relocations.items():
            self._words[places] += self._address(symbol)
        self._planned_words = self._words.copy() if self._lent else self._words
        self._start = self._address(Memory.IMAGE)
        self._step = [ctypes.c_void_p(self._start + index * KERNEL_BYTES) for index in (program.setup, self.end)]
        self._on_host: dict[int, Callable[[], None]] = {}
        for index, kernel in enumerate(program.kernels):
            if kernel.on_host and (node := kernel.anchor) is not None:
                operands = [self.inspect(kernel.reads[x]) for x in node.inputs]
                results = {number: self.inspect(write) for number, write in kernel.results.items()}
                self._on_host[index] = functools.partial(node.op.execute, operands, results)

    def _address(self, symbol: Symbol) -> int:
        if isinstance(symbol, Unit):
            return self._libraries[symbol].address(symbol.symbol)
        return int((home_bytes(symbol) if isinstance(symbol, Tensor) else self._memory[symbol]).ctypes.data)

    def run(self, inputs: Sequence[Any], setup: bool) -> list[Any]:
        """The usual call is spelled out here, since in a small step each Python call would show."""
        if self._lent:
            return self._run_in_place(inputs, setup)
        if setup or self._on_host:
            return super().run(inputs, setup)
        try:
            results = list(starmap(np.empty, self.result_types))
        except MemoryError:
            raise self.no_room_for_results() from None
        for place, view in enumerate(self.input_views):
            view[...] = inputs[place]
        if check := self._run(*self._step):
            self._fail(check)
        for place, view in enumerate(self.output_views):
            results[place][...] = view
        return results

    def _run_in_place(self, inputs: Sequence[Any], setup: bool) -> list[Any]:
        try:
            results = [
                (on_a_line if place in self._lent else np.empty)(*kind)
                for place, kind in enumerate(self.result_types, len(inputs))
            ]
        except MemoryError:
            raise self.no_room_for_results() from None
        copied = []
        for place, (array, view) in enumerate(
            zip([*inputs, *results], self.input_views + self.output_views, strict=True)
        ):
            is_lent = place in self._lent and array.flags.c_contiguous and array.flags.aligned
            if place in self._lent:
                words = self._lent[place]
                self._words[words] = self._planned_words[words] + is_lent * (array.ctypes.data - view.ctypes.data)
            if not is_lent and place < len(inputs):
                view[...] = array
            elif not is_lent:
                copied.append((array, view))
        self._run_in_c(0 if setup else self.program.setup, self.end)
        for result, view in copied:
            result[...] = view
        return results

    def _fail(self, check: int) -> NoReturn:
        if check == INTERRUPTED:
            interrupts.raise_fetched(self._python)
        raise self._checks[check - 1].refusal(int(self._fault[1]))

    def run_kernels(self, first: int, end: int) -> None:
        """The updates come after the last kernel in Python, so one call into C applies them all."""
        for words in self._lent.values():
            self._words[words] = self._planned_words[words]
        for index, call in self._on_host.items():
            if first <= index < end:
                self._run_in_c(first, index)
                call()
                first = index + 1
        self._run_in_c(first, end)

    def _run_in_c(self, first: int, end: int) -> None:
        if check := self._run(self._start + first * KERNEL_BYTES, self._start + end * KERNEL_BYTES):
            self._fail(check)
