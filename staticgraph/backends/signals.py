"""Keeping Ctrl-C out of updates that Python applies one by one."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator

# Their handlers commonly raise: Ctrl-C, a shutdown, a timeout.
INTERRUPTS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, name)]


@contextlib.contextmanager
def interrupts_held_back() -> Iterator[None]:
    """Their handlers run when the block has ended. Python runs them only in the main thread."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in INTERRUPTS if in_main_thread}
    handlers = {number: handler for number, handler in handlers.items() if callable(handler)}
    arrived: dict[int, None] = {}
    try:
        for number in handlers:
            signal.signal(number, lambda number, frame: arrived.setdefault(number))
        yield
    finally:
        for number, handler in reversed(handlers.items()):
            signal.signal(number, handler)
        for pending in arrived:
            signal.raise_signal(pending)
