"""Estimates how steps scale to more cores than the machine has.

    python cores.py [NAME...] [--threads 16] [--workloads wide.py] [--kernels 5]

A step that is planned for so many threads runs on one. Each task is timed and given to the first thread that would be
free, and each meeting of the threads costs 2 microseconds. Memory bandwidth and traffic between caches are left out.
"""

import argparse
import ctypes
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from engines import StaticGraph, batch, load_workloads

from staticgraph.backends.native import backend
from staticgraph.backends.native.source import compose
from staticgraph.backends.native.toolchain import find_toolchain
from staticgraph.backends.native.unit import Unit

MOST_KERNELS = 4096
TIMING_RUNTIME = """
#include <time.h>
double seconds[MOST_KERNELS][3]; /* Of each kernel: on one core, on all, and while only one works. */
static double saved, shared;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static void sg_parallel(const sg_kernel *kernel, sg_task *task, sg_int count) {
    const sg_int threads = SG_MIN(kernel->threads, count);
    double busy[SG_MOST_THREADS], all = 0, longest = 0;
    for (sg_int thread = 0; thread < threads; thread++) busy[thread] = 0;
    for (sg_int index = 0; index < count; index++) {
        sg_int free = 0;
        for (sg_int thread = 1; thread < threads; thread++) free = busy[thread] < busy[free] ? thread : free;
        const double start = threads > 1 ? now() : 0;
        task(kernel, index, free);
        const double took = threads > 1 ? now() - start : 0;
        all += took, busy[free] += took, longest = SG_MAX(longest, busy[free]);
    }
    if (threads > 1) saved += all - longest - 2e-6, shared += all;
}

sg_int timed_run(const sg_kernel *kernel, const sg_kernel *end) {
    for (double *own = seconds[0]; kernel < end; kernel++, own += 3) {
        const double start = now();
        saved = shared = 0;
        sg_run(kernel, kernel + 1);
        own[0] = now() - start, own[1] = own[0] - saved, own[2] = own[0] - shared;
    }
    return 0;
}
""".replace("MOST_KERNELS", str(MOST_KERNELS))


def timing_runtime():
    toolchain = find_toolchain()
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "timing.c")
        source.write_text(compose([Unit("timed_run", "runtime.h", TIMING_RUNTIME)], toolchain.cpu))
        toolchain.build(source, source.with_suffix(".so"), contract=False)
        library = ctypes.CDLL(str(source.with_suffix(".so")))
    library.timed_run.argtypes = [ctypes.c_void_p] * 2
    return library.timed_run, np.ctypeslib.as_array((ctypes.c_double * 3 * MOST_KERNELS).in_dll(library, "seconds"))


def measure(work, threads, run, seconds):
    x, t = batch(work)
    executable = backend.NativeExecutable
    with mock.patch.object(backend, "NativeExecutable", lambda *args: executable(*args[:-1], run)):
        function = StaticGraph("native").function(work, x, t, threads=threads)
        kernels = [kernel for kernel in function.plan().kernels if kernel.phase != "setup"]
        function(x, t)  # The first call runs the setup kernels too.
        turns = [(function(x, t), seconds[: len(kernels)].copy())[1] for _ in range(5)]
    return kernels, np.min(turns, axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--threads", type=int, default=16)
    parser.add_argument("--workloads", default=Path(__file__).with_name("wide.py"))
    parser.add_argument("--kernels", type=int, default=0, help="also list so many kernels that lose the most")
    args = parser.parse_args()
    workloads, runtime = load_workloads(args.workloads), timing_runtime()
    for name in args.names or workloads:
        one = measure(workloads[name], 1, *runtime)[1][:, 0].sum()
        kernels, seconds = measure(workloads[name], args.threads, *runtime)
        work, span, serial = seconds.sum(axis=0)
        print(f"{name:12} {one / span:4.1f} times one thread, {serial / work:5.1%} serial, {work / one:.2f} the work")
        for place in np.argsort(seconds[:, 0] / args.threads - seconds[:, 1])[: args.kernels]:
            own, kernel = seconds[place], kernels[place]
            print(f"    {own[1] / span:5.1%} of the step, {own[0] / own[1]:4.1f} times: {kernel.name} {kernel.shape}")


if __name__ == "__main__":
    main()
