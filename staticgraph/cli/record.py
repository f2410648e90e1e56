"""What a run stores beside its state."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, Field, StrictBool, StrictStr

from staticgraph import FormatError
from staticgraph.cli.limits import LARGEST_SIDE
from staticgraph.cli.locations import found_location, stored_location
from staticgraph.cli.schema import NO_OTHER_FIELDS, Count, Finite, Whole, parse

RECORD_KEY, RECORD_VERSION = "train", 3
NETWORKS = ("cnn", "resnet", "mlp")  # Any other model is a file.
Scaling = Literal["standard", "unit", "none"]
Channels = Literal["first", "last"]
Augmentation = Literal["both", "flips", "shifts"]
SCALINGS, CHANNELS, AUGMENTATIONS = map(get_args, (Scaling, Channels, Augmentation))


def _name(text: str) -> str:
    """pydantic's own rules for text would refuse a path that is not UTF-8."""
    if not text or "\0" in text:
        raise ValueError("expected a name or a path")
    return text


Name = Annotated[StrictStr, AfterValidator(_name)]
Side = Annotated[int, Field(strict=True, ge=1, le=LARGEST_SIDE)]


@dataclass(frozen=True)
class Settings:
    """The options of ``staticgraph train`` that a resumed run remembers."""

    __pydantic_config__ = NO_OTHER_FIELDS

    data: Name | None
    channels: Channels | None
    model: Name
    scaling: Scaling | None
    epochs: Count
    batch_size: Count
    lr: Annotated[Finite, Field(gt=0)]
    seed: Whole
    # Those that a stored run may lack have a default.
    image_size: tuple[Side, Side] | None = None
    validation: Annotated[Finite, Field(gt=0, lt=1)] | None = None
    patience: Count | None = None
    augment: Augmentation | None = None
    freeze: StrictBool = False
    skip_bad_files: StrictBool = False
    splits_by_position: StrictBool = False  # No option sets it. Runs of versions 1 and 2 keep the split that they had.

    def with_paths(self, change: Callable[[str], str]) -> Self:
        model = self.model if self.model in NETWORKS else change(self.model)
        return dataclasses.replace(self, data=self.data and change(self.data), model=model)


USUAL = Settings(data=None, channels=None, model="cnn", scaling=None, epochs=10, batch_size=64, lr=0.005, seed=0)


@dataclass
class Record:
    """With the state, all that the rest of a run depends on. It holds no time, so equal runs store equal files."""

    __pydantic_config__ = NO_OTHER_FIELDS

    settings: Settings
    data_checksum: Whole
    model_checksum: Whole
    step: Whole = 0
    # Rows of (last step, steps, summed loss, summed accuracy), a few for each epoch.
    training: list[tuple[Count, Count, Finite, Finite]] = field(default_factory=list)
    # A row of (loss, accuracy) after each epoch: on the validation set if there is one, and else on the test set.
    testing: list[tuple[Finite, Finite]] = field(default_factory=list)
    validating: list[tuple[Finite, Finite]] = field(default_factory=list)
    new_last_layer: StrictBool = False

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


def damaged(path: Path, cause: str) -> FormatError:
    return FormatError(f"{path}: the record of this run is damaged ({cause}); leave out --resume to start a new one")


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
    if (version := fields.pop("version")) not in range(1, RECORD_VERSION + 1):
        raise FormatError(
            f"{path}: got a run of version {version!r}, expected 1 to {RECORD_VERSION}; upgrade staticgraph"
        )
    try:
        record = parse(Record, fields)
    except ValueError as error:
        raise damaged(path, str(error)) from None
    if record.settings.scaling is None:
        raise damaged(path, "it has no scaling")
    counted = sum(steps for _, steps, _, _ in record.training)
    if counted != record.step or not counted:
        raise damaged(path, f"step is {record.step}, but its curves hold {counted} steps")
    if version < 3:
        record.settings = dataclasses.replace(record.settings, splits_by_position=True)
    record.settings = record.settings.with_paths(lambda stored: found_location(stored, base))
    return record
