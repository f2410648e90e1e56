"""A neural ODE: a network learns the vector field of a damped pendulum from its trajectories.

python examples/neural_ode.py

The solver is a loop in the graph, so one compiled function serves any number of steps.
"""

import argparse

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim
from staticgraph.optim import schedules

DT, BATCH = 0.1, 32


def pendulum(y):
    angle, speed = y[:, 0], y[:, 1]
    return F.stack([speed, -F.sin(angle) - 0.2 * speed], 1)


def solve(field, start, steps):
    """The state after each step of the classic Runge-Kutta method, as (steps, batch, 2)."""

    def advance(y, _):
        k1 = field(y)
        k2 = field(y + DT / 2 * k1)
        k3 = field(y + DT / 2 * k2)
        k4 = field(y + DT * k3)
        y = y + DT / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return y, y

    return sg.scan(advance, start, length=steps)[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=2000)
    args = parser.parse_args()

    sg.seed(0)
    net = nn.Sequential(nn.Linear(2, 64), F.tanh, nn.Linear(64, 2, initialW=0))
    start, observed = sg.input("start", ("batch", 2)), sg.input("observed", ("time", "batch", 2))
    loss = F.mean_squared_error(solve(net, start, observed.shape[0]), observed)
    opt = optim.Adam(net.parameters())
    step = sg.compile([start, observed], loss, updates=opt.minimize(loss))
    simulate = sg.compile([start], solve(pendulum, start, 200))

    rng, schedule = np.random.default_rng(0), schedules.cosine(0.02, args.steps)
    for i in range(args.steps):
        opt.lr = schedule(i)
        starts = rng.uniform(-1.5, 1.5, (BATCH, 2))
        value = step(starts, simulate(starts)[: 10 + 30 * i // args.steps])  # Longer stretches, as the field improves.
        if i % 500 == 0 or i == args.steps - 1:
            print(f"step {i + 1}: loss {value:.6f}", flush=True)

    starts = rng.uniform(-1.5, 1.5, (BATCH, 2))
    error = sg.compile([start, observed], loss)(starts, simulate(starts))
    print(f"over 200 steps, root mean square error {np.sqrt(error):.4f}")


if __name__ == "__main__":
    main()
