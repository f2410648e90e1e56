"""Counting the cores that are worth a thread. A step waits for its slowest thread, and one thread fills a core's
vector units, so neither efficiency cores nor hyperthreads count.

Efficiency cores do count if the process has no others. On Linux they are Intel's Atom cores, and Arm cores below 60% of
the fastest. macOS reports its performance cores. Elsewhere, if only some cores have two threads, those are the
performance cores.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import sys
from pathlib import Path

import psutil

from staticgraph.errors import ArgumentError
from staticgraph.ranks import place

MOST_THREADS = 256
DEVICES = Path("/sys/devices")
LEAST_CAPACITY = 0.6  # Of the fastest core. Arm's middle cores have more, and its little ones less.


def _listed(file: Path) -> set[int]:
    """From Linux's lists of CPUs, such as ``0-3,8``."""
    ranges = (part.split("-") for part in file.read_text().strip().split(",") if part)
    return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}


@functools.cache
def _on_linux(allowed: frozenset[int], devices: Path) -> int:
    """psutil counts the whole machine, and does not tell which CPUs share a core, or of what kind they are."""
    atoms = _listed(file) if (file := devices / "cpu_atom/cpus").exists() else set()
    folders = [devices / f"system/cpu/cpu{cpu}" for cpu in allowed - atoms or allowed]
    capacities = [int(file.read_text()) if (file := folder / "cpu_capacity").exists() else 1 for folder in folders]
    least = LEAST_CAPACITY * max(capacities)
    fast = (folder for folder, capacity in zip(folders, capacities, strict=True) if capacity >= least)
    return len({(folder / "topology/thread_siblings_list").read_text() for folder in fast})


def _on_apple_silicon() -> int:
    """0 on any other Mac."""
    count = ctypes.c_int(0)
    size = ctypes.c_size_t(ctypes.sizeof(count))
    name = b"hw.perflevel0.physicalcpu"
    ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(count), ctypes.byref(size), None, ctypes.c_size_t(0))
    return count.value


def performance_cores() -> int:
    """Among those that this process may run on."""
    logical = psutil.cpu_count() or 1
    allowed = frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(logical))
    try:
        return _on_linux(allowed, DEVICES)
    except (OSError, ValueError):  # Another system, or a sandbox that hides the topology.
        cores = psutil.cpu_count(logical=False) or logical
    if sys.platform == "darwin":
        cores = _on_apple_silicon() or cores
    elif cores < logical < 2 * cores:  # Only the performance cores have a second thread.
        cores = logical - cores
    return math.ceil(len(allowed) * cores / logical)


def _cgroup_cores(root: Path = Path("/")) -> float:
    """The least CPU quota of this process's cgroup and those above it, under cgroup v2 or v1."""
    try:
        memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return math.inf
    quotas = [math.inf]
    for _, controllers, group in memberships:
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount, names = ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]) if controllers else ("", ["cpu.max"])
        own = Path(group.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / mount / path for path in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError):  # No quota reads "max" in v2, and -1 in v1.
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                quotas.append(quota / period if quota > 0 and period > 0 else math.inf)
    return min(quotas)


def usable_cores() -> int:
    """Ranks that may run on the same cores divide them."""
    return min(max(1, math.ceil(min(performance_cores(), _cgroup_cores())) // place().sharing), MOST_THREADS)


def thread_count(threads: int | None = None) -> int:
    given = os.environ.get("STATICGRAPH_THREADS") or None if threads is None else threads
    if given is None:
        return usable_cores()
    if not str(given).strip().isdecimal() or not 1 <= int(given) <= MOST_THREADS:
        name = "STATICGRAPH_THREADS" if threads is None else "threads"
        raise ArgumentError(f"got {name}={given!r}, expected a whole number from 1 to {MOST_THREADS}")
    return int(given)
