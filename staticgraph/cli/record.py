"""What a run stores beside its state."""

from __future__ import annotations

import copy
import dataclasses
import json
import reprlib
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from staticgraph.cli.locations import found_location, stored_location
from staticgraph.data.request import LARGEST_SIDE
from staticgraph.errors import FormatError

RECORD_KEY, RECORD_VERSION = "train", 3
SCALINGS, CHANNELS = ("standard", "unit", "none"), ("first", "last")
NETWORKS = ("cnn", "resnet", "mlp")  # Any other model is a file.
AUGMENTATIONS = ("both", "flips", "shifts")


@dataclass(frozen=True)
class Settings:
    """The options of ``staticgraph train`` that a resumed run remembers."""

    data: str | None = None
    channels: str | None = None
    model: str = "cnn"
    scaling: str | None = None
    epochs: int = 10
    batch_size: int = 64
    lr: float = 0.005
    seed: int = 0
    image_size: tuple[int, int] | None = None
    validation: float | None = None
    patience: int | None = None
    augment: str | None = None
    freeze: bool = False
    skip_bad_files: bool = False
    splits_by_position: bool = False  # No option sets it. Runs of versions 1 and 2 keep the split that they had.

    def with_paths(self, change: Callable[[str], str]) -> Settings:
        model = self.model if self.model in NETWORKS else change(self.model)
        return dataclasses.replace(self, data=self.data and change(self.data), model=model)


@dataclass
class Record:
    """With the state, all that the rest of a run depends on. It holds no time, so equal runs store equal files."""

    settings: Settings
    data_checksum: int
    model_checksum: int
    step: int = 0
    # Rows of [last step, steps, summed loss, summed accuracy], a few for each epoch.
    training: list[list[float]] = field(default_factory=list)
    # A row of [loss, accuracy] after each epoch: on the validation set if there is one, and else on the test set.
    testing: list[list[float]] = field(default_factory=list)
    validating: list[list[float]] = field(default_factory=list)
    new_last_layer: bool = False

    @property
    def epochs_done(self) -> int:
        return len(self.testing) + len(self.validating)

    @property
    def best_epoch(self) -> int | None:
        """From 1: that of the highest accuracy on the validation set, and of those the first with the lowest loss."""
        ranked = [(-accuracy, loss, epoch) for epoch, (loss, accuracy) in enumerate(self.validating, 1)]
        return min(ranked)[2] if ranked else None

    @property
    def out_of_patience(self) -> bool:
        best, patience = self.best_epoch, self.settings.patience
        return best is not None and patience is not None and self.epochs_done - best >= patience


def encode_record(record: Record, base: Path) -> dict[str, str]:
    """Its paths are stored as they lead from ``base``."""
    stored = dataclasses.replace(record, settings=record.settings.with_paths(lambda path: stored_location(path, base)))
    return {RECORD_KEY: json.dumps({"version": RECORD_VERSION, **dataclasses.asdict(stored)})}


def _is_whole(value: Any, least: int = 0) -> bool:
    return type(value) is int and value >= least


def _is_finite(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= sys.float_info.max


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and value != "" and "\0" not in value


def _is_size(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(_is_whole(n, 1) and n <= LARGEST_SIDE for n in value)


def _is_table(rows: Any, width: int) -> bool:
    return isinstance(rows, list) and all(
        isinstance(row, list) and len(row) == width and all(map(_is_finite, row)) for row in rows
    )


Rules = dict[str, Callable[[Any], bool]]
SETTING_RULES: Rules = {
    "data": lambda value: value is None or _is_name(value),
    "channels": lambda value: value in (None, *CHANNELS),
    "model": _is_name,
    "scaling": lambda value: value in SCALINGS,
    "epochs": lambda value: _is_whole(value, 1) and _is_finite(value),
    "batch_size": lambda value: _is_whole(value, 1),
    "lr": lambda value: _is_finite(value) and value > 0,
    "seed": _is_whole,
    "image_size": lambda value: value is None or _is_size(value),
    "validation": lambda value: value is None or (_is_finite(value) and 0 < value < 1),
    "patience": lambda value: value is None or _is_whole(value, 1),
    "augment": lambda value: value in (None, *AUGMENTATIONS),
    **dict.fromkeys(("freeze", "skip_bad_files", "splits_by_position"), lambda value: isinstance(value, bool)),
}
RECORD_RULES: Rules = {
    "settings": lambda value: isinstance(value, dict),
    "data_checksum": _is_whole,
    "model_checksum": _is_whole,
    "step": lambda value: _is_whole(value, 1) and _is_finite(value),
    "training": lambda rows: _is_table(rows, 4) and all(row[1] >= 1 for row in rows),
    "testing": lambda rows: _is_table(rows, 2),
    "validating": lambda rows: _is_table(rows, 2),
    "new_last_layer": lambda value: isinstance(value, bool),
}
# What each version lacks, as its runs had it.
SETTINGS_OF_2 = {"skip_bad_files": False, "splits_by_position": True}
SETTINGS_OF_1 = {"image_size": None, "validation": None, "patience": None, "augment": None, "freeze": False}
LACKED_SETTINGS: dict[int, dict[str, Any]] = {1: SETTINGS_OF_1 | SETTINGS_OF_2, 2: SETTINGS_OF_2, RECORD_VERSION: {}}
FIELDS_OF_1: dict[str, Any] = {"validating": [], "new_last_layer": False}


def damaged(path: Path, cause: str) -> FormatError:
    return FormatError(f"{path}: the record of this run is damaged ({cause}); leave out --resume to start a new one")


def _check(path: Path, fields: dict[str, Any], rules: Rules) -> None:
    for name, is_valid in rules.items():
        if name not in fields:
            raise damaged(path, f"{name} is missing")
        if not is_valid(fields[name]):
            raise damaged(path, f"{name} is {reprlib.repr(fields[name])}")
    if unknown := [name for name in fields if name not in rules]:
        raise damaged(path, f"{reprlib.repr(unknown[0])} is unknown")


def read_record(path: Path, metadata: Mapping[str, str], base: Path) -> Record:
    """From the ``metadata`` of the checkpoint at ``path``."""
    if RECORD_KEY not in metadata:
        raise FormatError(f"{path}: this checkpoint was not written by `staticgraph train`")
    try:
        fields = json.loads(metadata[RECORD_KEY])
    except (ValueError, RecursionError):
        raise damaged(path, "it is not JSON") from None
    if not isinstance(fields, dict) or "version" not in fields:
        raise damaged(path, "version is missing")
    if (version := fields.pop("version")) not in tuple(LACKED_SETTINGS):
        raise FormatError(
            f"{path}: got a run of version {version!r}, expected 1 to {RECORD_VERSION}; upgrade staticgraph"
        )
    fields = (copy.deepcopy(FIELDS_OF_1) if version == 1 else {}) | fields
    _check(path, fields, RECORD_RULES)
    settings = LACKED_SETTINGS[version] | fields.pop("settings")
    _check(path, settings, SETTING_RULES)
    if (counted := sum(row[1] for row in fields["training"])) != fields["step"]:
        raise damaged(path, f"step is {fields['step']}, but its curves hold {counted} steps")
    settings["image_size"] = settings["image_size"] and tuple(settings["image_size"])
    return Record(Settings(**settings).with_paths(lambda stored: found_location(stored, base)), **fields)
