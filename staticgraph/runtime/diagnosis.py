"""Running a program one kernel at a time, to check its numbers or to time it."""

from __future__ import annotations

import statistics
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from staticgraph.backends.protocol import Executable
from staticgraph.backends.stepper import Stepper
from staticgraph.errors import NumericsError
from staticgraph.ir.dtypes import Array, is_float
from staticgraph.ir.program import Access, Kernel, Program
from staticgraph.ir.tensor import Kind, Tensor


class CheckedExecutable(Executable):
    """For a program that has one node in each kernel, and that writes its state last."""

    def __init__(self, inner: Stepper, state: Mapping[str, Tensor]) -> None:
        self.names = {variable: name for name, variable in state.items()}
        self.inner, self.program = inner, inner.program
        self.first_update = self.program.first_update
        owner = weakref.proxy(self)  # A cycle would keep an outgrown arena until the next garbage collection.
        inner.after_kernel = lambda kernel: owner._check_kernel(kernel)

    def _fault(self, access: Access) -> str | None:
        values = self.inner.inspect(access)
        if not is_float(values.dtype) or (finite := np.isfinite(values)).all():
            return None
        index = tuple(map(int, np.unravel_index(np.argmin(finite), finite.shape)))
        return f"{'NaN' if np.isnan(values[index]) else 'an infinity'} at index {index} of {values.shape}"

    def _name(self, x: Tensor) -> str:
        while x.op.kind is Kind.VIEW:
            (x,) = x.inputs
        return repr(self.names.get(x, x))

    def _check(self, node: Tensor, access: Access, reads: dict[Tensor, Access]) -> None:
        if (fault := self._fault(access)) is None:
            return
        within = f" in {node.origin.composite}" if node.origin.composite not in ("", node.op.name) else ""
        causes = [
            f"; its operand {self._name(x)} already held {held}"
            for x, read in reads.items()
            if (held := self._fault(read))
        ]
        raise NumericsError(f"{node.op.name}{within} gave {fault} ({node.origin}){''.join(causes[:1])}")

    def _check_kernel(self, kernel: Kernel) -> None:
        for node, access in kernel.writes.items():
            self._check(node, access, kernel.reads)

    def inspect(self, access: Access) -> Array:
        return self.inner.inspect(access)

    def write(self, access: Access, values: Array) -> None:
        self.inner.write(access, values)

    def start(self, inputs: Sequence[Any], pause: int) -> None:
        self.inner.feed(inputs)
        # A bad input is reported by the first operator that it spoils. If there is none, it is still reported.
        bad_inputs = [(x, fault) for x, access in self.program.inputs.items() if (fault := self._fault(access))]
        self.inner.run_kernels(0, pause)
        for x, fault in bad_inputs:
            raise NumericsError(f"input {x.name!r} holds {fault} ({x.origin})")

    def finish(self, first: int) -> list[Any]:
        self.inner.run_kernels(first, self.first_update)
        return self.inner.finish(self.first_update)

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        self.start(inputs, self.first_update)
        return self.finish(self.first_update)


def time_kernels(executable: Executable, program: Program, inputs: Sequence[Any], repeats: int) -> list[float]:
    """The median seconds of each kernel, after one round to warm up. This does update the state."""
    rounds = []
    for _ in range(repeats + 1):
        executable.feed(inputs)
        marks = [time.perf_counter()]
        for index in range(len(program.kernels)):
            executable.run_kernels(index, index + 1)
            marks.append(time.perf_counter())
        rounds.append(np.diff(marks))
    return [float(statistics.median(times)) for times in zip(*rounds[1:], strict=True)]
