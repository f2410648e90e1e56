"""``staticgraph predict``, and what training on pictures writes for it and for people."""

import base64
import html
import io
import json
import re
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from scipy.special import softmax

from tests.cli.models import runtime_scores, save_linear
from tests.cli.saved import changed, patterns, save_npz, save_picture, save_pictures

pytestmark = pytest.mark.usefixtures("own_cache")

NAMES = ['<img src=x onerror="y">', "zèbre & co", "猫"]  # In sorted order.
QUICK = ("--batch-size", 8, "--backend", "numpy", "--epochs", 2, "--out", "run")
NUMPY = ("--backend", "numpy")


def save_all(images):
    return [save_picture(Path(f"{row}.png"), image.transpose(1, 2, 0).squeeze()) for row, image in enumerate(images)]


def assert_answers(done, scores, names, already=False):
    assert [line["label"] for line in done.lines()] == [names[best] for best in scores.argmax(axis=1)]
    chances = scores if already else softmax(scores, axis=1)
    np.testing.assert_allclose([line["probability"] for line in done.lines()], chances.max(axis=1), atol=1e-5)


def test_predict_agrees_with_onnxruntime_on_mixed_files(command, tmp_path):
    command("train", "--data", save_pictures(tmp_path / "data", patterns((3, 6, 5)), NAMES), *QUICK, "--lr", 1e-3)
    entries = {entry.key: json.loads(entry.value) for entry in onnx.load("run/model.onnx").metadata_props}
    wanted = entries["staticgraph.preprocessing"]
    assert entries["staticgraph.classes"] == NAMES and (wanted["channels"], wanted["height"], wanted["width"]) == (
        3,
        6,
        5,
    )
    files, images = [], []
    for row, image in enumerate(patterns((3, 6, 5), test=35)["x_test"]):
        picture = Image.fromarray(image.transpose(1, 2, 0)).resize((5 + row % 9, 6 + row % 5))
        files.append(f"./{row}.{('png', 'JPG', 'webp', 'bmp')[row % 4]}")
        (picture.convert("L") if row % 5 == 0 else picture).save(files[-1])
        with Image.open(files[-1]) as saved:
            images.append(np.asarray(saved.convert("RGB").resize((5, 6), Image.BILINEAR)).transpose(2, 0, 1))
    done = command("predict", "run/model.onnx", *files, "--json", *NUMPY)
    assert done.status == 0 and done.err == "" and [line["file"] for line in done.lines()] == files
    assert_answers(done, runtime_scores("run/model.onnx", images), NAMES)
    first = done.lines()[0]
    assert (
        command("predict", "run/model.onnx", files[0], *NUMPY).out
        == f"./0.png\t{first['label']}\t{first['probability']:.4f}\n"
    )
    assert {
        line["label"] for line in command("predict", "run/model.onnx", "data/test/猫", "--json", *NUMPY).lines()
    } == {"猫"}


@pytest.mark.parametrize("scale", [lambda x: x, lambda x: x / 255, lambda x: x / 127.5 - 1])
def test_pictures_are_scaled_as_the_arrays_were(command, tmp_path, scale):
    arrays = patterns()
    arrays["x_train"][0, 0, 0, :2] = 0, 255
    named = changed(changed(arrays, "x", scale), "y", lambda y: np.array(NAMES)[y])
    command("train", "--data", save_npz(tmp_path, named), *QUICK, "--lr", 1e-3)
    done = command("predict", "run/model.onnx", *save_all(arrays["x_test"]), "--json", *NUMPY)
    assert_answers(done, runtime_scores("run/model.onnx", named["x_test"]), NAMES)


@pytest.mark.parametrize("ends_in_softmax", [False, True])
def test_any_classifier_needs_a_scaling_until_it_is_described(command, tmp_path, ends_in_softmax):
    arrays, weights = patterns(), np.random.default_rng(0).normal(0, 1e-3, (3, 30))
    model, files = save_linear("m.onnx", ["n", 6, 5, 1], weights, softmax=ends_in_softmax), save_all(arrays["x_test"])
    done = command("predict", model, *files, *NUMPY)
    assert "--scaling" in done.refusal() and not done.out
    done = command("predict", model, *files, "--scaling", "none", "--json", *NUMPY)
    assert_answers(done, runtime_scores(model, arrays["x_test"].transpose(0, 2, 3, 1)), range(3), ends_in_softmax)
    command("train", "--data", save_npz(tmp_path, arrays), "--model", model, *QUICK)
    done = command("predict", "run/model.onnx", *files, "--json", *NUMPY)
    assert done.err == ""
    assert_answers(done, runtime_scores("run/model.onnx", arrays["x_test"]), range(3), ends_in_softmax)


