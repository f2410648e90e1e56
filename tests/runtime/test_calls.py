"""What a call takes, what it gives back, and what it refuses."""

import collections
import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim
from tests.operators.checks import normal
from tests.runtime.models import batch, bits, classifier, training

X = np.arange(12, dtype="f4").reshape(3, 4) - 5
T = np.int32([2, 0, 1])


class Foreign:
    """A tensor of another library, which offers only DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def misaligned(array):
    copy = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    assert not copy.flags.aligned
    return copy


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


@pytest.mark.parametrize("optimize", [True, False])
def test_arrays_in_every_form(backend, optimize):
    x, t, scale = sg.input("x", (3, 4)), sg.input("t", (3,), "int32"), sg.input("scale", ())
    function = sg.compile([x, t, scale], x[t] * scale, backend=backend, optimize=optimize)
    forms = [
        np.asfortranarray,
        lambda a: a[::-1].copy()[::-1],
        lambda a: np.repeat(a, 2, -1)[..., ::2],
        lambda a: a.astype(a.dtype.newbyteorder()),
        lambda a: a.astype(f"{a.dtype.kind}8"),
        lambda a: a.astype("f2" if a.dtype.kind == "f" else "u1"),
        lambda a: a.astype(int).tolist(),
        misaligned,
        read_only,
        Foreign,
        lambda a: Foreign(np.asfortranarray(a)),
        memoryview,
    ]
    for form, number in zip(forms, itertools.cycle([2, 2.0, np.float64(2), np.array(2, "f4")])):
        assert_array_equal(function(form(X), form(T), number), X[T] * 2, strict=True)
    assert_array_equal(function(X, scale=3, t=T), X[T] * 3)


def test_results_mirror_the_outputs_and_share_nothing(backend):
    x, w, Pair = sg.input("x", (3, 4)), sg.state(X), collections.namedtuple("Pair", "a b")
    y, one = x + w, sg.constant(X)
    outputs = {"y": y, 7: [x, w, one], "again": Pair(y, (y.T, x)), "none": None}
    for optimize in (True, False):
        function, given = sg.compile([x], outputs, backend=backend, optimize=optimize), X.copy()
        got = function(given)
        assert list(got) == list(outputs) and got["none"] is None
        assert (type(got[7]), type(got["again"]), type(got["again"].b)) == (list, Pair, tuple)
        arrays = [got["y"], *got[7], got["again"].a, *got["again"].b]
        for array, expected in zip(arrays, [2 * X, X, X, X, 2 * X, 2 * X.T, X]):
            assert_array_equal(array, expected)
            array[...] = 99  # If it shared memory, a later comparison would fail.
        assert_array_equal(given, X)
        assert_array_equal(function(given)[7], [X, X, X])
        assert all((array == 99).all() for array in arrays)


def test_outputs_and_updates_see_old_values(backend):
    a, b = sg.state(X[:, :3]), sg.state(-X[:, :3])
    old = sg.compile([], a, updates={a: a.T + b, b: a}, backend=backend)()
    assert_array_equal([old, a.value, b.value], [X[:, :3], X[:, :3].T - X[:, :3], X[:, :3]])


def test_results_survive_later_calls(backend):
    """Results kept from earlier calls still hold their own values after later calls."""
    x = sg.input("x", ("batch", 3))
    f = sg.compile([x], [x * 2 + 1, F.sum(x)], backend=backend)
    kept = [f(np.full((4, 3), k, np.float32)) for k in range(5)]
    for k, (scaled, total) in enumerate(kept):
        assert_array_equal(scaled, np.full((4, 3), 2 * k + 1))
        assert total == 12 * k


def test_updates_all_read_the_old_values(backend):
    """Two states can trade values in one call while a third is updated with itself."""
    a, b, c = (sg.state(np.full(5, k, np.float32)) for k in (1, 2, 3))
    f = sg.compile([], a * 10 + b, updates={c: c, a: b, b: a}, backend=backend)
    for output, next_a, next_b in [(12, 2, 1), (21, 1, 2), (12, 2, 1)]:
        assert_array_equal(f(), np.full(5, output))
        assert_array_equal(a.value, np.full(5, next_a))
        assert_array_equal(b.value, np.full(5, next_b))
        assert_array_equal(c.value, np.full(5, 3))


def test_inputs_in_any_memory_order(backend):
    """Only an array's values matter, not its strides, and a call never writes to it."""
    base, weight = normal(12, 12), normal(6, 4, seed=1)
    frozen = base[:6, :6].copy()
    frozen.flags.writeable = False
    x = sg.input("x", (6, 6))
    f = sg.compile([x], F.relu(x + 1) @ weight, backend=backend)
    for array in [
        base[:6, :6].copy(),
        np.asfortranarray(base[:6, :6]),
        base[::2, 1::2],
        base[:6, :6][::-1, ::-1],
        np.broadcast_to(base[0, :6], (6, 6)),
        frozen,
    ]:
        before = array.astype(np.float64)
        assert_allclose(f(array), np.maximum(before + 1, 0) @ weight, atol=1e-5)
        assert_array_equal(array, before)


