"""An ONNX classifier on data with other classes."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from scipy.special import softmax

from tests.cli.models import runtime_accuracy, runtime_scores, save_graph
from tests.cli.saved import assert_same_run, changed, patterns, save_npz, save_picture, save_pictures

QUICK = ("--batch-size", 8, "--backend", "numpy")
POOL = [("GlobalAveragePool", "h", "pooled", {}), ("Flatten", "pooled", "f", {})]
# From the 16 maps ``h`` to the scores, as exporters write it.
ENDS = {
    "gemm": [*POOL, ("Gemm", "f W b", "y", {"transB": 1})],
    "reshape": [POOL[0], ("Reshape", "pooled rows", "f", {}), ("Gemm", "f W b", "y", {"transB": 1})],
    "matmul and softmax": [
        *POOL,
        ("Transpose", "W", "Wt", {}),
        ("MatMul", "f Wt", "p", {}),
        ("Add", "p b", "logits", {}),
        ("Softmax", "logits", "y", {}),
    ],
    "convolution before pooling": [
        ("Reshape", "W filters", "W4", {}),
        ("Conv", "h W4 b", "maps", {}),
        ("GlobalAveragePool", "maps", "pooled", {}),
        ("Flatten", "pooled", "y", {}),
    ],
    "a score for each token": [
        ("Reshape", "h tokens", "sequence", {}),
        ("Transpose", "sequence", "rows", {"perm": [0, 2, 1]}),
        ("Einsum", "rows W", "each", {"equation": "ntf,cf->ntc"}),
        ("ReduceMean", "each", "y", {"axes": [1], "keepdims": 0}),
    ],
}


def save_classifier(end="gemm", classes=7, shape=("n", 3, 6, 5), training=False, gain=1):
    rng = np.random.default_rng(0)
    arrays = {
        "conv": rng.normal(0, 0.3 * gain, (16, 3, 3, 3)),
        "W": rng.normal(size=(classes, 16)),
        "b": np.zeros(classes),
    }
    arrays |= {"scale": np.full(16, 1.1), "shift": np.full(16, -0.2), "mean": np.full(16, 0.1), "var": np.full(16, 0.9)}
    arrays = {name: np.float32(array) for name, array in arrays.items()}
    arrays |= {"filters": np.array([classes, 16, 1, 1]), "tokens": np.array([0, 16, -1])}
    arrays["rows"] = np.array([shape[0] if isinstance(shape[0], int) else -1, 16])
    body = [
        ("Conv", "image conv", "c", {}),
        (
            "BatchNormalization",
            "c scale shift mean var",
            "n m v" if training else "n",
            {"training_mode": int(training)},
        ),
        ("Relu", "n", "h", {}),
    ]
    return save_graph("given.onnx", body + ENDS[end], list(shape), classes, arrays)


def weights(path):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}


def moved(path):
    """The arrays of the given model that differ in ``path``."""
    old, new = weights("given.onnx"), weights(path)
    return {name for name in old.keys() & new.keys() if not np.array_equal(old[name].ravel(), new[name].ravel())}


@pytest.fixture
def arrays(tmp_path):
    save_npz(tmp_path, patterns((3, 6, 5)))
    return patterns((3, 6, 5))


@pytest.mark.parametrize(("end", "classes"), [*((end, 7) for end in ENDS), ("gemm", 2), ("gemm", 1)])
def test_other_classes_get_a_new_last_layer(command, arrays, end, classes):
    done = command(
        "train", "--data", "data.npz", "--model", save_classifier(end, classes), *QUICK, "--out", "run", "--json"
    )
    assert "a new last layer" in done.out and runtime_scores("run/model.onnx", arrays["x_test"]).shape == (21, 3)
    assert (
        done.results()["test_accuracy"] == runtime_accuracy("run/model.onnx", arrays["x_test"], arrays["y_test"]) == 1
    )
    assert moved("run/model.onnx") == {"conv", "scale", "shift"} and "W" not in weights("run/model.onnx")


@pytest.mark.parametrize("classes", [3, 7])
def test_a_model_exported_for_one_image_trains_as_one_with_a_free_batch(command, arrays, classes):
    scores, options = [], ("--data", "data.npz", *QUICK, "--epochs", 2, *["--freeze"] * (classes == 3))
    for batch in (1, "n"):
        assert command("train", *options, "--model", save_classifier("reshape", classes, (batch, 3, 6, 5))).status == 0
        scores.append(runtime_scores("runs/latest/model.onnx", arrays["x_test"]))
    np.testing.assert_allclose(*scores, atol=1e-4)


@pytest.mark.parametrize("batch", [1, 4])
def test_a_model_with_a_fixed_batch_predicts(command, arrays, batch):
    model, images = save_classifier("reshape", shape=(batch, 3, 6, 5), gain=0.01), arrays["x_test"][:5]
    files = [save_picture(Path(f"{row}.png"), image.transpose(1, 2, 0)) for row, image in enumerate(images)]
    done = command("predict", model, *files, "--scaling", "none", "--json", "--backend", "numpy")
    found = [line["probability"] for line in done.lines()]
    expected = [softmax(runtime_scores(model, [image] * batch)[0]).max() for image in images]
    np.testing.assert_allclose(found, expected, atol=1e-4)
    if batch > 1:
        assert "batch size is fixed at 4" in command("train", "--data", "data.npz", "--model", model).refusal()


@pytest.mark.parametrize(("classes", "trained"), [(7, set()), (3, {"W", "b"})])
@pytest.mark.parametrize("training", [False, True])
def test_freeze_trains_only_the_last_layer(command, arrays, classes, trained, training):
    model = save_classifier("matmul and softmax", classes, training=training)
    done = command(
        "train", "--data", "data.npz", "--model", model, *QUICK, "--freeze", "--lr", 0.1, "--out", "run", "--json"
    )
    assert done.results()["test_accuracy"] == 1 and "51 weights" in done.out
    assert moved("run/model.onnx") == trained and {"conv", "mean"} <= weights("run/model.onnx").keys()
    together = runtime_scores("run/model.onnx", arrays["x_test"])
    np.testing.assert_allclose(runtime_scores("run/model.onnx", arrays["x_test"][:1]), together[:1], atol=1e-4)


def test_older_weights_move_gently(command, arrays):
    """One step of Adam moves each weight by its rate, which in an epoch of one step is two thirds of the highest."""
    options = (
        "--data",
        "data.npz",
        "--model",
        save_classifier(gain=0.1),
        "--backend",
        "numpy",
        "--scaling",
        "standard",
    )
    command("train", *options, "--epochs", 2, "--lr", 0.3, "--out", "run")
    old, new = weights("given.onnx")["conv"], weights("run/model.onnx")
    assert 0 < np.abs(new["conv"] - old).max() < 0.005 * np.sqrt(np.mean(old**2))
    assert np.abs(new["last_layer.linear.W"]).max() > 0.2


@pytest.mark.parametrize("freeze", [(), ("--freeze",)])
def test_fine_tuning_resumes(command, arrays, freeze):
    options = ("--data", "data.npz", "--model", save_classifier(), *QUICK, "--augment", "--validation", 0.2, *freeze)
    command("train", *options, "--epochs", 3, "--out", "unbroken")
    command("train", *options, "--epochs", 1, "--out", "run")
    assert command("train", "--resume", "--epochs", 3, "--out", "run", "--backend", "numpy").status == 0
    assert_same_run("unbroken", "run")


def test_pictures_are_decoded_as_the_model_wants_them(command, tmp_path, own_cache):
    options = ("--data", save_pictures(tmp_path / "grey", patterns((1, 12, 9)), "abc"), *QUICK, "--epochs", 1)
    assert "of 3x6x5" in command("train", *options, "--model", save_classifier()).out
    assert command("train", *options, "--model", "given.onnx", "--image-size", 8).status == 0
    assert runtime_scores("runs/latest/model.onnx", np.zeros((1, 3, 8, 8))).shape == (1, 3)
    assert "of 3x12x9" in command("train", *options, "--model", save_classifier(shape=("n", 3, "h", "w"))).out
    arrays = ("--data", save_npz(tmp_path, patterns()), *QUICK, "--json")
    assert command("train", *arrays, "--model", save_classifier()).results()["test_accuracy"] == 1


def test_a_model_of_this_command_is_fine_tuned_again_by_the_names_of_its_classes(command, tmp_path, arrays):
    model, new = save_classifier(), []
    for names in ("abc", "abc", "xyz"):
        named = changed(arrays, "y", lambda y, names=names: np.array(list(names))[y])
        done = command("train", "--data", save_npz(tmp_path, named), "--model", model, *QUICK, "--epochs", 4, "--json")
        model, new = "runs/latest/model.onnx", [*new, "a new last layer" in done.out]
        assert done.results()["test_accuracy"] == 1
    assert new == [True, False, True] and "scaling none" in done.out
    assert {entry.key: json.loads(entry.value) for entry in onnx.load(model).metadata_props}["staticgraph.classes"] == [
        *"xyz"
    ]


def test_a_model_that_scales_its_own_input_gets_raw_values(command, arrays):
    model = onnx.load(save_classifier())
    model.graph.initializer.extend(
        numpy_helper.from_array(np.float32(n), name) for name, n in (("top", 64), ("mid", 1.7))
    )
    model.graph.node[0].input[0] = "centred"
    model.graph.node.insert(0, onnx.helper.make_node("Sub", ["unit", "mid"], ["centred"]))
    model.graph.node.insert(0, onnx.helper.make_node("Div", ["image", "top"], ["unit"]))
    onnx.save(model, "given.onnx")
    assert "scaling none" in command("train", "--data", "data.npz", "--model", "given.onnx", *QUICK, "--epochs", 1).out


def test_a_model_without_a_last_layer_is_refused(command, arrays):
    save_graph("pool.onnx", [("Flatten", "image", "y", {})], ["n", 3, 6, 5], 90, {})
    assert (
        "pool.onnx: the model's last layer was not found"
        in command("train", "--data", "data.npz", "--model", "pool.onnx").refusal()
    )


def test_a_fixed_filter_stays_fixed_also_in_a_run_that_had_trained_it(command, arrays, monkeypatch):
    given = onnx.load(save_classifier())
    (conv,) = (tensor for tensor in given.graph.initializer if tensor.name == "conv")
    kernels = numpy_helper.to_array(conv)
    conv.CopyFrom(numpy_helper.from_array(kernels + kernels[:, :, ::-1, ::-1], "conv"))
    onnx.save(given, "given.onnx")
    options = ("train", "--data", "data.npz", "--model", "given.onnx", *QUICK, "--validation", 0.2, "--epochs", 1)
    assert "not training conv" in command(*options, "--out", "new").err
    assert moved("new/model.onnx") == {"scale", "shift"}
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("staticgraph.importers.onnx.formulas.are_designed_filters", lambda weight: False)
        command(*options, "--out", "old")
    assert "conv" in moved("old/model.onnx")
    assert command("train", "--resume", "--epochs", 2, "--out", "old", "--backend", "numpy").status == 0
