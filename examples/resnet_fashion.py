"""A small residual network on Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research; MIT licence).

apt-get install dataset-fashion-mnist
python examples/resnet_fashion.py
"""

import argparse
import time

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import data, nn, optim
from staticgraph.optim import schedules


def unit(channels):
    return nn.Sequential(nn.Convolution2D(None, channels, 3, pad=1, nobias=True), nn.BatchNormalization(), F.relu)


def pool(h):
    return F.max_pooling_2d(h, 2)


class Residual(nn.Module):
    def __init__(self, channels):
        self.first, self.second = unit(channels), unit(channels)

    def forward(self, h):
        return h + self.second(self.first(h))


def augment(images, rng):
    """Mirror half of the images, and move each by up to one pixel along each axis."""
    count, _, height, width = images.shape
    images = np.where(rng.random((count, 1, 1, 1)) < 0.5, images[..., ::-1], images)
    padded = np.pad(images, ((0, 0), (0, 0), (1, 1), (1, 1)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (height, width), axis=(2, 3))
    return windows[np.arange(count), :, rng.integers(3, size=count), rng.integers(3, size=count)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", default="/usr/share/datasets/fashion-mnist", help="IDX folder or .npz file")
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=100)
    args = parser.parse_args()
    images = data.load(args.data)
    mean, deviation = float(images.x_train.mean()), float(images.x_train.std())

    sg.seed(args.seed)
    model = nn.Sequential(
        lambda h: (h - mean) / deviation,
        *(unit(32), pool, Residual(32)),
        *(unit(64), pool, Residual(64)),
        *(unit(128), pool, nn.Dropout(0.2), nn.Linear(None, images.classes)),
        lambda h: h * 0.25,  # Small scores let the last layer bear the high rate that the others want.
    )
    x = sg.input("x", ("batch", *images.x_train.shape[1:]))
    t = sg.input("t", ("batch",), "int32")
    scores = model(x, train=True)
    loss = 0.9 * F.softmax_cross_entropy(scores, t) - 0.1 * F.mean(F.log_softmax(scores))  # Smoothed labels.
    opt = optim.SGD(model.parameters(), lr=0, momentum=0.9, weight_decay=5e-4, nesterov=True)
    step = sg.compile([x, t], loss, updates=opt.minimize(loss), precision=args.precision)
    predict = sg.compile([x], F.argmax(model(x), axis=1))

    steps = len(images.x_train) // args.batch_size
    schedule = schedules.one_cycle(0.1, args.epochs * steps, rise=0.2)
    rng, started = np.random.default_rng(args.seed), time.perf_counter()
    for epoch in range(args.epochs):
        losses = []
        for xs, ts in data.batches(images.x_train, images.y_train, size=args.batch_size, seed=rng, drop_last=True):
            opt.lr = schedule(epoch * steps + len(losses))
            losses.append(step(augment(xs, rng), ts))
        print(f"epoch {epoch + 1}: loss {np.mean(losses):.4f}, {time.perf_counter() - started:.0f} s", flush=True)
    guesses = [predict(xs) for (xs,) in data.batches(images.x_test, size=args.batch_size, shuffle=False)]
    print(f"test accuracy {np.mean(np.concatenate(guesses) == images.y_test):.4f}")


if __name__ == "__main__":
    main()
