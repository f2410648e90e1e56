"""The workloads on JAX."""

import numpy as np
from layers import MOMENTUM, RATE, Layers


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

    def _conv(self, x, w, b, s, p, g, d):
        n = x.ndim - 2
        y = self.L.conv_general_dilated(
            x, w, (s,) * n, ((p, p),) * n, None, (d,) * n, self._axes(x, "OI"), feature_group_count=g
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

    def _lookup(self, ids, w, sparse):
        return self.N.asarray(w)[ids]

    def _layer_norm(self, x, g, b):
        return self.J.nn.standardize(x) * g + b

    def _recurrent(self, cell, x, wx, wh, bx, bh):
        sigmoid, tanh = self.J.nn.sigmoid, self.N.tanh

        def lstm(state, inflow):
            i, f, g, o = self.N.split(inflow + state[0] @ wh.T, 4, -1)
            c = sigmoid(f) * state[1] + sigmoid(i) * tanh(g)
            h = sigmoid(o) * tanh(c)
            return (h, c), h

        def gru(h, inflow):
            ours, theirs = self.N.split(h @ wh.T + bh, 3, -1), self.N.split(inflow, 3, -1)
            new = tanh(theirs[2] + sigmoid(ours[0] + theirs[0]) * ours[2])
            h = new + sigmoid(ours[1] + theirs[1]) * (h - new)
            return h, h

        zeros = self.N.zeros((len(x), wh.shape[1]))
        advance, start, bias = (lstm, (zeros, zeros), bx + bh) if cell == "lstm" else (gru, zeros, bx)
        return self.L.scan(advance, start, x.swapaxes(0, 1) @ wx.T + bias)[1].swapaxes(0, 1)

    def tanh(self, x):
        return self.N.tanh(x)

    def gelu(self, x):
        return self.J.nn.gelu(x, approximate=False)

    def sigmoid(self, x):
        return self.J.nn.sigmoid(x)

    def silu(self, x):
        return self.J.nn.silu(x)

    def hard_swish(self, x):
        return self.J.nn.hard_swish(x)

    def gated(self, image, gates):
        return image * gates[:, None, None]

    def doubled(self, image):
        return image.repeat(2, 1).repeat(2, 2)

    def _group_norm(self, x, groups, g, b):
        grouped = x.reshape(len(x), -1, groups, x.shape[-1] // groups)
        return self.J.nn.standardize(grouped, (1, 3)).reshape(x.shape) * g + b

    def from_tokens(self, tokens, like):
        return tokens.reshape(like.shape)

    def laplacian(self, field, x):
        """In forward mode, which is JAX's fastest way."""

        def derivative(function, direction):
            return lambda points: self.J.jvp(function, (points,), (direction,))[1]

        directions = (self.N.broadcast_to(unit, x.shape) for unit in self.N.eye(x.shape[1]))
        return sum(derivative(derivative(field, direction), direction)(x) for direction in directions)

    def mean_over_time(self, x):
        return x.mean(1)

    def to_tokens(self, image):
        return image.reshape(len(image), -1, image.shape[-1])

    def self_attention(self, qkv, causal):
        return self.J.nn.dot_product_attention(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2], is_causal=causal)

    def iterate(self, advance, y, steps):
        return self.L.scan(lambda y, _: (advance(y), None), y, length=steps)[0]

    def build(self, work, x, t):
        self.J.eval_shape(lambda x: work.model(self, x), x)
        rate = RATE[work.optimizer]
        opt = (
            self.optax.adam(rate)
            if work.optimizer == "adam"
            else self.optax.sgd(rate, MOMENTUM[work.optimizer] or None)
        )
        params = [self.N.asarray(p) for p in self.params]
        state = [params, opt.init(params)]

        def loss_of(params, x, t):
            self.params, self.cursor = params, 0
            if not work.classes:
                return self.N.square(work.model(self, x) - t).mean()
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
