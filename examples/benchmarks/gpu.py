#!/usr/bin/env python3
"""Times whole training steps on a GPU: the cupy backend, PyTorch eager and torch.compile(mode="reduce-overhead").

    python gpu.py [NAME...] [--minutes 9] [--tf32] [--json FILE]

All engines start from the same weights, keep the batch on the GPU, and read the loss back after each step.
Each measurement has a process of its own. Whatever does not fit in the time allowed is reported as not run.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from engines import StaticGraph, Torch, batch, burst
from layers import RATE
from workloads import WORKLOADS

ENGINES = ("cupy", "eager", "reduce-overhead")  # The slowest to start comes last, so that it alone runs out of time.
DEVICE = "cuda"
LOSS_TOLERANCES = (1e-4, 3e-3, 1e-2)  # For the first three steps, as in compare.py.


class CudaTorch(Torch):
    def __init__(self, compiled, tf32):
        super().__init__(compiled, channels_last=False)
        self.T.backends.cuda.matmul.allow_tf32 = self.T.backends.cudnn.allow_tf32 = tf32
        self.T.backends.cudnn.benchmark = True

    def parameter(self, v):
        return self.T.from_numpy(v).to(DEVICE).requires_grad_()

    def build(self, work, x, t):
        torch = self.T
        x, t = torch.from_numpy(x).to(DEVICE), torch.from_numpy(t).long().to(DEVICE)

        def loss_of():
            self.cursor = 0
            return self.F.cross_entropy(work.model(self, x), t)

        with torch.no_grad():
            loss_of()  # Makes the weights.
        kind, options = (torch.optim.Adam, {}) if work.optimizer == "adam" else (torch.optim.SGD, {"momentum": 0.9})
        optimizer = kind(self.params, RATE[work.optimizer], fused=True, **options)
        forward = torch.compile(loss_of, mode="reduce-overhead", dynamic=False) if self.compiled else loss_of

        def step():
            optimizer.zero_grad()
            if self.compiled:
                torch.compiler.cudagraph_mark_step_begin()
            (loss := forward()).backward()
            optimizer.step()
            return loss.item()

        return step


def make_step(engine, work, tf32):
    x, t = batch(work)
    if engine != "cupy":
        return CudaTorch(engine == "reduce-overhead", tf32).build(work, x, t)
    os.environ["STATICGRAPH_TF32"] = str(int(tf32))
    function = StaticGraph("cupy").function(work, x, t)
    import cupy  # After the backend, whose error says what to install.

    x, t = cupy.asarray(x), cupy.asarray(t)
    return lambda: float(function(x, t))


def measure(engine, name, tf32):
    start = time.perf_counter()
    step = make_step(engine, WORKLOADS[name], tf32)
    losses = [step()]
    first = time.perf_counter() - start
    losses += [step(), step()]
    burst(step)  # Graphs are recorded in the first few steps.
    return {"ms": statistics.median(burst(step) for _ in range(5)), "first_s": first, "losses": losses}


def measure_apart(engine, name, tf32, seconds):
    """None if it takes too long."""
    if seconds <= 0:
        return None
    command = [sys.executable, __file__, name, "--measure", engine, *["--tf32"] * tf32]
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=seconds, check=False)
    except subprocess.TimeoutExpired:
        return None
    if done.returncode:
        raise SystemExit(f"{engine} stopped on {name} with status {done.returncode}")
    return json.loads(done.stdout.splitlines()[-1])


def agree(ours, theirs, tf32):
    limits = [LOSS_TOLERANCES[-1]] * 3 if tf32 else LOSS_TOLERANCES
    triples = zip(ours["losses"], theirs["losses"], limits, strict=True)
    return all(abs(a - b) <= limit * max(1, abs(b)) for a, b, limit in triples)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=", ".join(WORKLOADS))
    parser.add_argument("--minutes", type=float, default=9, help="the time allowed for all (default: %(default)s)")
    parser.add_argument("--tf32", action="store_true", help="let every engine use TF32")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--measure", choices=ENGINES, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in WORKLOADS]:
        parser.error(f"no workload is called {unknown[0]}")
    if args.measure:
        print(json.dumps(measure(args.measure, args.names[0], args.tf32)))
        return

    deadline = time.monotonic() + 60 * args.minutes
    table = {name: {} for name in args.names or WORKLOADS}
    for engine in ENGINES:
        for name, row in table.items():
            if (result := measure_apart(engine, name, args.tf32, deadline - time.monotonic())) is None:
                print(f"{name:10} {engine:16} not run: out of time", flush=True)
                continue
            row[engine] = result
            print(f"{name:10} {engine:16} {result['ms']:9.3f} ms  first step {result['first_s']:6.1f} s", flush=True)
            if args.json:
                args.json.write_text(json.dumps(table, indent=1))
    wrong = []
    for name, row in table.items():
        if len(row) == len(ENGINES):
            best = min(ENGINES[1:], key=lambda engine: row[engine]["ms"])
            print(f"{name:10} {row[best]['ms'] / row['cupy']['ms']:.2f}x the speed of PyTorch's best mode, {best}")
        if {"cupy", "eager"} <= row.keys() and not agree(row["cupy"], row["eager"], args.tf32):
            wrong.append(name)
    if wrong:
        raise SystemExit(f"the losses disagree with PyTorch's on {', '.join(wrong)}")


if __name__ == "__main__":
    main()
