"""Names for values. An ONNX graph has one space of them for inputs, outputs, state and all between."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from staticgraph.errors import ArgumentError
from staticgraph.runtime.state import Variable
from staticgraph.runtime.step import Step

NEXT = ".next"


def _is_writable(name: str) -> bool:
    """An empty name means an absent operand, and protobuf holds only UTF-8."""
    return bool(name) and name.encode(errors="replace").decode() == name


class Names:
    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._suffixes: dict[str, int] = {}

    def exact(self, name: str, what: str) -> str:
        if not _is_writable(name):
            raise ArgumentError(f"export_onnx: {what} is named {name!r}, which ONNX cannot hold; rename it")
        if name in self._taken:
            raise ArgumentError(f"export_onnx: {what} needs the name {name!r}, which an input or state has; rename one")
        self._taken.add(name)
        return name

    def fresh(self, stem: str, endings: Collection[str] = ("",)) -> str:
        """``stem``, with a number if need be, so that it is free with each of the ``endings``."""
        name = stem = stem.encode(errors="replace").decode() or "value"
        while any(name + ending in self._taken for ending in endings):
            self._suffixes[stem] = self._suffixes.get(stem, 0) + 1
            name = f"{stem}_{self._suffixes[stem]}"
        self._taken.update(name + ending for ending in endings)
        return name


class Interface(NamedTuple):
    inputs: list[str]
    outputs: list[str]
    state: dict[Variable, str]


def name_interface(names: Names, step: Step, carried: Collection[Variable]) -> Interface:
    """Callers feed inputs and ``carried`` state, so those that the user named keep their names. The rest give way."""
    inputs = [names.exact(str(x.name), "an input") for x in step.inputs]
    state: dict[Variable, str] = {}
    for name, variable in step.state.items():
        if variable in carried and variable.name is not None:
            state[variable] = names.exact(name, "an updated state")
            names.exact(name + NEXT, f"the next value of {name!r}")
    for name, variable in step.state.items():
        if variable in carried and variable not in state:
            state[variable] = names.fresh(name, ("", NEXT))
    keys = {place: names.fresh(key) for place, key in enumerate(step.output_names) if key is not None}
    state |= {variable: names.fresh(name) for name, variable in step.state.items() if variable not in state}
    count = len(step.outputs)
    outputs = [keys.get(place) or names.fresh("output" if count == 1 else f"output_{place}") for place in range(count)]
    return Interface(inputs, [*outputs, *(state[variable] + NEXT for variable in carried)], state)
