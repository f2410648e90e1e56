"""Narrow operands, which products and attention convert while they read them.

The products are of small whole numbers, so every order of the sums gives NumPy's bits.
STATICGRAPH_TEST_EXAMPLES sets the number of shapes for a longer run.
"""

import os
import platform
import random
import re
import subprocess

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn
from staticgraph.backends.native import backend as native
from staticgraph.backends.native import cpu, matmul_design
from staticgraph.backends.native.source import compose
from staticgraph.backends.native.toolchain import find_toolchain
from staticgraph.backends.native.unit import Unit

EXAMPLES = int(os.environ.get("STATICGRAPH_TEST_EXAMPLES", "8"))
SIDES = [1, 2, 7, 16, 33, 70, 131, 300, 530]


def run(feeds, outputs, general=False, threads=2):
    function = sg.compile(list(feeds), outputs, backend="native", threads=threads)
    function._plans.sizes_vary = general  # As after a function's second size.
    return function(*feeds.values()), function.plan()


def narrow_operand(dice, feeds, shape, frozen):
    """A float32 tensor that is widened from a narrow array in any order of axes, and its value."""
    rng, order = np.random.default_rng(dice.randrange(1 << 30)), list(range(len(shape)))
    dice.shuffle(order)
    dtype = dice.choice(["float16", "float16", "int8", "uint8"])
    stored = rng.integers(0 if dtype == "uint8" else -4, 5, [shape[axis] for axis in order]).astype(dtype)
    leaf = sg.state(stored) if frozen else sg.input(f"x{len(feeds)}", stored.shape, dtype)
    feeds |= {} if frozen else {leaf: stored}
    x, value = F.cast(leaf, "float32"), stored.astype("f8")
    for axis in dice.sample(range(len(shape)), dice.randrange(3)):  # A zero point and a scale, each along one axis.
        sizes = [size if other == axis else 1 for other, size in enumerate(stored.shape)]
        zero, scale = rng.integers(1, 3, (2, *sizes)).astype("f4")
        x, value = (x - zero) * scale, (value - zero) * scale
    if dice.random() < 0.2:
        x, value = x[..., ::-1], value[..., ::-1]
    back = tuple(map(int, np.argsort(order)))
    return F.transpose(x, back), value.transpose(back)


def plain_operand(dice, feeds, shape, frozen):
    value = np.random.default_rng(dice.randrange(1 << 30)).integers(-4, 5, shape).astype("f4")
    x = sg.input(f"x{len(feeds)}", shape)
    feeds[x] = value
    return x, value.astype("f8")


def check_a_product(seed, monkeypatch):
    dice, feeds = random.Random(seed), {}
    frozen, split = seed % 4 == 0, seed % 4 == 1
    rows, depth, columns = (dice.choice(SIDES) for _ in range(3))
    a_stack, b_stack = dice.choice([((), ()), ((3,), (3,)), ((2, 1), (3,)), ((2,), ()), ((), (2,))])
    if frozen:  # Few rows and one matrix, for which weights are packed once.
        rows, b_stack = min(rows, 16), ()
    if split:
        rows, depth, columns = min(rows, 33), dice.choice([530, 1401]), min(columns, 70)

    def any_block(product):
        blocks = list(matmul_design._candidates(product._replace(threads=16)))
        return random.Random(seed).choice([block for block in blocks if (block.splits > 1) == split] or blocks)

    monkeypatch.setattr(matmul_design, "best_block", any_block)
    monkeypatch.setattr(matmul_design, "count_bands", lambda *_: 1)
    monkeypatch.setattr(cpu, "PARALLEL_CYCLES", 1)
    make_a, make_b = dice.choice([(narrow_operand, narrow_operand)] * 2 + [(plain_operand, narrow_operand)])
    if not frozen and dice.random() < 0.5:
        make_a, make_b = make_b, make_a
    a, a_value = make_a(dice, feeds, (*a_stack, rows, depth), False)
    b, b_value = make_b(dice, feeds, (*b_stack, depth, columns), frozen)
    result, plan = run(feeds, a @ b, general=dice.random() < 0.5, threads=16 if split else dice.randint(1, 3))
    np.testing.assert_array_equal(result, a_value @ b_value)
    assert "cast" in plan.kernels[-1].ops or min(rows, depth, columns) == 1


@pytest.mark.parametrize("seed", range(3 * EXAMPLES))
def test_products_of_narrow_operands(seed, monkeypatch):
    check_a_product(seed, monkeypatch)


