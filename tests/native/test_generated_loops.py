"""The forms of generated loops that only some shapes reach, against the graph as written on NumPy.

Values are small whole numbers, so maxima tie, and sums have the same bits in any order.
STATICGRAPH_TEST_EXAMPLES sets the number of shapes for a longer run.
"""

import os
import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import staticgraph as sg
import staticgraph.functions as F
from staticgraph.ops.indexing import Take

EXAMPLES = int(os.environ.get("STATICGRAPH_TEST_EXAMPLES", "4"))


def whole_numbers(shape, seed=0):
    return np.random.default_rng(seed).integers(-4, 5, shape).astype("f4")


def compiled(inputs, outputs, general=False):
    function = sg.compile(inputs, outputs, backend="native", threads=2)
    function._plans.sizes_vary = general  # As after a function's second size.
    return function


def check(build, *arrays, general=False):
    """The results of ``build``, and the gradients that each gives to the first operand."""
    inputs = [sg.input(f"x{place}", array.shape, array.dtype) for place, array in enumerate(arrays)]
    outputs = build(*inputs)
    for y in [y for y in outputs if y.dtype == "float32"]:
        outputs.append(sg.grad(F.sum(y * whole_numbers(y.shape, 1)), inputs[0]))
    expected = sg.compile(inputs, outputs, backend="numpy", optimize=False)(*arrays)
    for got, wanted in zip(compiled(inputs, outputs, general)(*arrays), expected, strict=True):
        assert_array_equal(got, wanted)


