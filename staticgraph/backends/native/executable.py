"""An image at real addresses, which one foreign call runs with the GIL released."""

from __future__ import annotations

import ctypes
import functools
import operator
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from itertools import starmap
from typing import Any, NoReturn

import numpy as np

from staticgraph.backends.host import HostExecutable, HostExecutor, home_bytes
from staticgraph.backends.native import interrupts, library
from staticgraph.backends.native.code_loader import runner
from staticgraph.backends.native.contract import INTERRUPTED, Memory
from staticgraph.backends.native.image import KERNEL_WORDS, WORD_BYTES, Image, Symbol
from staticgraph.backends.native.record import grid_offsets
from staticgraph.backends.native.unit import RUNTIME, Unit
from staticgraph.backends.protocol import Room
from staticgraph.backends.storage import address_of, aligned_empty, on_a_line
from staticgraph.ir.dtypes import UINT8, Array
from staticgraph.ir.extents import Extent, Values
from staticgraph.ir.program import Buffer, Kernel, Program
from staticgraph.ir.tensor import Tensor

KERNEL_BYTES = KERNEL_WORDS * WORD_BYTES


class NativeExecutor(HostExecutor):
    def __init__(self) -> None:
        super().__init__()
        self.scratch = np.empty(0, UINT8)

    def has_room(self, room: Room) -> bool:
        return room.scratch <= self.scratch.nbytes and super().has_room(room)

    def reserve(self, room: Room) -> Collection[Hashable]:
        if room.scratch > self.scratch.nbytes:
            self.generation += 1
            self.scratch = aligned_empty((room.scratch,), UINT8, "scratch")
        return super().reserve(room)


class NativeCode:
    """An image with its libraries. What all sizes share is worked out here, so that a new size costs little."""

    def __init__(self, program: Program, image: Image, libraries: Mapping[Unit, library.Library]) -> None:
        self.program, self.checks, self._libraries = program, image.checks, libraries
        self.threads = image.workers if image.threads > 1 else 1
        self.run = runner(libraries[RUNTIME])
        self.host_kernels = [index for index, kernel in enumerate(program.kernels) if kernel.on_host]
        places = {symbol: np.array(own, np.intp) for symbol, own in image.relocations.items()}
        nowhere = np.empty(0, np.intp)
        self.lent = {place: places.pop(buffer, nowhere) for buffer, place in image.lent.items()}  # By input or result.
        self.in_image = places.pop(Memory.IMAGE, nowhere)
        self.at_fault = places.pop(Memory.FAULT, nowhere)
        self._places, self._grids = places, image.grids
        self._words = np.array([0 if type(word) is Extent else word for word in image.words], np.int64)
        self._words[self.in_image] *= WORD_BYTES
        slots = {place: word.slot for place, word in enumerate(image.words) if isinstance(word, Extent)}
        distinct, self._slot_of_place = np.unique(list(slots.values()), return_inverse=True)
        self._pick = operator.itemgetter(*distinct.astype(np.intp).tolist(), 0, 0)  # Always a tuple.
        self._formula_places = np.array(list(slots), np.intp)
        self._relocated = -1, self._words  # With the executor's generation.

    def _address(self, symbol: Symbol, executor: NativeExecutor) -> int:
        if isinstance(symbol, Unit):
            return self._libraries[symbol].address(symbol.symbol)
        if isinstance(symbol, Tensor):
            memory = home_bytes(symbol)
        elif isinstance(symbol, Buffer):
            memory = executor.hoisted[self.program.hoisted[symbol].key]
        else:
            memory = executor.arena if symbol is Memory.ARENA else executor.scratch
        return int(memory.ctypes.data)

    def load(self, executor: NativeExecutor, values: Values) -> NativeExecutable:
        if self._relocated[0] != executor.generation:
            words = self._words.copy()
            for symbol, places in self._places.items():
                words[places] += self._address(symbol, executor)
            self._relocated = executor.generation, words
        words = self._relocated[1].copy()
        if len(self._formula_places):
            numbers = np.array(self._pick(values.by_slot), np.int64)
            words[self._formula_places] += numbers[self._slot_of_place]
        for grid, start in self._grids.items():
            offsets = grid_offsets(tuple(map(values, grid.counts)), tuple(map(values, grid.strides)))
            words[start : start + len(offsets)] = offsets
        return NativeExecutable(self, words, executor, values)


