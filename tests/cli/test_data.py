import gzip
import io
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import staticgraph as sg
from staticgraph import data
from tests.cli.saved import IDX_NAMES, changed, idx_bytes, patterns, save_idx, save_npz


def arrays_of(loaded):
    return {name: getattr(loaded, name) for name in ("x_train", "y_train", "x_test", "y_test")}


def assert_holds(loaded, arrays):
    for name, array in arrays_of(loaded).items():
        assert array.dtype == (np.float32 if name.startswith("x") else np.int32)
        np.testing.assert_array_equal(array, arrays[name])


def test_bundled_digits_are_whole_and_held_out():
    digits = data.load()
    assert digits.x_train.shape == (1437, 1, 8, 8) and digits.x_test.shape == (360, 1, 8, 8)
    assert digits.classes == 10 and digits.x_train.max() == 16
    counts = np.bincount(np.concatenate([digits.y_train, digits.y_test]))
    assert counts.tolist() == [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]
    assert not {image.tobytes() for image in digits.x_train} & {image.tobytes() for image in digits.x_test}


@pytest.mark.parametrize(
    ("rename", "pack"),
    [
        (str, False),
        (lambda name: name + ".gz", True),
        (lambda name: name + ".gz", False),
        (str, True),
        (lambda name: name.replace("-idx", ".idx"), False),
        (lambda name: name.replace("-", "_").upper(), False),
        (lambda name: "emnist-digits-" + name.replace("t10k", "test") + ".gz", True),
        (lambda name: f"{name}/{name}", False),
    ],
)
def test_idx_under_the_usual_names(tmp_path, rename, pack):
    assert_holds(data.load(save_idx(tmp_path, patterns(), rename, pack)), patterns())


def test_idx_both_packed_and_unpacked_is_one_data_set(tmp_path):
    save_idx(tmp_path, patterns(), lambda name: name + ".gz", True)
    assert_holds(data.load(save_idx(tmp_path, patterns())), patterns())
    save_idx(tmp_path, patterns(), lambda name: "other-" + name)
    with pytest.raises(sg.FormatError, match="ambiguous .*other-train-images"):
        data.load(tmp_path)


def test_idx_is_big_endian(tmp_path):
    arrays = patterns()
    (save_idx(tmp_path, arrays) / IDX_NAMES["x_test"]).write_bytes(idx_bytes(arrays["x_test"].astype(">f4"), 0x0D))
    assert_holds(data.load(tmp_path), arrays)


@pytest.mark.parametrize(
    ("shape", "prefix", "change"),
    [
        ((1, 6, 5), "x", lambda x: x[:, 0]),
        ((1, 6, 6), "x", lambda x: x.reshape(len(x), 36)),
        ((3, 6, 5), "x", lambda x: np.asfortranarray(x.astype(">f8"))),
        ((3, 6, 5), "x", lambda x: x.astype(np.float16)),
        ((3, 6, 5), "y", lambda y: y[:, None]),
        ((3, 6, 5), "y", lambda y: y[None]),
        ((3, 6, 5), "y", lambda y: y.astype(np.float64)),
        ((3, 6, 5), "y", lambda y: y.astype(str)),
        ((3, 6, 5), "y", lambda y: y.astype("S3")[:, None]),
        ((3, 6, 5), "y_test", lambda y: np.array([" 0", "01", "2.0\r"], ">U4")[y]),
        ((3, 6, 5), "y", lambda y: np.eye(3)[y]),
        ((3, 6, 5), "y", lambda y: np.eye(3, dtype=bool)[y]),
    ],
)
def test_npz_as_people_save_it(tmp_path, shape, prefix, change):
    assert_holds(data.load(save_npz(tmp_path, changed(patterns(shape), prefix, change))), patterns(shape))


@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 7, 12), (4, 5, 5), (1, 4, 4), (13, 8, 8), (6, 20, 30), (1, 1, 1)])
def test_the_channel_axis_is_found(tmp_path, shape):
    arrays = patterns(shape)
    for axes in ((0, 1, 2, 3), (0, 2, 3, 1)):
        assert_holds(data.load(save_npz(tmp_path, changed(arrays, "x", lambda x, a=axes: x.transpose(a)))), arrays)


@pytest.mark.parametrize("shape", [(3, 3, 3), (8, 8, 8), (3, 10, 3), (3, 3, 12)])
def test_an_ambiguous_channel_axis_must_be_named(tmp_path, shape):
    arrays = patterns(shape)
    path = save_npz(tmp_path, arrays)
    with pytest.raises(sg.FormatError, match="ambiguous.*--channels"):
        data.load(path)
    assert_holds(data.load(path, channels="first"), arrays)
    assert_holds(data.load(path, channels="last"), changed(arrays, "x", lambda x: x.transpose(0, 3, 1, 2)))


