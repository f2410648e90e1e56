"""A small GPT that learns a text, by default the manual that ships with Python, and then writes more of it.

python examples/gpt.py [--text FILE]
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim
from staticgraph.optim import schedules

BATCH = 16


class GPT(nn.Module):
    def __init__(self, letters, width, layers):
        self.embed = nn.EmbedID(letters, width)
        self.blocks = [nn.TransformerBlock(width, 4, causal=True, rotary=True, norm="rms") for _ in range(layers)]
        self.norm, self.out = nn.RMSNormalization(width), nn.Dense(width, letters)

    def forward(self, ids, cache=None):
        """Scores of (batch, time, letters) for the next letters."""
        h = self.embed(ids)
        for block in self.blocks:
            h = block(h, cache=cache)
        return self.out(self.norm(h))


def write(model, prompt, context, length, precision):
    """One call for each letter. The keys and values of the earlier ones stay in the cache."""
    cache, new = nn.KeyValueCache(context), sg.input("new", (1, "time"), "int32")
    next_scores = sg.compile([new], model(new, cache)[0, -1], precision=precision)
    rng, ids, unread = np.random.default_rng(0), list(prompt), list(prompt)
    while len(ids) < length:
        if cache.position.value + len(unread) > context:  # Start again from the later half.
            cache.reset()
            unread = ids[-(context // 2) :]
        scores = next_scores([unread])
        unread = [np.argmax(scores + 0.7 * rng.gumbel(size=len(scores)))]
        ids += unread
    return ids


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="a UTF-8 file")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--width", type=int, default=128, help="a multiple of 8")
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--writing-precision", default="int8")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    text = args.text.read_text("utf-8-sig") if args.text else "".join(topics.values())
    if not 2 <= args.context < len(text) // 10:
        parser.error(
            f"got a context of {args.context}, expected at least 2 and below a tenth of {len(text)} characters"
        )
    letters, ids = np.unique(list(text), return_inverse=True)

    sg.seed(args.seed)
    model, window = GPT(len(letters), args.width, args.layers), sg.input("window", (BATCH, args.context + 1), "int32")
    loss = F.softmax_cross_entropy(model(window[:, :-1]).reshape(-1, len(letters)), window[:, 1:].reshape(-1))
    opt = optim.AdamW(model.parameters())
    grads = optim.clip_by_global_norm(sg.grad(loss, model.parameters()), 1.0)
    step = sg.compile([window], loss, updates=opt.apply(grads), precision=args.precision)
    judge = sg.compile([window], loss)

    rng, schedule = np.random.default_rng(args.seed), schedules.cosine(0.004, args.steps, warmup=args.steps // 20)
    training, held_out = np.split(ids, [len(ids) - len(ids) // 10])

    def windows(ids):
        return ids[rng.integers(len(ids) - args.context, size=(BATCH, 1)) + np.arange(args.context + 1)]

    for i in range(args.steps):
        opt.lr = schedule(i)
        nats = step(windows(training))
        if i % 100 == 0 or i == args.steps - 1:
            print(f"step {i + 1}: loss {nats / np.log(2):.3f} bits a character", flush=True)
    print(f"validation loss {np.mean([judge(windows(held_out)) for _ in range(40)]) / np.log(2):.3f}")
    print("".join(letters[write(model, ids[: args.context // 2], args.context, 500, args.writing_precision)]))


if __name__ == "__main__":
    main()
