"""Optimizers against the formulas of ``torch.optim``, written out in NumPy."""

import functools
from collections import defaultdict

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim
from tests.operators.cases import Draw
from tests.operators.checks import normal, run


def sgd(w, g, state, lr, momentum=0, weight_decay=0, nesterov=False):
    g = g + weight_decay * w
    state["v"] = momentum * state["v"] + g
    return w - lr * (g + momentum * state["v"] if nesterov else state["v"])


def adam(w, g, state, lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, amsgrad=False):
    g = g + weight_decay * w
    state["t"] += 1
    state["m"] = betas[0] * state["m"] + (1 - betas[0]) * g
    state["v"] = betas[1] * state["v"] + (1 - betas[1]) * g * g
    state["used"] = np.maximum(state["used"] * amsgrad, state["v"])
    m, v = state["m"] / (1 - betas[0] ** state["t"]), state["used"] / (1 - betas[1] ** state["t"])
    return w - lr * m / (np.sqrt(v) + eps)


def adamw(w, g, state, lr, weight_decay=0.01, **options):
    return adam(w * (1 - lr * weight_decay), g, state, lr, **options)


def rmsprop(w, g, state, lr, alpha=0.99, eps=1e-8, weight_decay=0, momentum=0, centered=False):
    g = g + weight_decay * w
    state["square"] = alpha * state["square"] + (1 - alpha) * g * g
    state["mean"] = alpha * state["mean"] + (1 - alpha) * g
    state["v"] = momentum * state["v"] + g / (np.sqrt(state["square"] - centered * state["mean"] ** 2) + eps)
    return w - lr * state["v"]


def adagrad(w, g, state, lr, lr_decay=0, weight_decay=0, initial_accumulator_value=0, eps=1e-10):
    g = g + weight_decay * w
    state["sum"] = state["sum"] + g * g
    state["t"] += 1
    return w - lr / (1 + (state["t"] - 1) * lr_decay) * g / (np.sqrt(initial_accumulator_value + state["sum"]) + eps)


def adadelta(w, g, state, lr, rho=0.9, eps=1e-6, weight_decay=0):
    g = g + weight_decay * w
    state["square"] = rho * state["square"] + (1 - rho) * g * g
    delta = np.sqrt(state["delta"] + eps) / np.sqrt(state["square"] + eps) * g
    state["delta"] = rho * state["delta"] + (1 - rho) * delta * delta
    return w - lr * delta


def moments(w, g, state, lr, betas=(0.9, 0.999), weight_decay=0, decoupled_weight_decay=False):
    w, g = (w * (1 - lr * weight_decay), g) if decoupled_weight_decay else (w, g + weight_decay * w)
    state["t"] += 1
    state["m"] = betas[0] * state["m"] + (1 - betas[0]) * g
    state["v"] = betas[1] * state["v"] + (1 - betas[1]) * g * g
    return w, g, state["t"], betas


def nadam(w, g, state, lr, eps=1e-8, momentum_decay=4e-3, **options):
    w, g, t, betas = moments(w, g, state, lr, **options)
    mu = betas[0] * (1 - 0.5 * 0.96 ** (np.arange(1, t + 2) * momentum_decay))
    direction = (1 - mu[-2]) * g / (1 - mu[:-1].prod()) + mu[-1] * state["m"] / (1 - mu.prod())
    return w - lr * direction / (np.sqrt(state["v"] / (1 - betas[1] ** t)) + eps)


def radam(w, g, state, lr, eps=1e-8, **options):
    w, g, t, betas = moments(w, g, state, lr, **options)
    most, m = 2 / (1 - betas[1]) - 1, state["m"] / (1 - betas[0] ** t)
    if (rho := most - 2 * t * betas[1] ** t / (1 - betas[1] ** t)) <= 5:
        return w - lr * m
    rectifier = np.sqrt((rho - 4) * (rho - 2) * most / ((most - 4) * (most - 2) * rho))
    return w - lr * m * rectifier * np.sqrt(1 - betas[1] ** t) / (np.sqrt(state["v"]) + eps)