@pytest.mark.parametrize(
    ("part", "change", "cause"),
    [
        ("y_train", lambda y: y[:-1], "47 labels, but .* 48 images"),
        ("y_test", lambda y: y.astype(int) - 1, "is -1, expected a whole number"),
        ("y_test", lambda y: y + 0.5, "expected a whole number"),
        ("y_test", lambda y: y * np.nan, "is nan"),
        ("y_test", lambda y: y.astype(int) + 2**40, "expected a whole number"),
        ("y_train", lambda y: np.eye(3)[y] * 0.9, "not one-hot"),
        ("x_train", lambda x: x.astype(str), "expected numbers"),
        ("y_train", lambda y: np.where(y == 1, " ", y.astype(str)), "is empty"),
        ("y_train", lambda y: np.where(y == 1, np.nan, y).astype(str), "is nan"),
        ("y_test", lambda y: np.array(["a", "b", "c"])[y], "write the classes alike"),
        ("y_train", lambda y: y.astype(object), "expected numbers"),
        ("y_train", lambda y: y[0], "expected labels"),
        ("x_test", lambda x: x[..., :-1], "has images of"),
        ("x_test", lambda x: x / 255, "scale both alike"),
        ("x_test", lambda x: x[:0], "expected images"),
        ("x_train", lambda x: x * 1e300, "infinite in float32"),
        ("x_train", lambda x: np.where(x == x.max(), np.nan, x), "NaN"),
        ("x_train", lambda x: x.reshape(len(x), -1), "ambiguous"),
    ],
)
def test_a_bad_array_is_named_with_the_cause(tmp_path, part, change, cause):
    with pytest.raises(sg.FormatError, match=rf"data\.npz \({part}\): .*{cause}"):
        data.load(save_npz(tmp_path, changed(patterns(), part, change)))


@pytest.mark.parametrize(
    "keys",
    [
        "train_X train_y test_X test_y",
        "X_TRAIN Y_TRAIN X_TEST Y_TEST",
        "trainX trainY testX testY",
        "Train-Images Train-Labels images_test labels_test",
        "train_data train_label test_data test_targets",
    ],
)
def test_keys_in_any_case_and_order(tmp_path, keys):
    arrays = patterns()
    assert_holds(data.load(save_npz(tmp_path, dict(zip(keys.split(), map(arrays.get, IDX_NAMES))))), arrays)


def test_of_two_keys_for_one_array_only_a_usual_one_is_taken(tmp_path):
    arrays = patterns()
    other = {"TRAIN_X": arrays["x_train"][::-1]}
    assert_holds(data.load(save_npz(tmp_path, other | arrays)), arrays)
    other["trainX"] = arrays.pop("x_train")
    with pytest.raises(sg.FormatError, match=r"ambiguous \(TRAIN_X, trainX\)"):
        data.load(save_npz(tmp_path, other | arrays))


def save_labelled(folder, y_train, y_test):
    return save_npz(folder, patterns(train=len(y_train), test=len(y_test)) | {"y_train": y_train, "y_test": y_test})


@pytest.mark.parametrize("save", [np.array, lambda names: np.char.encode(names, "utf-8")[:, None]])
def test_names_are_numbered_over_both_sets(tmp_path, save):
    loaded = data.load(save_labelled(tmp_path, save(["émeu", "cat ", "7", "cat"]), np.array(["émeu", "dog"])))
    y_train, y_test = loaded.y_train, loaded.y_test
    assert (y_train.tolist(), y_test.tolist(), y_test.dtype) == ([3, 1, 0, 1], [3, 2], np.int32)
    assert loaded.class_names == ("7", "cat", "dog", "émeu")
    assert data.load(save_labelled(tmp_path, save(["7", "A"]), save(["7"]))).y_test.tolist() == [0]


def test_digits_keep_their_values(tmp_path):
    loaded = data.load(save_labelled(tmp_path, ["10", "2", "9"], [b"9", b"10"]))
    assert (loaded.y_train.tolist(), loaded.y_test.tolist(), loaded.class_names) == ([10, 2, 9], [9, 10], None)


@pytest.mark.parametrize("y_test", [["Cat", "dog"], ["chat", "chien"], [0, 1]])
def test_classes_that_the_two_sets_write_differently_are_refused(tmp_path, y_test):
    with pytest.raises(sg.FormatError, match="write the classes alike"):
        data.load(save_labelled(tmp_path, ["cat", "dog"], y_test))


