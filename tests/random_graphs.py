"""Seeded random graphs, each run on a backend and compared with ``optimize=False`` on NumPy.

python -m tests.random_graphs --backend native --count 2000

Each seed gives a step with shared values, views, reductions, convolutions, norms, dropout, indexing, second derivatives
and updates in place, sometimes under a memory limit. It is called three times on an arena filled with NaN.
``--first 1234 --count 1`` repeats one seed. ``--backend fusing`` takes every fusion but evaluates kernels with NumPy,
which tells a fault in a pass from one in generated code.

The tolerance is 1e-4 of the largest element in float32, and 1e-10 in float64. Rounding can flip a ReLU or a tie between
maxima, so a result may also differ by twice what the oracle itself moves when its sums are disturbed. The summary
counts those graphs apart.
"""

import argparse
import sys
import traceback
from collections import Counter

import numpy as np

import staticgraph as sg
from staticgraph.ir.tensor import Kind, Several
from staticgraph.ops.leaves import Input
from staticgraph.passes.rewrites.specialize import expand, specialize
from staticgraph.runtime.arguments import bind_sizes
from tests.passes.fusing_backend import compile_on
from tests.passes.graph_builder import Case

CALLS = 3
TOLERANCE = {"float32": 1e-4, "float64": 1e-10}  # As a share of the largest element.
ROUNDING = {"float32": 1e-5, "float64": 1e-13}  # What another order of summation may change.
NOISY_RUNS = 6


def fill_arena(function):
    """All bits set is a NaN in every float type."""
    function._backend.executor.arena.fill(0xFF)


def _to_host(array):
    return array.get() if hasattr(array, "get") else array


def _noisy_results(oracle, state, arrays, dtype, run):
    """The oracle's results if sums rounded differently. Each odd run mirrors the one before it."""
    graph = expand(specialize(oracle.step.graph, bind_sizes(oracle.inputs, arrays)))
    numbers = np.random.default_rng(run // 2)
    values = dict(zip(oracle.inputs, arrays)) | state
    named = {x.name: values[x] for x in oracle.inputs}
    for node in graph.nodes:
        if isinstance(node.op, Input):
            values[node] = named[node.name]
        elif node not in values:
            with np.errstate(all="ignore"):
                value = node.op.reference(*(values[x] for x in node.inputs))
            value = value if isinstance(node.op, Several) else np.asarray(value)
            if node.dtype.kind == "f" and (node.op.kind in (Kind.HEAVY, Kind.SCAN) or node.op.name == "sum"):
                scale = ROUNDING[dtype.name] * np.abs(value).max() * (-1) ** run
                value = (value + scale * numbers.choice((-1, 1), value.shape)).astype(node.dtype)
            elif node.op.name in ("tanh", "sigmoid", "exp", "log", "log1p", "erf", "sin", "cos", "power"):
                scale = 2 * np.finfo(node.dtype).eps * (-1) ** run
                value = (value * (1 + scale * numbers.choice((-1, 1), value.shape))).astype(node.dtype)
            values[node] = value
    return [values[output] for output in graph.outputs]


def _compare(got, expected, dtype, noisy):
    """True if the plain tolerance was enough.

    Rounding can flip a ReLU or a tie between maxima. A result may then be as far off as the oracle itself
    moves when its sums are disturbed.
    """
    runs = None
    for index, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), f"result {index} has the wrong type"
        assert np.isfinite(theirs).all(), f"the generator made a graph whose result {index} is not finite"
        if theirs.dtype.kind != "f":
            np.testing.assert_array_equal(ours, theirs)
            continue
        error, allowed = np.abs(ours - theirs).max(), TOLERANCE[dtype.name] * max(0.1, np.abs(theirs).max())
        if not error <= allowed:
            runs = runs or [noisy(run) for run in range(NOISY_RUNS)]
            allowed += 2 * max(np.abs(results[index] - theirs).max() for results in runs)
            assert error <= allowed, f"result {index} of {theirs.shape} is off by {error:.3g}, allowed {allowed:.3g}"
    return runs is None


def _compile(case, backend, threads):
    def compiled(**options):
        return compile_on(backend, case.inputs, case.outputs, updates=case.updates, threads=threads, **options)

    function = compiled(optimize=not case.chance(0.05))
    if function.options.optimize and case.chance(0.3):
        plan = function.plan()
        limit = plan.peak_bytes - int(plan.arena_bytes * case.random.uniform(0, 0.5))
        try:
            compiled(memory_limit=limit).plan()
        except sg.MemoryLimitError as error:
            limit = error.required_bytes
        function = compiled(memory_limit=limit)
        assert function.plan().peak_bytes <= limit
    return function


def check_graph(seed, backend, threads=None, poison=fill_arena):
    """Raise unless graph ``seed`` gives the oracle's outputs and state on ``backend``, over several calls.

    ``poison(function)`` fills the arena with NaN. Returns whether the plain tolerance was enough throughout.
    """
    case, twin = Case(seed), Case(seed)
    function = _compile(case, backend, threads or 1 + seed % 3)
    function._plans.sizes_vary = seed % 4 == 3  # As after a function's second size.
    oracle = sg.compile(twin.inputs, twin.outputs, updates=twin.updates, backend="numpy", optimize=False)
    updated = dict(zip(function.step.updates, oracle.step.updates, strict=True))
    function.prepare()
    function._latest = None  # So that the first call computes the hoisted values, which the poison may destroy.
    function._plans.hoisted.forget()
    plain = True
    for call in range(CALLS):
        if call == 0 or not function.plan().program.setup:  # Hoisted values stay in the arena between calls.
            poison(function)
        if call == CALLS - 1 and case.parameters:
            index = case.random.randrange(len(case.parameters))
            case.parameters[index].value = twin.parameters[index].value = twin.parameters[index].value * -0.5
        for ours, theirs in updated.items():  # So that rounding does not pile up from call to call.
            theirs.value = ours.value
        arrays, before = case.feed(), {variable: variable.value for variable in oracle.state.values()}
        got = [*map(_to_host, function(*arrays)), *(variable.value for variable in updated)]
        expected = [*oracle(*arrays), *(variable.value for variable in updated.values())]
        plain &= _compare(
            got, expected, case.dtype, lambda run, b=before, a=arrays: _noisy_results(oracle, b, a, case.dtype, run)
        )
    return plain


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", default="native", choices=("native", "numpy", "cupy", "fusing"))
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--threads", type=int, help="by default 1, 2 and 3 in turn")
    options = parser.parse_args()
    tally = Counter()
    for seed in range(options.first, options.first + options.count):
        try:
            tally["agree" if check_graph(seed, options.backend, options.threads) else "sensitive"] += 1
        except Exception:
            tally["failed"] += 1
            print(f"seed {seed}:\n{traceback.format_exc(limit=-2)}", flush=True)
        if tally.total() % 100 == 0 or tally.total() == options.count:
            print(
                f"{tally.total()} graphs on {options.backend}: {tally['failed']} failed; "
                f"{tally['sensitive']} agree only as far as the oracle is stable under rounding",
                flush=True,
            )
    return 1 if tally["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
