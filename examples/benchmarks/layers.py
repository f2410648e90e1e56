"""The layers that workloads are written in. Each engine fills in the methods that start with an underscore."""

import math

import numpy as np

RATE = {"adam": 1e-3, "momentum": 1e-2, "sgd": 1e-5}
MOMENTUM = {"momentum": 0.9, "sgd": 0.0}


class Layers:
    """Creates weights in call order and replays them on later passes."""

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
