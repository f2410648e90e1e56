"""Small versions of the nine benchmark workloads, with a free batch size.

work = build("lenet")
step = work.step(backend="numpy")
step(*work.batch(4))
"""

from dataclasses import dataclass

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim

CLASSES = 5


def pool(x):
    return F.max_pooling_nd(x, 2)


def global_mean(x):
    return F.mean(x, (2, 3))


def unit(channels, ksize, stride=1, groups=1):
    convolution = nn.Convolution2D(None, channels, ksize, stride, ksize // 2, nobias=True, groups=groups)
    return nn.Sequential(convolution, nn.BatchNormalization(channels))


class Residual(nn.Module):
    def __init__(self, width, stride):
        self.body = nn.Sequential(unit(width, 3, stride), F.relu, unit(width, 3))
        self.shortcut = unit(width, 1, stride) if stride > 1 else None

    def forward(self, x):
        return F.relu(self.body(x) + (x if self.shortcut is None else self.shortcut(x)))


class UNet(nn.Module):
    def __init__(self, width):
        self.first, self.bottom, self.last = (nn.ConvolutionND(3, None, c, 3, pad=1) for c in (width, 2 * width, width))
        self.up = nn.DeconvolutionND(3, None, width, 2, stride=2)
        self.head = nn.ConvolutionND(3, None, CLASSES, 1)

    def forward(self, x):
        skip = F.relu(self.first(x))
        h = self.up(F.relu(self.bottom(pool(skip))))
        return self.head(F.relu(self.last(F.concat([h, skip]))))


class Recurrent(nn.Module):
    def __init__(self, width):
        rng = np.random.default_rng(0)
        self.embed, self.head = nn.EmbedID(CLASSES, width), nn.Linear(CLASSES)
        self.W = [sg.parameter(rng.normal(0, width**-0.5, (3 * width, width)).astype("f4")) for _ in range(2)]
        self.b = [sg.parameter(np.zeros(2 * width, "f4")) for _ in range(2)]

    def forward(self, x):
        h = F.transpose(self.embed(x), (0, 2, 1))
        for W, b in zip(self.W, self.b):
            h = F.sru(h, W, b)[0]
        return F.transpose(self.head(F.transpose(h, (0, 2, 1)), n_batch_axes=2), (0, 2, 1))


def mlp(*widths):
    return nn.Sequential(*(layer for width in widths for layer in (nn.Linear(width), F.relu)), nn.Linear(CLASSES))


def lenet():
    first, second = nn.Convolution2D(None, 4, 5, pad=2), nn.Convolution2D(None, 6, 5, pad=2)
    return nn.Sequential(first, F.relu, pool, second, F.relu, pool, mlp(16))


def resnet(*stem):
    return nn.Sequential(*stem, Residual(4, 1), Residual(8, 2), global_mean, nn.Linear(CLASSES))


def grouped():
    depthwise, narrow = unit(8, 3, groups=8), unit(12, 3, 2, groups=4)
    return nn.Sequential(unit(8, 3), F.relu, depthwise, F.relu, narrow, F.relu, unit(6, 1), global_mean, mlp())


def local():
    first, second = nn.LocalConvolution2D(None, 4, ksize=3), nn.LocalConvolution2D(None, 4, ksize=3, stride=2)
    return nn.Sequential(nn.Convolution2D(None, 4, 3, pad=1), F.relu, pool, first, F.relu, second, F.relu, mlp())


# The model, the shape of one sample, and the optimizer.
RECIPES = {
    "tiny": (lambda: mlp(8, 8), (8,), "adam"),
    "mlp": (lambda: mlp(40, 40), (50,), "adam"),
    "lenet": (lenet, (1, 12, 12), "adam"),
    "resnet20": (lambda: resnet(unit(4, 3), F.relu), (3, 8, 8), "momentum"),
    "resnet18": (lambda: resnet(unit(4, 7, 2), F.relu, pool), (3, 20, 20), "momentum"),
    "grouped": (grouped, (3, 8, 8), "momentum"),
    "unet3d": (lambda: UNet(3), (1, 4, 6, 4), "adam"),
    "local": (local, (3, 14, 14), "momentum"),
    "sru": (lambda: Recurrent(8), (6,), "adam"),
}
NAMES = tuple(RECIPES)


@dataclass
class Workload:
    model: nn.Module
    x: sg.Tensor
    t: sg.Tensor
    loss: sg.Tensor
    optimizer: object

    def step(self, **options):
        """The training step, from x and t to the loss. ``options`` go to ``sg.compile``."""
        return sg.compile([self.x, self.t], self.loss, updates=self.optimizer.minimize(self.loss), **options)

    def inference(self, **options):
        """From x to the class scores."""
        return sg.compile([self.x], self.model(self.x), **options)

    def batch(self, size=4, seed=1):
        """Random values for x and t."""
        rng, shape = np.random.default_rng(seed), (size, *self.x.shape[1:])
        x = rng.normal(size=shape) if self.x.dtype.kind == "f" else rng.integers(0, CLASSES, shape)
        return x.astype(self.x.dtype), rng.integers(0, CLASSES, (size, *self.t.shape[1:])).astype("int32")


def build(name):
    """A new copy of a workload, always from the same weights."""
    make, sample, optimizer = RECIPES[name]
    sg.seed(0)
    model, x = make(), sg.input("x", ("batch", *sample), "int32" if name == "sru" else "float32")
    scores = model(x, train=True)
    t = sg.input("t", ("batch", *scores.shape[2:]), "int32")
    params = model.parameters()
    rule = optim.Adam(params, lr=1e-3) if optimizer == "adam" else optim.SGD(params, lr=1e-2, momentum=0.9)
    return Workload(model, x, t, F.softmax_cross_entropy(scores, t), rule)
