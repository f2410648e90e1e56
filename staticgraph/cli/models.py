"""What ``staticgraph train`` trains: a built-in or imported network, behind the scaling of the raw values."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn
from staticgraph.cli.record import SCALINGS, Settings
from staticgraph.data import Dataset
from staticgraph.errors import ArgumentError, BackendError, Error, FormatError, ShapeError
from staticgraph.ir.dtypes import Array, is_float
from staticgraph.ir.tensor import Tensor

SMALLEST_SIDE = 4  # Pooling stops here.
SAMPLE_VALUES = 1 << 22  # Enough for the mean and deviation of the images.

Layers = list[Callable[..., Any]]


def _unit(channels: int, decay: float) -> Layers:
    return [nn.Convolution2D(None, channels, 3, pad=1, nobias=True), nn.BatchNormalization(decay=decay), F.relu]


def _halve(h: Tensor) -> Tensor:
    halved: Tensor = F.max_pooling_2d(h, [min(2, side) for side in h.dims[2:]])
    return halved


def _stages(shape: tuple[int, ...], first_width: int) -> list[tuple[int, Layers]]:
    """The channels of at least three stages, and the pooling after each. Small images are pooled late."""
    pools = max(0, math.ceil(math.log2(max(shape[1:]) / SMALLEST_SIDE)))
    count = max(3, pools)
    return [(min(first_width << i, 128), [_halve] if i >= count - pools else []) for i in range(count)]


class _Residual(nn.Module):
    def __init__(self, channels: int, decay: float) -> None:
        self.branch = nn.Sequential(*_unit(channels, decay), *_unit(channels, decay))

    def forward(self, h: Tensor) -> Any:
        return h + self.branch(h)


def _cnn(shape: tuple[int, ...], decay: float) -> Layers:
    return [layer for width, pool in _stages(shape, 16) for layer in (*_unit(width, decay), *pool)]


def _resnet(shape: tuple[int, ...], decay: float) -> Layers:
    layers: Layers = []
    for width, pool in _stages(shape, 32):
        layers += [*_unit(width, decay), *pool, _Residual(width, decay)]
    return layers


def _mlp(shape: tuple[int, ...], decay: float) -> Layers:
    return [nn.Linear(None, 256), F.relu, nn.Linear(None, 256), F.relu]


BUILT_IN = {"cnn": _cnn, "resnet": _resnet, "mlp": _mlp}


@contextmanager
def naming(path: object) -> Iterator[None]:
    """Put the model's file at the head of a refusal."""
    try:
        yield
    except Error as error:
        if isinstance(error, BackendError) or str(path) in str(error):
            raise
        raise FormatError(f"{path}: {error}") from None


def import_model(path: Path) -> Any:
    with naming(path):
        return sg.import_onnx(path)


class _Imported(nn.Module):
    """Hands ``(n, c, h, w)`` to an ONNX model in the form that it declares, and takes class scores from it."""

    def __init__(self, path: Path) -> None:
        self.onnx = import_model(path)
        if len(self.onnx.inputs) != 1 or not is_float(self.onnx.inputs[0].dtype):
            raise FormatError(f"{path}: got the inputs {list(self.onnx.inputs)}, expected one, of float images")

    def members(self) -> Any:
        return self.onnx.members()

    def forward(self, x: Tensor) -> Tensor:
        wanted = self.onnx.inputs[0]
        forms = [x, F.transpose(x, (0, 2, 3, 1)), F.reshape(x, (x.shape[0], math.prod(x.dims[1:])))]
        for form in [*forms, x[:, 0]] if x.shape[1] == 1 else forms:
            sizes = zip(wanted.shape[1:], form.shape[1:], strict=False)
            if form.ndim == wanted.ndim and all(not isinstance(size, int) or size == given for size, given in sizes):
                break
        else:
            raise ShapeError(f"the model takes {wanted.shape}, but the data has images of {x.shape[1:]}")
        y = self.onnx(F.cast(form, wanted.dtype))
        y = y[0] if isinstance(y, tuple) else y
        if not is_float(y.dtype) or y.ndim < 2 or any(size != 1 for size in y.shape[2:]):
            raise ShapeError(f"the model returns {y.dtype}{y.shape}, expected float scores of (batch, classes)")
        return F.cast(F.reshape(y, y.shape[:2]), "float32")


