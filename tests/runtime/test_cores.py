"""The default number of threads, on made-up machines."""

import os
import sys

import psutil
import pytest

from staticgraph import cores


def machine(monkeypatch, folder, allowed, logical, physical):
    monkeypatch.setattr(cores, "DEVICES", folder)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(allowed), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical=True, all=logical: all if logical else physical)


def topology(siblings):
    return {f"system/cpu/cpu{cpu}/topology/thread_siblings_list": text for cpu, text in enumerate(siblings.split())}


HYBRID = topology("0-1 0-1 2-3 2-3 4 5 6 7") | {"cpu_atom/cpus": "4-7"}
CAPACITIES = {f"system/cpu/cpu{cpu}/cpu_capacity": text for cpu, text in enumerate(["380", "380", "870", "1024"])}


@pytest.mark.parametrize(
    ("files", "allowed", "count"),
    [
        (topology("0,2 1,3 0,2 1,3"), range(4), 2),
        (topology("0,2 1,3 0,2 1,3"), [0, 1], 2),
        (topology("0,2 1,3 0,2 1,3"), [0, 2], 1),
        (HYBRID, range(8), 2),
        (HYBRID, [5, 6, 7], 3),
        (topology("0 1 2 3") | CAPACITIES, range(4), 2),
    ],
)
def test_linux_tells_the_kind_of_each_cpu(files, allowed, count, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    machine(monkeypatch, tmp_path, allowed, 8, 8)
    assert cores.performance_cores() == count


@pytest.mark.skipif(sys.platform == "darwin", reason="asks the system itself")
@pytest.mark.parametrize(
    ("allowed", "logical", "physical", "count"),
    [(8, 8, 8, 8), (16, 16, 8, 8), (4, 16, 8, 2), (32, 32, 24, 8), (6, 6, None, 6)],
)
def test_elsewhere_the_counts_decide(allowed, logical, physical, count, tmp_path, monkeypatch):
    machine(monkeypatch, tmp_path, range(allowed), logical, physical)
    assert cores.performance_cores() == count
