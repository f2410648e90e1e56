import json
import os
import re
import shutil
import signal
import subprocess
import sys
import xml.etree.ElementTree as ElementTree
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors
import safetensors.numpy
from onnx.numpy_helper import to_array

from staticgraph import data
from staticgraph.cli import charts, mistakes, trainer
from tests.cli.models import runtime_accuracy, save_linear
from tests.cli.saved import assert_same_run, changed, contents, patterns, save_idx, save_npz
from tests.distributed.jobs import launch, needs_launcher

FILES = ["model.onnx", "report.html", "state.safetensors"]
# One step is 8 of 48 images. Most tests are about the command, not the kernels, so they compile no C.
SMALL = ("--data", "data.npz", "--batch-size", 8)
QUICK = (*SMALL, "--backend", "numpy")


@pytest.fixture(autouse=True)
def small_data(tmp_path):
    save_npz(tmp_path, patterns())


def test_a_lower_precision_rounds_and_learns_alike(command):
    weights = []
    for precision in ("float32", "bfloat16"):
        command("train", *QUICK, "--epochs", 1, "--precision", precision, "--json").results()
        weights.append(
            np.concatenate([np.ravel(x) for x in map(to_array, onnx.load("runs/latest/model.onnx").graph.initializer)])
        )
    assert 0 < np.median(np.abs(np.subtract(*weights))) < 0.01


def test_the_default_learns_the_digits(command, monkeypatch):
    monkeypatch.delenv("STATICGRAPH_BACKEND", raising=False)
    done = command("train", "--json")
    found, digits, out = done.results(), data.load(), Path("runs/latest")
    assert found["backend"] == "native" and found["test_accuracy"] >= 0.97
    assert found["seconds"] > 0 and found["peak_bytes"] > 0
    assert re.search(r"100%.*loss [\d.]+, accuracy [\d.]+, [\d,]+ images/s", done.err)
    assert sorted(os.listdir(out)) == FILES
    assert runtime_accuracy(out / "model.onnx", digits.x_test, digits.y_test) == found["test_accuracy"]


@pytest.mark.parametrize(
    ("shape", "model"),
    [((3, 9, 14), "cnn"), ((1, 1, 1), "cnn"), ((1, 2, 70), "cnn"), ((2, 5, 5), "resnet"), ((7, 5, 5), "mlp")],
)
def test_any_image_shape_is_learnt_and_exported(command, tmp_path, shape, model):
    arrays = patterns(shape)
    save_npz(tmp_path, changed(arrays, "x", lambda x: x.transpose(0, 2, 3, 1)))
    found = command("train", *QUICK, "--model", model, "--epochs", 4, "--out", "run", "--json").results()
    assert runtime_accuracy("run/model.onnx", arrays["x_test"], arrays["y_test"]) == found["test_accuracy"] > 0.9


def test_the_test_set_is_not_trained_on(command, tmp_path):
    save_npz(tmp_path, changed(patterns(), "y_test", lambda y: (y + 1) % 3))
    assert command("train", *QUICK, "--epochs", 3, "--json").results()["test_accuracy"] == 0


def test_fewer_images_than_a_batch_from_idx_files(command, tmp_path):
    done = command("train", "--data", save_idx(tmp_path / "idx", patterns()), "--backend", "numpy", "--json")
    assert done.results()["test_accuracy"] > 0.9


def test_an_extended_run_equals_an_unbroken_one(command):
    command("train", *QUICK, "--epochs", 3, "--out", "unbroken")
    command("train", *QUICK, "--epochs", 1, "--out", "extended")
    assert command("train", "--resume", "--epochs", 3, "--out", "extended", "--backend", "numpy").status == 0
    assert_same_run("unbroken", "extended")
    Path("extended/model.onnx").unlink()
    assert command("train", "--resume", "--out", "extended", "--backend", "numpy").status == 0
    assert_same_run("unbroken", "extended")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_within_an_epoch_and_a_new_process_goes_on(command, monkeypatch, backend, number):
    options = (*SMALL, "--epochs", 2, "--backend", backend)
    command("train", *options, "--out", "unbroken")
    note = trainer.Trainer._note

    def interrupted(self, *figures):
        note(self, *figures)
        if self.record.step == 8:
            os.kill(os.getpid(), number)

    monkeypatch.setattr(trainer.Trainer, "_note", interrupted)
    done = command("train", *options, "--out", "broken")
    assert done.status == 128 + number and "stopped after step 9" in done.out
    resume = [sys.executable, "-m", "staticgraph", "train", "--resume", "--out", "broken", "--backend", backend]
    subprocess.run(resume, check=True, capture_output=True, timeout=200)
    assert_same_run("unbroken", "broken")


