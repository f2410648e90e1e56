"""Dataclasses that are also C structs. Every member is one word: an ``sg_int`` or a pointer."""

from __future__ import annotations

import dataclasses
import functools
import re
import typing
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple, TypeAlias, dataclass_transform

import numpy as np

from staticgraph.errors import BackendError
from staticgraph.ir.dtypes import Array

MOST_AXES = 16


@dataclasses.dataclass(frozen=True)
class Grid:
    """A table of the offsets ``sum(index * strides)`` of all indices below ``counts``, in row-major order.

    It stands for a table whose length or layout depends on the sizes, and is filled in when a call brings them.
    """

    counts: tuple[int, ...]
    strides: tuple[int, ...]
    capacity: int  # The most entries that it has at any size.


@functools.lru_cache(maxsize=256)
def grid_offsets(counts: tuple[int, ...], strides: tuple[int, ...]) -> Array:
    offsets = np.zeros(1, np.int64)
    for count, stride in zip(counts, strides, strict=True):
        offsets = np.add.outer(offsets, np.arange(count) * stride).ravel()
    return offsets


# A member is an int, a record, a record or None, or annotated with its declaration in C.
PerAxis: TypeAlias = Annotated[Sequence[int], "sg_int {}[SG_AXES]"]
Longs: TypeAlias = Annotated[Sequence[int] | Array | Grid, "const sg_int *{}"]


class _Member(NamedTuple):
    name: str
    declaration: str
    words: int
    inline: bool  # Its value is a record, or one number for each axis.


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Record:
    """``class AxisGroup(Record)`` is ``sg_axis_group``. A member that is left out is an error, as in any dataclass."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, frozen=True, kw_only=True, eq=False)

    @classmethod
    def c_name(cls) -> str:
        return "sg" + re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", cls.__name__)

    @classmethod
    @functools.cache
    def members(cls) -> list[_Member]:
        return [_member(name, hint) for name, hint in typing.get_type_hints(cls, include_extras=True).items()]

    @classmethod
    def word_count(cls) -> int:
        return sum(member.words for member in cls.members())

    @classmethod
    def declaration(cls) -> str:
        lines = "".join(f"    {member.declaration};\n" for member in cls.members())
        return f"typedef struct {cls.c_name()} {{\n{lines}}} {cls.c_name()};\n"

    def words(self) -> list[Any]:
        """A number for each word, or what it points to."""
        words: list[Any] = []
        for name, _, count, inline in self.members():
            value = getattr(self, name)
            if value is None:
                words += [0] * count
            elif not inline:
                words.append(value)
            elif isinstance(value, Record):
                words += value.words()
            elif len(value) > count:
                raise BackendError(f"got {len(value)} axes; the native kernels take at most {count}")
            else:
                words += [*value, *[0] * (count - len(value))]
        return words


def declarations(module: str) -> str:
    """Of the records that it defines."""
    return "\n".join(record.declaration() for record in Record.__subclasses__() if record.__module__ == module)


def _member(name: str, hint: Any) -> _Member:
    if hint in (int, bool):
        return _Member(name, f"sg_int {name}", 1, False)
    if typing.get_origin(hint) is Annotated:
        return _Member(name, hint.__metadata__[0].format(name), MOST_AXES if hint == PerAxis else 1, hint == PerAxis)
    record: type[Record] = (*typing.get_args(hint), hint)[0]
    return _Member(name, f"{record.c_name()} {name}", record.word_count(), True)
