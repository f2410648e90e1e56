"""Loading weights into a module, which may still wait for its sizes, or have been saved by Chainer."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack

from staticgraph import checkpoint
from staticgraph.checkpoint.npz import read_npz
from staticgraph.errors import ShapeError
from staticgraph.files.arrays import is_zip
from staticgraph.files.writing import PathLike
from staticgraph.ir.dtypes import Array
from staticgraph.nn.chainer_files import SavedAs, check_saved_as, from_chainer
from staticgraph.nn.loadable import Loadable, joined
from staticgraph.ops.random import generator
from staticgraph.runtime.state import load_variables

TORCH_COUNTER = "num_batches_tracked"  # Of a batch norm, whose statistics here need no count.


def load_arrays(module: Loadable, arrays: Mapping[str, Array], source: str, partial: bool) -> None:
    with ExitStack() as stack:
        for path, layer in module.named_modules():
            stack.enter_context(layer._making_room(joined(path, ""), arrays))
        _build_and_load(module, arrays, source, partial)


def _build_and_load(module: Loadable, arrays: Mapping[str, Array], source: str, partial: bool) -> None:
    waiting = [(path, layer, dict(vars(layer))) for path, layer in module.named_modules() if not layer.built]
    randomness = generator().bit_generator.state
    try:
        absent = []
        shapes: dict[str, dict[str, tuple[int, ...]]] = defaultdict(dict)
        for key, array in arrays.items():
            owner, _, name = key.rpartition(".")
            shapes[owner][name] = array.shape
        for path, layer, _ in waiting:
            what = f"weights that give layer {path + ' ' if path else ''}({type(layer).__name__}) its input size"
            try:
                layer._build_from(shapes[path])
            except ShapeError as error:
                what += f" ({error})"
            if not layer.built:
                absent.append(what)
        variables = dict(module.named_variables())
        arrays = {key: a for key, a in arrays.items() if key in variables or not key.endswith(TORCH_COUNTER)}
        wanted = {path: variable for path, variable in variables.items() if path in arrays or not partial or not arrays}
        load_variables(wanted, arrays, source, exact=False, absent=absent)
    except BaseException:
        for _, layer, attributes in waiting:
            vars(layer).clear()
            vars(layer).update(attributes)
        generator().bit_generator.state = randomness
        raise


def load_file(module: Loadable, path: PathLike, prefix: str, partial: bool, saved_as: SavedAs) -> dict[str, str]:
    check_saved_as(saved_as)
    start = joined(prefix.strip("/.").replace("/", "."), "")
    if is_zip(path):
        arrays = from_chainer(module, read_npz(path, start), saved_as, os.fspath(path))
        metadata = {}
    else:
        stored = checkpoint.read(path)
        # A function's state holds more than weights, and in it the user's names come before paths.
        paths = {v.name: name for name, v in module.named_variables() if start + name not in stored.arrays}
        kept = (key for key in stored.arrays if key not in stored.auxiliary and (key.startswith(start) or key in paths))
        arrays = {paths.get(key, key.removeprefix(start)): stored.arrays[key] for key in kept}
        metadata = stored.metadata
    load_arrays(module, arrays, os.fspath(path), partial)
    return metadata
