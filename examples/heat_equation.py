"""A physics-informed network: it learns the heat equation's solution from the equation alone.

python examples/heat_equation.py

A rod from x = 0 to 1 starts at sin(pi x), its ends stay at 0, and u_t = u_xx / pi^2. The loss holds a second
derivative of the network, so its gradient is a third. The exact answer, exp(-t) sin(pi x), only scores the result.
"""

import argparse

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim
from staticgraph.optim import schedules

POINTS = 128


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=3000)
    args = parser.parse_args()

    sg.seed(0)
    net = nn.Sequential(nn.Linear(2, 32), F.tanh, nn.Linear(32, 32), F.tanh, nn.Linear(32, 1))
    x, t = sg.input("x", ("points", 1)), sg.input("t", ("points", 1))
    # This form meets the start and both ends exactly, whatever the network gives.
    u = F.sin(np.pi * x) + t * x * (1 - x) * net(F.concat([x, t]) * 2 - 1)
    u_x, u_t = sg.grad(u, [x, t])  # Points do not mix, so the gradient of the sum holds each point's own derivative.
    u_xx = sg.grad(u_x, x)
    loss = F.mean((u_t - u_xx / np.pi**2) ** 2)
    opt = optim.Adam(net.parameters())
    step = sg.compile([x, t], loss, updates=opt.minimize(loss))

    rng, schedule = np.random.default_rng(0), schedules.cosine(0.02, args.steps)
    for i in range(args.steps):
        opt.lr = schedule(i)
        value = step(*rng.random((2, POINTS, 1)))
        if i % 500 == 0 or i == args.steps - 1:
            print(f"step {i + 1}: loss {value:.6f}", flush=True)

    xs, ts = np.mgrid[0:1:51j, 0:1:51j].reshape(2, -1, 1)
    error = sg.compile([x, t], u)(xs, ts) - np.exp(-ts) * np.sin(np.pi * xs)
    print(f"largest error {np.abs(error).max():.5f}")


if __name__ == "__main__":
    main()
