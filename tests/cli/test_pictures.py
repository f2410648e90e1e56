"""``data.load`` on folders of pictures: their layout, their files and the cache."""

import os
import re
import shutil
import struct
import tracemalloc
import unicodedata
import warnings
import zipfile
import zlib

import numpy as np
import pytest
from PIL import Image

import staticgraph as sg
from staticgraph import data
from staticgraph.data import decoding, row_cache
from staticgraph.data.pictures import read_picture
from tests.cli.saved import patterns, save_npz, save_picture, save_shades

pytestmark = [pytest.mark.usefixtures("own_cache"), pytest.mark.filterwarnings("error")]

# Flat blocks of 8x8, which JPEG keeps well.
COLOUR = np.random.default_rng(0).integers(0, 256, (2, 3, 3), np.uint8).repeat(8, 0).repeat(8, 1)
GREY = np.ascontiguousarray(COLOUR[..., 0])
GREY_RGB = np.stack([GREY] * 3, axis=-1)


def sorted_into(loaded, folders):
    """For each split, the class that each subfolder's pictures got and their number."""
    found = {}
    for split in ("train", "val", "test"):
        if (images := getattr(loaded, f"x_{split}")) is not None:
            for image, label, file in zip(images, getattr(loaded, f"y_{split}"), loaded.files[split], strict=True):
                assert f"{int(image.max()):03}" in os.path.basename(file)
                key = split, folders[int(image.max())], loaded.class_names[label]
                found[key] = found.get(key, 0) + 1
    return found


def test_a_seeded_share_of_each_class_is_held_out(tmp_path):
    folders = save_shades(tmp_path, {"owl": 20, "cat": 10, "emu": 2, "gnu": 1})
    loaded = data.load(tmp_path, validation=0.25)
    assert loaded.class_names == ("cat", "emu", "gnu", "owl") and loaded.classes == 4
    assert (loaded.x_train.shape[1:], loaded.x_train.dtype, loaded.y_train.dtype) == ((1, 4, 5), np.float32, np.int32)
    counts = {"train": (6, 1, 1, 12), "val": (2, 0, 0, 4), "test": (2, 1, 0, 4)}
    expected = {(split, name, name): n for split in counts for name, n in zip(loaded.class_names, counts[split]) if n}
    assert sorted_into(loaded, folders) == expected
    assert len({file for files in loaded.files.values() for file in files}) == 33
    assert data.load(tmp_path).files["test"] == loaded.files["test"] != data.load(tmp_path, seed=1).files["test"]


@pytest.mark.parametrize(
    "splits",
    [
        ("train", "val", "test"),
        ("Train", "Valid", "TEST"),
        ("training", "validation", "evaluation"),
        ("archive/pets/training_set", "archive/pets/dev", "archive/pets/test_set"),
        ("seg_train/seg_train", "seg_val/seg_val", "seg_test/seg_test"),
        ("train_dir", "val_dir", "test_dir"),
        ("train2017", "val2017", "test2017"),
        ("TrainImgs", "ValidationImgs", "TestImgs"),
        ("1 - train (new)", "2 - valid", "3 - tests"),
        ("train", "val_v2", "test_public"),
    ],
)
def test_splits_as_people_name_them(tmp_path, splits):
    folders = save_shades(tmp_path, {f"{split}/{name}": 2 for split in splits for name in ("cat", "owl")})
    pairs = zip(("train", "val", "test"), splits)
    expected = {(split, f"{folder}/{name}", name): 2 for split, folder in pairs for name in ("cat", "owl")}
    assert sorted_into(data.load(tmp_path), folders) == expected


def test_classes_whose_names_mention_a_set_stay_classes(tmp_path):
    save_shades(tmp_path, {"bullet_train": 2, "contest": 2, "test_tube": 2, "train_station/2019": 2, "valley": 2})
    assert data.load(tmp_path).class_names == ("bullet_train", "contest", "test_tube", "train_station", "valley")


