"""Runs one program twice, eagerly and compiled, and compares all that it leaves behind."""

import argparse
import dataclasses
import itertools
import random
import warnings

import numpy as np
import torch

import staticgraph as sg


def contents(value, gradients):
    """Tensors and plain values, in nested dicts and lists."""
    if isinstance(value, torch.Tensor):
        grad = value.grad if gradients and value.is_leaf else None
        return [value.detach().clone(), value.requires_grad, None if grad is None else grad.detach().clone()]
    if isinstance(value, torch.optim.Optimizer):
        groups = [{key: x for key, x in group.items() if key != "params"} for group in value.param_groups]
        return contents([value.state_dict()["state"], groups], gradients)
    if isinstance(value, torch.nn.Module):
        own = [{key: x for key, x in vars(part).items() if key[0] != "_"} for part in value.modules()]
        return contents([value.state_dict(keep_vars=True), own], gradients)
    if isinstance(value, argparse.Namespace) or dataclasses.is_dataclass(value):
        return contents(vars(value), gradients)
    if isinstance(value, dict):
        return {key: contents(item, gradients) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [contents(item, gradients) for item in value]
    return [value, type(value) is float] if isinstance(value, int | float | np.number) else value is None


@dataclasses.dataclass
class Program:
    step: object
    held: object  # All that the step may change.
    draw: object = lambda call: (torch.randn(6, 4), torch.randn(6, 2))
    between: object = lambda call: None
    gradients: bool = False  # Whether .grad must be as in eager PyTorch.
    calls: int = 4


def run(make, wrap):
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    program = make()
    batches, step, seen = [program.draw(call) for call in range(program.calls)], wrap(program.step), []
    for call, batch in enumerate(batches):
        before = contents([program.held, batch], True)
        try:
            result = step(*batch)
        except sg.Error:
            torch.testing.assert_close(contents([program.held, batch], True), before, rtol=0, atol=0)
            raise
        program.between(call)
        seen.append(contents([result, batch, program.held], program.gradients))
    return seen, step


def agrees(make, backend="numpy", wrap=None):
    """The compiled step, once it has done as eager PyTorch does. A refusal must have changed nothing."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected, _ = run(make, lambda step: step)
        got, step = run(make, wrap or sg.compile_torch(backend=backend))
    torch.testing.assert_close(got, expected, rtol=2e-4, atol=2e-5)
    return step


def mlp(*widths, activation=torch.nn.Tanh):
    layers = [layer for m, n in itertools.pairwise(widths) for layer in (torch.nn.Linear(m, n), activation())]
    return torch.nn.Sequential(*layers[:-1])


def sgd(*modules, lr=0.1, **options):
    return torch.optim.SGD([p for module in modules for p in module.parameters()], lr, **options)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def finite(x):
    """It stands here since pytest rewrites the assertions in test files."""
    assert torch.isfinite(x).all(), "a bad batch"
    return x


def mean_square(model, x):
    return model(x).square().mean()


class Net(torch.nn.Module):
    """Two layers, other members, and ``formula(net, x)`` as its forward."""

    def __init__(self, formula=lambda net, x: net.b(net.a(x)), **members):
        super().__init__()
        self.formula, self.a, self.b = formula, torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.formula(self, x)


@dataclasses.dataclass
class Fit:
    """What the short form takes, and what happens around its calls."""

    model: object
    loss: object = mean_square
    optimizer: object = None
    between: object = lambda call: None
    draw: object = lambda call: (torch.randn(5, 4),)
    held: object = ()


def trains_as_eager(make, form):
    """``make`` gives a Fit, which is trained by one of the two forms of ``compile_torch``."""
    short = []

    def program():
        fit = make()
        optimizer = fit.optimizer or sgd(fit.model)
        short[:] = fit.model, optimizer, fit.loss

        def step(*batch):
            return descend(optimizer, fit.loss(fit.model, *batch))

        return Program(step, [fit.model, optimizer, fit.held], fit.draw, fit.between, calls=3)

    return agrees(program, wrap=(lambda step: sg.compile_torch(*short, backend="numpy")) if form == "short" else None)
