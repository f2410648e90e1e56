"""Small data sets, and the files that people save them in."""

import gzip
import struct

import numpy as np

IDX_NAMES = {
    "x_train": "train-images-idx3-ubyte",
    "y_train": "train-labels-idx1-ubyte",
    "x_test": "t10k-images-idx3-ubyte",
    "y_test": "t10k-labels-idx1-ubyte",
}


def patterns(shape=(1, 6, 5), train=48, test=21, classes=3):
    """Bytes. Each class is one random image under noise, so it is easy to learn."""
    rng = np.random.default_rng(0)
    originals = rng.integers(0, 200, (classes, *shape))
    arrays = {}
    for split, count in (("train", train), ("test", test)):
        labels = arrays[f"y_{split}"] = rng.permutation(count).astype(np.uint8) % classes
        arrays[f"x_{split}"] = (originals[labels] + rng.integers(0, 20, (count, *shape))).astype(np.uint8)
    return arrays


def changed(arrays, prefix, change):
    return {name: change(array) if name.startswith(prefix) else array for name, array in arrays.items()}


def save_npz(folder, arrays, name="data.npz"):
    np.savez(folder / name, **arrays)
    return folder / name


def idx_bytes(array, code=0x08):
    return struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape) + array.tobytes()


def save_idx(folder, arrays, rename=str, pack=False):
    for part, array in changed(arrays, "x", lambda x: x[:, 0]).items():
        path = folder / rename(IDX_NAMES[part])
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(idx_bytes(array)) if pack else idx_bytes(array))
    return folder
