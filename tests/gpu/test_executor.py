"""Arguments, results, state and errors."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import staticgraph as sg
import staticgraph.functions as F
from tests import small_workloads
from tests.operators.checks import normal


def values(function):
    return {name: variable.value.tobytes() for name, variable in function.state.items()}


class Foreign:
    """Another library's tensor on the GPU."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_arguments_from_either_side_and_results_on_the_device(cupy):
    x, data = sg.input("x", ("batch", 3)), normal(4, 6)[:, ::2]
    f = sg.compile([x], [x * 2, x], backend="cupy")
    strided = cupy.asarray(normal(4, 6))[:, ::2]
    forms = [data, data.tolist(), cupy.asarray(data), strided, cupy.asarray(data.astype("f8")), Foreign(strided)]
    for doubled, same in [f(form) for form in forms]:
        assert isinstance(doubled, cupy.ndarray) and same.data.ptr != strided.data.ptr
        assert_array_equal(doubled.get(), 2 * data)
        assert_array_equal(same.get(), data)
    assert f(np.zeros((0, 3), "f4"))[0].shape == (0, 3)
    with pytest.raises(sg.DTypeError, match="got int32"):
        f(cupy.asarray(data.astype("i4")))


def test_a_call_waits_for_the_stream_of_its_caller(cupy):
    x = sg.input("x", (5,))
    f = sg.compile([x], x + 1, backend="cupy")
    with cupy.cuda.Stream(non_blocking=True):
        array = cupy.empty((5,), "f4")
        for value in range(3):
            array.fill(value)
            assert_array_equal(f(array).get(), np.full(5, value + 1))


