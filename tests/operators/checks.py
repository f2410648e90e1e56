"""Running graphs and comparing their results."""

import numpy as np

import staticgraph as sg

TOLERANCES = {"float16": 1e-2, "float32": 5e-5, "float64": 1e-11}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def run(backend, build, *arrays, **options):
    """``build`` on a placeholder for each array."""
    arrays = [np.asarray(array) for array in arrays]
    xs = [sg.input(f"x{place}", array.shape, array.dtype) for place, array in enumerate(arrays)]
    return sg.compile(xs, build(*xs), backend=backend, **options)(*arrays)


def assert_close(got, expected, dtype, message=""):
    """Within the dtype's tolerance, as a share of the largest element."""
    expected = np.asarray(expected)
    assert (got.shape, got.dtype) == (expected.shape, dtype), message
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0.125)
    atol = TOLERANCES[got.dtype.name] * float(scale)
    np.testing.assert_allclose(got.astype(float), expected.astype(float), rtol=0, atol=atol, err_msg=str(message))


def derivatives(case, prefix="x", named=False, order=2):
    """Placeholders, their values, and the results of ``case`` followed by their derivatives under random seeds."""
    xs, rng = case.placeholders(prefix, named), np.random.default_rng(0)
    floats = [(x, array) for x, array in zip(xs, case.arrays) if array.dtype.kind == "f"]
    inputs, values = list(xs), list(case.arrays)
    tensors = case.build(*xs)
    ys = list(zip(tensors, case.expected()))
    for _ in range(order):
        seeds = [sg.input(f"{prefix}{len(inputs) + i}", y.shape, y.dtype) for i, (y, _) in enumerate(ys)]
        inputs += seeds
        values += [np.asarray(rng.standard_normal(like.shape)).astype(y.dtype) for y, like in ys]
        grads = sg.grad([y for y, _ in ys], [x for x, _ in floats], seeds)
        ys = [(grad, array) for grad, (_, array) in zip(grads, floats) if grad is not None]
        tensors = tensors + [grad for grad, _ in ys]
    return inputs, values, tensors
