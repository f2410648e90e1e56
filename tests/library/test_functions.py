"""Every case of cases.py: values, two derivatives, a named size, each backend, ONNX and vmap."""

import numpy as np
import pytest

import staticgraph as sg
from tests.library.cases import CASES, SUMMARIES
from tests.onnx_export.runtime import assert_exports
from tests.operators.checks import assert_close, derivatives, run

every_case = pytest.mark.parametrize("label", CASES)
WITHOUT_GRADIENT = {"r2_score", "binary_accuracy", *SUMMARIES}
# Their first axis holds lists, layers or constants of a fixed length.
FIXED = ("n_step", "pad_sequence", "transpose_sequence", "roi", "scatter_add")


def is_differentiable(label):
    return label not in WITHOUT_GRADIENT and any(y.dtype.kind == "f" for y in CASES[label].expected())


@every_case
def test_values(label):
    for dtype in ("float64", "float32", "float16"):
        case = CASES[label].astype(dtype)
        for got, expected in zip(run("numpy", case.build, *case.arrays), case.expected(), strict=True):
            is_rounded = expected.dtype.kind == "f" and label not in SUMMARIES
            if expected.dtype.kind == "f":
                assert_close(got, expected, dtype if is_rounded else "float64")
            else:
                np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize("label", list(filter(is_differentiable, CASES)))
def test_two_derivatives(label):
    sg.check_gradients(CASES[label].build, CASES[label].arrays, order=2, backend="numpy")


def with_derivatives(label, dtype, prefix="x", order=1):
    return derivatives(CASES[label].astype(dtype), prefix, order=order * is_differentiable(label))


def assert_alike(results, references):
    for got, expected in zip(results, references, strict=True):
        if expected.dtype.kind == "f":
            assert_close(got, expected, expected.dtype)
        else:
            np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize("label", [label for label in CASES if not label.startswith(FIXED)])
def test_a_named_first_axis(label):
    case = CASES[label]
    first = case.arrays[0].shape[:1]
    xs = [
        sg.input(f"x{i}", ("n", *a.shape[1:]) if a.shape[:1] == first else a.shape, a.dtype)
        for i, a in enumerate(case.arrays)
    ]
    results = sg.compile(xs, case.build(*xs), backend="numpy")(*case.arrays)
    assert_alike(results, run("numpy", case.build, *case.arrays))


def check_together(labels, dtype, backend):
    """In one function, which is quicker to compile."""
    inputs, values, tensors = [], [], {}
    for label in labels:
        more_inputs, more_values, tensors[label] = with_derivatives(label, dtype, label)
        inputs, values = inputs + more_inputs, values + more_values
    reference = sg.compile(inputs, tensors, backend="numpy", optimize=False)(*values)
    for label, results in sg.compile(inputs, tensors, backend=backend)(*values).items():
        print(label)
        assert_alike([x.get() if backend == "cupy" else x for x in results], reference[label])


@pytest.mark.parametrize("part", range(6))
def test_on_native(part):
    check_together(list(CASES)[part::6], "float32", "native")
    check_together(list(CASES)[part::24], "float64", "native")


@pytest.mark.parametrize("label", sorted(CASES.keys() - {"gumbel_softmax"}))  # test_random.py exports noise.
def test_through_onnxruntime(label, tmp_path):
    inputs, values, tensors = with_derivatives(label, "float32")
    assert_exports(tmp_path / "case.onnx", inputs, tensors, values)


@every_case
def test_under_vmap(label):
    """Two examples, with gradients, against each by itself."""
    case = CASES[label]
    examples = [case.arrays, [a * 0.97 if a.dtype.kind == "f" else a for a in case.arrays]]

    def build(*xs):
        ys, floats = case.build(*xs), [x for x in xs if x.dtype.kind == "f"]
        return ys + [g for g in sg.grad([y * y for y in ys if y.dtype.kind == "f"], floats) if g is not None]

    together = run("numpy", sg.vmap(build), *map(np.stack, zip(*examples)))
    assert_alike(together, map(np.stack, zip(*(run("numpy", build, *arrays) for arrays in examples))))
