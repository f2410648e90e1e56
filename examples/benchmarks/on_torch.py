"""The workloads on PyTorch."""

from layers import MOMENTUM, RATE, Layers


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

    def _conv(self, x, w, b, s, p, g, d):
        return getattr(self.F, f"conv{x.ndim - 2}d")(x, w, b, s, p, d, g)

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

    def _lookup(self, ids, w, sparse):
        return self.F.embedding(ids, w, sparse=sparse)

    def _layer_norm(self, x, g, b):
        return self.F.layer_norm(x, g.shape, g, b)

    def _recurrent(self, cell, x, *weights):
        h = x.new_zeros(1, len(x), weights[1].shape[1])
        run, state = (self.T.lstm, (h, h)) if cell == "lstm" else (self.T.gru, h)
        return run(x, state, weights, True, 1, 0.0, True, False, True)[0]  # As torch.nn.LSTM calls it.

    def tanh(self, x):
        return self.T.tanh(x)

    def gelu(self, x):
        return self.F.gelu(x)

    def sigmoid(self, x):
        return self.T.sigmoid(x)

    def silu(self, x):
        return self.F.silu(x)

    def hard_swish(self, x):
        return self.F.hardswish(x)

    def doubled(self, image):
        return self.F.interpolate(image, scale_factor=2.0)

    def _group_norm(self, x, groups, g, b):
        return self.F.group_norm(x, groups, g, b)

    def from_tokens(self, tokens, like):
        return tokens.transpose(1, 2).reshape(like.shape)

    def laplacian(self, field, x):
        def slopes_of(y):
            return self.T.autograd.grad(y.sum(), points, create_graph=True)[0]

        with self.T.enable_grad():
            slopes = slopes_of(field(points := x.detach().requires_grad_()))
            return sum(slopes_of(slopes[:, axis])[:, axis : axis + 1] for axis in range(x.shape[1]))

    def mean_over_time(self, x):
        return x.mean(1)

    def to_tokens(self, image):
        return image.flatten(2).transpose(1, 2)

    def self_attention(self, qkv, causal):
        return self.F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=causal).transpose(1, 2)

    def iterate(self, advance, y, steps):
        for _ in range(steps):
            y = advance(y)
        return y

    def build(self, work, x, t):
        def loss_of(x, t):
            self.cursor = 0
            return (self.F.cross_entropy if work.classes else self.F.mse_loss)(work.model(self, x), t)

        x, t = self.T.from_numpy(x), self.T.from_numpy(t.astype("i8") if work.classes else t)
        with self.T.no_grad():
            loss_of(x[:2], t[: len(t) * 2 // len(x)])
        rate, optim = RATE[work.optimizer], self.T.optim
        opt = (
            optim.Adam(self.params, rate, fused=True)
            if work.optimizer == "adam"
            else optim.SGD(self.params, rate, MOMENTUM[work.optimizer], fused=not work.tokens)  # Not if sparse.
        )
        forward = self.T.compile(loss_of, dynamic=False) if self.compiled else loss_of

        def step():
            opt.zero_grad()
            loss = forward(x, t)
            loss.backward()
            opt.step()
            return loss.item()

        return step
