"""The nine workloads on Chainer."""

import chainer
import chainer.functions as F
import numpy as np

from . import RATE, ChainerStyle


class Chainer(ChainerStyle):
    F = F

    def parameter(self, v):
        return chainer.Parameter(v)

    def _sru(self, x, w, b):
        d = x.shape[1]
        z, f, r = F.split_axis(F.convolution_nd(x, w[..., None], F.concat([np.zeros(d, "f4"), b], 0)), 3, 1)
        f, r = F.sigmoid(f), F.sigmoid(r)
        c, cells = np.zeros(x.shape[:2], "f4"), []
        for ft, ut in zip(F.separate(f, 2), F.separate((1 - f) * z, 2)):  # noqa: B905 (Chainer runs on Python 3.9)
            c = ft * c + ut
            cells.append(c)
        return r * F.tanh(F.stack(cells, 2)) + (1 - r) * x

    def build(self, work, x, t):
        work.forward(self, x[:2])
        link = chainer.Link()
        with link.init_scope():
            for i, p in enumerate(self.params):
                setattr(link, f"p{i}", p)
        kind = chainer.optimizers.Adam if work.optimizer == "adam" else chainer.optimizers.MomentumSGD
        opt = kind(RATE[work.optimizer]).setup(link)

        def step():
            self.cursor = 0
            link.cleargrads()
            loss = F.softmax_cross_entropy(work.forward(self, x), t)
            loss.backward()
            opt.update()
            return float(loss.array)

        return step
