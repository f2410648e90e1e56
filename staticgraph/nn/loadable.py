"""What loading asks of a module."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeGuard

from staticgraph.ir.dtypes import Array
from staticgraph.runtime.state import Variable


class Loadable(Protocol):
    _chainer_only: tuple[str, ...]
    _is_sequential: bool

    @property
    def built(self) -> bool: ...
    def members(self) -> Mapping[str, Any]: ...
    def named_modules(self) -> Sequence[tuple[str, Loadable]]: ...
    def named_variables(self) -> list[tuple[str, Variable]]: ...
    def _making_room(self, prefix: str, arrays: Mapping[str, Array]) -> AbstractContextManager[None]: ...
    def _build_from(self, shapes: Mapping[str, tuple[int, ...]]) -> None: ...


def is_module(item: object) -> TypeGuard[Loadable]:
    return hasattr(type(item), "_build_from")


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
