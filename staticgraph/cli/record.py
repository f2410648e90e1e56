"""What a run stores beside its state, and the folder that it writes to."""

from __future__ import annotations

import dataclasses
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from staticgraph import checkpoint
from staticgraph.errors import FormatError
from staticgraph.runtime.function import Function

MODEL, STATE, REPORT = "model.onnx", "state.safetensors", "report.html"
RECORD_KEY, RECORD_VERSION = "train", 1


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


@dataclass
class Record:
    """With the state, all that the rest of a run depends on. It holds no time, so equal runs store equal files."""

    settings: Settings
    data_checksum: int
    model_checksum: int
    step: int = 0
    # Rows of [last step, steps, summed loss, summed accuracy], a few for each epoch.
    training: list[list[float]] = field(default_factory=list)
    # A row of [loss, accuracy] after each epoch.
    testing: list[list[float]] = field(default_factory=list)


def read_record(path: Path) -> Record:
    if not path.exists():
        raise FormatError(f"{path}: no such file, so there is no run to resume; leave out --resume to start one")
    metadata = checkpoint.read(path).metadata
    try:
        fields = json.loads(metadata[RECORD_KEY])
        if (version := fields.pop("version")) == RECORD_VERSION:
            return Record(Settings(**fields.pop("settings")), **fields)
    except (KeyError, ValueError, TypeError, AttributeError):
        raise FormatError(f"{path}: this checkpoint was not written by `staticgraph train`") from None
    raise FormatError(f"{path}: got a run of version {version!r}, expected {RECORD_VERSION}; upgrade staticgraph")


class RunFolder:
    """Files appear in it whole. An earlier run stays until this one has saved, and then moves to ``previous/``."""

    def __init__(self, path: Path, resumed: bool) -> None:
        self.path, self._holds_this_run = path, resumed
        with self._staging():  # Find out now, not after the first epoch, whether it can be written.
            pass

    @contextmanager
    def _staging(self) -> Iterator[Path]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.path, prefix=".writing-") as staging:
                yield Path(staging)
        except OSError as error:
            cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror or error
            raise FormatError(f"{self.path}: cannot write there: {cause}") from None

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """A folder whose files move into this one if the block succeeds."""
        with self._staging() as staging:
            yield staging
            if not self._holds_this_run:
                self._set_earlier_run_aside()
            for file in sorted(staging.iterdir()):
                os.replace(file, self.path / file.name)

    def _set_earlier_run_aside(self) -> None:
        for file in (self.path / name for name in (MODEL, f"{MODEL}.data", REPORT, STATE)):
            if file.exists():
                (self.path / "previous").mkdir(exist_ok=True)
                os.replace(file, self.path / "previous" / file.name)
        self._holds_this_run = True

    def save(self, step: Function, record: Record) -> None:
        metadata = {RECORD_KEY: json.dumps({"version": RECORD_VERSION, **dataclasses.asdict(record)})}
        with self.writing() as staging:
            step.save_state(staging / STATE, metadata)
