"""Reading many pictures: on several threads, with a progress bar, and through the cache."""

from __future__ import annotations

import statistics
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from staticgraph import ranks
from staticgraph.cores import thread_count
from staticgraph.data.picture_files import quiet_pillow
from staticgraph.data.pictures import SUMMARY, Shape, read_picture, read_summary
from staticgraph.data.request import Request
from staticgraph.data.row_cache import RowCache, stamp
from staticgraph.errors import FormatError
from staticgraph.ir.dtypes import Array

MOST_THREADS = 8  # Each holds a whole picture.
FILES_IN_A_TASK = 16
SECONDS_BEFORE_BAR = 0.5


def _bar(action: str, total: int) -> tqdm[Any]:
    in_log = not sys.stderr.isatty()
    hidden, pause = ranks.place().rank > 0, 1 if in_log else 0.1
    return tqdm(
        desc=action,
        total=total,
        unit=" pictures",
        delay=SECONDS_BEFORE_BAR,
        mininterval=pause,
        ascii=in_log,
        disable=hidden,
    )


def in_threads(read: Callable[[str], Any], files: Sequence[str]) -> Generator[Any, None, None]:
    """The results in order. Only a few tasks run ahead, which bounds the memory."""
    threads, ended = min(thread_count(), MOST_THREADS), threading.Event()
    running: deque[Future[list[Any]]] = deque()

    def task(start: int) -> list[Any]:
        return [read(path) for path in files[start : start + FILES_IN_A_TASK] if not ended.is_set()]

    with quiet_pillow(), ThreadPoolExecutor(threads) as pool:
        try:
            for start in range(0, len(files), FILES_IN_A_TASK):
                running.append(pool.submit(task, start))
                if len(running) > threads:
                    yield from running.popleft().result()
            while running:
                yield from running.popleft().result()
        finally:
            ended.set()


def _cached(cache: RowCache, files: list[str], read: Callable[[str], Array], action: str) -> Array:
    def rows(missing: list[str]) -> Generator[Array, None, None]:
        with _bar(action, len(missing)) as bar:
            for row in in_threads(read, missing):
                yield row
                bar.update()

    return cache.rows(files, list(map(stamp, files)), rows)


def _summary_or_zeros(path: str) -> Array:
    try:
        return read_summary(path)
    except FormatError:
        return np.zeros(1, SUMMARY)


def summarize(folder: Path, files: list[str]) -> tuple[Array, dict[int, FormatError]]:
    """A ``SUMMARY`` of each file, and by their places what is wrong with those that cannot be used."""
    cache = RowCache(folder, (1,), SUMMARY, evicts=False)
    summaries = _cached(cache, files, _summary_or_zeros, "checking")[:, 0].copy()
    failures = {}
    with quiet_pillow():
        for place in np.flatnonzero(summaries["height"] == 0).tolist():
            try:
                summaries[place] = read_summary(files[place])[0]  # The cache keeps no cause, and that may have passed.
            except FormatError as error:
                failures[place] = error
    return summaries, failures


def _shape(summaries: Array, request: Request) -> Shape:
    colour = summaries["is_colour"].any() if request.colour is None else request.colour
    height, width = request.size_of_pictures(
        statistics.median_low(summaries["height"].tolist()), statistics.median_low(summaries["width"].tolist())
    )
    return 3 if colour else 1, height, width


def decode(folder: Path, files: list[str], summaries: Array, request: Request) -> Array:
    """The pictures as ``(n, channels, height, width)``, mapped from the disk."""
    shape = _shape(summaries, request)
    as_bytes = request.keep_bytes and not summaries["is_deep"].any()
    cache = RowCache(folder, shape, np.uint8 if as_bytes else np.float32)
    return _cached(cache, files, lambda path: read_picture(path, shape), "decoding")
