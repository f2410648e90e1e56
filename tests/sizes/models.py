"""A small step with free sizes, and a counter of the work that new sizes cause."""

import collections

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim
from staticgraph.backends.native import compiler, library
from staticgraph.passes.pipeline import Pipeline


def encoder(trains=False, rate=0.1, **options):
    sg.seed(0)
    words = sg.input("words", ("batch", "time"), "int32")
    model = nn.Sequential(nn.EmbedID(50, 32), nn.TransformerBlock(32, 2), nn.Dense(32, 64))
    y = model(words)
    updates = optim.SGD(model.parameters(), 0.1).minimize(F.mean(y * y) * rate) if trains else None
    return sg.compile([words], y, updates=updates, **{"backend": "native", "threads": 2} | options)


def words(batch, time):
    return np.random.default_rng(time).integers(50, size=(batch, time), dtype="int32")


def count_work(monkeypatch):
    """How often a plan is made, code is printed, and the C compiler runs."""
    counts = collections.Counter()

    def count(name, owner, attribute):
        function = getattr(owner, attribute)

        def counting(*args, **kwargs):
            counts[name] += 1
            return function(*args, **kwargs)

        monkeypatch.setattr(owner, attribute, counting)

    count("plans", Pipeline, "program")
    count("prints", compiler, "image_of")
    count("compilations", library, "_compile")
    return counts
