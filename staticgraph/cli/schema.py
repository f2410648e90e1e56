"""Checking stored JSON against the annotations of a dataclass.

The module of such a dataclass must not postpone its annotations: pydantic before 2.10 would look for their names here.
"""

from __future__ import annotations

import reprlib
from typing import Annotated, Any, TypeVar

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

Stored = TypeVar("Stored")

NO_OTHER_FIELDS = ConfigDict(extra="forbid")
Finite = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Whole = Annotated[int, Field(strict=True, ge=0)]
Count = Annotated[int, Field(strict=True, ge=1)]


def parse(kind: type[Stored], fields: Any) -> Stored:
    """Raises a ``ValueError`` that names the first bad field in one line."""
    try:
        return TypeAdapter(kind).validate_python(fields)
    except ValidationError as error:
        first = error.errors()[0]
        name = ".".join(map(str, first["loc"])) or "it"
        if first["type"] == "missing":
            raise ValueError(f"{name} is missing") from None
        raise ValueError(f"{name} is {reprlib.repr(first['input'])}: {first['msg']}") from None