def test_the_range_of_dark_arrays_can_be_given(command, tmp_path):
    arrays = changed(patterns(), "x", lambda x: x // 4)
    command("train", "--data", save_npz(tmp_path, arrays), *QUICK, "--lr", 1e-3)
    done = command("predict", "run/model.onnx", *save_all(arrays["x_test"]), "--scaling", "none", "--json", *NUMPY)
    assert_answers(done, runtime_scores("run/model.onnx", arrays["x_test"]), range(3))


MEAN, DEVIATION = np.reshape([0.485, 0.456, 0.406], (3, 1, 1)), np.reshape([0.229, 0.224, 0.225], (3, 1, 1))


@pytest.mark.parametrize(
    ("options", "scale"),
    [
        ("unit", lambda x: x / 255),
        ("standard --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225", lambda x: (x / 255 - MEAN) / DEVIATION),
        ("none --mean 127.5 --deviation 127.5", lambda x: x / 127.5 - 1),
    ],
)
def test_another_programs_model_gets_its_scaling_its_names_and_its_top_classes(command, options, scale):
    images, names = patterns((3, 6, 5))["x_test"], ["ant", "bee, wild", "émeu", "gnu"]
    model = save_linear("m.onnx", ["n", 3, 6, 5], np.random.default_rng(0).normal(0, 0.3, (4, 90)))
    Path("names.txt").write_text("\r\n".join([*names, ""]), "utf-8-sig")
    options = ("--scaling", *options.split(), "--classes", "names.txt", "--top", 3, "--json", *NUMPY)
    lines = command("predict", model, *save_all(images), *options).lines()
    chances = softmax(runtime_scores(model, scale(images)), axis=1)
    assert [line["label"] for line in lines] == [names[label] for label in np.argsort(-chances)[:, :3].ravel()]
    np.testing.assert_allclose([line["probability"] for line in lines], -np.sort(-chances)[:, :3].ravel(), atol=1e-5)


@pytest.mark.parametrize(
    ("size", "resized", "corner"), [((40, 25), (16, 10), (4, 1)), ((25, 50), (10, 20), (1, 6))], ids=["wide", "tall"]
)
def test_a_crop_keeps_the_proportions_and_takes_the_middle(command, size, resized, corner):
    rng = np.random.default_rng(0)
    (picture := Image.fromarray(rng.integers(0, 256, size[::-1], np.uint8))).save("p.png")
    model = save_linear("m.onnx", ["n", 1, 8, 8], rng.normal(0, 0.3, (3, 64)))
    done = command("predict", model, "p.png", "--scaling=unit", "--crop=0.8", "--resampling=bicubic", "--json", *NUMPY)
    middle = picture.resize(resized, Image.BICUBIC).crop((*corner, corner[0] + 8, corner[1] + 8))
    assert_answers(done, runtime_scores(model, np.asarray(middle)[None, None] / 255), range(3))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--mean 0.5 --std 0.5", "--scaling"),
        ("--scaling standard --mean 0.5", "needs --mean and --std"),
        ("--scaling standard --mean 127 --std 60", "--scaling none"),
        ("--scaling unit --std 0", "above 0"),
        ("--scaling unit --mean 0.1,0.2,0.3", "grey"),
        ("--scaling unit --classes four.txt", "four.txt: has 4 lines; .* 3 classes"),
        ("--scaling unit --classes 0.png", "0.png: .*UTF-8"),
    ],
)
def test_options_that_do_not_fit_the_model_are_refused(command, options, cause):
    Path("four.txt").write_text("background\na\nb\nc\n")
    model, files = save_linear("m.onnx", ["n", 1, 6, 5], np.zeros((3, 30))), save_all(patterns()["x_test"][:1])
    assert re.search(cause, command("predict", model, *files, *options.split(), *NUMPY).refusal())


STORED = Path(__file__).with_name("model_v1.onnx")


