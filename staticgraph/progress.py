"""A line on the terminal that tells what a long compilation is doing.

tqdm only formats it. Its own bars would leave a thread behind, and fix the start method of ``multiprocessing``.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TextIO

from tqdm import tqdm

from staticgraph import ranks

QUIET_SECONDS = 1.0  # Work that ends sooner shows nothing.
REDRAW_SECONDS = 0.2
USUAL_COLUMNS = 80
COUNTED, UNCOUNTED = "{desc} |{bar}| {n}/{total} {elapsed}", "{desc} {elapsed}"


@dataclass
class Stage:
    action: str
    total: int | None
    done: int = 0


_stages: ContextVar[list[Stage] | None] = ContextVar("stages", default=None)  # From the outermost.


def _terminal() -> TextIO | None:
    with contextlib.suppress(AttributeError, ValueError):  # It may be None, or closed.
        if sys.stderr.isatty() and ranks.place().rank == 0:
            return sys.stderr
    return None


def _line(stage: Stage, seconds: float, terminal: TextIO) -> str:
    columns = 0
    with contextlib.suppress(OSError):
        columns = os.get_terminal_size(terminal.fileno()).columns
    width = min(columns or USUAL_COLUMNS, USUAL_COLUMNS) - 1  # A full line would wrap.
    form, label = COUNTED if stage.total else UNCOUNTED, f"staticgraph: {stage.action}"
    return tqdm.format_meter(stage.done, stage.total or 0, seconds, width, label, True, bar_format=form).ljust(width)


def _draw(stages: list[Stage], ended: threading.Event, terminal: TextIO) -> None:
    start, line = time.monotonic(), ""
    with contextlib.suppress(OSError, ValueError):  # The work goes on without its terminal.
        while not ended.wait(REDRAW_SECONDS if line else QUIET_SECONDS):
            line = _line(stages[-1], time.monotonic() - start, terminal)
            print(f"\r{line}", end="", file=terminal, flush=True)
        if line:
            print(f"\r{' ' * len(line)}\r", end="", file=terminal, flush=True)


@contextlib.contextmanager
def stage(action: str, total: int | None = None) -> Iterator[Stage]:
    """Show ``action`` while the block runs, if that takes long. A stage inside another takes its line meanwhile."""
    own = Stage(action, total)
    with contextlib.ExitStack() as cleanup:
        if (stages := _stages.get()) is not None:
            stages.append(own)
            cleanup.callback(stages.pop)
        elif (terminal := _terminal()) is not None:
            stages, ended = [own], threading.Event()
            cleanup.callback(_stages.reset, _stages.set(stages))
            drawer = threading.Thread(target=_draw, args=(stages, ended, terminal), daemon=True)
            drawer.start()
            cleanup.callback(drawer.join)
            cleanup.callback(ended.set)
        yield own


@contextlib.contextmanager
def hidden() -> Iterator[None]:
    """For work in the background, whose stages would fight for the line."""
    token = _stages.set([])
    try:
        yield
    finally:
        _stages.reset(token)
