"""The workloads on PyTorch."""

import contextlib

import torch
import torch._dynamo  # An import, so outside the timed first step.
from torch.nn import functional as F

from . import MOMENTUM, RATE, Layers


class Torch(Layers):
    relu = staticmethod(F.relu)
    tanh = staticmethod(torch.tanh)
    gelu = staticmethod(F.gelu)
    sigmoid = staticmethod(torch.sigmoid)
    silu = staticmethod(F.silu)
    hard_swish = staticmethod(F.hardswish)

    def __init__(self, mode=None, channels_last=False, device="cpu", autocast=False):
        """``mode`` is that of torch.compile, or None to run eagerly."""
        super().__init__()
        self.mode, self.last, self.device = mode, channels_last, device
        self.autocast = autocast
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.benchmark = True

    def image(self, x):
        formats = {4: torch.channels_last, 5: torch.channels_last_3d}
        return x.to(memory_format=formats[x.ndim]) if self.last and x.ndim in formats else x

    def parameter(self, v):
        return self.image(torch.from_numpy(v).to(self.device)).requires_grad_()

    def flatten(self, x):
        return x.flatten(1)

    def concat(self, a, b):
        return torch.cat([a, b], 1)

    def global_mean(self, x):
        return x.mean((2, 3))

    def max_pool(self, x):
        return getattr(F, f"max_pool{x.ndim - 2}d")(x, 2)

    def channels(self, x):
        return x.shape[-1] if getattr(self, "rows", False) else x.shape[1]

    def token_rows(self, x):
        return x.transpose(0, 1).flatten(0, 1)

    def _linear(self, x, w, b):
        return F.linear(x, w, b)

    def _conv(self, x, w, b, s, p, g, d):
        return getattr(F, f"conv{x.ndim - 2}d")(x, w, b, s, p, d, g)

    def _deconv(self, x, w, b):
        return getattr(F, f"conv_transpose{x.ndim - 2}d")(x, w, b, 2)

    def _norm(self, x, g, b):
        return F.batch_norm(x, None, None, g, b, True, eps=2e-5)

    def _embed(self, x, w):
        self.rows = True
        return F.embedding(x.T, w)

    def _local(self, x, w, b, s):
        k = w.shape[-1]
        return torch.einsum("ncijkl,oijckl->noij", x.unfold(2, k, s).unfold(3, k, s), w) + b

    def _sru(self, x, w, b):
        z, f, r = (x @ w.T).chunk(3, -1)
        bf, br = b.chunk(2)
        f, r = torch.sigmoid(f + bf), torch.sigmoid(r + br)
        c, cells = torch.zeros_like(x[0]), []
        for ft, ut in zip(f.unbind(), ((1 - f) * z).unbind(), strict=True):
            c = torch.addcmul(ut, ft, c)
            cells.append(c)
        return r * torch.tanh(torch.stack(cells)) + (1 - r) * x

    def _lookup(self, ids, w, sparse):
        return F.embedding(ids, w, sparse=sparse)

    def _layer_norm(self, x, g, b):
        return F.layer_norm(x, g.shape, g, b)

    def _recurrent(self, cell, x, *weights):
        h = x.new_zeros(1, len(x), weights[1].shape[1])
        run, state = (torch.lstm, (h, h)) if cell == "lstm" else (torch.gru, h)
        return run(x, state, weights, True, 1, 0.0, True, False, True)[0]  # As torch.nn.LSTM calls it.

    def doubled(self, image):
        return F.interpolate(image, scale_factor=2.0)

    def _group_norm(self, x, groups, g, b):
        return F.group_norm(x, groups, g, b)

    def from_tokens(self, tokens, like):
        return tokens.transpose(1, 2).reshape(like.shape)

    def laplacian(self, field, x):
        def slopes_of(y):
            return torch.autograd.grad(y.sum(), points, create_graph=True)[0]

        with torch.enable_grad():
            slopes = slopes_of(field(points := x.detach().requires_grad_()))
            return sum(slopes_of(slopes[:, axis])[:, axis : axis + 1] for axis in range(x.shape[1]))

    def mean_over_time(self, x):
        return x.mean(1)

    def to_tokens(self, image):
        return image.flatten(2).transpose(1, 2)

    def self_attention(self, qkv, causal):
        return F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=causal).transpose(1, 2)

    def iterate(self, advance, y, steps):
        for _ in range(steps):
            y = advance(y)
        return y

    def build(self, work, x, t):
        def loss_of(x, t):
            self.cursor = 0
            return (F.cross_entropy if work.classes else F.mse_loss)(work.forward(self, x), t)

        x, t = (torch.from_numpy(array).to(self.device) for array in (x, t.astype("i8") if work.classes else t))
        with torch.no_grad():
            loss_of(x[:2], t[: len(t) * 2 // len(x)])
        rate, optim = RATE[work.optimizer], torch.optim
        opt = (
            optim.Adam(self.params, rate, fused=True)
            if work.optimizer == "adam"
            else optim.SGD(self.params, rate, MOMENTUM[work.optimizer], fused=not work.tokens)  # Not if sparse.
        )
        forward = torch.compile(loss_of, mode=self.mode, dynamic=False) if self.mode else loss_of

        def step():
            opt.zero_grad()
            if self.mode == "reduce-overhead":
                torch.compiler.cudagraph_mark_step_begin()
            with torch.autocast(self.device, torch.bfloat16) if self.autocast else contextlib.nullcontext():
                loss = forward(x, t)
            loss.backward()
            opt.step()
            return loss.item()

        return step
