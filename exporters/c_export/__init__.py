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

    The kernels are those of the native backend, and exporting needs no compiler. The result has the names of the
    ``files`` that were written, the ``command`` that builds them, and for portable C ``ram_bytes`` and ``flash_bytes``.
    An edited ``main.c`` stays. Any other file that is not as an export left it, such as weights that your program has
    trained, is renamed with a warning, as to ``model.safetensors.old1``.

    **Sizes.** A size that is given as a pair of bounds becomes an argument of ``model_step``, before the inputs. The
    header has the bounds, as in ``MODEL_SIZE0_BATCH_MIN``. A size outside them, or one that the graph refuses, returns
    ``MODEL_BAD_SIZE``. The kernels and the static memory are made for the upper bounds. An export that needs more than
    64 plans is refused.

    **Checkpoints.** A load reads format versions 1 and 2, and changes nothing if the file is damaged or does not match.
    A save writes version 2 by an atomic rename, and takes ``MODEL_SAVED_BYTES`` in a buffer. A load refuses a file
    whose optimizers list or group their parameters differently, and one of version 1 with unequal step counts or
    several optimizers of one kind. Pass such a file through the function's ``load_state`` and ``save_state`` first.

    **Processors.** All but ``"portable"`` need GCC or Clang, a little-endian processor, and Unix, WASI or Windows. The
    source names its own vector instructions, so it needs no ``-march``. On x86-64 a load returns ``MODEL_WRONG_CPU`` if
    the processor lacks them. For another machine, also give ``sg.compile`` its number of ``threads``. With Clang's own
    linker in place of Zig's, WebAssembly needs ``-Wl,-z,stack-size=1048576``.

    **Portable C** builds under ``-std=c11 -pedantic -Wall -Werror``, and needs only libm, the ``mem*`` functions and
    the compiler's own helpers. It never uses Winograd's algorithm. What depends only on frozen weights is computed
    during the export. Its checkpoints leave the frozen weights out and hold their checksum, so both C and
    ``load_state`` refuse one beside other frozen weights. The header states these upper bounds:

    - ``MODEL_RAM_BYTES`` counts the arena, the state, the kernels' scratch, the stack, one set of inputs and outputs,
      and newlib's ``errno``. It does not count a buffer for a checkpoint.
    - ``MODEL_STACK_BYTES`` is the part of that which is stack.
    - ``MODEL_FLASH_BYTES`` counts frozen weights, constants, the first state, tables and code.

    Arrays are counted exactly. Stack and code are estimates for GCC and Clang at ``-O2`` or ``-Os``, and are often two
    to four times the real sizes.

    **Limits.** The calls share static memory, so use them from one thread at a time. Exports with different names can
    be linked into one program. All static memory must stay below 2 GB, and with ``"wasm32"`` and ``"portable"`` no
    operator may count past ``2 ** 31``. Sums are float64, so ``double`` must have 64 bits; a Cortex-M4 computes them in
    software. ``-ffast-math`` is refused, since the kernels count on exact rounding, NaN and infinity. A ``CustomOp`` or
    an all-reduce runs in Python, so it is refused too.

    Args:
        function: From ``sg.compile``, on any backend.
        directory: It is made if need be.
        name: The name of the files, and the start of each name in C.
        sizes: A value for each named size, or the pair of bounds within which the call takes it. They may also come as
            keywords, unless an argument has that name.
        processor: ``"host"``, ``"x86-64-v3"``, ``"aarch64"``, ``"wasm32"`` or ``"portable"``.
        memory_limit: A limit in place of the function's own. For portable C it bounds ``MODEL_RAM_BYTES``.
        macros: Texts, numbers and lists of texts for the header, such as ``{"class_names": ["cat", "dog"]}``, which
            becomes ``MODEL_INFO_CLASS_NAMES``.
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
