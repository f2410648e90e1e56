"""Small data sets, and the files that people save them in."""

import gzip
import struct
from pathlib import Path

import numpy as np
from PIL import Image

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


def save_picture(path, picture, **options):
    """``picture`` is an array of ``(height, width)`` or ``(height, width, channels)``, or an image."""
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture).save(path, **options)
    return path


def save_shades(root, counts, size=(4, 5)):
    """So many flat grey pictures in each subfolder. Returns the subfolder of each shade, of which no two are alike."""
    folders = [folder for folder, count in counts.items() for _ in range(count)]
    for shade, folder in enumerate(folders):
        save_picture(root / folder / f"{shade:03}.png", np.full(size, shade, np.uint8))
    return folders


def save_pictures(root, arrays, names):
    """The arrays of ``patterns``, without loss, under ``train`` and ``test``."""
    for split in ("train", "test"):
        for row, (image, label) in enumerate(zip(arrays[f"x_{split}"], arrays[f"y_{split}"])):
            file = root / split / names[label] / f"{row:03}.{('png', 'BMP', 'tif')[row // 3 % 3]}"
            save_picture(file, image.transpose(1, 2, 0).squeeze())
    return root


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_same_run(first, second):
    for name in ("state.safetensors", "model.onnx"):
        assert contents(first)[name] == contents(second)[name]
