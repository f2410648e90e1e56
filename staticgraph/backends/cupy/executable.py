"""A program on the GPU. Its first call launches kernel after kernel, and later ones replay a CUDA graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from staticgraph.backends.cupy.commands import FLAG, SCRATCH, Command, Gemm, Launch
from staticgraph.backends.cupy.device import Device
from staticgraph.backends.cupy.state import device_copy
from staticgraph.backends.cupy.views import span
from staticgraph.backends.protocol import Executable
from staticgraph.backends.signals import interrupts_held_back
from staticgraph.backends.storage import Stored
from staticgraph.ir.dtypes import Array
from staticgraph.ir.program import Access, Kernel, Program
from staticgraph.ir.tensor import Kind, Op, Tensor
from staticgraph.ops.indexing import CheckIndex
from staticgraph.ops.shaping import Ints

Call = Callable[[], None]


def _byte_strides(access: Access) -> Ints:
    return tuple(stride * access.dtype.itemsize for stride in access.strides)


class CupyExecutable(Executable):
    def __init__(
        self,
        program: Program,
        commands: Sequence[Sequence[Command]],
        checks: Sequence[CheckIndex],
        device: Device,
        arena: Any,
        tf32: bool,
    ) -> None:
        self.program, self.device, self.arena, self._checks, self._tf32 = program, device, arena, checks, tf32
        self._constants: dict[Op, Any] = {}
        self._flag, self._host_flag = device.empty(FLAG.shape, FLAG.dtype), device.pinned(FLAG.shape, FLAG.dtype)
        self._unchecked = False  # An index check has been launched since the flag was last read.
        self._updated = [device_copy(v, device) for v in program.updates if isinstance(v, Stored)]
        self._inputs = [(access, self._address(access)) for access in program.inputs.values()]
        self._outputs = [(access, self._address(access)) for _, access in program.outputs]
        self._staging: dict[int, Array] = {}
        kernels = list(zip(program.kernels, commands, strict=True))
        self._calls = [[self._bind(command, kernel) for command in own] for kernel, own in kernels]
        self._checking = [any(isinstance(node.op, CheckIndex) for node in k.body) for k in program.kernels]
        # Python cannot be captured, so each operator that runs there ends one graph and starts the next.
        self._on_host = {
            index: kernel.anchor
            for index, kernel in enumerate(program.kernels)
            if kernel.anchor is not None and kernel.anchor.op.kind is Kind.HOST
        }
        cuts = sorted({0, program.setup, len(kernels), *self._on_host, *(index + 1 for index in self._on_host)})
        self._stretches = [(range(*ends), any(self._checking[slice(*ends)])) for ends in itertools.pairwise(cuts)]
        self._graphs: dict[range, Call] = {}
        self._has_run = False
        self._first_update = program.first_update
        device.follow_caller()
        device.clear(self._flag.data.ptr, self._flag.nbytes)
        device.synchronize()

    def _memory(self, access: Access) -> tuple[Any, int]:
        """The CuPy array that holds an access, and the bytes before its first element."""
        buffer, start = access.buffer, access.offset * access.dtype.itemsize
        if buffer is FLAG.buffer:
            return self._flag, 0
        if buffer.home is None:
            return self.arena, self.program.offsets[buffer] + start
        if isinstance(buffer.home, Stored):
            return device_copy(buffer.home, self.device).memory, start
        op = buffer.home.op
        if op not in self._constants:
            self._constants[op] = self.device.empty((buffer.nbytes,))
            self.device.follow_caller()
            self.device.upload(self._constants[op].data.ptr, op.reference())
        return self._constants[op], start

    def _address(self, access: Access) -> int:
        memory, start = self._memory(access)
        return int(memory.data.ptr) + start

    def _bind(self, command: Gemm | Launch, kernel: Kernel) -> Call:
        def address(access: Access) -> int:
            if access.buffer is not SCRATCH:
                return self._address(access)
            assert kernel.workspace is not None
            return self._address(Access(kernel.workspace, access.dtype, (), (), access.offset))

        if isinstance(command, Gemm):
            return self.device.blas.bind(command, address, self._tf32, kernel.precision == "bfloat16")
        return self.device.bind(command, [address(arg) if isinstance(arg, Access) else arg for arg in command.args])

    @contextmanager
    def _working(self) -> Iterator[None]:
        """Whatever happens inside, the stream is idle afterwards and the flag is clear."""
        with self.device.active():
            try:
                yield
            finally:
                for copy in self._updated:
                    copy.ahead = True
                self._settle()

    def _settle(self) -> None:
        """Wait for the GPU, and raise if it met a bad index."""
        unchecked, device = self._unchecked, self.device
        if unchecked:
            device.download(self._host_flag, self._flag.data.ptr)
        device.synchronize()
        if unchecked and self._host_flag[0]:
            number, index = self._host_flag.tolist()
            device.clear(self._flag.data.ptr, self._flag.nbytes)
            device.synchronize()
            self._unchecked = False
            raise self._checks[number - 1].refusal(index)
        self._unchecked = False

    def _feed(self, inputs: Sequence[Any]) -> None:
        device = self.device
        device.follow_caller()
        for place, ((access, address), array) in enumerate(zip(self._inputs, inputs, strict=True)):
            if not isinstance(array, np.ndarray):
                device.copy(address, array.data.ptr, array.nbytes)
                continue
            if place not in self._staging:
                self._staging[place] = device.pinned(access.shape, access.dtype)
            self._staging[place][...] = array
            device.upload(address, self._staging[place])

    def _fetch(self, access: Access) -> tuple[Array, Array, int]:
        """A host copy of an access, the run of memory that holds it, and the address that this came from."""
        if 0 in access.shape:
            return np.empty(access.shape, access.dtype), np.empty(0, access.dtype), 0
        elements = span(access)
        run, before = np.empty(len(elements), access.dtype), (access.offset - elements.start) * access.dtype.itemsize
        address = self._address(access) - before
        self.device.download(run, address)
        self.device.synchronize()
        return np.ndarray(access.shape, access.dtype, run.data, before, _byte_strides(access)), run, address

    def _run_in_python(self, kernel: Kernel, node: Tensor) -> None:
        device, reads = self.device, [kernel.reads[x] for x in node.inputs]
        if self._unchecked:  # It must not see what follows from a bad index.
            self._settle()
        if (on_device := getattr(node.op, "execute_on_device", None)) is not None:
            accesses = [*reads, kernel.writes[node]]
            *operands, out = (device.view(*self._memory(a), a.shape, a.dtype, _byte_strides(a)) for a in accesses)
            with device.stream:
                on_device(operands, out)
            return
        # A result may lie between other values, which must stay.
        fetched = {index: self._fetch(write) for index, write in kernel.results.items()}
        node.op.execute(
            [self._fetch(read)[0] for read in reads], {index: out for index, (out, _, _) in fetched.items()}
        )
        for _, run, address in fetched.values():
            device.upload(address, run)
        device.synchronize()

    def _launch(self, index: int) -> None:
        if index in self._on_host:
            self._run_in_python(self.program.kernels[index], self._on_host[index])
        self._unchecked |= self._checking[index]
        for call in self._calls[index]:
            call()

    def _launch_all(self, first: int, end: int) -> None:
        for index in range(first, min(end, self._first_update)):
            self._launch(index)
        if end > self._first_update:
            with interrupts_held_back():
                for index in range(max(first, self._first_update), end):
                    self._launch(index)

    def _finish(self, first: int) -> list[Any]:
        device = self.device
        # Before any update, since there may be no room for them.
        results = [device.empty(access.shape, access.dtype) for access, _ in self._outputs]
        for stretch, checking in self._stretches:
            # cuBLAS and the driver load code at its first use, which a capture may not allow.
            if not self._has_run or stretch.start in self._on_host or stretch.start < max(first, self.program.setup):
                self._launch_all(max(first, stretch.start), stretch.stop)
                continue
            if stretch not in self._graphs:
                self._graphs[stretch] = device.capture([call for i in stretch for call in self._calls[i]])
            self._unchecked |= checking
            self._graphs[stretch]()
        self._has_run = True
        device.follow_caller()
        for result, (_, address) in zip(results, self._outputs, strict=True):
            device.copy(result.data.ptr, address, result.nbytes)
        return results

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        with self._working():  # Once, since each time waits for the GPU.
            self._feed(inputs)
            return self._finish(self.program.setup)

    def finish(self, first: int) -> list[Any]:
        with self._working():
            return self._finish(first)

    def feed(self, inputs: Sequence[Any]) -> None:
        with self._working():
            self._feed(inputs)

    def run_kernels(self, first: int, end: int) -> None:
        with self._working():
            self.device.follow_caller()
            self._launch_all(first, end)

    def inspect(self, access: Access) -> Array:
        with self.device.active():
            return self._fetch(access)[0]

    def write(self, access: Access, values: Array) -> None:
        dense = np.ascontiguousarray(values)
        with self._working():
            self.device.upload(self._address(access), dense)

    def copy(self, target: Access, source: Access) -> None:
        with self.device.active():
            self.device.copy(self._address(target), self._address(source), target.shape[0])

    def clear(self, target: Access) -> None:
        with self.device.active():
            self.device.clear(self._address(target), target.shape[0])
