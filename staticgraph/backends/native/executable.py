"""A program as an array of ``sg_kernel``, which one foreign call runs with the GIL released."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from staticgraph.backends.native import library
from staticgraph.backends.native.launch import PARTS, Launch
from staticgraph.backends.native.source import Unit
from staticgraph.backends.native.toolchain import Toolchain
from staticgraph.backends.protocol import HostExecutable
from staticgraph.ir.dtypes import Array
from staticgraph.ir.program import Access, Kernel, Program
from staticgraph.ir.variable import Variable

RUNTIME = Unit("sg_run", "runtime.h")
KERNEL_WORDS = 3 * len(PARTS) + 7


@functools.cache
def runner(toolchain: Toolchain) -> tuple[Callable[[int, int], int | None], library.Library]:
    """``sg_run`` and its library, which is kept for good since the pool's threads live in it."""
    runtime = library.load([RUNTIME], toolchain)[RUNTIME]
    return ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)(runtime.address(RUNTIME.symbol)), runtime


def flushes_denormals(program: Program, kernel: Kernel) -> bool:
    """They are very slow on some processors. Weights and moments decay into them, and products meet those."""
    return kernel.anchor is not None or any(
        isinstance(state, Variable) and state.trainable for state in program.updates
    )


class NativeExecutable(HostExecutable):
    def __init__(
        self, program: Program, arena: Array, scratch: Array, launches: Sequence[Launch | None], toolchain: Toolchain
    ) -> None:
        super().__init__(program, arena)
        self._scratch = scratch
        self._run = runner(toolchain)[0]
        self._checks = [() if launch is None else launch.checks for launch in launches]
        units = dict.fromkeys(part.unit for launch in launches if launch is not None for part in launch.parts.values())
        self._libraries = library.load(units, toolchain)
        self._functions = {unit: held.address(unit.symbol) for unit, held in self._libraries.items()}
        self._fault = np.zeros(2, np.int64)
        self._tables: list[Array] = []
        self._kernels = np.zeros((len(launches), KERNEL_WORDS), np.uint64)
        self._start, self._pitch = self._kernels.ctypes.data, KERNEL_WORDS * 8
        self._on_host: dict[int, Callable[[], None]] = {}
        for index, (kernel, launch) in enumerate(zip(program.kernels, launches, strict=True)):
            if launch is not None:
                self._kernels[index] = self._words(kernel, launch)
            elif (node := kernel.anchor) is not None:
                operands = [self.inspect(kernel.reads[x]) for x in node.inputs]
                self._on_host[index] = functools.partial(node.op.execute, operands, self.inspect(kernel.writes[node]))

    def _address(self, access: Access) -> int:
        return int(self.memory(access.buffer).ctypes.data) + access.offset * access.dtype.itemsize

    def _table(self, words: Sequence[int]) -> int:
        self._tables.append(np.array(words, np.int64))
        return int(self._tables[-1].ctypes.data)

    def _words(self, kernel: Kernel, launch: Launch) -> list[int]:
        words = []
        for part in map(launch.parts.get, PARTS):
            if part is None:
                words += [0, 0, 0]
            else:
                args = self._table([*map(self._address, part.args)])
                words += [self._functions[part.unit], args, self._table(part.streams)]
        workspace = self.arena if kernel.workspace is None else self.memory(kernel.workspace)
        pointers = [self._table(launch.params), workspace.ctypes.data, self._scratch.ctypes.data]
        pointers += [self._scratch.shape[1], self._fault.ctypes.data]
        return [*words, *pointers, launch.threads, flushes_denormals(self.program, kernel)]

    def _run_range(self, first: int, end: int) -> None:
        if failed := self._run(self._start + first * self._pitch, self._start + end * self._pitch):
            number, index = self._fault.tolist()
            self._fault[:] = 0
            raise self._checks[(failed - self._start) // self._pitch][number - 1].refusal(index)

    def run(self, inputs: Sequence[Any], setup: bool) -> list[Any]:
        self.feed(inputs)
        first = 0 if setup else self.program.setup
        for index, call in self._on_host.items():
            self._run_range(first, index)
            call()
            first = index + 1
        self._run_range(first, len(self._checks))
        return self.results()

    def run_kernel(self, index: int) -> None:
        if index in self._on_host:
            self._on_host[index]()
        else:
            self._run_range(index, index + 1)
