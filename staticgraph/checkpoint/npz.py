"""The ``.npz`` files of ``chainer.serializers.save_npz``: one array for each path, such as ``predictor/l1/W``."""

from __future__ import annotations

import re

from staticgraph.errors import FormatError
from staticgraph.files.arrays import open_npz
from staticgraph.files.writing import PathLike
from staticgraph.ir.dtypes import Array

SNAPSHOT_MODEL = re.compile(r"(updater\.)?model:[^.]+\.")  # Where a snapshot of a trainer or updater keeps a model.
KINDS = "biufcSUVmM"  # All but objects. Whether an array suits its layer is checked later.
EXPECTED = "numbers; Chainer stores Python objects for a link that was never called"


def dotted(key: str) -> str:
    return key.replace("/", ".")


def _start(path: PathLike, keys: list[str], prefix: str) -> str:
    """In a snapshot, a prefix that is no path of the file is one of its main or only model."""
    if prefix and any(key.startswith(prefix) for key in keys):
        return prefix
    models = {match[0] for key in keys if (match := SNAPSHOT_MODEL.match(key))}
    main = [model for model in models if model.endswith(":main.") or len(models) == 1]
    if models and not main:
        choices = " or ".join(repr(model[:-1].replace(".", "/")) for model in sorted(models))
        raise FormatError(f"{path}: it holds several models, so give prefix={choices}")
    return min(main, default="") + prefix


def read_npz(path: PathLike, prefix: str = "") -> dict[str, Array]:
    """The arrays below ``prefix``, a dotted path, by the rest of their keys. Of a snapshot, only the model."""
    with open_npz(path) as npz:
        npz.check_keys()  # A damaged key would drop its array from the selection.
        keys = {key.lstrip("/"): key for key in npz.members}
        start = _start(path, list(map(dotted, keys)), prefix)
        chosen = (key for key in keys if dotted(key).startswith(start))
        return {key[len(start) :]: npz.read(keys[key], KINDS, EXPECTED) for key in chosen}