@needs_launcher
def test_ranks_train_as_one_process_does_and_show_one_bar(command):
    """Three ranks share batches of 8 unevenly. The model has no dropout or statistics, which would differ."""
    options = (*QUICK, "--model", save_linear("linear.onnx", ["n", 30], np.zeros((3, 30))), "--json")
    alone = command("train", *options, "--epochs", 3, "--out", "alone").results()
    status, output = launch(3, "-m", "staticgraph", "train", *options, "--epochs", 2, "--out", "ranks")
    assert status == 0 and output.count(" 0%|") == output.count("test_accuracy") == 1, output
    resumed = command("train", *options, "--epochs", 3, "--out", "ranks", "--resume").results()
    assert resumed["test_loss"] == pytest.approx(alone["test_loss"], rel=1e-4)


def test_a_stored_run_of_version_1_resumes(command):
    shutil.copy(Path(__file__).with_name("run_v1.safetensors"), "state.safetensors")
    save_linear("linear.onnx", ["n", 1, 6, 5], np.zeros((3, 30)))
    done = command("train", *QUICK, "--model", "linear.onnx", "--resume", "--epochs", 2, "--out", ".", "--json")
    assert done.results()["test_accuracy"] == 1 and "resuming after step 6" in done.out


def test_a_failed_start_leaves_an_earlier_run_alone(command, tmp_path):
    command("train", *QUICK, "--epochs", 2, "--out", "run")
    before = contents("run")
    save_npz(tmp_path, changed(patterns(), "y_train", lambda y: y[::-1]), "other.npz")
    save_npz(tmp_path, changed(patterns(), "y_train", lambda y: y * 0), "single.npz")
    Path("cut.npz").write_bytes(Path("data.npz").read_bytes()[:-50])
    Path("junk.onnx").write_bytes(b"\xff" * 50)
    for arguments, cause in [
        (("--data", "missing"), "missing: .*No such file"),
        (("--data", "cut.npz"), "cut.npz: .*truncated"),
        (("--data", "single.npz"), "single.npz: .*two classes"),
        (("--model", "vgg"), "vgg: .*cnn, resnet, mlp"),
        (("--model", "junk.onnx"), "junk.onnx"),
        (("--model", save_linear("wide.onnx", ["n", 64], np.zeros((3, 64)))), r"wide.onnx: .*64.*\(1, 6, 5\)"),
        (("--freeze",), "--freeze .*cnn has none"),
        (("--patience", 2), "--patience needs a validation set"),
        (("--resume", "--augment"), "state.safetensors: .*no --augment, .*--augment both"),
        (("--resume", "--validation", 0.2), "state.safetensors: .*no --validation"),
        (("--resume", "--image-size", "4x3"), "state.safetensors: .*--image-size 4x3"),
        (("--resume", "--data", "other.npz"), "state.safetensors: .*other data"),
        (("--resume", "--model", "mlp"), "state.safetensors: .*cnn"),
        (("--resume", "--batch-size", 4), "state.safetensors: .*--batch-size 8"),
        (("--resume", "--epochs", 1), "state.safetensors: .*2 epochs"),
    ]:
        assert re.search(cause, command("train", *QUICK, "--out", "run", *arguments).refusal())
    diverged = command("train", *QUICK, "--lr", 1e37, "--out", "run")
    assert diverged.status == 1 and "lower --lr" in diverged.err
    assert contents("run") == before


@pytest.mark.parametrize("model", ["run/model.onnx", "run/previous/model.onnx", "link.onnx"])
def test_fine_tuning_in_the_folder_of_the_model_resumes(command, model):
    for seed in (1, 2):
        command("train", *QUICK, "--model", "mlp", "--epochs", 1, "--seed", seed, "--out", "run")
    os.symlink("run/model.onnx", "link.onnx")
    options = (*QUICK, "--model", model)
    command("train", *options, "--epochs", 3, "--out", "unbroken")
    command("train", *options, "--epochs", 1, "--out", "run")
    assert command("train", *options, "--epochs", 2, "--out", "run", "--resume").status == 0
    command("train", *QUICK, "--model", "mlp", "--epochs", 1, "--out", "run")
    assert command("train", "--resume", "--epochs", 3, "--out", "run/previous", "--backend", "numpy").status == 0
    assert_same_run("unbroken", "run/previous")


