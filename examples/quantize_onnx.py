"""Ships a classifier in int8, in both ways: calibrated by onnxruntime's quantizer, and with no calibration.

pip install onnxruntime
python examples/quantize_onnx.py [--out DIR]
"""

import argparse
from pathlib import Path

from onnxruntime import quantization

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import data, nn, optim


class Samples(quantization.CalibrationDataReader):
    """The quantizer runs these to find the range of each activation."""

    def __init__(self, images):
        self.rest = iter(images)

    def get_next(self):
        return next(({"image": image[None]} for image in self.rest), None)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--out", type=Path, default=Path("runs/int8"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    plain, calibrated, uncalibrated = (args.out / f"{name}.onnx" for name in ("float32", "calibrated", "uncalibrated"))

    sg.seed(0)
    digits = data.load()
    x, t = sg.input("image", ("batch", 1, 8, 8)), sg.input("label", ("batch",), "int32")
    model = nn.Sequential(nn.Convolution2D(1, 32, 3), F.relu, nn.Convolution2D(32, 64, 3), F.relu, nn.Linear(10))
    scores = model(x)
    loss = F.softmax_cross_entropy(scores, t)
    train = sg.compile([x, t], loss, updates=optim.Adam(model.parameters(), lr=3e-3).minimize(loss))
    for epoch in range(args.epochs):
        for images, labels in data.batches(digits.x_train, digits.y_train, size=32, seed=epoch):
            train(images, labels)

    sg.export_onnx(sg.compile([x], scores), plain)
    sg.export_onnx(sg.compile([x], scores, precision="int8"), uncalibrated)
    # Calibration fixes the scales of the activations, so those stay int8 between layers. A microcontroller needs that.
    quantization.quantize_static(plain, calibrated, Samples(digits.x_train[:200]), per_channel=True)

    images, labels = digits.x_test, digits.y_test
    for path in (plain, calibrated, uncalibrated):
        imported = sg.import_onnx(path)
        predict = sg.compile(imported.inputs, imported(*imported.inputs))
        accuracy = (predict(images).argmax(1) == labels).mean()
        print(f"{path.name}: test accuracy {accuracy:.3f}, {path.stat().st_size / 1000:.1f} kB")


if __name__ == "__main__":
    main()
