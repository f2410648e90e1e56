"""Products in bfloat16. A C model stands for the instruction, on the tiles of this machine.

STATICGRAPH_TEST_EXAMPLES sets the number of shapes for a longer run.
"""

import random
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16

import staticgraph as sg
import staticgraph.functions as F
from staticgraph.backends.native import cpu, lowerings, matmul, microkernels
from staticgraph.backends.native.backend import host_cpu
from staticgraph.backends.native.convolution import design, forward, gradient, gradient_design
from staticgraph.backends.native.microkernels import BF16, F32, PAIRS
from tests.native.test_algorithms import EXAMPLES, seeds, thread_counts, windows


@pytest.fixture(autouse=True, scope="module")
def with_pairs():
    """Small shapes take them too, in any design."""

    def picker(module):
        def pick(problem, *_):
            return random.Random(repr(problem)).choice([design for design, _ in module.candidates(problem)])

        return pick

    def prefers_pairs(problem, *_):
        return problem.machine.operand.itemsize

    with pytest.MonkeyPatch.context() as patch:
        if microkernels.FAST_BFLOAT16 not in host_cpu().features:
            row = replace(host_cpu().microkernel(F32), operand=BF16, loops=PAIRS, depth_interleave=2)
            patch.setattr(microkernels, "MICROKERNELS", [row, *microkernels.MICROKERNELS])
            patch.setenv("STATICGRAPH_CFLAGS", "-DSG_PAIR_MODEL", prepend=" ")
        patch.setattr(lowerings, "_machine", cpu.Machine)
        patch.setattr(matmul, "gains_from_pairs", lambda problem: True)
        patch.setattr(cpu, "PARALLEL_CYCLES", 1)
        for builder, module in ((forward, design), (gradient, gradient_design)):
            patch.setattr(builder, "choose", picker(module))
            patch.setattr(builder, "cycles", prefers_pairs)
        yield


def check(build, shapes, seed, threads, narrow=(), frozen=()):
    """A result and its gradients are those of the rounded operands. A product in float32 is that of the given ones."""
    rng = np.random.default_rng(seed)
    shapes = [*shapes, build(*(sg.input("x", shape) for shape in shapes)).shape]
    arrays = [rng.standard_normal(shape).astype(bfloat16 if k in narrow else "f4") for k, shape in enumerate(shapes)]

    def products(*operands):
        y = build(*operands[:-1])
        return [y, *sg.grad(y, operands[:-1], operands[-1])]

    def exact(arrays):
        return sg.compile([], products(*(sg.constant(x.astype("f8")) for x in arrays)), backend="numpy")()

    fed = [k for k in range(len(shapes)) if k not in frozen]
    xs = [sg.input(f"x{k}", x.shape, x.dtype) if k in fed else sg.state(x) for k, x in enumerate(arrays)]
    wanted = {"bfloat16": exact([x.astype(bfloat16) for x in arrays]), "float32": exact(arrays)}
    magnitudes, used = exact([abs(x) for x in arrays]), []
    for place, y in enumerate(products(*(F.cast(x, "float32") for x in xs))):
        function = sg.compile([xs[k] for k in fed], y, backend="native", threads=threads, precision="bfloat16")
        function._plans.sizes_vary = seed % 2  # As after a function's second size.
        got = function(*(arrays[k] for k in fed))
        used.append(next((kernel.precision for kernel in function.plan().kernels if kernel.precision), "float32"))
        assert (abs(got - wanted[used[-1]][place]) <= 1e-5 * magnitudes[place]).all()
    return used


sides = st.one_of(st.integers(2, 40), st.integers(41, 700))
subsets = st.sets(st.integers(0, 2))


@settings(max_examples=2 * EXAMPLES)
@given(sides, sides, sides, st.booleans(), st.sampled_from([(), (2,)]), subsets, st.booleans(), seeds, thread_counts)
def test_matrix_products(rows, depth, columns, turned, batch, narrow, is_frozen, seed, threads):
    shapes = [(*batch, rows, depth), (columns, depth) if turned else (depth, columns)]
    used = check(lambda a, b: a @ (b.T if turned else b), shapes, seed, threads, narrow, [1] * is_frozen)
    assert used == ["bfloat16"] * 3


@settings(max_examples=EXAMPLES)
@given(windows(st.integers(1, 2), st.integers(1, 40)), subsets, seeds, thread_counts)
def test_convolutions(case, narrow, seed, threads):
    shapes, options = case
    used = check(lambda x, w: F.convolution_nd(x, w, **options), shapes, seed, threads, narrow)
    assert used[:2] == ["bfloat16"] * 2