@pytest.mark.parametrize("other", [cpu.Cpu(), cpu.Cpu(("portable",))], ids=["sse2", "portable"])
def test_the_panels_of_other_processors(other, monkeypatch):
    toolchain = find_toolchain()
    chosen = type(toolchain)(toolchain.command, toolchain.flags, "", other, f"{toolchain.fingerprint}{other}")
    monkeypatch.setattr(native, "find_toolchain", lambda: chosen)
    for seed in range(1000, 1000 + EXAMPLES):
        check_a_product(seed, monkeypatch)


@pytest.mark.parametrize("wide", ["float32", "float64"])
def test_every_float16_is_loaded_exactly(wide):
    halves = np.arange(1 << 16, dtype="u2").view("f2").reshape(1, -1)
    x, one = sg.input("x", halves.shape, "float16"), sg.input("one", (2, 1), wide)
    result, _ = run({x: halves, one: np.ones((2, 1), wide)}, one @ F.cast(x, wide))
    np.testing.assert_array_equal(result[:1], halves.astype(wide))


def test_a_contraction_over_axes_that_do_not_merge():
    dice, feeds = random.Random(3), {}
    a, a_value = narrow_operand(dice, feeds, (5, 3, 21, 9, 2), False)
    b, b_value = narrow_operand(dice, feeds, (9, 4, 2, 19, 21), False)
    result, _ = run(feeds, F.einsum("ijklb,lmbnk->ibjmn", a, b))
    np.testing.assert_array_equal(result, np.einsum("ijklb,lmbnk->ibjmn", a_value, b_value))


def test_a_widened_value_that_is_also_read_in_other_ways():
    value = np.random.default_rng(0).integers(-3, 4, (40, 40)).astype("f2")
    x = sg.input("x", value.shape, "float16")
    wide, known = F.cast(x, "float32"), value.astype("f4")
    doubled = 2 * wide
    results, _ = run({x: value}, [wide @ wide.T + wide, doubled @ wide, doubled])
    np.testing.assert_array_equal(results, [known @ known.T + known, 2 * known @ known, 2 * known])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("shape", [(1, 70), (40, 1)])
def test_a_frozen_weight_that_is_broadcast(dtype, shape):
    rng = np.random.default_rng(0)
    data, weight = rng.integers(-4, 5, (3, 40)).astype("f4"), rng.integers(1, 5, shape).astype(dtype)
    x = sg.input("x", data.shape)
    result, _ = run({x: data}, x @ F.broadcast_to(2 * F.cast(sg.state(weight), "float32"), (40, 70)))
    np.testing.assert_array_equal(result, data @ np.broadcast_to(2 * weight, (40, 70)))


def test_scales_for_groups_of_weights():
    rng = np.random.default_rng(0)
    data, weights = rng.integers(-4, 5, (3, 96)).astype("f4"), rng.integers(-9, 9, (70, 3, 32)).astype("i1")
    scales, x = rng.integers(1, 4, (70, 3, 1)).astype("f4"), sg.input("x", data.shape)
    result, _ = run({x: data}, F.linear(x, F.reshape(F.cast(sg.state(weights), "float32") * scales, (70, 96))))
    np.testing.assert_array_equal(result, data @ (weights * scales).reshape(70, 96).T)


