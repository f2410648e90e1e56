"""What staticgraph exports, it reads back."""

import pytest

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn
from tests.onnx_import.models import assert_same, compiled, normal, on_runtime
from tests.small_workloads import NAMES, build


@pytest.mark.parametrize("name", NAMES)
def test_a_model_comes_back_with_its_results_weights_and_gradients(name, tmp_path):
    work = build(name)
    work.step(backend="numpy")(*work.batch())  # Statistics and biases leave their first values.
    sg.export_onnx(work.inference(backend="numpy"), tmp_path / "model.onnx")
    module = sg.import_onnx(tmp_path / "model.onnx")
    own = dict(work.model.named_parameters())
    assert dict(module.named_parameters()).keys() == own.keys()

    def results(model, weights):
        scores = model(work.x)
        loss = F.softmax_cross_entropy(model(work.x, train=True), work.t)
        return sg.compile([work.x, work.t], [scores, *sg.grad(loss, weights)], backend="numpy")(*work.batch(3))

    assert_same(results(module, [module.members()[name] for name in own]), results(work.model, list(own.values())))


@pytest.mark.parametrize("name", NAMES)
def test_a_training_step_comes_back(name, tmp_path):
    work = build(name)
    step = work.step(backend="numpy")
    model = sg.export_onnx(step, tmp_path / "step.onnx", state="io")
    names = [output.name for output in model.graph.output]
    results = dict(zip(names, compiled(sg.import_onnx(model))(*work.batch())))
    assert_same([results[names[0]]], [step(*work.batch())])
    # Adam's first step is the sign of the gradient, which rounding decides near zero. Its moments say the same.
    checked = [name for name in step.state if f"{name}.next" in results and f"{name}.adam.m" not in step.state]
    assert_same([results[f"{name}.next"] for name in checked], [step.state[name].value for name in checked])


def test_sru_and_its_gradient_keep_a_free_length(backend, tmp_path):
    x, weights = sg.input("x", ("batch", 4, "time")), sg.parameter(normal(12, 4), "W")
    h, _, last = F.sru(x, weights, normal(8))
    function = sg.compile([x], [h, last, *sg.grad(F.sum(h * h), [x, weights])], backend="numpy")
    again = compiled(sg.import_onnx(sg.export_onnx(function, tmp_path / "sru.onnx")), backend)
    for shape in ((2, 4, 9), (3, 4, 1)):
        assert_same(again(normal(*shape)), function(normal(*shape)))


def test_the_gradient_of_a_slice_that_turns_out_empty(tmp_path):
    x = sg.input("x", ("n",))
    function = sg.compile([x], sg.grad(x[3:], [x]), backend="numpy")
    again = compiled(sg.import_onnx(sg.export_onnx(function, tmp_path / "slice.onnx")))
    assert [again(normal(n))[0].tolist() for n in (2, 5)] == [[0, 0], [0, 0, 0, 1, 1]]


def test_dropout_draws_the_same_mask(tmp_path):
    x = sg.input("x", ("batch", 50))
    function = sg.compile([x], [F.dropout(F.dropout(x))], backend="numpy")
    model = sg.export_onnx(function, tmp_path / "dropout.onnx", state="frozen")
    assert_same(compiled(sg.import_onnx(model))(normal(3, 50)), function(normal(3, 50)), 0)


def test_constants_stay_constants_and_scalar_parameters_are_trained(tmp_path):
    x = sg.input("x", ("batch", 3))
    y = (x - normal(3)) * sg.parameter(2.0, "temperature")
    model = sg.export_onnx(sg.compile([x], y, backend="numpy"), tmp_path / "model.onnx")
    assert [name for name, _ in sg.import_onnx(model).named_parameters()] == ["temperature"]


def test_free_image_sizes_and_a_second_export(tmp_path):
    x = sg.input("x", ("batch", 2, "h", "w"))
    net = nn.Sequential(
        nn.Convolution2D(2, 3, 3, 2, 1), lambda h: F.max_pooling_2d(h, 2), nn.Deconvolution2D(3, 1, 4, 2)
    )
    y = net(x)
    function = sg.compile([x], [y, sg.grad(F.sum(y * y), x)], backend="numpy")
    module = sg.import_onnx(sg.export_onnx(function, tmp_path / "first.onnx"))
    second = sg.export_onnx(compiled(module), tmp_path / "second.onnx")
    for image in (normal(2, 2, 9, 12), normal(1, 2, 6, 7)):
        assert_same(compiled(module)(image), function(image))
        assert_same(on_runtime(second, {"x": image}), function(image))
