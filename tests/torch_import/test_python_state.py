"""What a model keeps from call to call, and what its Python reads that changes between calls."""

import dataclasses
import functools
import random
import sys
import textwrap
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import staticgraph as sg
from tests.torch_import.twins import Fit, Net, mean_square, trains_as_eager

PENALTY = 1.0


def assigns_a_buffer(net, x):
    net.mean = 0.9 * net.mean + 0.1 * net.a(x).detach().mean(0)
    return net.a(x) - net.mean


def averages_through_data(net, x):
    net.mean.data = 0.5 * net.mean + x.mean(0)
    return net.a(x - net.mean)


def limits_a_weight(net, x):
    net.a.weight.data = torch.renorm(net.a.weight.data, 2, 0, 0.25)
    return net.a(x)


def counts_its_calls(net, x):
    net.calls += 1
    return net.a(x) * min(1, net.calls / 4)


@pytest.mark.parametrize("formula", [assigns_a_buffer, averages_through_data, limits_a_weight, counts_its_calls])
def test_what_forward_changes_is_kept(formula, form):
    trains_as_eager(lambda: Fit(Net(formula, mean=nn.Buffer(torch.zeros(4)), calls=0)), form)


@pytest.mark.parametrize("start", [lambda: torch.zeros(5, 4), lambda: None, int], ids=["zeros", "none", "number"])
def test_a_hidden_state_in_an_attribute(start, form):
    def forward(net, x):
        h = torch.tanh(net.a(x) + (0 if net.h is None else net.h))
        net.h = h.detach()
        return h

    trains_as_eager(lambda: Fit(Net(forward, h=start())), form)


def test_a_hidden_state_in_a_closure(form):
    def make():
        kept = {"h": torch.zeros(5, 4)}

        def loss(model, x):
            h = torch.tanh(model(x) + kept["h"])
            kept["h"] = h.detach()
            return h.square().mean()

        return Fit(nn.Linear(4, 4), loss, held=kept)

    trains_as_eager(make, form)


def test_spectral_norm_that_sees_two_batches_iterates_twice(form):
    def loss(critic, x):
        return torch.relu(1 - critic(x)).mean() + torch.relu(1 + critic(x.exp())).mean()

    trains_as_eager(lambda: Fit(nn.utils.spectral_norm(nn.Linear(4, 4)), loss), form)


def test_a_list_that_the_loss_appends_to_gets_numbers(form):
    def make():
        def loss(model, x):
            seen.append((result := mean_square(model, x)).item())
            return result

        return Fit(nn.Linear(4, 4), loss, held=(seen := []))

    trains_as_eager(make, form)


