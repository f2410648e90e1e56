"""The compiled functions of a run, and its loop."""

from __future__ import annotations

import itertools
import math
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
from tqdm import tqdm

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import NumericsError, Variable, distributed, optim
from staticgraph.cli.arrays import Array, in_batches, on_host
from staticgraph.cli.augment import augmented
from staticgraph.cli.folder import RunFolder
from staticgraph.cli.mistakes import Verdict
from staticgraph.cli.models import Classifier
from staticgraph.cli.record import Record
from staticgraph.data import Dataset, batches

BEST = "best_epoch/"  # Before the names of its copies in the checkpoint.
GROUP_RATE = "adam.lr."  # Before the number of a weight that has a rate of its own.
SECONDS_BETWEEN_SAVES = 60
POINTS_IN_AN_EPOCH = 10  # Of the training curves.
BAR = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collect Ctrl-C and SIGTERM in a list, so that the loop stops between two steps."""
    received: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda caught, _: received.append(caught)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _bar(done: int, total: int, hidden: bool) -> tqdm[NoReturn]:
    if sys.stderr.isatty():
        return tqdm(total=total, initial=done, bar_format=BAR, disable=hidden, dynamic_ncols=True)
    # A log keeps every redrawn bar, so it gets fewer. And mpiexec.gforker fails on output that is not ASCII.
    return tqdm(total=total, initial=done, bar_format=BAR, disable=hidden, mininterval=2, ascii=True)


def _assign(targets: dict[str, Variable], sources: dict[str, Variable]) -> None:
    for name, target in targets.items():
        target.value = sources[name].value


class Trainer:
    """Every batch has one size, in training and in testing, so each function is compiled once."""

    def __init__(self, classifier: Classifier, data: Dataset, record: Record, **options: Any) -> None:
        self.classifier, self.data, self.record, self.settings = classifier, data, record, record.settings
        self.steps_in_epoch = len(data.x_train) // self.settings.batch_size
        self.rows = distributed.shard(self.settings.batch_size)
        self.images_seen, self.busy_seconds = 0, 0.0
        self.latest: Verdict | None = None  # On the test set, if the last epoch has scored it.

        x, t = sg.input("x", ("batch", *data.x_train.shape[1:])), sg.input("t", ("batch",), "int32")
        stop = sg.input("stop", ())  # It is summed over the ranks, so that all stop after the same step.
        logits = classifier.logits(augmented(x, self.settings.augment) if self.settings.augment else x, train=True)
        # Each rank gives its share of the whole batch's mean, so that uneven shards weigh what they should.
        loss = F.sum(F.softmax_cross_entropy(logits, t, reduce="no")) / self.settings.batch_size
        accuracy = F.sum(F.cast(F.equal(F.argmax(logits, 1), t), "float32")) / self.settings.batch_size
        params = classifier.network.parameters()
        limits, lr = classifier.rate_limits(), self.settings.lr
        groups = [{"params": [each], "lr": min(lr, limits.get(each, lr))} for each in params]
        self.optimizer = optim.Adam(groups if limits else params, lr)  # The groups' rates follow lr in proportion.
        *grads, news = distributed.all_reduce([*sg.grad(loss, params), F.stack([loss, accuracy, stop])], op="sum")
        self.step = sg.compile([x, t, stop], news, updates=self.optimizer.apply(grads), **options)
        self.model = sg.compile([x], {"scores": classifier.scores(x)}, **options)
        logits = classifier.logits(x)
        outputs = F.softmax_cross_entropy(logits, t, reduce="no"), F.argmax(logits, 1), F.max(F.softmax(logits), 1)
        self.judge = sg.compile([x, t], outputs, **options)
        # A copy of what training changes in the model keeps its values of the best epoch.
        in_model = set() if data.x_val is None else set(self.model.state.values())
        self.changing = {
            f"{BEST}{name}": variable for name, variable in self.step.updated.items() if variable in in_model
        }
        self.best = {name: sg.state(variable.value) for name, variable in self.changing.items()}

    def load(self, stored: sg.Checkpoint) -> None:
        self.step.load_state(self._for_present_weights(stored), same_order=True, extra=self.best)

    def _for_present_weights(self, stored: sg.Checkpoint) -> sg.Checkpoint:
        """An earlier release may have trained a fixed table of an ONNX model, or two of its weights as one."""
        arrays = {name: x for name, x in stored.arrays.items() if name in self.best or not name.startswith(BEST)}
        for name, weight in self.changing.items():
            if (origin := getattr(weight, "origin_key", None)) is not None:
                source = name.removesuffix(getattr(weight, "key", "")) + origin
                arrays |= {name: arrays[source]} if source in arrays and name not in arrays else {}
        rates = {name: rate.value for name, rate in self.step.state.items() if name.startswith(GROUP_RATE)}
        if rates.keys() == {name for name in arrays if name.startswith(GROUP_RATE)}:
            return replace(stored, arrays=arrays)
        # Each step sets the rates anew, so the stored ones need no place.
        arrays = {name: x for name, x in arrays.items() if not name.startswith(GROUP_RATE)}
        serves = {name: service for name, service in stored.serves.items() if name in arrays}
        return replace(stored, arrays=arrays | rates, serves=serves)

    def _arguments(self, rows: Array, stop: bool = False) -> tuple[Array, Array, Array]:
        own = rows[self.rows]
        images = self.data.x_train[own].astype(np.float32, copy=False)
        return images, self.data.y_train[own], np.array(stop, np.float32)

    def warm_up(self) -> sg.Profile:
        """Compile both functions and time the step's kernels. A later Ctrl-C then finds no compiler to kill."""
        rows = np.arange(self.settings.batch_size)
        self.judge(self.data.x_train[rows].astype(np.float32), self.data.y_train[rows])
        return self.step.profile(*self._arguments(rows))

    def _score(self, images: Array, labels: Array) -> Verdict:
        batched = in_batches(np.arange(len(labels)), self.settings.batch_size)
        results = [self.judge(images[rows].astype(np.float32, copy=False), labels[rows]) for rows in batched]
        losses, guesses, confidences = (
            np.concatenate(list(map(on_host, part)))[: len(labels)] for part in zip(*results, strict=True)
        )
        return Verdict(float(losses.mean()), float(np.mean(guesses == labels)), guesses, confidences)

    def conclude(self) -> Verdict:
        """Go back to the best epoch, if there is a validation set, and score the test set. No step may follow."""
        _assign(self.changing, self.best)
        return self.latest or self._score(self.data.x_test, self.data.y_test)

    def _remaining(self) -> Iterator[tuple[Array, float]]:
        """The rows and the rate of each step. Neither depends on the number of epochs, so a run can be extended."""
        first, done = divmod(self.record.step, self.steps_in_epoch)
        rows, size = np.arange(len(self.data.x_train)), self.settings.batch_size
        for epoch in range(first, self.settings.epochs):
            schedule = optim.schedules.one_cycle(self.settings.lr / math.sqrt(1 + epoch / 4), self.steps_in_epoch)
            shuffled = enumerate(batches(rows, size=size, seed=[self.settings.seed, epoch], drop_last=True))
            for place, (batch,) in itertools.islice(shuffled, done if epoch == first else 0, None):
                yield batch, schedule(place)

    def _check_finite(self, loss: float) -> None:
        if not math.isfinite(loss):
            raise NumericsError(f"the loss is {loss} after step {self.record.step}, which is not saved; lower --lr")

    def _note(self, loss: float, accuracy: float) -> None:
        record, window = self.record, max(5, math.ceil(self.steps_in_epoch / POINTS_IN_AN_EPOCH))
        self._check_finite(loss)
        starts_a_row = record.step % self.steps_in_epoch % window == 0
        _, steps, summed_loss, summed_accuracy = (0, 0, 0.0, 0.0) if starts_a_row else record.training.pop()
        record.step += 1
        record.training.append((record.step, steps + 1, summed_loss + loss, summed_accuracy + accuracy))

    def _show(self, bar: tqdm[NoReturn]) -> None:
        _, steps, loss, accuracy = self.record.training[-1]
        speed = self.images_seen / self.busy_seconds
        bar.set_description_str(f"epoch {self.record.epochs_done + 1}/{self.settings.epochs}", refresh=False)
        bar.set_postfix_str(f"loss {loss / steps:.3f}, accuracy {accuracy / steps:.3f}, {speed:,.0f} images/s", False)
        bar.update()

    def _end_epoch(self, bar: tqdm[NoReturn]) -> None:
        data, record = self.data, self.record
        if data.x_val is None or data.y_val is None:
            self.latest = self._score(data.x_test, data.y_test)
            name, rows, (loss, accuracy) = "test", record.testing, self.latest[:2]
        else:
            name, rows, (loss, accuracy) = "validation", record.validating, self._score(data.x_val, data.y_val)[:2]
        self._check_finite(loss)
        rows.append((loss, accuracy))
        if record.best_epoch == record.epochs_done:
            _assign(self.best, self.changing)
        bar.write(f"epoch {record.epochs_done}: {name} loss {loss:.4f}, {name} accuracy {accuracy:.4f}")

    def _gives_up(self) -> bool:
        """Rank 0 decides, since only it knows the scores."""
        if self.settings.patience is None:
            return False
        answer = sg.state(np.array(self.record.out_of_patience, np.int32))
        distributed.broadcast(answer)
        return bool(answer.value)

    def train(self, folder: RunFolder | None, signals: list[int]) -> bool:
        """Take the remaining steps, or stop at a signal and return False. Either way the last step is saved.

        Only rank 0 has a folder. It alone tests, saves and shows the bar.
        """
        total, saved = self.settings.epochs * self.steps_in_epoch, time.monotonic()
        if self.record.step == total or (self.record.step % self.steps_in_epoch == 0 and self.record.out_of_patience):
            return True
        with _bar(self.record.step, total, hidden=folder is None) as bar:
            for rows, rate in self._remaining():
                started = time.monotonic()
                self.optimizer.lr = rate
                loss, accuracy, stop = on_host(self.step(*self._arguments(rows, bool(signals)))).tolist()
                self.images_seen += len(rows)
                self.busy_seconds += time.monotonic() - started
                self._note(loss, accuracy)
                ended = self.record.step % self.steps_in_epoch == 0
                if folder is not None:
                    self._show(bar)
                    if ended:
                        self._end_epoch(bar)
                    if ended or stop or time.monotonic() - saved > SECONDS_BETWEEN_SAVES:
                        folder.save(self.step, self.best, self.record)
                        saved = time.monotonic()
                if ended and self._gives_up():
                    return True
                if stop:
                    break
        return self.record.step == total
