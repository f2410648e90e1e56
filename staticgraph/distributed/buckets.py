"""All-reduce as a graph node, and the rewrite that packs those of one step into a few messages.

A step has about four buckets of 64 kB to 16 MB, in the order in which the backward pass fills them; a larger tensor is
not cut. A bucket's sum starts as soon as the bucket is complete, and is awaited only when no other work is left. Each
start depends on the one before, so every rank has the same order whatever its batch size or memory limit. Weights are
updated after the last sum, so the arena holds all gradients at once. Many MPIs move data only while they are being
called. In MPICH, ``MPIR_CVAR_ASYNC_PROGRESS=1`` spends a core on moving it during the backward pass.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from staticgraph.distributed.lockstep import RankFunction
from staticgraph.distributed.messages import AllReduceFinish, AllReduceStart
from staticgraph.distributed.startup import joined
from staticgraph.ir.dtypes import FLOAT32, TRAITS, DType, is_float
from staticgraph.ir.graph import Graph, StepGraph, moved
from staticgraph.ir.origin import inheriting
from staticgraph.ir.sizes import Size, is_static, product
from staticgraph.ir.tensor import Spec, Tensor
from staticgraph.ops.cast import StopGradient, cast, widen
from staticgraph.ops.elementwise import where
from staticgraph.ops.leaves import as_tensor
from staticgraph.ops.shaping import reshape
from staticgraph.ops.slicing import Concat, split
from staticgraph.runtime.function import Collective, Function
from staticgraph.runtime.state import Variable
from staticgraph.runtime.step import Step

# Each message costs a latency, and the last one cannot overlap with anything. So aim at a few, within these bounds.
BUCKETS = 4
LEAST_BYTES, MOST_BYTES = 1 << 16, 1 << 24


def _summed_as(x: Tensor) -> DType:
    return TRAITS[x.dtype].accumulator


def _weighted(x: Tensor, weight: Tensor) -> Tensor:
    factor = cast(weight, x.dtype)
    return where(factor > 0, x * factor, 0)  # The mean of an empty shard is NaN.


@dataclass(frozen=True)
class AllReduce(Collective):
    """The sum over the ranks of the first operand, times the second if there is one."""

    counts_ranks: bool = False  # It is a part of a plain mean, which an empty shard would spoil.

    def infer(self, x: Tensor, *weight: Tensor) -> Spec:
        return Spec(x.shape, _summed_as(x))

    def gradient(self, gy: Tensor, y: Tensor, x: Tensor, *weight: Tensor) -> tuple[Tensor | None, ...]:
        """That of the sum of all ranks' outputs."""
        total = AllReduce()(gy)
        if not weight:
            return (cast(total, x.dtype),)
        return cast(_weighted(total, weight[0]), x.dtype), None

    def function_type(self) -> type[Function]:
        return DataParallelFunction


class DataParallelFunction(RankFunction):
    def connect(self, step: Step) -> StepGraph:
        return pack(StepGraph(step.outputs, step.updates | _averaged_statistics(step)))

    def has_plain_mean(self, step: Step) -> bool:
        return any(isinstance(node.op, AllReduce) and node.op.counts_ranks for node in step.graph.nodes)


def over_ranks(tensors: Sequence[Tensor], mean: bool, weight: Tensor | None) -> list[Tensor]:
    if weight is None:
        sums = [AllReduce(mean)(x) for x in tensors]
        results = [total / joined().size for total in sums] if mean else sums
    else:
        weight = StopGradient()(weight if is_float(weight.dtype) else cast(weight, FLOAT32))
        whole = AllReduce()(weight)
        results = [AllReduce()(x, weight) / cast(whole, _summed_as(x)) for x in tensors]
    return [cast(result, x.dtype) for result, x in zip(results, tensors, strict=True)]


def _averaged_statistics(step: Step) -> dict[Variable, Tensor]:
    """Running statistics are averaged by the size of each rank's batch, so that replicas stay equal."""
    if not step.statistics:
        return {}
    named = list({size: None for x in step.inputs for size in x.shape if isinstance(size, Size)})
    samples = product(named or [x.shape[0] for x in step.inputs if x.ndim][:1])
    values = [step.updates[variable] for variable in step.statistics]
    with inheriting(values[0].origin):
        weight = as_tensor(samples, "all_reduce", FLOAT32)
        return dict(zip(step.statistics, over_ranks(values, True, weight), strict=True))


