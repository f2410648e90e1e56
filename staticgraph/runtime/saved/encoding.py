"""From a step to plain data. What is shared is listed once in a table, and referred to by its place there."""

from __future__ import annotations

import dataclasses
import enum
import functools
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from staticgraph.errors import ArgumentError
from staticgraph.ir.dtypes import TRAITS
from staticgraph.ir.graph import nodes_behind
from staticgraph.ir.origin import Origin
from staticgraph.ir.sizes import Atom, Size, atoms_behind
from staticgraph.ir.tensor import Op, Tensor
from staticgraph.ops.custom import Custom
from staticgraph.ops.formulas import WithGradient
from staticgraph.ops.loop import Body, all_nodes
from staticgraph.runtime.saved.vocabulary import VARIABLE_FIELDS, classes
from staticgraph.runtime.state import Variable
from staticgraph.runtime.step import Step

_basename = functools.lru_cache(os.path.basename)


def _refuse_foreign(nodes: Iterable[Tensor]) -> None:
    def why(op: Op) -> str:
        if isinstance(op, Custom):
            return f"the CustomOp {op.name!r} is Python code"
        # Only an operator that talks to other processes still has such a reason in a compiled step.
        return op.why_not_in_a_loop or f"the operator {op.name!r} is not staticgraph's own"

    foreign = [node for node in nodes if classes().get(type(node.op).__name__) is not type(node.op)]
    if reasons := {why(node.op): node.origin for node in reversed(foreign)}:
        listed = "; ".join(f"{reason} ({origin})" for reason, origin in reversed(reasons.items()))
        raise ArgumentError(f"save: {listed}, which a file cannot hold; save_state keeps the state")


def _tree(tree: Any) -> Any:
    """The structure of the results, whose leaves and keys are plain values."""
    if isinstance(tree, dict):
        return {"dict": [[_tree(key), _tree(child)] for key, child in tree.items()]}
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return {"named": [type(tree).__name__, tree._fields, [_tree(child) for child in tree]]}
    if isinstance(tree, list | tuple):
        return {"list" if isinstance(tree, list) else "tuple": [_tree(child) for child in tree]}
    if isinstance(tree, np.generic):
        return _tree(tree.item())
    if tree is None or isinstance(tree, int | float | str):
        return tree
    raise ArgumentError(f"save: got {tree!r} as a key of the outputs, expected strings, numbers or tuples of them")


class _Table:
    def __init__(self) -> None:
        self.rows: list[Any] = []
        self._places: dict[Any, int] = {}

    def place(self, row: Any, key: Any = None) -> int:
        """Without a ``key``, rows are compared by their text, which tells 1 from 1.0 and 0.0 from -0.0."""
        place = self._places.setdefault(repr(row) if key is None else key, len(self.rows))
        self.rows += [row] * (place == len(self.rows))
        return place


class _Encoder:
    def __init__(self, nodes: Iterable[Tensor]) -> None:
        # The passes go by the order of ids, so the same order gives the same plans.
        self.places = {node: place for place, node in enumerate(sorted(set(nodes), key=lambda node: node.id))}
        self.atoms: dict[Atom, int] = {}
        self.atom_rows: list[Any] = []
        self.data, self.bodies, self.ops, self.types, self.origins = (_Table() for _ in range(5))
        self._op_places: dict[int, int] = {}
        self._type_place = functools.cache(lambda shape, dtype: self.types.place([self.value(shape), dtype.name]))

    def nodes(self, nodes: Iterable[Tensor]) -> list[int]:
        return [self.places[node] for node in nodes]

    def size(self, size: Size) -> Any:
        for atom in atoms_behind(size, self.atoms):
            self.atom_rows.append([atom.name, self.value(atom.operands)])
            self.atoms[atom] = len(self.atoms)
        terms = [[factor, [self.atoms[atom] for atom in atoms]] for atoms, factor in size.terms.items()]
        return {"size": [str(size), terms]}

    def value(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if type(value) is tuple:
            return [self.value(item) for item in value]
        if isinstance(value, Size):
            return self.size(value)
        if isinstance(value, np.dtype):
            return {"dtype": value.name}
        if (isinstance(value, np.generic) and value.dtype in TRAITS) or isinstance(value, np.number):
            return {"scalar": [value.dtype.name, value.item()]}
        if isinstance(value, bytes):
            return {"data": self.data.place(value, value)}
        if isinstance(value, Body):
            row = [self.nodes(part) for part in (value.ports, value.next_carries, value.collected)]
            return {"body": self.bodies.place(row, value)}
        if classes().get(name := type(value).__name__) is type(value):
            if isinstance(value, enum.Enum):
                return {"member": [name, value.name]}
            return {"record": [name, self._fields(value)]}
        if isinstance(value, str):
            return str.__str__(value)
        raise ArgumentError(f"save: an operator holds a {name}, which a file cannot hold")

    def _fields(self, record: Any) -> dict[str, Any]:
        names = [field.name for field in dataclasses.fields(record)]
        if isinstance(record, WithGradient):  # The step's gradients are nodes by now, so it needs no rule.
            names.remove("rule")
        return {name: self.value(getattr(record, name)) for name in names}

    def origin(self, origin: Origin) -> int:
        """A file that travels has no use for the folders of the machine that wrote it."""
        row = (origin.layer.path, _basename(origin.file), origin.line, origin.backward, origin.composite)
        return self.origins.place(row, row)

    def node(self, node: Tensor) -> list[Any]:
        if id(node.op) not in self._op_places:
            self._op_places[id(node.op)] = self.ops.place(self.value(node.op))
        kind = self._type_place(node.shape, node.dtype)
        return [self._op_places[id(node.op)], kind, self.origin(node.origin), *self.nodes(node.inputs)]

    def variable(self, name: str, variable: Variable) -> dict[str, Any]:
        """A parameter that is not in the step has no place."""
        return {
            "name": name,
            "node": self.places[variable],
            "owner": None if variable.owner is None else self.places.get(variable.owner),
            "serves": [self.places.get(parameter) for parameter in variable.serves],
            **{field: self.value(getattr(variable, field)) for field in VARIABLE_FIELDS},
        }


def encode_step(step: Step) -> dict[str, Any]:
    """All but the values of its state."""
    nodes = [*all_nodes(step.graph), *nodes_behind(*step.inputs, *step.state.values())]
    _refuse_foreign(nodes)
    encoder = _Encoder(nodes)
    return {
        "nodes": [encoder.node(node) for node in encoder.places],  # First, since it fills the tables.
        "atoms": encoder.atom_rows,
        **{name: getattr(encoder, name).rows for name in ("data", "bodies", "ops", "types", "origins")},
        "inputs": encoder.nodes(step.inputs),
        "outputs": encoder.nodes(step.outputs),
        "output_names": step.output_names,
        "arrangement": _tree(step.arrange(list(range(len(step.outputs))))),
        "updates": [encoder.nodes(pair) for pair in step.updates.items()],
        "state": [encoder.variable(name, variable) for name, variable in step.state.items()],
        "size_names": step.size_names,
        "trains": step.trains,
        "statistics": encoder.nodes(step.statistics),
    }
