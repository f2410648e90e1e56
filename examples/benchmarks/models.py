"""The models of the workloads, written once for all engines. ``o`` is an engine's ``Layers``."""

import itertools
from functools import partial


def mlp(o, x, widths):
    for width in widths[:-1]:
        x = o.relu(o.linear(x, width))
    return o.linear(x, widths[-1])


def lenet(o, x, c1, c2, k, hidden, classes):
    x = o.max_pool(o.relu(o.conv(o.image(x), c1, k, pad=k // 2, bias=True)))
    x = o.max_pool(o.relu(o.conv(x, c2, k, pad=k // 2, bias=True)))
    return mlp(o, o.flatten(x), (hidden, classes))


def unit(o, x, channels, k, stride=1, groups=1):
    return o.batch_norm(o.conv(x, channels, k, stride=stride, pad=k // 2, groups=groups))


def resnet(o, x, widths, depth, classes, large_stem=False):
    x = o.image(x)
    x = o.max_pool(o.relu(unit(o, x, widths[0], 7, 2))) if large_stem else o.relu(unit(o, x, widths[0], 3))
    for stage, width in enumerate(widths):
        for block in range(depth):
            stride = 2 if stage and not block else 1
            h = unit(o, o.relu(unit(o, x, width, 3, stride)), width, 3)
            x = o.relu(h + (unit(o, x, width, 1, 2) if stride == 2 else x))
    return o.linear(o.global_mean(x), classes)


def grouped(o, x, stem, blocks, k, classes):
    x = o.relu(unit(o, o.image(x), stem, 3))
    for inner, groups, out, stride in blocks:
        x = o.relu(unit(o, x, inner, 1))
        x = o.relu(unit(o, x, inner, k, stride, groups))
        x = unit(o, x, out, 1)
    return o.linear(o.global_mean(x), classes)


def unet(o, x, c, classes):
    def conv(h, channels):
        return o.relu(o.conv(h, channels, 3, pad=1, bias=True))

    a = conv(conv(o.image(x), c), c)
    b = conv(conv(o.max_pool(a), 2 * c), 2 * c)
    h = conv(o.max_pool(b), 4 * c)
    h = conv(o.concat(o.deconv(h, 2 * c), b), 2 * c)
    h = conv(o.concat(o.deconv(h, c), a), c)
    return o.channels_first(o.conv(h, classes, 1, bias=True))


def local(o, x, c, k, classes):
    x = o.max_pool(o.relu(o.conv(o.image(x), c, 3, pad=1, bias=True)))
    x = o.relu(o.local_conv(x, c, k, 1))
    x = o.relu(o.local_conv(x, c, k, 2))
    return o.linear(o.flatten(x), classes)


def sru(o, x, width, layers, classes):
    h = o.embed(x, classes, width)
    for _ in range(layers):
        h = o.sru(h)
    return o.linear(o.token_rows(h), classes)


def lstm(o, ids, width, layers, words):
    h = o.lookup(ids, words, width)
    for _ in range(layers):
        h = o.recurrent("lstm", h, width)
    return o.linear(h.reshape(-1, width), words)


def gru(o, x, width, layers, classes):
    for _ in range(layers):
        x = o.recurrent("gru", x, width)
    return o.linear(x[:, -1], classes)


def rollout(o, x, width, steps):
    """The midpoint method, on a field of two tanh layers."""
    sizes = [(width, x.shape[1]), (width, width), (x.shape[1], width)]
    first, second, last = ((o.weight(size, size[1]), o.weight(size[:1])) for size in sizes)

    def change(y):
        return o._linear(o.tanh(o._linear(o.tanh(o._linear(y, *first)), *second)), *last) * (1 / steps)

    return o.iterate(lambda y: y + change(y + 0.5 * change(y)), x, steps)


def attention(o, h, heads, causal):
    batch, time, width = h.shape
    qkv = o.dense(h, 3 * width).reshape(batch, time, 3, heads, width // heads)
    return o.dense(o.self_attention(qkv, causal).reshape(h.shape), width)


def encoder(o, h, heads, layers, causal):
    _, time, width = h.shape
    h = h + o.weight((time, width), width)
    for _ in range(layers):
        h = h + attention(o, o.layer_norm(h), heads, causal)
        h = h + o.dense(o.gelu(o.dense(o.layer_norm(h), 4 * width)), width)
    return o.layer_norm(h)


def gpt(o, ids, width, heads, layers, words):
    return o.linear(encoder(o, o.lookup(ids, words, width), heads, layers, causal=True).reshape(-1, width), words)


def vit(o, x, patch, width, heads, layers, classes):
    tokens = o.to_tokens(o.conv(o.image(x), width, patch, stride=patch, bias=True))
    return o.linear(o.mean_over_time(encoder(o, tokens, heads, layers, causal=False)), classes)


def recommender(o, ids, rows, width, widths):
    return mlp(o, o.lookup(ids, rows, width, sparse=True).reshape(ids.shape[0], -1), widths)


def mobile(o, x, stem, stages, classes):
    """Inverted bottlenecks with squeeze and excitation, as in MobileNetV3."""
    h = o.hard_swish(unit(o, o.image(x), stem, 3, 2))
    for wide, kernel, narrow, stride in stages:
        inner = o.hard_swish(unit(o, h, wide, 1))
        inner = o.hard_swish(unit(o, inner, wide, kernel, stride, groups=wide))
        inner = unit(o, o.gated(inner, o.sigmoid(mlp(o, o.global_mean(inner), (wide // 4, wide)))), narrow, 1)
        h = inner + h if inner.shape == h.shape else inner
    return o.linear(o.global_mean(o.hard_swish(unit(o, h, 6 * o.channels(h), 1))), classes)


def resnet50(o, x, base, depths, classes):
    h = o.max_pool(o.relu(unit(o, o.image(x), base, 7, 2)))
    for stage, depth in enumerate(depths):
        width = base * 2**stage
        for block in range(depth):
            stride = 2 if stage > 0 and block == 0 else 1
            inner = o.relu(unit(o, o.relu(unit(o, h, width, 1)), width, 3, stride))
            h = o.relu(unit(o, inner, 4 * width, 1) + (h if block else unit(o, h, 4 * width, 1, stride)))
    return o.linear(o.global_mean(h), classes)


def denoiser(o, x, width, groups):
    """The U-Net of a diffusion model, with attention at its coarsest level."""
    conv = partial(o.conv, k=3, pad=1, bias=True)

    def activated(h):
        return o.silu(o.group_norm(h, groups))

    def residual(h, channels):
        change = conv(activated(conv(activated(h), channels)), channels)
        return change + (h if change.shape == h.shape else o.conv(h, channels, 1))

    fine = residual(conv(o.image(x), width), width)
    middle = residual(conv(fine, width, stride=2), 2 * width)
    h = residual(conv(middle, 2 * width, stride=2), 2 * width)
    h = h + o.from_tokens(attention(o, o.to_tokens(o.group_norm(h, groups)), 2, causal=False), h)
    for skipped in (middle, fine):
        h = residual(o.concat(o.doubled(h), skipped), o.channels(skipped))
    return o.channels_first(conv(activated(h), x.shape[1]))


def tcn(o, x, width, layers):
    """Gated convolutions whose dilation doubles, as in WaveNet."""
    h = o.conv(o.image(x), width, 1, bias=True)
    for dilation in (2**layer for layer in range(layers)):
        conv = partial(o.conv, h, width, 3, pad=dilation, dilate=dilation, bias=True)
        h = h + o.conv(o.tanh(conv()) * o.sigmoid(conv()), width, 1, bias=True)
    return o.channels_first(o.conv(h, 1, 1, bias=True))


def pinn(o, x, width, layers):
    """Poisson's equation: the Laplacian of a tanh network is fitted to the targets."""
    sizes = itertools.pairwise((x.shape[1], *(width,) * layers, 1))
    *hidden, last = [(o.weight((after, before), before), o.weight((after,))) for before, after in sizes]

    def field(h):
        for weights in hidden:
            h = o.tanh(o._linear(h, *weights))
        return o._linear(h, *last)

    return o.laplacian(field, x)
