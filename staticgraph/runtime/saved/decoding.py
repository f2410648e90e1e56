"""From the plain data of ``encoding.py`` back to a step. Data that makes no sense raises one of ``MALFORMED``."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from staticgraph.errors import ArgumentError
from staticgraph.ir.dtypes import as_dtype
from staticgraph.ir.graph import StepGraph
from staticgraph.ir.origin import Layer, Origin, inheriting
from staticgraph.ir.sizes import Atom, Size, as_shape
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.formulas import WithGradient
from staticgraph.ops.leaves import State
from staticgraph.ops.loop import Body
from staticgraph.runtime.saved.vocabulary import VARIABLE_FIELDS, classes
from staticgraph.runtime.state import Variable
from staticgraph.runtime.step import Step, arranger

MALFORMED = (LookupError, ValueError, TypeError, AttributeError)


def _lost_rule(*tensors: Tensor) -> NoReturn:
    raise ArgumentError("grad: a saved function does not keep the derivatives of special functions")


def _known(name: str) -> Any:
    if name not in classes():
        raise ValueError(f"it uses {name!r}, which this release does not have")
    return classes()[name]


def _tree(item: Any) -> Any:
    match item:
        case {"dict": pairs}:
            return {_tree(key): _tree(child) for key, child in pairs}
        case {"named": [name, fields, children]}:
            return collections.namedtuple(name, fields, rename=True)._make(map(_tree, children))  # type: ignore[attr-defined]
        case {"list": children}:
            return list(map(_tree, children))
        case {"tuple": children}:
            return tuple(map(_tree, children))
    return item


class _Decoder:
    def __init__(self, data: Mapping[str, Any], values: Sequence[memoryview]) -> None:
        self.data = data
        self.nodes: list[Tensor] = []
        self.atoms: list[Atom] = []
        for name, operands in data["atoms"]:
            self.atoms.append(Atom(name, self.value(operands)))
        # A loop's body refers to nodes, so operators are made when they are first used.
        op = functools.cache(lambda place: self.value(data["ops"][place]))
        self.body = functools.cache(lambda place: Body(*map(self.tensors, data["bodies"][place])))
        types = [(as_shape(self.value(shape), "a node"), as_dtype(dtype, "a node")) for shape, dtype in data["types"]]
        origins = [Origin(Layer(path), *rest) for path, *rest in data["origins"]]
        stored = {row["node"]: value for row, value in zip(data["state"], values, strict=True)}
        for place, (op_place, kind, origin, *operands) in enumerate(data["nodes"]):
            (shape, dtype), operator = types[kind], op(op_place)
            with inheriting(origins[origin]):
                if isinstance(operator, State):
                    value = np.frombuffer(stored[place], dtype).reshape(tuple(map(int, shape)))
                    self.nodes.append(Variable(value, operator.label))
                else:
                    self.nodes.append(Tensor(operator, self.tensors(operands), shape, dtype))

    def tensors(self, places: Iterable[int]) -> tuple[Any, ...]:
        return tuple(self.nodes[place] for place in places)

    def value(self, item: Any) -> Any:
        match item:
            case list():
                return tuple(map(self.value, item))
            case {"size": [text, terms]}:
                size = Size(text)
                size.terms = {tuple(self.atoms[place] for place in atoms): int(factor) for factor, atoms in terms}
                return size
            case {"dtype": name}:
                return as_dtype(name, "an operator")
            case {"scalar": [name, number]}:
                return np.dtype(name).type(number)
            case {"data": place}:
                return bytes(self.data["data"][place])
            case {"body": place}:
                return self.body(place)
            case {"member": [name, member]}:
                return _known(name)[member]
            case {"record": [name, fields]}:
                attributes = {field: self.value(value) for field, value in fields.items()}
                return _known(name)(**attributes, **({"rule": _lost_rule} if name == WithGradient.__name__ else {}))
            case None | int() | float() | str():
                return item
        raise ValueError(f"it holds {list(item)}, which this release does not have")

    def variable(self, row: Mapping[str, Any]) -> Variable:
        (variable,) = self.tensors([row["node"]])
        for field in VARIABLE_FIELDS:
            setattr(variable, field, self.value(row[field]))
        variable.owner = None if row["owner"] is None else self.nodes[row["owner"]]
        # A parameter that is not in the step still has its place in the vectors that parameters share.
        variable.serves = [Variable(np.empty(0)) if at is None else self.nodes[at] for at in row["serves"]]
        return variable  # type: ignore[no-any-return]


def decode_step(data: Mapping[str, Any], values: Sequence[memoryview]) -> Step:
    """``values`` are the bytes of its state, in order."""
    decoder = _Decoder(data, values)
    return Step(
        inputs=decoder.tensors(data["inputs"]),
        graph=StepGraph(decoder.tensors(data["outputs"]), dict(map(decoder.tensors, data["updates"]))),
        output_names=tuple(data["output_names"]),
        state={row["name"]: decoder.variable(row) for row in data["state"]},
        size_names=tuple(data["size_names"]),
        arrange=arranger(_tree(data["arrangement"])),
        trains=data["trains"],
        statistics=decoder.tensors(data["statistics"]),
    )
