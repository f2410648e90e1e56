"""``staticgraph plan`` prints the kernels, FLOPs and peak memory of an ONNX model, without running it.

Repeat ``--size`` for each named size. With ``--train``, the mean square of the float outputs stands in for a loss.
``--html`` replaces an earlier page, but no other kind of file.
"""

from __future__ import annotations

import argparse
import functools
from pathlib import Path

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import ArgumentError, optim
from staticgraph.cli.imported import bound_sizes, import_model, keep_tables, naming
from staticgraph.files.markup import escaped, html_page
from staticgraph.files.writing import replace_file

TRAINING = "The step is forward, backward and Adam's update, with the mean square of the outputs as its loss."
INFERENCE = "This is inference. With --train it plans a training step."


def _check_page(path: Path, model: Path) -> None:
    """A slip on the command line must not cost a model, its external data or a checkpoint."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        is_page = file.read(1) in (b"", b"<") or path.resolve().suffix.lower() in (".html", ".htm")
    if not is_page or path.samefile(model):
        raise ArgumentError(f"{path}: --html would write over this file, which is not a page; choose another name")


def run(args: argparse.Namespace) -> int:
    model = import_model(args.model)
    if args.html is not None:
        _check_page(args.html, args.model)
    with naming(args.model):
        outputs = model(*model.inputs, train=args.train)
        if args.train:
            keep_tables(model)
            # A model file holds no loss. Any loss costs little beside the backward pass that it starts.
            floats = [y for y in (outputs if isinstance(outputs, tuple) else [outputs]) if y.dtype.kind == "f"]
            if not floats or not model.parameters():
                raise ArgumentError("there is nothing to train; expected float weights and a float output")
            loss = functools.reduce(F.add, (F.cast(F.mean(y * y), "float32") for y in floats))
            updates = optim.Adam(model.parameters()).minimize(loss)
            function = sg.compile(model.inputs, loss, updates=updates, backend=args.backend, precision=args.precision)
        else:
            function = sg.compile(model.inputs, outputs, backend=args.backend, precision=args.precision)
        plan = function.plan(**bound_sizes(function, args.size))
    note = TRAINING if args.train else INFERENCE
    if args.html is not None:
        replace_file(args.html, html_page(f"Plan of {args.model.name}", f"<p>{escaped(note)}</p>\n{plan.to_html()}"))
    print(f"{plan}\n{note}")
    return 0
