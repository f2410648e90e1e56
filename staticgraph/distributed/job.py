"""The MPI job: joining it, keeping its ranks in step, and ending all of them when one fails."""

from __future__ import annotations

import atexit
import contextlib
import hashlib
import importlib
import json
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from staticgraph import ranks
from staticgraph.cores import thread_count
from staticgraph.distributed.disagreement import ENDED, Intent, explain
from staticgraph.errors import ArgumentError, BackendError
from staticgraph.ir.dtypes import Array
from staticgraph.runtime.admission import Claim
from staticgraph.runtime.state import Variable

SPIN_SECONDS = 0.05  # A rank that has waited this long for the others to arrive sleeps between looks.
MOST_BYTES = 1 << 30  # In one broadcast, since MPI counts in 32 bits.

_yield_core = getattr(os, "sched_yield", lambda: time.sleep(0))


def digest(value: Any) -> int:
    return int.from_bytes(hashlib.blake2b(json.dumps(value).encode(), digest_size=7).digest())


def summary(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "an interrupt, from Ctrl-C or from mpiexec when another rank has died"
    return f"{type(error).__name__}: {error}".splitlines()[0]


def abort(mpi: Any, reason: str) -> NoReturn:
    world = mpi.COMM_WORLD
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    with contextlib.suppress(OSError, ValueError):
        sys.stderr.write(f"staticgraph: rank {world.Get_rank()} of {world.Get_size()} ends the job: {reason}\n")
        sys.stderr.flush()
    time.sleep(0.1)  # A launcher may drop output that it has not passed on when the abort arrives.
    world.Abort(1)
    os._exit(1)


class Job:
    """Whatever involves all ranks starts with ``agree``, so ranks that part ways are told so and never wait."""

    def __init__(self, mpi: Any, rank: int, size: int, pid: int) -> None:
        self.mpi, self.rank, self.size, self.pid = mpi, rank, size, pid
        self.comm: Any = None
        self.failure: BaseException | None = None  # What left an exchange half done.
        self.in_flight: deque[tuple[Any, Array]] = deque()
        self._joining = threading.RLock()

    def join(self) -> None:
        """The first time, wait for all ranks."""
        with self._joining:
            if self.comm is None and self.active:
                self.comm, request = self.mpi.COMM_WORLD.Idup()  # Our messages never meet the user's.
                atexit.register(self.leave)  # It runs before mpi4py finalizes, which would wait in silence.
                with self.exchanging():
                    self.wait(request, may_sleep=True)
                    ranks.settle(self.locate())
                _share_blas()

    def locate(self) -> ranks.Place:
        cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [0]
        everyone = self.gather([self.mpi.Get_processor_name(), cores])
        local = [rank for rank, (host, _) in enumerate(everyone) if host == everyone[self.rank][0]]
        sharing = sum(not set(cores).isdisjoint(everyone[rank][1]) for rank in local)
        return ranks.Place(self.rank, self.size, local.index(self.rank), sharing)

    def wait(self, request: Any, *, may_sleep: bool = False) -> None:
        """MPI's own wait would hold the core against ranks that share it, and keep signals from Python."""
        drowsy = time.monotonic() + SPIN_SECONDS
        while not request.Test():
            if may_sleep and time.monotonic() > drowsy:
                time.sleep(0.001)
            else:
                _yield_core()

    @contextlib.contextmanager
    def exchanging(self) -> Iterator[None]:
        """After an exception in here the other ranks wait for messages that will not come, so the job is lost."""
        if os.getpid() != self.pid:
            raise BackendError("a forked child is not a rank, so it cannot run all_reduce or broadcast")
        self._abort_if_failed()
        self.join()
        try:
            yield
        except BaseException as error:
            self.failure = error
            raise

    def gather(self, value: Any) -> list[Any]:
        """Every rank's ``value``, which travels as JSON."""
        text = np.frombuffer(json.dumps(value).encode(), np.uint8)
        lengths, length = np.empty(self.size, np.int64), np.array([text.size], np.int64)
        self.wait(self.comm.Iallgather(length, lengths), may_sleep=True)
        joined = np.empty(lengths.sum(), np.uint8)
        self.wait(self.comm.Iallgatherv(text, [joined, lengths.tolist()]))
        return [json.loads(part.tobytes()) for part in np.split(joined, np.cumsum(lengths)[:-1])]

    def _compare(self, intent: Intent, key: int, flag: bool) -> tuple[list[Intent], bool, bool]:
        with self.exchanging():
            extremes = np.array([key, -key, flag, -flag], np.int64)
            self.wait(self.comm.Iallreduce(self.mpi.IN_PLACE, extremes, self.mpi.MAX), may_sleep=True)
            differing = [] if extremes[0] == -extremes[1] else [Intent(*other) for other in self.gather(intent)]
        return differing, bool(extremes[2]), bool(extremes[3])

    def agree(self, intent: Intent, key: int, flag: bool = False) -> tuple[bool, bool]:
        """Raise on all ranks unless all have the same ``key``. Tell whether any rank raised ``flag``, and all did."""
        differing, some, every = self._compare(intent, key, flag)
        if differing:
            kind = BackendError if any(other.action == ENDED.action for other in differing) else ArgumentError
            raise kind(explain(differing))
        return some, every

    def broadcast(self, variables: Sequence[Variable]) -> None:
        intent = Intent("a broadcast", [f"array {index}: {v.dtype}{v.shape}" for index, v in enumerate(variables)])

        def exchange() -> None:
            self.agree(intent, digest(intent))
            with self.exchanging():
                for variable in variables:
                    value = variable.value
                    raw = value.reshape(-1).view(np.uint8)
                    for start in range(0, raw.size, MOST_BYTES):
                        self.wait(self.comm.Ibcast(raw[start : start + MOST_BYTES], root=0))
                    variable.value = value

        Claim(alone=True).run(exchange)

    def start_sum(self, array: Array) -> None:
        """Begin to replace ``array`` by its sum over the ranks."""
        self.in_flight.append((self.comm.Iallreduce(self.mpi.IN_PLACE, array, self.mpi.SUM), array))
        self.in_flight[0][0].Test()  # Many MPIs move data only while they are being called.

    def finish_sum(self) -> Array:
        """The oldest sum that was started."""
        self.wait(self.in_flight[0][0])
        return self.in_flight.popleft()[1]

    def _abort_if_failed(self) -> None:
        if self.failure is not None:
            abort(self.mpi, f"it left an exchange unfinished, after {summary(self.failure)}")

    @property
    def active(self) -> bool:
        return os.getpid() == self.pid and not self.mpi.Is_finalized()

    def leave(self) -> None:
        """Stay until all ranks end, to tell those that still count on this one."""
        if not self.active:
            return
        try:
            while self._compare(ENDED, digest(ENDED), False)[0]:
                pass
        finally:
            self._abort_if_failed()


def _share_blas() -> None:
    """NumPy's BLAS starts a thread for every core in each rank."""
    with contextlib.suppress(ImportError):
        pools = importlib.import_module("threadpoolctl").ThreadpoolController().select(user_api="blas")
        pools.limit(limits=min([thread_count(), *(pool["num_threads"] for pool in pools.info())]))
