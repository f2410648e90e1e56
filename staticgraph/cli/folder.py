"""The folder that a run writes to.

The newest run lies in the folder itself, the one before it in ``previous/``, and older ones in ``earlier/N/``. A run
that is still going may be moved like any other. It recognizes its checkpoint, and goes on where that now lies.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import filelock
import onnx

import staticgraph as sg
from staticgraph import FormatError
from staticgraph.cli.record import Record, encode_record
from staticgraph.files.writing import move_over, unused

MODEL, STATE, REPORT = "model.onnx", "state.safetensors", "report.html"
PREVIOUS, EARLIER = "previous", "earlier"
INITIAL = f"{MODEL}.initial"  # A folder, since a model names its external data by a relative path.
RUN_FILES = (MODEL, f"{MODEL}.data", REPORT, INITIAL, STATE)
LOCK, SECONDS_TO_WAIT = ".moving", 60  # It is held only while files are renamed.

Identity = tuple[int, int, int]


def runs_in(folder: Path) -> list[Path]:
    return [folder, folder / PREVIOUS, *sorted((folder / EARLIER).glob("[0-9]*"))]


def base_of(run: Path) -> Path:
    """What a checkpoint's paths start from: the folder around the one where the run began, so that it may be moved."""
    run = Path(os.path.abspath(run))
    while run.name == PREVIOUS or (run.parent.name == EARLIER and run.name.isdecimal()):
        run = run.parent if run.name == PREVIOUS else run.parent.parent
    return run.parent


def models_in(folder: Path) -> list[Path]:
    """The models that runs in this folder move or replace."""
    return [run / part / MODEL for run in runs_in(folder) for part in (INITIAL, "")]


def is_among(file: str | Path, others: list[Path]) -> bool:
    return os.path.realpath(file) in map(os.path.realpath, others)


def _identity(file: Path) -> Identity | None:
    """What a rename keeps, and any write changes."""
    with contextlib.suppress(OSError):
        status = file.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


def _files_of_model(source: Path) -> dict[str, bytes]:
    """With its external data."""
    files = {MODEL: source.read_bytes()}
    weights = onnx.ModelProto.FromString(files[MODEL]).graph.initializer
    for name in {entry.value for weight in weights for entry in weight.external_data if entry.key == "location"}:
        if not os.path.isabs(name) and os.pardir not in Path(name).parts:
            files[name] = (source.parent / name).read_bytes()
    return files


def _run_files(folder: Path) -> list[Path]:
    return [folder / name for name in RUN_FILES if os.path.lexists(folder / name)]


def _move(files: list[Path], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for file in files:
        file.rename(folder / file.name)


class RunFolder:
    """Files appear in it whole. An earlier run stays until this one has saved, and is then moved but never deleted."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.place = path  # Where this run's files were last written.
        self._checkpoint: Identity | None = None
        self._initial: dict[str, bytes] = {}

    def resume(self) -> sg.Checkpoint:
        """The checkpoint in the folder, which this run will replace with its own."""
        file = self.path / STATE
        if (identity := _identity(file)) is None:
            raise FormatError(f"{file}: no such file, so there is no run to resume; leave out --resume to start one")
        stored = sg.read_checkpoint(file)
        self._checkpoint = identity if _identity(file) == identity else None
        return stored

    def prepare(self, model: Path | None) -> None:
        """Resuming needs the ``model`` that the run started from, so a copy is kept of one that runs here move."""
        has_copy = self._checkpoint is not None and (self.path / INITIAL).exists()
        if model and is_among(model, models_in(self.path)) and not has_copy:
            self._initial = _files_of_model(model)
        with self._staging():  # Find out now, not after the first epoch, whether it can be written.
            pass

    @contextmanager
    def _staging(self) -> Iterator[Path]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.path, prefix=".writing-") as staging:
                yield Path(staging)
        except filelock.Timeout:
            raise FormatError(f"{self.path / LOCK}: another run holds this lock; if none is going, remove it") from None
        except OSError as error:
            cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror or error
            raise FormatError(f"{self.path}: cannot write there: {cause}") from None

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """A folder whose files join those of this run if the block succeeds."""
        with self._staging() as staging:
            yield staging
            for name, content in self._initial.items():
                (staging / INITIAL / name).parent.mkdir(parents=True, exist_ok=True)
                (staging / INITIAL / name).write_bytes(content)
            with filelock.SoftFileLock(self.path / LOCK, timeout=SECONDS_TO_WAIT):
                self.place = self._own_place() or self._make_room()
                for file in sorted(staging.iterdir()):
                    move_over(file, self.place / file.name)
                self._checkpoint = _identity(self.place / STATE)
            self._initial = {}

    def _own_place(self) -> Path | None:
        if self._checkpoint is None:
            return None
        return next((run for run in runs_in(self.path) if _identity(run / STATE) == self._checkpoint), None)

    def _make_room(self) -> Path:
        if newest := _run_files(self.path):
            if previous := _run_files(self.path / PREVIOUS):
                _move(previous, unused(self.path / EARLIER, "#"))
            _move(newest, self.path / PREVIOUS)
        return self.path

    def save(self, step: sg.Function, extra: Mapping[str, sg.Variable], record: Record) -> None:
        with self.writing() as staging:
            step.save_state(staging / STATE, encode_record(record, base_of(self.path)), extra=extra)
