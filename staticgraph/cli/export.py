"""``staticgraph export`` writes an ONNX model as C, as ``sg.export_c`` does, and prints the command that builds it.

With ``--train``, the model must be a classifier whose first output is ``(batch, classes)``, as logits or probabilities.
The step also takes int32 labels, returns the cross entropy and the scores, and updates by plain SGD. A label of -1
teaches nothing. Dropout and batch normalization act as in inference, so a batch of one works.
"""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import ArgumentError, ShapeError, Tensor, nn, optim
from staticgraph.cli.description import as_macros, read_description
from staticgraph.cli.imported import are_probabilities, bound_sizes, import_model, keep_tables, naming
from staticgraph.cli.limits import WITH_ONE_THREAD
from staticgraph.files.text import printable

USUAL_RATE = 0.01
MAIN = "main.c"


def _gives_probabilities(inputs: list[Tensor], scores: Tensor, sizes: Mapping[str, Any]) -> bool:
    """An ONNX file does not say whether it ends in a softmax, so try it on noise."""
    rng = np.random.default_rng(0)
    shapes = [[size if isinstance(size, int) else np.max(sizes[str(size)]) for size in x.shape] for x in inputs]
    noise = [rng.random(shape).astype(x.dtype) for x, shape in zip(inputs, shapes, strict=True)]
    return are_probabilities(sg.compile(inputs, scores, backend="numpy")(*noise))


def _training_step(model: Any, scores: Tensor, sizes: Mapping[str, Any], args: argparse.Namespace) -> sg.Function:
    """Its layers act as in inference, so that a batch of one sample trains too."""
    if scores.dtype.kind != "f" or scores.ndim != 2 or not isinstance(scores.shape[1], int) or scores.shape[1] < 2:
        raise ShapeError(f"the model returns {scores.dtype}{scores.shape}, expected float scores of (batch, classes)")
    keep_tables(model)
    inputs, trained, name = list(model.inputs), model.parameters(), "labels"
    if args.freeze:
        last = nn.find_last_layer(inputs[0], scores).variables
        trained = [variable for variable in trained if variable in last]
    if not trained:
        raise ArgumentError("the model has no float weights to train")
    while any(x.name == name for x in inputs):
        name += "_"
    labels, logits = sg.input(name, scores.shape[:1], "int32"), F.cast(scores, "float32")
    if _gives_probabilities(inputs, scores, sizes):
        logits = F.log(logits + 1e-30)
    loss = F.softmax_cross_entropy(logits, labels)
    updates = optim.SGD(trained, args.lr or USUAL_RATE).minimize(loss)
    outputs = {"loss": loss, "scores": scores}
    return sg.compile(
        [*inputs, labels], outputs, updates=updates, backend="numpy", threads=args.threads, precision=args.precision
    )


def run(args: argparse.Namespace) -> int:
    if not args.train and (args.freeze or args.lr):
        raise ArgumentError("--freeze and --lr describe a training step, so they need --train")
    if args.threads is None and args.processor != "host":
        args.threads = 1
    if (args.threads or 1) > 1 and args.processor in WITH_ONE_THREAD:
        raise ArgumentError(f"got --threads {args.threads}, but --processor {args.processor} has one")
    model = import_model(args.model)
    description = read_description(onnx.load(args.model, format="protobuf", load_external_data=False), args.model)
    with naming(args.model):
        outputs = model(*model.inputs)
        function = sg.compile(model.inputs, outputs, backend="numpy", threads=args.threads, precision=args.precision)
        sizes = bound_sizes(function, args.size)
        if args.train:
            function = _training_step(model, outputs[0] if isinstance(outputs, tuple) else outputs, sizes, args)
        exported = sg.export_c(
            function,
            args.out,
            name=args.name,
            sizes=sizes,
            processor=args.processor,
            memory_limit=args.memory_limit,
            macros=as_macros(description, model.inputs[0].shape),
        )
    print(printable(f"wrote {', '.join(exported.files)} in {args.out}"))
    if MAIN not in exported.files:
        print(f"kept the {MAIN} that was there, since it is not as an export left it; remove it to get a new one")
    if exported.ram_bytes is not None:
        print(f"it needs at most {exported.ram_bytes} bytes of RAM and {exported.flash_bytes} of flash")
    print(f"build it there with: {exported.command}")
    return 0
