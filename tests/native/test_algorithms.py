"""Every algorithm and blocking that the cost models can pick, against the float64 reference.

The cost models would send small shapes to one algorithm, so these tests choose among the candidates at random.
STATICGRAPH_TEST_EXAMPLES sets the number of shapes for a longer run.
"""

import math
import os
import random

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import staticgraph as sg
import staticgraph.functions as F
from staticgraph.backends.native import cpu, matmul_design
from staticgraph.backends.native.convolution import design, forward, gradient, gradient_design

EXAMPLES = int(os.environ.get("STATICGRAPH_TEST_EXAMPLES", "8"))
TOLERANCE = 5e-5


def compare(build, shapes, seed, threads):
    """The result and all gradients of `build`, and a sum over all axes but 1, which fuses into its epilogue."""
    rng = np.random.default_rng(seed)
    arrays, results = [rng.standard_normal(shape).astype("f4") for shape in shapes], []
    for dtype, options in (
        ("f8", {"backend": "numpy", "optimize": False}),
        ("f4", {"backend": "native", "threads": threads}),
    ):
        inputs = [sg.input(f"x{k}", shape, dtype) for k, shape in enumerate(shapes)]
        y = build(*inputs)
        gy = sg.input("gy", y.shape, dtype)
        if len(arrays) == len(shapes):
            arrays.append(rng.standard_normal(y.shape).astype("f4"))
        energy = F.sum(y * y, tuple(axis for axis in range(y.ndim) if axis != 1))
        function = sg.compile([*inputs, gy], [y, energy, *sg.grad(y, inputs, gy)], **options)
        function._plans.sizes_vary = seed % 2  # As after a function's second size.
        results.append(function(*arrays))
    for want, got in zip(*results):
        np.testing.assert_allclose(got, want, rtol=0, atol=TOLERANCE * max(0.125, np.abs(want).max()))


def compare_forced(wanted, build, shapes, seed, threads):
    chosen, dice = {}, random.Random(seed)

    def picker(module):
        def pick(problem, *_):
            if (module, problem) not in chosen:
                designs = [candidate for candidate, _ in module.candidates(problem)]
                chosen[module, problem] = dice.choice([d for d in designs if wanted(d)] or designs)
            return chosen[module, problem]

        return pick

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(forward, "choose", picker(design))
        patch.setattr(gradient, "choose", picker(gradient_design))
        patch.setattr(cpu, "PARALLEL_CYCLES", 1)
        compare(build, shapes, seed, threads)
    assume(any(map(wanted, chosen.values())))


def tuples(ndim, low, high):
    return st.tuples(*[st.integers(low, high)] * ndim)


seeds, thread_counts = st.integers(0, 2**31), st.integers(1, 3)


@st.composite
def windows(draw, groups, channels):
    ndim = draw(st.integers(1, 3))
    kernel, stride, pad, dilate = (draw(tuples(ndim, *ends)) for ends in ((1, 4), (1, 3), (0, 3), (1, 2)))
    extra, count = draw(tuples(ndim, 0, (40, 14, 5)[ndim - 1])), draw(groups)
    size = [max(1, r * (k - 1) + 1 - 2 * p) + e for k, p, r, e in zip(kernel, pad, dilate, extra)]
    inputs, outputs = draw(channels), draw(channels)
    options = {"stride": stride, "pad": pad, "dilate": dilate, "groups": count, "cover_all": draw(st.booleans())}
    return [(draw(st.integers(1, 3)), inputs * count, *size), (outputs * count, inputs, *kernel)], options


@settings(max_examples=EXAMPLES)
@given(windows(st.integers(1, 2), st.sampled_from([1, 3, 8, 17, 40, 70])), seeds, thread_counts)
def test_direct(case, seed, threads):
    shapes, options = case
    compare_forced(
        lambda d: not d.winograd and not d.lanewise,
        lambda x, w: F.convolution_nd(F.relu(x), w, **options),
        shapes,
        seed,
        threads,
    )


@settings(max_examples=EXAMPLES)
@given(windows(st.sampled_from([2, 7, 16, 37, 70]), st.sampled_from([1, 1, 2, 3, 4])), seeds, thread_counts)
def test_narrow_groups(case, seed, threads):
    shapes, options = case
    compare_forced(lambda d: d.lanewise, lambda x, w: F.convolution_nd(F.relu(x), w, **options), shapes, seed, threads)