@pytest.mark.parametrize("seed", range(EXAMPLES))
def test_windows_and_padding_along_memory(seed):
    dice = random.Random(seed)
    size = (*dice.choice([(), (5,), (3, 4)]), dice.choice([23, 37, 530, 1100]))  # The long ones take several chunks.
    kernel = (*(dice.randint(1, 3) for _ in size[1:]), dice.choice([2, 3, 5, 11]))
    stride = (*(dice.randint(1, 2) for _ in size[1:]), dice.choice([1, 2, 3, 9]))
    pad = tuple(dice.randint(0, taps // 2) for taps in kernel)
    dilate = (*(1 for _ in size[1:]), dice.randint(1, 2))
    cut = np.s_[..., dice.randrange(4) : -dice.randint(1, 4) : dice.randint(1, 3)]
    back = np.s_[..., -dice.randint(1, 4) : dice.randrange(4) : -dice.randint(1, 3)]
    widths = [(0, 0), (0, 0), *((dice.randrange(3), dice.randrange(3)) for _ in size)]

    def build(x):
        maxima, offsets = F.max_pooling_nd(x, kernel, stride, pad, seed % 3 == 0, return_indices=True)
        picked = sg.jvp(maxima, x, x * x)
        patches = F.im2col_nd(x, kernel, stride, pad, dilate=dilate)
        padded = F.pad(x, widths, constant_values=7)
        return [F.maximum(maxima, -9), offsets, picked, patches, F.sum(padded * padded, -1), x[cut], x[back]]

    check(build, whole_numbers((2, 2, *size), seed), general=seed % 2)


@pytest.mark.parametrize(
    ("kernel", "stride", "dtype"), [((5, 40), None, "f4"), ((2, 16), (1, 9), "f4"), ((5, 17), None, "f2")]
)
def test_a_wide_window_takes_its_first_maximum_or_nan(kernel, stride, dtype):
    values = whole_numbers((2, 3, 5, 40)).astype(dtype)
    values[0, 1, 2, 17] = values[0, 1, 3, 2] = np.nan
    values[1, 1] = -np.inf
    check(lambda x: list(F.max_pooling_2d(x, kernel, stride, cover_all=False, return_indices=True)), values)


@pytest.mark.parametrize("general", [False, True])
def test_sums_of_more_chunks_than_a_run_has(general):
    def build(x):
        return [F.sum(x), F.sum(x, (0, 2)), F.sum(x[..., 1:]), F.argmax(x, 2)]

    check(build, whole_numbers((3, 2, 8300)), general=general)


@pytest.mark.parametrize("formula", ["k,k->", "ik,k->i", "k,kj->j", "bik,bik->ib", "kbi,kb->bi", "bi,b->ib"])
def test_products_with_a_vector(formula):
    sizes = {"b": 3, "i": 5, "j": 70, "k": 67}
    shapes = [tuple(map(sizes.get, labels)) for labels in formula.split("->")[0].split(",")]
    check(lambda a, b: [F.einsum(formula, a, b)], *map(whole_numbers, shapes, (2, 3)))


def test_one_index_for_each_row_has_the_gradient_of_a_scatter():
    values, index = whole_numbers((4, 6, 3)), np.random.default_rng(0).integers(6, size=(4, 1, 3))
    expected = np.zeros_like(values)
    np.put_along_axis(expected, index, 2 * np.take_along_axis(values, index, 1), 1)
    x, i = sg.input("x", values.shape), sg.input("i", index.shape, index.dtype)
    whole = sg.grad(F.sum(F.take_along_axis(x, i, 1) ** 2), x)
    each = sg.grad(F.sum(sg.vmap(lambda x, i: F.take_along_axis(x, i, 0))(x, i) ** 2), x)
    for got in compiled([x, i], [whole, each])(values, index):
        assert_array_equal(got, expected)


def test_a_long_loop_reports_its_first_wrong_index_and_changes_no_state():
    x, t, total = sg.input("x", (1500,)), sg.input("t", (1500,), "int32"), sg.state(np.zeros(1500, "f4"))
    step = sg.compile([x, t], [], updates={total: total + x[t]}, backend="native", threads=1)
    values, index = whole_numbers(1500), np.arange(1500, dtype="i4")[::-1] - 700
    step(values, index)
    for places, wrong in (([0], [1500]), ([1499], [-1501]), ([600, 603], [2**31 - 1, -(2**31)])):
        spoiled = index.copy()
        spoiled[places] = wrong
        with pytest.raises(sg.BoundsError, match=f" {wrong[0]} is out of range"):
            step(values, spoiled)
    assert_array_equal(total.value, values[index])


def test_rows_of_float16_are_rounded_once_and_to_the_nearest():
    halves = np.arange(0x7C00, dtype="u2").view("f2").astype("f4")
    ties = (halves[:-1] + halves[1:]) / 2
    values = np.concatenate([ties, np.nextafter(ties, 0), -np.nextafter(ties, 1e9), [65520, 65519, np.inf, np.nan]])
    x = sg.input("x", values.shape)
    narrow = F.cast(x, "float16")
    got = compiled([x], [narrow, narrow * narrow])(values.astype("f4"))
    with np.errstate(all="ignore"):
        assert_array_equal(got, [values.astype("f2"), values.astype("f2") ** 2])


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
def test_sorting_is_stable_within_and_across_its_first_runs(dtype):
    values = whole_numbers((3, 201)).astype(dtype)
    if dtype != "int64":
        values[0, ::7], values[1, ::5] = np.nan, -0.0
    x = sg.input("x", values.shape, dtype)
    up, down, top = compiled([x], [F.argsort(x), F.argsort(x, descending=True), F.top_k(x, 40)[1]])(values)
    assert_array_equal(up, np.argsort(values, kind="stable"))
    assert_array_equal(down, np.argsort(-np.nan_to_num(values, nan=9), kind="stable"))
    assert_array_equal(top, down[:, :40])


@pytest.mark.parametrize("general", [False, True])
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("length", [5, 17, 64, 150, 1100])
def test_tables_of_bytes(length, dtype, general):
    rng = np.random.default_rng(length)
    entries, data = rng.permutation(256).astype(dtype), np.resize(rng.permutation(256).astype("u1"), (60, length))
    table, x = sg.input("table", (256,), dtype), sg.input("x", data.shape, data.dtype)

    def found(index):
        return F.cast(Take()(table, index), "float32")

    outputs = [Take()(table, x), found(x[::-1]) * 2, F.sum(found(x[1:]), 0), F.sum(found(x[2:]), 1), found(x[:, ::2])]
    wide = entries[data].astype("f4")
    expected = [entries[data], wide[::-1] * 2, wide[1:].sum(0), wide[2:].sum(1), wide[:, ::2]]
    for got, wanted in zip(compiled([table, x], outputs, general)(entries, data), expected, strict=True):
        assert_array_equal(got, wanted, strict=True)


@pytest.mark.parametrize("width", [9, 24, 59, 127, 144])
def test_loads_and_epilogues_of_bytes_in_pieces(width):
    rng = np.random.default_rng(width)
    data, w = rng.integers(0, 256, (2, width, 5, 6), "u1"), whole_numbers((width, 1, 3, 3))
    x = sg.input("x", data.shape, data.dtype)
    sums = F.convolution_2d(F.cast(x, "float32") - 120, w, pad=1, groups=width)
    y = F.cast(F.clip(F.rint(sums / 8) + 100, 0, 255), "uint8")
    assert_array_equal(compiled([x], y)(data), sg.compile([x], y, backend="numpy", optimize=False)(data), strict=True)


@pytest.mark.parametrize("general", [False, True])
@pytest.mark.parametrize("length", [64, 257, 700])
def test_loops_in_stages(length, general):
    """As a plain loop, before a reduction, in a row's last loop and in an epilogue."""

    def gated(h):
        inner = (h * h * h * 0.04 + h) * 0.8
        return (F.tanh(inner) + 1) * h * 0.5 + F.sigmoid(inner * 0.3 - h) * F.erf(h * 0.7 + 0.1)

    x, w = sg.input("x", (9, length)), whole_numbers((length, length)) / 64
    centred = x - F.mean(x, 1, keepdims=True)
    outputs = [gated(x), F.max(gated(x + w[0])), F.sum(gated(x * w[1])), gated(centred), gated(x @ w + w[2])]
    data = whole_numbers(x.shape) / 2
    expected = sg.compile([x], outputs, backend="numpy", optimize=False)(data)
    for got, wanted in zip(compiled([x], outputs, general)(data), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5)