def test_classes_with_the_same_subfolders_are_pointed_out(tmp_path):
    save_shades(tmp_path, {"apprendre/chat": 2, "apprendre/chien": 2, "essai/chat": 2, "essai/chien": 2})
    with pytest.warns(RuntimeWarning, match="all have the subfolders chat, chien"):
        data.load(tmp_path)


def test_litter_is_passed_over_and_subfolders_belong_to_their_class(tmp_path):
    folders = save_shades(tmp_path, {"car/2019/may": 3, "car": 2, "train": 5, "_other_": 5})
    for name in ("__MACOSX/car/._0.png", "car/._000.png", "car/Thumbs.db", ".DS_Store", "train/@eaDir/0.png/t.jpg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(b"junk")
    for name in ("car/notes.txt", "car/BMW", "labels.csv"):
        (tmp_path / name).write_text("BMW and the others that are listed here\n")
    shutil.copytree(tmp_path / "car", tmp_path / ".ipynb_checkpoints")
    shutil.copy(tmp_path / "car/003.png", tmp_path / "car/003.png.bak")
    (tmp_path / "car/004.png").rename(tmp_path / "car/004")
    (tmp_path / "train/005.png").rename(tmp_path / "train/005.JPG")
    (tmp_path / "runs/latest").mkdir(parents=True)
    os.symlink(tmp_path, tmp_path / "car/circle")
    os.mkfifo(tmp_path / "car/pipe.png")
    loaded = data.load(tmp_path)
    assert loaded.class_names == ("_other_", "car", "train")
    assert sum(sorted_into(loaded, folders).values()) == 15
    assert all(folder.split("/")[0] == name for _, folder, name in sorted_into(loaded, folders))
    assert sorted(map(os.path.basename, loaded.passed_over)) == ["003.png.bak", "BMW", "labels.csv", "notes.txt"]


def test_classes_go_by_name_whichever_split_lacks_one(tmp_path):
    apart = unicodedata.normalize("NFD", "émeu")
    counts = {"train/ant": 1, "train/cat": 1, "train/émeu": 1, "test/Cat": 1, f"test/{apart}": 1, "test/dog": 1}
    folders = save_shades(tmp_path, counts)
    (tmp_path / "test/ant").mkdir()
    with pytest.warns(RuntimeWarning) as warned:
        loaded = data.load(tmp_path)
    assert "lacks dog" in str(warned[0].message) and "no pictures of ant" in str(warned[1].message)
    assert loaded.class_names == ("ant", "cat", "dog", "émeu")
    assert {folder: name for split, folder, name in sorted_into(loaded, folders) if split == "test"} == {
        "test/Cat": "cat",
        "test/dog": "dog",
        f"test/{apart}": "émeu",
    }


def test_numbers_as_names_sort_by_value_and_any_bytes_are_a_name(tmp_path):
    save_shades(tmp_path / "a", {"10": 2, "9": 2, "0": 2})
    assert data.load(tmp_path / "a").class_names == ("0", "9", "10")
    save_shades(tmp_path / "b", {os.fsdecode(b"caf\xe9"): 2, "A": 2, "a": 2})
    assert data.load(tmp_path / "b").class_names == ("A", "a", "caf\\xe9")


def test_a_test_folder_without_classes_is_passed_over_aloud(tmp_path):
    folders = save_shades(tmp_path, {"train/cat": 5, "train/owl": 5, "test": 4})
    with pytest.warns(RuntimeWarning, match="no class's folder: .*test/010.png.* and 1 more"):
        assert sorted_into(data.load(tmp_path), folders)["test", "train/cat", "cat"] == 1


@pytest.mark.parametrize(
    ("counts", "cause"),
    [
        ({"cat": 3}, "single class cat"),
        ({"train/cat": 3, "test/cat": 1, "test/owl": 1}, "train: has the single class cat"),
        ({"": 3}, "pictures but no subfolders"),
        ({"cat": 1, "owl": 1}, "none is left for a test set"),
        ({"train": 3, "test": 3}, "train: has no subfolders"),
        ({"val/a": 2, "val/b": 2, "test/a": 2}, "no train folder"),
        ({"train/a": 2, "train/b": 2, "val/a": 1, "valid/a": 1}, r"ambiguous \(val, valid\)"),
        ({"train/steam": 2, "train/diesel": 2, "car": 2}, "the training set or a class"),
        ({"train/a": 2, "train/b": 2, "test/unknown": 2}, "name the classes alike"),
        ({"train2017": 3, "val2017": 3, "unlabeled2017": 3}, "train2017: has no subfolders"),
        ({"trainA": 3, "trainB": 3, "testA": 3, "testB": 3}, "trainA: has no subfolders"),
        ({"val2017": 3, "test2017": 3}, "no train folder"),
        ({"train_dir/a": 2, "train_dir/b": 2, "holdout/a": 2}, "the training set or a class"),
        ({"learn/a": 2, "learn/b": 2, "val_dir/a": 2}, "no train folder"),
        ({}, "holds no pictures and no IDX files"),
    ],
)
def test_a_layout_that_cannot_be_used_gets_one_line(command, tmp_path, counts, cause):
    save_shades(tmp_path, counts)
    with pytest.raises(sg.FormatError, match=cause) as caught:
        data.load(tmp_path)
    assert str(caught.value) in command("train", "--data", tmp_path).refusal()


def png_that_claims(side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)
    chunks = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in (header, b"IDAT", b"IEND"))
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("emu/notes.txt", b"soon", "emu: this class is empty"),
        (
            "cat/x.png",
            png_that_claims(11_000),
            "x.png: the picture has 11000x11000, more than the limit of 120,000,000",
        ),
        ("cat/x.png", png_that_claims(60_000), "x.png: the picture has more than the limit of 120,000,000"),
        ("cat/x.jpg", b"", "x.jpg: the file is empty"),
        ("cat/x.jpg", b"<html>Not found</html>", "x.jpg: the file is not a picture"),
        ("cat/x.HEIC", b"\0\0\0\x18ftypheic", "x.HEIC: Pillow cannot read this format"),
    ],
)
def test_a_bad_file_gets_one_line_before_anything_is_decoded(command, tmp_path, decoded, name, content, cause):
    save_shades(tmp_path / "data", {"cat": 2, "owl": 2})
    (file := tmp_path / "data" / name).parent.mkdir(exist_ok=True)
    file.write_bytes(content)
    assert cause in command("train", "--data", "data").refusal()
    assert not decoded and not os.path.exists("runs")


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "bmp", "gif", "tif", "ppm", "jp2", "avif", "tga"])
@pytest.mark.parametrize("share", [0.01, 0.5, 0.9])
def test_a_cut_file_is_named(command, tmp_path, decoded, suffix, share):
    save_shades(tmp_path / "data", {"cat": 2, "owl": 2})
    file = save_picture(tmp_path / f"data/owl/x.{suffix}", np.random.default_rng(0).integers(0, 256, (40, 40, 3), "u1"))
    file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
    line = command("train", "--data", "data").refusal()
    assert f"x.{suffix}: " in line and "cut short" in line
    assert not (decoded and suffix in ("png", "jpg", "webp"))


