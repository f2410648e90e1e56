"""Products of bytes, on each kind of microkernel. A C model stands for the instructions that this machine lacks.

STATICGRAPH_TEST_EXAMPLES sets the number of shapes for a longer run.
"""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import staticgraph as sg
import staticgraph.functions as F
from staticgraph.backends.native import cpu, integers, lowerings, microkernels
from staticgraph.backends.native.backend import host_cpu
from staticgraph.backends.native.convolution import borders, design
from staticgraph.backends.native.microkernels import I8
from tests.native.test_algorithms import EXAMPLES, seeds, thread_counts

examples = settings(max_examples=max(2, EXAMPLES // 2), deadline=None, derandomize=True, database=None)
byte_types = st.sampled_from(["int8", "uint8"])


@pytest.fixture(autouse=True, scope="module", params=["this machine's", "a model of VNNI"])
def microkernel(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "a model of VNNI":
            row = replace(host_cpu().microkernel(I8), needs=(), vector_bytes=64, depth_interleave=4)
            patch.setattr(microkernels, "MICROKERNELS", [row, *microkernels.MICROKERNELS])
            patch.setenv("STATICGRAPH_CFLAGS", "-DSG_INTEGER_MODEL", prepend=" ")
        patch.setattr(lowerings, "_machine", cpu.Machine)
        patch.setattr(cpu, "PARALLEL_CYCLES", 1)
        patch.setattr(borders, "SORTING_CYCLES", 0)
        patch.setattr(integers, "choose", design.choose.__wrapped__)
        yield


def draw(rng, shape, dtype):
    """Mostly the ends of the range, where sums of 16 bits would saturate."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.where(rng.random(shape) < 0.7, rng.choice([low, high], shape), rng.integers(low, high, shape)).astype(
        dtype
    )


def check_exact(build, shapes, dtypes, seed, threads):
    """With zero points: one that comes with the call, and perhaps one for each output of the weight."""
    rng = np.random.default_rng(seed)
    data, weight = (draw(rng, shape, dtype) for shape, dtype in zip(shapes, dtypes))
    zero = draw(rng, (), dtypes[0])
    weight_zero = rng.integers(-3, 4, (len(weight), *[1] * (weight.ndim - 1))) * (seed % 2) + 128 * (
        dtypes[1] == "uint8"
    )
    x, z = sg.input("x", data.shape, data.dtype), sg.input("z", (), data.dtype)

    def product(dtype):
        return build(F.cast(x, dtype) - F.cast(z, dtype), F.cast(weight, dtype) - weight_zero.astype(dtype))

    function = sg.compile([x, z], product("float32"), backend="native", threads=threads)
    wanted = sg.compile([x, z], product("float64"), backend="numpy", optimize=False)(data, zero)
    np.testing.assert_allclose(function(data, zero), wanted, rtol=0, atol=np.abs(wanted).max() // 2**21)
    assert "int8" in [kernel.precision for kernel in function.plan().kernels]


@examples
@given(
    st.integers(1, 40),
    st.sampled_from([9, 31, 64, 700, 2900]),
    st.integers(2, 150),
    byte_types,
    byte_types,
    seeds,
    thread_counts,
)
def test_matrix_products_are_exact(rows, depth, columns, a, b, seed, threads):
    check_exact(F.linear, [(rows, depth), (columns, depth)], (a, b), seed, threads)


@examples
@given(
    st.sampled_from([(3, 1), (16, 1), (9, 2)]),
    st.integers(1, 3),
    st.integers(1, 2),
    byte_types,
    byte_types,
    seeds,
    thread_counts,
)
def test_convolutions_are_exact(group, kernel, stride, a, b, seed, threads):
    def build(x, w):
        return F.convolution_2d(x, w, stride=stride, pad=kernel - 1, groups=group[1])

    check_exact(build, [(2, group[0] * group[1], 9, 11), (38, group[0], kernel, kernel)], (a, b), seed, threads)


@examples
@given(st.sampled_from([(40,), (7, 7), (3, 20), (5, 4, 7)]), st.booleans(), byte_types, seeds, thread_counts)
def test_taps_that_meet_only_padding_add_nothing(pixels, transposed, a, seed, threads):
    rng = np.random.default_rng(seed)
    kernel, stride, dilate, pad = (
        tuple(rng.choice(own, len(pixels)).tolist()) for own in ([2, 3], [1, 1, 2], [1, 1, 2], [0, 1, 1, 2])
    )
    pad = tuple(min(own, (taps - 1) * gap) or gap - 1 for own, taps, gap in zip(pad, kernel, dilate))

    def build(x, w):
        if transposed:
            return F.deconvolution_nd(x, F.swapaxes(w, 0, 1), pad=tuple(min(own, 1) for own in pad), dilate=dilate)
        return F.convolution_nd(x, w, stride=stride, pad=pad, dilate=dilate)

    check_exact(build, [(7, 20, *pixels), (70, 20, *kernel)], (a, "int8"), seed, threads)


@examples
@given(st.sampled_from([17, 64, 130, 300]), st.integers(16, 90), st.sampled_from([0, 1, 3]), seeds, thread_counts)
def test_activations_are_quantized_as_on_numpy_in_both_passes(channels, outputs, kernel, seed, threads):
    rng, pixels = np.random.default_rng(seed), (7, 6) if kernel else ()
    w = sg.parameter(rng.standard_normal((outputs + 16, channels, *[kernel] * len(pixels)), "f4"))
    x = sg.input("x", ("batch", channels, *pixels))
    y = F.convolution_2d(x, w, stride=2, pad=1) if kernel else F.linear(x, w)
    # The first product of a backward pass stays in floats.
    z = F.einsum("bc...,cd->bd...", y, np.eye(outputs + 16, dtype="f4")[::-1].copy())
    ours, oracle = (
        sg.compile([x], [y, sg.grad(z, x, F.sin(z * 0.01))], backend=backend, precision="int8", threads=threads)
        for backend in ("native", "numpy")
    )
    for batch in (7, 5, 1):
        data = rng.standard_normal((batch, channels, *pixels), "f4")
        # A value at a tie may round either way. The gradient is rounded after the weights' scales on one backend.
        for got, wanted, share in zip(ours(data), oracle(data), (0.004, 0.03)):
            np.testing.assert_allclose(got, wanted, atol=share * np.abs(wanted).max())
    assert [kernel.precision for kernel in ours.plan(batch=7).kernels].count("int8") == 2


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_quantizing_rounds_to_even_and_saturates(dtype):
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    data, x = (
        np.float32([*np.arange(-300, 300, 0.25), 5e6, -5e6, 2e7, -2e7, 3e38, -3e38, np.inf, -np.inf]),
        sg.input("x", ("n",)),
    )
    function = sg.compile([x], F.cast(F.clip(F.rint(x) + 3, low, high), dtype), backend="native")
    np.testing.assert_array_equal(function(data), np.clip(np.rint(data) + 3, low, high))
    assert "sg_saturate(v" in function.source(n=5)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize(("scale", "pad", "pools_bytes"), [(0.5, 1, True), (-0.5, 1, False), (0.5, 3, False)])
def test_pooling_takes_the_largest_byte_where_that_gives_the_largest_value(dtype, scale, pad, pools_bytes):
    data = draw(np.random.default_rng(0), (2, 19, 9, 12), dtype)
    x, scales = sg.input("x", data.shape, dtype), np.linspace(1, scale, 19, dtype="f4")[:, None, None]
    y = F.max_pooling_2d((F.cast(x, "float32") - 3) * scales, 3, 2, pad)
    ours, oracle = sg.compile([x], y, backend="native"), sg.compile([x], y, backend="numpy", optimize=False)
    np.testing.assert_array_equal(ours(data), oracle(data))
    assert (len(ours.plan().kernels) == 1) == pools_bytes


def test_a_zero_point_of_the_weights_costs_no_second_product():
    x, weight = sg.input("x", (50, 96), "uint8"), draw(np.random.default_rng(0), (200, 96), "uint8")
    y = F.linear(F.cast(x, "float32"), F.cast(weight, "float32") - 121)
    kernels = sg.compile([x], y, backend="native").plan().kernels
    assert [kernel.shape for kernel in kernels if kernel.precision] == [(50, 1), (50, 200)]
