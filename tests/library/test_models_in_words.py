"""What a model says of itself: when it is printed, and when a layer refuses its input."""

import re

import pytest

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn


class Net(nn.Module):
    def __init__(self, *layers):
        self.encoder = nn.Sequential(*layers)

    def forward(self, x):
        return self.encoder(x)


def cells(model):
    return [re.split(r"\s\s+", line.strip()) for line in str(model).splitlines()[1:]]


def test_a_printed_model_shows_layers_shapes_and_counts():
    model = Net(nn.Convolution2D(3, 40, 3, pad=1, nobias=True), nn.BatchNormalization(), F.relu, nn.Linear(2))
    assert cells(model) == [
        ["Net", "1,080 + ?"],
        ["encoder", "Sequential", "1,080 + ?"],
        ["encoder.0", "Convolution2D(out_channels=40, ksize=(3, 3), pad=1, nobias=True)", "1,080"],
        ["encoder.0.W", "trainable float32", "(40, 3, 3, 3)", "1,080"],
        ["encoder.1", "BatchNormalization", "not yet known", "?"],
        ["encoder.2", "relu"],
        ["encoder.3", "Linear(out_size=2)", "not yet known", "?"],
        ["1,080 parameters, 4.3 kB; the first input will add the weights of 2 layers"],
    ]
    model(sg.input("x", ("batch", 3, 1, 5)))
    rows = cells(model.freeze("encoder.0"))
    assert ["encoder.3.W", "trainable float32", "(2, 200)", "400"] in rows
    assert ["encoder.1.avg_var", "state float32", "(40,)"] in rows
    assert rows[-1] == ["1,562 parameters (482 trainable, 1,080 frozen) and 80 values of state, 6.6 kB"]


def test_what_is_shared_counts_once():
    layer = nn.Linear(2, 2)
    model = nn.Sequential(layer, F.relu, layer, F.relu)
    layer.parent = model
    assert cells(model)[-5:] == [
        ["0.parent", "the same as the model"],
        ["1", "relu"],
        ["2", "the same as 0"],
        ["3", "relu"],
        ["6 parameters, 24 B"],
    ]


def test_an_imported_model_shows_its_weights(tmp_path):
    x = sg.input("x", ("batch", 3))
    sg.export_onnx(sg.compile([x], Net(nn.Linear(3, 8))(x), backend="numpy"), tmp_path / "m.onnx")
    assert ["encoder.0.W", "trainable float32", "(8, 3)", "24"] in cells(sg.import_onnx(tmp_path / "m.onnx"))


@pytest.mark.parametrize(
    ("last", "path"),
    [
        (nn.Convolution1D(16, 8, 5), "encoder.2"),
        (lambda h: h.reshape(7), "encoder.2"),
        (Net(F.relu, nn.Linear(5, 2)), "encoder.2.encoder.1"),
    ],
)
def test_a_shape_error_names_the_innermost_layer_once(last, path):
    with pytest.raises(sg.ShapeError) as caught:
        Net(nn.Convolution1D(3, 8, 5), F.relu, last)(sg.input("x", (2, 3, 100)))
    assert re.findall(r"\(in layer (.*?)\)", str(caught.value)) == [path] == [caught.value.layer]


def test_a_shape_error_that_waits_for_a_size_names_its_layer():
    x = sg.input("x", (2, 3, "time"))
    function = sg.compile([x], Net(F.relu, nn.Convolution1D(3, 8, 5))(x), backend="numpy")
    with pytest.raises(sg.ShapeError, match="layer encoder.1"):
        function.plan(time=2)
