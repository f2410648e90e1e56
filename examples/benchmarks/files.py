"""Saving, loading, importing and exporting, beside PyTorch and onnxruntime. It needs onnxscript too."""

import os
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn

from .harness import chosen, take_turns, timed

WIDTHS = {"small": 64, "large": 1768}  # Eight layers of these hold 0.1 MB and 100 MB.
LAYERS = 8


def durably(write, path):
    """Our files are on the disk when a save returns."""
    write(path)
    with open(path, "rb+") as file:
        os.fsync(file.fileno())


def tasks(width, folder):
    """Each name, our call, the other engine, and its call. Whatever makes a function goes on to its first result."""
    ours = nn.Sequential(*(part for _ in range(LAYERS) for part in (nn.Linear(width, width), F.relu)))
    theirs = torch.nn.Sequential(
        *(part for _ in range(LAYERS) for part in (torch.nn.Linear(width, width), torch.nn.ReLU()))
    ).eval()
    batch = np.ones((4, width), "f4")
    tensor, x = torch.from_numpy(batch), sg.input("x", batch.shape)
    function = sg.compile([x], ours(x))
    function(batch)
    weights, whole, exported = (folder / name for name in ("ours.safetensors", "ours.sg", "ours.onnx"))
    their_weights, their_whole, their_export = (folder / name for name in ("theirs.pt", "theirs.pt2", "theirs.onnx"))
    program = torch.export.export(theirs, (tensor,))

    def run_imported(model):
        return sg.compile([x], model(x))(batch)

    save = partial(durably, partial(torch.save, theirs.state_dict()), their_weights)
    yield "save weights", partial(ours.save, weights), "PyTorch", save
    yield (
        "load weights",
        partial(ours.load, weights),
        "PyTorch",
        lambda: theirs.load_state_dict(torch.load(their_weights)),
    )
    save = partial(durably, partial(torch.export.save, program), their_whole)
    yield "save a function", partial(function.save, whole), "PyTorch", save
    yield (
        "load a function",
        lambda: sg.load(whole)(batch),
        "PyTorch",
        lambda: torch.export.load(their_whole).module()(tensor),
    )
    save = partial(torch.onnx.export, theirs, (tensor,), external_data=False, verbose=False)
    yield "export to ONNX", partial(sg.export_onnx, function, exported), "PyTorch", partial(durably, save, their_export)
    yield (
        "import ONNX",
        lambda: run_imported(sg.import_onnx(exported)),
        "onnxruntime",
        lambda: onnxruntime.InferenceSession(exported).run(None, {"x": batch}),
    )
    yield (
        "import from PyTorch",
        lambda: run_imported(sg.from_torch(theirs, (tensor,))),
        "torch.export",
        lambda: torch.export.export(theirs, (tensor,)).module()(tensor),
    )


def files(*sizes, rounds=3):
    """Times files and conversions of an MLP, small or large, with warm caches. Each time is the least of its rounds."""
    for size, width in chosen(WIDTHS, sizes).items():
        with tempfile.TemporaryDirectory() as folder:
            for name, ours, engine, theirs in tasks(width, Path(folder)):
                times = take_turns([partial(timed, ours), partial(timed, theirs)], rounds)
                our_time, their_time = map(min, times)
                yield {
                    "task".ljust(26): f"{name}, {size}",
                    "ms": f"{our_time * 1e3:.1f}",
                    "beside".ljust(12): engine,
                    "its ms": f"{their_time * 1e3:.1f}",
                    "multiple of its time": f"{our_time / their_time:.2f}",
                }
