"""Random calls of attention, and the formula that they must equal."""

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
from tests.operators.cases import Case, Draw
from tests.operators.checks import assert_close, derivatives


def in_numpy(q, k, v, mask=None, causal=False, scale=None):
    if q.ndim > 2:
        k, v = (np.repeat(x, q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.swapaxes(-1, -2) * (max(q.shape[-1], 1) ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1) @ v


def from_primitives(q, k, v, mask=None, causal=False, scale=None):
    """With no softmax, so no pass recognizes it, and plain autodiff derives it."""
    if q.ndim > 2:
        k, v = (x[..., np.arange(q.shape[-3]) * x.shape[-3] // q.shape[-3], :, :] for x in (k, v))
    scores = F.matmul(q, k, transb=True) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = F.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if causal:
        scores = F.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    weights = F.exp(scores - F.stop_gradient(F.maximum(F.max(scores, -1, keepdims=True), -1e300)))
    total = F.sum(weights, -1, keepdims=True)
    return weights / F.where(total > 0, total, 1) @ v


def draw_mask(draw, scores):
    """Some leave whole tiles, rows or columns empty."""
    shape = draw.narrower(scores)
    visible = draw.rng.random(shape) < draw.one_of(0.1, 0.7)
    if len(shape) > 1 and draw.flag():
        rows, columns = np.indices(shape[-2:])
        visible = visible | True if draw.flag() else visible
        visible = visible & draw.one_of(abs(rows - columns) < 20, columns > 70, rows % 3 > 0)
    return draw.one_of(visible, visible, draw.normal(*shape), np.where(visible, draw.normal(*shape), -np.inf))


def draw_call(draw, longest=150, widest=70):
    lead = draw.one_of((), (1,), draw.ints(2, 1, 3), draw.ints(2, 1, 3), draw.ints(3, 1, 2))
    heads = (*lead[:-1], lead[-1] * draw.one_of(1, 1, 2, 3)) if lead else ()
    queries, keys = (draw.int(1, draw.one_of(5, longest, longest)) for _ in range(2))
    keys = draw.one_of(queries, keys)
    width, value_width = draw.ints(2, 1, widest)
    arrays = [draw.normal(*heads, queries, width), draw.normal(*lead, keys, width)]
    arrays += [draw.normal(*lead, keys, draw.one_of(width, value_width))]
    arrays += [np.asarray(draw_mask(draw, (*heads, queries, keys)))] * (draw.int(0, 3) > 0)
    return in_numpy, arrays, {"causal": draw.flag(), "scale": draw.one_of(None, None, 0.3, -0.1)}


def random_case(seed, dtype="float64"):
    case = Case(F.scaled_dot_product_attention, *draw_call(Draw([14, seed]))).astype(dtype)
    # What is added to all keys alike has a gradient of exactly zero, which no float32 result is a share of.
    is_flat = any(mask.dtype == "float32" and mask.shape[-1:] in ((), (1,)) for mask in case.arrays[3:])
    return case.astype("float64") if is_flat else case


def expected(case, values, order=2):
    """In float64, for the values that ``derivatives`` gave."""
    inputs, _, tensors = derivatives(case._replace(function=from_primitives).astype("float64"), order=order)
    values = [np.asarray(value, x.dtype) for value, x in zip(values, inputs, strict=True)]
    results = sg.compile(inputs, tensors, backend="numpy", optimize=False)(*values)
    assert_close(results[0], case.expected()[0], "float64")
    return results


def check(case, run, order=2, named=False):
    """``run`` takes the placeholders, the tensors and the values."""
    inputs, values, tensors = derivatives(case, named=named, order=order)
    for got, wanted in zip(run(inputs, tensors, values), expected(case, values, order), strict=True):
        assert_close(np.asarray(got), wanted, case.arrays[0].dtype, case)


def on(backend, **options):
    def run(inputs, tensors, values):
        results = sg.compile(inputs, tensors, backend=backend, **options)(*values)
        return [x.get() for x in results] if backend == "cupy" else results

    return run


def names(plan):
    """Of all kernels, those inside loops too."""
    pending, found = list(plan.kernels), []
    while pending:
        found.append((kernel := pending.pop()).name)
        pending += kernel.body
    return found