def test_functions_on_all_backends_share_state(cupy):
    count = sg.state(np.zeros(3, "f4"))
    steps = {1: "cupy", 10: "numpy", 100: "cupy"}
    adders = {n: sg.compile([], [], updates={count: count + n}, backend=name) for n, name in steps.items()}
    hoisted = sg.compile([x := sg.input("x", (2, 3))], x * F.sqrt(count), backend="cupy")
    expected = 0
    for action in np.random.default_rng(0).choice([*steps, "read", "assign", "infer"], 200):
        if action == "read":
            assert_array_equal(count.value, np.full(3, expected))
        elif action == "assign":
            count.value = np.full(3, expected := expected // 2, "f4")
        elif action == "infer":
            assert_allclose(hoisted(np.ones((2, 3), "f4")).get(), expected**0.5, rtol=1e-6)
        else:
            adders[int(action)]()
            expected += int(action)
    assert count.value[0] == expected


def test_a_bad_index_changes_no_state(cupy):
    work = small_workloads.build("sru")
    step, (x, t) = work.step(backend="cupy"), work.batch()
    for _ in range(2):  # Kernel by kernel, and then in the graph.
        before = values(step)
        for bad, match in [
            ((np.where(x == 2, 77, x), t), "77 is out of"),
            ((x, np.where(t == 1, -9, t)), "-9 is out of"),
        ]:
            with pytest.raises(sg.BoundsError, match=match):
                step(*bad)
            assert values(step) == before
        step(x, t)
        assert values(step) != before


def test_heavy_results_are_kept_from_state_after_a_bad_index(cupy):
    table, square, spread = (sg.state(normal(3, 3, seed=seed)) for seed in range(3))
    index = sg.input("index", (3,), "int32")
    rows = F.embed_id(index, table)
    f = sg.compile([index], [], updates={square: rows @ table, spread: sg.grad(rows, table, table)}, backend="cupy")
    before = values(f)
    with pytest.raises(sg.BoundsError):
        f([0, 3, 1])
    assert values(f) == before
    f([2, 1, 0])
    assert_allclose(square.value, table.value[::-1] @ table.value, atol=1e-6)
    assert_array_equal(spread.value, table.value[::-1])


def test_an_index_into_an_empty_table_is_refused(cupy):
    table, index = sg.input("table", ("rows", 5000)), sg.input("index", (1,), "int32")
    with pytest.raises(sg.BoundsError):
        sg.compile([table, index], F.sum(F.embed_id(index, table)), backend="cupy")(np.zeros((0, 5000), "f4"), [0])


def test_custom_op_between_graphs(cupy):
    seen = []
    cube = sg.CustomOp(lambda x: seen.append(x) or x**3, gradient=lambda gy, y, x: gy * 3 * x * x)
    table, index = sg.parameter(normal(4, 3)), sg.input("index", (2,), "int32")
    rows = F.embed_id(index, table)
    y = F.concat([rows + 1, cube(rows[:, ::-1]), rows * 2], 1)
    f = sg.compile([index], y, updates={table: table * 0.5}, backend="cupy")
    for _ in range(3):
        picked = table.value[[3, 1]]
        assert_allclose(f([3, 1]).get(), np.hstack([picked + 1, picked[:, ::-1] ** 3, picked * 2]), rtol=1e-6)
    with pytest.raises(sg.BoundsError):
        f([4, 1])
    assert [type(x) for x in seen] == [np.ndarray] * 3


def test_check_numerics_names_the_operator_and_keeps_the_state(cupy):
    w, x = sg.state(np.ones(4, "f4")), sg.input("x", (4,))
    f = sg.compile([x], F.sum(w), updates={w: w + F.log(x)}, backend="cupy", check_numerics=True)
    with pytest.raises(sg.NumericsError, match=r"log gave NaN at index \(2,\)"):
        f([1, 1, -1, 1])
    assert float(f(np.full(4, np.e))) == 4
    assert_allclose(w.value, 2, rtol=1e-6)


def test_profile_checkpoint_and_other_batch_sizes(cupy, tmp_path):
    work = small_workloads.build("tiny")
    step, resumed = work.step(backend="cupy"), small_workloads.build("tiny").step(backend="cupy")
    step(*work.batch(4))
    before = values(step)
    assert "matmul" in str(step.profile(*work.batch(4)))
    assert values(step) == before
    step.save_state(tmp_path / "state")
    resumed.load_state(tmp_path / "state")
    for size in (4, 4, 40, 4, 40):
        assert float(step(*work.batch(size))) == float(resumed(*work.batch(size)))
    assert values(step) == values(resumed) != before


def test_export_holds_the_weights_of_the_device(cupy, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    work = small_workloads.build("tiny")
    step, infer, (x, t) = work.step(backend="cupy"), work.inference(backend="cupy"), work.batch()
    step(x, t)
    sg.export_onnx(infer, tmp_path / "model.onnx")
    session = runtime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    assert_allclose(session.run(None, {"x": x})[0], infer(x).get(), atol=1e-6)


def test_calls_from_several_threads_lose_no_update(cupy):
    count = sg.state(np.zeros(3, "f4"))
    add = sg.compile([], [], updates={count: count + 1}, backend="cupy")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: add(), range(100)))
    assert_array_equal(count.value, np.full(3, 100))


def test_a_forked_child_is_told_what_to_do(cupy, monkeypatch):
    f = sg.compile([x := sg.input("x", (5,))], x + 1, backend="cupy")
    f(normal(5))
    child = os.getpid() + 1
    with monkeypatch.context() as patch, pytest.raises(sg.BackendError, match="spawn"):
        patch.setattr(os, "getpid", lambda: child)
        f(normal(5))


def test_a_plan_that_the_gpu_cannot_hold(cupy):
    x = sg.input("x", (2**20,))
    with pytest.raises(sg.MemoryLimitError, match="no room"):
        sg.compile([x], x[:, None] * x, backend="cupy")(np.ones(2**20, "f4"))


def test_tf32_is_off_unless_asked_for(cupy):
    x, data = sg.input("x", (256, 256)), np.eye(256, dtype="f4") * np.float32(1 + 2**-20)
    assert_array_equal(sg.compile([x], x @ np.eye(256, dtype="f4"), backend="cupy")(data).get(), data)
