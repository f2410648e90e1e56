"""How ``staticgraph predict`` turns levels from 0 to 255 into the values that a model takes."""

from __future__ import annotations

import argparse

import numpy as np

from staticgraph import ArgumentError
from staticgraph.cli.arrays import Array
from staticgraph.cli.description import Description

WHITE = {"standard": 1, "unit": 1, "none": 255}
CHOICES = (
    "--scaling unit for 0 to 1, --scaling none for 0 to 255, or --scaling standard with a mean and a deviation, "
    "such as ImageNet's --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225"
)


def _check_statistics(args: argparse.Namespace, channels: int) -> None:
    if args.scaling == "standard" and None in (args.mean, args.std):
        raise ArgumentError(f"--scaling standard needs --mean and --std; give {CHOICES}")
    for option, values in (("--mean", args.mean), ("--std", args.std)):
        if values and len(values) > channels:
            raise ArgumentError(f"got {len(values)} numbers for {option}, but {args.model} takes grey pictures")
        if values and max(values) > 1 == WHITE[args.scaling]:
            raise ArgumentError(
                f"got {option} {max(values):g} for values from 0 to 1; for values from 0 to 255, give --scaling none"
            )
    if args.std and min(args.std) <= 0:
        raise ArgumentError(f"got --std {min(args.std):g}, expected numbers above 0")


def black_and_white(args: argparse.Namespace, description: Description | None, channels: int) -> tuple[Array, Array]:
    """The model's input for the darkest and for the brightest pixel, in each channel."""
    if description is not None:
        if not (args.scaling or args.mean or args.std):
            return np.array(description.black), np.array(description.white)
        if (description.black, description.white) == (0, 255):  # Any other range was read off arrays, and may be off.
            raise ArgumentError(f"{args.model}: scales its input itself; leave out --scaling, --mean and --std")
    if args.scaling is None:
        raise ArgumentError(f"{args.model}: needs --scaling to say which values it takes; give {CHOICES}")
    _check_statistics(args, channels)
    mean, deviation = np.reshape(args.mean or 0, (-1, 1, 1)), np.reshape(args.std or 1, (-1, 1, 1))
    return -mean / deviation, (WHITE[args.scaling] - mean) / deviation
