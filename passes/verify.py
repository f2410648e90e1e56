"""An independent check of a finished program. It always runs.

It takes nothing from the planner but the program. It replays the kernels over the bytes of the arena and of the state,
and sees that each read finds the bytes that its producer wrote, laid out as the read expects them.

For a range of sizes, the arena is replayed at the typical one. Every other comparison becomes a guard of the plan, as
does the distance between neighbours in the arena, so the checks hold at each size that the plan is used for.
"""

from __future__ import annotations

import bisect
import itertools
from dataclasses import dataclass, field, replace
from operator import attrgetter

from staticgraph.errors import PlanError
from staticgraph.ir.extents import typical, typical_shape, varies
from staticgraph.ir.program import ALIGNMENT, Access, Buffer, Kernel, Program
from staticgraph.ir.sizes import row_major
from staticgraph.ir.tensor import Kind, Tensor
from staticgraph.ops.shaping import View, ints
from staticgraph.ops.slicing import Concat


def verify(program: Program) -> None:
    """Raise ``PlanError`` unless a first call and a later one, which skips the setup, are both sound."""
    memory = _Memory(program)
    memory.first_call()
    memory.start_next_call()
    if varies(*(buffer.nbytes for buffer in program.offsets)):
        _check_neighbours(program)


def _check_neighbours(program: Program) -> None:
    """Of the buffers that are in use together, each ends before the next one starts."""
    inputs = [access.buffer for access in program.inputs.values()]
    outputs = [access.buffer for _, access in program.outputs]
    moments = [list(inputs), *(list(kernel.buffers()) for kernel in program.kernels), outputs]
    # The next call needs again what this one has read of the setup.
    of_setup = {buffer for buffers in moments[1 : 1 + program.setup] for buffer in buffers}
    moments[-1] += of_setup.intersection(buffer for buffers in moments[1 + program.setup :] for buffer in buffers)
    moments[program.setup] += inputs  # The setup may run after they are fed.
    last_use = {buffer: moment for moment, buffers in enumerate(moments) for buffer in buffers}

    def place(buffer: Buffer) -> tuple[int, ...]:
        return typical_shape((program.offsets[buffer], buffer.nbytes))

    in_use: list[Buffer] = []  # By their place.
    seen: set[Buffer] = set()
    for moment, buffers in enumerate(moments):
        in_use = [buffer for buffer in in_use if last_use[buffer] >= moment]
        for buffer in buffers:
            if buffer in seen or buffer.home is not None:
                continue
            seen.add(buffer)
            index = bisect.bisect_right(in_use, place(buffer), key=place)
            in_use.insert(index, buffer)
            for below, above in itertools.pairwise(in_use[max(0, index - 1) : index + 2]):
                if program.offsets[below] + below.nbytes > program.offsets[above]:
                    raise PlanError("two buffers that are in use together overlap at some sizes")


@dataclass(eq=False)
class _Contents:
    """What a range of bytes holds: one value, or some parts of a concatenation."""

    buffer: Buffer
    start: int = 0
    hoisted: bool = False
    values: dict[Tensor, Access] = field(default_factory=dict)
    filled: int = 0


def _layout(access: Access) -> tuple[object, ...]:
    steps = [(size, stride) for size, stride in zip(access.shape, access.strides, strict=True) if size != 1]
    return access.dtype, access.offset, steps


def _same(a: Access, b: Access) -> bool:
    return a.buffer is b.buffer and (a == b or _layout(a) == _layout(b))


def _is_dense(access: Access) -> bool:
    """Then no two of its elements share a place."""
    expected = 1
    for stride, size in sorted(zip(access.strides, access.shape, strict=True), key=typical_shape):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def _check_bounds(node: Tensor, access: Access) -> None:
    low = high = access.offset
    for size, stride in zip(access.shape, access.strides, strict=True):
        if stride < 0:
            low += stride * (size - 1)
        else:
            high += stride * (size - 1)
    if low < 0 or (high + 1) * access.dtype.itemsize > access.buffer.nbytes:
        raise PlanError(f"{node!r} reaches outside its buffer of {access.buffer.nbytes} bytes")


