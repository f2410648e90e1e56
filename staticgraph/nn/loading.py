"""Loading weights into a module, which may still wait for its sizes, or have been saved by Chainer."""

from __future__ import annotations

import itertools
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Protocol

from staticgraph import checkpoint
from staticgraph.checkpoint.files import PathLike
from staticgraph.checkpoint.npz import is_npz, read_npz
from staticgraph.errors import ShapeError
from staticgraph.ir.dtypes import Array
from staticgraph.ops.random import generator
from staticgraph.runtime.state import Variable, load_variables


class Loadable(Protocol):
    """What loading asks of a module."""

    _chainer_only: tuple[str, ...]

    @property
    def built(self) -> bool: ...
    def named_modules(self) -> Sequence[tuple[str, Loadable]]: ...
    def named_variables(self) -> list[tuple[str, Variable]]: ...
    def _build_from(self, shapes: Mapping[str, tuple[int, ...]]) -> None: ...
    def _numbered_modules(self) -> Mapping[int, Loadable]: ...


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def load_arrays(module: Loadable, arrays: Mapping[str, Array], source: str, partial: bool) -> None:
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
        wanted = {
            path: variable for path, variable in module.named_variables() if path in arrays or not partial or not arrays
        }
        load_variables(wanted, arrays, source, exact=False, absent=absent)
    except BaseException:
        for _, layer, attributes in waiting:
            vars(layer).clear()
            vars(layer).update(attributes)
        generator().bit_generator.state = randomness
        raise


def _chainer_paths(module: Loadable) -> dict[str, str]:
    """Each layer's path by the one that Chainer gives it, whose ``Sequential`` numbers only the links."""
    numbers: dict[str, str] = {}
    for path, layer in module.named_modules():
        places = [place for place, member in layer._numbered_modules().items() if _is_link(member)]
        numbers |= {_joined(path, str(place)): str(number) for number, place in enumerate(places)}
    paths = {}
    for path, layer in module.named_modules():
        if _is_link(layer):
            parts = path.split(".")
            paths[".".join(numbers.get(".".join(parts[: i + 1]), part) for i, part in enumerate(parts))] = path
    return paths


def _is_link(module: Loadable) -> bool:
    """What has no weights, such as dropout, is a function in Chainer."""
    return bool(module.named_variables()) or not all(layer.built for _, layer in module.named_modules())


def _from_chainer(module: Loadable, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Rename the arrays in the way that finds most of the module's layers."""
    layers = {path: layer for path, layer in module.named_modules() if _is_link(layer)}
    owners = {path for path, layer in layers.items() if not layer.built}
    owners |= {path.rpartition(".")[0] for path, _ in module.named_variables()}
    columns = zip(*(key.split(".")[:-1] for key in arrays), strict=False)
    shared = list(itertools.takewhile(lambda parts: len(set(parts)) == 1, columns))  # A Classifier's "predictor".
    candidates = []
    for depth in range(len(shared) + 1):
        for paths in ({}, _chainer_paths(module)):
            split = [(".".join(key.split(".")[depth:-1]), key.rpartition(".")[2]) for key in arrays]
            names = [_joined(paths.get(path, path), name) for path, name in split]
            if len(set(names)) == len(names):
                candidates.append(dict(zip(names, arrays.values(), strict=True)))
    best = max(candidates, key=lambda renamed: len(owners & {key.rpartition(".")[0] for key in renamed}))
    unused = {_joined(path, name) for path, layer in layers.items() for name in layer._chainer_only}
    return {key: array for key, array in best.items() if key not in unused}


def load_file(module: Loadable, path: PathLike, prefix: str, partial: bool) -> dict[str, str]:
    start = _joined(prefix.strip("/.").replace("/", "."), "")
    if is_npz(path):
        arrays = _from_chainer(module, {key.removeprefix(start): a for key, a in read_npz(path, start).items()})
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
