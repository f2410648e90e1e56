"""Lines of the user's code, for errors and plans."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import cast

import torch
from torch import fx

from staticgraph.ir.origin import Layer, Origin, current_layer, current_origin

_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep, "<eval", "<frozen")


def _innermost(frames: Iterable[tuple[str, int]]) -> tuple[str, int]:
    own = (frame for frame in frames if not frame[0].startswith(_LIBRARIES) and "contextlib" not in frame[0])
    return next(own, None) or current_origin()[1:3]


def line_of_error(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    return "{}:{}".format(*_innermost((frame.filename, frame.lineno or 0) for frame in reversed(frames)))


def noting_the_line() -> AbstractContextManager[None]:
    """For the nodes that are traced inside. PyTorch's own record has only the lines of ``forward`` methods."""
    frames = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
    return cast(AbstractContextManager[None], fx.traceback.annotate({"line": _innermost(frames)}))


def origin_of(node: fx.Node) -> Origin:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    outer, own = current_layer.get(), paths[-1].partition(".")[2] if paths else ""
    layer = Layer(".".join(filter(None, (outer.path, own))), outer.root)
    return Origin(layer, *node.meta.get("custom", {}).get("line", current_origin()[1:3]))
