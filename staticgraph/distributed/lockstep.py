"""Checking, before a step sends anything, that all ranks are about to run the same one."""

from __future__ import annotations

import hashlib
import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from staticgraph.backends.protocol import Backend, Executable
from staticgraph.distributed.disagreement import Intent, difference
from staticgraph.distributed.job import digest
from staticgraph.distributed.messages import AllReduceStart
from staticgraph.distributed.startup import joined
from staticgraph.errors import ArgumentError, ShapeError
from staticgraph.ir.graph import Graph, StepGraph
from staticgraph.ir.tensor import Kind, Tensor
from staticgraph.ops.cast import Identity
from staticgraph.runtime.admission import Claim
from staticgraph.runtime.function import Collective, Function
from staticgraph.runtime.plans import Entry
from staticgraph.runtime.step import Step

_numbers = itertools.count(1)  # Of functions, by their first call, which all ranks make together.


def _fingerprint(step: Step) -> tuple[list[str], list[str], list[str]]:
    """What all ranks must share; the shapes of their data; and what ranks with data of one shape must share.

    Results that only one rank asks for, and the values of constants, are free to differ.
    """
    reductions = [node for node in step.graph.nodes if isinstance(node.op, Collective)]
    nodes = Graph([*reductions, *step.updates.values()]).nodes
    used = set(nodes)
    # Views and checks come and go with the shapes: nothing is broadcast to a batch of one.
    work = [node for node in nodes if node.op.kind not in (Kind.LEAF, Kind.VIEW) and not isinstance(node.op, Identity)]
    facts = [f"state {name}: {v.dtype}{v.shape}" for name, v in step.state.items() if v in used]
    facts += [f"all_reduce {index}: {node.dtype}{node.shape}" for index, node in enumerate(reductions)]
    facts += sorted({f"operator {node.op.name}" for node in work if not node.origin.backward})
    data = sorted(str(node.shape) for node in nodes if node.op.kind is Kind.LEAF and node.shape)
    return facts, data, _tally(work)


def _tally(nodes: Sequence[Tensor]) -> list[str]:
    counts = Counter(f"{node.op.name} of {node.dtype}{node.shape}" for node in nodes)
    return [f"{count} x {text}" for text, count in sorted(counts.items())]


class RankFunction(Function):
    """A function that all ranks call together. Its calls overlap with no other, so that messages keep their order."""

    def __init__(self, step: Step, backend: Backend) -> None:
        self._lockstep = Lockstep(step, self.has_plain_mean(step))
        super().__init__(replace(step, graph=self.connect(step)), backend)
        self._claim.alone = True

    def connect(self, step: Step) -> StepGraph:
        """The step's graph, with its collective operators turned into messages."""
        raise NotImplementedError

    def has_plain_mean(self, step: Step) -> bool:
        raise NotImplementedError

    def _check_batch(self, sizes: Mapping[str, int]) -> None:
        """Whether an empty batch is refused depends on the other ranks, so each call asks them."""

    def _loader(self, entry: Entry, as_planned: bool) -> Callable[[], Executable]:
        load = super()._loader(entry, as_planned)
        Claim(alone=True).run(self._lockstep.introduce)
        return lambda: _InLockstep(self._lockstep, load(), entry, self._is_empty(entry.sizes))


class Lockstep:
    """What the ranks compare for one function."""

    def __init__(self, step: Step, plain_mean: bool) -> None:
        self.trains, self.plain_mean = step.trains, plain_mean
        self.facts, self.data, self.work = _fingerprint(step)
        # A weight that learns from its own rank's data alone is no replica.
        reduced = step.graph.descendants([node for node in step.graph.nodes if isinstance(node.op, Collective)])
        self.weights = [v for v in step.state.values() if v.trainable and step.updates.get(v) in reduced]
        self.streams = [variable for variable in step.updates if variable.role == "random"]
        self.introduced = False

    def introduce(self) -> None:
        """The checks that are too slow for every step."""
        if self.introduced:
            return
        job, intent = joined(), Intent("the first call of a step", self.facts)
        job.agree(intent, digest(intent))
        hashes = [hashlib.blake2b(weight.host().tobytes()).hexdigest() for weight in self.weights]
        with job.exchanging():
            everyone = job.gather([digest(self.data), digest(self.work), digest(hashes)])
        first: dict[int, int] = {}
        for rank, (data, work, _) in enumerate(everyone):
            if everyone[other := first.setdefault(data, rank)][1] != work:
                with job.exchanging():
                    tallies = job.gather(self.work)
                lines = difference(other, tallies[other], rank, tallies[rank])
                raise ArgumentError(f"ranks {other} and {rank} built different graphs for a step:\n{lines}")
        if strays := [rank for rank, (_, _, weights) in enumerate(everyone) if weights != everyone[0][2]]:
            raise ArgumentError(
                f"rank {strays[0]} starts from other weights than rank 0; call distributed.broadcast first"
            )
        job.broadcast(self.streams)  # Masks then follow from rank 0's state and the rank, even without sg.seed.
        self.facts.append(f"function number {next(_numbers)}")  # Two that look alike are still not the same.
        self.introduced = True

    def refuse_empty(self, some: bool, every: bool) -> None:
        if self.trains and every:
            raise ShapeError("a training step got an empty batch on every rank, expected at least one sample")
        if self.trains and some and self.plain_mean:
            raise ShapeError(
                "a rank got an empty batch, which a plain mean would count like the others; "
                "use all_reduce(..., weight=x.shape[0]), or drop batches with fewer samples than ranks"
            )


class _InLockstep(Executable):
    def __init__(self, lockstep: Lockstep, inner: Executable, entry: Entry, empty: bool) -> None:
        self.lockstep, self.inner, self.empty, self.job = lockstep, inner, empty, joined()
        starts = [
            k.anchor
            for k in entry.plan.program.kernels
            if k.anchor is not None and isinstance(k.anchor.op, AllReduceStart)
        ]
        messages = [f"{node.dtype}{tuple(map(entry.values, node.shape))}" for node in starts]
        facts = lockstep.facts + [f"message {index}: {message}" for index, message in enumerate(messages)]
        self.stepping, self.profiling = ((i, digest(i)) for i in (Intent("a step", facts), Intent("a profile", facts)))

    def _begin(self, intent: Intent, key: int) -> None:
        self.lockstep.refuse_empty(*self.job.agree(intent, key, self.empty))

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        self._begin(*self.stepping)
        with self.job.exchanging():
            return self.inner.run(inputs)

    def feed(self, inputs: Sequence[Any]) -> None:
        self._begin(*self.profiling)
        self.inner.feed(inputs)

    def run_kernels(self, first: int, end: int) -> None:
        with self.job.exchanging():
            self.inner.run_kernels(first, end)
