"""A network with its own weights at every position, for images that are aligned, such as centred digits or faces.

python examples/locally_connected.py [--data PATH]
"""

import argparse

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import data, nn, optim


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="IDX folder or .npz file; by default the bundled digits")
    parser.add_argument("--epochs", type=int, default=15)
    args = parser.parse_args()
    images = data.load(args.data)
    top = float(images.x_train.max())

    sg.seed(0)
    model = nn.Sequential(
        lambda h: h / top,
        *(nn.LocalConvolution2D(None, 16, ksize=3), F.relu),
        *(nn.LocalConvolution2D(None, 32, ksize=3, stride=2), F.relu),
        *(nn.Dropout(0.1), nn.Linear(None, images.classes)),
    )
    x = sg.input("x", ("batch", *images.x_train.shape[1:]))
    t = sg.input("t", ("batch",), "int32")
    loss = F.softmax_cross_entropy(model(x, train=True), t)
    step = sg.compile([x, t], loss, updates=optim.Adam(model.parameters(), lr=3e-3).minimize(loss))
    predict = sg.compile([x], F.argmax(model(x), axis=1))

    for epoch in range(args.epochs):
        shuffled = data.batches(images.x_train, images.y_train, size=32, seed=epoch, drop_last=True)
        print(f"epoch {epoch + 1}: loss {np.mean([step(xs, ts) for xs, ts in shuffled]):.4f}", flush=True)
    guesses = [predict(xs) for (xs,) in data.batches(images.x_test, size=500, shuffle=False)]
    print(f"test accuracy {np.mean(np.concatenate(guesses) == images.y_test):.4f}")


if __name__ == "__main__":
    main()