def adamax(w, g, state, lr, eps=1e-8, **options):
    w, g, t, betas = moments(w, g, state, lr, **options)
    state["u"] = np.maximum(betas[1] * state["u"], abs(g) + eps)
    return w - lr / (1 - betas[0] ** t) * state["m"] / state["u"]


RULES = [
    (optim.NAdam, nadam, {}),
    (optim.NAdam, nadam, {"momentum_decay": 0.5, "weight_decay": 0.1, "decoupled_weight_decay": True}),
    (optim.RAdam, radam, {"betas": (0.9, 0.95), "weight_decay": 0.1}),
    (optim.Adamax, adamax, {"betas": (0.5, 0.8), "eps": 0.01, "weight_decay": 0.1}),
    (optim.Adadelta, adadelta, {}),
    (optim.Adadelta, adadelta, {"rho": 0.5, "eps": 0.1, "weight_decay": 0.1}),
    (optim.AdamW, adamw, {"betas": (0.9, 0.3), "amsgrad": True}),
    (optim.AMSGrad, functools.update_wrapper(functools.partial(adam, amsgrad=True), adam), {"betas": (0.9, 0.3)}),
    (optim.Adagrad, adagrad, {}),
    (optim.Adagrad, adagrad, {"lr_decay": 0.3, "weight_decay": 0.1, "initial_accumulator_value": 0.2, "eps": 0.1}),
    (optim.SGD, sgd, {}),
    (optim.SGD, sgd, {"momentum": 0.9, "weight_decay": 0.1}),
    (optim.SGD, sgd, {"momentum": 0.5, "nesterov": True}),
    (optim.Adam, adam, {}),
    (optim.Adam, adam, {"betas": (0, 0.5), "eps": 0.1, "weight_decay": 0.1}),
    (optim.AdamW, adamw, {}),
    (optim.RMSprop, rmsprop, {}),
    (optim.RMSprop, rmsprop, {"alpha": 0.9, "eps": 0.1, "weight_decay": 0.1, "momentum": 0.5, "centered": True}),
]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 4e-3), ("float32", 2e-6), ("float64", 1e-13)])
def test_formulas_with_a_changing_rate(backend, dtype, tolerance):
    draw, g = Draw(0), sg.input("g", (5,), dtype)
    weights = [sg.parameter(draw.normal(5).astype(dtype)) for _ in RULES]
    optimizers = [kind([w], 0.1, **options) for w, (kind, _, options) in zip(weights, RULES)]
    updates = {state: value for opt in optimizers for state, value in opt.apply([g]).items()}
    step, states = sg.compile([g], [], updates=updates, backend=backend), [defaultdict(int) for _ in RULES]
    plan = step.plan()
    for lr in (0.1, 0.1, 0.03, 0, 0.2, 0.1, 0.1):
        gradient, before = (draw.normal(5) * [1, 1, 1, 1e-4, 0]).astype(dtype), [w.value for w in weights]
        for opt in optimizers:
            opt.lr = lr
            assert opt.lr == lr
        step(gradient)
        for w, old, state, (_, rule, options) in zip(weights, before, states, RULES):
            expected = rule(old.astype(float), gradient.astype(float), state, lr, **options)
            assert_allclose(w.value, expected, rtol=tolerance, atol=tolerance, err_msg=f"{rule.__name__} {options}")
    assert step.plan() is plan


def test_parameter_that_joins_late_gets_its_own_bias_correction(backend):
    early, late = sg.parameter(np.ones(2)), sg.parameter(np.ones(2))
    opt = optim.AdamW([early, late], 0.1)
    losses = F.sum(early * early), F.sum(early * early + late * late)
    first, both = (sg.compile([], [], updates=opt.minimize(loss), backend=backend) for loss in losses)
    expected, states = {early: 1.0, late: 1.0}, defaultdict(lambda: defaultdict(int))
    for step in (first, first, first, both, first, both):
        step()
        for w in [early, late] if step is both else [early]:
            expected[w] = adamw(expected[w], 2 * expected[w], states[w], 0.1)
        assert_allclose([early.value[0], late.value[0]], list(expected.values()), rtol=1e-12)