def test_what_follows_the_end_of_a_picture_is_ignored(tmp_path):
    for name in ("a/1.jpg", "a/2.jpg", "b/1.png", "b/2.png"):
        file = save_picture(tmp_path / name, GREY, quality=98)
        file.write_bytes(file.read_bytes() + b"a video " * 1000)
    np.testing.assert_allclose(data.load(tmp_path).x_test[:, 0], [GREY, GREY], atol=1)


def test_all_unreadable_files_are_counted(tmp_path):
    save_shades(tmp_path, {"cat": 2, "owl": 2})
    for number in range(6):
        (tmp_path / f"cat/x{number}.png").touch()
    with pytest.raises(sg.FormatError, match=r"x\d.png: the file is empty; 5 more cannot be used: .*x\d.png"):
        data.load(tmp_path)
    os.symlink("gone", tmp_path / "cat/link.png")
    with pytest.raises(sg.FormatError, match="link.png: .*No such file"):
        data.load(tmp_path)


@pytest.mark.parametrize("name", ["t.csv", "t.TSV.gz", "t.xlsx", "t.data", "folder", "flat.npz"])
def test_a_table_is_told_where_to_go(command, tmp_path, name):
    (tmp_path / "folder").mkdir()
    for text in ("t.csv", "t.TSV.gz", "t.data", "folder/train.csv"):
        (tmp_path / text).write_text("a,b\n1,2\n")
    with zipfile.ZipFile(tmp_path / "t.xlsx", "w") as archive:
        archive.writestr("xl/workbook.xml", "")
    save_npz(tmp_path, patterns() | {"x_train": np.zeros((48, 13))}, "flat.npz")
    line = command("train", "--data", name).refusal()
    assert "examples/table.py" in line and (name == "flat.npz" or "a subfolder of pictures for each class" in line)


