"""``sg.load``."""

from __future__ import annotations

import functools
import os
from dataclasses import replace

from staticgraph import checkpoint
from staticgraph.backends import NAMES, choose_backend, warn_of_numpy
from staticgraph.backends.options import CompileOptions
from staticgraph.cores import thread_count
from staticgraph.errors import FormatError
from staticgraph.files.writing import PathLike
from staticgraph.runtime.function import Function
from staticgraph.runtime.saved.decoding import MALFORMED, decode_step


def load(
    path: PathLike, native_code: bool = True, *, backend: str | None = None, threads: int | None = None
) -> Function:
    """Read what ``function.save`` wrote. The function has its own state, and needs neither a compiler nor the model.

    Where the saved code does not cover a size or this machine, it is compiled as for any function. Without a compiler
    those calls run on NumPy after one warning, or raise ``BackendError`` if native was asked for by name.

    Nothing is unpickled, and the file can name only staticgraph's own operators. A damaged or truncated file, a newer
    format or an unknown operator raises ``FormatError`` before any code is loaded. ``native_code=False`` is no sandbox,
    since the graph is still compiled and run.

    Args:
        path: Trust this file as you would a program, since it holds machine code.
        native_code: False uses only the graph and the state.
        backend: One that is named works or raises. By default the function's own, else NumPy after a warning.
        threads: By default it is planned for as many as when it was saved, which keeps its bits. It then runs on no
            more than ``STATICGRAPH_THREADS``, or the cores that the process may use.
    """
    document = checkpoint.read_function(path)
    try:
        step, saved = (
            decode_step(document["step"], document["values"]),
            CompileOptions.checked("load", **document["options"]),
        )
        code = [{**row, "data": bytes(row["data"])} for row in document["code"]] if native_code else []
        preferred = saved.backend if saved.backend in NAMES else None
    except MALFORMED as error:
        raise FormatError(f"{os.fspath(path)} is malformed, or needs a newer staticgraph: {error}") from None
    workers = thread_count(threads)
    options = replace(
        saved, backend=preferred if backend is None else backend, threads=saved.threads if threads is None else workers
    )
    warn = functools.cache(warn_of_numpy)
    chosen = choose_backend(options, is_only_preferred=backend is None, saved_code=code, workers=workers, warn=warn)
    return Function(step, chosen)
