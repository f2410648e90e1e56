"""What a trace calls in place of Dynamo's graph: it picks the function for these tensors, and builds it if need be."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import torch

from staticgraph.errors import Error
from staticgraph.importers.torch.early import Early
from staticgraph.importers.torch.running.building import Built, Roles
from staticgraph.importers.torch.running.overlap import Spans
from staticgraph.importers.torch.running.results import Results
from staticgraph.importers.torch.tape import Layout, Own, Tape, nodes_behind, symbols_in
from staticgraph.importers.torch.tensors import checked_dtype
from staticgraph.ir.sizes import named

KEPT = 8  # Of the functions of one trace. Each has an arena.


class Runner:
    """Tensors that stay where they are become state. Arguments are fed, and so is a tensor that keeps moving.

    Free sizes are named, so that one function serves all. If the graph cannot be built so, or a shape follows from a
    Python int, each set of numbers gets a function of its own.
    """

    def __init__(
        self,
        tape: Tape,
        inputs: Sequence[Any],
        names: Sequence[str],
        arguments: Sequence[Any],
        temporaries: Collection[int],
        build: Callable[..., Built],
        rebuilt: Callable[[str], None],
    ) -> None:
        """``inputs`` are those of one call. The ``arguments`` among them come first, in that order."""
        self._tape, self._names, self._axes = tape, names, tape.free_axes()
        self._make, self._rebuilt = build, rebuilt
        self._numbers = {symbol: node for symbol, node in tape.scalars.items() if symbol in tape.structural}
        in_graph = {symbol: node for symbol, node in tape.scalars.items() if symbol not in self._numbers}
        needs = [tape.effects, list(tape.written.items()), Results(tape, ()).needs()]
        self._selections = [node for node in nodes_behind(needs, in_graph) if node.op is Own.NONZERO]
        used = [node for node in nodes_behind(needs, in_graph, self._selections) if node.op is Own.INPUT]
        wanted = [*self._numbers.values(), *self._selections]
        self._early = Early(tape, wanted, inputs) if wanted else None
        rank = {id(x): place for place, x in reversed(list(enumerate(arguments)))}
        places = {node.args[0] for node in used} | {place for place, _ in self._axes.values()}
        self._used = sorted(places, key=lambda place: (rank.get(id(inputs[place]), len(rank)), place))
        self._fed = {
            place
            for place in self._used
            if not isinstance(layout := tape.inputs[place].layout, Layout)
            or symbols_in(layout.shape)
            or tape.inputs[place] in tape.moved
            or place in temporaries
            or (id(inputs[place]) in rank and not isinstance(inputs[place], torch.nn.Parameter))
        }
        self._moves: collections.Counter[int] = collections.Counter()
        self._names_sizes = True
        self._is_keyed = self._early is not None
        self._built: dict[Hashable, Built] = {}  # The latest comes last.
        self._latest: Built | None = None

    @property
    def latest(self) -> Built | None:
        return self._latest

    def __call__(self, *inputs: Any) -> list[Any]:
        built = self._latest
        if built is not None and not self._is_keyed and built.holds(inputs):
            return built.run(inputs, ())
        return self._choose_and_run(inputs)

    def _choose_and_run(self, inputs: Sequence[Any]) -> list[Any]:
        sizes = {symbol: inputs[place].shape[axis] for symbol, (place, axis) in self._axes.items()}
        sizes |= {symbol: inputs[node.args[0]] for symbol, node in self._numbers.items() if node.op is Own.INPUT}
        early = {} if self._early is None else self._early(inputs, sizes)
        sizes |= {symbol: torch.as_tensor(early[node]).item() for symbol, node in self._numbers.items()}
        selections = [early[node].numpy() for node in self._selections]
        built = self._built.pop(self._key(sizes), None)
        if built is not None and built.holds(inputs):
            self._built[self._key(sizes)] = self._latest = built
            return built.run(inputs, selections)
        if built is not None:
            self._note_moves(built.moved(inputs), inputs)
        elif self._built and self._numbers:
            self._rebuilt(f"a shape follows from the number at {next(iter(self._numbers.values())).origin}")
        self._latest = built = None  # Its arena is free before the next is taken.
        built = self._build(inputs, sizes)
        results = built.run_first(inputs, selections)
        self._built[self._key(sizes)] = self._latest = built
        if len(self._built) > KEPT:
            del self._built[next(iter(self._built))]
        return results

    def _key(self, sizes: Mapping[Any, int]) -> Hashable:
        return tuple(size for symbol, size in sizes.items() if symbol in self._numbers or not self._names_sizes)

    def _note_moves(self, places: Sequence[int], inputs: Sequence[Any]) -> None:
        """A parameter may move once, as when a model is loaded or shared, and is then still worth a new function."""
        self._moves.update(places)
        self._fed.update(p for p in places if self._moves[p] > isinstance(inputs[p], torch.nn.Parameter))

    def _roles(self, inputs: Sequence[Any]) -> Roles:
        held = [place for place in self._used if place not in self._fed]
        for place in held:
            checked_dtype(inputs[place], self._names[place])
        is_written = {place: self._tape.inputs[place] in self._tape.written for place in held}
        written = Spans((place, inputs[place]) for place in held if is_written[place])
        # A view of something that is changed may be read from a copy, which is checked in each call.
        state = [
            p
            for p in held
            if Layout.of(inputs[p]).is_dense() and (is_written[p] or not list(written.overlapping(inputs[p])))
        ]
        chosen = set(state)
        return Roles(state, [place for place in self._used if place not in chosen], self._selections)

    def _build(self, inputs: Sequence[Any], numbers: Mapping[Any, int]) -> Built:
        def build(sizes: Mapping[Any, Any]) -> Built:
            return self._make(self._tape, inputs, self._names, self._roles(inputs), sizes)

        if self._names_sizes and (free := [symbol for symbol in numbers if symbol not in self._numbers]):
            labels: dict[Any, str] = {}
            for place in self._used:
                for axis, size in enumerate(getattr(self._tape.inputs[place].layout, "shape", ())):
                    if isinstance(size, torch.SymInt):
                        labels.setdefault(size.node.expr, f"{self._names[place]}_{axis}" if labels or axis else "batch")
            names = {symbol: named(labels.get(symbol, f"selected_{number}")) for number, symbol in enumerate(free)}
            with contextlib.suppress(Error, TypeError, KeyError):  # If it is no matter of sizes, it comes again below.
                return build({**numbers, **names})
            self._names_sizes, self._is_keyed = False, True
        return build(numbers)
