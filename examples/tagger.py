"""A bidirectional LSTM tags each word with the punctuation that follows it. By default it reads Python's manual.

python examples/tagger.py [--text FILE]

Each batch is as long as its longest sentence, so nearly every one has new sizes. They cost a plan, not a compilation.
"""

import argparse
import re
import time
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim

MARKS = ["", ",", ":", ";"]
BATCH, MOST_WORDS, VOCABULARY = 32, 60, 2000


class Tagger(nn.Module):
    def __init__(self, width):
        self.embed = nn.EmbedID(VOCABULARY, width)
        self.lstm = nn.LSTM(width, width, bidirectional=True)
        self.dropout = nn.Dropout(0.3)
        self.out = nn.Linear(2 * width, len(MARKS))

    def forward(self, words, lengths):
        """Scores of (batch, marks, time)."""
        h, _ = self.lstm(self.dropout(self.embed(words)), lengths=lengths)
        return F.transpose(self.out(self.dropout(h), n_batch_axes=2), (0, 2, 1))


def read_sentences(text):
    """Each as an array of rows (word, mark). Word 0 stands for all rare ones."""
    parts = dict.fromkeys(re.split(r"[.?!]\s", text.lower()))
    sentences = [pairs for part in parts if 2 < len(pairs := re.findall(r"(\w+)([,:;]?)", part)) <= MOST_WORDS]
    common = Counter(word for pairs in sentences for word, _ in pairs).most_common(VOCABULARY - 1)
    ids = {word: number for number, (word, _) in enumerate(common, 1)}
    return [np.array([(ids.get(word, 0), MARKS.index(mark)) for word, mark in pairs]) for pairs in sentences]


def padded(sentences):
    """Words, lengths and marks. The loss ignores the mark -1."""
    lengths = [len(sentence) for sentence in sentences]
    rows = np.full((len(sentences), max(lengths), 2), (0, -1))
    for row, sentence in zip(rows, sentences, strict=True):
        row[: len(sentence)] = sentence
    return rows[..., 0], lengths, rows[..., 1]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="a UTF-8 file")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--width", type=int, default=64)
    args = parser.parse_args()
    sentences = read_sentences(args.text.read_text("utf-8") if args.text else " ".join(topics.values()))
    if len(sentences) < 10:
        parser.error(f"the text has {len(sentences)} different sentences, expected at least 10")
    held_out, training = sentences[::10], [sentence for place, sentence in enumerate(sentences) if place % 10]

    sg.seed(0)
    model = Tagger(args.width)
    words, marks = (sg.input(name, ("batch", "time"), "int32") for name in ("words", "marks"))
    lengths = sg.input("lengths", ("batch",), "int32")
    loss = F.softmax_cross_entropy(model(words, lengths, train=True), marks)
    step = sg.compile([words, lengths, marks], loss, updates=optim.Adam(model.parameters(), 0.005).minimize(loss))
    score = sg.compile([words, lengths, marks], F.accuracy(model(words, lengths), marks, ignore_label=-1))

    print(f"writing no mark at all scores {np.mean(np.concatenate(held_out)[:, 1] == 0):.3f}")
    rng = np.random.default_rng(0)
    for epoch in range(args.epochs):
        start, order = time.perf_counter(), rng.permutation(len(training))
        for first in range(0, len(order), BATCH):
            step(*padded([training[place] for place in order[first : first + BATCH]]))
        seconds = time.perf_counter() - start
        print(f"epoch {epoch + 1}: {seconds:.1f} s, held-out accuracy {score(*padded(held_out)):.3f}", flush=True)


if __name__ == "__main__":
    main()
