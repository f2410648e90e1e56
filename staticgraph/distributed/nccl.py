"""Summing device arrays over the ranks, with NCCL on a stream of its own."""

from __future__ import annotations

import functools
import importlib
from collections import deque
from typing import Any

from staticgraph.distributed.job import Job
from staticgraph.distributed.startup import joined
from staticgraph.errors import BackendError


class Channel:
    """Events order NCCL's stream against the current one, so the host never waits."""

    def __init__(self, job: Job) -> None:
        self.cuda, self.nccl = importlib.import_module("cupy.cuda"), importlib.import_module("cupy.cuda.nccl")
        if not self.nccl.available:
            raise BackendError(
                "all_reduce on the cupy backend needs NCCL, which CuPy does not find; "
                "run pip install nvidia-nccl-cu12 (or nvidia-nccl-cu13 for CUDA 13)"
            )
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


def _refuse_shared_gpus(job: Job) -> None:
    """By the bus, since each rank may see its own GPU as number 0."""
    own = [job.mpi.Get_processor_name(), importlib.import_module("cupy.cuda").Device().pci_bus_id]
    with job.exchanging():
        gpus = job.gather(own)
    for rank, (host, bus) in enumerate(gpus):
        if (first := gpus.index([host, bus])) != rank:
            raise BackendError(
                f"ranks {first} and {rank} share the GPU {bus} of {host}, but all_reduce needs one for each rank; "
                "start no more ranks on a host than it has GPUs, and check CUDA_VISIBLE_DEVICES"
            )


@functools.cache
def channel() -> Channel:
    _refuse_shared_gpus(joined())
    return Channel(joined())
