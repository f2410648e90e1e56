"""The memory and the streams of an emulated GPU.

Work waits on its stream until something synchronizes, so a missing wait gives stale values here too.
"""

import bisect
import ctypes
import weakref
from collections import Counter, deque

import numpy as np

FENCE = 256  # Bytes on both sides of an allocation, which nothing may write. Also its alignment.
CAPACITY = 1 << 32


class Violation(AssertionError):
    """What a real GPU would refuse, crash on or silently get wrong."""


class Allocation:
    """It starts as all bits set, which is NaN in every float type."""

    def __init__(self, machine, nbytes, kind):
        machine.refuse_in_capture("an allocation")
        if nbytes > CAPACITY:
            raise MemoryError(f"out of memory allocating {nbytes} bytes")
        raw = np.full(nbytes + 3 * FENCE, 0xFF, np.uint8)
        self.fenced = raw[-raw.ctypes.data % FENCE :][: nbytes + 2 * FENCE]
        self.bytes, self.kind = self.fenced[FENCE : FENCE + nbytes], kind
        self.start = self.fenced.ctypes.data + FENCE
        machine.register(self)

    def check_fences(self):
        if self.fenced[:FENCE].tobytes() + self.fenced[-FENCE:].tobytes() != b"\xff" * (2 * FENCE):
            raise Violation("a kernel wrote outside its allocation")


class Machine:
    def __init__(self):
        self.allocations, self.starts = weakref.WeakValueDictionary(), []
        self.null_stream = Stream(self)
        self.streams, self.current = {}, [self.null_stream]
        self.capturing = None
        self.counts = Counter()
        self.pooled = []  # The sizes of freed device memory, which CuPy's pool keeps from the driver.

    def register(self, allocation):
        if len(self.starts) > 2 * len(self.allocations) + 64:
            self.starts = sorted(self.allocations)
        self.allocations[allocation.start] = allocation
        bisect.insort(self.starts, allocation.start)
        if allocation.kind == "device":
            if allocation.bytes.size in self.pooled:
                self.pooled.remove(allocation.bytes.size)
            weakref.finalize(allocation, self.pooled.append, allocation.bytes.size)

    def held_bytes(self):
        return sum(self.pooled) + sum(a.bytes.size for a in self.allocations.values() if a.kind == "device")

    def find(self, address, nbytes=1):
        """The live allocation that holds these bytes, or None for ordinary host memory."""
        for index in reversed(range(bisect.bisect_right(self.starts, address))):
            if (found := self.allocations.get(self.starts[index])) is not None:
                return found if address + nbytes <= found.start + found.bytes.size else None
        return None

    def on_device(self, address, nbytes, what):
        found = self.find(address, nbytes)
        if found is None or found.kind != "device":
            raise Violation(f"{what} is not live device memory")
        return found

    def refuse_in_capture(self, what):
        if self.capturing is not None:
            raise Violation(f"{what} during capture")

    def stream(self, non_blocking=False):
        stream = Stream(self)
        self.streams[stream.ptr] = stream
        return stream

    def memcpy(self, target, source, nbytes, kind, stream):
        name, stream = {1: "uploads", 2: "downloads", 3: "device copies"}[kind], self.streams[stream]
        hosts = []

        def check():
            for address, on_device in ((target, kind != 2), (source, kind != 1)):
                if on_device:
                    self.on_device(address, nbytes, f"one side of these {name}")
                elif (found := self.find(address)) is not None and found.kind == "device":
                    raise Violation(f"device memory is the host's side of these {name}")
                else:
                    hosts.append(found)

        def move(source=source):
            check()
            ctypes.memmove(target, source, nbytes)

        check()
        pageable = None in hosts
        self.counts[f"pageable {name}" if pageable else name] += 1
        if pageable:
            self.refuse_in_capture("a copy with pageable memory")
        if pageable and kind == 1:  # The driver stages it at once.
            staged = ctypes.string_at(source, nbytes)
            stream.put(lambda: move(staged))
        else:
            stream.put(move)

    def memset(self, address, value, nbytes, stream):
        self.on_device(address, nbytes, "the target of a memset")
        self.streams[stream].put(lambda: ctypes.memset(address, value, nbytes))


class Event:
    def __init__(self, block=False, disable_timing=False):
        self.mark = None


class Stream:
    def __init__(self, machine):
        self.machine, self.ptr = machine, id(self)
        self.queue, self.finished, self.recording = deque(), 0, None

    def __enter__(self):
        self.machine.current.append(self)
        return self

    def __exit__(self, *unused):
        self.machine.current.pop()

    def put(self, work):
        if self.recording is None:
            self.machine.refuse_in_capture("work on another stream")
        (self.queue if self.recording is None else self.recording).append(work)

    def drain(self, until=np.inf):
        while self.queue and self.finished < until:
            self.finished += 1
            self.queue.popleft()()

    def synchronize(self):
        self.machine.refuse_in_capture("a synchronization")
        self.machine.counts["synchronizations"] += 1
        self.drain()

    def record(self, event=None):
        event = event or Event()
        event.mark = self, self.finished + len(self.queue)
        return event

    def wait_event(self, event):
        self.machine.refuse_in_capture("a wait for uncaptured work")
        stream, until = event.mark
        self.put(lambda: stream.drain(until))

    def begin_capture(self, mode=None):
        self.machine.refuse_in_capture("another capture")
        if self is self.machine.null_stream:
            raise Violation("a capture on the default stream")
        self.machine.capturing, self.recording = self, []

    def end_capture(self):
        graph, self.machine.capturing, self.recording = Graph(self.recording), None, None
        return graph


class Graph:
    def __init__(self, nodes):
        self.nodes = nodes

    def launch(self, stream):
        stream.machine.counts["graph launches"] += 1
        for node in self.nodes:
            stream.put(node)
