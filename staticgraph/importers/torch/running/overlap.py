"""Tensors that share memory. A tape takes its inputs to be apart, so a write to one would not show in another."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from staticgraph.errors import ArgumentError
from staticgraph.importers.torch.running.sharing import address_of
from staticgraph.importers.torch.tape import Tape


def span_of(x: torch.Tensor) -> tuple[int, int]:
    """Its first address, and the one after its last."""
    start = address_of(x)
    if x.is_contiguous():
        return start, start + x.nbytes
    return start, start + x.itemsize * (
        1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    )


class Spans:
    """Finds the tensors that overlap a run of addresses, by their keys."""

    def __init__(self, tensors: Iterable[tuple[Any, torch.Tensor]]) -> None:
        self._spans = sorted(((*span_of(x), key) for key, x in tensors if x.numel()), key=lambda span: span[0])
        self._starts = [start for start, _, _ in self._spans]
        self._reaches = list(itertools.accumulate((end for _, end, _ in self._spans), max))

    def overlapping(self, x: torch.Tensor) -> Iterator[Any] | tuple[()]:
        start, end = span_of(x)
        first, last = bisect.bisect_right(self._reaches, start), bisect.bisect_left(self._starts, end)
        return (key for _, stop, key in self._spans[first:last] if stop > start) if first < last else ()


class Overlaps:
    """For one function. An input is known by its place, and an optimizer's slot by its name."""

    def __init__(
        self,
        tape: Tape,
        names: Sequence[str],
        state: Mapping[int | str, torch.Tensor],
        updated: Collection[int | str],
        fed: Sequence[int],
    ) -> None:
        self._tape, self._names, self._fed = tape, names, fed
        self._state, self._updated = Spans(state.items()), Spans((key, state[key]) for key in updated)
        self._written = [place for place in fed if tape.inputs[place] in tape.written]
        self.may_occur = bool(updated or self._written)
        for key in updated:
            for other in self._state.overlapping(state[key]):
                if other != key:
                    raise self._refusal(key, other)

    def apart(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """With a copy of each argument that overlaps something which is changed only after its last use."""
        pairs = [(place, other) for place in self._fed for other in self._updated.overlapping(inputs[place])]
        if self._written:
            fed = Spans((place, inputs[place]) for place in self._fed)
            for place, spans in itertools.product(self._written, (fed, self._state)):
                pairs += [(other, place) for other in spans.overlapping(inputs[place]) if other != place]
        if not pairs:
            return inputs
        copied = list(inputs)
        for reader, writer in pairs:
            if reader not in self._fed or isinstance(writer, str) or not self._is_read_first(reader, writer):
                raise self._refusal(reader, writer)
            copied[reader] = inputs[reader].clone()
        return copied

    def _is_read_first(self, reader: int, writer: int) -> bool:
        tape = self._tape
        read, written = tape.inputs[reader], tape.inputs[writer]
        return read not in tape.written and tape.last_read[read] < tape.first_write[written]

    def _refusal(self, *keys: int | str) -> ArgumentError:
        first, second = (key if isinstance(key, str) else self._names[key] for key in keys)
        return ArgumentError(
            f"{first} and {second} share memory, and the function changes one of them; "
            "clone one, or tie weights by using one Parameter"
        )
