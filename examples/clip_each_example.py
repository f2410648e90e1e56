"""Each example's gradient is clipped by itself, and noise is added to their sum, as in DP-SGD.

python examples/clip_each_example.py

This shows the mechanics only. A privacy guarantee also needs secure noise, Poisson sampling and an accountant.
"""

import argparse

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import data, nn, optim


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="IDX files or an .npz; the bundled digits by default")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--limit", type=float, default=1.0, help="of the norm of one example's gradient")
    parser.add_argument("--noise", type=float, default=0.8, help="its deviation, in units of the limit")
    args = parser.parse_args()

    images = data.load(args.data)
    x, t = sg.input("x", ("batch", *images.x_train.shape[1:])), sg.input("t", ("batch",), "int32")
    scaled = x / float(images.x_train.max())

    sg.seed(0)
    # Group normalization, since batch normalization would mix the examples.
    model = nn.Sequential(nn.Convolution2D(16, 3, pad=1), nn.GroupNormalization(4), F.relu, nn.Linear(images.classes))
    accuracy = sg.compile([x, t], F.accuracy(model(scaled), t))
    opt = optim.SGD(model.parameters(), lr=0.3)

    def clipped_gradients(image, label):
        loss = F.softmax_cross_entropy(model(image[None]), label[None])
        return optim.clip_by_global_norm(sg.grad(loss, opt.params), args.limit)

    sums = [each.sum(0) for each in sg.vmap(clipped_gradients)(scaled, t)]
    noisy = [(g + args.noise * args.limit * sg.random.normal(g.shape)) / x.shape[0] for g in sums]
    step = sg.compile([x, t], [], updates=opt.apply(noisy))

    for epoch in range(1, args.epochs + 1):
        for batch in data.batches(images.x_train, images.y_train, size=64, seed=epoch, drop_last=True):
            step(*batch)
        print(f"epoch {epoch}: test accuracy {accuracy(images.x_test, images.y_test):.3f}", flush=True)


if __name__ == "__main__":
    main()
