"""The records of a plan as JSON, for the cache. Only the release that wrote a text reads it, so it has no version.

Numbers, strings and lists stand for themselves. Anything else is an object with one key. A record is written out where
it first occurs, and is afterwards named by its number, so that what was one object is one again.
"""

from __future__ import annotations

import base64
import dataclasses
import enum
import json
import pkgutil
from collections.abc import Sequence
from typing import Any

import numpy as np

from staticgraph.ir.extents import Extent, stored_extent
from staticgraph.ir.tensor import Tensor
from staticgraph.passes.planning.hoist import Recipe

MOST_BYTES = 1 << 20  # Of a constant that a pass has made.


class Unstorable(Exception):
    pass


def _name(value: object) -> str:
    return f"{type(value).__module__}:{type(value).__qualname__}"


def dumps(value: Any, given: Sequence[Any]) -> bytes:
    """The reader has the ``given`` objects too, which are the variables and the data of the graph."""
    numbers = {id(known): number for number, known in enumerate(given)}
    count = len(given)

    def each(items: Any) -> list[Any]:
        return [item if type(item) is int else encoded(item) for item in items]

    def encoded(value: Any) -> Any:
        nonlocal count
        if id(value) in numbers:
            return {"same": numbers[id(value)]}
        if isinstance(value, enum.Enum):
            return {"member": [_name(value), value.name]}
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, list):
            return each(value)
        if isinstance(value, tuple):
            return {"tuple": each(value)} if type(value) is tuple else {"named": [_name(value), *each(value)]}
        if isinstance(value, dict):
            return {"dict": [each(pair) for pair in value.items()]}
        if isinstance(value, np.dtype):
            return {"dtype": value.name}
        written = record(value)
        numbers[id(value)] = count
        count += 1
        return written

    def record(value: Any) -> Any:
        if isinstance(value, Extent):
            return {"extent": [value.slot, value.typical]}
        if isinstance(value, bytes) and len(value) <= MOST_BYTES:
            return {"bytes": base64.b64encode(value).decode()}
        if type(value) is Tensor and not value.inputs:
            return {"leaf": encoded(value.op)}
        if dataclasses.is_dataclass(value) and _name(value).startswith("staticgraph."):
            fields = {field.name: encoded(getattr(value, field.name)) for field in dataclasses.fields(value)}
            return {"record": [_name(value), list(fields.items())]}
        raise Unstorable(_name(value))

    return json.dumps(encoded(value), separators=(",", ":")).encode()


def loads(text: bytes, given: Sequence[Any]) -> Any:
    objects = list(given)

    def decoded(item: dict[str, Any]) -> Any:
        ((kind, content),) = item.items()
        match kind:
            case "same":
                return objects[content]
            case "member":
                return pkgutil.resolve_name(content[0])[content[1]]
            case "tuple":
                return tuple(content)
            case "named":
                return pkgutil.resolve_name(content[0])._make(content[1:])
            case "dict":
                return dict(content)
            case "dtype":
                return np.dtype(content)
        objects.append(record(kind, content))
        return objects[-1]

    def record(kind: str, content: Any) -> Any:
        match kind:
            case "extent":
                return stored_extent(*content)
            case "bytes":
                return base64.b64decode(content)
            case "leaf":
                return content()
        made = pkgutil.resolve_name(content[0])(**dict(content[1]))
        return made.interned() if isinstance(made, Recipe) else made

    return json.loads(text, object_hook=decoded)