def test_frozen_layers_stay_and_repeated_parameters_move_once():
    model, data = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 1)), np.ones((3, 2), np.float32)
    model[1].W.trainable = False
    before, x = model.state_dict(), sg.input("x", (3, 2))
    opt = optim.SGD((model[1].parameters() + model[2].parameters()) * 2, 0.5)
    sg.compile([x], [], updates=opt.minimize(F.sum(model(x))), backend="numpy")(data)
    after = model.state_dict()
    assert [name for name in before if not np.array_equal(before[name], after[name])] == ["1.b", "2.W", "2.b"]
    assert_array_equal(after["2.b"], [-1.5])


def test_centered_rmsprop_survives_a_steady_gradient(backend):
    """The spread of a gradient that never changes shrinks to nothing, and rounding must not make it negative."""
    w, gradient = sg.parameter(np.zeros(64, np.float32)), np.linspace(0.1, 3, 64, dtype=np.float32)
    loss = F.sum(w * gradient)
    step = sg.compile([], loss, updates=optim.RMSprop([w], 1e-3, 0.9, centered=True).minimize(loss), backend=backend)
    for _ in range(30):
        step()
    left = 0.9 ** np.arange(1, 31)
    early = -1e-3 * np.sum((left * (1 - left)) ** -0.5)
    assert_allclose(w.value, early, rtol=1e-3)
    for _ in range(270):
        step()
    assert np.isfinite(w.value).all() and (w.value < early).all()


def test_clipping_counts_a_shared_weight_once(backend):
    """A weight that two lists hold takes one step, so its gradient enters the joint norm once."""
    w = sg.parameter(np.zeros(2, np.float32))
    loss, sgd = F.sum(w * np.float32([3, 4])), optim.SGD([w, w], 1.0)
    updates = sgd.apply(optim.clip_by_global_norm(sg.grad(loss, sgd.params), 1.0))
    sg.compile([], loss, updates=updates, backend=backend)()
    assert_allclose(w.value, [-0.6, -0.8], rtol=1e-5)


def test_layer_used_twice_is_updated_once(backend):
    """A shared weight takes one step, along the sum of the gradients from all of its uses."""
    weight, data = normal(3, 3), normal(5, 3, seed=1)
    layer = nn.Linear(3, 3, nobias=True)
    layer.W.value = weight
    model = nn.Sequential(layer, layer)
    x = sg.input("x", (5, 3))
    loss = F.sum(model(x))
    updates = optim.SGD(model.parameters(), lr=0.1).minimize(loss)
    sg.compile([x], loss, updates=updates, backend=backend)(data)
    w, ones = weight.astype(np.float64), np.ones((5, 3))
    slope = ones.T @ (data @ w.T) + (ones @ w).T @ data
    assert_allclose(layer.W.value, w - 0.1 * slope, atol=1e-5)


def test_a_loss_that_is_not_one_number_is_refused():
    x, t, model = sg.input("x", ("batch", 4)), sg.input("t", ("batch",)), nn.Linear(4, 1)
    with pytest.raises(sg.ShapeError, match=r"shape \('batch', 'batch'\), expected one number"):
        optim.SGD(model.parameters()).minimize((model(x) - t) ** 2)


def test_apply_takes_a_dict_and_refuses_what_does_not_fit():
    a, b = sg.parameter([1.0, 2.0]), sg.parameter([3.0])
    opt = optim.SGD([a, b], 1)
    assert list(opt.apply(optim.clip_by_global_norm({b: b * 2}, 1))) == [b]
    for grads in ([a], [b, a], [None, None], a, [np.ones(2, int), None]):
        with pytest.raises(sg.Error, match="SGD.apply"):
            opt.apply(grads)


@pytest.mark.parametrize(
    ("scale", "limit", "factor"), [(1, 1, 1 / 13), (1, 20, 1), (1, np.inf, 1), (0, 1, 0), (1e25, 26, 2)]
)
def test_clipping(backend, scale, limit, factor):
    a, b = np.float32([3, 4]), np.float32([[12]])
    got = run(backend, lambda a, b: optim.clip_by_global_norm([a, None, b], limit), a * scale, b * scale)
    assert got[1] is None
    assert_allclose(got[0], a * factor, rtol=1e-6, strict=True)
    assert_allclose(got[2], b * factor, rtol=1e-6, strict=True)
