"""A C function, as the compiler and the cache know it."""

from __future__ import annotations

from dataclasses import dataclass

from staticgraph.files.cache import digest


@dataclass(frozen=True)
class Unit:
    """A function: the ``text`` that defines it, or none if ``header`` does.

    ``operand`` is the C type for which the headers of vector code are templates. It chooses the microkernel.
    """

    symbol: str
    header: str
    text: str = ""
    operand: str | None = None


def generated(stem: str, text: str, header: str = "scalar_wide.h", operand: str | None = None) -> Unit:
    """``text`` calls its function ``@``. Equal code gets the same name, so equal layers share it."""
    symbol = f"{stem}_{digest(text, operand or '')[:12]}"
    return Unit(symbol, header, text.replace("@", symbol), operand)


def driver(header: str, function: str, operand: str) -> Unit:
    return Unit(f"{function}_{operand}", header, operand=operand)


RUNTIME = Unit("sg_connect", "call.h")  # In Python. An export takes one of the next two, and the last.
POOL = Unit("sg_run", "pool.h")
SERIAL = Unit("sg_run", "serial.h")
SIZES = Unit("sg_resize", "sizes.h")
