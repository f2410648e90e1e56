"""Random calls of every function, on inputs whose sizes are named or fixed at random."""

import math

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
from staticgraph.ir.sizes import evaluate

CASES = {}


def case(build):
    CASES[build.__name__] = build
    return build


class Draw:
    def __init__(self, seed, dtype):
        self.rng, self.dtype = np.random.default_rng(seed), dtype
        self.free = self.pick(0, 0.5, 1)  # The share of sizes that get a name.
        self.sizes, self.inputs, self.makers = {}, [], []

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def flag(self):
        return self.pick(False, True)

    def ints(self, low, high, count):
        return tuple(self.rng.integers(low, high + 1, count).tolist())

    def int(self, low, high):
        return self.ints(low, high, 1)[0]

    def size(self, low=1, high=4):
        if self.rng.random() >= self.free:
            return self.int(low, high)
        name = f"n{len(self.sizes)}"
        self.sizes[name] = (low, high)
        return sg.input("size", (name,)).shape[0]

    def batch(self):
        return self.size(0, 3)

    def shape(self, least=1, most=4):
        return (self.batch(), *(self.size() for _ in range(self.int(least, most) - 1)))

    def axes(self, ndim):
        return self.pick(
            None, self.int(-ndim, ndim - 1), tuple(self.rng.permutation(ndim)[: self.int(1, ndim)].tolist())
        )

    def input(self, shape, make=None, dtype=None, **view):
        self.inputs.append(sg.input(f"x{len(self.inputs)}", shape, dtype or self.dtype, **view))
        self.makers.append(make or (lambda shape: self.rng.normal(size=shape)))
        return self.inputs[-1]

    def positive(self, shape):
        return self.input(shape, lambda shape: self.rng.uniform(0.5, 2, shape))

    def tied(self, shape):
        return self.input(shape, lambda shape: self.rng.integers(-3, 2, shape))

    def labels(self, shape, low, high):
        return self.input(shape, lambda shape: self.rng.integers(low, high, shape), self.pick("int32", "int64"))

    def maybe(self, shape):
        return self.input(shape) if self.flag() else None

    def smaller(self, shape):
        """A shape that broadcasts to ``shape``."""
        return tuple(self.pick(size, size, 1) for size in shape[self.int(0, len(shape)) :])

    def window(self, ndim):
        most = 3 if ndim < 3 else 2
        ksize, stride, dilate = self.ints(1, most, ndim), self.ints(1, most, ndim), self.ints(1, self.int(1, 2), ndim)
        space = tuple(self.size(r * (k - 1) + 1, r * (k - 1) + 1 + most) for k, r in zip(ksize, dilate))
        return space, ksize, {"stride": stride, "pad": self.ints(0, self.int(0, most), ndim), "dilate": dilate}

    def arrays(self):
        sizes = {name: self.int(*bounds) for name, bounds in self.sizes.items()}
        shapes = (tuple(evaluate(size, sizes) for size in x.shape) for x in self.inputs)
        return [np.asarray(make(shape)).astype(x.dtype) for x, make, shape in zip(self.inputs, self.makers, shapes)]


@case
def unary(d):
    x, p = d.input(d.shape()), d.positive(d.shape())
    plain = (F.absolute, F.cos, F.sin, F.erf, F.exp, F.gelu, F.negative, F.relu, F.sigmoid, F.tanh, F.stop_gradient)
    tuned = F.leaky_relu(x, 0.1), F.softplus(x, d.pick(1, 2.5)), F.clip(x, d.pick(None, -0.5), 0.75)
    return [*(f(x) for f in plain), *tuned, *(f(p) for f in (F.log, F.sqrt, F.rsqrt)), F.erf(x * 3), F.silu(x)]


@case
def binary(d):
    shape = d.shape()
    a, b, p = d.tied(d.smaller(shape)), d.tied(shape), d.positive(d.smaller(shape))
    chosen = F.where((a < b) | ~(a <= p) & F.not_equal(a, b), a, p)
    return [a + b, a - p, a * b, a / p, p**a, b**2, F.maximum(a, b), F.minimum(a, b), chosen, F.equal(a, b)]


@case
def stretched_names(d):
    a, b = d.input((d.size(1, 1), 3, d.size(2, 2))), d.input((d.size(), d.size(3, 3), d.size(1, 1)))
    return [a * b, F.broadcast_to(a, (2, 5, 3, 2))]