def test_fine_tuning_keeps_the_external_data_of_its_model(command):
    model = onnx.load(save_linear("model.onnx", ["n", 30], np.zeros((3, 30))))
    onnx.save(model, "model.onnx", save_as_external_data=True, location="model.onnx.data", size_threshold=0)
    command("train", *QUICK, "--model", "model.onnx", "--epochs", 1, "--out", ".")
    shutil.rmtree("previous")
    done = command("train", *QUICK, "--resume", "--epochs", 2, "--out", ".", "--json")
    assert done.results()["test_accuracy"] == 1


def test_a_stored_run_finds_its_model_in_previous(command):
    shutil.copy(Path(__file__).with_name("run_v1.safetensors"), "state.safetensors")
    resume = ("train", *QUICK, "--resume", "--epochs", 2, "--out", ".")
    assert re.search("linear.onnx is not there.*--model", command(*resume).refusal())
    os.mkdir("previous")
    save_linear("previous/model.onnx", ["n", 1, 6, 5], np.zeros((3, 30)))
    assert "resuming after step 6" in command(*resume).out


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"standard"', '"qtandard"'),
        ('"standard"', "[]"),
        ('"standard"', "null"),
        ('"data.npz"', '""'),
        ('"seed": 0', '"seed": true'),
        ('"seed": 0', '"seed": 0, "validation": 1.5'),
        ('"seed": 0', '"seed": 0, "image_size": [5000, 5]'),
        ('"channels": null', '"channels": 3'),
        ('"data.npz"', "7"),
        ('"linear.onnx"', "null"),
        ('"epochs": 1', '"epochs": "1"'),
        ('"batch_size": 8', '"batch_size": 0'),
        ('"batch_size": 8', '"batch_size": 4'),
        ('"batch_size": 8', '"batch_size": 8.5'),
        ("0.005", "NaN"),
        ("0.005", "-0.005"),
        ('"lr": 0.005, ', ""),
        ('"seed": 0', '"seed": -1'),
        ('"seed": 0', '"seed": 0, "sead": 0'),
        ('"step": 6', '"step": 4'),
        ("[5, 5, ", "[5, "),
        ('"testing": [', '"testing": [[1, 1], '),
        ('"version"', "version"),
    ],
)
def test_nonsense_in_a_stored_run_is_refused(command, old, new):
    with safetensors.safe_open(Path(__file__).with_name("run_v1.safetensors"), "np") as stored:
        arrays, metadata = {name: stored.get_tensor(name) for name in list(stored.keys())}, stored.metadata()
    safetensors.numpy.save_file(arrays, "state.safetensors", metadata | {"train": metadata["train"].replace(old, new)})
    save_linear("linear.onnx", ["n", 1, 6, 5], np.zeros((3, 30)))
    done = command("train", "--resume", "--epochs", 2, "--out", ".", "--backend", "numpy")
    assert "state.safetensors: the record of this run is damaged" in done.refusal()


def test_a_flipped_bit_in_the_settings_of_a_run_is_refused(command):
    command("train", *QUICK, "--model", "mlp", "--epochs", 1, "--out", "run")
    path = Path("run/state.safetensors")
    path.write_bytes(path.read_bytes().replace(b"standard", b"qtandard"))
    assert "damaged" in command("train", "--resume", "--epochs", 2, "--out", "run").refusal()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_run_on_a_path_that_is_not_utf8_resumes(command):
    name = os.fsdecode(b"caf\xe9.npz")
    os.rename("data.npz", name)
    command("train", *QUICK, "--data", name, "--model", "mlp", "--epochs", 1)
    assert "resuming after step" in command("train", "--resume", "--epochs", 2, "--backend", "numpy").out


def test_a_tilde_is_the_home_folder_in_every_path(command, tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(home))
    save_npz(home, patterns())
    save_linear(home / "linear.onnx", ["n", 30], np.zeros((3, 30)))
    assert command("train", *QUICK, "--data=~/data.npz", "--model=~/linear.onnx", "--out=~/x", "--epochs=1").status == 0
    assert command("plan", "~/x/model.onnx", "--html=~/x/plan.html", "--backend=numpy").status == 0
    assert sorted(os.listdir(home / "x")) == sorted([*FILES, "plan.html"]) and not os.path.exists("~")


def test_the_numbers_of_named_classes_are_shown(command, tmp_path):
    save_npz(tmp_path, changed(patterns(), "y", lambda y: np.array(["owl", "<b>", "cat"])[y]))
    done = command("train", *QUICK, "--model", "mlp", "--epochs", 2, "--out", "run", "--json")
    assert done.results()["test_accuracy"] == 1 and "0 <b>, 1 cat, 2 owl" in done.out
    assert "0 &lt;b&gt;, 1 cat, 2 owl" in Path("run/report.html").read_text()


