"""Writes the files beside it. It needs Chainer 7.8.1, and so Python 3.9 and NumPy 1.23.

`outputs.npz` holds an input `x`, and each model's output for it.
"""

from pathlib import Path

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
from chainer import Sequential

HERE = Path(__file__).parent
np.random.seed(0)
x = np.random.normal(size=(4, 3)).astype("f4")
outputs = {"x": x}


class InTurn(chainer.ChainList):
    def forward(self, h):
        for link in self:
            h = F.tanh(link(h))
        return h


class Tied(chainer.Chain):
    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.first, self.second = L.Linear(3, 3), L.Linear(3, 3)
            self.second.W = self.first.W

    def forward(self, h):
        return self.second(F.tanh(self.first(h)))


def dense(*sizes):
    return [layer for size in sizes for layer in (L.Linear(size), F.tanh)]


def write(name, model, saved=None):
    model(x)
    for parameter in model.params():
        parameter.array[...] = np.random.normal(scale=0.7, size=parameter.shape)
    with chainer.using_config("train", False):
        outputs[name] = model(x).array
    chainer.serializers.save_npz(HERE / f"{name}.npz", model if saved is None else saved)


write("five", Sequential(*dense(4, 5, 6, 7, 2)))
write("square", Sequential(*dense(3, 3, 3, 3)))
write("chain_list", InTurn(*dense(3, 3, 3)[::2]))
write("function_first", Sequential(F.tanh, *dense(4, 5, 6, 7, 2)))
write("weightless_link", Sequential(L.Linear(4), Sequential(F.tanh, F.dropout), *dense(5, 2)))
write("nested", Sequential(L.Linear(4), L.BatchNormalization(4), Sequential(*dense(5, 6, 7)), F.dropout, L.Linear(2)))
write("mixed", InTurn(*(Sequential(*dense(3, 3, 3)) for _ in range(3))))
write("tied", Tied())
write("shared", Sequential(L.Linear(3, 3), F.tanh).repeat(3, mode="share"))

model = Sequential(*dense(4, 5, 2))
optimizer = chainer.optimizers.Adam().setup(L.Classifier(model))
examples = chainer.iterators.SerialIterator(chainer.datasets.TupleDataset(x, np.int32([0, 1, 1, 0])), 2)
updater = chainer.training.StandardUpdater(examples, optimizer)
updater.update()
write("updater", model, updater)
trainer = chainer.training.Trainer(updater, (2, "iteration"), out=str(HERE))
trainer.run()
write("trainer", model, trainer)

for name, sizes in ("edited", (4, 5, 6, 2)), ("edited_square", (3, 3, 3, 2)):  # A layer is added before the head is.
    model = Sequential(*dense(sizes[0], sizes[2]))
    model.insert(2, L.Linear(sizes[1]))
    model.insert(3, F.tanh)
    model.extend(Sequential(*dense(sizes[3])))
    write(name, model)
    print(name, [int(layer.name) for layer in model if isinstance(layer, chainer.Link)])
np.savez_compressed(HERE / "outputs.npz", **outputs)
