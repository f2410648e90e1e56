"""The folder that a run writes to."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import onnx

from staticgraph.cli.record import Record, encode_record
from staticgraph.errors import FormatError
from staticgraph.runtime.state import Variable, save_variables

MODEL, STATE, REPORT, PREVIOUS = "model.onnx", "state.safetensors", "report.html", "previous"
INITIAL = f"{MODEL}.initial"  # A folder, since a model names its external data by a relative path.
RUN_FILES = (MODEL, f"{MODEL}.data", REPORT, INITIAL, STATE)


def models_in(folder: Path) -> list[Path]:
    """The models that runs in this folder move or replace."""
    return [run / part / MODEL for run in (folder, folder / PREVIOUS) for part in (INITIAL, "")]


def is_among(file: str | Path, others: list[Path]) -> bool:
    return os.path.realpath(file) in map(os.path.realpath, others)


def _copy_model(source: Path, folder: Path) -> None:
    """With its external data."""
    folder.mkdir()
    shutil.copyfile(source, folder / MODEL)
    weights = onnx.load(source, format="protobuf", load_external_data=False).graph.initializer
    for name in {entry.value for weight in weights for entry in weight.external_data if entry.key == "location"}:
        if (target := (folder / name).resolve()).is_relative_to(folder.resolve()):
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source.parent / name, target)


def _remove(path: Path) -> None:
    if path.name == INITIAL and path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


class RunFolder:
    """Files appear in it whole. An earlier run stays until this one has saved, and then moves to ``previous/``."""

    def __init__(self, path: Path, resumed: bool, model: Path | None = None) -> None:
        """Resuming needs the ``model`` that the run started from, so a copy is kept of one that would be replaced."""
        self.path, self._holds_this_run = path, resumed
        has_copy = resumed and (path / INITIAL).exists()
        self._model_to_keep = model if model and is_among(model, models_in(path)) and not has_copy else None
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
            if self._model_to_keep is not None:
                _copy_model(self._model_to_keep, staging / INITIAL)
            if not self._holds_this_run:
                self._set_earlier_run_aside()
            for file in sorted(staging.iterdir()):
                os.replace(file, self.path / file.name)
            self._holds_this_run, self._model_to_keep = True, None

    def _set_earlier_run_aside(self) -> None:
        if earlier := [name for name in RUN_FILES if (self.path / name).exists()]:
            (self.path / PREVIOUS).mkdir(exist_ok=True)
            for name in RUN_FILES:
                _remove(self.path / PREVIOUS / name)
            for name in earlier:
                os.replace(self.path / name, self.path / PREVIOUS / name)

    def save(self, state: Mapping[str, Variable], record: Record) -> None:
        with self.writing() as staging:
            save_variables(staging / STATE, state, encode_record(record))
