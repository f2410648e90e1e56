"""Decoding with a cache, and training on batches of varying size, beside eager PyTorch."""

import functools
import itertools
from functools import partial

import numpy as np
import torch
from torch.nn import functional

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim

from .harness import Child, alternate, empty_caches, take_turns, timed

WIDTH, HEADS, LAYERS, WORDS = 192, 6, 4, 96
FEATURES, UNITS, CLASSES = 64, 128, 16


class GPT(nn.Module):
    def __init__(self, length):
        self.words, self.places = nn.EmbedID(WORDS, WIDTH), nn.EmbedID(length, WIDTH)
        self.blocks = [nn.TransformerBlock(WIDTH, HEADS, causal=True) for _ in range(LAYERS)]
        self.norm, self.out = nn.LayerNormalization(WIDTH, 1e-5), nn.Dense(WIDTH, WORDS)

    def forward(self, ids, cache):
        h = self.words(ids) + self.places(cache.positions(ids.shape[1]))
        for block in self.blocks:
            h = block(h, cache=cache)
        return self.out(self.norm(h))


def our_decoder(model, length):
    cache, token = nn.KeyValueCache(length), sg.input("token", (1, 1), "int64")
    next_token = sg.compile([token], F.argmax(model(token, cache), 2), backend="native")

    def decode():
        cache.reset()
        tokens = [np.zeros((1, 1), "int64")]
        for _ in range(length):
            tokens.append(next_token(tokens[-1]))
        return [token.item() for token in tokens]

    return decode