@pytest.mark.parametrize(("size", "kernel", "stride"), [(12, 1, 1), (7, 3, 1), (21, 3, 2), (8, 1, 2), (64, 5, 1)])
def test_all_three_passes_of_a_convolution(size, kernel, stride):
    def build(x, w):
        return F.convolution_2d(x, w, stride=stride, pad=kernel // 2)

    assert check(build, [(size % 5, 19, size - 1, size), (34, 19, kernel, kernel)], size, 2) == ["bfloat16"] * 3


@settings(max_examples=EXAMPLES)
@given(*[st.integers(16, 150)] * 4, st.booleans(), st.permutations(range(3)), seeds, thread_counts)
def test_attention(queries, keys, width, value_width, causal, order, seed, threads):
    """A masked key and its value hold NaN."""
    rng, seen = np.random.default_rng(seed), np.arange(keys) != keys // 2
    shapes = (2, queries, width), (2, keys, width), (2, keys, value_width), (2, queries, value_width)
    arrays = [rng.standard_normal(shape, "f4") for shape in shapes]

    def attended(q, k, v, gy):
        y = F.scaled_dot_product_attention(q, k, v, mask=seen, causal=causal)
        return [y, *sg.grad(y, [q, k, v], gy)]

    wanted = sg.compile([], attended(*(sg.constant(x.astype("f8")) for x in arrays)), backend="numpy")()
    arrays[1][:, ~seen] = arrays[2][:, ~seen] = np.nan
    stored = [np.ascontiguousarray(x.transpose(order)) for x in arrays]
    xs = [sg.input(f"x{place}", x.shape) for place, x in enumerate(stored)]
    results = attended(*(x.transpose(*np.argsort(order).tolist()) for x in xs))
    function = sg.compile(xs, results, backend="native", threads=threads, precision="bfloat16")
    for got, exact in zip(function(*stored), wanted):
        # Each of at most six operands is off by 2^-9 or less, and their errors are independent.
        assert np.linalg.norm(got - exact) < 2**-9 * 6**0.5 * np.linalg.norm(exact)
    assert [kernel.precision for kernel in function.plan().kernels if kernel.precision] == ["bfloat16"] * 2


def test_a_loop_multiplies_by_weights_that_are_paired_once():
    rng = np.random.default_rng(0)
    w, start = np.eye(45, dtype="f4")[rng.permutation(45)] * 2, rng.integers(-9, 9, (7, 45)).astype("f4")
    h = sg.input("h", start.shape)
    last, _ = sg.scan(lambda h, _: (h @ sg.parameter(w), None), h, length=9)
    function = sg.compile([h], last, backend="native", precision="bfloat16")
    np.testing.assert_array_equal(function(start), start @ np.linalg.matrix_power(w, 9))
    body = [kernel for loop in function.plan().kernels for kernel in loop.body]
    assert [kernel.precision for kernel in body if kernel.precision] == ["bfloat16"]
    assert [kernel.phase for kernel in body if "cast" in kernel.ops] == ["setup"]


def test_a_nan_or_an_infinity_reaches_only_its_own_sums():
    a, b = np.ones((40, 33), "f4"), np.ones((33, 40), "f4")
    a[3, 32], b[0, 5] = np.frombuffer(b"\xff\xff\xff\x7f", "f4")[0], np.inf
    x, y = sg.input("a", a.shape), sg.input("b", b.shape)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(sg.compile([x, y], x @ y, backend="native", precision="bfloat16")(a, b), a @ b)


def test_a_value_that_only_products_read_is_stored_narrow():
    x, w = sg.input("x", (600, 500)), sg.input("w", (500, 30))
    function = sg.compile([x, w], F.sum(F.sin(x) @ w), backend="native", precision="bfloat16")
    assert "sg_keep_bfloat(v" in function.source()
    data = np.full(x.shape, np.pi / 6, "f4")
    assert function(data, np.ones(w.shape, "f4")) == 600 * 500 * 30 / 2


def test_operands_of_bfloat16_need_no_option_and_a_range_needs_one_plan():
    w = np.random.default_rng(0).integers(-4, 4, (50, 70)).astype(bfloat16)
    x = sg.input("x", ("rows", 50), "bfloat16")
    y = F.cast(x, "float32") @ F.cast(sg.state(w), "float32")
    function = sg.compile([x], [y, F.cast(x, "float32").T @ F.cast(x, "float32")], backend="native")
    for rows in (64, 33, 47):
        given = np.random.default_rng(rows).integers(-4, 4, (rows, 50)).astype("f4")
        for got, wanted in zip(function(given.astype(bfloat16)), (given @ w.astype("f4"), given.T @ given)):
            np.testing.assert_array_equal(got, wanted)
    assert {kernel.precision for kernel in function.plan(rows=47).kernels} - {None} == {"bfloat16"}
