"""What a mask hides reaches no value and no gradient.

STATICGRAPH_TEST_EXAMPLES sets the number of seeds for a longer run.
"""

import os

import numpy as np
import pytest
from numpy.testing import assert_allclose

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn
from tests.c_export.machines import MACHINES, trace
from tests.onnx_export.runtime import session

SEEDS = int(os.environ.get("STATICGRAPH_TEST_EXAMPLES", "8"))
MASKS = ["causal", "bool", "added", "causal and added"]


def on_host(array):
    return array.get() if hasattr(array, "get") else array


@np.errstate(all="ignore")
def by_queries(q, k, v, gy, visible):
    """The result and the gradients of one head, and their sums of magnitudes. Each query gets only its own keys."""
    q, k, v, gy = (a.astype("f8") for a in (q, k, v, gy))
    (y, gq, gk, gv), (by, bq, bk, bv) = sums = [[np.zeros_like(a) for a in (gy, q, k, v)] for _ in range(2)]
    for i, seen in enumerate(visible):
        scores = k[seen] @ q[i] / 4
        if (scores == -np.inf).all():  # It sees nothing, and gives zeros.
            continue
        p = np.exp(scores - scores.max())[:, None]
        p /= p.sum()
        y[i], by[i] = (p * v[seen]).sum(0), (p * abs(v[seen])).sum(0)
        if gy[i].any():
            slopes = p * ((v[seen] - y[i]) @ gy[i])[:, None] / 4
            sizes = p * ((abs(v[seen]) + by[i]) @ abs(gy[i]))[:, None] / 4
            gq[i], bq[i] = (slopes * k[seen]).sum(0), (sizes * abs(k[seen])).sum(0)
            gk[seen] += slopes * q[i]
            bk[seen] += sizes * abs(q[i])
            gv[seen] += p * gy[i]
            bv[seen] += p * abs(gy[i])
    return sums


class Masked:
    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        kind, (queries, keys), width = MASKS[seed % 4], rng.integers(5, 150, 2), rng.choice([5, 16, 19])
        self.hidden = rng.random(keys) < 0.3
        mask = (rng.random((queries, keys)) < rng.choice([0.05, 0.5])) & ~self.hidden
        self.visible = np.tri(queries, keys, 0 if "causal" in kind else keys, bool) & (mask | (kind == "causal"))
        self.hidden = ~self.visible.any(0)
        shapes = {"q": (queries, width), "k": (keys, width), "v": (keys, 18), "gy": (queries, 18)}
        *operands, gy = self.inputs = [sg.input(name, (2, *shape)) for name, shape in shapes.items()]
        given = None if kind == "causal" else mask if kind == "bool" else np.where(mask, 0, -np.inf).astype("f4")
        y = F.scaled_dot_product_attention(*operands, given, causal="causal" in kind, scale=0.25)
        self.outputs = [y, *sg.grad(y, operands, gy)]

    def batches(self):
        """Outliers in one operand at a time, then in all that is hidden, then in a future that the loss ignores."""
        rng = self.rng
        for place in range(6):
            q, k, v, gy = arrays = [rng.standard_normal(x.shape, "f4") for x in self.inputs]
            if place < 4:
                values = [np.nan, np.inf, -np.inf, *[-9999, 1e20] * (place > 1)]  # Scores that large have no digits.
                arrays[place].flat[rng.integers(arrays[place].size, size=len(values))] = values
            elif place == 4:
                for a in (k, v):
                    a[:, self.hidden] = rng.choice([np.nan, np.inf, -np.inf, 3e38], a[:, self.hidden].shape)
            else:
                later = self.visible[:, 3:].any(1)
                q[:, later], k[0, 3:], v[:, 3:], gy[:, later] = np.nan, np.nan, np.nan, 0
            yield arrays

    def check(self, arrays, results):
        for head in range(2):
            wanted, bounds = by_queries(*(a[head] for a in arrays), self.visible)
            for name, result, want, bound in zip(("y", "gq", "gk", "gv"), results, wanted, bounds, strict=True):
                got, fits = on_host(result)[head], bound < 1e38
                assert (abs(got[fits] - want[fits]) <= 1e-4 * bound[fits]).all(), name
            assert not np.isfinite(on_host(results[0])[head][~np.isfinite(wanted[0])]).any()