def see_through(values, alpha):
    return np.dstack([values, np.full(GREY.shape, alpha, np.uint8)])


def paletted():
    colours, places = np.unique(COLOUR.reshape(-1, 3), axis=0, return_inverse=True)
    picture = Image.fromarray(places.reshape(GREY.shape).astype(np.uint8))
    picture.putpalette(colours.tobytes())
    return picture


FIRST_COLOUR_WHITE = np.where((np.asarray(paletted()) == 0)[..., None], 255, COLOUR)
CMYK = Image.frombytes("CMYK", GREY.shape[::-1], see_through(255 - COLOUR, 0).tobytes())
SAVED = {
    "colour.png": (COLOUR, {}, COLOUR, 0),
    "colour.avif": (COLOUR, {"quality": 100, "subsampling": "4:4:4"}, COLOUR, 3),
    "colour.bmp": (COLOUR, {}, COLOUR, 0),
    "colour.webp": (COLOUR, {"lossless": True}, COLOUR, 0),
    "progressive.jpeg": (COLOUR, {"quality": 98, "subsampling": 0, "progressive": True}, COLOUR, 3),
    "damaged-exif.jpg": (GREY, {"quality": 98, "exif": b"Exif\0\0garbage!"}, GREY_RGB, 1),
    "damaged-exif.png": (GREY, {"exif": b"Exif\0\0II*\0\xff\xff\0\0"}, GREY_RGB, 0),
    "one-bit.png": (GREY > 128, {}, (GREY_RGB > 128) * 255, 0),
    "palette.gif": (paletted(), {}, COLOUR, 0),
    "animated.gif": (paletted(), {"save_all": True, "append_images": [Image.new("P", (24, 16))]}, COLOUR, 0),
    "palette-with-a-hole.png": (paletted(), {"transparency": 0}, FIRST_COLOUR_WHITE, 0),
    "alpha.png": (see_through(COLOUR, 51), {}, COLOUR * 0.2 + 204, 1),
    "grey-alpha.png": (see_through(GREY, 51), {}, GREY_RGB * 0.2 + 204, 1),
    "cmyk.tif": (CMYK, {}, COLOUR, 0),
    "cmyk.jpg": (CMYK, {"quality": 98}, COLOUR, 2),
    "sixteen.png": (GREY.astype(np.uint16) * 257, {}, GREY_RGB, 0),
    "sixteen.pgm": (GREY.astype(np.uint16) * 257, {}, GREY_RGB, 0),
    "big-endian.tif": ((GREY.astype(np.uint16) * 256).astype(">u2"), {}, GREY_RGB * (256 / 257), 1e-3),
    "floats.tif": (GREY / np.float32(255), {}, GREY_RGB, 1e-3),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_picture_reads_as_it_looks(tmp_path, name):
    picture, options, looks, error = SAVED[name]
    for folder in ("train/a", "train/b", "test/a", "test/b"):
        save_picture(tmp_path / folder / name, picture, **options)
    colour, grey = (data.load(tmp_path, colour=wanted, keep_bytes=True).x_test[0] for wanted in (True, False))
    np.testing.assert_allclose(colour.transpose(1, 2, 0), looks, atol=error, rtol=0)
    np.testing.assert_allclose(grey[0], looks @ [0.299, 0.587, 0.114], atol=error + 0.6, rtol=0)
    assert len(data.load(tmp_path).x_test[0]) == (1 if (looks == looks[..., :1]).all() else 3)


@pytest.mark.parametrize("values", [GREY.astype(np.int32), GREY.astype(np.float32), GREY * np.float32("nan")])
def test_a_picture_without_a_known_white_is_refused(tmp_path, values):
    with pytest.raises(sg.FormatError, match="x.tif: .*ambiguous"):
        read_picture(str(save_picture(tmp_path / "x.tif", values)), (1, 4, 4))


# How a camera stores an upright picture, by the sides that the EXIF standard gives the first row and column.
STORED = {1: GREY, 2: GREY[:, ::-1], 3: GREY[::-1, ::-1], 4: GREY[::-1]}
STORED |= {number + 4: stored.T for number, stored in STORED.items()}


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_exif_turns_a_picture_upright(tmp_path, suffix):
    for orientation, stored in STORED.items():
        (exif := Image.Exif())[0x0112] = orientation
        options = {"exif": exif} | {"jpg": {"quality": 98}, "webp": {"lossless": True}}.get(suffix, {})
        for file in ("a/1", "a/2", "b/1"):
            save_picture(tmp_path / f"{orientation}/{file}.{suffix}", np.ascontiguousarray(stored), **options)
        np.testing.assert_allclose(data.load(tmp_path / str(orientation)).x_test[0, 0], GREY, atol=1)


def test_sizes(tmp_path):
    for number, (height, width) in enumerate([(10, 10), (300, 400), (300, 400), (1500, 2000)]):
        ramp = np.broadcast_to((np.arange(width) + 0.5) * 255 / width, (height, width)).round().astype(np.uint8)
        save_picture(tmp_path / "ab"[number % 2] / f"{number}.jpg", ramp, quality=98)
    assert data.load(tmp_path).x_train.shape[1:] == (1, 48, 64)
    loaded = data.load(tmp_path, image_size=(3, 10))
    inside = np.concatenate([loaded.x_train, loaded.x_test])[..., 1:-1]
    np.testing.assert_allclose(inside, np.broadcast_to(np.arange(1.5, 9) * 25.5, (4, 1, 3, 8)), atol=1.5)


def test_arrays_are_stretched_and_held_out_too(tmp_path):
    arrays = patterns((2, 6, 5))
    arrays["x_train"] = np.broadcast_to(np.arange(96, dtype=np.uint8).reshape(48, 2, 1, 1), (48, 2, 6, 5))
    arrays["x_test"] = arrays["x_train"][:42:2]
    loaded = data.load(save_npz(tmp_path, arrays), image_size=9, validation=0.25)
    assert loaded.x_val.shape == (12, 2, 9, 9) and np.bincount(loaded.y_val).tolist() == [4, 4, 4]
    rows = np.concatenate([loaded.x_train, loaded.x_val])[:, 1, 4, 4].round().astype(int) // 2
    assert sorted(rows) == list(range(48))
    np.testing.assert_array_equal(np.concatenate([loaded.y_train, loaded.y_val]), arrays["y_train"][rows])


@pytest.mark.parametrize(
    "option", [{"image_size": 0}, {"image_size": "8"}, {"validation": 1}, {"seed": -1}, {"colour": 3}]
)
def test_bad_arguments(option):
    with pytest.raises(sg.ArgumentError, match=next(iter(option))):
        data.load(**option)


@pytest.fixture
def decoded(monkeypatch):
    """The names of the files that are decoded."""
    names = []

    def spy(path, shape):
        names.append(os.path.basename(path))
        return read_picture(path, shape)

    monkeypatch.setattr(decoding, "read_picture", spy)
    return names


def shades(folder, **options):
    loaded = data.load(folder, **options)
    return sorted(np.concatenate([loaded.x_train, loaded.x_test]).mean(axis=(1, 2, 3)).tolist())


def test_only_what_changed_is_decoded_again(tmp_path, decoded, own_cache):
    save_shades(tmp_path, {"cat": 3, "owl": 3})
    file = save_picture(tmp_path / "cat/x.bmp", np.full((4, 5), 50, np.uint8))
    data.load(tmp_path).x_train[...] = 99  # A user's own changes stay out of the cache.
    assert shades(tmp_path) == shades(tmp_path, seed=5) == [0, 1, 2, 3, 4, 5, 50] and len(decoded) == 7
    before = file.stat()
    save_picture(file, np.full((4, 5), 60, np.uint8))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))  # As ``cp -p`` leaves it: the same size and date.
    save_picture(tmp_path / "owl/y.png", np.full((4, 5), 70, np.uint8))
    (tmp_path / "cat/000.png").unlink()
    assert shades(tmp_path) == [1, 2, 3, 4, 5, 60, 70] and sorted(decoded[7:]) == ["x.bmp", "y.png"]
    assert len(os.listdir(own_cache)) == 2  # The sizes and the pixels. Earlier states are gone.