class NativeExecutable(HostExecutable):
    def __init__(self, code: NativeCode, words: Array, executor: NativeExecutor, values: Values) -> None:
        super().__init__(code.program, executor, values)
        self._code, self._words, self._scratch = code, words, executor.scratch
        self._run, self._lent = code.run, code.lent
        self._python = interrupts.python_record(executor.openmp, code.threads)
        self._fault = np.array([0, 0, self._python.ctypes.data], np.int64)
        self._start = words.ctypes.data
        words[code.in_image] += self._start
        words[code.at_fault] += self._fault.ctypes.data
        self._each_word = words.data  # It sets a single one faster than the array does.
        self._lent_words = {place: [(int(at), int(words[at])) for at in own] for place, own in self._lent.items()}
        self._step = [ctypes.c_void_p(self._start + index * KERNEL_BYTES) for index in (self.program.setup, self.end)]

    @functools.cached_property
    def _on_host(self) -> dict[int, Callable[[], None]]:
        return {index: self._python_call(self.program.kernels[index]) for index in self._code.host_kernels}

    def _python_call(self, kernel: Kernel) -> Callable[[], None]:
        assert kernel.anchor is not None
        operands = [self.inspect(kernel.reads[x]) for x in kernel.anchor.inputs]
        results = {number: self.inspect(write) for number, write in kernel.results.items()}
        return functools.partial(kernel.anchor.op.bind(self.values).execute, operands, results)

    def _point(self, place: int, array: Array) -> None:
        """Have the kernels find an input or a result there."""
        address = address_of(array)
        for at, offset in self._lent_words[place]:
            self._each_word[at] = address + offset

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """The usual call is spelled out here, since in a small step each Python call would show."""
        if self._code.host_kernels:
            return super().run(inputs)
        if self._lent:
            self._lend_inputs(inputs)
            return self._finish_in_place(self.program.setup)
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

    def _lend(self, place: int, array: Array, view: Array) -> bool:
        """Whether the kernels now use the array itself, and not the view of the arena."""
        if place not in self._lent:
            return False
        flags = array.flags
        is_usable = flags.c_contiguous and flags.aligned
        self._point(place, array if is_usable else view)
        return is_usable

    def _lend_inputs(self, inputs: Sequence[Any]) -> None:
        for place, (array, view) in enumerate(zip(inputs, self.input_views, strict=True)):
            if not self._lend(place, array, view):
                view[...] = array

    def _finish_in_place(self, first: int) -> list[Any]:
        results, copied = [], []
        try:
            for place, view in enumerate(self.output_views, len(self.input_views)):
                if place in self._lent:
                    result = on_a_line(view.shape, view.dtype)
                    self._point(place, result)
                else:
                    result = np.empty(view.shape, view.dtype)
                    copied.append((result, view))
                results.append(result)
        except MemoryError:
            raise self.no_room_for_results() from None
        self._run_in_c(first, self.end)
        for result, view in copied:
            result[...] = view
        return results

    def start(self, inputs: Sequence[Any], pause: int) -> None:
        self._lend_inputs(inputs)
        self._run_in_c(self.program.setup, pause)

    def resume(self, inputs: Sequence[Any], pause: int) -> list[Any]:
        for place, (array, view) in enumerate(zip(inputs, self.input_views, strict=True)):
            self._lend(place, array, view)
        return self._finish_in_place(pause + 1)

    def _fail(self, check: int) -> NoReturn:
        if check == INTERRUPTED:
            interrupts.raise_fetched(self._python)
        raise self._code.checks[check - 1].bind(self.values).refusal(int(self._fault[1]))

    def run_kernels(self, first: int, end: int) -> None:
        """The updates come after the last kernel in Python, so one call into C applies them all."""
        views = self.input_views + self.output_views
        for place in self._lent if end > self.program.setup else ():  # The setup reads none of them.
            self._point(place, views[place])
        for index, call in self._on_host.items():
            if first <= index < end:
                self._run_in_c(first, index)
                call()
                first = index + 1
        self._run_in_c(first, end)

    def _run_in_c(self, first: int, end: int) -> None:
        if check := self._run(self._start + first * KERNEL_BYTES, self._start + end * KERNEL_BYTES):
            self._fail(check)