class _Memory:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.arena: list[_Contents] = []  # By their start. None overlap.
        self.contents: dict[Buffer, _Contents] = {}  # Of the buffers that nothing has overwritten.
        self.updated: set[Tensor] = set()
        self.kept: set[_Contents] = set()  # What the setup wrote and the step read.

    def feed(self) -> None:
        for node, access in self.program.inputs.items():
            self.write(node, access, hoisted=False)

    def start_next_call(self) -> None:
        """It repeats the first call's step, so it is sound if it finds what that step read of the setup."""
        self.feed()
        if any(self.contents.get(contents.buffer) is not contents for contents in self.kept):
            raise PlanError("the next call reads a value of the setup after it is overwritten")

    def first_call(self) -> None:
        program = self.program
        self.feed()
        for index, kernel in enumerate(program.kernels):
            self.run(index, kernel)
        for node, access in program.outputs:
            self.read(node, access, "the caller")
        if missed := program.updates.keys() - self.updated:
            raise PlanError(f"{len(missed)} of the updates are never written")
        for buffer, contents in self.contents.items():
            if buffer.home in self.updated and program.updates[buffer.home] not in contents.values:
                raise PlanError(f"{buffer.home!r} is left with another value than its next one")

    def run(self, index: int, kernel: Kernel) -> None:
        for node, access in kernel.reads.items():
            self.read(node, access, f"kernel {index}")
        in_use = {self.contents.get(access.buffer) for access in kernel.reads.values()}
        if index >= self.program.setup:
            self.kept.update(contents for contents in in_use if contents is not None and contents.hoisted)
        if kernel.workspace is not None:
            workspace, lost = self.claim(kernel.workspace, hoisted=False)
            if in_use.intersection(lost):
                raise PlanError(f"the workspace of kernel {index} overlaps one of its operands")
            in_use.add(workspace)
        written: set[_Contents] = set()
        for node, access in kernel.writes.items():
            state = access.buffer.home
            if state is not None and state not in self.program.updates:
                raise PlanError(f"kernel {index} writes {node!r} over {state!r}, which has no next value")
            for lost_one in self.write(node, access, hoisted=index < self.program.setup):
                if lost_one in written or (lost_one in in_use and not self.is_in_place(kernel, node, lost_one)):
                    raise PlanError(f"kernel {index} writes {node!r} over an overlapping value while it still needs it")
            written.add(self.contents[access.buffer])
        if self.updated and any(node.op.precedes_updates for node in kernel.nodes):
            raise PlanError(f"kernel {index} can refuse the call after state was written")

    def is_in_place(self, kernel: Kernel, value: Tensor, old: _Contents) -> bool:
        """A kernel may overwrite what it reads only element for element, or as the operand that it starts from."""
        write = kernel.writes[value]
        if old.buffer is kernel.workspace or old.start != self.contents[write.buffer].start:
            return False
        heavy = kernel.nodes[: len(kernel.nodes) - len(kernel.body)]
        gathering = [*heavy, *(node for node in kernel.body if node.op.kind is Kind.GATHER)]
        for x, read in kernel.reads.items():
            if read.buffer is old.buffer:
                if _layout(read) != _layout(write):
                    return False
                is_pointwise = write.shape == kernel.shape and not any(x in node.inputs for node in gathering)
                if not is_pointwise and x is not kernel.start_of(value):
                    return False
        return True

    def claim(self, buffer: Buffer, hoisted: bool) -> tuple[_Contents, list[_Contents]]:
        """New contents for the bytes of a buffer, and the older ones that this destroys."""
        if buffer.home is not None:
            self.updated.add(buffer.home)
            lost = [self.contents[buffer]] if buffer in self.contents else []
            self.contents[buffer] = _Contents(buffer)
            return self.contents[buffer], lost
        start = self.program.offsets[buffer]
        if start < 0 or start % ALIGNMENT or start + buffer.nbytes > self.program.arena_bytes:
            raise PlanError(f"a buffer at offset {start} is misaligned, or outside the arena")
        start = typical(start)
        low = bisect.bisect_left(self.arena, start, key=attrgetter("start"))
        high = bisect.bisect_left(self.arena, start + typical(buffer.nbytes), key=attrgetter("start"))
        if low and self.arena[low - 1].start + typical(self.arena[low - 1].buffer.nbytes) > start:
            low -= 1
        lost, new = self.arena[low:high], _Contents(buffer, start, hoisted)
        for contents in lost:
            del self.contents[contents.buffer]
        self.arena[low:high], self.contents[buffer] = [new], new
        return new, lost

    def write(self, node: Tensor, access: Access, hoisted: bool) -> list[_Contents]:
        if 0 in access.shape:
            self.contents[access.buffer] = _Contents(access.buffer)
            return []
        _check_bounds(node, access)
        buffer, lost = access.buffer, list[_Contents]()
        contents, nbytes = self.contents.get(buffer), node.count * access.dtype.itemsize
        if contents is None or contents.filled + nbytes > buffer.nbytes:
            contents, lost = self.claim(buffer, hoisted)
        if nbytes == buffer.nbytes and not _is_dense(access):
            raise PlanError(f"elements of {node!r} overlap each other")
        contents.values[node] = access
        contents.filled += nbytes
        return lost

    def read(self, node: Tensor, access: Access, reader: str) -> None:
        if 0 in access.shape:
            return
        _check_bounds(node, access)
        buffer, home = access.buffer, access.buffer.home
        if home is not None and home not in self.updated and buffer not in self.contents:
            whole = Access(buffer, home.dtype, home.dims, ints(row_major(home.shape)))
            self.contents[buffer] = _Contents(buffer, values={home: whole}, filled=buffer.nbytes)
        found = _locate(node, self.contents[buffer].values) if buffer in self.contents else None
        if found is None:
            raise PlanError(f"{reader} reads {node!r} before it is written, or after it is overwritten")
        if not _same(found, access):
            raise PlanError(f"{reader} reads {node!r} at other places than it was written to")