@dataclass(frozen=True)
class Classifier:
    network: nn.Module
    scaling: str
    shift: Array
    spread: Array
    gives_probabilities: bool = False

    def scores(self, x: Tensor, train: bool = False) -> Tensor:
        """The network's output, from raw values."""
        y: Tensor = self.network(x if self.scaling == "none" else (x - self.shift) / self.spread, train=train)
        return y

    def logits(self, x: Tensor, train: bool = False) -> Tensor:
        y = self.scores(x, train)
        return F.log(y + 1e-30) if self.gives_probabilities else y


def _scalings(images: Array) -> dict[str, tuple[Array, Array]]:
    """For each scaling, what is subtracted from each channel, and what it is then divided by."""
    count = min(len(images), 1 + SAMPLE_VALUES // images[0].size)
    sample = images[np.random.default_rng(0).permutation(len(images))[:count]].astype(np.float64)
    mean, deviation = sample.mean((0, 2, 3), keepdims=True), sample.std((0, 2, 3), keepdims=True)
    top = max(abs(float(images.min())), abs(float(images.max())))
    constant = np.ptp(sample, axis=(0, 2, 3), keepdims=True) == 0
    pairs = {"standard": (mean, np.where(constant, top or 1, deviation)), "unit": (0, top or 1), "none": (0, 1)}
    return {name: (np.asarray(a, np.float32), np.asarray(b, np.float32)) for name, (a, b) in pairs.items()}


def _try_imported(network: nn.Module, data: Dataset, settings: Settings, backend: str | None) -> Classifier:
    """An ONNX file says neither how its inputs were scaled nor whether it ends in a softmax, so try it on a sample."""
    x, size = sg.input("x", ("batch", *data.x_train.shape[1:])), settings.batch_size
    y = network(x)
    if not network.parameters():
        raise ArgumentError("the model has no float weights to train")
    predict = sg.compile([x], y, backend=backend)
    try:
        predict.plan(batch=size)
    except ShapeError as error:
        raise ShapeError(f"it cannot take batches of {size}, so export it with a free batch size: {error}") from None
    rows = np.resize(np.random.default_rng(0).permutation(len(data.x_train)), (math.ceil(256 / size), size))
    scalings, losses, probabilities = _scalings(data.x_train), {}, []
    for name in [settings.scaling] if settings.scaling else SCALINGS:
        shift, spread = scalings[name]
        scores = np.concatenate([on_host(predict((data.x_train[batch] - shift) / spread)) for batch in rows])
        if len(scores) != rows.size or scores.shape[1] < data.classes:
            raise ShapeError(f"the model returns {y.shape}, but the data has {data.classes} classes")
        probabilities.append(scores.min() >= 0 and np.allclose(scores.sum(axis=1), 1, atol=1e-2))
        with np.errstate(all="ignore"):
            logits = np.log(scores + 1e-30) if probabilities[-1] else scores
            each = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(rows.size), data.y_train[rows.ravel()]]
        losses[name] = np.nan_to_num(each.mean(), nan=np.inf)
    best = min(losses, key=losses.__getitem__)
    if settings.scaling is None and losses[best] > 0.9 * math.log(scores.shape[1]):
        best = "standard"  # It does no better than a guess with any of them, so it has not learnt this data.
    return Classifier(network, best, *scalings[best], gives_probabilities=all(probabilities))


def on_host(result: Any) -> Array:
    """A function's result as a NumPy array, whichever backend made it."""
    return np.asarray(result.get() if hasattr(result, "get") else result)


def make_classifier(data: Dataset, settings: Settings, backend: str | None) -> Classifier:
    sg.seed(settings.seed)
    if settings.model not in BUILT_IN:
        with naming(settings.model):
            return _try_imported(_Imported(Path(settings.model)), data, settings, backend)
    # Running statistics must catch up with the weights within an epoch, however few steps that has.
    decay = min(0.9, max(0.0, 1 - 4 * settings.batch_size / len(data.x_train)))
    body = BUILT_IN[settings.model](data.x_train.shape[1:], decay)
    network = nn.Sequential(*body, nn.Dropout(0.1), nn.Linear(None, data.classes, initialW=0))
    scaling = settings.scaling or "standard"
    return Classifier(network, scaling, *_scalings(data.x_train)[scaling])
