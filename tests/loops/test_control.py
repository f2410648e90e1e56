"""What ``sg.scan``, ``sg.while_loop`` and ``sg.cond`` promise beyond their values."""

import cProfile
import pstats
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim
from staticgraph.ops.planned_loop import loop_of
from tests.onnx_export.runtime import operators, session

ROWS = np.arange(12, dtype="f4").reshape(4, 3)


def test_trees(backend):
    x = sg.input("x", ("time", 3))

    def body(carry, row):
        total = carry["total"] + row[0] * row[2]["scale"]
        return {"count": carry["count"] + 1, "none": None, "total": total}, [total, None, (carry["count"], 7.0)]

    start = {"total": np.zeros(3, "f4"), "none": None, "count": 0}
    outputs = sg.scan(body, start, (x, None, {"scale": F.arange(x.shape[0], dtype="f4")}), reverse=True)
    function = sg.compile([x], outputs, backend=backend)
    last, (totals, nothing, (counts, sevens)) = function(ROWS)
    assert_array_equal(totals, np.cumsum((ROWS * np.arange(4)[:, None])[::-1], 0)[::-1])
    assert (last["count"], last["none"], nothing, counts.tolist(), sevens.tolist()) == (
        4,
        None,
        None,
        [3, 2, 1, 0],
        [7] * 4,
    )
    last, (totals, *_) = function(ROWS[:0])
    assert (last["count"], last["total"].tolist(), totals.shape) == (0, [0, 0, 0], (0, 3))


@pytest.mark.parametrize("shape", [(0, 2, 3), (4, 0, 3)])
@pytest.mark.parametrize("optimize", [True, False])
def test_gradients_of_no_steps_or_no_rows(shape, optimize, backend, tmp_path):
    x, start, w = (
        sg.input("x", ("time", "batch", 3)),
        sg.input("start", ("batch", 3)),
        sg.parameter(np.eye(3, dtype="f4")),
    )
    last, ys = sg.scan(lambda h, row: (F.tanh(h @ w + row), h), start, x)
    function = sg.compile([x, start], sg.grad([last, ys], [x, start, w]), backend=backend, optimize=optimize)
    feed, expected = (
        {"x": np.ones(shape, "f4"), "start": np.ones(shape[1:], "f4")},
        [np.ones(shape), np.ones(shape[1:]), 0],
    )
    sg.export_onnx(function, tmp_path / "m.onnx")
    for got in (function(**feed), session(tmp_path / "m.onnx").run(None, feed)):
        for result, wanted in zip(got, expected, strict=True):
            assert_array_equal(result, wanted)


def test_dropout_draws_a_mask_for_each_step_which_the_gradient_shares(backend):
    x = sg.input("x", (3, 200))
    inner = sg.scan(lambda _, row: (None, sg.scan(lambda _, __: (None, F.dropout(row)), None, length=2)[1]), None, x)[1]
    function = sg.compile([x], [inner, sg.grad(inner, x)], backend=backend)
    calls = [function(np.ones((3, 200))) for _ in range(2)]
    masks = np.concatenate([values.reshape(6, 200) for values, _ in calls]) > 0
    assert np.abs(np.corrcoef(masks) - np.eye(12)).max() < 0.3
    assert_array_equal(calls[0][0].sum(1), calls[0][1])


def test_while_loop_takes_only_the_steps_that_it_needs(backend):
    seen, x = [], sg.input("x", ())
    noted = sg.CustomOp(lambda a: seen.append(float(a)) or a, gradient=lambda gy, y, a: gy)
    y = sg.while_loop(lambda v: v < 100, lambda v: noted(v) * 3, x, max_steps=1000)
    function = sg.compile([x], [y, sg.grad(y, x)], backend=backend)
    assert (function(2), seen) == ([162, 81], [2, 6, 18, 54])
    assert function(500) == [500, 1] and len(seen) == 4
    endless = sg.compile([x], sg.while_loop(lambda v: v < 100, lambda v: v * 3, x, max_steps=10**15), backend=backend)
    assert endless(2) == 162 and endless.plan().peak_bytes < 10**5
    assert sg.compile([x], sg.while_loop(lambda v: v < 100, lambda v: v * 3, x, max_steps=2), backend=backend)(2) == 18