@pytest.mark.parametrize("damage", [lambda b: b[:-7], lambda b: b"", lambda b: b"\x55" + b[1:], lambda b: b + b])
def test_a_damaged_cache_is_rebuilt(tmp_path, own_cache, damage):
    save_shades(tmp_path, {"cat": 3, "owl": 3})
    shades(tmp_path)
    for entry in own_cache.iterdir():
        entry.write_bytes(damage(entry.read_bytes()))
    assert shades(tmp_path) == [0, 1, 2, 3, 4, 5]


def test_work_before_a_bad_file_is_kept(tmp_path, monkeypatch):
    save_shades(tmp_path, {"train/cat": 20, "train/owl": 20, "test/cat": 1, "test/owl": 1})
    file = save_picture(tmp_path / "test/owl/x.bmp", GREY)
    file.write_bytes(file.read_bytes()[:-50])
    with pytest.raises(sg.FormatError, match="x.bmp"):
        data.load(tmp_path)
    file.unlink()
    monkeypatch.setattr(decoding, "read_summary", lambda path: pytest.fail(f"{path} is checked again"))
    assert shades(tmp_path) == list(range(42))


def test_bad_files_are_skipped_on_request_and_named(command, tmp_path):
    save_shades(root := tmp_path / "data", {"cat": 5, "owl": 5})
    whole = data.load(root).files
    (root / "cat/empty.png").touch()
    os.symlink("gone", root / "cat/link.png")
    file = save_picture(root / "owl/cut.bmp", GREY)
    file.write_bytes(file.read_bytes()[:-50])
    assert "--skip-bad-files" in command("train", "--data", root).refusal()
    with pytest.warns(RuntimeWarning) as warned:
        assert data.load(root, skip_bad_files=True).files == whole
    assert [re.search(r"skipped .*/(.*?):", str(w.message))[1] for w in warned] == ["empty.png", "link.png", "cut.bmp"]
    with warnings.catch_warnings(action="always"):
        done = command("train", "--data", root, "--skip-bad-files", "--epochs", 1, "--backend", "numpy")
        assert done.status == 0 and "cut.bmp: the picture is cut short" in done.err
        assert command("train", "--resume", "--epochs", 2, "--backend", "numpy").status == 0
    (root / "emu").mkdir()
    (root / "emu/empty.png").touch()
    with pytest.raises(sg.FormatError, match="no picture of emu but those that cannot be used"):
        data.load(root, skip_bad_files=True)