def _buckets(reductions: Sequence[Tensor]) -> list[list[Tensor]]:
    """Runs of one dtype, in the order in which their values are computed."""
    total = sum(node.nbytes for node in reductions if is_static(node.shape))
    enough = min(max(total // BUCKETS, LEAST_BYTES), MOST_BYTES)
    buckets: list[list[Tensor]] = []
    filling: dict[DType, tuple[list[Tensor], int]] = {}
    for node in sorted(reductions, key=lambda node: (node.inputs[0].id, node.id)):
        bucket, nbytes = filling.pop(node.dtype, ([], 0))
        if not bucket:
            buckets.append(bucket)
        bucket.append(node)
        nbytes += node.nbytes if is_static(node.shape) else 0
        if nbytes < enough:
            filling[node.dtype] = bucket, nbytes
    return buckets


class _Packer:
    """Rebuilds the nodes in an order in which each message starts right after its last value is computed."""

    def __init__(self) -> None:
        self.new: dict[Tensor, Tensor] = {}
        self.parts: dict[Tensor, Tensor] = {}
        self.last_start: tuple[Tensor, ...] = ()
        self.last_finish: tuple[Tensor, ...] = ()

    def run_round(self, computed: Sequence[Tensor], reductions: Sequence[Tensor]) -> None:
        """``reductions`` depend on ``computed`` and on earlier rounds, and not on each other."""
        early = set(Graph(weight for node in reductions for weight in node.inputs[1:]).nodes)
        order = sorted(computed, key=lambda node: node not in early)
        time = {node: index for index, node in enumerate(order)}
        due: dict[int, list[Tensor]] = defaultdict(list)
        for node in reductions:
            due[max(time.get(x, -1) for x in node.inputs)].append(node)
        bucket_of = {node: bucket for bucket in _buckets(reductions) for node in bucket}
        started = []
        for index in range(-1, len(order)):
            if index >= 0:
                with inheriting(order[index].origin):
                    self.new[order[index]] = moved(order[index], tuple(self.new[x] for x in order[index].inputs))
            for node in due[index]:
                with inheriting(node.inputs[0].origin._replace(composite="")):
                    x, *weight = (self.new[x] for x in node.inputs)
                    self.parts[node] = reshape(_weighted(widen(x), *weight) if weight else widen(x), (x.size,))
                    if all(member in self.parts for member in reversed(bucket_of[node])):
                        started.append((bucket_of[node], self.start(bucket_of[node])))
        for bucket, start in started:
            with inheriting(bucket[0].origin):
                self.finish(bucket, start)

    def start(self, bucket: Sequence[Tensor]) -> Tensor:
        self.last_start = (AllReduceStart()(Concat(0)(*(self.parts[node] for node in bucket)), *self.last_start),)
        return self.last_start[0]

    def finish(self, bucket: Sequence[Tensor], start: Tensor) -> None:
        # It waits for the round's last start, so the whole backward pass runs while the messages travel.
        self.last_finish = (AllReduceFinish()(start, *self.last_start, *self.last_finish),)
        for node, piece in zip(bucket, split(self.last_finish[0], 0, [node.size for node in bucket]), strict=True):
            self.new[node] = reshape(piece, node.shape)


def pack(graph: StepGraph) -> StepGraph:
    """Replace every ``AllReduce``. One that needs the result of another goes in a later round."""
    rounds: dict[Tensor, int] = {}  # How many must have finished before a node has its value.
    computed: dict[int, list[Tensor]] = defaultdict(list)
    reductions: dict[int, list[Tensor]] = defaultdict(list)
    for node in graph.nodes:
        before, reduces = max((rounds[x] for x in node.inputs), default=0), isinstance(node.op, AllReduce)
        (reductions if reduces else computed)[before].append(node)
        rounds[node] = before + reduces
    packer = _Packer()
    for number in range(max(rounds.values()) + 1):
        packer.run_round(computed[number], reductions[number])
    return graph.with_outputs(packer.new[output] for output in graph.outputs)
