"""Fine-tune an ONNX classifier, and write it back as ONNX.

python examples/fine_tune_onnx.py [MODEL.onnx] [--data PATH]

The model takes raw images as (batch, channels, height, width) and gives class scores. With none, this first trains
one on the digits in negative, so that there is something to adapt.
"""

import argparse

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import data, nn, optim


def train(model, x, images, labels, epochs, backend):
    t = sg.input("t", ("batch",), "int32")
    loss = F.softmax_cross_entropy(model(x, train=True), t)
    step = sg.compile([x, t], loss, updates=optim.Adam(model.parameters(), lr=3e-3).minimize(loss), backend=backend)
    for epoch in range(epochs):
        for batch in data.batches(images, labels, size=32, seed=epoch, drop_last=True):
            step(*batch)


def pretrain(images, epochs, backend):
    top, x = float(images.x_train.max()), sg.input("x", ("batch", *images.x_train.shape[1:]))
    model = nn.Sequential(
        lambda h: h / top,
        *(nn.Convolution2D(None, 16, 3, pad=1), nn.BatchNormalization(16), F.relu),
        *(lambda h: F.max_pooling_2d(h, 2), nn.Linear(None, images.classes)),
    )
    train(model, x, top - images.x_train, images.y_train, epochs, backend)
    sg.export_onnx(sg.compile([x], model(x), backend=backend), "pretrained.onnx")
    return "pretrained.onnx"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?")
    parser.add_argument("--data", help="IDX folder or .npz file; by default the bundled digits")
    parser.add_argument("--out", default="fine_tuned.onnx")
    parser.add_argument("--backend")
    parser.add_argument("--quick", action="store_true", help="two epochs, not ten")
    args = parser.parse_args()
    images, epochs = data.load(args.data), 2 if args.quick else 10

    sg.seed(0)
    model = sg.import_onnx(args.model or pretrain(images, epochs, args.backend))
    x = sg.input("x", ("batch", *images.x_train.shape[1:]))
    predict = sg.compile([x], model(x), backend=args.backend)

    def accuracy():
        scores = [predict(xs) for (xs,) in data.batches(images.x_test, size=500, shuffle=False)]
        return np.mean(np.concatenate(scores).argmax(1) == images.y_test)

    print(f"as imported: accuracy {accuracy():.4f}")
    train(model, x, images.x_train, images.y_train, epochs, args.backend)
    print(f"fine-tuned: accuracy {accuracy():.4f}")
    sg.export_onnx(predict, args.out)
    print(f"wrote {args.out}")


if __name__ == "__main__":
    main()
