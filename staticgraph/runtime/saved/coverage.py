"""Compiling, before a function is saved, for the sizes that it may meet where there is no compiler.

General code changes with the structure of a plan: where an axis has one or two elements, where an array has grown
enough for another algorithm, and where the work divides differently among blocks and threads. So many sizes are
planned, which is quick, and the few functions that are new are compiled together.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from staticgraph.backends.protocol import MissingCodeError
from staticgraph.backends.stepper import flattened
from staticgraph.errors import ArgumentError, Error
from staticgraph.ops.loop import all_nodes
from staticgraph.runtime.arguments import check_sizes
from staticgraph.runtime.plans import Plans

Sizes = dict[str, int]

USUAL_SIZE = 16  # For a function that has not run.
TINY = (1, 2)
FACTORS = (8, 64)
MOST_COMBINED = 2  # With more names, there are too many combinations.
LADDER = (2, 3, 4, 5, 7, 8, 13, 16, 25, 32, 49, 64, 97, 128, 256)  # Round sizes, and ones that divide badly.
FINE_UP_TO = 64
SEARCHED_NODES = 60_000  # In all the plans of the search, so that a large graph is still saved in reasonable time.


def _corners(usual: Sizes, first: Sizes) -> Iterator[Sizes]:
    """The smallest sizes and much larger ones, alone and together."""
    choices = {name: (*TINY, *(size * factor for factor in FACTORS)) for name, size in usual.items()}
    yield usual
    yield from (start | {name: size} for start in (usual, first) for name in usual for size in choices[name])
    together = itertools.product if len(usual) <= MOST_COMBINED else zip
    yield from (dict(zip(usual, sizes, strict=True)) for sizes in together(*choices.values()))


class Coverage:
    def __init__(self, plans: Plans) -> None:
        self._plans, self._compiler = plans, plans.backend.compiler
        self._general: dict[tuple[int, ...], Sequence[Hashable]] = {}  # The code of each set of sizes that was planned.
        self._has_searched = False

    def extend(self, given: Iterable[Mapping[str, int]] | None) -> None:
        """For the ``given`` sizes, or an error. Without any, for likely ones, if there is a compiler."""
        if given is not None:
            listed = list(given) if isinstance(given, Iterable) else [given]
            if not all(isinstance(sizes, Mapping) for sizes in listed):
                raise ArgumentError(f"save: got sizes={given!r}, expected a list of dicts, such as [{{'batch': 1}}]")
            checked = [check_sizes(self._plans.step.size_names, sizes) for sizes in listed]
            self._compiler.compile_ahead([unit for sizes in checked for unit in self._code(sizes, (False, True))])
        elif self._compiler.can_compile_ahead:
            for sizes in self._likely():
                self._try(sizes)
            with contextlib.suppress(MissingCodeError):  # The compiler turned out not to work.
                self._compiler.compile_ahead([unit for code in self._general.copy().values() for unit in code])

    def _code(self, sizes: Sizes, literal: Iterable[bool]) -> list[Hashable]:
        program = flattened(self._plans.program(sizes))
        return [unit for form in literal for unit in self._compiler.units(program, form)]

    def _try(self, sizes: Sizes) -> set[Hashable]:
        if (key := tuple(sizes.values())) not in self._general:
            try:
                self._general[key] = self._code(sizes, [not sizes])  # Without names, nothing needs general code.
            except (Error, MemoryError):  # The graph or the memory limit rules them out.
                self._general[key] = ()
        return set(self._general[key])

    def _likely(self) -> Iterator[Sizes]:
        """Later saves stay quick: they add only the sizes that have had literal code since."""
        step, entries = self._plans.step, self._plans.by_sizes.copy().values()
        run = [entry.plan.sizes for entry in entries if entry.load is not None and not entry.general]
        yield from run
        if not self._has_searched:
            first = run[0] if run else dict.fromkeys(step.size_names, USUAL_SIZE)
            usual = {name: size if size > max(TINY) else USUAL_SIZE for name, size in first.items()}
            yield from _corners(usual, first)
            yield from itertools.islice(self._search(usual), SEARCHED_NODES // (1 + len(list(all_nodes(step.graph)))))
            self._has_searched = True

    def _search(self, usual: Sizes) -> Iterator[Sizes]:
        """Up a ladder for each name. Where the code of two neighbours differs, a third kind may lie between them."""
        yield from (usual | {name: size} for name in usual for size in LADDER)
        gaps = [(name, low, high) for name in usual for low, high in itertools.pairwise(LADDER) if high <= FINE_UP_TO]
        for name, low, high in gaps:  # It grows.
            if high - low > 1 and self._try(usual | {name: low}) != self._try(usual | {name: high}):
                yield usual | {name: (middle := (low + high) // 2)}
                gaps += [(name, low, middle), (name, middle, high)]
