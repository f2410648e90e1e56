"""``staticgraph train`` trains an image classifier with Adam and softmax cross entropy.

**The schedule.** In each epoch the rate climbs for a quarter of the steps and then falls to zero. Its top in epoch
``e``, counted from 0, is ``lr / sqrt(1 + e / 4)``. Each epoch has its own order, and leaves out the images that do not
fill a last batch. The same options, machine and thread count give the same bits.

**Models.** ``cnn`` has at least three stages of 3x3 convolution, batch normalization and ReLU, from 16 channels
doubling up to 128, and max pooling halves the image until its longer side is at most 4. ``resnet`` is the same from 32
channels, with a residual block after each stage. ``mlp`` has two hidden layers of 256 units. Each ends in dropout and a
linear layer. ``--image-size`` may be up to 4096.

**Scaling.** ``standard`` brings each channel to mean 0 and deviation 1, and ``unit`` divides by the largest magnitude.
For an ONNX model the command tries all three scalings on 256 training images. It takes the one with the lowest loss or,
for a new last layer, the one whose features separate the classes best. Without a clear winner it takes ``standard``, or
``none`` for a model that it wrote itself.

**Fine-tuning.** An ONNX model needs one float input, as ``(n, c, h, w)``, ``(n, h, w, c)``, ``(n, h, w)`` or flat, with
a batch size that is free or 1. Its first output needs a score for each class, and may end in a softmax. A new last
layer replaces the last matrix product or convolution and all that follows it. It learns at ``--lr``, while each older
array moves by at most about 0.5% of its root mean square in a step. Batch normalization keeps its stored statistics
under a new last layer, with ``--freeze``, and in a model that takes only one image at a time. Arrays that may be fixed
tables are not trained. A run that fine-tunes a model of its own folder keeps a copy in ``model.onnx.initial/``, which
``--resume`` reads.

**Resuming.** The checkpoint is written after each epoch, once a minute within a long one, and on Ctrl-C or SIGTERM,
which end the command with status 130 or 143. It holds both the best and the last weights. A resumed run remembers its
options, except ``--backend`` and ``--precision``. You may change those, ``--epochs``, ``--lr``, ``--patience`` and the
number of ranks; other changes are refused. The checkpoint finds the data and the model by their paths from the run or
from ``~``, and asks for ``--data`` or ``--model`` if they have moved. A loss that is not finite ends the run, and
leaves the last checkpoint as it was. Under ``mpiexec``, rank 0 writes the files, and every rank must be able to read
``--out`` to resume.

**The JSON line** holds ``test_accuracy``, ``test_loss``, ``worst_class``, ``worst_class_accuracy``, ``out``,
``backend``, ``seconds`` (from reading the data to writing the files), ``images_per_second`` (of the training steps
alone), ``peak_bytes``, ``epochs`` and ``ranks``. With a validation set it also holds ``best_epoch``,
``validation_accuracy`` and ``validation_loss``.

**The model's metadata** has two entries of JSON. ``staticgraph.classes`` names each score's class, where the classes
have names. ``staticgraph.preprocessing`` holds ``version`` (1); the input's ``channels``, ``height`` and ``width``; the
``steps`` in words; ``black`` and ``white``, the input values of the darkest and the brightest pixel;
``scaling_in_graph``; and whether the ``scores`` are ``logits`` or ``probabilities``. For pictures, ``black`` and
``white`` are 0 and 255. For arrays they are 0 and whichever of 1, 255 and 65,535 the training images nearly reach, and
otherwise the least and the greatest value.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import math
import os
import signal
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import staticgraph as sg
from staticgraph import ArgumentError, FormatError, distributed
from staticgraph.cli.description import Description, as_metadata, value_range
from staticgraph.cli.folder import MODEL, REPORT, STATE, RunFolder, base_of, is_among, models_in
from staticgraph.cli.imported import Imported
from staticgraph.cli.last_layer import WithNewLayer
from staticgraph.cli.mistakes import worst_class
from staticgraph.cli.models import BUILT_IN, make_classifier
from staticgraph.cli.record import USUAL, Record, Settings, damaged, read_record
from staticgraph.cli.report import report
from staticgraph.cli.trainer import Trainer, deferred_signals
from staticgraph.data import Dataset, load
from staticgraph.files.text import format_bytes, format_shape, printable, shortened
from staticgraph.files.writing import replace_file

DIGITS_TITLE = "handwritten digits (Alpaydin and Kaynak, CC BY 4.0)"
MOST_NAMES_SHOWN = 50
# The most that pictures get by default: for a built-in network, and for an imported model that takes any size.
BUILT_IN_SIDE, PRETRAINED_SIDE = 64, 224
FIXED_SETTINGS = ("seed", "scaling", "image_size", "validation", "augment", "freeze")


def _say(text: str) -> None:
    if distributed.rank() == 0:
        print(printable(text), flush=True)


def _settings(args: argparse.Namespace, base: Settings) -> Settings:
    names = (field.name for field in dataclasses.fields(Settings))
    given = {name: getattr(args, name) for name in names if getattr(args, name, None) is not None}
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


def _load(settings: Settings, imported: Imported | None) -> Dataset:
    """Pictures are decoded as an imported model wants them."""
    colour, picture_size = (None, None) if imported is None else imported.wanted_pictures()
    data = load(
        settings.data,
        channels=settings.channels,
        keep_bytes=True,
        image_size=settings.image_size,
        colour=colour,
        validation=settings.validation,
        seed=settings.seed,
        skip_bad_files=settings.skip_bad_files,
        picture_size=picture_size,
        longest_side=BUILT_IN_SIDE if imported is None else PRETRAINED_SIDE,
        split_by_position=settings.splits_by_position,
    )
    if settings.patience is not None and data.x_val is None:
        raise ArgumentError("--patience needs a validation set to go by; add --validation 0.1, or a val folder")
    return data


def _new_record(settings: Settings, data: Dataset, model: str) -> Record:
    if data.y_train.min() == data.y_train.max():
        only = data.y_train[0] if data.class_names is None else data.class_names[data.y_train[0]]
        raise FormatError(f"{settings.data}: every training label is {only}, expected two classes or more")
    settings = dataclasses.replace(settings, batch_size=min(settings.batch_size, len(data.x_train)))
    if settings.batch_size < distributed.size():
        raise ArgumentError(f"got batches of {settings.batch_size} for {distributed.size()} ranks; raise --batch-size")
    arrays = [
        x for x in (data.x_train, data.y_train, data.x_test, data.y_test, data.x_val, data.y_val) if x is not None
    ]
    checksum = zlib.crc32(repr([array.shape for array in arrays]).encode())
    for array in arrays:
        checksum = zlib.crc32(array.data, checksum)
    return Record(settings, checksum, _model_checksum(model))


def _option(name: str, value: object) -> str:
    flag = f"--{name.replace('_', '-')}"
    if value is None or value is False:
        return f"no {flag}"
    return flag if value is True else f"{flag} {format_shape(value) if isinstance(value, tuple) else value}"


def _check_unchanged(old: Settings, new: Settings, names: Sequence[str], path: Path) -> None:
    for name in names:
        if (was := getattr(old, name)) != (now := getattr(new, name)):
            raise ArgumentError(
                f"{path}: this run has {_option(name, was)}, so it cannot go on with {_option(name, now)}"
            )


def _continued(old: Record, new: Record, path: Path) -> Record:
    """A resumed run may change its length, its rate and where its files lie, but not what they hold."""
    if old.data_checksum != new.data_checksum:
        raise FormatError(f"{path}: this run was trained on other data than {new.settings.data or 'the digits'} holds")
    if old.model_checksum != new.model_checksum:
        changed = "has changed since" if old.settings.model == new.settings.model else f"is not {new.settings.model}"
        raise FormatError(f"{path}: this run trains the model {old.settings.model}, which {changed}")
    _check_unchanged(old.settings, new.settings, ["batch_size"], path)
    return dataclasses.replace(old, settings=new.settings)


def _prepare(args: argparse.Namespace, earlier: Record | None, settings: Settings, model: str) -> Trainer:
    """What cannot be trained or continued is refused here, before any file is written."""
    checkpoint = args.out / STATE
    if earlier is not None:
        _check_unchanged(earlier.settings, settings, FIXED_SETTINGS, checkpoint)
    if settings.freeze and model in BUILT_IN:
        raise ArgumentError(f"--freeze keeps trained weights, and {model} has none; give an ONNX file with --model")
    imported = None if model in BUILT_IN else Imported(Path(model), any_size=settings.image_size is not None)
    if args.data is None and settings.data is not None and not os.path.exists(settings.data):
        raise FormatError(f"{checkpoint}: this run's data {settings.data} is not there; give its new path with --data")
    data = _load(settings, imported)
    record = _new_record(settings, data, model)
    if earlier is not None:
        record = _continued(earlier, record, checkpoint)
    new_layer = None if earlier is None else earlier.new_last_layer
    classifier = make_classifier(
        imported, data, dataclasses.replace(record.settings, model=model), args.backend, new_layer
    )
    record.settings = settings = dataclasses.replace(record.settings, scaling=classifier.scaling)
    record.new_last_layer = isinstance(classifier.network, WithNewLayer)
    trainer = Trainer(classifier, data, record, backend=args.backend, precision=args.precision)
    scored = record.testing if data.x_val is None else record.validating
    if not len(scored) == record.epochs_done == record.step // trainer.steps_in_epoch:
        raise damaged(checkpoint, f"{record.step} steps in batches of {settings.batch_size} do not match its epochs")
    if record.step > settings.epochs * trainer.steps_in_epoch:
        done = record.step / trainer.steps_in_epoch
        raise ArgumentError(f"{checkpoint}: this run has done {done:.4g} epochs; --epochs counts them in all")
    return trainer


def _note(trainer: Trainer) -> str:
    data, settings = trainer.data, trainer.settings
    validation = "" if data.x_val is None else f", {len(data.x_val):,} validation"
    weights = sum(math.prod(parameter.dims) for parameter in trainer.optimizer.params)
    facts = [
        f"{len(data.x_train):,} training{validation} and {len(data.x_test):,} test images of "
        + format_shape(data.x_train.shape[1:]),
        f"{data.classes} classes",
        *(["a new last layer"] if trainer.record.new_last_layer else []),
        f"{weights:,} weights{' that are not frozen' * settings.freeze}",
        f"scaling {settings.scaling}",
        *([f"random {settings.augment.replace('both', 'flips and shifts')}"] if settings.augment else []),
        f"batches of {settings.batch_size}",
    ]
    note = ", ".join(facts)
    if data.class_names is not None:
        listed = ", ".join(f"{label} {name}" for label, name in enumerate(data.class_names[:MOST_NAMES_SHOWN]))
        note += f"; classes in sorted order: {listed}{', ...' if data.classes > MOST_NAMES_SHOWN else ''}"
    return note


def _export(trainer: Trainer, path: Path) -> None:
    data, classifier = trainer.data, trainer.classifier
    description = Description(data.class_names, *value_range(data), classifier.gives_probabilities)
    sg.export_onnx(trainer.model, path, metadata=as_metadata(description, data.x_train.shape[1:], classifier.scaling))


def _finish(trainer: Trainer, folder: RunFolder, profile: sg.Profile, title: str, note: str) -> dict[str, Any]:
    record, verdict = trainer.record, trainer.conclude()
    speed = trainer.images_seen / trainer.busy_seconds if trainer.images_seen else 0.0
    results: dict[str, Any] = {
        "test_accuracy": verdict.accuracy,
        "test_loss": verdict.loss,
        "images_per_second": round(speed, 1),
    }
    figures = {"test accuracy": f"{verdict.accuracy:.2%}", "test loss": f"{verdict.loss:.4f}"}
    worst, right, total = worst_class(trainer.data, verdict)
    results |= {"worst_class": worst, "worst_class_accuracy": right / total}
    figures["worst class"] = f"{shortened(str(worst), 30)}, {right / total:.1%}"
    if record.best_epoch is not None:
        loss, accuracy = record.validating[record.best_epoch - 1]
        results |= {"best_epoch": record.best_epoch, "validation_accuracy": accuracy, "validation_loss": loss}
        figures |= {"validation accuracy": f"{accuracy:.2%}", "best epoch": str(record.best_epoch)}
        if record.epochs_done < trainer.settings.epochs:
            _say(f"stopped early: {record.epochs_done - record.best_epoch} epochs brought no better validation score")
        _say(f"keeping epoch {record.best_epoch}, with validation accuracy {accuracy:.4f}")
    figures |= {
        "epochs": str(record.epochs_done),
        **({"images a second": f"{speed:,.0f}"} if speed else {}),
        "peak memory of a step": format_bytes(profile.plan.peak_bytes),
        "backend": trainer.step.backend,
    }
    with folder.writing() as staging:
        _export(trainer, staging / MODEL)
        page = report(title, note, figures, record, trainer.data, verdict, profile)
        replace_file(staging / REPORT, page)
    _say(f"worst class: {worst}, with {right:,} of {total:,} test images right")
    return results


def _start(args: argparse.Namespace, folder: RunFolder) -> Trainer:
    """A trainer at the run's last step."""
    stored = folder.resume() if args.resume else None
    earlier = None if stored is None else read_record(args.out / STATE, stored.metadata, base_of(args.out))
    settings = _settings(args, USUAL if earlier is None else earlier.settings)
    model = _find_model(args, settings.model, earlier)
    trainer = _prepare(args, earlier, settings, model)
    if stored is not None:
        trainer.load(stored)
    if distributed.rank() == 0:
        folder.prepare(None if model in BUILT_IN else Path(model))
    return trainer