@case
def integers(d):
    shape = d.shape()
    a = F.cast(d.labels(shape, -9, 9), d.pick("int8", "int32", "int64"))
    mask, byte, x = a > 0, F.cast(F.absolute(a), "uint8"), d.input(shape)
    moved = [F.pad(F.flip(v, 0), 1, "constant", 1)[::2] for v in (a, mask, byte)]
    picked = [F.where(x > 0, v, F.flip(v, 0)) for v in (a, mask, byte)]
    casts = [F.cast(x * 4, "int32"), F.cast(x, "bool"), F.cast(mask, d.dtype), F.cast(x, "float64")]
    return [a * a - a, -a, F.maximum(a, 2), F.sum(a, 0), mask < (x > 0), *moved, *picked, *casts]


@case
def filled(d):
    x = d.input(d.shape())
    shaped = [F.zeros(x.shape), F.ones((2, x.shape[0]), "int32"), F.full(x.shape, F.mean(x))]
    return [*shaped, F.zeros_like(x, "bool"), x + F.ones_like(x), F.full_like(x, -2.5)]


@case
def reductions(d):
    x = d.tied((d.size(), *d.shape()[1:]))
    folds = [f(x, d.axes(x.ndim), keepdims=d.flag()) for f in (F.sum, F.mean, F.max, F.min)]
    others = [f(x, d.axes(x.ndim)) for f in (F.logsumexp, F.softmax, F.log_softmax)]
    return [*folds, *others, F.argmax(x, d.pick(None, 0, -1)), F.mean(x, 0, d.positive(x.shape[:1]))]


@case
def reductions_of_each_sample(d):
    x = d.input((d.batch(), d.size(), d.size(), d.size()))
    folds = [f(x, d.pick(1, (2, 3), -1)) for f in (F.sum, F.mean, F.max, F.logsumexp, F.softmax, F.log_softmax)]
    return [*folds, F.argmax(x, 1), F.sum(x, 0), F.sum(x)]


@case
def shapes(d):
    x = d.input(d.shape(2))
    axis = d.int(0, x.ndim - 1)
    other = d.input((*x.shape[:axis], d.size(0, 2), *x.shape[axis + 1 :]))
    return [
        F.reshape(x, (x.size,)),
        F.reshape(x, (x.shape[1], x.shape[0], 1, *x.shape[2:])),
        F.transpose(F.transpose(x), d.rng.permutation(x.ndim).tolist()),
        F.squeeze(F.expand_dims(x, axis), axis),
        F.broadcast_to(d.input(d.smaller(x.shape)), x.shape),
        F.flip(x, d.axes(x.ndim)),
        F.concat([x, other, x], axis),
        F.stack([x, -x], axis),
        F.pad(x, [d.ints(0, 2, 2) for _ in x.shape], "constant", d.pick(0, 1.5)),
        *F.split_axis(x, [1, 3], axis),
    ]


@case
def indexing(d):
    x = d.input((d.batch(), d.size(2, 6), d.size(2, 6)))

    def span():
        return slice(d.pick(None, d.int(-7, 7)), d.pick(None, d.int(-7, 7)), d.pick(1, 1, 2, 3, -1, -2))

    ids = d.labels((d.size(0, 3), 2), -2, 2)
    basic = [x[span(), span(), span()], x[:, span()], x[..., d.int(-2, 1)], x[:, None, d.int(-2, 1), span()]]
    return [*basic, x[:, ids], x[:, ids, [0, -1]], x[span(), span(), [1, 1, 0]]]


@case
def embedding(d):
    ignored = d.pick(None, -1)
    return [F.embed_id(d.labels(d.shape(), ignored or 0, 3), d.input((d.size(3, 5), d.size())), ignored)]


@case
def strided(d):
    declared = d.flag()
    view = {"strides": (d.pick(0, 1, 3), d.pick(2, 3)), "storage_offset": d.int(0, 2)} if declared else {}
    x = d.input((d.size(3, 4), d.size(4, 5)), **view)
    part = x[1:, ::-1] if d.flag() else x
    return [F.as_strided(part, (2, 3), (d.int(-1, 1), d.int(-1, 1)), 3)]


@case
def products(d):
    stack, (m, k, n) = d.shape(1, 3)[d.int(0, 1) :], (d.size(0, 3), d.size(0, 3), d.size())
    transa, transb = d.flag(), d.flag()
    a = d.input(d.pick((k,), *[(*d.smaller(stack), *((k, m) if transa else (m, k)))] * 3))
    b = d.input(d.pick((k,), *[(*d.smaller(stack), *((n, k) if transb else (k, n)))] * 3))
    x = d.input(d.shape(2))
    lead = d.int(1, x.ndim - 1)
    W = d.input((n, math.prod(x.shape[lead:])))
    return [F.matmul(a, b, transa, transb), F.linear(x, W, d.maybe((n,)), lead)]


