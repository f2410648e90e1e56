"""What the plans of typical graphs look like."""

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim
from tests.passes.models import batch, residual_network, running, training_step

HEAVY = {"convolution", "deconvolution", "filter_gradient", "matmul"}


def kernels_of(inputs, outputs, backend, **options):
    return running(sg.compile(inputs, outputs, backend=backend, **options).plan())


def ones(*shape):
    return sg.parameter(np.ones(shape, "float32"))


def test_an_elementwise_chain_over_views_and_broadcasts_is_one_kernel(backend):
    x, y = sg.input("x", (6, 10)), sg.input("y", (5, 6))
    (kernel,) = kernels_of([x, y], F.tanh(x[:, ::2] * y.T + ones(5)) / F.flip(y, 0).T, backend)
    assert kernel.ops[:4] == ("multiply", "add", "tanh", "divide")


def test_producers_and_sibling_reductions_share_a_kernel(backend):
    x = sg.input("x", (40, 30))
    (kernel,) = kernels_of([x], [F.sum(F.exp(x), 0), F.max(x, 0), F.sum(x * x, 0)], backend)
    assert sorted(kernel.ops) == ["exp", "max", "multiply", "sum", "sum"]


def test_constants_fold_and_repeats_are_computed_once(backend):
    x = sg.input("x", (4,))
    F.log(x)
    scale = F.sqrt(sg.constant(np.float32([1, 4, 9, 16])))
    (kernel,) = sg.compile([x], F.exp(x) * scale + F.exp(x), backend=backend).plan().kernels
    assert kernel.ops == ("exp", "multiply", "add")


def test_rewrites_keep_nan_infinity_and_signed_zero(backend):
    x, values = sg.input("x", (5,)), np.float32([np.nan, np.inf, -np.inf, -0.0, 0.0])
    rules = [lambda v: v + 0, lambda v: v - 0, lambda v: v * 0, lambda v: v * 1, lambda v: v - v, lambda v: 0 - v]
    for got, rule in zip(sg.compile([x], [rule(x) for rule in rules], backend=backend)(values), rules):
        with np.errstate(invalid="ignore"):
            expected = rule(values)
        np.testing.assert_array_equal(got, expected)
        np.testing.assert_array_equal(np.signbit(got[3:]), np.signbit(expected[3:]))


def test_parts_are_written_straight_into_a_concatenation(backend):
    x = sg.input("x", (8, 4))
    kernels = kernels_of([x], F.concat([F.exp(x), F.tanh(x)], 1), backend)
    assert [kernel.ops for kernel in kernels] == [("exp", "tanh")]


def test_each_weight_is_updated_in_one_pass(backend):
    x, w = sg.input("x", (8, 300)), ones(300, 200)
    function = sg.compile([x], [], updates=optim.Adam([w]).minimize(F.sum(F.tanh(x @ w))), backend=backend)
    homes = [[a.buffer.home for a in kernel.writes.values()] for kernel in function.plan().program.kernels]
    (updated,) = [found for found in homes if any(home is not None and home.shape == w.shape for home in found)]
    assert len(updated) == 3 and None not in updated


def test_bias_activation_and_residual_are_epilogues():
    x, rows = sg.input("x", (4, 16, 12, 12)), sg.input("rows", (32, 64))
    image = F.relu(F.convolution_2d(x, ones(16, 16, 3, 3), ones(16), pad=1) + x)
    kernels = kernels_of([x, rows], [image, F.relu(F.linear(rows, ones(48, 64), ones(48)))], "native")
    assert {kernel.ops for kernel in kernels if "relu" in kernel.ops} == {
        ("convolution", "add", "add", "relu", "copy"),  # The result goes back to row-major order on the way.
        ("matmul", "add", "relu"),
    }


@pytest.mark.parametrize("target", ["native", "fusing"])
def test_batch_norm_sums_need_no_pass_of_their_own(target):
    kernels = running(training_step(residual_network(), target).plan(batch=8))
    wide = [kernel for kernel in kernels if kernel.shape == (8, 16, 16, 16) and kernel.phase == "forward"]
    assert sum("convolution" in kernel.ops and kernel.ops.count("sum") == 2 for kernel in wide) == 6
    # What remains is each block's join, and no change of layout.
    assert len([kernel for kernel in wide if HEAVY.isdisjoint(kernel.ops)]) == 3
    assert not any("copy" in kernel.ops for kernel in kernels if np.prod(kernel.shape) >= 8 * 16**3)


def test_channels_are_last_between_convolutions():
    kernels = training_step(residual_network(), "native").plan(batch=8).program.kernels
    images = [access for kernel in kernels for access in kernel.writes.values() if access.shape == (8, 16, 16, 16)]
    assert {access.strides for access in images} == {(16**3, 1, 16**2, 16)}


def test_inference_folds_batch_norm_and_follows_new_weights(backend):
    sg.seed(0)
    convolution, norm = nn.Convolution2D(3, 16, 3, pad=1), nn.BatchNormalization(16)
    x, (images, _) = sg.input("x", (2, 3, 16, 16)), batch(2)
    y = F.relu(norm(convolution(x)))
    function, oracle = sg.compile([x], y, backend=backend), sg.compile([x], y, backend="numpy", optimize=False)
    each_call = [op for kernel in running(function.plan()) for op in kernel.ops if op != "copy"]
    assert each_call == ["convolution", "add", "relu"]
    grow = sg.compile([], [], updates={norm.avg_var: norm.avg_var * 3}, backend=backend)

    def assign(variable):
        return lambda: setattr(variable, "value", variable.value * -0.5 + 0.25)

    for change in (lambda: None, lambda: None, assign(convolution.W), assign(convolution.b), assign(norm.gamma), grow):
        change()
        np.testing.assert_allclose(function(images), oracle(images), atol=1e-4)


def test_hoisted_values_survive_another_plan_in_the_same_arena(backend):
    x, w = sg.input("x", ("n", 4)), sg.parameter(np.float32([1, 2, 3, 4]))
    function = sg.compile([x], x * F.exp(w), backend=backend)
    assert function.plan(n=50).kernels[0].phase == "setup"
    for count in (50, 1, 50, 50, 1):
        np.testing.assert_allclose(function(np.ones((count, 4), "float32"))[-1], np.exp([1, 2, 3, 4]), rtol=1e-6)


@pytest.mark.parametrize("batch", [1, 3])
def test_a_gated_layer_ends_in_the_epilogue_of_a_product(batch):
    x = sg.input("x", (batch, 40, 64))
    kernels = kernels_of([x], F.silu(x @ ones(64, 96)) * (x @ ones(64, 96)), "native")
    assert len(kernels) == 2 and all("matmul" in kernel.ops for kernel in kernels)
