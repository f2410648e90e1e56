"""An LSTM trained on batches of varying size and length, from an empty cache, beside PyTorch.

python lengths.py
"""

import os
import statistics
import tempfile
import time

import numpy as np
import torch

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim

FEATURES, WIDTH, CLASSES = 64, 128, 16
BATCHES, EPOCHS = 100, 4


def timed(work, *arguments, **named):
    start = time.perf_counter()
    return work(*arguments, **named), time.perf_counter() - start


def steps():
    """Ours and PyTorch's, from the same weights."""
    theirs = torch.nn.LSTM(FEATURES, WIDTH, batch_first=True), torch.nn.Linear(WIDTH, CLASSES)
    opt = torch.optim.Adam([p for layer in theirs for p in layer.parameters()], fused=True)

    def torch_step(x, t):
        opt.zero_grad()
        scores = theirs[1](theirs[0](torch.from_numpy(x))[0])
        loss = torch.nn.functional.cross_entropy(scores.flatten(0, 1), torch.from_numpy(t).flatten())
        loss.backward()
        opt.step()
        return loss.item()

    weights = [{name: value.numpy() for name, value in layer.state_dict().items()} for layer in theirs]
    lstm, out = nn.LSTM(FEATURES, WIDTH), nn.Linear(WIDTH, CLASSES, False, *weights[1].values())
    lstm.load_state_dict(weights[0])
    x, t = sg.input("x", ("batch", "time", FEATURES)), sg.input("t", ("batch", "time"), "int64")
    loss = F.softmax_cross_entropy(out(lstm(x)[0].reshape(-1, WIDTH)), t.reshape(-1))
    updates = optim.Adam([*lstm.parameters(), *out.parameters()]).minimize(loss)
    return sg.compile([x, t], loss, updates=updates, backend="native"), torch_step


def main():
    rng = np.random.default_rng(0)
    sizes = [(int(rng.integers(2, 33)), int(rng.integers(5, 126))) for _ in range(BATCHES)]
    data = [(rng.normal(size=(*size, FEATURES)).astype("f4"), rng.integers(CLASSES, size=size)) for size in sizes]
    both = steps()
    for epoch in range(1, EPOCHS + 1):
        (ours, our_time), (theirs, their_time) = (timed(lambda s: [s(*pair) for pair in data], s) for s in both)
        np.testing.assert_allclose(ours[:3], theirs[:3], rtol=1e-2)
        print(f"epoch {epoch}: {our_time:.2f} s, PyTorch {their_time:.2f} s: {their_time / our_time:.2f}x")
    fresh = steps()[0]
    planning = [timed(fresh.plan, batch=batch, time=length)[1] for batch, length in dict.fromkeys(sizes)]
    print(f"planning a new size: {statistics.median(planning) * 1e3:.0f} ms, as the median")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["STATICGRAPH_CACHE"]:
        main()
