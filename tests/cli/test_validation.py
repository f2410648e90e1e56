"""``--validation``, ``--patience`` and ``--augment``, and resuming with them."""

import os
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import staticgraph as sg
from staticgraph.cli import trainer
from staticgraph.cli.augment import augmented
from staticgraph.data import dataset
from tests.cli.models import runtime_scores, save_linear
from tests.cli.saved import assert_same_run, changed, patterns, save_npz, save_pictures
from tests.distributed.jobs import launch, needs_launcher

QUICK = ("--batch-size", 8, "--backend", "numpy")


def misleading(root):
    """The validation pictures have the wrong labels, so each epoch is worse on them than the one before."""
    save_pictures(root, patterns(), "abc")
    save_pictures(root / ".wrong", changed(patterns(), "y", lambda y: (y + 1) % 3), "abc")
    (root / ".wrong/test").rename(root / "val")
    return "--data", root, "--model", save_linear("linear.onnx", ["n", 30], np.zeros((3, 30))), *QUICK


def test_the_best_epoch_is_exported_and_patience_ends_the_run(command, tmp_path, own_cache, monkeypatch):
    options = misleading(tmp_path / "data")
    first = command("train", *options, "--epochs", 1, "--out", "first", "--json").results()
    score, sizes = trainer.Trainer._score, []

    def spy(self, images, labels):
        sizes.append("test" if labels is self.data.y_test else "validation")
        return score(self, images, labels)

    monkeypatch.setattr(trainer.Trainer, "_score", spy)
    done = command("train", *options, "--patience", 2, "--out", "run", "--json")
    found = done.results()
    assert (found["epochs"], found["best_epoch"], found["test_loss"]) == (3, 1, first["test_loss"])
    assert sizes == ["validation"] * 3 + ["test"] and "stopped early" in done.out
    assert Path("run/model.onnx").read_bytes() == Path("first/model.onnx").read_bytes()

    resume = ("train", "--resume", "--out", "run", "--backend", "numpy", "--json")
    assert command(*resume).results()["epochs"] == 3
    assert command(*resume, "--patience", 4).results()["epochs"] == 5
    command("train", *options, "--patience", 4, "--out", "unbroken")
    assert_same_run("unbroken", "run")


def test_the_best_epoch_keeps_its_batch_statistics(command, tmp_path, own_cache):
    options = (*misleading(tmp_path / "data"), "--model", "cnn", "--json")
    best = command("train", *options, "--epochs", 3, "--out", "long").results()["best_epoch"]
    command("train", *options, "--epochs", best, "--out", "short")
    assert best < 3 and Path("long/model.onnx").read_bytes() == Path("short/model.onnx").read_bytes()


@needs_launcher
def test_ranks_lose_patience_together(command, tmp_path, own_cache):
    options = misleading(tmp_path / "data")
    status, output = launch(2, "-m", "staticgraph", "train", *options, "--patience", 1, "--augment", "--json")
    assert status == 0 and re.findall(r'"epochs": (\d+)', output) == [str(output.count(": validation loss"))], output
    assert "stopped early" in output


