"""One training step of a workload on each engine, from the same weights.

Run by compare.py as `engines.py ENGINE WORKLOADS_FILE NAME`: it builds the step, prints a JSON line,
then times one burst of steps for each line on its standard input.
"""

import importlib
import json
import math
import statistics
import sys
import time
from pathlib import Path

import numpy as np

RATE = {"adam": 1e-3, "momentum": 1e-2}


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

    def conv(self, x, n, k, stride=1, pad=0, groups=1, bias=False):
        shape = (n, self.channels(x) // groups) + (k,) * len(self.space(x))
        w = self.weight(shape, math.prod(shape[1:]))
        return self._conv(x, w, self.weight((n,)) if bias else None, stride, pad, groups)

    def deconv(self, x, n):
        c = self.channels(x)
        return self._deconv(x, self.weight((c, n) + (2,) * len(self.space(x)), c), self.weight((n,)))

    def local_conv(self, x, n, k, stride):
        c, out = self.channels(x), tuple((s - k) // stride + 1 for s in self.space(x))
        return self._local(x, self.weight((n, *out, c, k, k), c * k * k), self.weight((n, *out)), stride)

    def batch_norm(self, x):
        c = self.channels(x)
        return self._norm(x, self.weight((c,), fill=1.0), self.weight((c,)))

    def embed(self, x, vocabulary, d):
        return self._embed(x, self.weight((vocabulary, d), 1))

    def sru(self, x):
        d = self.channels(x)
        return self._sru(x, self.weight((3 * d, d), d), self.weight((2 * d,)))


class Torch(Layers):
    def __init__(self, compiled, channels_last):
        super().__init__()
        import torch
        import torch._dynamo

        self.T, self.F, self.compiled, self.last = torch, torch.nn.functional, compiled, channels_last

    def image(self, x):
        formats = {4: self.T.channels_last, 5: self.T.channels_last_3d}
        return x.to(memory_format=formats[x.ndim]) if self.last and x.ndim in formats else x

    def parameter(self, v):
        return self.image(self.T.from_numpy(v)).requires_grad_()

    def relu(self, x):
        return self.F.relu(x)

    def flatten(self, x):
        return x.flatten(1)

    def concat(self, a, b):
        return self.T.cat([a, b], 1)

    def global_mean(self, x):
        return x.mean((2, 3))

    def max_pool(self, x):
        return getattr(self.F, f"max_pool{x.ndim - 2}d")(x, 2)

    def channels(self, x):
        return x.shape[-1] if getattr(self, "rows", False) else x.shape[1]

    def token_rows(self, x):
        return x.transpose(0, 1).flatten(0, 1)

    def _linear(self, x, w, b):
        return self.F.linear(x, w, b)

    def _conv(self, x, w, b, s, p, g):
        return getattr(self.F, f"conv{x.ndim - 2}d")(x, w, b, s, p, 1, g)

    def _deconv(self, x, w, b):
        return getattr(self.F, f"conv_transpose{x.ndim - 2}d")(x, w, b, 2)

    def _norm(self, x, g, b):
        return self.F.batch_norm(x, None, None, g, b, True, eps=2e-5)

    def _embed(self, x, w):
        self.rows = True
        return self.F.embedding(x.T, w)

    def _local(self, x, w, b, s):
        k = w.shape[-1]
        return self.T.einsum("ncijkl,oijckl->noij", x.unfold(2, k, s).unfold(3, k, s), w) + b

    def _sru(self, x, w, b):
        z, f, r = (x @ w.T).chunk(3, -1)
        bf, br = b.chunk(2)
        f, r = self.T.sigmoid(f + bf), self.T.sigmoid(r + br)
        c, cells = self.T.zeros_like(x[0]), []
        for ft, ut in zip(f.unbind(), ((1 - f) * z).unbind(), strict=True):
            c = self.T.addcmul(ut, ft, c)
            cells.append(c)
        return r * self.T.tanh(self.T.stack(cells)) + (1 - r) * x

    def build(self, work, x, t):
        def loss_of(x, t):
            self.cursor = 0
            return self.F.cross_entropy(work.model(self, x), t)

        x, t = self.T.from_numpy(x), self.T.from_numpy(t).long()
        with self.T.no_grad():
            loss_of(x[:2], t[: len(t) * 2 // len(x)])
        rate, optim = RATE[work.optimizer], self.T.optim
        opt = (
            optim.Adam(self.params, rate, fused=True)
            if work.optimizer == "adam"
            else optim.SGD(self.params, rate, 0.9, fused=True)
        )
        forward = self.T.compile(loss_of, dynamic=False) if self.compiled else loss_of

        def step():
            opt.zero_grad()
            loss = forward(x, t)
            loss.backward()
            opt.step()
            return loss.item()

        return step


class Jax(Layers):
    """Activations are channels-last, XLA's faster layout on a CPU."""

    def __init__(self):
        super().__init__()
        import jax
        import optax

        self.J, self.N, self.L, self.optax = jax, jax.numpy, jax.lax, optax

    def parameter(self, v):
        return v

    def channels(self, x):
        return x.shape[-1]

    def space(self, x):
        return x.shape[1:-1]

    def image(self, x):
        return self.N.moveaxis(x, 1, -1)

    def channels_first(self, x):
        return self.N.moveaxis(x, -1, 1)

    def relu(self, x):
        return self.J.nn.relu(x)

    def flatten(self, x):
        return self.channels_first(x).reshape(len(x), -1)

    def concat(self, a, b):
        return self.N.concatenate([a, b], -1)

    def global_mean(self, x):
        return x.mean((1, 2))

    def token_rows(self, x):
        return x.swapaxes(0, 1).reshape(-1, x.shape[-1])

    def _linear(self, x, w, b):
        return x @ w.T + b

    def _embed(self, x, w):
        return self.N.asarray(w)[x.T]

    def max_pool(self, x):
        window = (1,) + (2,) * (x.ndim - 2) + (1,)
        return self.L.reduce_window(x, -np.inf, self.L.max, window, window, "VALID")

    def _axes(self, x, weights):
        s = "DHW"[5 - x.ndim :]
        return (f"N{s}C", weights + s, f"N{s}C")

    def _conv(self, x, w, b, s, p, g):
        n = x.ndim - 2
        y = self.L.conv_general_dilated(
            x, w, (s,) * n, ((p, p),) * n, dimension_numbers=self._axes(x, "OI"), feature_group_count=g
        )
        return y if b is None else y + b

    def _deconv(self, x, w, b):
        return (
            self.L.conv_transpose(
                x, w, (2,) * (x.ndim - 2), "VALID", dimension_numbers=self._axes(x, "OI"), transpose_kernel=True
            )
            + b
        )

    def _norm(self, x, g, b):
        return (x - x.mean((0, 1, 2))) * (g * self.L.rsqrt(x.var((0, 1, 2)) + 2e-5)) + b

    def _local(self, x, w, b, s):
        _, h, v, _, k, _ = w.shape
        taps = self.N.stack(
            [x[:, i : i + s * (h - 1) + 1 : s, j : j + s * (v - 1) + 1 : s] for i in range(k) for j in range(k)], -1
        )
        return self.N.einsum("nijck,oijck->nijo", taps, w.reshape(*w.shape[:4], -1)) + self.N.moveaxis(b, 0, -1)

    def _sru(self, x, w, b):
        z, f, r = self.N.split(x @ w.T, 3, -1)
        bf, br = self.N.split(b, 2)
        f, r = self.J.nn.sigmoid(f + bf), self.J.nn.sigmoid(r + br)
        _, cells = self.L.scan(lambda c, a: (a[0] * c + a[1],) * 2, self.N.zeros_like(x[0]), (f, (1 - f) * z))
        return r * self.N.tanh(cells) + (1 - r) * x

    def build(self, work, x, t):
        self.J.eval_shape(lambda x: work.model(self, x), x)
        rate = RATE[work.optimizer]
        opt = self.optax.adam(rate) if work.optimizer == "adam" else self.optax.sgd(rate, 0.9)
        params = [self.N.asarray(p) for p in self.params]
        state = [params, opt.init(params)]

        def loss_of(params, x, t):
            self.params, self.cursor = params, 0
            logits = self.N.moveaxis(work.model(self, x), 1, -1)
            return self.optax.softmax_cross_entropy_with_integer_labels(logits, t).mean()

        def update(params, slots, x, t):
            loss, grads = self.J.value_and_grad(loss_of)(params, x, t)
            deltas, slots = opt.update(grads, slots)
            return loss, self.optax.apply_updates(params, deltas), slots

        update, x, t = self.J.jit(update, donate_argnums=(0, 1)), self.N.asarray(x), self.N.asarray(t)

        def step():
            loss, *state[:] = update(*state, x, t)
            return float(loss)

        return step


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
        return self.F.linear(x, w, b)

    def _conv(self, x, w, b, s, p, g):
        return self.F.convolution_nd(x, w, b, stride=s, pad=p, groups=g)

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

    def function(self, work, x, t, **options):
        xs, ts = self.sg.input("x", x.shape, x.dtype), self.sg.input("t", t.shape, t.dtype)
        loss = self.F.softmax_cross_entropy(work.model(self, xs), ts)
        rate = RATE[work.optimizer]
        opt = (
            self.optim.Adam(self.params, lr=rate)
            if work.optimizer == "adam"
            else self.optim.SGD(self.params, lr=rate, momentum=0.9)
        )
        return self.sg.compile([xs, ts], loss, updates=opt.minimize(loss), backend=self.backend, **options)

    def build(self, work, x, t):
        function = self.function(work, x, t)
        return lambda: float(function(x, t))


ENGINES = {
    "torch": lambda: Torch(False, False),
    "torch-cl": lambda: Torch(False, True),
    "compile": lambda: Torch(True, False),
    "compile-cl": lambda: Torch(True, True),
    "jax": Jax,
    "chainer": Chainer,
    "native": lambda: StaticGraph("native"),
    "numpy": lambda: StaticGraph("numpy"),
}


def batch(work, seed=1):
    rng = np.random.default_rng(seed)
    x = rng.integers(0, work.classes, work.x).astype("i4") if work.tokens else rng.normal(size=work.x).astype("f4")
    return x, rng.integers(0, work.classes, work.t).astype("i4")


def resident_mb(field):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) / 1024 for line in status if line.startswith(field))


def burst(step, seconds=0.4, most=60):
    """Median milliseconds. The cap keeps a memorised batch from driving the gradients into denormals."""
    times, deadline = [], time.perf_counter() + seconds
    while len(times) < 2 or (time.perf_counter() < deadline and len(times) < most):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def load_workloads(path):
    sys.path.append(str(Path(path).resolve().parent))  # torch.compile needs an importable module
    return importlib.import_module(Path(path).stem).WORKLOADS


def serve(engine, path, name):
    work, layers = load_workloads(path)[name], ENGINES[engine]()
    x, t = batch(work)
    before, start = resident_mb("VmRSS"), time.perf_counter()
    step = layers.build(work, x, t)
    losses = [step()]
    first = time.perf_counter() - start
    print(json.dumps({"first_s": first, "losses": [*losses, step(), step()]}), flush=True)
    for _ in sys.stdin:
        print(json.dumps({"ms": burst(step), "mb": resident_mb("VmHWM") - before}), flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
