"""A C function, as the compiler and the cache know it."""

from __future__ import annotations

from dataclasses import dataclass

from staticgraph.files.cache import digest


@dataclass(frozen=True)
class Unit:
    """A function: the ``text`` that defines it, or none if ``header`` does.

    ``real`` is the element type of vector code, for which the headers are templates.
    """

    symbol: str
    header: str
    text: str = ""
    real: str | None = None


def generated(stem: str, text: str, header: str = "scalar_wide.h", real: str | None = None) -> Unit:
    """``text`` calls its function ``@``. Equal code gets the same name, so equal layers share it."""
    symbol = f"{stem}_{digest(text, real or '')[:12]}"
    return Unit(symbol, header, text.replace("@", symbol), real)


def driver(header: str, function: str, real: str) -> Unit:
    return Unit(f"{function}_{real}", header, real=real)


RUNTIME = Unit("sg_run", "pool.h")
SERIAL_RUNTIME = Unit("sg_run", "serial.h")
