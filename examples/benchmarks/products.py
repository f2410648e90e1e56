"""Matrix products as a share of a bare loop of fused multiply-adds on the same cores.

python products.py [ROWSxDEPTHxCOLUMNS ...] [--threads N]
"""

import argparse
import ctypes
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
from staticgraph.backends.native.toolchain import find_toolchain
from staticgraph.backends.storage import aligned_empty
from staticgraph.cores import thread_count

CHAINS = 12  # Independent sums: more than the latency of a multiply-add times the units that do them.
BARE_LOOP = """
#define EACH _Pragma("GCC unroll 16")
typedef float vec __attribute__((vector_size(%d)));
float spin(long steps, float factor) {
    vec sums[CHAINS];
    EACH for (int i = 0; i < CHAINS; i++) sums[i] = (vec){0} + factor * i;
    for (long step = 0; step < steps; step++) {
        EACH for (int i = 0; i < CHAINS; i++) sums[i] = sums[i] * factor + factor;
    }
    EACH for (int i = 1; i < CHAINS; i++) sums[0] += sums[i];
    float total = 0;
    for (unsigned i = 0; i < sizeof(vec) / 4; i++) total += sums[0][i];
    return total;
}
""".replace("CHAINS", str(CHAINS))
# Of a layer's result, of the gradient of its input, and of the gradient of its weights.
TRANSPOSITIONS = {"a b'": (False, True), "a b": (False, False), "a' b": (True, False)}


def bare_loop(threads):
    """A function that does so many floating-point operations."""
    toolchain, pool = find_toolchain(), ThreadPoolExecutor(threads)
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "spin.c")
        source.write_text(BARE_LOOP % toolchain.vector_bytes)
        toolchain.build(source, source.with_suffix(".so"), contract=True)
        spin = ctypes.CDLL(str(source.with_suffix(".so"))).spin
    per_step = threads * CHAINS * toolchain.vector_bytes // 2
    return lambda flops: list(
        pool.map(lambda _: spin(ctypes.c_long(flops // per_step), ctypes.c_float(0.5)), range(threads))
    )


def product(rows, depth, columns, transa, transb, threads):
    rng = np.random.default_rng(0)
    shapes = (depth, rows) if transa else (rows, depth), (columns, depth) if transb else (depth, columns)
    arrays = [
        rng.standard_normal(dtype="float32", out=aligned_empty(shape, np.dtype("float32"), "an operand"))
        for shape in shapes
    ]
    a, b = sg.input("a", shapes[0]), sg.input("b", shapes[1])
    result = sg.state(np.zeros((rows, columns), "float32"))  # As within a step, it needs no fresh pages.
    updates = {result: F.matmul(a, b, transa=transa, transb=transb)}
    function = sg.compile([a, b], [], updates=updates, backend="native", threads=threads)
    function(*arrays)
    return lambda: function(*arrays)


def seconds(call, times):
    start = time.perf_counter()
    for _ in range(times):
        call()
    return (time.perf_counter() - start) / times


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", default=["1024x768x192", "2048x2048x2048"])
    parser.add_argument("--threads", type=int, default=thread_count())
    parser.add_argument("--turns", type=int, default=15)
    args = parser.parse_args()
    spin = bare_loop(args.threads)
    for shape in args.shapes:
        rows, depth, columns = map(int, shape.split("x"))
        flops = 2 * rows * depth * columns
        times = max(1, 2 * 10**9 // flops)
        for name, flags in TRANSPOSITIONS.items():
            call, ours, bare = product(rows, depth, columns, *flags, args.threads), [], []
            for _ in range(args.turns):
                ours.append(seconds(call, times))
                time.sleep(0.002)  # Our threads stop spinning.
                bare.append(seconds(lambda work=flops * times: spin(work), 1) / times)
            share = statistics.median(theirs / own for theirs, own in zip(bare, ours, strict=True))
            best = f"{flops / min(ours) / 1e9:6.1f} of {flops / min(bare) / 1e9:6.1f} GFLOP/s"
            print(f"{shape:16} {name:5} {share:4.0%} as the median turn; at best {best}, {min(bare) / min(ours):4.0%}")


if __name__ == "__main__":
    main()
