"""Summing device arrays over the ranks, with NCCL on a stream of its own."""

from __future__ import annotations

import functools
import importlib
from collections import deque
from typing import Any

from staticgraph.distributed.job import Job, joined
from staticgraph.errors import BackendError


class Channel:
    """Events order NCCL's stream against the current one, so the host never waits."""

    def __init__(self, job: Job) -> None:
        self.cuda, self.nccl = importlib.import_module("cupy.cuda"), importlib.import_module("cupy.cuda.nccl")
        if not self.nccl.available:
            raise BackendError("all_reduce on the cupy backend needs NCCL, which CuPy does not find")
        own = self.nccl.get_unique_id() if job.rank == 0 else ()
        # CuPy's id is a tuple of ints or bytes, by its version.
        is_bytes, values = job.gather([isinstance(own, bytes), list(own)])[0]
        self.comm = self.nccl.NcclCommunicator(job.size, bytes(values) if is_bytes else tuple(values), job.rank)
        self.stream = self.cuda.Stream(non_blocking=True)
        self.in_flight: deque[Any] = deque()

    def start_sum(self, array: Any) -> None:
        self.stream.wait_event(self.cuda.get_current_stream().record())
        dtype, address = getattr(self.nccl, f"NCCL_{array.dtype.name.upper()}"), array.data.ptr
        self.comm.allReduce(address, address, array.size, dtype, self.nccl.NCCL_SUM, self.stream.ptr)
        self.in_flight.append(self.stream.record())

    def finish_sum(self) -> None:
        self.cuda.get_current_stream().wait_event(self.in_flight.popleft())


@functools.cache
def channel() -> Channel:
    return Channel(joined())