@case
def convolution(d):
    (space, ksize, options), groups = d.window(d.pick(1, 2, 2, 3, 4)), d.int(1, 3)
    ci, co = d.ints(1, 2, 2)
    x, W = d.input((d.batch(), ci * groups, *space)), d.input((co * groups, ci, *ksize))
    convolve = F.convolution_2d if len(space) == 2 else F.convolution_nd
    return [convolve(x, W, d.maybe(W.shape[:1]), cover_all=d.flag(), groups=groups, **options)]


@case
def deconvolution(d):
    (space, ksize, options), groups = d.window(d.pick(1, 2, 2, 3, 4)), d.int(1, 3)
    ci, co = d.ints(1, 2, 2)
    image, W = d.input((d.batch(), co * groups, *space)), d.input((ci * groups, co, *ksize))
    x = d.input(F.convolution_nd(image, W, cover_all=d.flag(), groups=groups, **options).shape)
    deconvolve = F.deconvolution_2d if len(space) == 2 else F.deconvolution_nd
    plain = d.input((d.size(), ci * groups, *(d.size() for _ in space)))
    return [
        deconvolve(x, W, d.maybe((co * groups,)), outsize=space, groups=groups, **options),
        deconvolve(plain, W, groups=groups, **options | {"pad": 0}),
    ]


@case
def local_convolution(d):
    ksize, stride = d.ints(1, 3, 2), d.ints(1, 3, 2)
    x = d.input((d.batch(), 2, d.size(3, 6), d.size(3, 6)))
    out = F.im2col(x, ksize, stride).shape[2:]
    return [F.local_convolution_2d(x, d.input((3, *out, 2, *ksize)), d.maybe((3, *out)), stride)]


@case
def patches(d):
    space, ksize, options = d.window(d.pick(1, 2, 2, 3))
    x = d.input((d.batch(), d.size(), *space))
    if len(space) == 2:
        col = F.im2col(x, ksize, cover_all=d.flag(), pval=d.pick(0, 2), **options)
        return [col, F.col2im(d.input(col.shape), ksize, dims=space, **options)]
    col = F.im2col_nd(x, ksize, cover_all=d.flag(), pval=d.pick(0, 2), **options)
    return [col, F.col2im_nd(d.input(col.shape), dims=space, **options)]


@case
def pooling(d):
    space, ksize, options = d.window(d.pick(1, 2, 2, 3, 4))
    x, options = d.tied((d.batch(), d.size(), *space)), (ksize, options["stride"], options["pad"])
    if d.flag():
        x = F.pad(x, [(0, 0), (0, 0), *[(1, 1)] * len(space)], "constant")
    if len(space) == 2 and d.flag():
        return [F.max_pooling_2d(x, *options, d.flag()), F.average_pooling_2d(x, *options)]
    some = tuple(min(p, k - 1) for p, k in zip(options[2], ksize))
    return [F.max_pooling_nd(x, *options, d.flag()), F.average_pooling_nd(x, *options[:2], some, d.pick(0, None))]


@case
def named_windows(d):
    x = d.tied((d.batch(), 2, d.size(3, 5), d.size(3, 5)))
    W = d.input((3, 2, d.size(1, 3), d.size(1, 3)))
    return [F.average_pooling_2d(x, x.shape[2:]), F.max_pooling_2d(x, x.shape[2:]), F.convolution_2d(x, W, pad=1)]


@case
def normalization(d):
    x = d.input((d.size(4, 6), d.size(4, 6), *d.shape(1, 3)[1:]))
    axis = d.pick(None, None, (0,), tuple(range(x.ndim - 1)))
    own = x.shape[1:2] if axis is None else tuple(size for a, size in enumerate(x.shape) if a not in axis)
    gamma, beta, mean, var = d.input(own), d.input(own), d.input(own), d.positive(own)
    return [
        F.batch_normalization(x, gamma, beta, eps=0.1, axis=axis),
        F.fixed_batch_normalization(x, gamma, beta, mean, var, axis=axis),
        F.layer_normalization(x, d.input(x.shape[-1:]), d.input(x.shape[-1:]), 0.1),
    ]


@case
def normalization_of_each_sample(d):
    x = d.input((d.batch(), 3, *d.shape(1, 3)[1:]))
    fixed = F.fixed_batch_normalization(x, d.input((3,)), d.input((3,)), d.input((3,)), d.positive((3,)))
    return [fixed, F.layer_normalization(x, d.input(x.shape[-1:]), d.input(x.shape[-1:]), 0.1)]