def test_state_is_shared_by_functions_on_any_backend(backend):
    w, x = sg.parameter(np.ones((4, 2), "f4")), sg.input("x", (3, 4))
    read = sg.compile([x], x @ (w * w), backend=backend)  # The square is kept between calls.
    grow = sg.compile([], [], updates={w: w + 1}, backend="numpy")
    assert_array_equal(read(X)[:, 0], X.sum(1))
    grow()
    assert_array_equal(read(X)[:, 0], 4 * X.sum(1))
    w.value = np.full((4, 2), 3.0)
    w.value[...] = 0  # A copy.
    assert_array_equal(read(X)[:, 0], 9 * X.sum(1))


@pytest.mark.parametrize(
    "options", [{}, {"optimize": False, "backend": "numpy"}, {"check_numerics": True, "backend": "numpy"}]
)
def test_refused_calls_change_nothing(backend, options):
    step, _, _ = training(**{"backend": backend} | options)
    twin, _, _ = training(**{"backend": backend} | options)
    x, t = batch(0)
    step(x, t), twin(x, t)
    refusals = [
        (sg.DTypeError, "expected int32", (x, t.astype("f4")), {}),
        (sg.DTypeError, "expected float32", (x.astype("i4"), t), {}),
        (sg.DTypeError, "cannot hold", (x, t.astype("i8") + 2**32), {}),
        (sg.DTypeError, "complex", (x + 1j, t), {}),
        (sg.DTypeError, "'x'", ([[1, 2], [3]], t), {}),
        (sg.DTypeError, "'x'", (None, t), {}),
        (sg.DTypeError, "symbolic", (step.inputs[0], t), {}),
        (sg.ShapeError, r"\(6, 3\)", (x[:, :3], t), {}),
        (sg.ShapeError, r"\(5,\).*\(6,\)", (x, t[:5]), {}),
        (sg.ShapeError, r"\(6, 1\)", (x, t[:, None]), {}),
        (sg.ShapeError, "empty batch", (x[:0], t[:0]), {}),
        (sg.BoundsError, "3", (x, np.int32([0, 0, 0, 0, 0, 3])), {}),
        (sg.BoundsError, "-2", (x, np.int32([-2, 0, 0, 0, 0, 0])), {}),
        (TypeError, "no value", (x,), {}),
        (TypeError, "3 arguments", (x, t, t), {}),
        (TypeError, "twice", (x, t), {"x": x}),
        (TypeError, "'label'", (x,), {"label": t}),
    ]
    for kind, message, args, kwargs in refusals:
        with pytest.raises(kind, match=message) as refusal:
            step(*args, **kwargs)
        assert isinstance(refusal.value, sg.Error) and bits(step) == bits(twin)
    assert step(x, t) == twin(x, t) and bits(step) == bits(twin)


def test_index_computed_late_is_checked_before_any_update(backend):
    count, w, x = sg.state(0), sg.state(np.eye(4, dtype="f4")), sg.input("x", (3, 4))
    picked = sg.constant(X)[F.cast(F.sum(x @ w, 1), np.int32)]
    step = sg.compile([x], picked, updates={count: count + 1, w: w * 2}, backend=backend)
    before = bits(step)
    with pytest.raises(sg.BoundsError):
        step(X)
    assert bits(step) == before


