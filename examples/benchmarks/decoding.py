"""Greedy decoding with a key and value cache, on the model of the gpt workload, beside eager PyTorch.

python decoding.py [--length 128]
"""

import argparse
import statistics
import time

import numpy as np
import torch
from torch.nn import functional

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn

WIDTH, HEADS, LAYERS, WORDS = 192, 6, 4, 96
ROUNDS = 9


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


def ours(model, length):
    cache, token = nn.KeyValueCache(length), sg.input("token", (1, 1), "int64")
    next_token = sg.compile([token], F.argmax(model(token, cache), 2), backend="native")

    def decode():
        cache.reset()
        tokens = [np.zeros((1, 1), "int64")]
        for _ in range(length):
            tokens.append(next_token(tokens[-1]))
        return [token.item() for token in tokens]

    return decode


def theirs(model, length):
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


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--length", type=int, default=128)
    length = parser.parse_args().length
    sg.seed(0)
    model = GPT(length)
    times = {make(model, length): [] for make in (ours, theirs)}
    np.testing.assert_array_equal(*(decode() for decode in times))
    for _ in range(ROUNDS):
        for decode, own in times.items():
            time.sleep(0.15)  # The other engine's threads stop spinning.
            start = time.perf_counter()
            decode()
            own.append((time.perf_counter() - start) / length * 1e6)
    our_time, their_time = map(statistics.median, times.values())
    print(f"{our_time:.0f} µs a token, PyTorch {their_time:.0f} µs: {their_time / our_time:.2f}x; the same tokens")


if __name__ == "__main__":
    main()
