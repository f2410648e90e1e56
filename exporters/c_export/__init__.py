"""The planned step as standalone C, for this processor or another."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from staticgraph.backends.options import CompileOptions
from staticgraph.errors import ArgumentError, DTypeError
from staticgraph.exporters.c_export.folder import MAIN, write_export
from staticgraph.exporters.c_export.interface import Interface
from staticgraph.exporters.c_export.planning import plan_export
from staticgraph.exporters.c_export.processors import PROCESSORS
from staticgraph.exporters.c_export.step import step_source
from staticgraph.exporters.c_export.text import definitions
from staticgraph.files.writing import PathLike
from staticgraph.runtime.function import Function
from staticgraph.runtime.ranges import check_ranges

__all__ = ["Exported", "export_c"]


class Exported(NamedTuple):
    files: tuple[str, ...]  # Those that were written, so without a ``main.c`` that was edited.
    command: str  # Builds them, in their folder.
    ram_bytes: int | None  # The upper bounds of portable C, with 32-bit pointers.
    flash_bytes: int | None


def export_c(
    function: Function,
    directory: PathLike,
    *,
    name: str = "model",
    sizes: Mapping[str, int | tuple[int, int]] | None = None,
    processor: str = "host",
    memory_limit: int | None = None,
    macros: Mapping[str, str | float | Sequence[str]] | None = None,
    **named: Any,
) -> Exported:
    """Write ``name.h``, ``name.c``, a ``main.c`` that runs the step, and ``name.safetensors`` unless it is portable.

    The kernels are those of the native backend. No compiler is needed. An edited ``main.c`` stays, and
    another file that is not as an export left it is renamed. See docs/c-export.md.

    Args:
        function: From ``sg.compile``, on any backend.
        directory: It is made if need be.
        name: Of the files, and the start of each name in C.
        sizes: A value for each named size, or the pair of bounds within which the call takes it. They may also come as
            keywords, unless an argument has that name.
        processor: ``"host"``, ``"x86-64-v3"``, ``"aarch64"``, ``"wasm32"`` or ``"portable"``.
        memory_limit: In place of the function's own. For portable C it bounds the RAM.
        macros: Texts, numbers and lists of texts for the header, such as ``{"class_names": ["cat", "dog"]}``.
    """
    if not isinstance(function, Function):
        raise DTypeError(f"export_c: got {type(function).__name__}, expected a function from sg.compile")
    if not isinstance(sizes, Mapping | None):
        raise ArgumentError(f"export_c: got sizes={sizes!r}, expected a dict of names to numbers")
    if not isinstance(name, str) or not re.fullmatch(r"(?!(main|sg)$)[a-z]\w*", name, re.ASCII | re.IGNORECASE):
        raise ArgumentError(f"export_c: got name={name!r}, expected a C identifier other than 'main' and 'sg'")
    if not isinstance(processor, str) or processor not in PROCESSORS:
        raise ArgumentError(f"export_c: got processor={processor!r}, expected one of {', '.join(PROCESSORS)}")
    limit = CompileOptions.checked("export_c", memory_limit=memory_limit).memory_limit
    limit = function.options.memory_limit if limit is None else limit
    names = function.step.size_names
    bounds = check_ranges(names, {**named, **(sizes or {})}, "export_c")
    lowest = {own: low for own, (low, _) in zip(names, bounds, strict=True)}
    if function.step.trains and 0 in lowest.values():
        raise ArgumentError(f"export_c: got {lowest} for a training step, expected at least one sample")

    defined = definitions(name, {} if macros is None else macros)
    export = plan_export(function, PROCESSORS[processor], bounds, limit)
    interface = Interface(name, function.step, export)
    texts = {
        f"{name}.h": interface.header(defined),
        f"{name}.c": step_source(interface, export),
        MAIN: interface.main(),
    }
    files = write_export(directory, name, texts, None if export.processor.is_portable else export.saved.pieces)
    if (footprint := export.footprint) is None:
        return Exported(files, interface.command, None, None)
    return Exported(files, interface.command, sum(footprint.ram.values()), sum(footprint.flash(4).values()))
