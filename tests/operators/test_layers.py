"""The layers of ``nn``, running statistics and dropout."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn
from tests.operators import models
from tests.operators.cases import Draw, listed
from tests.operators.checks import assert_close, normal, run


def window(ndim=2, stride=1, pad=0, dilate=1, groups=1, **rest):
    return {"stride": (stride,) * ndim, "pad": (pad,) * ndim, "dilate": (dilate,) * ndim, "groups": groups} | rest


LAYERS = {  # From the input size or None, with Chainer's order of arguments; x's shape; the weights; a model.
    "Linear": (
        lambda n: nn.Linear(n and 24, 5),
        (2, 4, 6),
        [(5, 24), (5,)],
        lambda x, w, b: x.reshape(2, 24) @ w.T + b,
    ),
    "Linear without bias": (lambda n: nn.Linear(n, 5, True), (2, 4), [(5, 4)], lambda x, w: x @ w.T),
    "Convolution2D": (
        lambda n: nn.Convolution2D(n, 6, (2, 3), 2, 1, dilate=2, groups=2),
        (2, 4, 6, 7),
        [(6, 2, 2, 3), (6,)],
        lambda *xs: models.convolution(*xs, **window(2, 2, 1, 2, 2), cover_all=False),
    ),
    "ConvolutionND": (
        lambda n: nn.ConvolutionND(1, n, 3, 3, 2, 0, True, None, None, True),
        (2, 4, 6),
        [(3, 4, 3)],
        lambda *xs: models.convolution(*xs, **window(1, 2), cover_all=True),
    ),
    "Deconvolution2D": (
        lambda n: nn.Deconvolution2D(n, 6, 3, 2, 1, False, (6, 4), groups=2),
        (2, 4, 3, 3),
        [(4, 3, 3, 3), (6,)],
        lambda *xs: models.deconvolution(*xs, **window(2, 2, 1, 1, 2), outsize=(6, 4)),
    ),
    "DeconvolutionND": (
        lambda n: nn.DeconvolutionND(3, n, 2, 2, dilate=2),
        (1, 4, 2, 2, 2),
        [(4, 2, 2, 2, 2), (2,)],
        lambda *xs: models.deconvolution(*xs, **window(3, dilate=2), outsize=None),
    ),
    "LocalConvolution2D": (
        lambda n: nn.LocalConvolution2D(n, 3, n and (5, 7), 3, 2),
        (2, 4, 5, 7),
        [(3, 2, 3, 4, 3, 3), (3, 2, 3)],
        lambda *xs: models.local_convolution(*xs, stride=(2, 2)),
    ),
    "SRU": (lambda n: nn.SRU(n, False), (2, 4, 3), [(12, 4), (8,)], lambda *xs: models.sru(*xs, use_tanh=False)),
    "BatchNormalization": (
        lambda n: nn.BatchNormalization(n, 0.5, 0.25),
        (2, 4, 3),
        [(4,)] * 4,
        lambda *xs: models.normalization(*xs, eps=0.25, axis=(0, 2)),
    ),
    "BatchNormalization over given axes": (
        lambda n: nn.BatchNormalization(n, axis=(0, 1), use_gamma=False, use_beta=False),
        (2, 3, 4),
        [(4,)] * 2,
        lambda x, mean, var: (x - mean) / np.sqrt(var + 2e-5),
    ),
    "LayerNormalization": (
        lambda n: nn.LayerNormalization(n),
        (2, 3, 4),
        [(4,)] * 2,
        lambda x, gamma, beta: gamma * (x - x.mean(2)[..., None]) / np.sqrt(x.var(2)[..., None] + 1e-6) + beta,
    ),
}


@pytest.mark.parametrize(("size", "dtype"), [(4, "float32"), (None, "float32"), (4, "float64"), (None, "float16")])
@pytest.mark.parametrize("name", LAYERS)
def test_layer_computes_its_formula(name, size, dtype):
    make, shape, weight_shapes, model = LAYERS[name]
    layer, draw, x = make(size), Draw(0), sg.input("x", ("batch", *shape[1:]), dtype)
    if size is None:
        with pytest.raises(sg.Error, match=type(layer).__name__):
            layer.parameters()
    function = sg.compile([x], listed(layer(x)), backend="numpy")
    weights = [variable for _, variable in layer.named_variables()]
    assert [w.shape for w in weights] == weight_shapes
    assert set(layer.state_dict()) <= {"W", "b", "gamma", "beta", "avg_mean", "avg_var"}
    for w in weights:
        w.value = draw.positive(*w.shape).astype(np.float16) / 4
    data = draw.normal(*shape).astype(dtype)
    expected = model(data.astype(float), *(w.value.astype(float) for w in weights))
    for got, right in zip(function(data), listed(expected), strict=True):
        assert_close(got, right, dtype)


def test_short_forms_infer_the_input_size():
    x = sg.input("x", ("batch", 3, 8, 8))
    assert nn.Convolution2D(5, 3)(x).shape == ("batch", 5, 6, 6)
    assert nn.Deconvolution2D(5, 3, stride=2)(x).shape == ("batch", 5, 17, 17)
    assert nn.Linear(5)(x, n_batch_axes=3).shape == ("batch", 3, 8, 5)


def test_refused_first_call_leaves_the_size_open():
    layer = nn.Linear(None, 2)
    for shape in [(4,), (4, "width")]:
        with pytest.raises(sg.ShapeError, match="Linear"):
            layer(sg.input("x", shape))
    assert layer(sg.input("x", (4, 3))).shape == (4, 2)


def test_embedding_ignores_its_label():
    table = np.arange(6.0).reshape(3, 2)
    assert_array_equal(run("numpy", nn.EmbedID(3, 2, table, -1), [[2, -1]]), [[[4, 5], [0, 0]]])


def test_the_last_layer_is_found_behind_a_softmax():
    model = nn.Sequential(nn.Linear(3, 4), F.tanh, nn.Linear(4, 2), F.softmax)
    x, rows = sg.input("x", ("batch", 3)), normal(5, 3)
    last = nn.find_last_layer(x, model(x))
    assert last.variables == {model[2].W, model[2].b}
    expected = np.tanh(rows @ model[0].W.value.T + model[0].b.value)
    assert_allclose(sg.compile([x], last.features, backend="numpy")(rows), expected, atol=1e-6)
    with pytest.raises(sg.ShapeError, match="not found"):
        nn.find_last_layer(x, F.tanh(x))


def test_initial_weights():
    given = np.ones((2, 3), np.float32)
    for initial in (1, given, given.tolist(), lambda w: w.fill(1), np.ones_like):
        layer = nn.Linear(3, 2, initialW=initial, initial_bias=2)
        assert_array_equal(layer.W.value, given, strict=True)
        assert_array_equal(layer.b.value, [2, 2])
    sg.seed(1)
    first, second = nn.Convolution2D(16, 64, 5), nn.Convolution2D(16, 64, 5)
    sg.seed(1)
    assert_array_equal(nn.Convolution2D(16, 64, 5).W.value, first.W.value)
    assert not np.array_equal(first.W.value, second.W.value)
    assert first.W.value.std() == pytest.approx(1 / 20, rel=0.03) and not first.b.value.any()


def test_running_statistics(backend):
    layer, draw = nn.BatchNormalization(3, decay=0.8, dtype="float64"), Draw(0)
    x = sg.input("x", ("batch", 3, "length"), "float64")
    train, infer = (sg.compile([x], layer(x, train=flag), backend=backend) for flag in (True, False))
    mean, var = np.zeros(3), np.ones(3)
    for shape in [(4, 3, 5), (4, 3, 5), (1, 3, 1)]:
        data = draw.normal(*shape) * 2 + 1
        train(data)
        mean = 0.8 * mean + 0.2 * data.mean((0, 2))
        var = 0.8 * var + 0.2 * data.var((0, 2), ddof=data.size > 3)
        assert_allclose(infer(data), (data - mean[:, None]) / np.sqrt(var[:, None] + 2e-5))
        assert_allclose([layer.avg_mean.value, layer.avg_var.value], [mean, var])
    assert [name for name, _ in layer.named_parameters()] == ["gamma", "beta"]


def test_running_statistics_follow_each_use_even_with_only_a_gradient_as_output(backend):
    mean, data = sg.state(np.zeros(2)), np.array([[1.0, 2.0], [3.0, 6.0]])

    def build(x):
        first, second = (F.batch_normalization(h, [1, 1], [0, 0], running_mean=mean, decay=0.5) for h in (x, x * 10))
        return sg.grad(first * second, x)

    run(backend, build, data)
    assert_allclose(mean.value, data.mean(0) * (0.25 + 5))


def test_dropout_draws_the_same_masks_as_the_reference(backend):
    sg.seed(3)
    x, ratios = sg.input("x", ("batch", 250)), (0, 0.1, 0.75)
    ys = [F.dropout(x, ratio) for ratio in ratios]
    outputs = [ys, [sg.grad(y, x) for y in ys]]
    function, reference = (
        sg.compile([x], outputs, backend=backend),
        sg.compile([x], outputs, backend="numpy", optimize=False),
    )
    data, masks = np.full((200, 250), 2, np.float32), []
    for _ in range(2):
        results, slopes = function(data)
        assert_array_equal(results, reference(data)[0])
        assert_array_equal(np.multiply(slopes, 2), results)
        for y, ratio in zip(results, ratios):
            assert np.mean(y == 0) == pytest.approx(ratio, abs=0.01)
            assert_allclose(y[y != 0], 2 / (1 - ratio), rtol=1e-6)
            masks += [y.ravel() == 0] * (ratio > 0)
    assert_allclose(np.corrcoef(masks), np.eye(4), atol=0.02)


def test_dropout_masks(backend):
    """Each use of dropout draws its own mask at each call, and its gradient uses that same mask."""
    sg.seed(0)
    x = sg.input("x", (64, 96))
    h, drop = x.T, nn.Dropout(0.5)
    first, second = drop(h, train=True), drop(h, train=True)
    f = sg.compile([x], [first, second, sg.grad(F.sum(first), x)], backend=backend)
    ones = np.ones((64, 96), np.float32)
    a, b, slope = f(ones)
    assert set(np.unique(a)) == {0, 2}
    assert_array_equal(slope, a.T)
    later = f(ones)[0]
    for one, other in [(a, 0), (a, b), (a, later), (b, later), (a[:, 1:], a[:, :-1])]:
        assert 0.45 < np.mean(one == other) < 0.55


def test_dropout_layer_is_off_unless_training():
    model, data = nn.Sequential(nn.Dropout(0.5)), np.ones(100, np.float16)
    assert_array_equal(run("numpy", model, data), data)
    assert set(run("numpy", lambda x: model(x, train=True), data)) == {0, 2}