KERNELS = [(3, 3), (3, 3), (5, 5), (3, 3, 3), (3,), (7,), (1, 3), (3, 5), (2, 4), (7, 7), (5, 1, 3)]


@settings(max_examples=2 * EXAMPLES)
@given(st.sampled_from(KERNELS), st.data(), seeds, thread_counts)
def test_winograd(kernel, data, seed, threads):
    dilate = data.draw(st.tuples(*[st.sampled_from([1, 1, 2, 3, 7][: 6 - len(kernel)])] * len(kernel)))
    extra = data.draw(tuples(len(kernel), 2, (50, 15, 6)[len(kernel) - 1]))
    size = [(k + 1) * d + e - 1 for k, d, e in zip(kernel, dilate, extra)]
    inputs, outputs = data.draw(st.tuples(*[st.sampled_from([4, 9, 16, 35, 72, 140][: 8 - len(kernel)])] * 2))
    pad, groups = data.draw(tuples(len(kernel), 0, 3)), data.draw(st.integers(1, 2))
    shapes = [(data.draw(st.integers(1, 3)), inputs * groups, *size), (outputs * groups, inputs, *kernel)]
    compare_forced(
        lambda d: d.winograd,
        lambda x, w: F.convolution_nd(F.relu(x), w, pad=pad, groups=groups, dilate=dilate),
        shapes,
        seed,
        threads,
    )


sides = st.sampled_from([1, 2, 5, 7, 13, 16, 33, 100, 197, 300, 530])


@settings(max_examples=2 * EXAMPLES)
@given(sides, sides, sides, st.sampled_from([(), (3,), (2, 1)]), st.booleans(), st.booleans(), seeds, thread_counts)
def test_matmul(rows, depth, columns, stack, transa, transb, seed, threads):
    shapes = [
        (*stack, *(rows, depth)[:: -1 if transa else 1]),
        (*stack[-1:], *(depth, columns)[:: -1 if transb else 1]),
    ]
    compare(lambda a, b: F.matmul(a, b, transa, transb), shapes, seed, threads)


@pytest.mark.parametrize("split", [False, True])
@settings(max_examples=EXAMPLES)
@given(sides, st.sampled_from([3, 300, 530, 1400]), sides, st.booleans(), st.booleans(), st.booleans(), seeds)
def test_any_blocks_of_a_matmul(split, rows, depth, columns, transa, transb, copied, seed):
    def pick(product):
        blocks = list(matmul_design._candidates(product._replace(threads=8)))
        blocks = [block for block in blocks if block.splits == 1 or product.threads > 1]
        return random.Random(seed).choice([block for block in blocks if (block.splits > 1) == split] or blocks)

    shapes = [(rows, depth)[:: -1 if transa else 1], (depth, columns)[:: -1 if transb else 1]]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matmul_design, "best_block", pick)
        patch.setattr(matmul_design, "_packs_a", lambda *_: copied)
        compare(lambda a, b: F.matmul(a, b, transa, transb), shapes, seed, 8)


@settings(max_examples=EXAMPLES)
@given(st.integers(7, 150), st.integers(5, 90), st.integers(128, 400), st.integers(1, 3), seeds, thread_counts)
def test_a_transposed_operand_that_is_packed_a_k_block_ahead(rows, depth, columns, stack, seed, threads):
    """The copy has to serve the k block that it was made for, and no other."""
    dice = random.Random(seed)
    block = matmul_design.Block(dice.choice([30, 60]), dice.choice([8, 20, 128]), dice.choice([128, 144]), seed % 3 > 0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matmul_design, "best_block", lambda _: block)
        patch.setattr(matmul_design, "_packs_a", lambda *_: True)
        shapes = [(stack, depth, rows), (stack, depth, columns)]
        compare(lambda a, b: F.matmul(a, b, transa=True), shapes, seed, threads)