def test_the_cache_removes_no_file_that_is_not_its_own(tmp_path, own_cache, monkeypatch):
    save_shades(tmp_path, {"cat": 3, "owl": 3})
    monkeypatch.setenv("STATICGRAPH_CACHE_LIMIT", "1")
    own_cache.mkdir()
    for name in ("holiday.jpg.partial", "table.rows"):
        (own_cache / name).write_bytes(b"mine")
        os.utime(own_cache / name, (0, 0))
    shades(tmp_path)
    assert {"holiday.jpg.partial", "table.rows"} <= set(os.listdir(own_cache))


def test_the_cache_keeps_to_its_limit_and_is_not_needed(tmp_path, own_cache, monkeypatch):
    save_shades(tmp_path / "data", {"cat": 3, "owl": 3})
    monkeypatch.setenv("STATICGRAPH_CACHE_LIMIT", "5000")
    for side in (50, 51, 52):
        shades(tmp_path / "data", image_size=side)
    assert sum(entry.stat().st_size for entry in own_cache.iterdir()) < 6 * 52 * 52 * 4 + 5000
    (tmp_path / "file").touch()
    monkeypatch.setenv("STATICGRAPH_CACHE", str(tmp_path / "file"))
    assert shades(tmp_path / "data") == [0, 1, 2, 3, 4, 5]


