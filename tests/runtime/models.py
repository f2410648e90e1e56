"""A small training step with every kind of state, and a way to run code in a new process."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {"PYTHONPATH": str(ROOT), "OPENBLAS_NUM_THREADS": "1"}


def classifier(hidden=5):
    return nn.Sequential(nn.Linear(hidden), nn.BatchNormalization(), F.relu, nn.Dropout(0.3), nn.Linear(3))


def training(backend, seed=0, hidden=5, **options):
    sg.seed(seed)
    x, t, model = sg.input("x", ("batch", 4)), sg.input("t", ("batch",), "int32"), classifier(hidden)
    loss = F.softmax_cross_entropy(model(x, train=True), t)
    opt = optim.Adam(model.parameters(), lr=0.01)
    return sg.compile([x, t], loss, updates=opt.minimize(loss), backend=backend, threads=1, **options), model, opt


def batch(seed, size=6):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(size, 4)).astype("f4"), rng.integers(0, 3, size).astype("i4")


def bits(function):
    return {name: variable.value.tobytes() for name, variable in function.state.items()}


def run_python(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(
        command, env=os.environ | ENVIRONMENT | environment, capture_output=True, text=True, timeout=120
    )
