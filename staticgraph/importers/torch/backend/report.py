"""What the backend has compiled, what it has left to PyTorch, and why."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from staticgraph.files.text import format_table
from staticgraph.importers.torch.places import innermost
from staticgraph.ir.origin import Origin, warn_user
from staticgraph.reports.profile import Profile
from staticgraph.runtime.function import Function


class Left(NamedTuple):
    """An operator that PyTorch runs."""

    name: str
    origin: Origin
    why: str


class Piece(Protocol):
    origin: Origin
    operators: int
    has_backward: bool
    left: Left | None


@dataclass
class CompiledPart:
    origin: Origin
    operators: int
    has_backward: bool
    calls: int
    function: Function = field(repr=False)
    _arrays: Sequence[Any] = field(repr=False)

    def profile(self) -> Profile:
        """The time of each kernel, forward and backward, on the arguments of its latest call."""
        return self.function.profile(*self._arrays)


class TorchReport:
    """``parts`` ran in our kernels. ``left`` counts the calls of what did not, and ``breaks`` where Dynamo stopped."""

    def __init__(self) -> None:
        self._parts: dict[Piece, CompiledPart] = {}
        self.left: collections.Counter[Left] = collections.Counter()
        self.breaks: collections.Counter[Left] = collections.Counter()

    @property
    def parts(self) -> list[CompiledPart]:
        return list(self._parts.values())

    def __str__(self) -> str:
        rows = [("runs in", "what", "calls", "source", "why")]
        for number, part in enumerate(self.parts):
            what = f"part {number}: {part.operators} operators{' and their gradient' * part.has_backward}"
            rows.append(("staticgraph", what, str(part.calls), _line(part.origin), ""))
        for engine, counts in (("PyTorch", self.left), ("Python", self.breaks)):
            rows += [(engine, own.name, str(calls), _line(own.origin), own.why) for own, calls in counts.items()]
        return format_table(rows, (2,)) if rows[1:] else 'nothing has run through backend="staticgraph"'


watching: list[TorchReport] = []
_warned: set[tuple[str, str]] = set()
forget_warnings = _warned.clear


@contextlib.contextmanager
def watch() -> Iterator[TorchReport]:
    watching.append(report := TorchReport())
    try:
        yield report
    finally:
        watching.remove(report)


def note_call(piece: Piece, function: Function, arrays: Sequence[Any]) -> None:
    for report in watching:
        calls = report._parts[piece].calls + 1 if piece in report._parts else 1
        report._parts[piece] = CompiledPart(piece.origin, piece.operators, piece.has_backward, calls, function, arrays)


def _line(origin: Origin) -> str:
    return f"{origin.file}:{origin.line}"


def warn_of(left: Sequence[Left]) -> None:
    """Once for each line, however often it is traced."""
    new = {own.name: own for own in reversed(left) if (own.name, _line(own.origin)) not in _warned}
    _warned.update((own.name, _line(own.origin)) for own in left)
    if new:
        listed = "; ".join(f"{own.name} at {_line(own.origin)} ({own.why})" for own in reversed(new.values()))
        warn_user(f"staticgraph leaves to PyTorch: {listed}. sg.watch_torch() shows all parts")


class CompiledGraph:
    """What Dynamo calls in place of one of its graphs."""

    def __init__(self, run: Callable[..., Any], pieces: Sequence[Piece | Left], module: Any) -> None:
        self._run, self._pieces, self._breaks = run, pieces, []
        if (end := getattr(module, "compile_subgraph_reason", None)) is not None and end.graph_break:
            where = innermost((frame.filename, frame.lineno or 0) for frame in end.user_stack)
            self._breaks.append(Left("a graph break", where, end.reason.strip().partition("\n")[0]))
        warn_of(self._left())

    def _left(self) -> list[Left]:
        return [left for piece in self._pieces if (left := piece if isinstance(piece, Left) else piece.left)]

    def __call__(self, *inputs: Any) -> Any:
        results = self._run(*inputs)
        for report in watching:
            report.left.update(self._left())
            report.breaks.update(self._breaks)
        return results