def test_nothing_to_resume_and_nowhere_to_write(command):
    assert "no run to resume" in command("train", "--resume", "--out", "run").refusal()
    assert not os.path.exists("run")
    assert "data.npz: cannot write" in command("train", *QUICK, "--out", "data.npz").refusal()
    Path("state.safetensors").write_bytes(Path(__file__).with_name("run_v1.safetensors").read_bytes()[:-9])
    assert "state.safetensors" in command("train", "--resume", "--out", ".").refusal()


@pytest.mark.parametrize(
    ("shape", "softmax"), [(["n", 3, 6, 5], False), (["n", 6, 5, 3], True), (["n", 90], False), ([1, 3, 6, 5], False)]
)
def test_an_onnx_model_is_trained_whatever_form_it_takes_images_in(command, tmp_path, shape, softmax):
    arrays = patterns((3, 6, 5))
    save_npz(tmp_path, arrays)
    model = save_linear("linear.onnx", shape, np.zeros((3, 90)), softmax=softmax)
    found = command("train", *QUICK, "--model", model, "--out", "run", "--json").results()
    assert runtime_accuracy("run/model.onnx", arrays["x_test"], arrays["y_test"]) == found["test_accuracy"] == 1
    assert found["test_loss"] < 0.1  # A softmax of probabilities could not fall below 0.55.


def test_a_trained_model_keeps_the_scaling_that_it_learnt(command):
    first = command("train", *QUICK, "--epochs", 3, "--out", "first", "--json").results()
    done = command("train", *QUICK, "--model", "first/model.onnx", "--epochs", 1, "--lr", 1e-9, "--json")
    assert "scaling none" in done.out
    assert done.results()["test_accuracy"] == first["test_accuracy"] == 1


def test_the_report_is_one_offline_file_and_names_stay_text(command):
    name = "<script>&.npz"
    os.rename("data.npz", name)
    command("train", *QUICK, "--data", name, "--epochs", 1, "--out", "run")
    text = Path("run/report.html").read_text()
    assert "&lt;script&gt;&amp;.npz" in text and not re.search(r'<script|<link|src=(?!"data:)|href=|url\(', text)
    assert re.findall("<h2>(.*?)<", text) == [
        "Loss and accuracy",
        "Confusion matrix",
        "Accuracy of each class",
        "Most confident mistakes",
        "Memory plan",
        "Slowest kernels",
    ]
    assert len([ElementTree.fromstring(svg) for svg in re.findall("<svg.*?</svg>", text, re.DOTALL)]) == 3 * 2 + 3


def test_the_confusion_matrix_counts_by_true_class():
    picture = charts.confusion(np.array([0, 0, 0, 2]), np.array([0, 5, 5, 2]))
    cells = re.findall(r"true (\d), predicted (\d): ([1-9])", picture)
    assert cells == [("0", "0", "1"), ("0", "5", "2"), ("2", "2", "1")]
    labels = np.arange(5000)
    assert "true 4999, predicted 7: 1" in charts.confusion(labels, np.where(labels == 4999, 7, labels))


def test_the_most_confused_pair_counts_both_directions():
    labels, guesses = np.array([0, 0, 0, 1, 2, 2, 2]), np.array([1, 1, 1, 2, 1, 1, 1])
    sentence = re.sub("</?b(di)?>", "", mistakes.most_confused(labels, guesses, ["ant", "<b>", "cat"]))
    assert "pair is cat and &lt;b&gt;: 3 of the first taken for the second, and 1 the other way" in sentence
    assert mistakes.most_confused(labels, labels, ["ant", "bee", "cat"]) == "No class is taken for another."


def test_without_a_compiler_it_warns_once_and_trains_on_numpy(tmp_path):
    environment = {k: v for k, v in os.environ.items() if k != "STATICGRAPH_BACKEND"} | {"CC": "no-such-compiler"}
    environment["STATICGRAPH_CACHE"] = str(tmp_path / "empty")  # A warm one needs no compiler.
    arguments = [sys.executable, "-m", "staticgraph", "train", *map(str, SMALL), "--epochs", "1", "--json"]
    done = subprocess.run(arguments, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout.splitlines()[-1])["backend"] == "numpy"
    assert done.stderr.count("staticgraph: warning: ") == 1 and "compiler" in done.stderr
