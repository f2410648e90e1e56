"""The command line."""

from __future__ import annotations

import argparse
import contextlib
import math
import os
from pathlib import Path

import staticgraph as sg
from staticgraph.cli import export, info, plan, predict, train
from staticgraph.cli.limits import BACKENDS, LARGEST_SIDE, PRECISIONS, PROCESSORS, RESAMPLINGS
from staticgraph.cli.models import BUILT_IN
from staticgraph.cli.record import AUGMENTATIONS, CHANNELS, SCALINGS, USUAL


def _whole(text: str, least: int = 0) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"got {text!r}, expected a whole number of at least {least}")
    return int(text)


def _count(text: str) -> int:
    return _whole(text, 1)


def _rate(text: str) -> float:
    try:
        rate = float(text)
    except ValueError:
        rate = math.nan
    if not 0 < rate < math.inf:
        raise argparse.ArgumentTypeError(f"got {text!r}, expected a number above 0")
    return rate


def _share(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (share := float(text)) < 1:
            return share
    raise argparse.ArgumentTypeError(f"got {text!r}, expected a share between 0 and 1, such as 0.1")


def _crop(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0.1 <= (share := float(text)) <= 1:
            return share
    raise argparse.ArgumentTypeError(f"got {text!r}, expected a share from 0.1 to 1, such as 0.875")


def _numbers(text: str) -> tuple[float, ...]:
    with contextlib.suppress(ValueError):
        numbers = tuple(map(float, text.split(",")))
        if len(numbers) in (1, 3) and all(map(math.isfinite, numbers)):
            return numbers
    raise argparse.ArgumentTypeError(f"got {text!r}, expected one number, or three as in 0.485,0.456,0.406")


def _image_size(text: str) -> tuple[int, int]:
    sides = text.lower().split("x")
    if len(sides) > 2 or not all(side.isdecimal() and 1 <= int(side) <= LARGEST_SIDE for side in sides):
        raise argparse.ArgumentTypeError(f"got {text!r}, expected N or HEIGHTxWIDTH, from 1 to {LARGEST_SIDE}")
    return int(sides[0]), int(sides[-1])


def _size(text: str) -> tuple[str, int]:
    name, _, value = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"got {text!r}, expected NAME=N, as in batch=64")
    return name, _count(value)


def _bounds(text: str) -> tuple[str, int | tuple[int, int]]:
    lowest, colon, highest = text.rpartition(":")
    if not colon or "=" in highest:
        return _size(text)
    name, low = _size(lowest)
    return name, (low, _count(highest))


def _text_path(text: str) -> str:
    if not text:  # An unset shell variable must not stand for the current folder.
        raise argparse.ArgumentTypeError("got an empty path")
    return os.path.expanduser(text)  # A shell leaves the tilde of --out=~/x alone.


def _path(text: str) -> Path:
    return Path(_text_path(text))


def _add_train(parser: argparse.ArgumentParser) -> None:
    # Settings default to None, so that a resumed run can tell which of them were given.
    add = parser.add_argument
    add("--data", type=_path, metavar="PATH", help="a folder of pictures or IDX files, or an .npz (default: digits)")
    add(
        "--image-size",
        type=_image_size,
        metavar="N|HxW",
        help="what the images are stretched to (default: by the data)",
    )
    add("--model", metavar="NAME_OR_ONNX", help=f"{', '.join(BUILT_IN)} or an ONNX file (default: {USUAL.model})")
    add("--epochs", type=_count, metavar="N", help=f"passes over the data, in all (default: {USUAL.epochs})")
    add("--batch-size", type=_count, metavar="N", help=f"images in a step, on all ranks (default: {USUAL.batch_size})")
    add("--lr", type=_rate, metavar="RATE", help=f"Adam's highest learning rate (default: {USUAL.lr})")
    add("--seed", type=_whole, metavar="N", help=f"fixes all that is random (default: {USUAL.seed})")
    add("--validation", type=_share, metavar="SHARE", help="hold out this share, and export the best epoch on it")
    add("--patience", type=_count, metavar="N", help="stop after N epochs without a better validation score")
    add("--augment", nargs="?", const="both", choices=AUGMENTATIONS, help="flip and shift the images at random")
    add("--freeze", action="store_true", default=None, help="train only the last layer of an ONNX model")
    add("--skip-bad-files", action="store_true", default=None, help="name and leave out pictures that cannot be used")
    add("--channels", choices=CHANNELS, help="where the data's channel axis is (default: by its shape)")
    add("--scaling", choices=SCALINGS, help="of the raw values (default: standard, or what suits an ONNX model)")
    add("--backend", choices=BACKENDS, help="default: STATICGRAPH_BACKEND, else native")
    add("--precision", choices=PRECISIONS, help="the lowest that products may use (default: float32)")
    add("--out", type=_path, default="runs/latest", metavar="DIR", help="where the files go (default: %(default)s)")
    add("--resume", action="store_true", help="continue the run in --out, with its settings")
    add("--json", action="store_true", help="end with the results as one line of JSON")
    parser.set_defaults(run=train.run)


def _add_predict(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=_path, metavar="MODEL.onnx")
    add("files", type=_text_path, nargs="+", metavar="FILE", help="pictures, or folders of them")
    add("--json", action="store_true", help="a line of JSON for each picture, with file, label and probability")
    add("--top", type=_count, default=1, metavar="N", help="a line for each of the N likeliest classes (default: 1)")
    add("--classes", type=_path, metavar="FILE", help="the names of the classes, one on each line")
    add("--scaling", choices=SCALINGS, help="for another program's model: by --mean and --std, 0 to 1, or 0 to 255")
    add("--mean", type=_numbers, metavar="R,G,B", help="subtracted from each channel, as in 0.485,0.456,0.406")
    add("--std", "--deviation", type=_numbers, metavar="R,G,B", help="what each channel is then divided by")
    add("--crop", type=_crop, metavar="SHARE", help="keep the proportions, and take this share from the middle")
    add("--resampling", choices=RESAMPLINGS, help="how pictures are resized (default: bilinear)")
    add("--image-size", type=_image_size, metavar="N|HxW", help="for a model that takes any size")
    add("--backend", choices=BACKENDS, help="default: STATICGRAPH_BACKEND, else native")
    add("--precision", choices=PRECISIONS, help="the lowest that products may use (default: float32)")
    parser.set_defaults(run=predict.run)


def _add_plan(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=_path, metavar="MODEL.onnx")
    add("--train", action="store_true", help="plan a training step with Adam, not only the forward pass")
    add("--size", type=_size, action="append", default=[], metavar="NAME=N", help="binds a named size (default: 1)")
    add("--html", type=_path, metavar="FILE", help="also write pictures of the memory and the graph")
    add("--backend", choices=BACKENDS, help="default: STATICGRAPH_BACKEND, else native")
    add("--precision", choices=PRECISIONS, help="the lowest that products may use (default: float32)")
    parser.set_defaults(run=plan.run)


def _add_export(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=_path, metavar="MODEL.onnx")
    add("--processor", choices=PROCESSORS, default="host", help="what to plan for (default: %(default)s)")
    add("--out", type=_path, default="exported", metavar="DIR", help="where the files go (default: %(default)s)")
    add("--name", default="model", help="of the files, and the start of each name in C (default: %(default)s)")
    add("--size", type=_bounds, action="append", default=[], metavar="NAME=N", help="or NAME=LOW:HIGH (default: 1)")
    add("--memory-limit", type=_count, metavar="BYTES", help="for portable C, the most RAM")
    add("--threads", type=_count, metavar="N", help="default: this machine's for the host, else 1")
    add("--precision", choices=PRECISIONS, help="the lowest that products may use (default: float32)")
    add("--train", action="store_true", help="export a classifier's training step, with SGD")
    add("--freeze", action="store_true", help="train only the last layer")
    add("--lr", type=_rate, metavar="RATE", help=f"the learning rate (default: {export.USUAL_RATE})")
    parser.set_defaults(run=export.run)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="staticgraph", description=sg.__doc__)
    parser.add_argument("--version", action="version", version=f"staticgraph {sg.__version__}")
    commands = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")

    def command(name: str, job: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=job, description=job)

    _add_train(command("train", "train an image classifier; write model.onnx, state.safetensors and report.html"))
    _add_predict(command("predict", "print the class of each picture, and its probability"))
    _add_plan(command("plan", "show an ONNX model's kernels, FLOPs and peak memory, without running it"))
    _add_export(command("export", "write an ONNX model as C, for this processor, another or a microcontroller"))
    command("info", "show the backends, the compiler, the threads and the cache").set_defaults(run=info.run)
    return parser
