"""Tensors that share memory. A tape takes its inputs to be apart, so a write to one would not show in another."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from staticgraph.importers.torch.sharing import address_of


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
