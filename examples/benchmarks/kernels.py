"""The two benchmarks that bring C of their own, and so reach into the native backend."""

import ctypes
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
from staticgraph.backends.native.image import KERNEL_WORDS, WORD_BYTES
from staticgraph.backends.native.microkernels import FAST_BFLOAT16
from staticgraph.backends.native.source import compose
from staticgraph.backends.native.toolchain import find_toolchain
from staticgraph.backends.native.unit import Unit
from staticgraph.backends.storage import aligned_empty

from .engines.on_staticgraph import StaticGraph
from .harness import take_turns, timed
from .workloads import select

CHAINS = 12  # Independent sums: more than the latency of a multiply-add times the units that do them.
BARE_LOOP = """
#define EACH _Pragma("GCC unroll 16")
typedef float vec __attribute__((vector_size(%d)));
float spin(long steps, float factor) {
    vec sums[CHAINS];
    EACH for (int i = 0; i < CHAINS; i++) sums[i] = (vec){0} + factor * i;
    for (long step = 0; step < steps; step++) {
        EACH for (int i = 0; i < CHAINS; i++) %s;
    }
    EACH for (int i = 1; i < CHAINS; i++) sums[0] += sums[i];
    float total = 0;
    for (unsigned i = 0; i < sizeof(vec) / 4; i++) total += sums[0][i];
    return total;
}
""".replace("CHAINS", str(CHAINS))
STEPS = {  # With their operations for each lane.
    "float32": ("sums[i] = sums[i] * factor + factor", 2),
    "bfloat16": (  # Given the element itself, GCC keeps the sums in memory.
        '{ vec sum = sums[i]; __asm__("vdpbf16ps %1, %1, %0" : "+v"(sum) : "v"((vec){0} + factor)); sums[i] = sum; }',
        4,
    ),
}
# Of a layer's result, of the gradient of its input, and of the gradient of its weights.
TRANSPOSITIONS = {"a b'": (False, True), "a b": (False, False), "a' b": (True, False)}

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
        all += took;
        busy[free] += took;
        longest = SG_MAX(longest, busy[free]);
    }
    if (threads > 1) saved += all - longest - 2e-6;
    shared += all;
}

static void sg_parallel_polling(const sg_kernel *kernel, sg_task *task, sg_int count) {
    sg_parallel(kernel, task, count);
}

static void sg_poll(const sg_kernel *kernel SG_UNUSED) {}
static sg_int sg_run_with_threads(const sg_kernel *k, const sg_kernel *end) { return sg_run_kernels(k, end); }

