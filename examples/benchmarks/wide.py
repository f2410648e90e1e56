"""Twelve workloads beyond plain convolutional networks.

python compare.py --workloads wide.py
"""

import itertools
from functools import partial

from sequences import attention, gpt, gru, lstm, recommender, rollout, vit
from workloads import Workload, mlp, unit

NO_LAYOUTS = ("torch-cl", "compile-cl")
NO_COMPILER = (*NO_LAYOUTS, "compile")  # torch.compile leaves these models to eager mode, unrolls them or refuses them.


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


def workload(model, sizes, x, t, classes, skip=(), optimizer="adam", tokens=False):
    return Workload(lambda o, x: model(o, x, *sizes), x, t, classes, optimizer, tokens, skip)


STAGES = (
    *((16, 3, 16, 2), (72, 3, 24, 2), (88, 3, 24, 1), (96, 5, 40, 2)),
    *((240, 5, 40, 1), (120, 5, 48, 1), (288, 5, 96, 2), (576, 5, 96, 1)),
)
WORKLOADS = {
    "lstm": workload(lstm, (256, 2, 10_000), (20, 35), (700,), 10_000, NO_COMPILER, tokens=True),
    "gru": workload(gru, (96, 2, 6), (32, 128, 9), (32,), 6, NO_COMPILER),
    "gpt": workload(gpt, (192, 6, 4, 96), (8, 128), (1024,), 96, NO_LAYOUTS, tokens=True),
    "long": workload(gpt, (128, 4, 2, 256), (1, 2048), (2048,), 256, NO_LAYOUTS, tokens=True),
    "vit": workload(vit, (4, 128, 4, 4, 10), (32, 3, 32, 32), (32,), 10, NO_LAYOUTS),
    "mobile": workload(mobile, (16, STAGES, 100), (16, 3, 160, 160), (16,), 100, optimizer="momentum"),
    "resnet50": workload(resnet50, (64, (3, 4, 6, 3), 100), (8, 3, 128, 128), (8,), 100, optimizer="sgd"),
    "denoiser": workload(denoiser, (32, 8), (16, 3, 32, 32), (16, 3, 32, 32), 0),
    "tcn": workload(tcn, (48, 8), (4, 1, 2048), (4, 1, 2048), 0, NO_LAYOUTS),
    "pinn": workload(pinn, (50, 4), (4000, 2), (4000, 1), 0, NO_COMPILER),
    "rollout": workload(rollout, (64, 200), (32, 4), (32, 4), 0, NO_COMPILER),
    "recommender": workload(recommender, (10**6, 16, (256, 64, 2)), (512, 26), (512,), 2, NO_COMPILER, "sgd", 10**6),
}
