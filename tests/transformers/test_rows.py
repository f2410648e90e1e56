"""Updates of the rows that are used, puts in place, and kernels that take one row at a time."""

from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim
from tests.operators import test_optimizers as rules
from tests.operators.checks import assert_close

ROWS, WIDTH = 3000, 6


def lookup_step(kind, backend, clip=None, dtype="f8", **options):
    """The table is looked up twice, and one of them ignores an id."""
    table = sg.parameter(np.random.default_rng(0).normal(size=(ROWS, WIDTH)).astype(dtype))
    a, b = sg.input("a", ("n", 3), "int32"), sg.input("b", (4,), "int64")
    grads = sg.grad(F.sum(F.sin(F.embed_id(a, table, ignore_label=0))) + 2 * F.sum(F.sin(table[b])), [table])
    opt = kind([table], 0.1, **options, **({"sparse": [table]} if kind is not optim.SGD or options else {}))
    updates = opt.apply(optim.clip_by_global_norm(grads, clip) if clip else grads)
    return sg.compile([a, b], [], updates=updates, backend=backend), table


def lookup_gradient(w, a, b):
    counts = np.bincount(a[a != 0], minlength=ROWS) + 2 * np.bincount(b % ROWS, minlength=ROWS)
    return counts[:, None] * np.cos(w), counts > 0


SPARSE = [
    (optim.SGD, rules.sgd, {}),
    (optim.SGD, rules.sgd, {"momentum": 0.9, "weight_decay": 0.1}),
    (optim.Adam, rules.adam, {}),
    (optim.AdamW, rules.adamw, {}),
    (optim.RMSprop, rules.rmsprop, {"momentum": 0.5}),
    (optim.Adagrad, rules.adagrad, {"lr_decay": 0.1}),
]


def check_rows(backend, kind, rule, options, clip=None):
    step, table = lookup_step(kind, backend, clip, **options)
    w, state, rng = table.value, defaultdict(int), np.random.default_rng(1)
    for count in (5, 5, 1, 9):
        a, b = rng.integers(0, 12, (count, 3)), rng.integers(-3, 12, 4)
        g, used = lookup_gradient(w, a, b)
        before = dict(state)
        w = np.where(used[:, None], rule(w, g * min(1, (clip or np.inf) / np.linalg.norm(g)), state, 0.1, **options), w)
        state |= {key: np.where(used[:, None], x, before.get(key, 0)) for key, x in state.items() if np.ndim(x)}
        step(a, b)
        assert_allclose(table.value, w, atol=1e-12)
    assert step.plan(n=5).arena_bytes < table.nbytes / 10
    return step, table


@pytest.mark.parametrize(("kind", "rule", "options"), SPARSE)
def test_only_the_rows_used_change(backend, kind, rule, options):
    step, table = check_rows(backend, kind, rule, options)
    before = table.value
    with pytest.raises(sg.BoundsError):
        step([[1, 2, ROWS]], [1, 2, 3, 4])
    assert_array_equal(table.value, before)


def test_under_clipping(backend):
    check_rows(backend, *SPARSE[0], clip=0.5)


def test_float16_rows(backend):
    (step, table), a, b = lookup_step(optim.SGD, backend, dtype="f2"), np.array([[1, 2, 1]]), np.array([2, 7, 7, -1])
    w = table.value.astype("f8")
    step(a, b)
    assert_allclose(table.value, w - 0.1 * lookup_gradient(w, a, b)[0], atol=3e-3)
    assert step.plan(n=1).arena_bytes < table.nbytes / 4


@pytest.mark.parametrize(
    "update",
    [
        lambda w, g: w * 0.9 - g,
        lambda w, g: w - (g + 1),
        lambda w, g: w - F.exp(g),
        lambda w, g: g - w,
        lambda w, g: w - g[::-1],
        lambda w, g: w - F.sum(g, 0, keepdims=True),
        lambda w, g: w - F.sum(g, 1, keepdims=True) / F.sum(g * g),
        lambda w, g: F.where(F.not_equal(g, 0), w, w + 1),
        lambda w, g: F.where(F.not_equal(g, 0), w[::-1], w),
    ],
)
def test_other_updates_keep_their_meaning(backend, update):
    def trained(**options):
        table, ids = sg.parameter(np.random.default_rng(0).normal(size=(ROWS, WIDTH))), sg.input("ids", (4,), "int32")
        sg.compile([ids], [], updates={table: update(table, sg.grad(F.sin(table[ids]), table))}, **options)(
            [5, 0, 5, ROWS - 6]
        )
        return table.value

    assert_allclose(trained(backend=backend), trained(backend="numpy", optimize=False), atol=1e-12)