SCALINGS = {
    "raw": lambda x: x,
    "sixteen bits": lambda x: x * 257,
    "unit": lambda x: x / x.max(),
    "signed": lambda x: x / x.max() * 2 - 1,
    "centred": lambda x: x - x.mean(),
    "standardized": lambda x: (x - x.mean()) / x.std(),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("test", SCALINGS)
@pytest.mark.parametrize("train", SCALINGS)
def test_sets_must_be_scaled_alike(tmp_path, train, test):
    arrays = changed(arrays_of(data.load()), "x", lambda x: np.round(x * 255 / 16))
    arrays = changed(changed(arrays, "x_train", SCALINGS[train]), "x_test", SCALINGS[test])
    if train == test:
        assert_holds(data.load(save_npz(tmp_path, arrays)), arrays)
        for row in range(5):
            data.load(save_npz(tmp_path, arrays | {part: arrays[part][[row]] for part in ("x_test", "y_test")}))
    else:
        with pytest.raises(sg.FormatError, match="values from .*scale both alike"):
            data.load(save_npz(tmp_path, arrays))


@pytest.mark.filterwarnings("error")
def test_noisy_test_images_pass_and_dim_ones_get_a_warning(tmp_path):
    arrays, rng = arrays_of(data.load()), np.random.default_rng(0)
    data.load(save_npz(tmp_path, changed(arrays, "x_test", lambda x: x + rng.normal(size=x.shape))))
    with pytest.warns(RuntimeWarning, match="from 0 to 8, but .* from 0 to 16"):
        data.load(save_npz(tmp_path, changed(arrays, "x_test", lambda x: x / 2)))


@pytest.mark.parametrize("part", IDX_NAMES)
def test_one_wrong_bit_in_an_array_is_seen(tmp_path, part):
    arrays = patterns((1, 28, 28))
    content = bytearray((path := save_npz(tmp_path, arrays)).read_bytes())
    content[content.index(arrays[part].tobytes()) + arrays[part].nbytes - 1] ^= 1
    path.write_bytes(content)
    with pytest.raises(sg.FormatError, match=rf"\({part}\): the file is damaged .*CRC"):
        data.load(path)


def test_what_is_missing_is_named(tmp_path):
    with pytest.raises(sg.FormatError, match="nowhere.npz: .*No such file"):
        data.load(tmp_path / "nowhere.npz")
    with pytest.raises(sg.FormatError, match="has no array x_train"):
        data.load(save_npz(tmp_path, {"images": np.zeros(3)}))
    (save_idx(tmp_path, patterns()) / IDX_NAMES["y_test"]).unlink()
    with pytest.raises(sg.FormatError, match="t10k-labels-idx1-ubyte: no such file"):
        data.load(tmp_path)


def test_a_header_that_claims_too_much_allocates_nothing(tmp_path):
    lying = struct.pack(">HBB3I", 0, 8, 3, 10**6, 28, 28) + bytes(100)
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "|u1", "fortran_order": False, "shape": (10**6, 28, 28)})
    with zipfile.ZipFile(tmp_path / "data.npz", "w") as archive:
        archive.writestr("x_train.npy", header.getvalue() + bytes(100))
    for name, content in (("plain", lying), ("packed", gzip.compress(lying))):
        (save_idx(tmp_path / name, patterns()) / IDX_NAMES["x_train"]).write_bytes(content)
    tracemalloc.start()
    try:
        for name in ("plain", "packed", "data.npz"):
            with pytest.raises(sg.FormatError, match="holds 100 bytes, but its header claims 784000000"):
                data.load(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


@settings(max_examples=150)
@given(st.sampled_from(["npz", "deflated", "gz"]), st.floats(0, 1, exclude_max=True), st.integers(0, 255))
def test_a_damaged_file_is_refused_or_reads_the_same(tmp_path, kind, where, flip):
    """A flip of 0 cuts the file short. All these formats carry a checksum."""
    arrays = patterns((1, 2, 2), train=4, test=2)
    if kind == "gz":
        path = save_idx(tmp_path, arrays, pack=True)
        file = path / IDX_NAMES["x_train"]
    else:
        path = file = tmp_path / "data.npz"
        (np.savez if kind == "npz" else np.savez_compressed)(path, **arrays)
    content = bytearray(file.read_bytes())
    place = int(where * len(content))
    content[place] ^= flip
    file.write_bytes(content if flip else content[:place])
    try:
        assert_holds(data.load(path), arrays)
    except sg.FormatError as error:
        assert file.name in str(error)


def test_batches_keep_rows_together_and_cover_each_once():
    x, t = np.arange(20).reshape(10, 2), np.arange(10)
    xs, ts = map(np.concatenate, zip(*data.batches(x, t, size=4, seed=1)))
    np.testing.assert_array_equal(xs, x[ts])
    assert sorted(ts) == list(t) != list(ts)
    assert [b.tolist() for (b,) in data.batches(t, size=4, shuffle=False)] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    np.testing.assert_array_equal([b for (b,) in data.batches(t, size=4, seed=1, drop_last=True)], [ts[:4], ts[4:8]])
    assert len(list(data.batches(t, size=5, drop_last=True))) == 2


def test_batches_refuse_at_the_call():
    with pytest.raises(sg.ShapeError, match="one length"):
        data.batches(np.zeros(3), np.zeros(4), size=2)
    with pytest.raises(sg.ArgumentError, match="size=0"):
        data.batches(np.zeros(3), size=0)
