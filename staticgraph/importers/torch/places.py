"""Lines and names of the user's code, for errors and plans."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import fx

from staticgraph.errors import ArgumentError
from staticgraph.ir.origin import Layer, Origin, current_origin

DEPENDS_ON_DATA = "a shape or a Python value depends on the data; use torch.where or a mask"
_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep, "<eval", "<frozen")
_FRAME = re.compile(r'File "(.*)", line (\d+)')
_MEMBER = re.compile(r"\.(?:_modules|_parameters|_buffers|__dict__)\['([^']*)'\]")
_SOURCE = re.compile(r"\b[LG](?:\[(?:'[^']*'|\d+)\]|\.\w+)+")
_CELL = re.compile(r"(.*)\.__closure__\[(\d+)\]\.cell_contents")
_ROOT = re.compile(r"L\['(?:args'\]\[(\d+)\]|kwargs'\]\['([^']*)'\]|function'\](\.__self__)?)")
_GLOBAL = re.compile(r"G\['[^']*'\](?:\.(\w+)|\['([^']*)'\])")
_LOCAL = re.compile(r"^[LG]\.")


def refusal(where: object, why: str) -> ArgumentError:
    advice = "Do that outside the compiled function, or use torch.compile(backend='staticgraph'), which splits graphs."
    return ArgumentError(f"cannot compile {where}: {why.rstrip('.')}. {advice}")


def innermost(frames: Iterable[tuple[str, int]]) -> Origin:
    """The last of the frames that is the user's. Else the line that has called us, unless that is PyTorch's too."""
    caller = current_origin()[1:3]
    frames = [caller, *frames]
    own = [frame for frame in frames if not frame[0].startswith(_LIBRARIES) and "contextlib" not in frame[0]]
    return Origin(Layer(), *(own[-1] if own else frames[-1]))


def positional_names(function: Any) -> list[str]:
    try:
        parameters = inspect.signature(
            function.forward if isinstance(function, torch.nn.Module) else function
        ).parameters
    except (TypeError, ValueError):  # None, or a function in C.
        return []
    return [p.name for p in parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _dotted(path: str) -> str:
    return re.sub(r"\[(?:'([^']*)'|(\d+))\]", r".\1\2", _MEMBER.sub(r".\1", path))


class Names:
    """Dynamo names a value by the way to it from the call, as in ``L['args'][0]._modules['head']``."""

    def __init__(self, function: Any, scope: Mapping[str, Any]) -> None:
        self._scope = dict(scope)
        self._positional = positional_names(function)

    def of(self, text: str) -> str:
        """With each such name as the user's code has it: ``model.head``."""
        return _SOURCE.sub(self._name, text)

    def _name(self, match: re.Match[str]) -> str:
        source = match[0]
        if not self._scope:  # torch.compile starts at the user's own frame.
            return _LOCAL.sub("", _dotted(source))
        if (cell := _CELL.match(source)) is not None:
            owner = eval(cell[1], self._scope)  # Dynamo's guards evaluate the same text.
            source = owner.__code__.co_freevars[int(cell[2])] + source[cell.end() :]
        return _dotted(_GLOBAL.sub(lambda found: found[1] or found[2], _ROOT.sub(self._root, source)))

    def _root(self, match: re.Match[str]) -> str:
        if match[1] is None:
            return match[2] or ("self" if match[3] else "function")
        place = int(match[1])
        return self._positional[place] if place < len(self._positional) else f"input_{place}"

    def origin(self, node: fx.Node) -> Origin:
        frames = _FRAME.findall(node.meta.get("stack_trace") or "")
        modules = [source for source, _ in (node.meta.get("nn_module_stack") or {}).values()]
        path = modules[-1].removeprefix(modules[0]) if modules else ""
        return innermost((file, int(line)) for file, line in frames)._replace(layer=Layer(_dotted(path).lstrip(".")))
