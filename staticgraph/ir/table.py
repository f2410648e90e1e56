"""The table from operator to lowering that each backend and exporter has."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Generic, TypeVar

from staticgraph.errors import BackendError
from staticgraph.ir.tensor import Op

Row = TypeVar("Row")


class Table(Generic[Row]):
    """Rows go by the exact class: a subclass means something else, so it needs a row of its own."""

    def __init__(self, owner: str, rows: Mapping[type[Op], Row]) -> None:
        self.owner, self.rows = owner, dict(rows)

    def __contains__(self, op: Op) -> bool:
        return type(op) in self.rows

    def __getitem__(self, op: Op) -> Row:
        if type(op) not in self.rows:
            raise BackendError(f"{self.owner} has no lowering for the operator {op.name!r}")
        return self.rows[type(op)]