@settings(max_examples=EXAMPLES)
@given(st.integers(40, 400), st.integers(65, 200), st.integers(2, 5), seeds)
def test_bands_of_uneven_height_take_each_block_once(rows, columns, bands, seed):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matmul_design, "best_block", lambda _: matmul_design.Block(30, 64, 64, seed % 3 > 0))
        patch.setattr(matmul_design, "count_bands", lambda product, _: min(bands, -(-product.rows // 30)))
        patch.setattr(cpu, "PARALLEL_CYCLES", 1)
        compare(F.matmul, [(rows, 70), (70, columns)], seed, bands)


@settings(max_examples=EXAMPLES)
@given(st.permutations([2, 13, 70]), st.sampled_from([3, 75, 256]), st.permutations(range(4)), seeds, thread_counts)
def test_transposed_operands_in_strips(outer, last, axes, seed, threads):
    shape = (*outer, last)
    compare(lambda a, b: F.transpose(a, axes) * b, [shape, tuple(shape[axis] for axis in axes)], seed, threads)


def test_long_products_do_not_drift():
    x = sg.input("x", (2, 1, 1500, 1000))
    w = sg.parameter(np.ones((1, 1, 1, 1), "f4"))
    flat = F.reshape(x, (-1,))
    outputs = [flat @ flat, sg.grad(F.convolution_2d(x, w), w, x)]
    for total in sg.compile([x], outputs, backend="native", threads=1)(np.full(x.shape, 0.3, "f4")):
        np.testing.assert_allclose(total, 3e6 * 0.09, rtol=1e-4)


@pytest.mark.parametrize(("variable", "option"), [("0", None), ("1", False)])
def test_winograd_can_be_turned_off(monkeypatch, variable, option):
    """Without it, sums of small integers are exact."""
    monkeypatch.setenv("STATICGRAPH_WINOGRAD", variable)
    image = np.ones((2, 32, 24, 24), "f4")
    x = sg.input("x", image.shape)
    result = F.convolution_2d(x, np.ones((32, 32, 3, 3), "f4"), pad=1)
    direct, fast = (sg.compile([x], result, backend="native", winograd=choice) for choice in (option, True))
    taps = np.array([2, *[3] * 22, 2])
    assert (direct(image) == 32 * np.outer(taps, taps)).all()
    assert fast.source() != direct.source()


@pytest.mark.parametrize(("shape", "batch_axes", "outputs"), [((1, 700), 1, 45), ((3, 5, 4, 9), 2, 300)])
def test_weights_that_are_packed_once(shape, batch_axes, outputs):
    rng = np.random.default_rng(0)
    data = rng.standard_normal(shape, "f4")
    rows = data.reshape(*shape[:batch_axes], -1).astype("f8")
    x, w = sg.input("x", shape), sg.parameter(np.zeros((outputs, rows.shape[-1]), "f4"))
    function = sg.compile([x], F.linear(x, w, n_batch_axes=batch_axes), backend="native")
    assert [kernel.ops for kernel in function.plan().kernels if kernel.phase != "setup"] == [("matmul",)]
    assert function.plan().kernels[0].phase == "setup"
    for _ in range(2):
        w.value = rng.standard_normal(w.shape)
        np.testing.assert_allclose(function(data), rows @ w.value.T, atol=2e-4)


@pytest.mark.parametrize(("inputs", "outputs"), [(27, 16), (9, 75)])
def test_large_images_with_channels_first(inputs, outputs):
    """They are loaded and stored in strips of channels, with the sums of the epilogue."""

    def build(x, w, residual):
        y = F.convolution_2d(F.relu(x), w, pad=1) * residual
        return y + F.mean(y, (0, 2, 3), keepdims=True)

    compare(build, [(4, inputs, 32, 32), (outputs, inputs, 3, 3), (4, outputs, 32, 32)], 0, 2)


@pytest.mark.parametrize("factor", [(2, 2), (1, 3)])
def test_an_upsampled_image_is_written_once_into_its_concatenation(factor):
    def build(x, skip, w):
        low, high = (F.convolution_2d(image, w, pad=1) for image in (x, skip))
        joined = F.concat([F.unpooling_2d(low, factor, cover_all=False), high])
        return F.convolution_2d(F.group_normalization(joined, 4), F.concat([w, w]), pad=1)

    shapes = [(2, 6, 5, 7), (2, 6, 5 * factor[0], 7 * factor[1]), (6, 6, 3, 3)]
    compare(build, shapes, 0, 2)
    inputs = [sg.input(f"x{k}", shape) for k, shape in enumerate(shapes)]
    kernels = sg.compile(inputs, F.sum(build(*inputs)), backend="native").plan().kernels
    assert sum(kernel.ops == ("copy",) and math.prod(kernel.shape) == math.prod(shapes[1]) for kernel in kernels) == 1
