"""Images a second of resnet20 on one rank and on several, and an estimate for many hosts.

python examples/benchmarks/scaling.py [--ranks 2] [--threads 1]
"""

import argparse
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import time

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import distributed, nn, optim

HOSTS = (8, 64)
NETWORKS = ((1, 100e-6), (10, 30e-6), (100, 5e-6))  # Gbit/s, and the latency in seconds.


def unit(channels, ksize, stride=1):
    convolution = nn.Convolution2D(None, channels, ksize, stride, ksize // 2, nobias=True)
    return nn.Sequential(convolution, nn.BatchNormalization())


class Block(nn.Module):
    def __init__(self, channels, stride):
        self.body = nn.Sequential(unit(channels, 3, stride), F.relu, unit(channels, 3))
        self.shortcut = unit(channels, 1, stride) if stride > 1 else nn.Sequential()

    def forward(self, x):
        return F.relu(self.body(x) + self.shortcut(x))


def resnet20():
    blocks = [Block(width, 2 if width > 16 and place == 0 else 1) for width in (16, 32, 64) for place in range(3)]
    return nn.Sequential(unit(16, 3), F.relu, *blocks, lambda h: F.mean(h, (2, 3)), nn.Linear(10))


def measure(args):
    """Runs in each rank. Every step waits for all of them, so rank 0's clock times the job."""
    sg.seed(0)
    x, t, model = sg.input("x", ("batch", 3, 32, 32)), sg.input("t", ("batch",), "int32"), resnet20()
    loss = F.softmax_cross_entropy(model(x, train=True), t)
    opt = optim.SGD(model.parameters(), 0.01, momentum=0.9)
    updates = opt.apply(distributed.all_reduce(sg.grad(loss, opt.params)))
    step = sg.compile([x, t], loss, updates=updates, backend=args.backend, threads=args.threads)
    rng = np.random.default_rng(distributed.rank())
    images, labels = rng.standard_normal((args.batch, 3, 32, 32), np.float32), rng.integers(10, size=args.batch)
    marks = []
    for _ in range(args.steps + 3):
        step(images, labels)
        marks.append(time.perf_counter())
    if distributed.rank() == 0:
        plan = step.plan(batch=args.batch)
        messages = sum("all_reduce_start" in kernel.ops for kernel in plan.kernels)
        print(
            json.dumps({"seconds": (marks[-1] - marks[2]) / args.steps, "bytes": plan.sent_bytes, "messages": messages})
        )


def run_job(launcher, ranks, threads):
    command = [launcher, "-n", str(ranks), sys.executable, __file__, *sys.argv[1:], "--worker"]
    environment = os.environ | {"STATICGRAPH_THREADS": str(threads), "OPENBLAS_NUM_THREADS": str(threads)}
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])


def efficiency(seconds, nbytes, messages, hosts, gigabits, latency):
    """For reduce-scatter and all-gather by halving and doubling, with nothing hidden behind the backward pass."""
    transfer = 2 * (hosts - 1) / hosts * nbytes * 8 / (gigabits * 1e9)
    waiting = (messages + 1) * 2 * math.log2(hosts) * latency  # One more for the check before each step.
    return seconds / (seconds + transfer + waiting)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1, help="of each rank")
    parser.add_argument("--batch", type=int, default=64, help="of each rank")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--backend", default="native")
    parser.add_argument("--launcher", default="mpiexec.gforker")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return measure(args)
    launcher = shutil.which(args.launcher, path=os.path.dirname(sys.executable)) or shutil.which(args.launcher)
    if launcher is None or args.ranks < 2:
        parser.error(f"expected at least two ranks, and {args.launcher} (pip install mpich mpi4py)")

    # The two jobs take turns, so that both meet the same load on the machine.
    rounds = [[run_job(launcher, ranks, args.threads) for ranks in (1, args.ranks)] for _ in range(args.rounds)]
    one, many = (statistics.median(job["seconds"] for job in jobs) for jobs in zip(*rounds, strict=True))
    for ranks, seconds in ((1, one), (args.ranks, many)):
        rate = ranks * args.batch / seconds
        print(f"{ranks} x {args.threads} threads: {seconds * 1e3:.1f} ms a step, {rate:.0f} images/s")
    each = ", ".join(f"{args.ranks * a['seconds'] / b['seconds']:.2f}" for a, b in rounds)
    print(f"speed-up {args.ranks * one / many:.2f} (rounds: {each})")

    nbytes, messages = rounds[0][1]["bytes"], rounds[0][1]["messages"]
    print(f"\nEstimate, not a measurement, from {one * 1e3:.1f} ms and {nbytes} bytes in {messages} messages a step:\n")
    print(f"| network | latency | {' | '.join(f'{hosts} hosts' for hosts in HOSTS)} |\n|{'---|' * (2 + len(HOSTS))}")
    for gigabits, latency in NETWORKS:
        shares = (f"{efficiency(one, nbytes, messages, hosts, gigabits, latency):.1%}" for hosts in HOSTS)
        print(f"| {gigabits} Gbit/s | {latency * 1e6:.0f} µs | {' | '.join(shares)} |")


if __name__ == "__main__":
    main()
