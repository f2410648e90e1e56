#!/usr/bin/env python3
"""Times whole training steps on staticgraph and its peers, taking turns so that noise hits all alike.

    python compare.py [NAME...] [--engines native,torch-cl] [--cold] [--json FILE]

The Python that runs it needs staticgraph, torch, jax and optax. "-cl" is channels-last and "compile"
is torch.compile. CHAINER_PYTHON names an interpreter for the "chainer" engine. Linux only.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from engines import load_workloads

HERE = Path(__file__).resolve().parent
OURS = ("native", "numpy")
# With glibc keeping what is freed, PyTorch stops faulting its pages in again and runs up to 1.6x faster.
KEEP_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 36)}


def stolen_seconds():
    with open("/proc/stat") as stat:
        return int(stat.readline().split()[8]) / os.sysconf("SC_CLK_TCK")


class Worker:
    def __init__(self, engine, path, name, env):
        python = os.environ["CHAINER_PYTHON"] if engine == "chainer" else sys.executable
        command = [python, str(HERE / "engines.py"), engine, str(path), name]
        env = env if engine in OURS else env | KEEP_HEAP
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env)
        self.engine, self.times = engine, []
        self.result = self.read()

    def read(self):
        line = self.process.stdout.readline()
        if not line:
            raise SystemExit(f"{self.engine} stopped with status {self.process.wait()}")
        return json.loads(line)

    def take_turn(self):
        for _ in range(5):  # again, if the host took the cores away meanwhile
            time.sleep(0.15)  # the last engine's threads stop spinning
            stolen, start = stolen_seconds(), time.perf_counter()
            print(file=self.process.stdin, flush=True)
            reply = self.read()
            elapsed = time.perf_counter() - start
            disturbed = stolen_seconds() - stolen > 0.02 + 0.05 * elapsed
            if not disturbed or elapsed > 5:
                break
        self.result["disturbed"] = self.result.get("disturbed", 0) + disturbed
        self.times.append(reply["ms"])
        self.result.update(mb=reply["mb"], ms=statistics.median(self.times))


def measure(name, args, env):
    skipped = load_workloads(args.workloads)[name].skip
    workers = [Worker(engine, args.workloads, name, env) for engine in args.engines.split(",") if engine not in skipped]
    running = workers
    for _ in range(args.rounds):
        for worker in running:
            worker.take_turn()
        best = min((w.result["ms"] for w in workers if w.engine not in OURS), default=float("inf"))
        running = [w for w in running if w.engine in OURS or w.result["ms"] < 3 * best]
    for worker in workers:
        worker.process.communicate()
    return {worker.engine: worker.result for worker in workers}


def summarize(results):
    """Our speed as a multiple of the fastest peer's; zero if the first three losses disagree with it."""
    peers = {engine: r for engine, r in results.items() if engine not in OURS}
    ours = next((results[engine] for engine in OURS if engine in results), None)
    if not peers or ours is None:
        return None
    best = min(peers.values(), key=lambda r: r["ms"])
    agree = all(
        abs(a - b) <= limit * max(1, abs(b))
        for a, b, limit in zip(ours["losses"], best["losses"], (1e-4, 3e-3, 1e-2), strict=True)
    )
    return best["ms"] / ours["ms"] if agree else 0.0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--engines", default="native,torch,torch-cl,compile,compile-cl,jax")
    parser.add_argument("--workloads", default=HERE / "workloads.py")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--cold", action="store_true", help="start each workload with empty compile caches")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()

    env = {k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")}
    table, ratios = {}, []
    for name in args.names or load_workloads(args.workloads):
        with tempfile.TemporaryDirectory() as empty:
            caches = {"STATICGRAPH_CACHE": f"{empty}/a", "TORCHINDUCTOR_CACHE_DIR": f"{empty}/b"} if args.cold else {}
            table[name] = measure(name, args, env | caches)
        for engine, r in table[name].items():
            losses = " ".join(f"{v:.4f}" for v in r["losses"])
            noise = f"  ({r['disturbed']} turns disturbed: run it again)" if r["disturbed"] else ""
            print(
                f"{name:10} {engine:11} {r['ms']:10.3f} ms  first step {r['first_s']:6.1f} s  "
                f"{r['mb']:5.0f} MB  losses {losses}{noise}",
                flush=True,
            )
        if (ratio := summarize(table[name])) is not None:
            ratios.append(ratio)
            print(f"{name:10} " + (f"{ratio:.2f}x the fastest peer" if ratio else "LOSSES DISAGREE"), flush=True)
        if args.json:
            args.json.write_text(json.dumps(table, indent=1))
    if ratios and min(ratios):
        print(f"geometric mean {statistics.geometric_mean(ratios):.2f}x, least {min(ratios):.2f}x")
    elif ratios:
        raise SystemExit("losses disagree with the fastest peer's")


if __name__ == "__main__":
    main()
