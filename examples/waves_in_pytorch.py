"""A physics-informed network in PyTorch: it learns a plucked string's motion from the wave equation alone.

pip install "staticgraph[torch]"
python examples/waves_in_pytorch.py [--eager]

A string from x = 0 to 1 starts at rest in the shape sin(pi x), its ends are fixed, and u_tt = u_xx. The step calls
autograd.grad three times before its backward pass. The exact answer, sin(pi x) cos(pi t), only scores the result.
"""

import argparse
import time

import torch
from torch import nn

import staticgraph as sg

POINTS = 512


def slopes(y, points):
    """Points do not mix, so the gradient of the sum holds each point's own derivatives."""
    return torch.autograd.grad(y.sum(), points, create_graph=True)[0].unbind(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--eager", action="store_true", help="leave staticgraph out, to compare")
    args = parser.parse_args()

    start = time.perf_counter()
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
    optimizer = torch.optim.Adam(net.parameters(), 0.02)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)

    def height(points):
        """This form meets the start and both ends exactly, whatever the network gives."""
        x, t = points.unbind(1)
        return torch.sin(torch.pi * x) + 10 * t**2 * x * (1 - x) * net(2 * points - 1)[:, 0]

    def step():
        points = torch.rand(POINTS, 2, requires_grad=True)
        u_x, u_t = slopes(height(points), points)
        loss = (slopes(u_t, points)[1] - slopes(u_x, points)[0]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    step = step if args.eager else sg.compile_torch(step)
    for count in range(args.steps):
        loss = step()
        scheduler.step()
        if count % 1000 == 0 or count == args.steps - 1:
            print(f"step {count + 1}: loss {loss:.6f}", flush=True)

    grid = torch.cartesian_prod(*[torch.linspace(0, 1, 51)] * 2)
    error = height(grid) - torch.sin(torch.pi * grid[:, 0]) * torch.cos(torch.pi * grid[:, 1])
    print(f"largest error {error.abs().max():.5f}, {time.perf_counter() - start:.1f} s in all")


if __name__ == "__main__":
    main()
