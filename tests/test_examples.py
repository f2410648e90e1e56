"""The examples that train a model, each run briefly."""

import gzip
import re
import runpy
import struct
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def example(capsys, monkeypatch):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def figures(label, text):
    return [float(number) for number in re.findall(rf"{label} (\d+\.\d+)", text)]


def test_resnet(example):
    digits = EXAMPLES.parent / "staticgraph/data/digits.npz"
    out = example("resnet_fashion.py", "--data", digits, "--epochs", 3, "--batch-size", 60)
    assert figures("test accuracy", out)[0] > 0.7  # Mirrored digits are a poor diet.


def test_char_sru(example, tmp_path):
    (tmp_path / "text").write_text("naïve bears nap. " * 200, "utf-8")
    out = example("char_sru.py", "--text", tmp_path / "text", "--steps", 120, "--width", 32)
    assert figures("loss", out)[-1] < 0.5 and "naïve bears nap." in out


def test_gpt(example, tmp_path):
    (tmp_path / "text").write_text("naïve bears nap. " * 200, "utf-8")
    out = example("gpt.py", "--text", tmp_path / "text", "--steps", 200, "--width", 32, "--layers", 1, "--context", 24)
    assert figures("loss", out)[-1] < 0.5 and out.count("naïve bears nap.") > 15


def test_tagger(example, tmp_path):
    """The comma comes before "but", which only the reverse direction has seen."""
    rng = np.random.default_rng(0)
    clauses = (" ".join(rng.choice(["cats", "dogs", "nap", "run"], rng.integers(2, 6))) for _ in range(600))
    (tmp_path / "text").write_text(" ".join(f"{first}, but {next(clauses)}." for first in clauses), "utf-8")
    out = example("tagger.py", "--text", tmp_path / "text", "--width", 16, "--epochs", 15)
    assert figures("scores", out)[0] < 0.9 and figures("accuracy", out)[-1] > 0.98


def test_neural_ode(example):
    assert figures("square error", example("neural_ode.py", "--steps", 500))[0] < 0.05


def test_vae(example):
    """A coin for each of 64 pixels scores 44.4."""
    out = example("vae.py", "--epochs", 30)
    assert figures("test bound", out)[-1] < 28 and "#" in out


def test_clip_each_example(example):
    assert figures("test accuracy", example("clip_each_example.py", "--epochs", 8))[-1] > 0.8


def test_unet3d(example, tmp_path):
    """On a block in noise, stored as MRIcron stores its scans."""
    block = np.zeros((51, 54, 102), np.uint8)
    block[12:39, 12:42, 18:84] = 100
    header = bytes(40) + struct.pack("<4h", 3, *block.shape[::-1]) + bytes(304)
    noise = np.random.default_rng(0).integers(50, size=block.shape, dtype=np.uint8)
    for name, voxels in (("ch2.nii.gz", block + noise), ("ch2bet.nii.gz", block)):
        (tmp_path / name).write_bytes(gzip.compress(header + voxels.tobytes()))
    out = example("unet3d.py", "--templates", tmp_path, "--side", 16, "--steps", 60, "--memory", 0.9)
    assert figures("peak", out) < figures("instead of", out)
    assert figures("unseen side", out)[0] > 0.9


def test_locally_connected(example):
    assert figures("test accuracy", example("locally_connected.py", "--epochs", 3))[0] > 0.9


def test_quantize_onnx(example, tmp_path):
    out = example("quantize_onnx.py", "--epochs", 3, "--out", tmp_path)
    plain, *sizes = figures(",", out)
    assert min(figures("test accuracy", out)) > 0.9 and max(sizes) < 0.3 * plain


def test_heat_equation(example):
    assert figures("largest error", example("heat_equation.py", "--steps", 300))[0] < 0.01


def test_table(example, tmp_path):
    """The label needs both a number and a category."""
    rng = np.random.default_rng(0)
    rows = [(rng.normal(500, 100), rng.choice(["red", "blue"]), rng.choice(["", "7"])) for _ in range(400)]
    lines = [f"{'yes' if (size > 500) == (hue == 'red') else 'no'},{size},{hue},{gap}" for size, hue, gap in rows]
    (tmp_path / "t.csv").write_text("\n".join(["sold,size,hue,gap", *lines, ",,,"]), "utf-8-sig")
    assert figures("test accuracy", example("table.py", tmp_path / "t.csv", "--label", "sold"))[0] > 0.93


def save_table(path, cells, delimiter=","):
    rows = [f'"{cell}"{delimiter}{"ab"[row % 2]}' for row, cell in enumerate(cells * 6)]
    path.write_text("\n".join([f"price{delimiter}kind", *rows]), "utf-8")
    return path, "--delimiter", delimiter, "--epochs", 0


@pytest.mark.parametrize(
    ("cells", "delimiter", "options", "found"),
    [
        (["1,027.95", "3.5", "n/a"], ",", (), "numbers from 3.5 to 1027.95, 6 missing"),
        (["1.027,95", "-3,5"], ";", (), "numbers from -3.5 to 1027.95"),
        (["1\xa0027,95 €", "3 €"], ";", (), "numbers from 3 to 1027.95"),
        (["$1,027.95", "-$3"], ",", (), "numbers from -3 to 1027.95"),
        (["1.027", "2e1"], ",", (), "numbers from 1.027 to 20"),
        (["1,027", "950"], ",", ("--decimal", "."), "numbers from 950 to 1027"),
        (["18-25", "26-35"], ",", (), "2 categories"),
        (["2", "3", "5more"], ",", ("--categories", "price"), "3 categories"),
    ],
)
def test_table_reads_numbers_as_people_write_them(example, tmp_path, cells, delimiter, options, found):
    assert f"price: {found}" in example("table.py", *save_table(tmp_path / "t.csv", cells, delimiter), *options)


@pytest.mark.parametrize(
    ("cells", "delimiter", "cause"),
    [
        (["1,027", "950"], ",", "'1,027' may have thousands or decimals"),
        (["1.027", "950"], ";", "'1.027' may have thousands or decimals"),
        (["1,5", "2.5"], ",", "but also"),
        (["7", "free", "ask"], ",", "but also 'free'"),
        ([f"{mass} kg" for mass in range(30)], ",", "neither numbers nor a few categories"),
    ],
)
def test_table_refuses_an_ambiguous_column(example, tmp_path, cells, delimiter, cause):
    with pytest.raises(SystemExit, match=f"price: .*{cause}"):
        example("table.py", *save_table(tmp_path / "t.csv", cells, delimiter))


def test_every_example_is_listed():
    listing = (EXAMPLES / "README.md").read_text("utf-8")
    assert [path.name for path in EXAMPLES.glob("*.py") if path.name not in listing] == []
