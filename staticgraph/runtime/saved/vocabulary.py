"""The classes that a saved graph may name. A file can make an instance of these, and of nothing else.

Their names, their fields and the members of enums are a part of the format. A new field needs a default, and a class or
field that changes its name or meaning needs a translation in ``decoding.py``.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import importlib
import pkgutil
from typing import Any

from staticgraph import ops
from staticgraph.ir.tensor import Cells, Result
from staticgraph.ops import custom, planned_loop

# One holds the user's Python, and only passes make the operators of the other.
UNSAVED_MODULES = (custom.__name__, planned_loop.__name__)
VARIABLE_FIELDS = ("trainable", "role", "entry_for_each", "decay", "frozen", "optional")


@functools.cache
def classes() -> dict[str, Any]:
    """The operators, and the records and enums of their attributes, by name."""
    found: list[type] = [Cells, Result]
    for module in pkgutil.iter_modules(ops.__path__, f"{ops.__name__}."):
        if module.name not in UNSAVED_MODULES:
            values = vars(importlib.import_module(module.name)).values()
            found += [value for value in values if isinstance(value, type) and value.__module__ == module.name]
    return {kind.__name__: kind for kind in found if dataclasses.is_dataclass(kind) or issubclass(kind, enum.Enum)}
