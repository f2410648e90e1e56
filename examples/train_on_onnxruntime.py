"""Export a whole training step, then train with nothing but onnxruntime.

python examples/train_on_onnxruntime.py [--epochs N] [--out step.onnx]
"""

import argparse

import numpy as np
import onnxruntime

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import data, nn, optim


def export(path, images):
    """The file holds the forward pass, the gradients, Adam, the running statistics and dropout's counter."""
    sg.seed(0)
    model = nn.Sequential(
        *(nn.Convolution2D(None, 16, 3, pad=1), nn.BatchNormalization(16), F.relu),
        *(lambda h: F.max_pooling_2d(h, 2), nn.Dropout(0.1), nn.Linear(None, images.classes)),
    )
    x = sg.input("x", ("batch", *images.x_train.shape[1:]))
    t = sg.input("t", ("batch",), "int32")
    loss = F.softmax_cross_entropy(model(x, train=True), t)
    outputs = {"loss": loss, "accuracy": F.accuracy(model(x), t)}
    step = sg.compile([x, t], outputs, updates=optim.Adam(model.parameters(), lr=3e-3).minimize(loss))
    sg.export_onnx(step, path, state="io")


def train(path, images, epochs):
    """Nothing here needs staticgraph."""
    onnxruntime.set_default_logger_severity(3)  # It would warn about each initializer that is also an input.
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [entry.name for entry in session.get_overridable_initializers()]
    wanted = ["loss", *(f"{name}.next" for name in names)]
    x, t = images.x_train.astype("float32"), images.y_train.astype("int32")
    state = {}  # What is not fed has its value from the file.
    for epoch in range(epochs):
        losses = []
        for rows in np.array_split(np.random.default_rng(epoch).permutation(len(x)), len(x) // 32):
            loss, *values = session.run(wanted, {"x": x[rows], "t": t[rows], **state})
            state = dict(zip(names, values, strict=True))
            losses.append(loss)
        print(f"epoch {epoch + 1}: loss {np.mean(losses):.4f}")
    test = {"x": images.x_test.astype("float32"), "t": images.y_test.astype("int32")}
    print(f"test accuracy {session.run(['accuracy'], test | state)[0]:.4f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--out", default="step.onnx")
    args = parser.parse_args()
    images = data.load()
    export(args.out, images)
    train(args.out, images, args.epochs)


if __name__ == "__main__":
    main()
