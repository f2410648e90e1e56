"""``precision="bfloat16"``: what is rounded, and what never is."""

import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

import staticgraph as sg
import staticgraph.functions as F
from staticgraph.passes.planning import narrow
from tests import small_workloads
from tests.operators.checks import normal, run


def rounded(x):
    return x.astype(bfloat16).astype("f8")


@pytest.mark.parametrize("optimize", [True, False])
def test_numpy_rounds_the_operands_of_all_three_passes(optimize):
    a, b, g = normal(5, 7), normal(7, 3, seed=1), normal(5, 3, seed=2)

    def build(a, b, g):
        return [a @ b, *sg.grad(a @ b, [a, b], g), sg.scan(lambda h, _: (h @ b @ b.T, None), a, None, length=1)[0]]

    got = run("numpy", build, a, b, g, precision="bfloat16", optimize=optimize)
    a, b, g = map(rounded, (a, b, g))
    for result, wanted in zip(got, [a @ b, g @ b.T, a.T @ g, rounded((a @ b).astype("f4")) @ b.T], strict=True):
        assert result.dtype == "float32"
        assert_allclose(result, wanted, atol=1e-5)


def test_float64_and_what_needs_its_digits_stay_as_they_are(backend):
    def build(x, wide):
        return [
            *F.fft((x, x)),
            F.inv(x),
            sg.grad(F.det(x), x),
            F.spatial_transformer_grid(x[None, :2, :3], (50, 50)),
            wide @ wide,
        ]

    arrays = normal(40, 40) / 4, normal(40, 40).astype("f8")
    for got, wanted in zip(run(backend, build, *arrays, precision="bfloat16"), run(backend, build, *arrays)):
        assert_array_equal(got, wanted)


def test_an_angle_that_is_kept_changes_no_result(backend):
    def build(x):
        y = F.sin(F.cumsum(x, 1))
        return [y, sg.grad(F.sum(F.sort(y, 1)[:, :9]), x)]

    x = 1 + normal(200, 200)
    assert_array_equal(run(backend, build, x, precision="bfloat16")[0], run(backend, build, x)[0])


@pytest.mark.parametrize("name", small_workloads.NAMES)
def test_steps_with_narrow_memory_follow_float32(name, monkeypatch):
    monkeypatch.setattr(narrow, "LEAST_BYTES", 0)
    losses = []
    for options in ({"backend": "numpy"}, {"backend": "native", "precision": "bfloat16"}):
        work = small_workloads.build(name)
        step = work.step(**options)
        losses.append([step(*work.batch(5)) for _ in range(3)])
    assert_allclose(*losses, rtol=0.02)


def test_it_is_saved_and_checked(tmp_path):
    x = sg.input("x", (2, 2))
    sg.compile([x], x @ x, backend="numpy", precision="bfloat16").save(tmp_path / "function")
    assert [kernel.precision for kernel in sg.load(tmp_path / "function").plan().kernels][-1] == "bfloat16"
    with pytest.raises(sg.ArgumentError, match="float16"):
        sg.compile([x], x, precision="float16")
