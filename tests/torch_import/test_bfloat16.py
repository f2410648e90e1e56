"""Weights of bfloat16, and autocast, on each way in."""

import contextlib
import copy

import pytest
import torch
from torch import nn

import staticgraph as sg
from tests.torch_import.twins import Net, descend, sgd


def network():
    def formula(net, x):
        h = net.norm(net.convolution(x)).relu().flatten(2).transpose(1, 2)
        return net.head(net.block(h).mean(1))

    block = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)
    return Net(formula, convolution=nn.Conv2d(4, 16, 3), norm=nn.BatchNorm2d(16), block=block, head=nn.Linear(16, 3))


ROUTES = {
    "eager": lambda forward, step: step(forward),
    "backend": lambda forward, step: step(torch.compile(forward, backend="staticgraph")),
    "whole": lambda forward, step: sg.compile_torch(step(forward)),
}


def trained(route, mode):
    """The first scores, and how far two steps have moved the weights."""
    torch.manual_seed(0)
    torch.compiler.reset()
    dtype = torch.bfloat16 if mode == "weights" else torch.float32
    net, x, labels = network().to(dtype), torch.randn(12, 4, 6, 6).to(dtype), torch.randint(3, (12,))
    before, optimizer = copy.deepcopy(net), sgd(net, lr=0.2)

    def forward(x):
        with torch.autocast("cpu") if mode == "inside" else contextlib.nullcontext():
            return net(x)

    def step_of(forward):
        def step(x):
            scores = forward(x)
            descend(optimizer, nn.functional.cross_entropy(scores, labels))
            return scores.detach()

        return step

    step, scores = ROUTES[route](forward, step_of), []
    for _ in range(2):
        with torch.autocast("cpu", enabled=mode == "around"):
            scores.append(step(x))
    return scores[0], torch.cat([(a.float() - b).flatten() for a, b in zip(net.parameters(), before.parameters())])


@pytest.mark.filterwarnings("error:staticgraph leaves")
@pytest.mark.parametrize("route", ["backend", "whole"])
@pytest.mark.parametrize("mode", ["weights", "inside", "around"])
def test_it_trains_as_eager_pytorch_does(route, mode):
    (scores, moves), (wanted_scores, wanted_moves) = trained(route, mode), trained("eager", mode)
    torch.testing.assert_close(scores, wanted_scores, rtol=0, atol=0.02)
    assert scores.dtype == torch.bfloat16
    assert (moves - wanted_moves).norm() < 0.15 * wanted_moves.norm()


def test_from_torch_keeps_the_dtype():
    layer, x = nn.Linear(4, 3).bfloat16(), torch.randn(5, 4).bfloat16()
    model = sg.from_torch(layer, x)
    y = sg.compile(model.inputs, model(*model.inputs), backend="numpy")(x.float().numpy())
    assert y.dtype == "bfloat16"
    torch.testing.assert_close(torch.from_numpy(y.astype("f4")), layer(x).float(), rtol=0.01, atol=0)
