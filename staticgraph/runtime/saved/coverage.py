"""Compiling, before a function is saved, for the sizes that it may meet where there is no compiler."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from staticgraph.backends.protocol import MissingCodeError
from staticgraph.backends.stepper import flattened
from staticgraph.errors import ArgumentError, Error
from staticgraph.ir.program import Program
from staticgraph.runtime.arguments import check_sizes
from staticgraph.runtime.plans import Plans

Sizes = dict[str, int]

USUAL_SIZE = 16  # For a function that has not run.
TINY = (1, 2)
FACTORS = (8, 64)
MOST_COMBINED = 2  # With more names, there are too many combinations.


def telling_sizes(names: Sequence[str], run: Sequence[Sizes]) -> list[Sizes]:
    """Sizes whose general code serves most others.

    That code changes with the structure of a plan: where an axis has one or two elements, and where an array has grown
    enough for another algorithm.
    """
    first = run[0] if run else dict.fromkeys(names, USUAL_SIZE)
    usual = {name: size if size > max(TINY) else USUAL_SIZE for name, size in first.items()}
    choices = {name: (*TINY, *(size * factor for factor in FACTORS)) for name, size in usual.items()}
    found = [*run, usual]
    found += [start | {name: size} for start in (usual, first) for name in names for size in choices[name]]
    together = itertools.product(TINY, repeat=len(names)) if len(names) <= MOST_COMBINED else ()
    found += [dict(zip(names, sizes, strict=True)) for sizes in together]
    found += [dict(zip(names, sizes, strict=True)) for sizes in zip(*choices.values(), strict=True)]
    return list({tuple(sizes.values()): sizes for sizes in found}.values())


class Coverage:
    def __init__(self, plans: Plans) -> None:
        self._plans = plans
        self._tried: list[Sizes] = []

    def extend(self, given: Iterable[Mapping[str, int]] | None) -> None:
        """For the ``given`` sizes, or an error. Without any, for telling ones, as far as there is a compiler."""
        backend = self._plans.backend
        if given is None:
            untried = self._untried()
            with contextlib.suppress(MissingCodeError):
                backend.compile_ahead(self._possible(untried))
            self._tried += untried
            return
        listed = list(given) if isinstance(given, Iterable) else [given]
        if not all(isinstance(sizes, Mapping) for sizes in listed):
            raise ArgumentError(f"save: got sizes={given!r}, expected a list of dicts, such as [{{'batch': 1}}]")
        checked = [check_sizes(self._plans.step.size_names, sizes) for sizes in listed]
        backend.compile_ahead((self._program(sizes), True) for sizes in checked)

    def _untried(self) -> list[Sizes]:
        entries = self._plans.by_sizes.copy().values()
        run = [entry.plan.sizes for entry in entries if entry.load is not None and not entry.general]
        # Later saves stay quick: they add only the sizes that have had literal code since.
        wanted = run if self._tried else telling_sizes(self._plans.step.size_names, run)
        return [sizes for sizes in wanted if sizes not in self._tried]

    def _program(self, sizes: Sizes) -> Program:
        return flattened(self._plans.program(self._plans.backend, sizes))

    def _possible(self, untried: Iterable[Sizes]) -> Iterator[tuple[Program, bool]]:
        for sizes in untried:
            try:
                program = self._program(sizes)
            except (Error, MemoryError):  # The graph or the memory limit rules them out.
                continue
            yield program, not sizes
