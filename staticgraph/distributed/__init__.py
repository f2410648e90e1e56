"""Data-parallel training on MPI. Without ``mpiexec``, everything here behaves as a job of one rank.

**Meeting.** Importing this package involves no other rank. The ranks first meet in the first call of any function here,
which starts MPI and which all of them must reach. If the script has already imported ``mpi4py.MPI``, they first meet in
``broadcast`` or ``all_reduce``. All ranks must make the same sequence of ``broadcast`` calls, and of calls and profiles
of functions that hold an ``all_reduce``. A process that a rank spawns is a job of its own. A forked one reports its
parent's rank, and gets ``BackendError`` from an exchange.

**Replicas.** Weights, optimizer slots, statistics and random state stay bit-equal, provided that MPI gives every rank
the same sum. If the ranks start from different weights, the first step raises ``ArgumentError`` on all of them. Each
rank draws its own dropout masks. Batch normalization uses each rank's own shard, and its running statistics are
averaged at every step, weighted by the size of each shard. A checkpoint holds nothing about ranks, so it resumes on any
number of them, and bit for bit on the same number.

**Cores.** Ranks that may run on the same cores divide them, unless ``threads`` or ``STATICGRAPH_THREADS`` is set. So
does NumPy's BLAS, if ``threadpoolctl`` is installed. Ranks share the cache of compiled code. On the cupy backend, NCCL
sums in device memory and needs a GPU for each rank.

**Failures.** These rules hold from the import of this package, so import it and call ``rank()`` at the top of the
script. After an aborted job, MPICH can leave an ``mpich_shm_*`` file in ``/dev/shm``.

- Ranks that built different graphs, or that make different calls, all raise ``ArgumentError`` before anything is
  summed. Batch sizes, the values of constants and extra outputs may differ.
- A rank that raises prints its traceback and aborts the job. If MPI has not started, it waits up to 10 seconds for the
  others, and then dies by a signal so that the launcher stops them.
- A rank that catches an error from the middle of a step aborts the job at its next exchange or at its exit.
- If a rank exits early, the others raise at their next exchange. If it exits before the ranks have met, they may wait
  for ever. If it is killed, the launcher stops them.
- Under ``mpiexec`` without mpi4py, or under that of another MPI, the first call raises ``BackendError``.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, overload

import numpy as np

from staticgraph.distributed import startup as _startup
from staticgraph.distributed.buckets import over_ranks
from staticgraph.errors import ArgumentError, DTypeError, ShapeError
from staticgraph.ir.dtypes import FLOAT32, is_float
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.leaves import as_tensor
from staticgraph.runtime.state import Variable

__all__ = ["all_reduce", "broadcast", "rank", "shard", "size"]

_startup.on_import()


def rank() -> int:
    """This process's number, from 0."""
    job = _startup.current()
    return 0 if job is None else job.rank


def size() -> int:
    """The number of processes."""
    job = _startup.current()
    return 1 if job is None else job.size


def shard(n: int) -> slice:
    """This rank's slice of ``range(n)``. The first ``n % size()`` ranks get one more, and a slice may be empty."""
    if not isinstance(n, int | np.integer) or n < 0:
        raise ArgumentError(f"shard: got {n!r}, expected a number of samples")
    each, extra = divmod(int(n), size())
    start = rank() * each + min(rank(), extra)
    return slice(start, start + each + (rank() < extra))


def broadcast(params: Any) -> None:
    """Give every rank the values of rank 0. It takes parameters and state, or all those of a module or a function."""
    if hasattr(params, "named_variables"):
        params.parameters()  # Refuses layers that have no weights yet.
        params = dict(params.named_variables())
    held = getattr(params, "state", params)
    many = isinstance(held, Iterable) and not isinstance(held, Tensor)
    variables = list(held.values() if isinstance(held, Mapping) else held) if many else [held]
    for variable in variables:
        if not isinstance(variable, Variable):
            raise DTypeError(f"broadcast: got {type(variable).__name__}, expected parameters, a module or a function")
    if (job := _startup.current()) is not None:
        job.broadcast(variables)


@overload
def all_reduce(grads: Tensor, op: str = "mean", *, weight: Any = None) -> Tensor: ...
@overload
def all_reduce(grads: Mapping[Any, Any], op: str = "mean", *, weight: Any = None) -> dict[Any, Tensor | None]: ...
@overload
def all_reduce(grads: Sequence[Any], op: str = "mean", *, weight: Any = None) -> list[Tensor | None]: ...
def all_reduce(grads: Any, op: str = "mean", *, weight: Any = None) -> Any:
    """The mean or the sum over all ranks, as graph nodes: of one tensor, or of each in a list or dict.

    ``weight`` is this rank's share in a mean, usually its number of samples, ``x.shape[0]``.
    A rank of weight 0 adds nothing, not even a NaN. ``None`` stays ``None``.

    Without a weight, the mean counts every rank once. With fewer samples than ranks, every rank still calls the step,
    some with empty arrays. A training step with a plain mean refuses that, and any step refuses a batch that is empty
    everywhere. A sum also takes int32 and int64, and float16 travels as float32. The gradient is that of the sum of all
    ranks' outputs. Clip gradients after this call.
    """
    if op not in ("mean", "sum"):
        raise ArgumentError(f"all_reduce: got op={op!r}, expected 'mean' or 'sum'")
    if weight is not None:
        if op == "sum":
            raise ArgumentError("all_reduce: got a weight with op='sum', expected one only with op='mean'")
        if isinstance(weight, int | float | np.number) and not 0 <= weight < np.inf:
            raise ArgumentError(f"all_reduce: got weight={weight}, expected a number of at least 0")
        weight = as_tensor(weight, "all_reduce", FLOAT32)
        if weight.shape:
            raise ShapeError(f"all_reduce: got a weight of shape {weight.shape}, expected a scalar")
    single = isinstance(grads, Tensor | np.ndarray) or not isinstance(grads, Iterable)
    given = [grads] if single else grads.values() if isinstance(grads, Mapping) else grads
    results = [None if value is None else as_tensor(value, "all_reduce") for value in given]
    present = [x for x in results if x is not None]
    for x in present:
        if not is_float(x.dtype) and (op == "mean" or x.dtype.itemsize < 4):
            raise DTypeError(f"all_reduce: got {x.dtype} with op={op!r}, expected floats, or int32 or int64 in a sum")
    if (job := _startup.current()) is not None:
        job.join()  # Before the step is compiled, whose threads depend on the ranks that share its cores.
        reduced = iter(over_ranks(present, op == "mean", weight))
        results = [None if x is None else next(reduced) for x in results]
    return results[0] if single else dict(zip(grads, results, strict=True)) if isinstance(grads, Mapping) else results
