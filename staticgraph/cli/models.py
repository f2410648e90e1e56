"""What ``staticgraph train`` trains: a built-in or imported network, behind the scaling of the raw values."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import ArgumentError, NumericsError, ShapeError, Tensor, Variable, nn
from staticgraph.cli.arrays import Array, in_batches, on_host
from staticgraph.cli.description import value_range
from staticgraph.cli.imported import Imported, are_probabilities, keep_tables, naming
from staticgraph.cli.last_layer import Features, WithNewLayer, probe_error
from staticgraph.cli.record import NETWORKS, SCALINGS, Scaling, Settings
from staticgraph.data import Dataset

SAMPLE_IMAGES = 256  # On which an imported model is tried.
GENTLE_STEP, SMALLEST_SIZE = 0.005, 0.01  # A step of a trained array, as a share of its root mean square.
CLEARLY_BETTER = 0.8  # An unusual scaling must bring the error down to this share.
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


BUILT_IN = dict(zip(NETWORKS, (_cnn, _resnet, _mlp), strict=True))


@dataclass(frozen=True)
class Classifier:
    network: nn.Module
    scaling: Scaling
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

    def rate_limits(self) -> dict[Variable, float]:
        """The highest rate of each older array before a new last layer. Adam's steps are about as large as the rate."""
        if not isinstance(self.network, WithNewLayer):
            return {}
        sizes = {
            old: math.sqrt(np.mean(np.square(old.value, dtype=np.float64))) for old in self.network.body.parameters()
        }
        return {old: GENTLE_STEP * max(size, SMALLEST_SIZE) for old, size in sizes.items()}


def _scalings(images: Array) -> dict[str, tuple[Array, Array]]:
    """For each scaling, what is subtracted from each channel, and what it is then divided by."""
    count = min(len(images), 1 + SAMPLE_VALUES // images[0].size)
    sample = images[np.random.default_rng(0).permutation(len(images))[:count]].astype(np.float64)
    mean, deviation = sample.mean((0, 2, 3), keepdims=True), sample.std((0, 2, 3), keepdims=True)
    top = max(abs(float(images.min())), abs(float(images.max())))
    constant = np.ptp(sample, axis=(0, 2, 3), keepdims=True) == 0
    pairs = {"standard": (mean, np.where(constant, top or 1, deviation)), "unit": (0, top or 1), "none": (0, 1)}
    return {name: (np.asarray(a, np.float32), np.asarray(b, np.float32)) for name, (a, b) in pairs.items()}


class _Trial:
    """An ONNX file says neither how its inputs were scaled nor whether it ends in a softmax, so try it on a sample."""

    def __init__(self, data: Dataset, settings: Settings, backend: str | None) -> None:
        self.data, self.settings, self.backend = data, settings, backend
        self.x, self.scalings = sg.input("x", ("batch", *data.x_train.shape[1:])), _scalings(data.x_train)
        self.rows = np.random.default_rng(0).permutation(len(data.x_train))[:SAMPLE_IMAGES]

    def outputs(self, network: nn.Module) -> dict[Scaling, Array]:
        """On the sample, under each scaling that is in question."""
        size, y = self.settings.batch_size, network(self.x)
        function, found = sg.compile([self.x], y, backend=self.backend), {}
        try:
            function.plan(batch=size)
        except ShapeError as error:
            raise ShapeError(
                f"it cannot take batches of {size}, so export it with a free batch size: {error}"
            ) from None
        for name in [self.settings.scaling] if self.settings.scaling else SCALINGS:
            shift, spread = self.scalings[name]
            results = [
                on_host(function((self.data.x_train[rows] - shift) / spread)) for rows in in_batches(self.rows, size)
            ]
            if len(results[0]) != size:
                raise ShapeError(f"the model returns {y.shape}, expected a row for each of {size} images")
            found[name] = np.concatenate(results)[: len(self.rows)]
        return found

    def as_it_is(self, network: Imported) -> Classifier:
        outputs, labels, losses = self.outputs(network), self.data.y_train[self.rows], {}
        gives_probabilities = all(map(are_probabilities, outputs.values()))
        for name, scores in outputs.items():
            with np.errstate(all="ignore"):
                logits = np.log(scores + 1e-30) if gives_probabilities else scores
                each = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(labels)), labels]
            losses[name] = np.nan_to_num(each.mean(), nan=np.inf)
        best = min(losses, key=losses.__getitem__)
        if self.settings.scaling is None and losses[best] > 0.9 * math.log(scores.shape[1]):
            best = _usual_scaling(network, self.data)  # It does no better than a guess, so it has not learnt this data.
        return Classifier(network, best, *self.scalings[best], gives_probabilities)

    def with_new_layer(self, network: Imported) -> Classifier:
        network.keep_statistics()  # New ones would shift the features under the new layer faster than it learns.
        body = Features(network, self.x)
        features, usual = self.outputs(body), _usual_scaling(network, self.data)
        errors = {name: probe_error(rows, self.data.y_train[self.rows]) for name, rows in features.items()}
        best = min(errors, key=lambda name: errors[name] * (CLEARLY_BETTER if name == usual else 1))
        if math.isinf(errors[best]):
            raise NumericsError("the model's features of these images are not finite; try another --scaling")
        return Classifier(WithNewLayer(body, features[best], self.data.classes), best, *self.scalings[best])


def _usual_scaling(network: Imported, data: Dataset) -> Scaling:
    """A model that this command wrote scales its input itself."""
    known = network.description
    return "none" if known is not None and (known.black, known.white) == value_range(data) else "standard"


def _has_other_classes(network: Imported, scores: Tensor, data: Dataset) -> bool:
    names = None if network.description is None else network.description.class_names
    return scores.shape[1] != data.classes or (None not in (names, data.class_names) and names != data.class_names)


def _fine_tuned(
    network: Imported, data: Dataset, settings: Settings, backend: str | None, new_layer: bool | None
) -> Classifier:
    keep_tables(network)
    trial = _Trial(data, settings, backend)
    scores = network(trial.x)
    if _has_other_classes(network, scores, data) if new_layer is None else new_layer:
        classifier = trial.with_new_layer(network)
    elif scores.dims[1] < data.classes:
        raise ShapeError(f"the model returns {scores.shape}, but the data has {data.classes} classes")
    else:
        classifier = trial.as_it_is(network)
    if settings.freeze:
        last = nn.find_last_layer(trial.x, classifier.network(trial.x)).variables
        for _, variable in classifier.network.named_variables():
            variable.frozen = variable not in last
    if not classifier.network.parameters():
        raise ArgumentError("the model has no float weights to train")
    return classifier


def make_classifier(
    imported: Imported | None, data: Dataset, settings: Settings, backend: str | None, new_layer: bool | None
) -> Classifier:
    """A resumed run says with ``new_layer`` whether its imported model got one. Otherwise the classes decide."""
    sg.seed(settings.seed)
    if imported is not None:
        with naming(settings.model):
            return _fine_tuned(imported, data, settings, backend, new_layer)
    # Running statistics must catch up with the weights within an epoch, however few steps that has.
    decay = min(0.9, max(0.0, 1 - 4 * settings.batch_size / len(data.x_train)))
    body = BUILT_IN[settings.model](data.x_train.shape[1:], decay)
    network = nn.Sequential(*body, nn.Dropout(0.1), nn.Linear(None, data.classes, initialW=0))
    scaling = settings.scaling or "standard"
    return Classifier(network, scaling, *_scalings(data.x_train)[scaling])
