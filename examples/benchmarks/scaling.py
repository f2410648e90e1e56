"""Data-parallel training on MPI. It needs `pip install mpich mpi4py`."""

import math
import statistics
import sys
from functools import partial

import staticgraph as sg
from staticgraph import distributed, nn

from .engines.on_staticgraph import StaticGraph
from .harness import Child, chosen, take_turns, timed
from .workloads import WORKLOADS

HOSTS = (8, 64)
NETWORKS = ((1, 100e-6), (10, 30e-6), (100, 5e-6))  # Gbit/s, and the latency in seconds.


class Replica(StaticGraph):
    def batch_norm(self, x):
        """With running statistics, which the ranks exchange too."""
        layer = nn.BatchNormalization(x.shape[1])
        self.params += layer.parameters()
        self.cursor = len(self.params)
        return layer(x, train=True)

    def updates(self, optimizer, loss):
        return optimizer.apply(distributed.all_reduce(sg.grad(loss, self.params)))


def one_rank(workload, threads, steps):
    """Every step waits for all ranks, so the clock of any one times the job."""
    step, batch = Replica().function(WORKLOADS[workload], threads=threads), WORKLOADS[workload].batch()
    seconds = statistics.mean([timed(step, *batch) for _ in range(3 + steps)][3:])
    messages = sum("all_reduce_start" in kernel.ops for kernel in step.plan().kernels)
    if distributed.rank() == 0:
        yield {"seconds": seconds, "bytes": step.plan().sent_bytes, "messages": messages}


def efficiency(seconds, nbytes, messages, hosts, gigabits, latency):
    """For reduce-scatter and all-gather by halving and doubling, with nothing hidden behind the backward pass.

    The batch of each host stays the same. Slow hosts and a congested network are left out.
    """
    transfer = 2 * (hosts - 1) / hosts * nbytes * 8 / (gigabits * 1e9)
    waiting = (messages + 1) * 2 * math.log2(hosts) * latency  # One more for the check before each step.
    return seconds / (seconds + transfer + waiting)


def scaling(*, workload="resnet20", ranks=2, threads=1, steps=20, rounds=3, launcher="mpiexec.gforker"):
    """Jobs of one rank and of several take turns. Each rank has the workload's batch, and --threads."""
    batch, latest = chosen(WORKLOADS, [workload])[workload].x[0], {}

    def job(size):
        with Child(one_rank, workload, threads, steps, python=[launcher, "-n", str(size), sys.executable]) as child:
            latest[size] = next(child)
        return latest[size]["seconds"]

    one, many = map(statistics.median, take_turns([partial(job, 1), partial(job, ranks)], rounds))
    for size, seconds in ((1, one), (ranks, many)):
        yield {
            "ranks": size,
            "samples a second": f"{size * batch / seconds:.0f}",
            "speed-up": f"{size * one / seconds:.2f}",
        }
    nbytes, messages = latest[ranks]["bytes"], latest[ranks]["messages"]
    yield f"An estimate, from {one * 1e3:.1f} ms and {nbytes} bytes in {messages} messages a step:"
    for gigabits, latency in NETWORKS:
        shares = {f"{n} hosts": f"{efficiency(one, nbytes, messages, n, gigabits, latency):.1%}" for n in HOSTS}
        yield {"network": f"{gigabits} Gbit/s, {latency * 1e6:.0f} µs", **shares}
