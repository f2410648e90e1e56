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
from staticgraph.backends import thread_count
from staticgraph.data.pictures import Header, Shape, quiet_pillow, read_header, read_picture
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


def _headers(files: list[str]) -> Generator[Header, None, None]:
    """All are tried, so that the refusal can say how many files need attention."""
    failures = []
    with quiet_pillow(), _bar("checking", len(files)) as bar:
        for path in files:
            try:
                header = read_header(path)
            except FormatError as error:
                failures.append((path, error))
            else:
                if not failures:
                    yield header
            bar.update()
    if failures:
        (_, first), others = failures[0], [path for path, _ in failures[1:]]
        more = f"; {len(others):,} more cannot be used: {', '.join(others[:3])}{', ...' * (len(others) > 3)}"
        raise FormatError(f"{first}{more if others else ''}")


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


def _shape(headers: list[Header], request: Request) -> Shape:
    colour = any(header.is_colour for header in headers) if request.colour is None else request.colour
    height, width = request.image_size or request.usual_size(
        statistics.median_low(header.height for header in headers),
        statistics.median_low(header.width for header in headers),
    )
    return 3 if colour else 1, height, width


def decode(folder: Path, files: list[str], request: Request) -> Array:
    """The pictures as ``(n, channels, height, width)``, mapped from the disk."""
    stamps = list(map(stamp, files))
    table = RowCache(folder, (len(Header._fields),), np.int32, evicts=False).rows(files, stamps, _headers)
    headers = [Header(*row) for row in table.tolist()]
    shape = _shape(headers, request)

    def pictures(missing: list[str]) -> Generator[Array, None, None]:
        with _bar("decoding", len(missing)) as bar:
            for picture in in_threads(lambda path: read_picture(path, shape), missing):
                yield picture
                bar.update()

    as_bytes = request.keep_bytes and not any(header.is_deep for header in headers)
    return RowCache(folder, shape, np.uint8 if as_bytes else np.float32).rows(files, stamps, pictures)