def test_a_stored_model_of_version_1_predicts_past_bad_files(command):
    arrays = patterns()
    files = save_all(arrays["x_test"][:3])
    Path("cut.png").write_bytes(files[0].read_bytes()[:60])
    done = command("predict", STORED, files[0], "cut.png", "gone.png", *files[1:], "--json", *NUMPY)
    assert [line["label"] for line in done.lines()] == [NAMES[label] for label in arrays["y_test"][:3]]
    assert done.status == 1 and re.fullmatch(".*cut.png: .*cut short.*\n.*gone.png: .*No such file.*\n", done.err)


def test_a_model_that_scales_its_input_is_not_scaled_twice(command):
    assert "itself" in command("predict", STORED, *save_all(patterns()["x_test"][:1]), "--scaling", "unit").refusal()


def test_every_file_of_a_folder_is_answered_or_named(command):
    save_picture(Path("new/download.jpg_large"), patterns()["x_test"][0, 0], format="JPEG")
    Path("new/notes.txt").write_text("no picture")
    done = command("predict", STORED, "new", "--json", *NUMPY)
    assert [Path(line["file"]).name for line in done.lines()] == ["download.jpg_large"] and "notes.txt" in done.err


def test_a_console_without_the_letters_still_gets_its_line(command, monkeypatch):
    arrays = patterns()
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert command("predict", STORED, *save_all(arrays["x_test"][arrays["y_test"] == 2][:1]), *NUMPY).status == 0
    assert b"\\u732b" in console.buffer.getvalue()


def test_predict_refuses_in_one_line(command):
    (file,) = save_all(patterns()["x_test"][:1])
    Path("empty").mkdir()
    for old, new, cause in [
        ('"version": 1', '"version": 9', "upgrade"),
        ('"white"', '"w"', "damaged"),
        ('["<', '[3, "<', "damaged"),
    ]:
        model = onnx.load(STORED)
        for entry in model.metadata_props:
            entry.value = entry.value.replace(old, new)
        onnx.save(model, "edited.onnx")
        assert re.search(f"edited.onnx: .*{cause}", command("predict", "edited.onnx", file).refusal())
    assert "0.png: this is not" in command("predict", file, file).refusal()
    assert "gone.onnx" in command("predict", "gone.onnx", file).refusal()
    assert "empty: this folder holds no pictures" in command("predict", STORED, "empty").refusal()
    assert (
        "1 or 3 channels"
        in command("predict", save_linear("m.onnx", ["n", 5, 6, 7], np.zeros((2, 210))), file).refusal()
    )
    assert (
        "--image-size"
        in command("predict", save_linear("m.onnx", ["n", 1, "h", "w"], np.zeros((2, 30))), file).refusal()
    )


def test_the_report_shows_each_class_and_the_most_confident_mistakes(command, tmp_path):
    arrays = patterns((3, 6, 5))
    wrong = np.flatnonzero(arrays["y_test"] == 0)[:3]
    arrays["y_test"][wrong] = 2
    done = command("train", "--data", save_pictures(tmp_path / "data", arrays, NAMES), *QUICK, "--json")
    assert f"worst class: {NAMES[2]}, with 7 of 10 test images right" in done.out
    assert (done.results()["worst_class"], done.results()["worst_class_accuracy"]) == (NAMES[2], 0.7)
    text = Path("run/report.html").read_text("utf-8")
    assert NAMES[0] not in text and str(tmp_path) not in text
    assert f"The most confused pair is <b><bdi>{NAMES[2]}</bdi></b>" in text
    rows = [
        [html.unescape(cell) for cell in re.findall("<td.*?>(.*?)</td>", row)] for row in re.findall("<tr>.*", text)
    ]
    assert rows[1:4] == [
        [NAMES[2], "10", "7", "70.0%", f"{NAMES[0]} (3)"],
        [NAMES[0], "4", "4", "100.0%", ""],
        [NAMES[1], "7", "7", "100.0%", ""],
    ]
    shown = [np.asarray(Image.open(io.BytesIO(base64.b64decode(code)))) for code in re.findall('base64,(.*?)"', text)]
    confidence = softmax(np.float64(runtime_scores("run/model.onnx", arrays["x_test"][wrong])), axis=1).max(axis=1)
    np.testing.assert_array_equal(shown, arrays["x_test"][wrong[np.argsort(-confidence)]].transpose(0, 2, 3, 1))
    assert f"test/猫/{wrong[0]:03}." in text