@pytest.mark.parametrize("options", [{}, {"optimize": False}, {"check_numerics": True}])
def test_the_other_branch_spoils_nothing(options, backend, tmp_path):
    x, place, table = sg.input("x", ()), sg.input("place", (), "int32"), sg.constant(np.float32([1, 2]))
    y = sg.cond(x > 0, lambda: F.sqrt(x) * table[place], lambda: x * x * x)
    slope = sg.grad(y, x)
    function = sg.compile([x, place], [y, slope, sg.grad(slope, x)], backend=backend, **options)
    assert function(4, 1) == [4, 0.5, -0.0625] and function(-2, 99) == [-8, 12, -12]
    with pytest.raises(sg.BoundsError, match="99"):
        function(4, 99)
    assert "If" in operators(sg.export_onnx(function, tmp_path / "m.onnx"))
    assert session(tmp_path / "m.onnx").run(None, {"x": np.array(-2, "f4"), "place": np.array(99, "i4")}) == [
        -8,
        12,
        -12,
    ]


def test_a_bad_index_in_a_late_step_changes_no_state(backend):
    ids, count, table = sg.input("ids", (50, 8), "int32"), sg.state(0), sg.constant(np.ones((4, 512), "f4"))
    total = sg.scan(lambda total, row: (F.tanh(total + F.embed_id(row, table)), None), np.zeros((8, 512), "f4"), ids)[0]
    step, values = (
        sg.compile([ids], total, updates={count: count + 1}, backend=backend, threads=2),
        np.zeros((50, 8), "i4"),
    )
    values[-1, -1] = 4
    with pytest.raises(sg.BoundsError, match="id 4"):
        step(values)
    assert count.value == 0 and step(values * 0).all() and count.value == 1


def test_check_numerics_names_the_line_inside_the_body(backend):
    x, count = sg.input("x", (4, 3)), sg.state(0)
    last = sg.scan(lambda total, row: (total + F.log(7 - row), None), np.zeros(3, "f4"), x)[0]
    with pytest.raises(sg.NumericsError, match=r"log gave an infinity at index \(1,\).*test_control.py"):
        sg.compile([x], last, updates={count: count + 1}, backend=backend, check_numerics=True)(ROWS)
    assert count.value == 0


def rollout(steps, batch=16, **options):
    sg.seed(0)
    x, field = sg.input("x", (batch, 4)), nn.Sequential(nn.Linear(32), F.tanh, nn.Linear(4))
    loss = F.sum(sg.scan(lambda y, _: (y + field(y) / steps, None), x, length=steps)[0] ** 2)
    return sg.compile([x], loss, updates=optim.SGD(field.parameters(), 0.01).minimize(loss), **options)


def test_planning_does_not_grow_with_the_length():
    def calls(steps):
        function = rollout(steps, threads=1)
        with cProfile.Profile() as profile:
            function.plan()
        return pstats.Stats(profile).total_calls

    assert calls(100_000) < 1.5 * calls(10)


