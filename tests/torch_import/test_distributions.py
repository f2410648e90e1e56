"""Distributions and draws refuse the values that eager PyTorch refuses, and nothing else."""

import pytest
import torch

import staticgraph as sg

D = torch.distributions
GOOD = torch.tensor([[0.25, 0.75], [0.5, 0.5]])


@pytest.fixture(autouse=True)
def validating(monkeypatch):
    """An earlier test's ``torch.compile`` turns this off for the whole process."""
    monkeypatch.setattr(D.Distribution, "_validate_args", True)


class Unconstrained(D.Distribution):
    def __init__(self, centre):
        self.centre = centre
        super().__init__(centre.shape)


# A function of GOOD, and a value that it must not hold.
CASES = {
    "a scale": (lambda x: D.Normal(0 * x, x).rsample(), -1.0),
    "a NaN": (lambda x: D.Normal(x, 1.0).mean, torch.nan),
    "probabilities": (lambda x: D.Bernoulli(x).entropy(), 1.5),
    "a check of its own": (lambda x: D.Geometric(x).entropy() + D.Geometric(logits=x).mean, 0.0),
    "a simplex": (lambda x: D.Categorical(x).entropy(), -0.5),
    "a support": (lambda x: D.Exponential(torch.ones(2)).log_prob(x), -1.0),
    "whole numbers": (lambda x: D.Poisson(torch.ones(2)).log_prob(4 * x), 0.1),
    "behind a transform": (lambda x: D.Independent(D.LogNormal(0 * x, 1.0), 1).log_prob(x), -1.0),
    "a covariance": (lambda x: D.MultivariateNormal(0 * x, x[:, :1] * torch.eye(2)).log_prob(x), -1.0),
    "normal": (lambda x: torch.normal(0 * x, x), -1.0),
    "bernoulli": (torch.bernoulli, 1.5),
    "multinomial": (lambda x: torch.multinomial(x, 1), -0.1),
    "multinomial of nothing": (lambda x: torch.multinomial(x[:, :1], 1), 0.0),
}


def spoilt(value):
    x = GOOD.clone()
    x[1, 0] = value
    return x


@pytest.mark.parametrize("name", CASES)
def test_a_bad_value_refuses_the_call_and_changes_nothing(name):
    function, value = CASES[name]
    with pytest.raises((ValueError, RuntimeError)):
        function(spoilt(value))
    calls = torch.zeros(())

    @sg.compile_torch(backend="numpy")
    def step(x):
        calls.add_(1)
        return function(x)

    assert step(GOOD).shape == function(GOOD).shape
    with pytest.raises(sg.BoundsError):
        step(spoilt(value))
    assert calls == 1


@pytest.mark.filterwarnings("ignore:.*does not define")
def test_what_pytorch_leaves_unchecked_stays_so():
    def function(x):
        return D.Exponential(x, validate_args=False).log_prob(x[0] - 1) + Unconstrained(x).centre

    x = spoilt(-1.0)
    torch.testing.assert_close(sg.compile_torch(function, backend="numpy")(x), function(x), equal_nan=True)