def test_a_sparse_table_must_be_a_parameter():
    with pytest.raises(sg.ArgumentError, match="among the parameters"):
        optim.Adam([sg.parameter(np.ones((2, 2)))], sparse=[sg.parameter(np.ones((2, 2)))])


def check_puts(backend):
    state, at, new = sg.state(np.zeros((3, 500, 8), "f4")), sg.input("at", (), "int32"), sg.input("new", (3, "n", 8))
    written = F.put_at(state, at, new, 1)
    outputs = [F.sum(state), F.slice_at(written, at, 1, -2)]
    step, model = sg.compile([at, new], outputs, updates={state: written}, backend=backend), state.value
    for start, count in ((0, 2), (498, 2), (1, 5)):
        values, total = np.arange(24.0 * count, dtype="f4").reshape(3, count, 8), model.sum()
        model[:, start : start + count] = values
        got = [x.get() if backend == "cupy" else x for x in step(start, values)]
        assert got[0] == total
        assert_array_equal(got[1], values[:, :1])
    for start in (-1, 499, 2**31 - 1):
        with pytest.raises(sg.BoundsError, match=f"start {start}"):
            step(start, np.ones((3, 2, 8), "f4"))
    assert_array_equal(state.value, model)
    assert step.plan(n=2).arena_bytes < state.nbytes / 4


def test_a_put_into_state_is_in_place(backend):
    check_puts(backend)


def test_a_put_into_a_carry(backend):
    x = sg.input("x", (5, 3), "f8")
    filled = sg.scan(
        lambda c, i: (F.put_at(c, i + 1, F.slice_at(c, i, 1) * 2 + F.slice_at(x, i, 1)), None), x, F.arange(4)
    )[0]
    values = np.arange(15.0).reshape(5, 3)
    got, slope = sg.compile([x], [filled, sg.grad(filled[-1], x)], backend=backend)(values)
    for i in range(4):
        assert_array_equal(got[i + 1], got[i] * 2 + values[i])
    assert_array_equal(slope[:, 0], [24, 4, 2, 1, 0])


ROW_FUNCTIONS = [
    lambda x, g, b: F.layer_normalization(x + F.tanh(x), g, b),
    lambda x, g, b: F.rms_normalization(x, g) + b,
    lambda x, g, b: F.softmax(x * g + b, -1),
    lambda x, g, b: F.log_softmax(F.layer_normalization(x, g, b), -1),
]


@settings(max_examples=10)
@given(st.sampled_from(ROW_FUNCTIONS), st.lists(st.integers(1, 20), min_size=1, max_size=2), st.integers(16, 300))
def test_row_kernels(build, rows, length):
    shapes, rng = [(*rows, length), (length,), (length,)], np.random.default_rng(length)
    arrays = [rng.normal(size=shape).astype("f4") for shape in shapes]

    def results(dtype, **options):
        xs = [sg.input(f"x{i}", shape, dtype) for i, shape in enumerate(shapes)]
        return sg.compile(xs, [y := build(*xs), *sg.grad(F.sin(y), xs)], **options)(*(a.astype(dtype) for a in arrays))

    for got, wanted in zip(results("f4", backend="native"), results("f8", backend="numpy", optimize=False)):
        assert_close(got, wanted, "float32")


@pytest.mark.parametrize("norm", [nn.LayerNormalization, nn.RMSNormalization])
def test_a_norm_and_its_gradient_are_one_kernel_each(norm):
    model, x = nn.Sequential(nn.Dense(96, nobias=True), norm(), nn.Dense(50)), sg.input("x", (8, 64, 40))
    kernels = sg.compile([x], sg.grad(F.sin(model(x)), model.parameters()), backend="native").plan().kernels
    assert sum(np.prod(k.shape) == 8 * 64 * 96 and "matmul" not in k.ops and k.phase != "setup" for k in kernels) == 2
