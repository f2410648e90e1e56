"""Starting MPI. That waits for all ranks, and some may never import this package, so it happens at the first use."""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib
import multiprocessing
import os
import signal
import stat
import sys
import threading
from types import TracebackType
from typing import Any

from staticgraph import ranks
from staticgraph.distributed.job import Job, abort, summary
from staticgraph.errors import BackendError

RANK_PROCESS = "STATICGRAPH_JOINED"  # The id of the rank's own process. Its children inherit the launcher's variables.
SECONDS_TO_REACH_THE_OTHERS = 10

_pid = os.getpid()  # A forked child has another.
_starting = threading.Lock()


def _was_spawned_by_a_rank() -> bool:
    if RANK_PROCESS in os.environ:
        return os.environ[RANK_PROCESS] != str(_pid)
    # The rank may never have imported this package. A worker then shows by its lack of MPICH's socket.
    if multiprocessing.parent_process() is None or not (socket := os.environ.get("PMI_FD", "")).isdecimal():
        return False
    try:
        return not stat.S_ISSOCK(os.fstat(int(socket)).st_mode)
    except OSError:
        return True


_is_child = _was_spawned_by_a_rank()


def _started_mpi() -> Any | None:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi if mpi is not None and mpi.Is_initialized() else None


def _start_mpi() -> Any:
    try:
        mpi = importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError, OSError) as error:
        raise BackendError(
            f"mpiexec started this process as rank {ranks.announced().rank}, but mpi4py cannot be loaded ({error}), so "
            "the processes would train apart; pip install mpi4py and an MPI such as mpich, or start without mpiexec"
        ) from None
    if not mpi.Is_initialized():
        mpi.Init_thread()
        atexit.register(lambda: mpi.Is_finalized() or mpi.Finalize())
    return mpi


def _end_job(error: BaseException) -> None:
    mpi = _started_mpi()
    if mpi is None and isinstance(error, KeyboardInterrupt):  # The launcher is already stopping the job.
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(128 + signal.SIGINT)  # Python would die by the signal, which mpiexec.gforker counts as success.
    if mpi is None:
        # The others may wait in MPI's start. If they never come, the launcher stops them when the alarm kills this one.
        if hasattr(signal, "alarm"):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(SECONDS_TO_REACH_THE_OTHERS)
        with contextlib.suppress(BackendError):
            mpi = _start_mpi()
    if mpi is not None and not mpi.Is_finalized() and mpi.COMM_WORLD.Get_size() > 1:
        abort(mpi, summary(error))


@functools.cache
def _become_a_rank() -> None:
    """From here on a failure ends the job, and children know that they are no ranks. It involves no other rank."""
    os.environ[RANK_PROCESS], previous = str(_pid), sys.excepthook

    def on_exception(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        try:
            previous(kind, error, traceback)
        finally:
            if os.getpid() == _pid:
                _end_job(error)

    sys.excepthook = on_exception
    # When a rank is killed, mpiexec.gforker stops the others with SIGQUIT, and counts no signal as a failure.
    may_handle = hasattr(signal, "SIGQUIT") and threading.current_thread() is threading.main_thread()
    if may_handle and not callable(signal.getsignal(signal.SIGQUIT)):
        signal.signal(signal.SIGQUIT, lambda number, frame: os._exit(128 + number))


def on_import() -> None:
    if _is_child and _started_mpi() is None:
        ranks.settle(ranks.Place(sharing=ranks.announced().sharing))
    elif ranks.launched():
        _become_a_rank()


@functools.cache
def _find_job() -> Job | None:
    started, expected = _started_mpi(), ranks.announced()
    if started is None and (_is_child or not ranks.launched()):
        return None
    if os.getpid() != _pid or (started is not None and started.Is_finalized()):  # MPI cannot be asked.
        return Job(started, expected.rank, expected.size, _pid) if expected.size > 1 else None
    mpi = started or _start_mpi()
    if (size := mpi.COMM_WORLD.Get_size()) < expected.size:
        raise BackendError(
            f"mpiexec started {expected.size} processes, but MPI sees {size}, so they would train apart; "
            "use the mpiexec of the MPI library that mpi4py loads"
        )
    if size == 1:
        return None
    _become_a_rank()
    job = Job(mpi, mpi.COMM_WORLD.Get_rank(), size, _pid)
    ranks.settle(expected._replace(rank=job.rank, size=size))
    if started is None:  # All ranks have just met. In a script that started MPI itself, this one may ask alone.
        job.join()
    return job


def current() -> Job | None:
    """None for a process that is alone."""
    with _starting:
        return _find_job()


def joined() -> Job:
    job = current()
    assert job is not None, "collective operators are built only in a job of several ranks"
    return job
