"""Models of sequences: recurrent layers, a learned ODE, transformers and a large table."""

from workloads import mlp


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
