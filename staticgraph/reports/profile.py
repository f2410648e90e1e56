"""The measured time of each kernel."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass

from staticgraph.files.markup import html_table
from staticgraph.files.text import Rows, format_shape, format_table, shortened
from staticgraph.files.writing import replace_file
from staticgraph.reports.kernels import KernelInfo
from staticgraph.reports.plan import Plan

NUMBER_COLUMNS = (0, 4, 5, 6)


@dataclass(frozen=True)
class KernelTime(KernelInfo):
    seconds: float

    @property
    def gflops(self) -> float:
        """GFLOP/s."""
        return self.flops / self.seconds / 1e9 if self.seconds else 0.0


class Profile:
    """Made by ``function.profile(*arrays)``. ``seconds`` has the median for each of ``plan.kernels``."""

    def __init__(self, plan: Plan, seconds: Sequence[float]) -> None:
        self.plan, self.seconds = plan, list(seconds)
        self.kernels = [KernelTime(**vars(k), seconds=s) for k, s in zip(plan.kernels, self.seconds, strict=True)]
        self.total_seconds = sum(k.seconds for k in self.kernels if k.phase != "setup")

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a Chrome trace, which Perfetto and chrome://tracing open."""
        events, clock = [], 0.0
        for k in self.kernels:
            details = {"shape": k.shape, "ops": k.ops, "layers": k.layers, "sources": k.sources, "GFLOP/s": k.gflops}
            span = {"ph": "X", "ts": clock, "dur": k.seconds * 1e6, "pid": 0, "tid": 0}
            events.append({"name": " ".join((*k.layers[:1], k.name)), "cat": k.phase, **span, "args": details})
            clock += k.seconds * 1e6
        trace = json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})
        replace_file(path, trace.encode())

    @property
    def _rows(self) -> Rows:
        rows = [("#", "phase", "kernel", "shape", "ms", "share", "GFLOP/s", "layer", "source")]
        for index, k in enumerate(self.kernels):
            share = f"{k.seconds / self.total_seconds:.1%}" if self.total_seconds and k.phase != "setup" else ""
            figures = format_shape(k.shape), f"{k.seconds * 1e3:.3f}", share, f"{k.gflops:.1f}"
            rows.append((str(index), k.phase, k.name, *figures, shortened(", ".join(k.layers), 40), k.sources[0]))
        return rows

    @property
    def _summary(self) -> str:
        rate = self.plan.flops / self.total_seconds / 1e9 if self.total_seconds else 0.0
        return (
            f"{len(self.kernels)} kernels on {self.plan.backend}, {self.total_seconds * 1e3:.3f} ms, {rate:.1f} GFLOP/s"
        )

    def _repr_html_(self) -> str:
        return f"<div><p>{self._summary}</p>\n{html_table(self._rows, NUMBER_COLUMNS)}</div>"

    def __str__(self) -> str:
        return f"{format_table(self._rows, NUMBER_COLUMNS)}\n{self._summary}"

    def __repr__(self) -> str:
        return f"<Profile: {self._summary}>"
