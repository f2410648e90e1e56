"""An image at real addresses, which one foreign call runs with the GIL released."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from staticgraph.backends.host import HostExecutable, HostExecutor, home_bytes
from staticgraph.backends.native import call_contract, cpython, library
from staticgraph.backends.native.code_loader import shared_runtime
from staticgraph.backends.native.contract import INTERRUPTED, NO_MEMORY, Address, Memory
from staticgraph.backends.native.cpython import Method
from staticgraph.backends.native.image import WORD_BYTES, Image, Symbol, step_writer
from staticgraph.backends.native.sizes import FORMULA, formula_rows, grid_table, patched_slots
from staticgraph.backends.native.unit import RUNTIME, Unit
from staticgraph.backends.protocol import Room, Signature
from staticgraph.backends.storage import aligned_empty
from staticgraph.ir.dtypes import UINT8, Array
from staticgraph.ir.extents import Extent, Values
from staticgraph.ir.program import Buffer, Kernel, Program
from staticgraph.ir.tensor import Tensor


class NativeExecutor(HostExecutor):
    def __init__(self) -> None:
        super().__init__()
        self.scratch = np.empty(0, UINT8)

    def has_room(self, room: Room) -> bool:
        return room.scratch <= self.scratch.nbytes and super().has_room(room)

    def spare(self, room: Room) -> tuple[int, int]:
        return super().spare(room)[0], self.scratch.nbytes - room.scratch

    def reserve(self, room: Room) -> Collection[Hashable]:
        if room.scratch > self.scratch.nbytes:
            self.generation += 1
            self.scratch = aligned_empty((room.scratch,), UINT8, "scratch")
        return super().reserve(room)


def _with_call(image: Image, program: Program) -> tuple[Image, int]:
    """A copy with an ``sg_call``, and the place of that. The words that point into lent arrays are left to it."""
    relocations = defaultdict(list, {symbol: own.copy() for symbol, own in image.relocations.items()})
    users = {place: relocations.pop(buffer, []) for buffer, place in image.lent.items()}
    image = replace(image, words=image.words.copy(), relocations=relocations, starts=[], apart=program.hoisted)
    writer, passed = step_writer(image, program), []
    for place, access in enumerate([*program.inputs.values(), *(access for _, access in program.outputs)]):
        passed += call_contract.Passed(
            dtype=id(access.dtype),
            item_bytes=access.dtype.itemsize,
            axes=len(access.shape),
            shape=access.shape,
            buffer=writer.address(access.buffer),
            offset=access.offset,
            users=[*(word for at in users.get(place, ()) for word in (at, image.words[at])), -1],
        ).words()
    call = call_contract.Call(
        image=Address(Memory.IMAGE),
        setup=program.setup,
        end=len(program.kernels),
        inputs=len(program.inputs),
        results=len(program.outputs),
        passed=passed,
        grids=grid_table(image),
    )
    return image, writer.append(call.words())


class NativeCode:
    """An image with its libraries. What all sizes share is worked out here, so that a new size costs little."""

    def __init__(self, program: Program, image: Image, libraries: Mapping[Unit, library.Library]) -> None:
        image, self.call_at = _with_call(image, program)
        self.program, self.checks, self._libraries = program, image.checks, libraries
        self.threads = image.workers if image.threads > 1 else 1
        self.is_literal, self.is_brief = image.is_literal, image.is_brief and cpython.HAS_GIL
        self.connect = cpython.connector(shared_runtime(libraries[RUNTIME]))
        self.host_kernels = [index for index, kernel in enumerate(program.kernels) if kernel.on_host]
        self._places = {symbol: np.array(own, np.intp) for symbol, own in image.relocations.items()}
        self.in_image = self._places.pop(Memory.IMAGE)
        self.at_fault = self._places.pop(Memory.FAULT, np.empty(0, np.intp))
        self._words = np.array([0 if type(word) is Extent else word for word in image.words], np.int64)
        self._words[self.in_image] *= WORD_BYTES
        self._slots = np.array([*patched_slots(image).items(), (-1, 0)], np.int64)
        self._relocated = -1, self._words, self._slots  # The executor's generation, the words and the sg_patch table.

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
            self._relocated = executor.generation, words, np.column_stack([self._slots, words[self._slots[:, 0]]])
        _, words, patches = self._relocated
        return NativeExecutable(self, words.copy(), patches, executor, values)


class NativeExecutable(HostExecutable):
    def __init__(
        self, code: NativeCode, words: Array, patches: Array, executor: NativeExecutor, values: Values
    ) -> None:
        super().__init__(code.program, executor, values)
        self._code, self._patches, self._scratch = code, patches, executor.scratch
        self._python = cpython.python_record(executor.openmp, code.threads)
        self._fault = np.array([0, 0, self._python.ctypes.data], np.int64)
        words[code.in_image] += words.ctypes.data
        words[code.at_fault] += self._fault.ctypes.data
        self._call = words[code.call_at :]
        self._run = code.connect(Method.RUN, self._call)
        self._tables: dict[str, Array] = {}  # Those of its gate.
        if len(patches) > 1:
            code.connect(Method.RESIZE, self._call)(patches, np.array(values.by_slot, np.int64))

    def open_gate(self, signature: Signature) -> bool:
        formulas, is_brief = signature.formulas, self._code.is_brief and signature.may_run_briefly
        if self._code.host_kernels or (self._code.is_literal if formulas else not is_brief):
            return False
        self._signature = signature
        sizes = list(self.values.by_slot[: len(formulas.names)]) if formulas else []
        rows = formula_rows(formulas) if formulas else []
        types = [word for shape, dtype in signature.types for word in (id(dtype), len(shape), *shape)]
        self._tables = {
            "call": self._call,
            "signature": np.array(types, np.int64),
            "used": np.array(signature.used, np.int64),
            "sizes": np.array(sizes * 2, np.int64),
            "formulas": np.array([*rows, (0, 0, "")], FORMULA),
            "values": np.empty(len(rows), np.int64),
            "patches": self._patches,
        }
        addresses = {name: table.ctypes.data for name, table in self._tables.items()}
        gate = np.array(call_contract.Gate(arguments=len(signature.types), names=len(sizes), **addresses).words())
        self.takes = self._code.connect(Method.TAKES, gate)
        if is_brief:
            self.run_briefly = self._code.connect(Method.RUN_BRIEFLY, gate)
        return True

    @functools.cached_property
    def _on_host(self) -> dict[int, Callable[[], None]]:
        return {index: self._python_call(self.program.kernels[index]) for index in self._code.host_kernels}

    def _python_call(self, kernel: Kernel) -> Callable[[], None]:
        assert kernel.anchor is not None
        operands = [self.inspect(kernel.reads[x]) for x in kernel.anchor.inputs]
        results = {number: self.inspect(write) for number, write in kernel.results.items()}
        return functools.partial(kernel.anchor.op.bind(self.values).execute, operands, results)

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        if self._code.host_kernels:
            return super().run(inputs)
        results: list[Any] = []
        if failure := self._run(self.program.setup, self.end, tuple(inputs), results):
            self._fail(failure)
        return results

    def start(self, inputs: Sequence[Any], pause: int) -> None:
        self._fail(self._run(self.program.setup, pause, tuple(inputs)))

    def resume(self, inputs: Sequence[Any], pause: int, memory: Sequence[Array | None]) -> list[Any]:
        results: list[Any] = []
        bases = (*memory, *[None] * (len(self.program.outputs) - len(memory)))
        self._fail(self._run(pause + 1, self.end, tuple(inputs), results, bases))
        return results

    def run_kernels(self, first: int, end: int) -> None:
        """The updates come after the last kernel in Python, so one call into C applies them all."""
        for index, call in self._on_host.items():
            if first <= index < end:
                self._fail(self._run(first, index))
                call()
                first = index + 1
        self._fail(self._run(first, end))

    def _fail(self, failure: int) -> None:
        """Unless it is 0."""
        if not failure:
            return
        if failure == INTERRUPTED:
            cpython.raise_fetched(self._python)
        if self._tables and (formulas := self._signature.formulas):
            self.values = Values(formulas.evaluate(self._tables["sizes"][: len(formulas.names)].tolist()) or ())
        if failure == NO_MEMORY:
            raise self.no_room_for_results()
        raise self._code.checks[failure - 1].bind(self.values).refusal(int(self._fault[1]))
