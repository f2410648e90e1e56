"""Small models that several tests plan."""

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim
from tests.passes.fusing_backend import compile_on


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.Convolution2D(width, width, 3, pad=1, nobias=True), nn.BatchNormalization(width))
            for _ in range(2)
        )

    def forward(self, x):
        return F.relu(x + self.second(F.relu(self.first(x))))


def residual_network(blocks=3, width=16, dropout=0.0):
    sg.seed(0)
    body = [layer for _ in range(blocks) for layer in (Block(width), nn.Dropout(dropout))]
    stem = nn.Convolution2D(3, width, 3, pad=1)
    return nn.Sequential(stem, F.relu, *body, lambda h: F.mean(h, (2, 3)), nn.Linear(width, 10))


def training_step(model, backend, size=16, **options):
    x, t = sg.input("x", ("batch", 3, size, size)), sg.input("t", ("batch",), "int32")
    loss = F.softmax_cross_entropy(model(x, train=True), t)
    updates = optim.SGD(model.parameters(), lr=0.05, momentum=0.9).minimize(loss)
    return compile_on(backend, [x, t], loss, updates=updates, **options)


def batch(count, size=16):
    rng = np.random.default_rng(0)
    return rng.normal(size=(count, 3, size, size)).astype("float32"), rng.integers(0, 10, count, "int32")


def running(plan):
    """The kernels of each call."""
    return [kernel for kernel in plan.kernels if kernel.phase != "setup"]
