"""An ONNX classifier as a function from ``(n, channels, height, width)`` to class scores."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import ArgumentError, BackendError, Error, FormatError, ShapeError, Tensor, nn
from staticgraph.cli.arrays import Array
from staticgraph.cli.description import read_description
from staticgraph.files.text import printable

PROBE_BATCH = 3


@contextmanager
def naming(path: object) -> Iterator[None]:
    """Put the model's file at the head of a refusal."""
    try:
        yield
    except Error as error:
        if isinstance(error, BackendError) or str(path) in str(error):
            raise
        raise FormatError(f"{path}: {error}") from None


def import_model(path: Path, parsed: onnx.ModelProto | None = None) -> Any:
    """A refusal names the file, and not a call that the user never made."""
    try:
        return sg.import_onnx(path if parsed is None else parsed)
    except Error as error:
        raise FormatError(f"{path}: {str(error).removeprefix(f'import_onnx({str(path)!r}): ')}") from None


def keep_tables(model: nn.Module) -> None:
    """Leave the undecided arrays out of training, and say so: the command has no option to choose."""
    for name, variable in model.named_variables():
        if variable.doubt is not None:
            print(printable(f"not training {name}, since {variable.doubt}"), file=sys.stderr)
            variable.trainable = False


def bound_sizes(function: sg.Function, given: list[tuple[str, Any]]) -> dict[str, Any]:
    """Those of ``--size``, and 1 for the others."""
    names = dict.fromkeys(str(size) for x in function.inputs for size in x.shape if not isinstance(size, int))
    sizes = dict(given)
    if unknown := [name for name in sizes if name not in names]:
        raise ArgumentError(f"it has no size named {unknown[0]!r}; its named sizes are {list(names)}")
    for name in names:
        if name not in sizes:
            print(printable(f"taking {name}=1; choose with --size {name}=N"))
    return dict.fromkeys(names, 1) | sizes


def are_probabilities(scores: Array) -> bool:
    return bool(scores.min() >= 0 and np.allclose(scores.sum(axis=1), 1, atol=1e-2))


def _leave_training_mode(model: onnx.ModelProto) -> bool:
    """A batch normalization saved in training mode would make a picture's scores depend on the others in its batch."""
    stuck = [node for node in model.graph.node if node.op_type == "BatchNormalization" and len(node.output) > 1]
    for node in stuck:
        del node.output[1:]
        for attribute in node.attribute:
            if attribute.name == "training_mode":
                attribute.i = 0
    return bool(stuck)


def _parsed(path: Path) -> onnx.ModelProto:
    """Its external data stays unread. It is empty for a bad file, which ``sg.import_onnx`` refuses with the cause."""
    try:
        model: onnx.ModelProto = onnx.ModelProto.FromString(path.read_bytes())
    except (OSError, DecodeError):
        return onnx.ModelProto()
    return model


def _add_external_data(model: onnx.ModelProto, path: Path) -> None:
    try:
        onnx.load_external_data_for_model(model, str(path.parent))
    except (ValueError, RuntimeError, onnx.checker.ValidationError) as error:
        raise FormatError(f"{path}: its external data cannot be read ({error})") from None


class Imported(nn.Module):
    """Hands the images to the model in the form that it declares."""

    def __init__(self, path: Path, any_size: bool = False) -> None:
        """With ``any_size``, the height and the width may differ from those in the file, if its operators allow."""
        proto = _parsed(path)
        if changed := _leave_training_mode(proto):
            _add_external_data(proto, path)
        self.onnx = import_model(path, proto if changed else None)
        self.description, self.any_size = read_description(proto, path), any_size
        if len(self.onnx.inputs) != 1 or self.onnx.inputs[0].dtype.kind != "f":
            raise FormatError(f"{path}: got the inputs {list(self.onnx.inputs)}, expected one, of float images")

    def members(self) -> Any:
        return self.onnx.members()

    @property
    def declared_batch(self) -> int | None:
        """None if it is free."""
        return next((size for size in self.onnx.inputs[0].shape[:1] if isinstance(size, int)), None)

    def keep_statistics(self) -> None:
        """Batch normalization uses its stored statistics in training too."""
        for _, variable in self.named_variables():
            variable.frozen |= not variable.trainable

    def wanted_pictures(self) -> tuple[bool | None, tuple[int, int] | None]:
        """Whether it takes colour, and its height and width. Each is None where the file leaves it open."""
        match self.onnx.inputs[0].shape[1:]:
            case (1 | 3 as channels, height, width) | (height, width, 1 | 3 as channels):
                pass
            case (height, width):
                channels = 1
            case (int(count),) if any(count == c * math.isqrt(count // c) ** 2 for c in (1, 3)):
                channels = 1 if math.isqrt(count) ** 2 == count else 3
                height = width = math.isqrt(count // channels)
            case _:
                return None, None
        return channels == 3, (height, width) if isinstance(height, int) and isinstance(width, int) else None

    def _fitted(self, x: Tensor) -> Tensor:
        wanted, is_grey = self.onnx.inputs[0].shape, x.shape[1] == 1
        images = [x, F.broadcast_to(x, (x.shape[0], 3, *x.shape[2:]))] if is_grey else [x]
        layouts = [(form, axis) for y in images for form, axis in ((y, 1), (F.transpose(y, (0, 2, 3, 1)), 3))]
        flat = F.reshape(x, (x.shape[0], math.prod(x.dims[1:])))
        for form in (*(form for form, _ in layouts), flat, *([x[:, 0]] if is_grey else [])):
            sizes = zip(wanted[1:], form.shape[1:], strict=False)
            if form.ndim == len(wanted) and all(not isinstance(size, int) or size == given for size, given in sizes):
                return form
        for form, axis in layouts if self.any_size and len(wanted) == 4 else ():
            if form.shape[axis] == wanted[axis]:
                return form
        raise ShapeError(f"the model takes {wanted}, but the data has images of {x.shape[1:]}")

    def _first_output(self, x: Tensor) -> Tensor:
        outputs = self.onnx(x)
        first: Tensor = outputs[0] if isinstance(outputs, tuple) else outputs
        return first

    def _takes_batches(self, x: Tensor) -> bool:
        """An exporter that was shown one image may have written that 1 into a reshape."""
        try:
            return self._first_output(sg.input("x", (PROBE_BATCH, *x.shape[1:]), x.dtype)).shape[:1] == (PROBE_BATCH,)
        except ShapeError:
            return False

    def forward(self, x: Tensor) -> Tensor:
        x = F.cast(self._fitted(x), self.onnx.inputs[0].dtype)
        if self.declared_batch == 1 and not self._takes_batches(x):
            self.keep_statistics()  # Those of a single image are no use.
            y = sg.vmap(lambda image: self._first_output(image[None]))(x)
            y = y[:, 0] if y.shape[1:2] == (1,) else y
        else:
            y = self._first_output(x)
        if y.dtype.kind != "f" or y.ndim < 2 or any(size != 1 for size in y.shape[2:]):
            raise ShapeError(f"the model returns {y.dtype}{y.shape}, expected float scores of (batch, classes)")
        return F.cast(F.reshape(y, y.shape[:2]), "float32")
