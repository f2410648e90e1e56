"""What is held out: copies stay on one side, and a new picture moves little."""

import shutil

import numpy as np
import pytest
from PIL import Image

import staticgraph as sg
from staticgraph import data
from tests.cli.saved import patterns, save_npz, save_picture, save_shades

pytestmark = [pytest.mark.usefixtures("own_cache"), pytest.mark.filterwarnings("error")]


def scene(number):
    """Smooth, as a photograph is."""
    coarse = np.random.default_rng(number).integers(0, 256, (5, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize((120, 100), Image.BICUBIC)


def scenes_in(loaded):
    """For each set, the numbers that its files' names start with."""
    return {split: {int(file.rsplit("/")[-1][:3]) for file in files} for split, files in loaded.files.items()}


def save_scenes(root, numbers):
    return [save_picture(root / ("cat", "owl")[n % 2] / f"{n:03}.png", scene(n)) for n in numbers]


COPIES = {
    "the same bytes": lambda file: shutil.copy(file, file.with_stem(f"{file.stem} (1)")),
    "another format": lambda file: scene(int(file.stem)).save(file.with_suffix(".bmp")),
    "compressed": lambda file: scene(int(file.stem)).save(file.with_suffix(".jpg"), quality=70),
    "smaller": lambda file: scene(int(file.stem)).resize((60, 50)).save(file.with_suffix(".jpg"), quality=90),
}


@pytest.mark.parametrize("kind", COPIES)
def test_copies_fall_on_one_side(tmp_path, kind):
    for file in save_scenes(tmp_path, range(40)):
        COPIES[kind](file)
    loaded = data.load(tmp_path, validation=0.25, image_size=8)
    assert {split: len(numbers) for split, numbers in scenes_in(loaded).items()} == {"train": 24, "val": 8, "test": 8}
    assert [len(images) for images in (loaded.x_train, loaded.x_val, loaded.x_test)] == [48, 16, 16]


def test_a_picture_in_two_classes_is_not_scored(tmp_path):
    save_scenes(tmp_path, range(20))
    for number in range(0, 16, 2):
        save_picture(tmp_path / f"owl/{number:03}.png", scene(number))
    assert scenes_in(data.load(tmp_path))["test"].isdisjoint(range(0, 16, 2))


def test_many_pictures_that_differ_in_a_detail_are_no_copies(tmp_path):
    for number in range(40):
        part = np.array(scene(0))
        part[number, number] ^= 0x80
        save_picture(tmp_path / ("good", "scratched")[number % 2] / f"{number:03}.png", part)
    assert np.bincount(data.load(tmp_path).y_test).tolist() == [4, 4]


def test_a_copy_of_a_test_picture_is_not_trained_on(tmp_path):
    save_scenes(tmp_path / "train", range(10))
    save_scenes(tmp_path / "test", range(8, 12))
    with pytest.warns(RuntimeWarning, match="copies of test pictures .*008.png, .*009.png"):
        assert scenes_in(data.load(tmp_path)) == {"train": set(range(8)), "test": set(range(8, 12))}
    save_scenes(tmp_path / "test", range(0, 8, 2))
    with pytest.raises(sg.FormatError, match="no picture of cat but those that are in the test set too"):
        data.load(tmp_path)


def test_copies_in_arrays_fall_on_one_side_whatever_their_dtype(tmp_path):
    arrays = patterns()
    arrays |= {name: np.concatenate([arrays[name]] * 2) for name in ("x_train", "y_train")}
    floats, kept = (data.load(save_npz(tmp_path, arrays), validation=0.25, keep_bytes=keep) for keep in (False, True))
    assert len(floats.x_val) == 24 and {x.tobytes() for x in floats.x_val}.isdisjoint(
        x.tobytes() for x in floats.x_train
    )
    np.testing.assert_array_equal(kept.x_val, floats.x_val)


def test_a_new_picture_moves_one_other_at_most(tmp_path):
    save_shades(tmp_path, {"cat": 50, "owl": 50})
    for shade in range(100, 112):
        before = set(data.load(tmp_path).files["test"])
        new = save_picture(tmp_path / f"cat/000-{shade}.png", np.full((9, 9), shade, np.uint8))
        assert len(before ^ (set(data.load(tmp_path).files["test"]) - {str(new)})) <= 1


def test_names_and_the_image_size_do_not_change_the_split(tmp_path):
    files = save_scenes(tmp_path, range(20))
    before = scenes_in(data.load(tmp_path))
    for file in files:
        (file.parent / str(99 - int(file.stem))).mkdir()
        file.rename(file.parent / str(99 - int(file.stem)) / file.name)
    assert scenes_in(data.load(tmp_path, image_size=5, colour=False)) == before
