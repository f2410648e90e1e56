"""``staticgraph train``: from the options to the files."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import signal
import time
import zlib
from pathlib import Path

import staticgraph as sg
from staticgraph import distributed
from staticgraph.cli.folder import MODEL, REPORT, STATE, RunFolder, is_among, models_in
from staticgraph.cli.models import BUILT_IN, make_classifier
from staticgraph.cli.record import Record, Settings, damaged, read_record
from staticgraph.cli.report import report
from staticgraph.cli.trainer import Trainer, deferred_signals
from staticgraph.data import Dataset, load
from staticgraph.errors import ArgumentError, FormatError
from staticgraph.reports.text import format_bytes, format_shape, printable

DIGITS_TITLE = "handwritten digits (Alpaydin and Kaynak, CC BY 4.0)"
MOST_NAMES_SHOWN = 50


def _say(text: str) -> None:
    if distributed.rank() == 0:
        print(printable(text), flush=True)


def _settings(args: argparse.Namespace, base: Settings) -> Settings:
    names = (field.name for field in dataclasses.fields(Settings))
    given = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    if "data" in given:
        given["data"] = os.path.abspath(args.data)
    if args.model is not None and args.model not in BUILT_IN:
        given["model"] = os.path.abspath(os.path.expanduser(args.model))
    return dataclasses.replace(base, **given)


def _model_checksum(model: str) -> int:
    return zlib.crc32(model.encode() if model in BUILT_IN else Path(model).read_bytes())


def _find_model(args: argparse.Namespace, named: str, earlier: Record | None) -> str:
    """The model that the run starts from. In the run's own folder, a trained one has since taken its place."""
    if named in BUILT_IN:
        return named
    own = models_in(args.out)
    if earlier is not None and (named == earlier.settings.model or is_among(named, own)):
        for model in (named, *map(str, own)):
            if os.path.isfile(model) and _model_checksum(model) == earlier.model_checksum:
                return model
    if os.path.isfile(named):
        return named
    if args.model is None:
        raise FormatError(f"{args.out / STATE}: this run's model {named} is not there; give its new path with --model")
    raise FormatError(f"{args.model}: no such file; --model takes an ONNX file, or {', '.join(BUILT_IN)}")


def _new_record(settings: Settings, data: Dataset, model: str) -> Record:
    if data.y_train.min() == data.y_train.max():
        raise FormatError(f"{settings.data}: every training label is {data.y_train[0]}, expected two classes or more")
    settings = dataclasses.replace(settings, batch_size=min(settings.batch_size, len(data.x_train)))
    if settings.batch_size < distributed.size():
        raise ArgumentError(f"got batches of {settings.batch_size} for {distributed.size()} ranks; raise --batch-size")
    checksum = zlib.crc32(repr([array.shape for array in data]).encode())
    for array in data:
        checksum = zlib.crc32(array.data, checksum)
    return Record(settings, checksum, _model_checksum(model))


def _continued(old: Record, new: Record, path: Path) -> Record:
    """A resumed run may change its length, its rate and where its files lie, but not what they hold."""
    if old.data_checksum != new.data_checksum:
        raise FormatError(f"{path}: this run was trained on other data than {new.settings.data or 'the digits'} holds")
    if old.model_checksum != new.model_checksum:
        changed = "has changed since" if old.settings.model == new.settings.model else f"is not {new.settings.model}"
        raise FormatError(f"{path}: this run trains the model {old.settings.model}, which {changed}")
    for name in ("batch_size", "seed", "scaling"):
        if (was := getattr(old.settings, name)) != (now := getattr(new.settings, name)):
            raise ArgumentError(f"{path}: this run has --{name.replace('_', '-')} {was}, so it cannot go on with {now}")
    return dataclasses.replace(old, settings=new.settings)