@pytest.mark.parametrize("last_step", [3, 7])
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(command, tmp_path, monkeypatch, backend, last_step):
    """An epoch has four steps, so the run stops at the end of one, or before it."""
    options = ("--data", save_npz(tmp_path, patterns()), "--batch-size", 8, "--backend", backend, "--model", "mlp")
    options += ("--augment", "--validation", 0.25, "--epochs", 4)
    command("train", *options, "--out", "unbroken")
    note = trainer.Trainer._note

    def interrupted(self, *figures):
        note(self, *figures)
        if self.record.step == last_step - (last_step > 3):
            os.kill(os.getpid(), signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(trainer.Trainer, "_note", interrupted)
        assert command("train", *options, "--out", "broken").status == 130
    assert command("train", "--resume", "--out", "broken", "--backend", backend).status == 0
    assert_same_run("unbroken", "broken")


def test_a_folder_resumes_from_another_place_but_not_with_other_pictures(command, tmp_path, own_cache):
    options = ("--data", save_pictures(tmp_path / "data", patterns(), "abc") / "train", *QUICK, "--seed", 3)
    options += ("--augment", "--validation", 0.2, "--image-size", "7x4")
    command("train", *options, "--epochs", 3, "--out", "unbroken")
    command("train", *options, "--epochs", 1, "--out", "run")
    os.rename("data", "moved")
    resume = ("train", "--resume", "--out", "run", "--backend", "numpy", "--data", "moved/train")
    assert command(*resume, "--epochs", 3).status == 0
    assert Path("run/model.onnx").read_bytes() == Path("unbroken/model.onnx").read_bytes()
    next(Path("moved/train/a").iterdir()).unlink()
    assert "other data" in command(*resume, "--epochs", 4).refusal()


def earlier_split(labels, share):
    """The validation set of seed 0 in a run of version 2: the first of each class in one permutation."""
    order = np.random.default_rng([0, 1, 2]).permutation(len(labels))
    firsts = [order[labels[order] == label][: round(share * sum(labels == label))] for label in set(labels)]
    return np.isin(np.arange(len(labels)), np.concatenate(firsts))


@pytest.mark.parametrize("version", [2, 3])
def test_a_stored_run_on_pictures_resumes_with_its_split(command, tmp_path, own_cache, version):
    """The checkpoint holds a checksum of each set's images in order, so any other split would be refused."""
    save_pictures(tmp_path / "data", patterns(), "abc")
    shutil.copy("data/train/a/" + min(os.listdir("data/train/a")), "data/train/a/copy.png")
    save_linear("linear.onnx", ["n", 1, 6, 5], np.zeros((3, 30)))
    os.mkdir("run")
    shutil.copy(Path(__file__).with_name(f"run_v{version}_pictures.safetensors"), "run/state.safetensors")
    for epochs in (2, 3):  # The second resumes what the first has stored.
        done = command("train", "--resume", "--epochs", epochs, "--out", "run", "--backend", "numpy", "--json")
        assert done.results()["test_accuracy"] == 1 and f"resuming after step {3 * (epochs - 1)}" in done.out


def test_a_stored_run_of_version_2_resumes(command, tmp_path, monkeypatch):
    """It has a new last layer, augmentation and a validation set."""
    shutil.copy(Path(__file__).with_name("run_v2.safetensors"), "state.safetensors")
    save_npz(tmp_path, patterns())
    save_linear("linear.onnx", ["n", 1, 6, 5], np.zeros((7, 30)))
    options = ("--data", "data.npz", "--model", "linear.onnx", "--backend", "numpy", "--epochs", 3, "--json")
    done = command("train", *options, "--resume", "--out", ".")
    monkeypatch.setattr(dataset, "held_out", lambda labels, _, share, *rest: earlier_split(labels, share))
    fresh = command(
        "train", *options, *QUICK, "--augment", "--validation", 0.25, "--patience", 5, "--image-size", "6x5"
    )
    assert "resuming after step 8" in done.out
    assert done.results()["test_loss"] == pytest.approx(fresh.results()["test_loss"], rel=1e-4)


def test_a_stored_run_of_version_1_keeps_a_last_layer_with_too_many_classes(command, tmp_path):
    shutil.copy(Path(__file__).with_name("run_v1_wide.safetensors"), "state.safetensors")
    save_npz(tmp_path, patterns())
    save_linear("linear.onnx", ["n", 1, 6, 5], np.zeros((7, 30)))
    for epochs in (2, 3):
        done = command(
            "train",
            "--resume",
            "--data",
            "data.npz",
            "--model",
            "linear.onnx",
            *QUICK,
            "--epochs",
            epochs,
            "--out",
            ".",
        )
        assert done.status == 0 and runtime_scores("model.onnx", patterns()["x_test"]).shape == (21, 7)


@pytest.mark.parametrize(("kind", "flips", "reach"), [("both", 2, (2, 1)), ("flips", 2, (0, 0)), ("shifts", 1, (2, 1))])
def test_each_image_gets_its_own_flip_and_shift(backend, kind, flips, reach):
    image = np.arange(2 * 25 * 6, dtype=np.float32).reshape(2, 25, 6)
    padded = np.pad(image, [(0, 0), *((side, side) for side in reach)], "edge")
    possible = {
        side[:, down : down + 25, across : across + 6].tobytes()
        for side in (padded, padded[..., ::-1])[:flips]
        for down in range(2 * reach[0] + 1)
        for across in range(2 * reach[1] + 1)
    }
    sg.seed(0)
    x = sg.input("x", ("batch", *image.shape))
    draw = sg.compile([x], augmented(x, kind), backend=backend)
    first, second = (draw(np.stack([image] * 400)) for _ in range(2))
    assert {each.tobytes() for each in first} == possible and not np.array_equal(first, second)


def test_only_training_is_augmented(command, tmp_path):
    """Mirror images are two classes here, so flips leave nothing to learn."""
    arrays = patterns(classes=2)
    for split in ("train", "test"):
        arrays[f"x_{split}"] = (
            np.where(arrays[f"y_{split}"][:, None, None, None], np.arange(5), np.arange(5)[::-1])
            + 0 * arrays[f"x_{split}"]
        )
    options = ("--data", save_npz(tmp_path, arrays), *QUICK, "--model", "mlp", "--epochs", 3, "--json")
    assert command("train", *options).results()["test_loss"] < 0.05
    assert command("train", *options, "--augment", "flips").results()["test_loss"] > 0.4
    scores = runtime_scores("runs/latest/model.onnx", arrays["x_test"][[0] * 8])
    np.testing.assert_allclose(scores, scores[[0] * 8], atol=1e-5)
