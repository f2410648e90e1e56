"""Functions from bytes to bytes, against the graph as it was written."""

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
from tests.passes.models import running

STEPS = [
    lambda x: x,
    lambda x: F.transpose(x, (0, 2, 1)),
    lambda x: F.reshape(x, (x.shape[1], 2, -1))[::-1],
    lambda x: x * F.clip(x / 6 + 0.5, 0, 1),
    lambda x: F.sqrt(abs(x)),
    lambda x: F.where(x < 0, x * 0.125, x),
    lambda x: x + np.linspace(0, 1, x.shape[2], dtype="f4"),
    lambda x: x - F.flip(x, 2),
]


def quantized(x, scale, zero, dtype):
    return F.cast(F.clip(F.rint(x / scale) + zero, np.iinfo(dtype).min, np.iinfo(dtype).max), dtype)


def dequantized(x, scale, zero, dtype=None):
    return (F.cast(x, "float32") - zero) * scale


@pytest.mark.parametrize("seed", range(12))
def test_no_value_changes(seed, backend):
    rng = np.random.default_rng(seed)
    settings = [(0.05, 100, "uint8"), (0.03, -7, "int8"), (0.05, 0, "int8")]
    setting = settings[rng.integers(3)]
    data = rng.permutation(np.arange(512)).astype(setting[2]).reshape(2, 16, 16)
    x = sg.input("x", data.shape, data.dtype)
    results = [x]
    for _ in range(5):
        y = dequantized(results[-1], *setting)
        for step in rng.choice(len(STEPS), 2):
            y = STEPS[step](y)
        setting = settings[rng.integers(3)] if rng.random() < 0.5 else setting
        results.append(quantized(y, *setting))
    ours, oracle = sg.compile([x], results[3:], backend=backend), sg.compile([x], results[3:], optimize=False)
    for got, wanted in zip(ours(data), oracle(data), strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_silu_between_bytes_is_one_lookup_and_quantizing_again_is_nothing(dtype, backend):
    data, x, setting = np.arange(256).astype(dtype).reshape(8, 32), sg.input("x", (8, 32), dtype), (0.04, 60, dtype)

    def silu(x, sigmoid, rounded):
        return rounded(x * rounded(sigmoid(x), 1 / 128, 0), *setting[:2])

    wide = dequantized(x, *setting)
    y = silu(wide, F.sigmoid, lambda x, *own: dequantized(quantized(x, *own, dtype), *own))
    function = sg.compile([x], quantized(F.reshape(y, (16, 16)), *setting), backend=backend)
    wanted = silu(
        (data.astype("f4") - 60) * np.float32(0.04),
        lambda x: 1 / (1 + np.exp(-x)),
        lambda x, scale, zero: (np.clip(np.rint(x / scale) + zero, -128, np.iinfo(dtype).max) - zero) * scale,
    )
    np.testing.assert_array_equal(function(data).ravel(), np.rint(wanted / 0.04).ravel() + 60)
    assert {op for kernel in running(function.plan()) for op in kernel.ops} - {"cast"} == {"take"}
