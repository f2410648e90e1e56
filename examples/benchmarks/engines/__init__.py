"""The layers that the models are written in, and the engines that fill them in.

An engine's ``build(work, x, t)`` gives a function that takes one training step and returns the loss.
"""

import importlib
import math

import numpy as np

RATE = {"adam": 1e-3, "momentum": 1e-2, "sgd": 1e-5}
MOMENTUM = {"momentum": 0.9, "sgd": 0.0}
# "-cl" is channels-last, and "compile" is torch.compile.
ENGINES = {
    "native": ("StaticGraph", {"backend": "native"}),
    "native-bf16": ("StaticGraph", {"backend": "native", "precision": "bfloat16"}),
    "numpy": ("StaticGraph", {"backend": "numpy"}),
    "cupy": ("StaticGraph", {"backend": "cupy"}),
    "torch": ("Torch", {}),
    "torch-cl": ("Torch", {"channels_last": True}),
    "torch-bf16": ("Torch", {"channels_last": True, "autocast": True}),
    "compile": ("Torch", {"mode": "default"}),
    "compile-cl": ("Torch", {"mode": "default", "channels_last": True}),
    "compile-bf16": ("Torch", {"mode": "default", "channels_last": True, "autocast": True}),
    "cuda": ("Torch", {"device": "cuda"}),
    "cuda-graphs": ("Torch", {"device": "cuda", "mode": "reduce-overhead"}),
    "jax": ("Jax", {}),
    "chainer": ("Chainer", {}),
}
OURS = ("native", "native-bf16", "numpy", "cupy")


def make_engine(name):
    """Imports only that engine."""
    kind, options = ENGINES[name]
    return getattr(importlib.import_module(f".on_{kind.lower()}", __name__), kind)(**options)


class Layers:
    """Creates weights in call order and replays them on later passes. So all engines start from the same ones."""

    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.params = []
        self.cursor = 0

    def weight(self, shape, fan_in=None, fill=0.0):
        if self.cursor == len(self.params):
            value = self.rng.normal(0, fan_in**-0.5, shape) if fan_in else np.full(shape, fill)
            self.params.append(self.parameter(value.astype("f4")))
        self.cursor += 1
        return self.params[self.cursor - 1]

    def channels(self, x):
        return x.shape[1]

    def space(self, x):
        return tuple(x.shape[2:])

    def image(self, x):
        return x

    channels_first = image

    def linear(self, x, n):
        return self._linear(x, self.weight((n, x.shape[1]), x.shape[1]), self.weight((n,)))

    def conv(self, x, n, k, stride=1, pad=0, groups=1, bias=False, dilate=1):
        shape = (n, self.channels(x) // groups) + (k,) * len(self.space(x))
        w = self.weight(shape, math.prod(shape[1:]))
        return self._conv(x, w, self.weight((n,)) if bias else None, stride, pad, groups, dilate)

    def deconv(self, x, n):
        c = self.channels(x)
        return self._deconv(x, self.weight((c, n) + (2,) * len(self.space(x)), c), self.weight((n,)))

    def local_conv(self, x, n, k, stride):
        c, out = self.channels(x), tuple((s - k) // stride + 1 for s in self.space(x))
        return self._local(x, self.weight((n, *out, c, k, k), c * k * k), self.weight((n, *out)), stride)

    def batch_norm(self, x):
        c = self.channels(x)
        return self._norm(x, self.weight((c,), fill=1.0), self.weight((c,)))

    def group_norm(self, x, groups):
        c = self.channels(x)
        return self._group_norm(x, groups, self.weight((c,), fill=1.0), self.weight((c,)))

    def gated(self, image, gates):
        return image * gates.reshape(*gates.shape, 1, 1)

    def embed(self, x, vocabulary, d):
        return self._embed(x, self.weight((vocabulary, d), 1))

    def sru(self, x):
        d = self.channels(x)
        return self._sru(x, self.weight((3 * d, d), d), self.weight((2 * d,)))

    # From here on, sequences are (batch, time, features).
    def dense(self, x, n):
        return self._linear(x, self.weight((n, x.shape[-1]), x.shape[-1]), self.weight((n,)))

    def lookup(self, ids, rows, width, sparse=False):
        return self._lookup(ids, self.weight((rows, width), 1), sparse)

    def layer_norm(self, x):
        return self._layer_norm(x, self.weight((x.shape[-1],), fill=1.0), self.weight((x.shape[-1],)))

    def recurrent(self, cell, x, n):
        rows = n * {"lstm": 4, "gru": 3}[cell]
        matrices = [self.weight((rows, width), width) for width in (x.shape[-1], n)]
        return self._recurrent(cell, x, *matrices, self.weight((rows,)), self.weight((rows,)))


class ChainerStyle(Layers):
    """What Chainer and staticgraph spell alike."""

    def relu(self, x):
        return self.F.relu(x)

    def flatten(self, x):
        return self.F.reshape(x, (x.shape[0], -1))

    def concat(self, a, b):
        return self.F.concat([a, b], 1)

    def global_mean(self, x):
        return self.F.mean(x, axis=(2, 3))

    def max_pool(self, x):
        return self.F.max_pooling_nd(x, 2, cover_all=False)

    def token_rows(self, x):
        return self.F.reshape(self.F.transpose(x, (0, 2, 1)), (-1, x.shape[1]))

    def _linear(self, x, w, b):
        return self.F.linear(x, w, b, n_batch_axes=x.ndim - 1)

    def _conv(self, x, w, b, s, p, g, d):
        return self.F.convolution_nd(x, w, b, stride=s, pad=p, dilate=d, groups=g)

    def _deconv(self, x, w, b):
        return self.F.deconvolution_nd(x, w, b, stride=2)

    def _local(self, x, w, b, s):
        return self.F.local_convolution_2d(x, w, b, stride=s)

    def _norm(self, x, g, b):
        return self.F.batch_normalization(x, g, b, eps=2e-5)

    def _embed(self, x, w):
        return self.F.transpose(self.F.embed_id(x, w), (0, 2, 1))
