"""Plans in the cache on disk, so that a later process neither runs the passes nor prints code.

A key is a hash of the graph, the options, the processor, the range of sizes and all of staticgraph's own source. The
entry holds what a call needs: the formulas, the backend's record of its code, and an outline of the program. A report
needs the whole program, and plans it again.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from staticgraph.backends.protocol import Backend, Code
from staticgraph.errors import ArgumentError
from staticgraph.files.cache import DiskCache, digest
from staticgraph.ir.extents import Bounds
from staticgraph.ir.program import Kernel, Program
from staticgraph.ops.leaves import Input
from staticgraph.passes.pipeline import collector_paused
from staticgraph.runtime import records
from staticgraph.runtime.attempts import Attempt, RangePlan
from staticgraph.runtime.saved.encoding import encode_step
from staticgraph.runtime.step import Step

MOST_ATTEMPTS = 16  # For one range.
LITERAL = "literal"  # The place of the latest plan whose code serves one size of the range.


@functools.cache
def _release() -> str:
    paths = sorted(
        Path(folder, name)
        for folder, _, names in os.walk(Path(__file__).parents[1], followlinks=True)
        for name in names
        if name.endswith((".py", ".h"))
    )
    return digest(*map(Path.read_bytes, paths))


def _outline(program: Program) -> Program:
    """Blank kernels, and only the buffers that the caller sees."""
    accesses = [*program.inputs.values(), *(access for _, access in program.outputs)]
    if (pause := program.pause) is not None:
        accesses += [*pause.outputs, *pause.answers.values(), *pause.kept]
    return replace(
        program,
        kernels=[Kernel((), (), {}, {})] * len(program.kernels),
        outputs=[(Input("", node.shape, node.dtype)(), access) for node, access in program.outputs],
        updates={},
        offsets={access.buffer: program.offsets[access.buffer] for access in accesses if access.buffer.home is None},
    )


class PlanCache:
    def __init__(self, step: Step, backend: Backend) -> None:
        self._step, self._backend = step, backend
        self._given: list[Any] = []

    @functools.cached_property
    def _key(self) -> str | None:
        options, identity = self._backend.options, self._backend.compiler.identity
        if identity is None or options.check_numerics:
            return None
        try:
            document = encode_step(self._step)
        except ArgumentError:  # It holds the user's Python, or talks to other processes.
            return None
        data = document.pop("data")
        self._given = [*self._step.state.values(), *data]
        # Editing the script elsewhere moves its lines.
        document["origins"] = [(layer, *rest) for layer, _, _, *rest in document["origins"]]
        return digest(_release(), identity, repr(options), json.dumps(document), *map(digest, data))

    def _key_of(self, bounds: Bounds, place: int | str) -> str:
        return digest(f"plan {self._key} {bounds} {place}")

    @collector_paused()
    def read(self, bounds: Bounds) -> list[Attempt]:
        if self._key is None:
            return []
        cache, attempts = DiskCache(), []
        for place in (LITERAL, *range(MOST_ATTEMPTS)):
            if (text := cache.read(self._key_of(bounds, place))) is not None:
                attempt, record = records.loads(text, self._given)
                if isinstance(attempt, RangePlan):
                    attempt.code = self._backend.compiler.restore(attempt.program, record)
                if not isinstance(attempt, RangePlan) or attempt.code is not None:
                    attempts.append(attempt)
            elif place != LITERAL:
                break
        return attempts

    def write_failure(self, bounds: Bounds, attempt: Attempt) -> None:
        self._write(bounds, attempt, None, range(MOST_ATTEMPTS))

    def write_plan(self, plan: RangePlan, code: Code, sizes: Sequence[int]) -> None:
        assert plan.range is not None
        if self._key is None or code.record is None:
            return
        formulas = plan.formulas.only_for(sizes) if code.is_literal else plan.formulas
        stored = replace(plan, formulas=formulas, range=None, program=_outline(plan.program), code=None)
        self._write(plan.range.bounds, stored, code.record, [LITERAL] if code.is_literal else range(MOST_ATTEMPTS))

    @collector_paused()
    def _write(self, bounds: Bounds, attempt: Attempt, record: Any, places: Sequence[int | str]) -> None:
        """To the first free place, or else the last."""
        if self._key is None:
            return
        with contextlib.suppress(records.Unstorable, RecursionError):
            text, cache = records.dumps([attempt, record], self._given), DiskCache()
            keys = [self._key_of(bounds, place) for place in places]
            cache.store([next((key for key in keys[:-1] if cache.read(key) in (None, text)), keys[-1])], text)
