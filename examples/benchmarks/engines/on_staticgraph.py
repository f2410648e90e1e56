"""The workloads on staticgraph. `against` runs this on older releases too."""

import networkx  # noqa: F401  (an import, so outside the timed first step)

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import optim

from . import MOMENTUM, RATE, ChainerStyle


class StaticGraph(ChainerStyle):
    F = F
    tanh = staticmethod(F.tanh)
    gelu = staticmethod(F.gelu)
    sigmoid = staticmethod(F.sigmoid)
    silu = staticmethod(F.silu)
    hard_swish = staticmethod(F.hard_swish)

    def __init__(self, **options):
        super().__init__()
        self.options = {"backend": "native"} | options

    def parameter(self, v):
        return sg.parameter(v, name=f"p{len(self.params)}")

    def _sru(self, x, w, b):
        return F.sru(x, w, b)[0]

    def _lookup(self, ids, w, sparse):
        return F.embed_id(ids, w)

    def _layer_norm(self, x, g, b):
        return F.layer_normalization(x, g, b)

    def _recurrent(self, cell, x, *weights):
        return getattr(F, f"{cell}_sequence")(x, *weights)[0]

    def doubled(self, image):
        return F.unpooling_2d(image, 2, cover_all=False)

    def _group_norm(self, x, groups, g, b):
        return F.group_normalization(x, groups, g, b)

    def from_tokens(self, tokens, like):
        return tokens.transpose(0, 2, 1).reshape(like.shape)

    def laplacian(self, field, x):
        slopes = sg.grad(field(x), x)
        return sum(sg.grad(slopes[:, axis], x)[:, axis : axis + 1] for axis in range(x.shape[1]))

    def mean_over_time(self, x):
        return F.mean(x, 1)

    def to_tokens(self, image):
        return image.reshape(*image.shape[:2], -1).transpose(0, 2, 1)

    def self_attention(self, qkv, causal):
        heads = F.scaled_dot_product_attention(*qkv.transpose(2, 0, 3, 1, 4), causal=causal)
        return heads.transpose(0, 2, 1, 3)

    def iterate(self, advance, y, steps):
        return sg.scan(lambda y, _: (advance(y), None), y, length=steps)[0]

    def updates(self, optimizer, loss):
        return optimizer.minimize(loss)

    def function(self, work, **options):
        """The compiled step. ``options`` go to ``sg.compile``."""
        x = sg.input("x", work.x, "int32" if work.tokens else "float32")
        t = sg.input("t", work.t, "int32" if work.classes else "float32")
        loss = (F.softmax_cross_entropy if work.classes else F.mean_squared_error)(work.forward(self, x), t)
        if work.optimizer == "adam":
            optimizer = optim.Adam(self.params, RATE["adam"])
        else:
            optimizer = optim.SGD(self.params, RATE[work.optimizer], MOMENTUM[work.optimizer])
        return sg.compile([x, t], loss, updates=self.updates(optimizer, loss), **self.options, **options)

    def build(self, work, x, t):
        function = self.function(work)
        if self.options["backend"] == "cupy":
            import cupy  # After the backend, whose error says what to install.

            x, t = cupy.asarray(x), cupy.asarray(t)
        return lambda: float(function(x, t))


class Trained(StaticGraph):
    """Normalizes by stored statistics, as a model does once it is trained."""

    def _norm(self, x, g, b):
        mean, var = self.rng.normal(0, 0.1, g.shape), self.rng.uniform(0.5, 1.5, g.shape)
        return F.fixed_batch_normalization(x, g, b, sg.state(mean.astype("f4")), sg.state(var.astype("f4")))
