"""Functions on about a million elements, and per-example gradients, beside PyTorch."""

from functools import partial

import numpy as np
import torch
from torch import special
from torch.nn import functional as T

import staticgraph as sg
import staticgraph.functions as F

from .engines.on_staticgraph import StaticGraph
from .engines.on_torch import Torch
from .harness import KEEP_HEAP, Child, alternate, chosen
from .models import mlp

RNG = np.random.default_rng(0)
SQUARE, IMAGES = (1000, 1000), (8, 32, 64, 64)


def uniform(low, high, shape=SQUARE):
    return RNG.uniform(low, high, shape).astype("f4")


def cases():
    """Each name with our function, PyTorch's and the operands."""
    x, unit, large, images = uniform(-3, 3), uniform(0.01, 0.99), uniform(1.1, 9), uniform(-3, 3, IMAGES)
    for name in ("arctan", "arcsinh", "ceil", "cosh", "expm1", "fix", "floor", "sign", "sinh", "square", "tan"):
        yield name, getattr(F, name), getattr(torch, name), x
    for name in ("arccos", "arcsin", "arctanh", "log1p", "log2", "log10"):
        yield name, getattr(F, name), getattr(torch, name), unit
    for name in ("erfc", "erfcx", "ndtr", "log_ndtr", "digamma"):
        yield name, getattr(F, name), getattr(special, name), x
    for name in ("elu", "selu", "relu6", "silu"):
        yield name, getattr(F, name), getattr(T, name), x
    yield "hard_swish", F.hard_swish, T.hardswish, x
    yield "hard_sigmoid", F.hard_sigmoid, T.hardsigmoid, x
    yield "prelu", F.prelu, T.prelu, x, unit[0]
    yield "arccosh", F.arccosh, torch.arccosh, large
    yield "erfinv", F.erfinv, torch.erfinv, unit
    yield "ndtri", F.ndtri, special.ndtri, unit
    yield "lgamma", F.lgamma, torch.lgamma, large
    yield "polygamma", lambda x: F.polygamma(1, x), lambda x: torch.polygamma(1, x), large
    yield "zeta", F.zeta, special.zeta, large, unit
    yield "arctan2", F.arctan2, torch.arctan2, x, x.T.copy()
    yield "fmod", F.fmod, torch.fmod, x, unit
    yield "tril", F.tril, torch.tril, x
    for name in ("cumsum", "cumprod"):
        for label, axis, values in (("down", 0, x), ("across", 1, x), ("of a vector", 0, x.ravel())):
            ours, theirs = (lambda x, f=f, axis=axis: f(x, axis) for f in (getattr(F, name), getattr(torch, name)))
            yield f"{name} {label}", ours, theirs, 1 + values / 1000
    for label, size, given in (("up", 64, images[..., :32, :32].copy()), ("down", 40, images), ("odd", 77, images[:4])):
        for mode in ("nearest", "bilinear"):
            yield (
                f"resize {mode} {label}",
                lambda x, size=size, mode=mode: F.resize_images(x, size, mode=mode, align_corners=False),
                lambda x, size=size, mode=mode: T.interpolate(x, size, mode=mode),
                given,
            )
    yield "sort", F.sort, torch.sort, x
    yield "top_k", lambda x: F.top_k(x, 10), lambda x: torch.topk(x, 10), x
    yield "prod", lambda x: F.prod(x, 1), lambda x: x.prod(1), 1 + x / 1000
    yield "var", lambda x: F.var(x, 1), lambda x: x.var(1), x
    yield "take_along_axis", F.take_along_axis, lambda x, i: x.gather(1, i), x, RNG.integers(1000, size=SQUARE)
    yield "group_normalization", lambda x: F.group_normalization(x, 8), lambda x: T.group_norm(x, 8), images
    yield "local_response", F.local_response_normalization, lambda x: T.local_response_norm(x, 5), images
    yield "depth2space", lambda x: F.depth2space(x, 2, mode="CRD"), lambda x: T.pixel_shuffle(x, 2), images
    grid = uniform(-1, 1, (8, 64, 64, 2))
    yield "grid_sample", F.grid_sample, lambda *xs: T.grid_sample(*xs, align_corners=False), images, grid
    yield "padded_pooling", lambda x: F.max_pooling_2d(x, 3, 2, 1, False), lambda x: T.max_pool2d(x, 3, 2, 1), images
    yield "fft", lambda *xs: F.fft(xs), lambda *xs: torch.fft.fft(torch.complex(*xs)), x, unit
    for label, size, count in (("small", 10, 10_000), ("large", 1000, 1)):
        matrices = uniform(-0.001, 0.001, (count, size, size)) + np.eye(size, dtype="f4")
        for name in ("inv", "det", "cholesky"):
            yield f"{name} {label}", getattr(F, name), getattr(torch.linalg, name), (matrices + matrices.mT) / 2
    yield (
        "ctc",
        lambda x, t: F.connectionist_temporal_classification(x, t, 0),
        lambda x, t: T.ctc_loss(x.log_softmax(2), t, [500] * 32, [80] * 32),
        uniform(-1, 1, (500, 32, 64)),
        RNG.integers(1, 64, (32, 80)),
    )


def small_mlp(o, x):
    return mlp(o, o.flatten(x), (256, 256, 10))


def small_cnn(o, x):
    for channels in (32, 64):
        x = o.relu(o.conv(x, channels, 3, bias=True))
    return o.linear(o.flatten(o.max_pool(x)), 10)


def per_example_gradients(model):
    ours, theirs, images = StaticGraph(), Torch(), uniform(0, 1, (64, 1, 28, 28))
    model(theirs, torch.from_numpy(images))  # Makes the weights.

    def our_gradients(x, t):
        return sg.grad(F.softmax_cross_entropy(model(ours, x[None]), t[None]), ours.params)

    def their_loss(weights, x, t):
        theirs.params, theirs.cursor = weights, 0
        return T.cross_entropy(model(theirs, x[None]), t[None])

    each = partial(torch.func.vmap(torch.func.grad(their_loss), (None, 0, 0)), [w.detach() for w in theirs.params])
    return f"per-example {model.__name__}", sg.vmap(our_gradients), each, images, RNG.integers(10, size=64)


def rows(names, rounds):
    families = {}
    for case in (*cases(), *map(per_example_gradients, (small_mlp, small_cnn))):
        families.setdefault(case[0].split()[0], []).append(case)
    for family in chosen(families, names).values():
        for name, ours, theirs, *arrays in family:
            xs = [sg.input(f"x{place}", array.shape, array.dtype) for place, array in enumerate(arrays)]
            function = sg.compile(xs, ours(*xs), backend="native")
            calls = partial(function, *arrays), partial(theirs, *map(torch.from_numpy, arrays))
            our_time, their_time = alternate(*calls, rounds=rounds, seconds=0.03, pause=0.03)
            yield {
                "function": name,
                "ms": f"{our_time * 1e3:.2f}",
                "PyTorch's": f"{their_time * 1e3:.2f}",
                "multiple of its time": f"{our_time / their_time:.2f}",
            }


def functions(*names, rounds=5):
    """Times whole calls, in a process whose allocator keeps its pages, so that neither engine pays for fresh ones."""
    with Child(rows, names, rounds, env=KEEP_HEAP) as child:
        yield from child
