"""Where this process stands in a job that ``mpiexec`` started. Asking needs no MPI."""

from __future__ import annotations

import os
from typing import NamedTuple


class Place(NamedTuple):
    rank: int = 0
    size: int = 1
    local_rank: int = 0  # Among the ranks of this host.
    sharing: int = 1  # The ranks that may run on the same cores, this one included.


_settled: Place | None = None


def _number(*names: str, default: int) -> int:
    return next((int(value) for name in names if (value := os.environ.get(name, "")).isdecimal()), default)


def announced() -> Place:
    """What the launcher's environment says: that of MPICH and its relatives, of Open MPI, or of PMIx."""
    rank = _number("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_ID", default=0)
    size = _number("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", default=rank + 1)
    local_rank = _number("MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID", default=rank)
    sharing = _number("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE", default=size)
    return Place(rank, size, local_rank, max(1, sharing))


def launched() -> bool:
    """Whether there may be other ranks. Some launchers give a rank and leave the size to MPI."""
    sized = "PMI_SIZE" in os.environ or "OMPI_COMM_WORLD_SIZE" in os.environ
    return announced().size > 1 or (not sized and ("PMIX_RANK" in os.environ or "PMI_ID" in os.environ))


def settle(known: Place) -> None:
    """Record what MPI itself says."""
    global _settled
    _settled = known


def place() -> Place:
    return announced() if _settled is None else _settled
