"""Workloads on sequences: recurrent layers, a learned ODE, transformers and a large table.

python compare.py --workloads sequences.py
"""

from functools import partial

from workloads import Workload, mlp

NO_LAYOUTS = ("torch-cl", "compile-cl")
NO_COMPILER = (*NO_LAYOUTS, "compile")  # torch.compile leaves these models to eager mode, or unrolls them.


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


def encoder(o, h, heads, layers, causal):
    batch, time, width = h.shape
    h = h + o.weight((time, width), width)
    for _ in range(layers):
        qkv = o.dense(o.layer_norm(h), 3 * width).reshape(batch, time, 3, heads, width // heads)
        h = h + o.dense(o.self_attention(qkv, causal).reshape(batch, time, width), width)
        h = h + o.dense(o.gelu(o.dense(o.layer_norm(h), 4 * width)), width)
    return o.layer_norm(h)


def gpt(o, ids, width, heads, layers, words):
    return o.linear(encoder(o, o.lookup(ids, words, width), heads, layers, causal=True).reshape(-1, width), words)


def vit(o, x, patch, width, heads, layers, classes):
    tokens = o.to_tokens(o.conv(o.image(x), width, patch, stride=patch, bias=True))
    return o.linear(o.mean_over_time(encoder(o, tokens, heads, layers, causal=False)), classes)


def recommender(o, ids, rows, width, widths):
    return mlp(o, o.lookup(ids, rows, width, sparse=True).reshape(ids.shape[0], -1), widths)


WORKLOADS = {
    "lstm": Workload(
        partial(lstm, width=256, layers=2, words=10_000), (20, 35), (700,), 10_000, "adam", True, NO_COMPILER
    ),
    "gru": Workload(partial(gru, width=96, layers=2, classes=6), (32, 128, 9), (32,), 6, "adam", skip=NO_COMPILER),
    "rollout": Workload(partial(rollout, width=64, steps=200), (32, 4), (32, 4), 0, "adam", skip=NO_COMPILER),
    "gpt": Workload(
        partial(gpt, width=192, heads=6, layers=4, words=96), (8, 128), (1024,), 96, "adam", True, NO_LAYOUTS
    ),
    "long": Workload(
        partial(gpt, width=128, heads=4, layers=2, words=256), (1, 2048), (2048,), 256, "adam", True, NO_LAYOUTS
    ),
    "vit": Workload(
        partial(vit, patch=4, width=128, heads=4, layers=4, classes=10),
        (32, 3, 32, 32),
        (32,),
        10,
        "adam",
        skip=NO_LAYOUTS,
    ),
    "recommender": Workload(
        partial(recommender, rows=10**6, width=16, widths=(256, 64, 2)), (512, 26), (512,), 2, "sgd", 10**6, NO_COMPILER
    ),
}