@pytest.mark.parametrize("kind", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_generator_of_the_users_own_is_refused(kind, form):
    rng = kind(0)
    with pytest.raises(sg.ArgumentError, match="test_python_state.py"):
        trains_as_eager(lambda: Fit(nn.Linear(4, 4), lambda model, x: mean_square(model, x * rng.random())), form)


def test_a_global_inside_a_generator_expression(form):
    def loss(model, x):
        return mean_square(model, x) + sum(PENALTY * p.square().sum() for p in model.parameters())

    def make():
        globals()["PENALTY"] = 1.0
        return Fit(nn.Linear(4, 4), loss, between=lambda call: globals().update(PENALTY=PENALTY / 10))

    trains_as_eager(make, form)


@pytest.mark.parametrize("name", ["user", "__main__"])
def test_a_global_of_code_that_belongs_to_no_module(name, form):
    source = """
        class Tempered(nn.Linear):
            def forward(self, x):
                return super().forward(x) / TEMPERATURE
    """

    def make():
        exec(textwrap.dedent(source), scope := {"__name__": name, "nn": nn, "TEMPERATURE": 1.0})
        return Fit(scope["Tempered"](4, 3), between=lambda call: scope.update(TEMPERATURE=0.5))

    trains_as_eager(make, form)


def test_a_global_of_a_module_that_has_replaced_another(monkeypatch):
    for scale in (2, 3):
        monkeypatch.setitem(sys.modules, "settings", module := types.ModuleType("settings"))
        exec(f"SCALE = {scale}\ndef scaled(x): return x * SCALE", vars(module))
        assert sg.compile_torch(module.scaled, backend="numpy")(torch.ones(1)).item() == scale


@dataclasses.dataclass(slots=True)
class Slotted:
    k: float = 1.0


@pytest.mark.parametrize("holder", [Slotted, lambda: types.ModuleType("settings"), types.SimpleNamespace])
def test_a_setting_that_a_method_reaches(holder, form):
    class Trainer:
        def __init__(self):
            self.config = types.SimpleNamespace(loss=holder())
            self.config.loss.k = 1.0

        def loss(self, model, x):
            return mean_square(model, x) * self.config.loss.k

        def change(self, call):
            self.config.loss.k /= 2

    trains_as_eager(lambda: Fit(nn.Linear(4, 4), (trainer := Trainer()).loss, between=trainer.change), form)


def test_a_set_in_an_attribute_gains_a_member(form):
    def make():
        net = Net(lambda net, x: net.b(x if "a" in net.skipped else net.a(x)), skipped=set())
        return Fit(net, between=lambda call: net.skipped.add("a"))

    trains_as_eager(make, form)


@pytest.mark.parametrize("read", [float, lambda heat: heat.item()], ids=["float", "item"])
def test_a_number_that_is_read_from_a_tensor_follows_it(read, form):
    def make():
        net = Net(lambda net, x: net.a(x) / read(net.heat), heat=torch.tensor(1.0))
        return Fit(net, between=lambda call: net.heat.add_(1))

    trains_as_eager(make, form)


@pytest.mark.parametrize("entry", ["compile_torch", "from_torch"])
def test_the_model_keeps_the_dict_that_it_was_given(entry):
    settings, x = {"k": 1.0}, torch.ones(5, 4)
    model = Net(lambda net, x: net.a(x) * net.settings["k"], settings=settings)
    sg.from_torch(model, x) if entry == "from_torch" else sg.compile_torch(model, None, mean_square, backend="numpy")(x)
    assert model.settings is settings


def test_a_cached_tensor_is_the_one_that_eager_code_gets():
    @functools.cache
    def mask(size):
        return torch.rand(size, size).tril()

    model, x = Net(lambda net, x: net.a(x) @ mask(4)), torch.randn(6, 4)
    got = sg.compile_torch(model, None, lambda model, x: model(x), backend="numpy")(x)
    assert type(model(x)) is torch.Tensor
    torch.testing.assert_close(got, model(x))


def test_a_lazy_layer_gets_its_weights(form):
    model, x = nn.LazyLinear(3), torch.ones(5, 4)
    step = sg.compile_torch(model, None, mean_square) if form == "short" else sg.compile_torch(model)
    torch.testing.assert_close(step(x).detach(), (mean_square(model, x) if form == "short" else model(x)).detach())


@pytest.mark.parametrize("how", ["global hook", "own hook", "instance", "wraps"])
def test_code_around_the_optimizers_step(how, form, request):
    def clip(optimizer, *rest):
        optimizer.param_groups[0]["params"][0].data.clamp_(-0.1, 0.1)

    class Clipping(torch.optim.SGD):
        @functools.wraps(torch.optim.SGD.step)
        def step(self, closure=None):
            super().step()
            self.steps = getattr(self, "steps", 0) + 1
            self.param_groups[0]["steps"] = self.steps
            clip(self)

    def make():
        model = nn.Linear(4, 4)
        optimizer = (Clipping if how == "wraps" else torch.optim.SGD)(model.parameters(), 0.1)
        if how == "own hook":
            optimizer.register_step_post_hook(clip)
        if how == "instance":
            plain = optimizer.step
            optimizer.step = lambda: (plain(), clip(optimizer))
        return Fit(model, optimizer=optimizer)

    if how == "global hook":
        request.addfinalizer(register_optimizer_step_post_hook(clip).remove)
    trains_as_eager(make, form)


@pytest.mark.parametrize("note", [{"alpha": "head"}, {"momentum": None}, {"beta1": 0.1}], ids=str)
def test_keys_of_a_group_that_adam_does_not_read(note, form):
    def make():
        model = nn.Linear(4, 4)
        return Fit(model, optimizer=torch.optim.Adam([{"params": model.parameters(), **note}], 0.1))

    trains_as_eager(make, form)


def test_a_rate_that_is_a_tensor_and_a_group_that_joins_late(form):
    def make():
        net = Net()
        optimizer = torch.optim.Adam(net.a.parameters(), torch.tensor(0.1))

        def between(call):
            optimizer.param_groups[0]["lr"].mul_(0.5)
            net.zero_grad()
            if not call:
                optimizer.add_param_group({"params": net.b.parameters(), "lr": 0.2})

        return Fit(net, optimizer=optimizer, between=between)

    trains_as_eager(make, form)


def test_an_optimizer_inside_a_wrapper_that_steps_through_a_weak_proxy(form):
    """As Lightning's does."""

    class Strategy:
        def step(self, optimizer):
            optimizer.step(lambda: None)

    class Wrapped(torch.optim.AdamW):
        def __init__(self, inner, strategy):
            self.inner, self.strategy = inner, weakref.proxy(strategy)

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def step(self):
            self.strategy.step(self.inner)

    strategy = Strategy()
    trains_as_eager(lambda: Fit(net := Net(), optimizer=Wrapped(torch.optim.AdamW(net.parameters()), strategy)), form)
