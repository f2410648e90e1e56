"""The workloads on staticgraph and on Chainer."""

import numpy as np
from layers import MOMENTUM, RATE, Layers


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


class Chainer(ChainerStyle):
    def __init__(self):
        super().__init__()
        import chainer

        self.C, self.F = chainer, chainer.functions

    def parameter(self, v):
        return self.C.Parameter(v)

    def _sru(self, x, w, b):
        F, d = self.F, x.shape[1]
        z, f, r = F.split_axis(F.convolution_nd(x, w[..., None], F.concat([np.zeros(d, "f4"), b], 0)), 3, 1)
        f, r = F.sigmoid(f), F.sigmoid(r)
        c, cells = np.zeros(x.shape[:2], "f4"), []
        for ft, ut in zip(F.separate(f, 2), F.separate((1 - f) * z, 2)):  # noqa: B905 (Chainer runs on Python 3.9)
            c = ft * c + ut
            cells.append(c)
        return r * F.tanh(F.stack(cells, 2)) + (1 - r) * x

    def build(self, work, x, t):
        work.model(self, x[:2])
        link = self.C.Link()
        with link.init_scope():
            for i, p in enumerate(self.params):
                setattr(link, f"p{i}", p)
        kind = self.C.optimizers.Adam if work.optimizer == "adam" else self.C.optimizers.MomentumSGD
        opt = kind(RATE[work.optimizer]).setup(link)

        def step():
            self.cursor = 0
            link.cleargrads()
            loss = self.F.softmax_cross_entropy(work.model(self, x), t)
            loss.backward()
            opt.update()
            return float(loss.array)

        return step


class StaticGraph(ChainerStyle):
    def __init__(self, backend):
        super().__init__()
        import networkx  # noqa: F401  (an import, so outside the timed first step)

        import staticgraph as sg
        import staticgraph.functions as F
        from staticgraph import optim

        self.sg, self.F, self.optim, self.backend = sg, F, optim, backend

    def parameter(self, v):
        return self.sg.parameter(v, name=f"p{len(self.params)}")

    def _sru(self, x, w, b):
        return self.F.sru(x, w, b)[0]

    def _lookup(self, ids, w, sparse):
        return self.F.embed_id(ids, w)

    def _layer_norm(self, x, g, b):
        return self.F.layer_normalization(x, g, b)

    def _recurrent(self, cell, x, *weights):
        return getattr(self.F, f"{cell}_sequence")(x, *weights)[0]

    def tanh(self, x):
        return self.F.tanh(x)

    def gelu(self, x):
        return self.F.gelu(x)

    def sigmoid(self, x):
        return self.F.sigmoid(x)

    def silu(self, x):
        return self.F.silu(x)

    def hard_swish(self, x):
        return self.F.hard_swish(x)

    def doubled(self, image):
        return self.F.unpooling_2d(image, 2, cover_all=False)

    def _group_norm(self, x, groups, g, b):
        return self.F.group_normalization(x, groups, g, b)

    def from_tokens(self, tokens, like):
        return tokens.transpose(0, 2, 1).reshape(like.shape)

    def laplacian(self, field, x):
        slopes = self.sg.grad(field(x), x)
        return sum(self.sg.grad(slopes[:, axis], x)[:, axis : axis + 1] for axis in range(x.shape[1]))

    def mean_over_time(self, x):
        return self.F.mean(x, 1)

    def to_tokens(self, image):
        return image.reshape(*image.shape[:2], -1).transpose(0, 2, 1)

    def self_attention(self, qkv, causal):
        heads = self.F.scaled_dot_product_attention(*qkv.transpose(2, 0, 3, 1, 4), causal=causal)
        return heads.transpose(0, 2, 1, 3)

    def iterate(self, advance, y, steps):
        return self.sg.scan(lambda y, _: (advance(y), None), y, length=steps)[0]

    def function(self, work, x, t, **options):
        xs, ts = self.sg.input("x", x.shape, x.dtype), self.sg.input("t", t.shape, t.dtype)
        loss = (self.F.softmax_cross_entropy if work.classes else self.F.mean_squared_error)(work.model(self, xs), ts)
        rate = RATE[work.optimizer]
        opt = (
            self.optim.Adam(self.params, lr=rate)
            if work.optimizer == "adam"
            else self.optim.SGD(self.params, lr=rate, momentum=MOMENTUM[work.optimizer])
        )
        return self.sg.compile([xs, ts], loss, updates=opt.minimize(loss), backend=self.backend, **options)

    def build(self, work, x, t):
        function = self.function(work, x, t)
        return lambda: float(function(x, t))