def check_outliers(seed, **options):
    case = Masked(seed)
    function = sg.compile(case.inputs, case.outputs, **options)
    for arrays in case.batches():
        case.check(arrays, function(*arrays))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_outliers_at_random_places(backend, seed, request):
    if seed // 4 % 2:
        request.getfixturevalue("small_blocks")
    check_outliers(seed, backend=backend, threads=1 + seed % 3)


@pytest.mark.parametrize("seed", range(4))
def test_outliers_in_the_graph_as_written(seed):
    check_outliers(seed, backend="numpy", optimize=False)


@pytest.mark.parametrize("processor", ["portable", "x86-64-v3"])
def test_outliers_in_exported_c(processor, tmp_path):
    case = Masked(3)
    batches = list(case.batches())
    sg.export_c(sg.compile(case.inputs, case.outputs), tmp_path, processor=processor)
    for arrays, results in zip(batches, trace(MACHINES[processor], tmp_path, batches).outputs, strict=True):
        case.check(arrays, results)


def test_outliers_in_an_onnx_file(tmp_path):
    case = Masked(1)
    sg.export_onnx(sg.compile(case.inputs, case.outputs), tmp_path / "model.onnx")
    exported = session(tmp_path / "model.onnx")
    for arrays in case.batches():
        case.check(arrays, exported.run(None, {x.name: a for x, a in zip(case.inputs, arrays)}))


def test_a_visible_infinity_keeps_its_sign(backend):
    v, zeros = sg.input("v", (3, 3)), np.zeros((3, 1), "f4")
    attend = sg.compile([v], F.scaled_dot_product_attention(zeros, zeros, v, causal=True), backend=backend)
    got = attend([[1, 2, 3], [np.inf, -np.inf, 5], [-np.inf, 0, np.nan]])
    assert_allclose(on_host(got), [[1, 2, 3], [np.inf, -np.inf, 4], [np.nan, -np.inf, np.nan]])


def test_self_attention_does_not_see_a_later_nan(backend):
    tokens, x = np.random.default_rng(0).standard_normal((20, 8), "f4"), sg.input("x", (20, 8))
    tokens[15:] = np.nan
    got = sg.compile([x], F.scaled_dot_product_attention(x, x, x, causal=True, scale=0.25), backend=backend)(tokens)
    expected = by_queries(*[tokens[:15]] * 4, np.tri(15, dtype=bool))[0][0]
    assert_allclose(on_host(got)[:15], expected, atol=1e-5)


@pytest.mark.parametrize("position", [0, 3])
def test_tokens_that_a_cache_went_back_over_reach_nothing(backend, position):
    block, cache = nn.TransformerBlock(8, 2, causal=True, rotary=True), nn.KeyValueCache(16)
    x, tokens = sg.input("x", (1, "time", 8)), np.random.default_rng(0).normal(size=(1, 5, 8))
    decode = sg.compile([x], block(x, cache=cache), backend=backend)
    decode(tokens)
    decode(np.full((1, 5, 8), np.nan))
    cache.position.value = position
    expected = sg.compile([x], block(x), backend="numpy", optimize=False)(tokens)
    assert_allclose(on_host(decode(tokens[:, position:])), expected[:, position:], atol=1e-5)


@pytest.mark.parametrize("hidden", [False, -np.inf, np.finfo("f4").min, -1e4])
def test_padding_at_the_end_of_the_keys(hidden):
    rng, lengths = np.random.default_rng(0), np.array([1, 17, 63, 64, 65, 100, 139, 140])
    shapes = {"q": (8, 70, 16), "k": (8, 140, 16), "v": (8, 140, 18), "gy": (8, 70, 18)}
    *operands, gy = inputs = [sg.input(name, shape) for name, shape in shapes.items()]
    visible = np.arange(140) < lengths[:, None, None]
    visible[5, :, 40:64] = False  # A gap, at the end of a tile.
    mask = visible if hidden is False else np.where(visible, 0, hidden).astype("f4")
    y = F.scaled_dot_product_attention(*operands, mask, scale=0.25)
    arrays = [rng.standard_normal(shape, "f4") for shape in shapes.values()]
    got = sg.compile(inputs, [y, *sg.grad(y, operands, gy)], backend="native")(*arrays)
    for head in range(8):
        wanted, sizes = by_queries(*(array[head] for array in arrays), np.repeat(visible[head], 70, 0))
        for ours, exact, size in zip(got, wanted, sizes, strict=True):
            assert (abs(ours[head] - exact) <= 1e-5 * size).all()
