"""Where a node came from: the layer that built it, and the user's source line."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any, NamedTuple

from staticgraph.errors import Error

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
# In a source tree, passes/ and exporters/ lie beside the package.
_OWN_FOLDERS = (
    _PACKAGE + os.sep,
    *(os.path.join(os.path.dirname(_PACKAGE), folder, "") for folder in ("passes", "exporters")),
)


class Layer(NamedTuple):
    """A module being called. ``root`` is the outermost one, whose ``named_variables()`` names the state."""

    path: str = ""
    root: Any = None


class Origin(NamedTuple):
    layer: Layer
    file: str
    line: int
    backward: bool = False
    composite: str = ""  # The operator that this node is a part of, once that is expanded.

    @property
    def source(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"

    def __str__(self) -> str:
        layer = f"layer {self.layer.path}, " if self.layer.path else ""
        return f"{'the gradient of ' * self.backward}{layer}{self.file}:{self.line}"


NO_LAYER = Layer()
current_layer: ContextVar[Layer] = ContextVar("layer", default=NO_LAYER)
inherited: ContextVar[Origin | None] = ContextVar("origin", default=None)


def _users_frame() -> tuple[FrameType, int]:
    """The innermost frame outside the package, and its level as ``warnings.warn`` in the caller counts it."""
    frame, level = sys._getframe(1), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_OWN_FOLDERS):
        frame, level = frame.f_back, level + 1
    return frame, level


def current_origin() -> Origin:
    if (origin := inherited.get()) is not None:
        return origin
    frame, _ = _users_frame()
    return Origin(current_layer.get(), frame.f_code.co_filename, frame.f_lineno)


def warn_user(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=_users_frame()[1])


@contextmanager
def inside(layer: Layer) -> Iterator[None]:
    """Nodes that are built in the block belong to ``layer``, and an error names the innermost one that it left."""
    token = current_layer.set(layer)
    try:
        yield
    except Error as error:
        if layer.path and error.layer is None and len(error.args) == 1:
            error.layer = layer.path
            error.args = (f"{error} (in layer {layer.path})",)
        raise
    finally:
        current_layer.reset(token)


@contextmanager
def inheriting(origin: Origin) -> Iterator[None]:
    """Give ``origin`` to every node built inside."""
    token = inherited.set(origin)
    try:
        yield
    finally:
        inherited.reset(token)