def test_a_long_rollout_trains_in_a_tenth_of_its_memory(backend):
    steps = 10_000 if backend == "native" else 3001
    free = rollout(steps, backend=backend)
    lean = rollout(steps, backend=backend, memory_limit=free.plan().peak_bytes // (10 if backend == "native" else 4))
    x = np.random.default_rng(0).normal(size=(16, 4))
    assert lean.plan().peak_bytes <= lean.options.memory_limit
    assert_allclose([lean(x) for _ in range(2)], [free(x) for _ in range(2)], rtol=1e-3)
    with pytest.raises(sg.MemoryLimitError) as refusal:
        rollout(steps, backend=backend, memory_limit=100).plan()
    assert (
        rollout(steps, backend=backend, memory_limit=refusal.value.required_bytes).plan().peak_bytes
        < lean.options.memory_limit
    )


def test_products_that_need_no_carry_leave_the_loop():
    x, wx, wh = sg.input("x", (50, 8, 16)), *(sg.parameter(np.eye(16, dtype="f4")) for _ in range(2))
    ys = sg.scan(lambda h, row: (F.tanh(row @ wx + h @ wh),) * 2, np.zeros((8, 16), "f4"), x)[1]
    plan = sg.compile([x], sg.grad(ys, [x, wx, wh]), backend="numpy").plan()
    assert [sum(inner.ops.count("matmul") for inner in kernel.body) for kernel in plan.kernels if kernel.body] == [1, 1]


def test_independent_rows_are_shared_among_threads_and_give_the_same_bits():
    x, functions = (
        np.random.default_rng(0).normal(size=(15, 4)),
        [rollout(200, 15, backend="native", threads=n) for n in (1, 3)],
    )
    partitions = [[len(loop.partitions) for k in f.plan().program.kernels if (loop := loop_of(k))] for f in functions]
    assert partitions == [[1, 1], [3, 3]]
    assert functions[0](x) == functions[1](x)


def test_plans_profiles_and_pictures_show_the_body(backend, tmp_path):
    step = rollout(20, backend=backend)
    plan, profile = step.plan(), step.profile(np.ones((16, 4)))
    loops = [kernel for kernel in profile.kernels if kernel.body]
    assert [(kernel.name, kernel.shape, kernel.phase) for kernel in loops] == [
        ("scan", (20,), p) for p in ("forward", "backward")
    ]
    assert loops[0].flops >= 20 * 2 * 16 * 4 * 32 * 2 and "| matmul" in str(plan)
    plan.draw(tmp_path / "plan.svg")
    assert "scan" in "".join(ElementTree.parse(tmp_path / "plan.svg").getroot().itertext())


@pytest.mark.parametrize("options", [{"threads": 2}, {"check_numerics": True}, {"memory_limit": 150_000, "threads": 1}])
def test_exported_c_trains_to_the_same_losses(options, tmp_path):
    step, x = rollout(200, backend="native", **options), np.random.default_rng(0).normal(size=(3, 16, 4)).astype("f4")
    sg.export_c(step, tmp_path)
    x.tofile(tmp_path / "x")
    subprocess.run(["cc", "-O2", "-Wall", "-Werror", "main.c", "model.c", "-lm", "-pthread"], cwd=tmp_path, check=True)
    printed = subprocess.run(["./a.out", "x"], cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    assert [np.float32(line.split()[-1]) for line in printed.splitlines()] == [step(batch) for batch in x]


def leaked(x):
    inside = []
    sg.scan(lambda c, row: (inside.append(row * 2), None), None, x)
    return sg.compile([x], inside)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda x: sg.scan(lambda c, r: ({"h": r}, None), {"h": 0.0}, x),
            r"carry\['h'\] has shape \(3,\), expected \(\)",
        ),
        (
            lambda x: sg.scan(lambda c, r: ((c[0], r[0]), None), (0.0, 0), x),
            r"carry\[1\] has dtype float32, expected int32",
        ),
        (lambda x: sg.scan(lambda c, r: ((c, c), None), 0.0, x), r"holds tree\[0\], tree\[1\], expected tree"),
        (lambda x: sg.scan(lambda c, r: c, 0.0, x), r"expected a pair \(carry, y\)"),
        (lambda x: sg.scan(lambda c, r: (c, r), 0.0), "neither xs nor length"),
        (lambda x: sg.scan(lambda c, r: (c, r), 0.0, length=-1), "at least 0"),
        (lambda x: sg.scan(lambda c, r: (c, r), 0.0, (ROWS, ROWS.T)), r"xs\[1\] has shape \(3, 4\)"),
        (lambda x: sg.scan(lambda c, r: (nn.BatchNormalization()(c, train=True), r), ROWS, x), "running statistics"),
        (lambda x: sg.while_loop(lambda c: c, lambda c: c, 1.0, max_steps=3), "expected bool"),
        (lambda x: sg.cond(ROWS > 0, lambda: x, lambda: x), r"the predicate has shape \(4, 3\)"),
        (lambda x: sg.cond(True, lambda: x, lambda: x[0]), r"if_false has shape \(3,\)"),
        (leaked, "inside a loop's body"),
        (lambda x: range(x.shape[0]), "F.arange.*sg.scan"),
        (lambda x: np.arange(x.shape[0], dtype="int32"), "F.arange.*sg.scan"),
        (lambda x: list(x), "sg.scan"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(sg.Error, match=message):
        build(sg.input("x", ("time", 3)))