def their_decoder(model, length):
    """With one product for q, k and v, a cache that is written in place, and no modules in the way."""
    w = {name: torch.from_numpy(value) for name, value in model.state_dict().items()}

    def pair(*paths, names=("W", "b")):
        return [torch.cat([w[f"{path}.{name}"] for path in paths]) for name in names]

    def norm(path):
        return [(WIDTH,), *pair(path, names=("gamma", "beta"))]

    blocks = [
        (
            *(norm(f"blocks.{i}.norm1"), pair(*(f"blocks.{i}.attention.{x}" for x in ("query", "key", "value")))),
            *(pair(f"blocks.{i}.attention.output"), norm(f"blocks.{i}.norm2")),
            *(pair(f"blocks.{i}.up"), pair(f"blocks.{i}.down"), torch.zeros(2, 1, HEADS, length, WIDTH // HEADS)),
        )
        for i in range(LAYERS)
    ]
    last_norm, out = norm("norm"), pair("out")

    @torch.inference_mode()
    def decode():
        tokens = [0]
        for at in range(length):
            h = (w["words.W"][tokens[-1]] + w["places.W"][at])[None]
            for norm1, joint, output, norm2, up, down, cache in blocks:
                qkv = functional.linear(functional.layer_norm(h, *norm1), *joint).view(3, 1, HEADS, 1, -1)
                cache[:, :, :, at : at + 1] = qkv[1:]
                y = functional.scaled_dot_product_attention(qkv[0], *cache[:, :, :, : at + 1])
                h = h + functional.linear(y.view(1, WIDTH), *output)
                h = h + functional.linear(
                    functional.gelu(functional.linear(functional.layer_norm(h, *norm2), *up)), *down
                )
            tokens.append(functional.linear(functional.layer_norm(h, *last_norm), *out).argmax().item())
        return tokens

    return decode


def decoding(*, length=128, rounds=9):
    """Greedy decoding on the model of the gpt workload. It fails unless both engines give the same tokens."""
    sg.seed(0)
    model = GPT(length)
    decoders = our_decoder(model, length), their_decoder(model, length)
    np.testing.assert_array_equal(*(decode() for decode in decoders))
    ours, theirs = (seconds / length * 1e6 for seconds in alternate(*decoders, rounds=rounds, seconds=0))
    yield {"microseconds a token": f"{ours:.0f}", "PyTorch's": f"{theirs:.0f}", "times as fast": f"{theirs / ours:.2f}"}


def large_decoding(*, length=64, rounds=3):
    """Decodes with a transformer of 135M weights in each precision. The time is that of reading the weights."""
    kinds = {"rotary": True, "kv_heads": 3, "norm": "rms", "activation": F.silu, "gated": True, "nobias": True}
    words, blocks = nn.EmbedID(49152, 576), [nn.TransformerBlock(576, 9, 1536, causal=True, **kinds) for _ in range(30)]
    ids, cache = sg.input("ids", (1, 1), "int32"), nn.KeyValueCache(length)
    h = words(ids)
    for block in blocks:
        h = block(h, cache=cache)
    count = sum(weight.size for layer in (words, *blocks) for weight in layer.parameters())
    for precision, width in (("float32", 4), ("bfloat16", 2), ("int8", 1)):
        step = sg.compile([ids], F.argmax(h @ words.W.T, 2), backend="native", precision=precision)

        def decode(step=step):
            cache.reset()
            functools.reduce(lambda token, _: step(token), range(length), [[1]])

        seconds = alternate(decode, rounds=rounds)[0] / length
        yield {
            "precision": precision,
            "ms a token": f"{seconds * 1e3:.1f}",
            "GB/s": f"{count * width / seconds / 1e9:.0f}",
        }


def lstm_steps():
    """Ours and PyTorch's, from the same weights."""
    theirs = torch.nn.LSTM(FEATURES, UNITS, batch_first=True), torch.nn.Linear(UNITS, CLASSES)
    opt = torch.optim.Adam([p for layer in theirs for p in layer.parameters()], fused=True)

    def torch_step(x, t):
        opt.zero_grad()
        scores = theirs[1](theirs[0](torch.from_numpy(x))[0])
        loss = functional.cross_entropy(scores.flatten(0, 1), torch.from_numpy(t).flatten())
        loss.backward()
        opt.step()
        return loss.item()

    weights = [{name: value.numpy() for name, value in layer.state_dict().items()} for layer in theirs]
    lstm, out = nn.LSTM(FEATURES, UNITS), nn.Linear(UNITS, CLASSES, False, *weights[1].values())
    lstm.load_state_dict(weights[0])
    x, t = sg.input("x", ("batch", "time", FEATURES)), sg.input("t", ("batch", "time"), "int64")
    loss = F.softmax_cross_entropy(out(lstm(x)[0].reshape(-1, UNITS)), t.reshape(-1))
    updates = optim.Adam([*lstm.parameters(), *out.parameters()]).minimize(loss)
    return sg.compile([x, t], loss, updates=updates, backend="native"), torch_step


def _varied_batches(count):
    rng = np.random.default_rng(0)
    sizes = [(int(rng.integers(2, 33)), int(rng.integers(5, 126))) for _ in range(count)]
    return [(rng.normal(size=(*size, FEATURES)).astype("f4"), rng.integers(CLASSES, size=size)) for size in sizes]


def _first_epochs(batches):
    data = _varied_batches(batches)
    yield [timed(list, itertools.starmap(step, data)) for step in lstm_steps()]


def lengths(*, batches=100, epochs=4):
    """Trains an LSTM from an empty cache, on batches that each have their own size and length.

    The last row is the first epoch of a new process, which finds the cache warm.
    """
    data = _varied_batches(batches)

    def epoch(step, losses):
        return timed(losses.extend, itertools.starmap(step, data))

    with empty_caches():
        losses = [], []
        times = take_turns([partial(epoch, *own) for own in zip(lstm_steps(), losses, strict=True)], epochs)
        with Child(_first_epochs, batches) as child:
            warm = next(child)
    for first in range(0, epochs * batches, batches):
        np.testing.assert_allclose(*(own[first : first + 3] for own in losses), rtol=1e-2)
    for number, (ours, theirs) in [*enumerate(zip(*times, strict=True), 1), ("1, warm", warm)]:
        yield {
            "epoch": number,
            "s": f"{ours:.2f}",
            "PyTorch's": f"{theirs:.2f}",
            "times as fast": f"{theirs / ours:.2f}",
        }
