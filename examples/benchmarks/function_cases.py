"""Each function of F and each layer of nn beside its counterpart in PyTorch, or a plain formula where it has none."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import special
from torch.nn import functional as T

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn

from .engines.on_staticgraph import StaticGraph
from .engines.on_torch import Torch
from .models import mlp


class Size(NamedTuple):
    matrix: tuple
    signals: tuple
    images: tuple
    volumes: tuple
    sequences: tuple  # Batch, time, features.


SIZES = {
    "small": Size((32, 64), (2, 16, 64), (2, 16, 12, 12), (2, 4, 6, 6, 6), (4, 12, 32)),
    "large": Size((1000, 1000), (16, 32, 2048), (8, 32, 64, 64), (4, 16, 24, 24, 24), (32, 64, 128)),
}


class Case(NamedTuple):
    name: str  # Its first word is the function or the layer.
    ours: Callable  # A layer is made by a call without arguments.
    theirs: Callable  # That of a layer takes a dict of the weights, and then the operands.
    operands: tuple
    is_random: bool = False  # Then only the shapes must agree.
    has_gradient: bool = True

    @property
    def is_layer(self):
        return self.name[0].isupper()


RNG = np.random.default_rng(0)


def uniform(shape, low=-1.0, high=1.0):
    return RNG.random(shape, "f4") * np.float32(high - low) + np.float32(low)


def case(name, theirs, *operands, ours=None, is_random=False, has_gradient=True, **options):
    """``options`` go to our function, which the name gives unless ``ours`` does."""
    word = name.split()[0]
    ours = ours or getattr(nn if word[0].isupper() else F, word)
    return Case(name, partial(ours, **options), theirs, operands, is_random, has_gradient)


def alike(module, names, *operands, **options):
    """Functions that PyTorch has too. ``ours=theirs`` stands for two names."""
    for name in names.split():
        ours, _, theirs = name.partition("=")
        yield case(ours, getattr(module, theirs or ours), *operands, **options)


def of_a_list(function):
    return lambda *xs: function(xs)


def elementwise(size):
    x, y, unit, large = (uniform(size.matrix, *ends) for ends in ((-3, 3), (-3, 3), (0.01, 0.99), (1.1, 9)))
    mask, other, slopes = x > 0, y > 0, unit[0]
    yield from alike(torch, "absolute arctan arcsinh ceil cos cosh erf exp expm1 fix floor negative rint=round", x)
    yield from alike(torch, "sign sigmoid sin sinh square tanh relu isfinite isinf isnan", x)
    yield from alike(torch, "arccos arcsin arctanh erfinv log log1p log2 log10 rsqrt sqrt tan", unit)
    yield from alike(torch, "arccosh digamma lgamma", large)
    yield from alike(special, "erfc erfcx ndtr log_ndtr", x)
    yield from alike(special, "ndtri", unit)
    yield from alike(special, "zeta", large, unit, has_gradient=False)
    yield from alike(T, "elu gelu hard_swish=hardswish relu6 selu silu softplus", x)
    yield from alike(torch, "add subtract multiply maximum minimum arctan2 equal=eq not_equal", x, y)
    yield from alike(torch, "divide fmod remainder", x, large)
    yield from alike(torch, "floor_divide", x, large, has_gradient=False)
    yield from alike(torch, "power=pow", large, x)
    yield from alike(torch, "logical_and logical_or logical_xor", mask, other)
    yield from alike(torch, "logical_not", mask)
    yield from alike(torch, "where", mask, x, y)
    yield case("erfcinv", lambda x: torch.erfinv(1 - x), unit)
    yield case("polygamma", partial(torch.polygamma, 1), large, ours=partial(F.polygamma, 1))
    yield case("gelu tanh", partial(T.gelu, approximate="tanh"), x, approximate="tanh")
    yield case("hard_sigmoid", T.hardsigmoid, x, slope=1 / 6)
    yield case("leaky_relu", partial(T.leaky_relu, negative_slope=0.2), x)
    yield case("clipped_relu", lambda x: T.hardtanh(x, 0, 2), x, z=2.0)
    yield case("clip", lambda x: x.clip(-1, 1), x, x_min=-1.0, x_max=1.0)
    yield case("cast", torch.Tensor.double, x, typ="float64")
    yield case("cast half", torch.Tensor.half, x, typ="float16")
    yield case("crelu", lambda x: torch.cat([x, -x], 1).relu(), x)
    yield case("maxout", lambda x: x.unflatten(1, (-1, 4)).amax(2), x, pool_size=4)
    yield case("prelu", T.prelu, x, slopes)
    yield case("swish", lambda x, beta: x * torch.sigmoid(beta * x), x, slopes)
    yield case("bias", torch.add, x, slopes)
    yield case("scale", torch.mul, x, slopes)
    yield case("linear_interpolate", lambda p, x, y: torch.lerp(y, x, p), unit, x, y)
    yield case("absolute_error", lambda x, y: (x - y).abs(), x, y)
    for name in ("squared_error", "squared_difference"):
        yield case(name, partial(T.mse_loss, reduction="none"), x, y)
    yield case("dropout", T.dropout, x, is_random=True)
    yield case("rrelu", partial(T.rrelu, training=True), x, is_random=True)
    yield case("zoneout", lambda h, x: torch.where(torch.rand_like(x) < 0.5, h, x), x, y, is_random=True)
    yield case("gaussian", lambda m, v: m + (v / 2).exp() * torch.randn_like(m), x, y, is_random=True)
    yield case("gumbel_softmax", partial(T.gumbel_softmax, tau=0.1), x, is_random=True)


def reductions(size):
    x = uniform(size.matrix, -3, 3)
    near_one = 1 + x / 1000
    for label, axis in (("down", 0), ("across", 1), ("of all", None)):
        each = partial(along, label, axis)
        yield from each(x, sum=torch.sum, mean=torch.mean, max=torch.amax, min=torch.amin)
        yield from each(x, argmax=torch.argmax, argmin=torch.argmin, norm=torch.linalg.vector_norm)
        yield from each(x, var=partial(torch.var, correction=0), std=partial(torch.std, correction=0))
        yield from each(x > -2.999, all=torch.all, any=torch.any)
        yield from each(near_one, flat=True, prod=torch.prod, cumsum=torch.cumsum, cumprod=torch.cumprod)
        yield from each(x, flat=True, logsumexp=torch.logsumexp)
        if axis is not None:
            yield from each(x, softmax=torch.softmax, log_softmax=torch.log_softmax, normalize=T.normalize)
    weights = uniform(size.matrix[1], 0.1, 1)
    yield case("average", lambda x, w: x @ w / w.sum(), x, weights, ours=lambda x, w: F.average(x, 1, w))
    yield case("batch_l2_norm_squared", lambda x: x.square().sum(1), x)
    yield case("sum_to", lambda x: x.sum_to_size(len(x), 1), x, shape=(len(x), 1))
    distinct = RNG.permutation(x.size).reshape(x.shape).astype("f4")
    yield case("sort", lambda x: x.sort()[0], distinct)
    yield case("argsort", torch.argsort, distinct)
    yield case("top_k", lambda x: x.topk(10), distinct, k=10)


def along(label, axis, x, flat=False, **functions):
    """With ``flat``, PyTorch has no form for all axes."""
    for name, function in functions.items():
        theirs = partial(function, dim=axis)
        if flat and axis is None:
            theirs = partial(lambda function, x: function(x.ravel(), 0), function)
        yield case(f"{name} {label}", theirs, x, axis=axis)


def arrangements(size):
    x, y, images = uniform(size.matrix), uniform(size.matrix), uniform(size.images)
    rows, columns = size.matrix
    ids, order = RNG.integers(columns, size=rows), RNG.permutation(rows)
    yield from alike(torch, "flatten fliplr flipud tril triu diagonal", x)
    yield from alike(torch, "copy=clone identity=clone", x)
    yield case("stop_gradient", torch.detach, x, has_gradient=False)
    yield case("concat", of_a_list(torch.hstack), x, y, ours=of_a_list(F.concat))
    for name in ("stack", "hstack", "vstack", "dstack"):
        yield case(name, of_a_list(getattr(torch, name)), x, y, ours=of_a_list(getattr(F, name)))
    yield case("arange", partial(torch.arange, x.size, dtype=torch.int32), start=x.size)
    yield case("forget", torch.tanh, x, ours=partial(F.forget, F.tanh))
    sequences = [y[start : start + 16 - start // 8].copy() for start in range(16)]
    steps = of_a_list(lambda xs: torch.nn.utils.rnn.pack_sequence(xs).data.split([16] * 15 + [8]))
    yield case("transpose_sequence", steps, *sequences, ours=of_a_list(F.transpose_sequence))
    yield case("broadcast", torch.broadcast_tensors, x, y[0])
    yield case("broadcast_to", lambda x: x.expand(rows, columns), y[0], shape=size.matrix)
    yield case("reshape", lambda x: x.reshape(-1, 8), x, shape=(-1, 8))
    yield case("expand_dims", lambda x: x[:, None], x, axis=1)
    yield case("squeeze", torch.squeeze, x[None])
    yield case("transpose", torch.t, x)
    yield case("transpose to channels last", lambda x: x.permute(0, 2, 3, 1), images, axes=(0, 2, 3, 1))
    yield case("swapaxes", lambda x: x.swapaxes(1, 2), images, axis1=1, axis2=2)
    yield case("moveaxis", lambda x: x.moveaxis(3, 1), images, source=3, destination=1)
    yield case("rollaxis", lambda x: x.moveaxis(2, 0), images, axis=2)
    yield case("flip", lambda x: x.flip(3), images, axis=3)
    yield case("split_axis", lambda x: x.chunk(4, 1), x, indices_or_sections=4, axis=1)
    yield case("separate", torch.unbind, images)
    yield case("repeat", lambda x: x.repeat_interleave(2, 1), x, repeats=2, axis=1)
    yield case("tile", lambda x: x.tile(1, 2), x, reps=(1, 2))
    yield case("depth2space", lambda x: T.pixel_shuffle(x, 2), images, r=2, mode="CRD")
    yield case("space2depth", lambda x: T.pixel_unshuffle(x, 2), images, r=2, mode="CRD")
    for ours, theirs in (("constant",) * 2, ("reflect",) * 2, ("edge", "replicate"), ("wrap", "circular")):
        widths = ((0, 0), (0, 0), (2, 2), (2, 2))
        yield case(f"pad {ours}", partial(T.pad, pad=(2,) * 4, mode=theirs), images, pad_width=widths, mode=ours)
    padded = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    yield case("pad_sequence", of_a_list(padded), x, y[::2].copy(), ours=of_a_list(F.pad_sequence))
    windows = {"shape": (rows - 1, columns // 2), "strides": (columns, 2)}
    yield case("as_strided", lambda x: x.as_strided(*windows.values()), x, **windows)
    yield case("get_item slices", lambda x: x[1:, ::2], x, slices=np.s_[1:, ::2])
    yield case("get_item rows", lambda x, i: x[i], x, order, ours=lambda x, i: x[i])
    yield case("get_item columns", lambda x, i: x[:, i], x, ids, ours=lambda x, i: x[:, i])
    yield case("slice_at", lambda x: x[3:19], x, start=3, size=16)
    put = partial(torch.slice_scatter, start=3, end=19)
    yield case("put_at", put, x, y[:16], ours=lambda x, values: F.put_at(x, 3, values))
    yield case("permutate", lambda x, i: x.index_select(0, i), x, order)
    yield case("select_item", lambda x, t: x.gather(1, t[:, None])[:, 0], x, ids)
    yield case("take_along_axis", lambda x, i: x.gather(1, i), x, RNG.integers(columns, size=size.matrix))
    yield case("embed_id", T.embedding, RNG.integers(rows, size=rows), x)
    yield case("scatter_add", lambda x, i, y: x.index_add(0, i, y), x, RNG.integers(rows, size=rows), y)
    yield case("one_hot", lambda t: T.one_hot(t, columns).float(), ids, n=columns)


def losses(size):
    rows, columns = size.matrix
    x, y, z = (uniform(size.matrix, -3, 3) for _ in range(3))
    labels, bits, scores = RNG.integers(columns, size=rows), RNG.integers(2, size=size.matrix), uniform(size.images)
    entropy = T.binary_cross_entropy_with_logits
    yield from alike(T, "mean_squared_error=mse_loss mean_absolute_error=l1_loss", x, y)
    yield case("softmax_cross_entropy", T.cross_entropy, x, labels)
    pixels = RNG.integers(size.images[1], size=scores[:, 0].shape)
    yield case("softmax_cross_entropy of pixels", T.cross_entropy, scores, pixels)
    yield case("sigmoid_cross_entropy", lambda x, t: entropy(x, t.float()), x, bits)
    yield case("bernoulli_nll", lambda x, y: entropy(y, x, reduction="sum"), uniform(size.matrix, 0, 1), y)
    yield case("huber_loss", T.huber_loss, x, y, delta=1.0, reduce="mean")
    yield case("hinge", lambda x, t: (1 + x * (1 - 2 * T.one_hot(t, columns))).relu().sum() / rows, x, labels)
    yield case("gaussian_kl_divergence", lambda m, v: (m * m + v.exp() - v - 1).sum() / 2, x, y)
    yield case("gaussian_nll", lambda x, m, v: (v + np.log(2 * np.pi) + (x - m) ** 2 / v.exp()).sum() / 2, x, y, z)
    yield case("triplet", lambda a, p, n: (((a - p) ** 2 - (a - n) ** 2).sum(1) + 0.2).relu().mean(), x, y, z)
    yield case("contrastive", contrastive, x, y, bits[:, 0].copy())
    narrow = x[:, : columns // 4].copy(), y[:, : columns // 4].copy()
    yield case("cross_covariance", lambda y, z: covariance(y, z).square().sum() / 2, *narrow)
    yield case("decov", lambda h: covariance(h, h).fill_diagonal_(0).square().sum() / 2, narrow[0])
    yield case("accuracy", lambda y, t: (y.argmax(1) == t).float().mean(), x, labels, has_gradient=False)
    yield case("binary_accuracy", lambda y, t: ((y >= 0) == t).float().mean(), x, bits, has_gradient=False)
    yield case(
        "r2_score", lambda y, t: (1 - (y - t).square().mean(0) / t.var(0, False)).mean(), x, y, has_gradient=False
    )
    few = uniform((rows * 10, 10)), RNG.integers(10, size=rows * 10)
    for name, parts in (("classification_summary", "0123"), ("precision", "03"), ("recall", "13"), ("f1_score", "23")):
        yield case(name, partial(summary, parts), *few, has_gradient=False)
    samples = RNG.integers(rows, size=(rows, 5))
    classes = RNG.integers(rows, size=rows)
    yield case("black_out", black_out, x / columns, classes, y, samples)
    yield case(
        "negative_sampling",
        lambda x, t, w, samples: -T.logsigmoid(sampled(x, t, w, samples) * torch.tensor([1] + 5 * [-1])).sum(),
        *(x / columns, classes, y, samples),
        ours=lambda x, t, w, samples: F.negative_sampling(x, t, w, partial(_with_first, t, samples), 5),
    )
    batch, time, _ = size.sequences
    yield case(
        "connectionist_temporal_classification",
        lambda x, t: T.ctc_loss(x.log_softmax(2), t, [4 * time] * batch, [time] * batch, reduction="sum") / batch,
        *(uniform((4 * time, batch, 32)), RNG.integers(1, 32, (batch, time))),
        blank_symbol=0,
    )
    chain = uniform((16, 16)), uniform((time, batch, 16)), RNG.integers(16, size=(time, batch))
    yield case("crf1d", crf, *chain)
    yield case("argmax_crf1d", viterbi, *chain[:2], has_gradient=False)
    yield case("CRF1d", lambda w, *xs: crf(w["cost"], *xs), *chain[1:], n_label=16)


def _with_first(t, samples, shape):
    return F.concat([t[:, None], samples]) if shape[1] > samples.shape[1] else samples


def contrastive(a, b, same):
    distance = (a - b).norm(dim=1)
    return torch.where(same == 1, distance, (1 - distance).relu()).square().mean() / 2


def covariance(y, z):
    return (y - y.mean(0)).T @ (z - z.mean(0)) / len(y)


def summary(parts, y, t):
    guess = y.argmax(1)
    hits, guessed, support = (torch.bincount(v, minlength=10).double() for v in (t[guess == t], guess, t))
    each = hits / guessed, hits / support, 2 * hits / (guessed + support), support
    return [each[int(part)] for part in parts]


def sampled(x, t, w, samples):
    return (T.embedding(torch.cat([t[:, None], samples], 1), w) @ x[..., None])[..., 0]


def black_out(*operands):
    p = sampled(*operands).softmax(1)
    return -(p[:, 0].log() + (1 - p[:, 1:]).log().sum(1)).mean()


def crf(cost, xs, ys):
    total = xs[0]
    for x in xs[1:]:
        total = (total[..., None] + cost).logsumexp(1) + x
    return (total.logsumexp(1) - xs.gather(2, ys[..., None]).sum((0, 2)) - cost[ys[:-1], ys[1:]].sum(0)).mean()


def viterbi(cost, xs):
    best, choices = xs[0], []
    for x in xs[1:]:
        best, choice = (best[..., None] + cost).max(1)
        best = best + x
        choices.append(choice)
    score, *path = best.max(1)
    for choice in reversed(choices):
        path.append(choice.gather(1, path[-1][:, None])[:, 0])
    return score, torch.stack(path[::-1])


def products(size):
    rows, columns = (min(side, 512) for side in size.matrix)
    x, w, b = uniform((rows, columns)), uniform((columns, columns)), uniform(columns)
    batch, time, width = size.sequences
    sequences, heads = uniform(size.sequences), [uniform((batch // 2, 4, 2 * time, width // 4)) for _ in range(3)]
    yield case("linear", T.linear, x, w, b)
    yield case("matmul", torch.matmul, x, w)
    yield case("matmul by a vector", torch.matmul, uniform(size.matrix), uniform(size.matrix[1]))
    yield case("matmul of vectors", torch.matmul, *uniform((2, np.prod(size.matrix))))
    yield case("batch_matmul", torch.bmm, sequences, uniform((batch, width, time)))
    yield case("tensordot", partial(torch.tensordot, dims=2), sequences, uniform((time, width, 32)))
    for formula in ("bik,bjk->bij", "bik,bik->bi"):
        ours, theirs = partial(F.einsum, formula), partial(torch.einsum, formula)
        yield case(f"einsum {formula}", theirs, sequences, uniform(size.sequences), ours=ours)
    pair = uniform((rows, 32)), uniform((rows, 32)), uniform((32, 32, 16))
    yield case("bilinear", lambda a, b, w: T.bilinear(a, b, w.permute(2, 0, 1)), *pair)
    yield case(
        "simplified_dropconnect",
        lambda x, w, b: T.linear(x, T.dropout(w), b),
        *(x, w, b),
        use_batchwise_mask=False,
        is_random=True,
    )
    attend = T.scaled_dot_product_attention
    yield case("scaled_dot_product_attention", attend, *heads)
    yield case("scaled_dot_product_attention causal", partial(attend, is_causal=True), *heads, causal=True)
    yield case("rotary_embedding", rotary, heads[0])
    yield case("Linear", lambda w, x: T.linear(x, w["W"], w["b"]), x, in_size=columns, out_size=columns)
    yield case("Dense", lambda w, x: T.linear(x, w["W"], w["b"]), sequences, in_size=width, out_size=width)
    ids = RNG.integers(rows, size=(batch, time))
    yield case("EmbedID", lambda w, i: T.embedding(i, w["W"]), ids, in_size=rows, out_size=width)
    yield case("PReLU", lambda w, x: T.prelu(x, w["W"]), uniform(size.images), shape=size.images[1])
    yield case("Dropout", lambda w, x: T.dropout(x), uniform(size.matrix), is_random=True)
    yield case("MultiHeadAttention", partial(attention, ""), sequences, size=width, heads=4)
    yield case("TransformerBlock", transformer, sequences, size=width, heads=4)
    for label, count, side in (("", (), rows), ("batch_", (rows * 4,), 10)):
        matrices = uniform((*count, side, side)) / side + np.eye(side, dtype="f4")
        yield from alike(torch.linalg, f"{label}inv=inv {label}det=det", matrices)
        yield case(
            "cholesky of a batch" if count else "cholesky", cholesky, (matrices + matrices.mT) / 2, ours=ours_cholesky
        )
    for name in ("fft", "ifft"):
        theirs = partial(lambda f, *xs: torch.view_as_real(f(torch.complex(*xs))).unbind(-1), getattr(torch.fft, name))
        yield case(name, theirs, *uniform((2, *size.matrix)), ours=of_a_list(getattr(F, name)))


def cholesky(a):
    return torch.linalg.cholesky((a + a.mT) / 2)


def ours_cholesky(a):
    return F.cholesky((a + F.swapaxes(a, -1, -2)) / 2)


def rotary(x):
    time, width = x.shape[-2:]
    angles = torch.arange(time)[:, None] * 10000 ** (-torch.arange(0, width, 2) / width)
    (a, b), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


def dense(w, name, x):
    return T.linear(x, w[f"{name}.W"], w.get(f"{name}.b"))


def attention(prefix, w, x):
    heads = (dense(w, prefix + name, x).unflatten(2, (4, -1)).transpose(1, 2) for name in ("query", "key", "value"))
    return dense(w, f"{prefix}output", T.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


def transformer(w, x):
    def norm(name, x):
        return T.layer_norm(x, x.shape[-1:], w[f"{name}.gamma"], w[f"{name}.beta"])

    x = x + attention("attention.", w, norm("norm1", x))
    return x + dense(w, "down", T.gelu(dense(w, "up", norm("norm2", x))))


def normalizations(size):
    x, images = uniform(size.matrix), uniform(size.images)
    features, channels = uniform((2, x.shape[1])), uniform((2, images.shape[1]))
    statistics = uniform(channels.shape, 0.5, 1)

    def batch_norm(x, gamma, beta):
        return T.batch_norm(x, None, None, gamma, beta, training=True, eps=2e-5)

    def fixed(x, gamma, beta, mean, var):
        return T.batch_norm(x, mean.detach(), var.detach(), gamma, beta, eps=2e-5)

    def layer_norm(x, gamma, beta):
        return T.layer_norm(x, gamma.shape, gamma, beta)

    def rms_norm(x, gamma):
        return T.rms_norm(x, gamma.shape, gamma, 1e-6)

    def instance_norm(x, gamma, beta):
        return T.instance_norm(x, weight=gamma, bias=beta)

    def group_norm(x, gamma, beta):
        return T.group_norm(x, 8, gamma, beta)

    def of_weights(function):
        return lambda w, x: function(x, *(w[name] for name in ("gamma", "beta") if name in w))

    yield case("batch_normalization", batch_norm, images, *channels)
    yield case("batch_normalization of rows", batch_norm, x, *features)
    for name in ("fixed_batch_normalization", "fixed_batch_renormalization"):
        theirs = partial(fixed, **dict(zip(("mean", "var"), torch.from_numpy(statistics), strict=True)))
        yield case(name, theirs, images, *channels, mean=statistics[0], var=statistics[1])
    yield case("layer_normalization", layer_norm, x, *features)
    yield case("rms_normalization", rms_norm, x, features[0])
    yield case("instance_normalization", instance_norm, images, *channels)
    yield case("group_normalization", group_norm, images, *channels, ours=lambda x, *w: F.group_normalization(x, 8, *w))
    yield case("local_response_normalization", lambda x: T.local_response_norm(x, 5, 5e-4, k=2), images)
    whitening = uniform((4, images.shape[1] // 4)), uniform((4, *2 * [images.shape[1] // 4]))
    yield case(
        "fixed_decorrelated_batch_normalization",
        lambda x, mean, p: (p @ (x.reshape(len(x), *mean.shape, -1) - mean[..., None])).reshape(x.shape),
        *(images, *whitening),
        groups=4,
    )
    running = {"running_mean": sg.state(statistics[0]), "running_var": sg.state(statistics[1])}
    theirs = partial(renormalize, *torch.from_numpy(statistics))
    yield case("batch_renormalization", theirs, images, *channels, rmax=3, dmax=5, **running)
    spread = images * np.arange(1, images.shape[1] + 1, dtype="f4")[:, None, None]  # eigh needs distinct eigenvalues.
    yield case("decorrelated_batch_normalization", whiten, spread, groups=4)
    yield case("BatchNormalization", of_weights(batch_norm), images, size=images.shape[1])
    yield case("LayerNormalization", of_weights(layer_norm), x, size=x.shape[1], eps=1e-5)
    yield case("RMSNormalization", of_weights(rms_norm), x, size=x.shape[1])
    yield case("InstanceNormalization", of_weights(instance_norm), images, size=images.shape[1])
    yield case("GroupNormalization", of_weights(group_norm), images, groups=8, size=images.shape[1])


def renormalize(old_mean, old_var, x, gamma, beta):
    var, mean = torch.var_mean(x.detach(), (0, 2, 3), correction=0)
    deviation = (old_var + 2e-5).sqrt()
    factor, shift = ((var + 2e-5).sqrt() / deviation).clip(1 / 3, 3), ((mean - old_mean) / deviation).clip(-5, 5)
    return T.batch_norm(x, None, None, gamma * factor, beta + gamma * shift, training=True, eps=2e-5)


def whiten(x):
    samples = x.transpose(0, 1).reshape(4, x.shape[1] // 4, -1)
    centred = samples - samples.mean(2, keepdim=True)
    values, vectors = torch.linalg.eigh(centred @ centred.mT / samples.shape[2])
    white = vectors * (values[:, None] + 2e-5).rsqrt() @ vectors.mT @ centred
    return white.reshape(x.transpose(0, 1).shape).transpose(0, 1)


def windows(size):
    for ndim, shape in enumerate((size.signals, size.images, size.volumes), 1):
        x, channels = uniform(shape), shape[1]
        half = x[(..., *[slice(side // 2) for side in shape[2:]])].copy()
        w, b = uniform((channels, channels, *[3] * ndim)), uniform(channels)
        names = ("conv", "conv_transpose", "max_pool", "avg_pool")
        convolve, deconvolve, maxima, means = (getattr(T, f"{name}{ndim}d") for name in names)
        convolve, deconvolve = partial(convolve, padding=1), partial(deconvolve, stride=2)
        sizes = {"in_channels": channels, "out_channels": channels, "ksize": 3}
        for kind, more in [(f"{ndim}d", {})] + [("nd", {"ndim": 2})] * (ndim == 2):
            yield case(f"convolution_{kind}", convolve, x, w, b, pad=1)
            yield case(f"deconvolution_{kind}", deconvolve, half, w, b, stride=2)
            yield case(f"Convolution{kind.upper()}", with_filters(convolve), x, pad=1, **sizes, **more)
            yield case(f"Deconvolution{kind.upper()}", with_filters(deconvolve), half, stride=2, **sizes, **more)
            yield case(f"unpooling_{kind}", partial(T.interpolate, scale_factor=2), half, ksize=2, cover_all=False)
            for label, window in (("", (2, 2, 0)), (" padded", (3, 2, 1)), (" same", (3, 1, 1)))[: 1 if more else 3]:
                ours = dict(zip(("ksize", "stride", "pad"), window, strict=True))
                theirs = dict(zip(("kernel_size", "stride", "padding"), window, strict=True))
                yield case(f"max_pooling_{kind}{label}", partial(maxima, **theirs), x, cover_all=False, **ours)
                yield case(f"average_pooling_{kind}{label}", partial(means, **theirs), x, **ours)


def with_filters(convolve):
    return lambda w, x: convolve(x, w["W"], w["b"])


def pictures(size):
    x, (batch, channels, side, _) = uniform(size.images), size.images
    w, b, half = uniform((channels, channels, 3, 3)), uniform(channels), x[..., ::2, ::2].copy()
    sizes = {"in_channels": channels, "out_channels": channels, "ksize": 3}
    dilated = partial(T.conv2d, padding=2, dilation=2)

    def depthwise(x, w, b):
        return T.conv2d(x, w.transpose(0, 1), b, padding=1, groups=channels)

    def local(x, w, b):
        return torch.einsum("ncijkl,uijckl->nuij", x.unfold(2, 3, 1).unfold(3, 3, 1), w) + b

    yield case("convolution_2d 1x1", T.conv2d, x, w[..., :1, :1].copy(), b)
    yield case("convolution_2d strided", partial(T.conv2d, stride=2), x, w, b, stride=2)
    yield case("convolution_2d in groups", partial(T.conv2d, groups=4), x, w[:, ::4].copy(), b, groups=4)
    yield case("dilated_convolution_2d", dilated, x, w, b, pad=2, dilate=2)
    yield case("DilatedConvolution2D", with_filters(dilated), x, pad=2, dilate=2, **sizes)
    yield case("depthwise_convolution_2d", depthwise, x, w[:1], b, pad=1)
    one_each = {"in_channels": channels, "channel_multiplier": 1, "ksize": 3}
    yield case("DepthwiseConvolution2D", with_filters(depthwise), x, pad=1, **one_each)
    places = (channels // 2, side // 2 - 2, side // 2 - 2)
    yield case("local_convolution_2d", local, half, uniform((*places, channels, 3, 3)), uniform(places))
    yield case(
        "LocalConvolution2D", with_filters(local), half, in_size=side // 2, **sizes | {"out_channels": places[0]}
    )
    yield case("shift", shift, x)
    columns = uniform((batch, channels, 3, 3, side // 2, side // 2))
    flat = columns.reshape(batch, -1, *half.shape[2:])
    fold = partial(T.fold, output_size=side // 2, kernel_size=3, padding=1)
    geometry = {"stride": 1, "pad": 1, "dims": half.shape[2:]}
    yield case("im2col", lambda x: T.unfold(x, 3, padding=1).view(flat.shape), half, ksize=3, pad=1)
    yield case("im2col_nd", lambda x: T.unfold(x, 3, padding=1).view(columns.shape), half, ksize=3, pad=1)
    yield case("col2im", lambda x: fold(x.flatten(2)), flat, ksize=3, **geometry)
    yield case("col2im_nd", lambda x: fold(x.flatten(1, 3).flatten(2)), columns, **geometry)
    yield case("average_pooling_2d global", partial(T.adaptive_avg_pool2d, output_size=1), x, ksize=side)
    yield case("max_pooling_2d global", partial(T.max_pool2d, kernel_size=side), x, ksize=side)
    yield case(
        "spatial_pyramid_pooling_2d",
        lambda x: torch.cat([T.adaptive_max_pool2d(x, bins).flatten(1) for bins in (1, 2, 4)], 1)[..., None, None],
        x,
        pyramid_height=3,
    )
    offsets = RNG.integers(4, size=half.shape)
    down, across = np.indices(half.shape[2:]) * 2
    indices = torch.from_numpy((down + offsets // 2) * side + across + offsets % 2)
    yield case("upsampling_2d", lambda x, _: T.max_unpool2d(x, indices, 2), half, offsets, ksize=2, cover_all=False)
    for label, given, to in (("up", half, side), ("down", x, side * 5 // 8), ("odd", x[::2].copy(), side * 6 // 5 + 1)):
        for ours, theirs in (("nearest", "nearest"), ("linear", "bilinear"), ("cubic", "bicubic")):
            resized = partial(T.interpolate, size=to, mode=theirs)
            yield case(f"resize {ours} {label}", resized, given, size=(to, to), mode=ours)
    resized = partial(T.interpolate, size=side, mode="bilinear", align_corners=True)
    yield case("resize_images", resized, half, output_shape=(side, side))
    grid = uniform((batch, side, side, 2))
    yield case("grid_sample", partial(T.grid_sample, align_corners=False), x, grid)
    yield case(
        "spatial_transformer_sampler",
        lambda x, grid: T.grid_sample(x, grid.permute(0, 2, 3, 1), align_corners=True),
        *(x, np.moveaxis(grid, 3, 1).copy()),
    )
    yield case(
        "spatial_transformer_grid",
        lambda theta: T.affine_grid(theta, x.shape, align_corners=True).permute(0, 3, 1, 2),
        uniform((batch, 2, 3)),
        output_shape=(side, side),
    )


def regions(size):
    x, (batch, channels, side, _) = uniform(size.images), size.images
    corners = RNG.integers(side // 2, size=(8 * batch, 2))
    boxes = np.hstack([corners, corners + RNG.integers(4, side // 2, corners.shape)])
    images, rois = RNG.integers(batch, size=len(boxes)), boxes.astype("f4")

    def pooled(pool, x):
        return torch.stack([pool(x[n, :, a:c, b:d], 4) for n, (a, b, c, d) in zip(images, boxes, strict=True)])

    def aligned(pool, x):
        low, high = torch.from_numpy(rois)[:, :, None].chunk(2, 1)
        down, across = ((low + (high - low) * (torch.arange(8) + 0.5) / 8) * 2 / (side - 1) - 1).unbind(1)
        grids = torch.stack(torch.broadcast_tensors(across[:, None], down[:, :, None]), 3)
        each = [
            T.grid_sample(x[n, None], grid[None], align_corners=True) for n, grid in zip(images, grids, strict=True)
        ]
        return pool(torch.cat(each), 2)

    given = {"rois": rois, "roi_indices": images, "outsize": 4, "spatial_scale": 1.0}
    for name, adaptive, pool in (
        ("average", T.adaptive_avg_pool2d, T.avg_pool2d),
        ("max", T.adaptive_max_pool2d, T.max_pool2d),
    ):
        yield case(f"roi_{name}_pooling_2d", partial(pooled, adaptive), x, **given)
        yield case(f"roi_{name}_align_2d", partial(aligned, pool), x, sampling_ratio=2, **given)
    inclusive = np.column_stack([images, boxes[:, [1, 0, 3, 2]] - [0, 0, 1, 1]]).astype("f4")
    theirs = partial(pooled, T.adaptive_max_pool2d)
    yield case("roi_pooling_2d", theirs, x, rois=inclusive, outh=4, outw=4, spatial_scale=1.0)
    half, w = x[..., ::2, ::2].copy(), uniform((channels, channels, 3, 3))
    yield case("deformable_convolution_2d_sampler", deformable, half, uniform((batch, 18, *half.shape[2:])), w, pad=1)


def deformable(x, offset, w):
    side = x.shape[2]
    taps = torch.arange(3)[:, None] + torch.arange(side) - 1
    across, down = offset.unflatten(1, (2, 3, 3)).unbind(1)
    places = torch.stack([across + taps[:, None], down + taps[:, None, :, None]], -1).flatten(1, 3)
    samples = T.grid_sample(x, places * 2 / (side - 1) - 1, align_corners=True)
    return (w.flatten(1) @ samples.view(len(x), -1, side * side)).view(x.shape)


def shift(x):
    size, side = x.shape[1] // 9, x.shape[2]
    parts = T.pad(x, (1,) * 4).split([size] * 8 + [x.shape[1] - 8 * size], 1)
    corners = (divmod(place, 3) for place in (8, 7, 6, 5, 0, 3, 2, 1, 4))
    return torch.cat([part[..., i : i + side, j : j + side] for part, (i, j) in zip(parts, corners, strict=True)], 1)


def recurrent(size):
    batch, time, width = size.sequences
    x, h = uniform(size.sequences), uniform((batch, width))
    for name, gates, run in (("lstm", 4, torch.lstm), ("gru", 3, torch.gru), ("rnn", 1, torch.rnn_tanh)):
        weights = [uniform((gates * width, *more)) / width**0.5 for more in ([width], [width], [], [])]
        theirs = partial(sequence, run)
        yield case(f"{name}_sequence", theirs, x, *weights)
        layer = partial(lambda theirs, w, x: theirs(x, *w.values()), theirs)
        yield case(name.upper(), layer, x, in_size=width, out_size=width)
        for prefix, sides in (("", 1), ("bi", 2)):
            ours = partial(n_step, getattr(F, f"n_step_{prefix}{name}"), gates)
            yield case(f"n_step_{prefix}{name}", partial(theirs, batch_first=False), x, *weights * sides, ours=ours)
    signals = uniform((batch, width, time))
    yield case("sru", sru, signals, uniform((3 * width, width)) / width**0.5, uniform(2 * width))
    yield case("SRU", lambda w, x: sru(x, w["W"], w["b"]), signals, size=width)
    cells, inputs = uniform((2, batch * time, width)), uniform((2, batch * time, 4 * width))
    yield case("lstm", lambda c, x: lstm([c], [x]), cells[0], inputs[0])
    yield case("slstm", lambda *xs: lstm(xs[:2], xs[2:]), *cells, *inputs)
    yield case("tree_lstm", tree_lstm, *cells, uniform((batch * time, 5 * width)))
    yield case(
        "StatelessLSTM",
        lambda w, c, h, x: lstm([c], [dense(w, "upward", x) + dense(w, "lateral", h)]),
        *(h, h, h),
        in_size=width,
        out_size=width,
    )
    yield case("StatelessGRU", stateless_gru, h, h, in_size=width, out_size=width)
    yield case("StatelessMGU", stateless_mgu, h, h, n_inputs=width, n_units=width)


def sequence(run, x, *weights, batch_first=True):
    sides = len(weights) // 4
    zeros = torch.zeros(sides, x.shape[0 if batch_first else 1], x.shape[2])
    state = (zeros, zeros) if run is torch.lstm else zeros
    ys, *lasts = run(x, state, weights, True, 1, 0.0, torch.is_grad_enabled(), sides == 2, batch_first)
    return (ys, *lasts) if batch_first else (*lasts, ys)


def n_step(run, gates, x, *weights):
    parts = [F.split_axis(w, gates, 0) for w in weights]
    ws, bs = ([[*parts[k], *parts[k + 1]] for k in range(first, len(parts), 4)] for first in (0, 2))
    zeros = np.zeros((len(ws), *x.shape[1:]), "f4")
    return run(1, 0.0, *[zeros] * (2 if gates == 4 else 1), ws, bs, x)


def lstm(cells, inputs):
    gates = [x.unflatten(1, (-1, 4)).unbind(2) for x in inputs]
    first, *rest = (a.tanh() * i.sigmoid() + f.sigmoid() * c for c, (a, i, f, _) in zip(cells, gates, strict=True))
    c = sum(rest, first)
    return c, c.tanh() * sum((each[3] for each in gates[1:]), gates[0][3]).sigmoid()


def tree_lstm(left, right, x):
    a, i, o, f, g = x.chunk(5, 1)
    c = a.tanh() * i.sigmoid() + f.sigmoid() * left + g.sigmoid() * right
    return c, c.tanh() * o.sigmoid()


def stateless_gru(w, h, x):
    reset, update = ((dense(w, f"W_{gate}", x) + dense(w, f"U_{gate}", h)).sigmoid() for gate in "rz")
    return torch.lerp(h, (dense(w, "W", x) + dense(w, "U", reset * h)).tanh(), update)


def stateless_mgu(w, h, x):
    gate = dense(w, "W_f", torch.cat([h, x], 1)).sigmoid()
    return torch.lerp(h, dense(w, "W_h", torch.cat([gate * h, x], 1)).tanh(), gate)


def sru(x, w, b):
    z, forget, reset = (w @ x).chunk(3, 1)
    forget, reset = ((gate + bias[:, None]).sigmoid() for gate, bias in zip((forget, reset), b.chunk(2), strict=True))
    cells = [torch.zeros(x.shape[:2])]
    for new, kept in zip(z.unbind(2), forget.unbind(2), strict=True):
        cells.append(torch.lerp(new, cells[-1], kept))
    c = torch.stack(cells[1:], 2)
    return torch.lerp(x, c.tanh(), reset), c, cells[-1]


def small_mlp(o, x):
    return mlp(o, o.flatten(x), (256, 256, 10))


def small_cnn(o, x):
    for channels in (32, 64):
        x = o.relu(o.conv(x, channels, 3, bias=True))
    return o.linear(o.flatten(o.max_pool(x)), 10)


def per_example_gradients(model, batch):
    ours, theirs, images = StaticGraph(), Torch(), uniform((batch, 1, 28, 28), 0, 1)
    model(theirs, torch.from_numpy(images))  # Makes the weights.

    def our_gradients(x, t):
        return sg.grad(F.softmax_cross_entropy(model(ours, x[None]), t[None]), ours.params)

    def their_loss(weights, x, t):
        theirs.params, theirs.cursor = weights, 0
        return T.cross_entropy(model(theirs, x[None]), t[None])

    each = partial(torch.func.vmap(torch.func.grad(their_loss), (None, 0, 0)), [w.detach() for w in theirs.params])
    operands = images, RNG.integers(10, size=batch)
    return Case(f"per-example {model.__name__}", sg.vmap(our_gradients), each, operands, has_gradient=False)


def cases(size):
    for family in (
        elementwise,
        reductions,
        arrangements,
        losses,
        products,
        normalizations,
        windows,
        pictures,
        regions,
        recurrent,
    ):
        yield from family(size)
    for model in (small_mlp, small_cnn):
        yield per_example_gradients(model, 2 * size.sequences[0])