def _locate(node: Tensor, values: dict[Tensor, Access]) -> Access | None:
    """Where ``node`` lies, by the writes of the values behind it. None if one of them is not there."""
    views = []
    while node not in values and isinstance(node.op, View):
        views.append((node, node.op))
        node = node.inputs[0]
    access = values.get(node)
    if access is None and isinstance(node.op, Concat):
        access = _locate_concatenation(node, node.op.axis, values)
    for view, op in reversed(views):
        restrided = None if access is None else op.restride(access.shape, access.strides)
        if access is None or restrided is None:
            return None
        access = Access(access.buffer, access.dtype, view.dims, restrided[0], access.offset + restrided[1])
    return access


def _locate_concatenation(node: Tensor, axis: int, values: dict[Tensor, Access]) -> Access | None:
    parts = [part for x in node.inputs if (part := _locate(x, values)) is not None]
    if len(parts) < len(node.inputs):
        return None
    first, start = parts[0], 0
    step = first.strides[axis] if len(parts) == 1 else (parts[1].offset - first.offset) // first.shape[axis]
    whole = replace(first, shape=node.dims, strides=(*first.strides[:axis], step, *first.strides[axis + 1 :]))
    for part in parts:
        expected = Access(whole.buffer, whole.dtype, part.shape, whole.strides, whole.offset + start * step)
        if not _same(part, expected):
            raise PlanError(f"the parts of {node!r} do not lie side by side")
        start += part.shape[axis]
    if not _is_dense(whole):
        raise PlanError(f"the parts of {node!r} overlap")
    return whole
