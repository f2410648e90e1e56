"""Gradients flow where PyTorch's do, and nowhere else."""

import pytest
import torch
from torch import nn

import staticgraph as sg
from tests.torch_import.twins import Fit, Net, mean_square, trains_as_eager


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -gradient


reverse = Reversed.apply


def through_an_apply_that_was_bound_earlier(net, x):
    return net.b(reverse(net.a(x)))


def beside_inference_mode(net, x):
    with torch.inference_mode():
        teacher, features = net.b(x), net.b(-x)
    return net.a(features.clone()) - teacher


def through_a_layer_that_is_frozen_for_one_term(net, x):
    first = net.b(x)
    net.b.requires_grad_(False)
    second = net.b(net.a(x))
    net.b.requires_grad_(True)
    return first + second + net.b(-x) ** 2


def past_assigned_data(net, x):
    h = net.a(x)
    h.data = h.data.sign()
    return net.b(h) * h


def past_a_write_through_data(net, x):
    h = net.a(x)
    h.data.clamp_(-0.1, 0.1)
    h[:, 1:].data.round_()
    return net.b(h)


def into_a_weight_that_is_added_to_frozen_features(net, x):
    with torch.no_grad():
        features = net.a(x)
    features += net.gate
    return net.b(features)


def under_no_grad_inside_a_disabled_autocast(net, x):
    with torch.autocast("cpu", enabled=False):
        with torch.no_grad():
            features = net.a(x)
        return net.b(features)


def beside_a_slice_that_is_written_under_no_grad(net, x):
    h = net.a(x)
    with torch.no_grad():
        net.bank[:2] = h[:2]
    return net.b(h @ net.bank.T)


def through_writes_to_views_of_views(net, x):
    h = net.a(x)
    left, right = h.t()[1:3].unsqueeze(0), h.diagonal()
    left *= net.b.bias[0]
    right.add_(net.gate)
    h.view(-1)[::3].neg_()
    h.detach()[0] += 1
    return h + left.sum() + h.clone().t_().unsqueeze_(0).sum()


def at_the_bounds_of_clamp(net, x):
    """These differ between releases of PyTorch."""
    gate, zero = net.gate, torch.zeros(4)
    ties = [
        gate.clamp(0, 1),
        gate.clamp_max(0),
        gate.clamp(zero),
        zero.clamp(max=gate),
        gate.fmax(zero),
        zero.fmin(gate),
    ]
    return net.a(x) + sum(weight * tie for weight, tie in enumerate(ties, 1))


@pytest.mark.parametrize(
    "formula",
    [
        through_an_apply_that_was_bound_earlier,
        beside_inference_mode,
        through_a_layer_that_is_frozen_for_one_term,
        past_assigned_data,
        past_a_write_through_data,
        into_a_weight_that_is_added_to_frozen_features,
        under_no_grad_inside_a_disabled_autocast,
        beside_a_slice_that_is_written_under_no_grad,
        through_writes_to_views_of_views,
        at_the_bounds_of_clamp,
    ],
)
def test_gradients_flow(formula, form):
    trains_as_eager(lambda: Fit(Net(formula, gate=nn.Parameter(torch.zeros(4)), bank=nn.Buffer(torch.eye(4)))), form)


def test_a_gradient_of_zero_still_decays_the_weight_and_none_does_not(form):
    def make():
        net = Net(lambda net, x: net.a(x) + torch.normal(net.b(x), 0.0) * 0, unused=nn.Parameter(torch.ones(2)))
        return Fit(net, optimizer=torch.optim.AdamW(net.parameters(), 0.1, weight_decay=0.5))

    trains_as_eager(make, form)


def test_a_parameter_that_the_loss_reaches_by_its_own_name(form):
    def make():
        model, outside = nn.Linear(4, 4), torch.ones(4, requires_grad=True)
        heat = model.heat = nn.Parameter(torch.ones(()))
        optimizer = torch.optim.SGD([*model.parameters(), outside], 0.1)
        return Fit(model, lambda model, x: (model(x) * heat * outside).square().mean(), optimizer, held=outside)

    trains_as_eager(make, form)


def test_a_parameter_that_comes_as_an_argument(form):
    def make():
        net = Net(codes=nn.Parameter(torch.ones(5, 4)))
        return Fit(net, draw=lambda call: (net.codes,))

    trains_as_eager(make, form)


def test_a_gradient_hook_that_is_added_after_the_first_step(form):
    def make():
        net = Net()
        return Fit(net, between=lambda call: net.a.weight.register_hook(torch.tril))

    trains_as_eager(make, form)


@pytest.mark.parametrize("after_a_leaf", [False, True])
def test_an_argument_that_an_eager_part_of_the_model_computed_is_refused(after_a_leaf):
    net, x = Net(), torch.randn(5, 4)
    step = sg.compile_torch(net, torch.optim.SGD(net.parameters(), 0.1), lambda net, h: mean_square(net.b, h))
    if after_a_leaf:
        step(x.clone().requires_grad_())
    with pytest.raises(sg.ArgumentError, match="computed outside"):
        step(net.a(x))


def test_a_result_refuses_a_backward_pass():
    net = Net()
    features = sg.compile_torch(net.a, backend="numpy")(torch.ones(5, 4))
    with pytest.raises(RuntimeError, match="no backward pass"):
        net.b(features).sum().backward()


def test_a_graph_that_a_step_has_made_stale_is_refused_as_in_pytorch():
    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)

    @sg.compile_torch
    def step(x):
        loss = mean_square(net, x)
        loss.backward(retain_graph=True)
        optimizer.step()
        loss.backward()

    with pytest.raises(sg.ArgumentError, match="inplace operation"):
        step(torch.ones(5, 4))


def test_an_imported_module_keeps_its_functions_backward():
    model = sg.from_torch(Net(lambda net, x: 3 * reverse(x)), torch.ones(2))
    (x,) = model.inputs
    assert sg.compile([x], sg.grad(model(x), x), backend="numpy")([1, 2]).tolist() == [-3, -3]