def run(args: argparse.Namespace) -> int:
    started, leads, folder = time.monotonic(), distributed.rank() == 0, RunFolder(args.out)
    trainer = _start(args, folder)
    settings = trainer.settings

    title = f"{Path(settings.model).name} on {DIGITS_TITLE if settings.data is None else Path(settings.data).name}"
    record, note = trainer.record, _note(trainer)
    _say(title)
    _say(note)
    if others := trainer.data.passed_over:
        _say(
            f"passed over files that are not pictures: {os.path.basename(others[0])}"
            + f" and {len(others) - 1:,} more" * (len(others) > 1)
        )
    profile = trainer.warm_up()
    ranks = f", {distributed.size()} ranks" if distributed.size() > 1 else ""
    peak = format_bytes(profile.plan.peak_bytes)
    _say(f"{trainer.step.backend} backend, {len(profile.kernels)} kernels, peak memory {peak}{ranks}")
    if args.resume:
        _say(f"resuming after step {record.step}")

    with deferred_signals() as signals:
        if not trainer.train(folder if leads else None, signals):
            options = "--resume" if folder.place == args.out else f"--resume --out {folder.place}"
            _say(f"stopped after step {record.step} and saved {folder.place / STATE}; add {options} to continue")
            return 128 + (signals[0] if signals else signal.SIGINT)
    if not leads:
        return 0
    results = _finish(trainer, folder, profile, title, note)
    seconds = time.monotonic() - started
    _say(f"test accuracy {results['test_accuracy']:.4f} after {seconds:.1f} s")
    _say(f"wrote {MODEL}, {STATE} and {REPORT} to {folder.place}")
    if args.json:
        facts = {"backend": trainer.step.backend, "seconds": round(seconds, 3), "peak_bytes": profile.plan.peak_bytes}
        facts |= {"epochs": record.epochs_done, "ranks": distributed.size(), "out": str(folder.place)}
        _say(json.dumps(results | facts))
    return 0