sg_int timed_run(const sg_kernel *kernel, const sg_kernel *end) {
    for (double *own = seconds[0]; kernel < end; kernel++, own += 3) {
        const double start = now();
        saved = shared = 0;
        sg_run(kernel, kernel + 1);
        own[0] = now() - start;
        own[1] = own[0] - saved;
        own[2] = own[0] - shared;
    }
    return 0;
}
""".replace("MOST_KERNELS", str(MOST_KERNELS))


def load_c(text, contract):
    with tempfile.TemporaryDirectory() as folder:
        source, toolchain = Path(folder, "own.c"), find_toolchain()
        source.write_text(text)
        return ctypes.CDLL(str(toolchain.link([toolchain.compile(source, contract)])))


def bare_loop(threads, flops, precision):
    """A function that does so many floating-point operations."""
    vector_bytes, pool = find_toolchain().cpu.vector_bytes, ThreadPoolExecutor(threads)
    step, operations = STEPS[precision]
    spin = load_c(BARE_LOOP % (vector_bytes, step), contract=True).spin
    steps = ctypes.c_long(flops // (threads * CHAINS * operations * vector_bytes // 4))
    return lambda: list(pool.map(lambda _: spin(steps, ctypes.c_float(0.5)), range(threads)))


def product(rows, depth, columns, transa, transb, **options):
    shapes = (depth, rows) if transa else (rows, depth), (columns, depth) if transb else (depth, columns)
    arrays = [aligned_empty(shape, np.dtype("float32"), "an operand") for shape in shapes]
    for array in arrays:
        np.random.default_rng(0).standard_normal(dtype="float32", out=array)
    a, b = sg.input("a", shapes[0]), sg.input("b", shapes[1])
    result = sg.state(np.zeros((rows, columns), "float32"))  # As within a step, it needs no fresh pages.
    updates = {result: F.matmul(a, b, transa=transa, transb=transb)}
    function = sg.compile([a, b], [], updates=updates, backend="native", **options)
    function(*arrays)
    return partial(function, *arrays)


def products(*shapes, threads=0, rounds=15, precision="float32"):
    """Products of ROWSxDEPTHxCOLUMNS, as a share of a bare loop of fused multiply-adds on the same cores.

    With --precision bfloat16, the loop is one of vdpbf16ps.
    """
    if precision == "bfloat16" and FAST_BFLOAT16 not in find_toolchain().cpu.features:
        raise SystemExit("this processor has no fast bfloat16")
    for shape in shapes or ("1024x768x192", "2048x2048x2048"):
        rows, depth, columns = map(int, shape.split("x"))
        repeats = max(1, 10**9 // (rows * depth * columns))
        flops = 2 * rows * depth * columns * repeats
        for form, flags in TRANSPOSITIONS.items():
            call = product(rows, depth, columns, *flags, threads=threads or None, precision=precision)
            calls = (
                lambda calls=[call] * repeats: [call() for call in calls],
                bare_loop(call.func.threads, flops, precision),
            )
            ours, bare = take_turns([partial(timed, call) for call in calls], rounds, pause=0.002)
            yield {
                "product": f"{shape} {form}",
                "median share": f"{np.median(np.divide(bare, ours)):.0%}",
                "best GFLOP/s": f"{flops / min(ours) / 1e9:.1f}",
                "the bare loop's": f"{flops / min(bare) / 1e9:.1f}",
            }


def dealt_seconds(runtime, work, threads):
    """Of a step that is planned for so many threads: on one core, on all, and while only one works."""
    seconds = np.ctypeslib.as_array((ctypes.c_double * 3 * MOST_KERNELS).in_dll(runtime, "seconds"))
    step, batch, turns = StaticGraph().function(work, threads=threads), work.batch(), []
    step(*batch)
    loaded, by_name = step._latest, {x.name: array for x, array in zip(step.inputs, batch, strict=True)}
    image, kernel_bytes = int(loaded._call[0]), KERNEL_WORDS * WORD_BYTES
    for _ in range(5):
        seconds[:] = 0
        loaded.feed([by_name[x.name] for x in loaded.program.inputs])
        loaded.run_kernels(0, 0)  # The kernels now read the arena's copy of the batch.
        runtime.timed_run(image + loaded.program.setup * kernel_bytes, image + loaded.end * kernel_bytes)
        turns.append(seconds.copy())
    return np.min(turns, axis=0).sum(axis=0)


def cores(*names, threads=16):
    """Estimates how the workloads scale to more cores than the machine has.

    A step that is planned for so many threads runs on one. Each task is timed and given to the first thread that
    would be free, and each meeting of the threads costs 2 microseconds. Memory bandwidth and traffic between caches
    are left out.
    """
    runtime = load_c(compose([Unit("timed_run", "runtime.h", TIMING_RUNTIME)], find_toolchain().cpu), contract=False)
    runtime.timed_run.argtypes = [ctypes.c_void_p] * 2
    for name, work in select(names).items():
        one = dealt_seconds(runtime, work, 1)[0]
        total, span, serial = dealt_seconds(runtime, work, threads)
        yield {"workload": name, "times one thread": f"{one / span:.1f}", "serial": f"{serial / total:.1%}"}
