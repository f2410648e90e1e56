"""What all benchmarks share: a timer that takes turns, child processes, and the printing of tables.

Chainer's Python 3.9 imports this too, and so does a child that must take staticgraph from another checkout.
So it uses only the standard library.
"""

import contextlib
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).resolve().parents[2]
# With glibc keeping what is freed, PyTorch stops faulting its pages in again and runs up to 1.6x faster.
KEEP_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 36)}
ATTEMPTS = 5


def timed(call, *arguments):
    """The seconds of one call."""
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def burst(call, seconds=0.4, most=60):
    """The median seconds of a call. The cap keeps a memorised batch from driving the gradients into denormals."""
    times = []
    while len(times) < 2 or (sum(times) < seconds and len(times) < most):
        times.append(timed(call))
    return statistics.median(times)


def stolen_seconds():
    """For how long the host has given this virtual machine's cores to others. Only Linux tells."""
    import psutil

    return getattr(psutil.cpu_times(), "steal", 0.0)


def take_turns(turns, rounds, pause=0.15):
    """The seconds that each of the ``turns`` reports in each round. So all meet the same load on the machine.

    In the ``pause`` before a turn, the threads of the last one stop spinning.
    """
    times = [[] for _ in turns]
    for number in range(rounds):
        places = range(len(turns))
        for place in reversed(places) if number % 2 else places:
            times[place].append(_undisturbed(turns[place], pause))
    return times


def _undisturbed(turn, pause):
    for _ in range(ATTEMPTS):
        time.sleep(pause)
        stolen, start = stolen_seconds(), time.perf_counter()
        seconds = turn()
        elapsed = time.perf_counter() - start
        if stolen_seconds() - stolen <= 0.02 + 0.05 * elapsed:
            return seconds
        if elapsed > 5:
            break
    print("The host took the cores away during a turn: run it again.", file=sys.stderr)
    return seconds


def alternate(*calls, rounds, seconds=0.4, pause=0.15):
    """The median seconds of each call, from bursts in turns."""
    for call in calls:
        call()
    times = take_turns([partial(burst, call, seconds) for call in calls], rounds, pause)
    return list(map(statistics.median, times))


class Child(contextlib.AbstractContextManager):
    """Runs a generator function of this package in a new process. Its arguments and values pass as JSON.

    The child starts on its first value at once, and on each later one when that is asked for.
    """

    def __init__(self, generator, *arguments, env=(), python=(sys.executable,)):
        self._call = json.dumps([generator.__module__, generator.__name__, *arguments])
        self._has_answered = False
        self._process = subprocess.Popen(
            [*python, "-m", __name__, self._call],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=ROOT,
            env=os.environ | dict(env),
        )

    def __iter__(self):
        return self

    def __next__(self):
        if self._has_answered:
            print(file=self._process.stdin, flush=True)
        self._has_answered = True
        if line := self._process.stdout.readline():
            return json.loads(line)
        if status := self._process.wait():
            raise SystemExit(f"{self._call} stopped with status {status}")
        raise StopIteration

    def __exit__(self, kind, *_):
        if kind is not None:
            self._process.terminate()
        self._process.communicate()


def _serve(module, name, *arguments):
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What an engine prints must not be taken for a reply.
    for value in getattr(importlib.import_module(module), name)(*arguments):
        print(json.dumps(value), file=replies, flush=True)
        if not sys.stdin.readline():
            return


@contextlib.contextmanager
def empty_caches():
    """Inside, this process and its children find nothing compiled."""
    with tempfile.TemporaryDirectory() as empty:
        caches = {"STATICGRAPH_CACHE": f"{empty}/ours", "TORCHINDUCTOR_CACHE_DIR": f"{empty}/torch", "TMPDIR": empty}
        with mock.patch.dict(os.environ, caches):
            yield


def chosen(table, names):
    """The entries that were asked for, or else all."""
    if unknown := [name for name in names if name not in table]:
        raise SystemExit(f"got {unknown[0]}, expected some of {', '.join(table)}")
    return {name: table[name] for name in names or table}


def mean_and_least(ratios):
    return f"geometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}, most {max(ratios):.2f}"


def print_table(rows):
    """Prints each row as it comes. A dict holds cells by their titles, and a string is a line of its own."""
    titles = None
    for row in rows:
        if isinstance(row, str):
            print(f"\n{row}", flush=True)
            continue
        widths = [max(len(title), 9 if place else 22) for place, title in enumerate(row)]
        lines = [row.values()] if list(row) == titles else [row, row.values()]
        titles = list(row)
        for cells in lines:
            print("  ".join(map(str.ljust, map(str, cells), widths)).rstrip(), flush=True)


if __name__ == "__main__":
    _serve(*json.loads(sys.argv[1]))
