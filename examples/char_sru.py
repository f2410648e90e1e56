"""A character-level language model of two SRU layers. By default it learns the manual that ships with Python.

python examples/char_sru.py [--text FILE]
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim
from staticgraph.optim import schedules

BATCH, TIME = 32, 64


class LanguageModel(nn.Module):
    def __init__(self, letters, width):
        self.embed = nn.EmbedID(letters, width)
        self.layers = [nn.SRU(width), nn.SRU(width)]
        self.out = nn.Linear(width, letters)

    def forward(self, ids, cells):
        """Scores of (batch, letters, time) for the next letters, and the updates that carry each layer's cell on."""
        h = F.transpose(self.embed(ids), (0, 2, 1))
        carried = {}
        for layer, cell in zip(self.layers, cells, strict=True):
            h, _, carried[cell] = layer(h, cell)
        return F.transpose(self.out(F.transpose(h, (0, 2, 1)), n_batch_axes=2), (0, 2, 1)), carried

    def empty_cells(self, batch):
        return [sg.state(np.zeros((batch, layer.W.shape[1]), "float32")) for layer in self.layers]


def write(model, letters, first, length):
    """Sample one letter at a time. The cells stay inside the compiled function between calls."""
    letter = sg.input("letter", (1, 1), "int32")
    scores, carried = model(letter, model.empty_cells(1))
    next_scores = sg.compile([letter], scores[0, :, 0], updates=carried)
    rng, ids = np.random.default_rng(0), [first]
    for _ in range(length):
        ids.append(np.argmax(next_scores([[ids[-1]]]) + 0.7 * rng.gumbel(size=len(letters))))
    return "".join(letters[ids])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="a UTF-8 file")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--width", type=int, default=192)
    args = parser.parse_args()
    text = args.text.read_text("utf-8") if args.text else "".join(topics.values())
    if len(text) < BATCH * (TIME + 1):
        parser.error(f"the text has {len(text)} characters, expected at least {BATCH * (TIME + 1)}")
    letters, ids = np.unique(list(text), return_inverse=True)
    rows = ids[: len(ids) // BATCH * BATCH].reshape(BATCH, -1)  # Each row reads its own stretch of the text.

    sg.seed(0)
    model = LanguageModel(len(letters), args.width)
    x, t = sg.input("x", (BATCH, TIME), "int32"), sg.input("t", (BATCH, TIME), "int32")
    scores, carried = model(x, model.empty_cells(BATCH))
    loss = F.softmax_cross_entropy(scores, t)
    opt = optim.Adam(model.parameters())
    grads = optim.clip_by_global_norm(sg.grad(loss, model.parameters()), 1.0)
    step = sg.compile([x, t], loss, updates=opt.apply(grads) | carried)

    schedule = schedules.cosine(0.01, args.steps, warmup=args.steps // 20)
    for i in range(args.steps):
        opt.lr = schedule(i)
        start = i % ((rows.shape[1] - 1) // TIME) * TIME
        nats = step(rows[:, start : start + TIME], rows[:, start + 1 : start + TIME + 1])
        if i % 100 == 0 or i == args.steps - 1:
            print(f"step {i + 1}: loss {nats / np.log(2):.3f} bits a character", flush=True)
    print(write(model, letters, ids[0], 300))


if __name__ == "__main__":
    main()
