"""Writes the files of a new format version: ``python -m tests.saved.record``. Those of earlier versions stay."""

import dataclasses
import enum
import json
from pathlib import Path

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim
from staticgraph.checkpoint.container import VERSION
from staticgraph.runtime.saved.vocabulary import classes

FOLDER = Path(__file__).parent


class Tagger(nn.Module):
    def __init__(self):
        self.words, self.recurrent, self.block = nn.EmbedID(7, 4), nn.GRU(4, 4), nn.TransformerBlock(4, 2, causal=True)
        self.head = nn.Sequential(nn.ConvolutionND(1, 4, 3, 2), nn.BatchNormalization(3), F.erfc, nn.Dropout(0.3))

    def forward(self, words):
        h = self.block(self.recurrent(self.words(words))[0])
        return F.mean(F.max_pooling_nd(self.head(F.transpose(h, (0, 2, 1))), 2), 2)


def batches():
    for rows, time in ((3, 5), (3, 5), (4, 8)):
        words = (np.arange(rows * time).reshape(rows, time) ** 2) % 7
        yield words, words[:, 1] % 3


def names(kind):
    return list(kind.__members__) if issubclass(kind, enum.Enum) else [f.name for f in dataclasses.fields(kind)]


def main():
    sg.seed(0)
    words, t, model = sg.input("words", ("batch", "time"), "int32"), sg.input("t", ("batch",), "int32"), Tagger()
    loss = F.softmax_cross_entropy(model(words, train=True), t)
    updates = optim.Adam(model.parameters(), lr=0.02).minimize(loss)
    step = sg.compile([words, t], {"loss": loss}, updates=updates, threads=1)
    step(*next(batches()))
    step.save(FOLDER / f"function-v{VERSION}.sg", sizes=[])
    stored = {name: variable.value.tolist() for name, variable in step.state.items()}
    recorded = {"state": stored, "losses": [float(step(*arrays)["loss"]) for arrays in batches()]}
    (FOLDER / f"function-v{VERSION}.json").write_text(json.dumps(recorded) + "\n")
    rows = (f' "{name}": {json.dumps(names(kind))}' for name, kind in sorted(classes().items()))
    (FOLDER / f"vocabulary-v{VERSION}.json").write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    main()
