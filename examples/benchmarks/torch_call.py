"""Microseconds for a call of sg.compile_torch on the tiny workload, Python included, beside eager PyTorch."""

import statistics
import timeit

import torch
from torch import nn

import staticgraph as sg


def network():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def training():
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def step(x, y):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def compare(name, make, *batch):
    timers = [timeit.Timer(lambda call=call: call(*batch)) for call in (make(), sg.compile_torch(make()))]
    turns = [[timer.timeit(200) / 200 for timer in timers] for _ in range(21)]
    eager, ours = (statistics.median(times) * 1e6 for times in zip(*turns, strict=True))
    print(f"{name}: {ours:.0f}, eager {eager:.0f}: {eager / ours:.2f} times as fast")


if __name__ == "__main__":
    compare("training", training, torch.randn(32, 64), torch.randint(10, (32,)))
    with torch.no_grad():
        compare("evaluation at batch 1", lambda: network().eval(), torch.randn(1, 64))
