"""Functions on a million elements, and per-example gradients, beside PyTorch. Each time is that of a whole call.

python library.py [NAME...]
"""

import statistics
import sys
import time

import numpy as np
import torch
from torch import special
from torch.nn import functional as T

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn

RNG = np.random.default_rng(0)
SQUARE, IMAGES, ROUNDS = (1000, 1000), (8, 32, 64, 64), 5


def uniform(low, high, shape=SQUARE):
    return RNG.uniform(low, high, shape).astype("f4")


def functions():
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
    yield (
        "grid_sample",
        F.grid_sample,
        lambda *xs: T.grid_sample(*xs, align_corners=False),
        images,
        uniform(-1, 1, (8, 64, 64, 2)),
    )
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


def compiled(function, arrays):
    xs = [sg.input(f"x{place}", array.shape, array.dtype) for place, array in enumerate(arrays)]
    return sg.compile(xs, function(*xs), backend="native")


def per_example_gradients():
    pool, theirs = lambda h: F.max_pooling_2d(h, 2), torch.nn
    models = {
        "mlp": (
            nn.Sequential(nn.Linear(256), F.relu, nn.Linear(256), F.relu, nn.Linear(10)),
            [
                theirs.Flatten(),
                theirs.Linear(784, 256),
                theirs.ReLU(),
                theirs.Linear(256, 256),
                theirs.ReLU(),
                theirs.Linear(256, 10),
            ],
        ),
        "cnn": (
            nn.Sequential(nn.Convolution2D(32, 3), F.relu, nn.Convolution2D(64, 3), F.relu, pool, nn.Linear(10)),
            [
                theirs.Conv2d(1, 32, 3),
                theirs.ReLU(),
                theirs.Conv2d(32, 64, 3),
                theirs.ReLU(),
                theirs.MaxPool2d(2),
                theirs.Flatten(),
                theirs.Linear(9216, 10),
            ],
        ),
    }
    for name, (ours, layers) in models.items():
        net = theirs.Sequential(*layers)

        def our_gradients(x, t, model=ours):
            return sg.grad(F.softmax_cross_entropy(model(x[None]), t[None]), model.parameters())

        def loss(weights, x, t, net=net):
            return T.cross_entropy(torch.func.functional_call(net, weights, x[None]), t[None])

        each, weights = torch.func.vmap(torch.func.grad(loss), (None, 0, 0)), net.state_dict()
        yield (
            f"per-example {name}",
            sg.vmap(our_gradients),
            lambda *xs, each=each, weights=weights: each(weights, *xs),
            uniform(0, 1, (64, 1, 28, 28)),
            RNG.integers(10, size=64),
        )


def burst(function, arguments):
    time.sleep(0.03)  # The other engine's threads stop spinning.
    times, deadline = [], time.perf_counter() + 0.03
    while len(times) < 2 or time.perf_counter() < deadline:
        start = time.perf_counter()
        function(*arguments)
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def main():
    for name, ours, theirs, *arrays in (*functions(), *per_example_gradients()):
        if sys.argv[1:] and name.split()[0] not in sys.argv[1:]:
            continue
        sides = (compiled(ours, arrays), arrays), (theirs, list(map(torch.from_numpy, arrays)))
        rounds = [[burst(*side) for side in sides] for _ in range(ROUNDS)]
        our_time, their_time = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"{name:24} {our_time:8.2f} ms, PyTorch {their_time:8.2f} ms: {our_time / their_time:5.2f} times its time",
            flush=True,
        )


if __name__ == "__main__":
    main()