@case
def losses(d):
    x = d.input((d.batch(), d.size(3, 5), *d.shape(1, 3)[1:]))
    t, options = d.labels(x.shape[:1] + x.shape[2:], -1, 3), {"normalize": d.flag(), "reduce": d.pick("mean", "no")}
    y = d.input((d.size(), 2))
    return [
        F.softmax_cross_entropy(x, t, class_weight=d.maybe(x.shape[1:2]), **options),
        F.sigmoid_cross_entropy(x, d.labels(x.shape, -1, 2), **options),
        F.mean_squared_error(y, d.input(y.shape)),
        F.accuracy(x, t, d.pick(None, -1)),
    ]


@case
def stacked_layers(d):
    """Neighbours, which runtimes fuse with each other."""

    def weights(*shape, low=-1):
        return sg.parameter(d.rng.uniform(low, 1, shape).astype(d.dtype))

    def window():
        return d.int(1, 3), d.int(1, 2), d.int(0, 1)

    def convolution(h):
        groups, (k, stride, pad) = d.pick(1, 2, 16), window()
        W = weights(16, 16 // groups, k, k) / k
        return F.convolution_2d(h, W, d.pick(None, weights(16)), stride, pad, d.flag(), groups=groups)

    layers = (
        convolution,
        convolution,
        lambda h: F.deconvolution_2d(h, weights(16, 16, 2, 2), weights(16), d.int(1, 2)),
        lambda h: F.pad(h, [(0, 0), (0, 0), d.ints(0, 3, 2), d.ints(0, 3, 2)], "constant"),
        lambda h: F.pad(h, [(0, 0), (0, 0), (1, 1), (1, 1)], "constant"),
        lambda h: F.max_pooling_2d(h, 3, *window()[1:], d.flag()),
        lambda h: F.average_pooling_nd(h, 2, *window()[1:], d.pick(0, None)),
        lambda h: F.fixed_batch_normalization(h, weights(16), weights(16), weights(16), weights(16, low=0.5)),
        lambda h: h * weights(16, 1, 1) + weights(1, 16, 1, 1),
        lambda h: F.clip(h, -0.5, 1.5),
        lambda h: F.transpose(h, (0, 1, 3, 2)),
        lambda h: F.transpose(F.linear(F.transpose(h, (0, 2, 3, 1)), weights(16, 16), None, 3), (0, 3, 1, 2)),
        F.relu,
        F.leaky_relu,
        F.gelu,
    )
    h = d.input((d.batch(), 16, d.size(31, 33), d.size(31, 33)))
    for _ in range(4):
        h = d.pick(*layers)(h)
    return [h]


@case
def sru(d):
    x = d.input((d.batch(), d.size(), d.size()))
    width, cell = x.shape[1], x.shape[:2]
    W, b = d.input((3 * width, width)), d.input((2 * width,))
    return F.sru(x, W, b, d.maybe(cell), use_tanh=d.flag(), mask_x=d.maybe(cell))


@case
def recurrent_layers(d):
    x, width = d.input((d.size(), d.size(), d.size())), d.int(1, 3)  # onnxruntime's LSTM aborts on an empty batch.
    layer, gates = d.pick((F.lstm_sequence, 4), (F.gru_sequence, 3), (F.rnn_sequence, 1))
    weights = d.input((gates * width, x.shape[2])), d.input((gates * width, width))
    biases = d.maybe((gates * width,)), d.maybe((gates * width,))
    state = [d.input((x.shape[0], width)) for _ in range(1 + (gates == 4))]
    lengths = d.pick(None, F.minimum(F.arange(x.shape[0]), x.shape[1]))
    ys, last = layer(x, *weights, *biases, state=state if gates == 4 else state[0], lengths=lengths, reverse=d.flag())
    return [ys, *(last if gates == 4 else [last])]


@case
def attention(d):
    batch, groups, queries, keys, width = d.batch(), d.int(1, 2), d.size(), d.size(), d.size()
    q, k = d.input((batch, groups * d.int(1, 2), queries, width)), d.input((batch, groups, keys, width))
    v, bias = d.input((batch, groups, keys, d.size())), d.input(d.smaller((*q.shape[:3], keys)))
    y = F.scaled_dot_product_attention(q, k, v, d.pick(None, bias, bias > 0), causal=d.flag())
    x = d.input((*d.shape(), 2 * d.int(1, 3)))
    return [y, F.rotary_embedding(x, interleaved=d.flag()), F.rms_normalization(x, d.input(x.shape[-1:]), 0.1)]


@case
def slices_at_a_tensor(d):
    x, start, axis = d.input((d.size(4, 6), d.size(4, 6))), d.labels((), 0, 3), d.int(0, 1)
    part = F.slice_at(x, start, d.int(0, 2), axis)
    return [part, F.put_at(x, start, d.input(part.shape), axis)]