def test_empty_batch_gives_empty_results(backend):
    x = sg.input("x", ("batch", 1, 6, 6))
    model = nn.Sequential(nn.Convolution2D(2, 3), lambda h: F.max_pooling_2d(h, 2), classifier(), F.softmax)
    y = model(x)
    scores, slope, total = sg.compile([x], [y, sg.grad(y, x), F.sum(y)], backend=backend)(np.zeros((0, 1, 6, 6)))
    assert (scores.shape, scores.dtype, slope.shape, total) == ((0, 3), np.float32, (0, 1, 6, 6), 0)


def test_training_on_a_fixed_empty_batch_is_refused():
    x, model = sg.input("x", (0, 4)), classifier()
    loss = F.mean(model(x, train=True))
    step = sg.compile([x], loss, updates=optim.SGD(model.parameters(), 0.1).minimize(loss), backend="numpy")
    with pytest.raises(sg.ShapeError, match="empty batch"):
        step(np.zeros((0, 4)))


def test_rewrites_keep_special_values_and_the_order_of_arithmetic(backend):
    a = np.float32([np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-3, 3e38])
    rules = [lambda v: v * 0, lambda v: v - v, lambda v: v + 0, lambda v: v / v, lambda v: 0 - v]
    rules += [lambda v: (v + 1e8) - 1e8, lambda v: (v * 4) / 4, lambda v: v / 3, lambda v: v * v - v * v]
    x, long = sg.input("x", a.shape), sg.input("long", (2_000_000,))
    function = sg.compile([x, long], [F.sum(long), *(rule(x) for rule in rules)], backend=backend)
    total, *results = function(a, np.full(long.shape, 0.1, "f4"))
    assert_allclose(total, 200_000, rtol=1e-4)
    with np.errstate(all="ignore"):
        for got, expected in zip(results, (rule(a) for rule in rules)):
            assert_array_equal(got, expected)
            assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))


def test_memory_limit_is_refused_before_any_change_and_names_one_that_is_met(backend):
    step, _, _ = training(backend, memory_limit=100)
    before = bits(step)
    for attempt in (lambda: step.plan(batch=6), lambda: step(*batch(0))):
        with pytest.raises(sg.MemoryLimitError) as refusal:
            attempt()
    assert bits(step) == before
    lean, _, _ = training(backend, memory_limit=refusal.value.required_bytes)
    assert lean.plan(batch=6).peak_bytes <= refusal.value.required_bytes
    assert_allclose(lean(*batch(0)), training("numpy", optimize=False)[0](*batch(0)), rtol=1e-5)


def test_plan_allocates_nothing_and_profile_changes_nothing(backend):
    step, _, _ = training(backend)
    plan = step.plan(batch=10**11)
    assert plan.peak_bytes > plan.arena_bytes + plan.state_bytes > plan.live_bytes > 10**12
    before = bits(step)
    assert len(step.profile(*batch(0)).kernels) == len(step.plan(batch=6).kernels)
    assert bits(step) == before
    assert step(*batch(0)) == training(backend)[0](*batch(0))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x, w: sg.compile([], x), "needs the input 'x'"),
        (lambda x, w: sg.compile([x, w], x), "only tensors from sg.input"),
        (lambda x, w: sg.compile([x, sg.input("x", ())], x), "two inputs named"),
        (lambda x, w: sg.compile([x], x, updates={x: x}), "parameter or state"),
        (lambda x, w: sg.compile([x], x, updates={w: x[:1]}), "shape"),
        (lambda x, w: sg.compile([x], x, updates={w: x > 0}), "dtype"),
        (lambda x, w: sg.compile([x], x, backend="gpu"), "native, numpy, cupy"),
        (lambda x, w: sg.compile([x], x, threads=0), "threads"),
        (lambda x, w: sg.compile([x], x, memory_limit="1GB"), "number of bytes"),
        (lambda x, w: sg.compile([x], x, backend="numpy").plan(batch=1), "sizes"),
    ],
)
def test_bad_compile_names_the_cause(make, message):
    with pytest.raises(sg.Error, match=message):
        make(sg.input("x", (2,)), sg.parameter([1.0, 2.0]))