def _finish(trainer: Trainer, folder: RunFolder, profile: sg.Profile, title: str, note: str) -> dict[str, float]:
    loss, accuracy, guesses = trainer.test()
    speed = trainer.images_seen / trainer.busy_seconds if trainer.images_seen else 0.0
    figures = {
        "test accuracy": f"{accuracy:.2%}",
        "test loss": f"{loss:.4f}",
        "epochs": str(trainer.settings.epochs),
        **({"images a second": f"{speed:,.0f}"} if speed else {}),
        "peak memory of a step": format_bytes(profile.plan.peak_bytes),
        "backend": trainer.step.backend,
    }
    with folder.writing() as staging:
        sg.export_onnx(trainer.model, staging / MODEL)
        text = report(title, note, figures, trainer.record, trainer.data.y_test, guesses, profile)
        (staging / REPORT).write_text(text, encoding="utf-8")
    return {"test_accuracy": accuracy, "test_loss": loss, "images_per_second": round(speed, 1)}


def run(args: argparse.Namespace) -> int:
    started, checkpoint, leads = time.monotonic(), args.out / STATE, distributed.rank() == 0
    earlier = read_record(checkpoint) if args.resume else None
    settings = _settings(args, Settings() if earlier is None else earlier.settings)
    model = _find_model(args, settings.model, earlier)
    data = load(settings.data, channels=settings.channels, keep_bytes=True)
    record = _new_record(settings, data, model)
    classifier = make_classifier(data, dataclasses.replace(record.settings, model=model), args.backend)
    record.settings = settings = dataclasses.replace(record.settings, scaling=classifier.scaling)
    if earlier is not None:
        record = _continued(earlier, record, checkpoint)
    trainer = Trainer(classifier, data, record, args.backend)
    if len(record.testing) != record.step // trainer.steps_in_epoch:
        raise damaged(checkpoint, f"{record.step} steps in batches of {settings.batch_size} do not match its epochs")
    if record.step > settings.epochs * trainer.steps_in_epoch:
        done = record.step / trainer.steps_in_epoch
        raise ArgumentError(f"{checkpoint}: this run has done {done:.4g} epochs; --epochs counts them in all")
    if earlier is not None:
        trainer.step.load_state(checkpoint)
    folder = RunFolder(args.out, earlier is not None, None if model in BUILT_IN else Path(model)) if leads else None

    weights = sum(parameter.count for parameter in trainer.optimizer.params)
    title = f"{Path(settings.model).name} on {DIGITS_TITLE if settings.data is None else Path(settings.data).name}"
    note = (
        f"{len(data.x_train):,} training and {len(data.x_test):,} test images of "
        f"{format_shape(data.x_train.shape[1:])}, {data.classes} classes, {weights:,} weights, "
        f"scaling {settings.scaling}, batches of {settings.batch_size}"
    )
    if data.class_names is not None:
        listed = ", ".join(f"{label} {name}" for label, name in enumerate(data.class_names[:MOST_NAMES_SHOWN]))
        note += f"; classes in sorted order: {listed}{', ...' if data.classes > MOST_NAMES_SHOWN else ''}"
    _say(title)
    _say(note)
    profile = trainer.warm_up()
    ranks = f", {distributed.size()} ranks" if distributed.size() > 1 else ""
    peak = format_bytes(profile.plan.peak_bytes)
    _say(f"{trainer.step.backend} backend, {len(profile.kernels)} kernels, peak memory {peak}{ranks}")
    if earlier is not None:
        _say(f"resuming after step {record.step}")

    with deferred_signals() as signals:
        if not trainer.train(folder, signals):
            _say(f"stopped after step {record.step} and saved {checkpoint}; add --resume to continue")
            return 128 + (signals[0] if signals else signal.SIGINT)
    if folder is None:
        return 0
    results = _finish(trainer, folder, profile, title, note)
    seconds = time.monotonic() - started
    _say(f"test accuracy {results['test_accuracy']:.4f} after {seconds:.1f} s")
    _say(f"wrote {MODEL}, {STATE} and {REPORT} to {args.out}")
    if args.json:
        facts = {"backend": trainer.step.backend, "seconds": round(seconds, 3), "peak_bytes": profile.plan.peak_bytes}
        _say(json.dumps(results | facts | {"epochs": settings.epochs, "ranks": distributed.size()}))
    return 0