@pytest.mark.parametrize("seed", range(EXAMPLES))
def test_attention_to_narrow_keys_and_values(seed):
    dice, feeds = random.Random(seed), {}
    queries, keys, width, value_width = (dice.choice([1, 5, 16, 40, 70, 131]) for _ in range(4))
    kv_heads, causal = dice.choice([1, 2, 4]), dice.random() < 0.5
    q, q_value = plain_operand(dice, feeds, (2, 4, queries, width), False)
    k, k_value = narrow_operand(dice, feeds, (2, kv_heads, keys, width), False)
    v, v_value = narrow_operand(dice, feeds, (2, kv_heads, keys, value_width), False)
    y = F.scaled_dot_product_attention(q, k, v, causal=causal, scale=0.01)
    (result, gradient), _ = run(feeds, [y, sg.grad(F.sum(y), q)], general=seed % 2)

    k_value, v_value = (np.repeat(value, 4 // kv_heads, 1) for value in (k_value, v_value))
    scores = 0.01 * q_value @ k_value.swapaxes(2, 3)
    weights = np.exp(scores - scores.max(3, keepdims=True)) * (np.tri(queries, keys) if causal else 1)
    weights /= weights.sum(3, keepdims=True)
    expected = weights @ v_value
    of_scores = weights * (v_value.sum(3)[:, :, None] - expected.sum(3, keepdims=True))
    np.testing.assert_allclose(result, expected, atol=1e-4)
    np.testing.assert_allclose(gradient, 0.01 * of_scores @ k_value, atol=1e-5 * value_width * np.abs(v_value).max())


def test_a_masked_nan_in_float16_keys_and_values_reaches_nothing():
    rng = np.random.default_rng(0)
    arrays, seen = rng.standard_normal((3, 2, 100, 24)).astype("f2"), np.arange(100) < 70
    q, k, v = (sg.input(name, (2, 100, 24), "float16") for name in "qkv")
    y = F.scaled_dot_product_attention(q, k, v, seen)
    function = sg.compile([q, k, v], [y, *sg.grad(F.sum(y), [q, k, v])], backend="native")
    clean = function(*arrays)
    arrays[1:, :, 70:] = np.nan
    np.testing.assert_allclose(function(*arrays), clean, atol=2e-3, equal_nan=False)


def mlp_plan(dtype, batch, trains):
    x, labels = sg.input("x", (batch, 784), dtype), sg.input("labels", (batch,), "int32")
    h, weights = x, []
    for inputs, outputs in ((784, 512), (512, 512), (512, 10)):
        weights += [sg.parameter(np.zeros(shape, dtype)) for shape in ((outputs, inputs), outputs)]
        h = F.linear(h if h is x else F.relu(h), *weights[-2:])
    if not trains:
        return sg.compile([x], h, backend="native", threads=2).plan()
    loss = F.softmax_cross_entropy(h, labels)
    updates = {w: w - 0.1 * g for w, g in zip(weights, sg.grad(loss, weights))}
    return sg.compile([x, labels], loss, updates=updates, backend="native", threads=2).plan()


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("batch", [16, 1024])
def test_a_float16_mlp_plans_about_half_of_its_float32_twin(batch, trains):
    narrow, wide = (mlp_plan(dtype, batch, trains) for dtype in ("float16", "float32"))
    assert narrow.arena_bytes < 0.6 * wide.arena_bytes
    assert narrow.peak_bytes < 0.7 * wide.peak_bytes
    products = [kernel for kernel in narrow.program.kernels if kernel.anchor is not None]
    assert products and not any(kernel.anchor in kernel.writes for kernel in products)


@pytest.mark.parametrize("dtype", ["int8", "float16"])
@pytest.mark.parametrize(("rows", "copies"), [(4, 1), (128, 0)])
def test_a_frozen_narrow_weight_gets_no_wide_copy(dtype, rows, copies):
    """For few rows it is packed once, in its own type."""
    x, w = sg.input("x", (rows, 1024)), sg.state(np.ones((1024, 1024), dtype))
    y = x @ (F.cast(w, "float32") * np.ones((1024, 1), "f4")).T
    plan = sg.compile([x], y, backend="native", threads=1).plan()
    assert plan.arena_bytes <= copies * w.nbytes + x.nbytes + y.nbytes + 8192


@pytest.mark.parametrize("kv_heads", [4, 2])
def test_a_float16_cache_is_not_cast_whole(kv_heads):
    sg.seed(0)
    layer = nn.MultiHeadAttention(64, 4, kv_heads=kv_heads, causal=True, dtype="float16")
    x = sg.input("x", (1, 1, 64), "float16")
    decode, oracle = (
        sg.compile([x], layer(x, cache=nn.KeyValueCache(8192)), **options)
        for options in ({"backend": "native", "threads": 1}, {"backend": "numpy", "optimize": False})
    )
    assert decode.plan().arena_bytes < 8192 * 16 * 2  # The keys of one head.
    for token in np.random.default_rng(0).standard_normal((3, 1, 1, 1, 64)).astype("f2"):
        np.testing.assert_allclose(decode(*token), oracle(*token), atol=2e-3)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86-64 assembly")
@pytest.mark.parametrize(("dtype", "instruction"), [("float16", r"vcvtph2ps\s+%xmm\d+, %ymm"), ("int8", "vcvtdq2ps")])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_load_converts_whole_vectors(dtype, instruction, transposed, monkeypatch, tmp_path):
    monkeypatch.setenv("STATICGRAPH_CFLAGS", "-march=haswell")
    x, w = sg.input("x", (128, 256)), sg.input("w", (256, 256), dtype)
    y = F.matmul(x, F.cast(w, "float32") * np.full((256, 1), 0.5, "f4"), transb=transposed)
    source = sg.compile([x, w], y, backend="native").source()
    load = re.search(r"^SG_EXPORT void load_.*?^}$", source, re.M | re.S)[0]
    toolchain = find_toolchain()
    (tmp_path / "load.c").write_text(compose([Unit("load", "scalar_wide.h", load)], toolchain.cpu))
    subprocess.run([*toolchain.command, *toolchain.flags, "-S", "load.c"], cwd=tmp_path, check=True)
    assert re.search(instruction, (tmp_path / "load.s").read_text())