def test_pictures_without_labels_are_read_as_a_data_set_is(tmp_path):
    for name, seed in (("cat/1.png", 1), ("cat/2.jpg", 2), ("owl/1.png", 3), ("owl/2.bmp", 4)):
        save_picture(tmp_path / name, np.random.default_rng(seed).integers(0, 256, (90, 70, 3), "u1"))
    loaded = data.load(tmp_path, image_size=(8, 6))
    np.testing.assert_array_equal(list(data.read_pictures(loaded.files["train"], (3, 8, 6))), loaded.x_train)
    (tmp_path / "cat/0.png").touch()
    files = data.find_pictures(tmp_path / "cat")
    assert [os.path.basename(file) for file in files] == ["0.png", "1.png", "2.jpg"]
    error, *pictures = data.read_pictures(files, (1, 4, 4), crop=0.5, return_errors=True)
    assert "0.png: the file is empty" in str(error) and np.shape(pictures) == (2, 1, 4, 4)
    with pytest.raises(sg.FormatError, match="0.png: the file is empty"):
        list(data.read_pictures(files, (1, 4, 4)))
    for wrong in ({"shape": (2, 4, 4)}, {"shape": (4, 4)}, {"crop": 2}, {"resampling": "cubic"}, {"files": [3]}):
        with pytest.raises(sg.ArgumentError, match="read_pictures: got"):
            data.read_pictures(**{"files": files, "shape": (1, 4, 4)} | wrong)


def test_sizes_that_only_pictures_take(tmp_path):
    for number in range(4):
        save_picture(tmp_path / f"{number % 2}/{number}.png", np.full((90, 60), 50 * number, "u1"))
    assert data.load(tmp_path, longest_side=30).x_train.shape[2:] == (30, 20)
    assert data.load(tmp_path, picture_size=(5, 7)).x_train.shape[2:] == (5, 7)
    assert data.load(tmp_path, picture_size=(5, 7), image_size=3).x_train.shape[2:] == (3, 3)
    assert data.load(picture_size=5, longest_side=5).x_train.shape[2:] == (8, 8)


def test_a_full_disk_is_named_before_decoding(tmp_path, decoded, monkeypatch):
    save_shades(tmp_path, {"cat": 3, "owl": 3})
    usage = shutil.disk_usage(tmp_path)._replace(free=10_000)
    monkeypatch.setattr(row_cache.shutil, "disk_usage", lambda _: usage)
    with pytest.raises(sg.FormatError, match="need 240.1 kB, but 10.0 kB are free"):
        data.load(tmp_path, image_size=100)
    assert not decoded


def test_pictures_stay_on_disk_and_decoding_shows_progress(tmp_path, monkeypatch, capsys):
    save_shades(tmp_path, {"cat": 125, "owl": 125})
    monkeypatch.setenv("STATICGRAPH_THREADS", "1")
    monkeypatch.setattr(decoding, "SECONDS_BEFORE_BAR", 0)
    tracemalloc.start()
    try:
        loaded = data.load(tmp_path, image_size=400, keep_bytes=True, validation=0.1)
        assert tracemalloc.get_traced_memory()[1] < loaded.x_train.nbytes / 2
    finally:
        tracemalloc.stop()
    assert "decoding: 100%" in capsys.readouterr().err


def test_the_cache_removes_the_old_draft_of_a_killed_process(tmp_path, own_cache):
    save_shades(tmp_path, {"cat": 3, "owl": 3})
    own_cache.mkdir()
    old, young = (own_cache / f".staticgraph-cache.0000000{number}.partial" for number in (1, 2))
    old.touch()
    young.touch()
    os.utime(old, (0, 0))
    shades(tmp_path)
    assert list(own_cache.glob(".*")) == [young]
