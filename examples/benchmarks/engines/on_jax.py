"""The workloads on JAX."""

from functools import partial

import jax
import numpy as np
import optax
from jax import lax
from jax import numpy as jnp

from . import MOMENTUM, RATE, Layers


class Jax(Layers):
    """Activations are channels-last, XLA's faster layout on a CPU."""

    relu = staticmethod(jax.nn.relu)
    tanh = staticmethod(jnp.tanh)
    gelu = staticmethod(partial(jax.nn.gelu, approximate=False))
    sigmoid = staticmethod(jax.nn.sigmoid)
    silu = staticmethod(jax.nn.silu)
    hard_swish = staticmethod(jax.nn.hard_swish)

    def parameter(self, v):
        return v

    def channels(self, x):
        return x.shape[-1]

    def space(self, x):
        return x.shape[1:-1]

    def image(self, x):
        return jnp.moveaxis(x, 1, -1)

    def channels_first(self, x):
        return jnp.moveaxis(x, -1, 1)

    def flatten(self, x):
        return self.channels_first(x).reshape(len(x), -1)

    def concat(self, a, b):
        return jnp.concatenate([a, b], -1)

    def global_mean(self, x):
        return x.mean((1, 2))

    def token_rows(self, x):
        return x.swapaxes(0, 1).reshape(-1, x.shape[-1])

    def _linear(self, x, w, b):
        return x @ w.T + b

    def _embed(self, x, w):
        return jnp.asarray(w)[x.T]

    def max_pool(self, x):
        window = (1,) + (2,) * (x.ndim - 2) + (1,)
        return lax.reduce_window(x, -np.inf, lax.max, window, window, "VALID")

    def _axes(self, x, weights):
        s = "DHW"[5 - x.ndim :]
        return (f"N{s}C", weights + s, f"N{s}C")

    def _conv(self, x, w, b, s, p, g, d):
        n = x.ndim - 2
        y = lax.conv_general_dilated(
            x, w, (s,) * n, ((p, p),) * n, None, (d,) * n, self._axes(x, "OI"), feature_group_count=g
        )
        return y if b is None else y + b

    def _deconv(self, x, w, b):
        return (
            lax.conv_transpose(
                x, w, (2,) * (x.ndim - 2), "VALID", dimension_numbers=self._axes(x, "OI"), transpose_kernel=True
            )
            + b
        )

    def _norm(self, x, g, b):
        return (x - x.mean((0, 1, 2))) * (g * lax.rsqrt(x.var((0, 1, 2)) + 2e-5)) + b

    def _local(self, x, w, b, s):
        _, h, v, _, k, _ = w.shape
        taps = jnp.stack(
            [x[:, i : i + s * (h - 1) + 1 : s, j : j + s * (v - 1) + 1 : s] for i in range(k) for j in range(k)], -1
        )
        return jnp.einsum("nijck,oijck->nijo", taps, w.reshape(*w.shape[:4], -1)) + jnp.moveaxis(b, 0, -1)

    def _sru(self, x, w, b):
        z, f, r = jnp.split(x @ w.T, 3, -1)
        bf, br = jnp.split(b, 2)
        f, r = jax.nn.sigmoid(f + bf), jax.nn.sigmoid(r + br)
        _, cells = lax.scan(lambda c, a: (a[0] * c + a[1],) * 2, jnp.zeros_like(x[0]), (f, (1 - f) * z))
        return r * jnp.tanh(cells) + (1 - r) * x

    def _lookup(self, ids, w, sparse):
        return jnp.asarray(w)[ids]

    def _layer_norm(self, x, g, b):
        return jax.nn.standardize(x) * g + b

    def _recurrent(self, cell, x, wx, wh, bx, bh):
        sigmoid, tanh = jax.nn.sigmoid, jnp.tanh

        def lstm(state, inflow):
            i, f, g, o = jnp.split(inflow + state[0] @ wh.T, 4, -1)
            c = sigmoid(f) * state[1] + sigmoid(i) * tanh(g)
            h = sigmoid(o) * tanh(c)
            return (h, c), h

        def gru(h, inflow):
            ours, theirs = jnp.split(h @ wh.T + bh, 3, -1), jnp.split(inflow, 3, -1)
            new = tanh(theirs[2] + sigmoid(ours[0] + theirs[0]) * ours[2])
            h = new + sigmoid(ours[1] + theirs[1]) * (h - new)
            return h, h

        zeros = jnp.zeros((len(x), wh.shape[1]))
        advance, start, bias = (lstm, (zeros, zeros), bx + bh) if cell == "lstm" else (gru, zeros, bx)
        return lax.scan(advance, start, x.swapaxes(0, 1) @ wx.T + bias)[1].swapaxes(0, 1)

    def gated(self, image, gates):
        return image * gates[:, None, None]

    def doubled(self, image):
        return image.repeat(2, 1).repeat(2, 2)

    def _group_norm(self, x, groups, g, b):
        grouped = x.reshape(len(x), -1, groups, x.shape[-1] // groups)
        return jax.nn.standardize(grouped, (1, 3)).reshape(x.shape) * g + b

    def from_tokens(self, tokens, like):
        return tokens.reshape(like.shape)

    def laplacian(self, field, x):
        """In forward mode, which is JAX's fastest way."""

        def derivative(function, direction):
            return lambda points: jax.jvp(function, (points,), (direction,))[1]

        directions = (jnp.broadcast_to(unit, x.shape) for unit in jnp.eye(x.shape[1]))
        return sum(derivative(derivative(field, direction), direction)(x) for direction in directions)

    def mean_over_time(self, x):
        return x.mean(1)

    def to_tokens(self, image):
        return image.reshape(len(image), -1, image.shape[-1])

    def self_attention(self, qkv, causal):
        return jax.nn.dot_product_attention(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2], is_causal=causal)

    def iterate(self, advance, y, steps):
        return lax.scan(lambda y, _: (advance(y), None), y, length=steps)[0]

    def build(self, work, x, t):
        jax.eval_shape(lambda x: work.forward(self, x), x)
        rate = RATE[work.optimizer]
        opt = optax.adam(rate) if work.optimizer == "adam" else optax.sgd(rate, MOMENTUM[work.optimizer] or None)
        params = [jnp.asarray(p) for p in self.params]
        state = [params, opt.init(params)]

        def loss_of(params, x, t):
            self.params, self.cursor = params, 0
            if not work.classes:
                return jnp.square(work.forward(self, x) - t).mean()
            logits = jnp.moveaxis(work.forward(self, x), 1, -1)
            return optax.softmax_cross_entropy_with_integer_labels(logits, t).mean()

        def update(params, slots, x, t):
            loss, grads = jax.value_and_grad(loss_of)(params, x, t)
            deltas, slots = opt.update(grads, slots)
            return loss, optax.apply_updates(params, deltas), slots

        update, x, t = jax.jit(update, donate_argnums=(0, 1)), jnp.asarray(x), jnp.asarray(t)

        def step():
            loss, *state[:] = update(*state, x, t)
            return float(loss)

        return step
