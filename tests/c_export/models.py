"""Three small training steps, each with three batches."""

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim


def _cnn():
    layers = [nn.Convolution2D(2, 6, 3, pad=1, nobias=True), nn.BatchNormalization(6), F.relu]
    layers += [lambda h: F.max_pooling_2d(h, 2), nn.Convolution2D(6, 17, 3, stride=2), F.tanh, nn.Dropout(0.2)]
    return sg.input("x", ("batch", 2, 12, 10)), nn.Sequential(*layers, nn.Linear(5))


class _Recurrent(nn.Module):
    def __init__(self):
        self.lstm, self.head = nn.LSTM(3, 10), nn.Linear(10, 5)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


class _Transformer(nn.Module):
    def __init__(self):
        self.words, self.head = nn.EmbedID(5, 16), nn.Linear(16, 5)
        self.block = nn.TransformerBlock(16, 2, causal=True, rotary=100.0)

    def forward(self, ids):
        return self.head(F.mean(self.block(self.words(ids)), 1))


MODELS = {
    "cnn": _cnn,
    "lstm": lambda: (sg.input("x", ("batch", 7, 3)), _Recurrent()),
    "transformer": lambda: (sg.input("ids", ("batch", 19), "int32"), _Transformer()),
}
BATCH = 6


def training(name, trained=slice(None), **options):
    """The step, and its batches. ``trained`` picks the parameters that are not frozen."""
    sg.seed(0)
    (x, model), t = MODELS[name](), sg.input("t", ("batch",), "int32")
    loss = F.softmax_cross_entropy(model(x, train=True), t)
    updates = optim.SGD(model.parameters()[trained], 0.1, momentum=0.9).minimize(loss)
    rng, shape = np.random.default_rng(1), (3, BATCH, *x.shape[1:])
    samples = rng.standard_normal(shape, "f4") if x.dtype.kind == "f" else rng.integers(0, 5, shape, "i4")
    batches = list(zip(samples, rng.integers(0, 5, (3, BATCH), "i4")))
    return sg.compile([x, t], loss, updates=updates, backend="numpy", **options), batches
