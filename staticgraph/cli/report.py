"""``report.html``: one file with no script and no link, so that it opens offline."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from staticgraph import Profile
from staticgraph.cli import mistakes
from staticgraph.cli.charts import CURVES_WIDTH, confusion, curves
from staticgraph.cli.record import Record
from staticgraph.data import Dataset
from staticgraph.files.markup import FAINT, PHONE, TABLET, at_each_width, escaped, html_page, html_table
from staticgraph.files.text import format_shape, shortened

SLOWEST_SHOWN = 12
STYLE = f"""
h2 {{ font-size: 18px; margin: 32px 0 8px; padding-top: 14px; border-top: 1px solid #e4e7eb }}
p, dt, .faint {{ color: {FAINT}; font-size: 13px; overflow-wrap: anywhere }}
figure .faint {{ font-size: 12px }}
dl {{ display: flex; flex-wrap: wrap; gap: 10px }}
dl div {{ background: #f5f7fa; border-radius: 6px; padding: 10px 16px }}
dd {{ margin: 0; font-size: 22px; font-weight: 600 }}
.curves {{ display: grid; grid-template-columns: repeat(auto-fit, minmax(min(100%, {CURVES_WIDTH}px), 1fr));
  gap: 12px }}{mistakes.STYLE}"""


def _learning(record: Record) -> str:
    steps = record.step / record.epochs_done
    name, scored = ("validation", record.validating) if record.validating else ("test", record.testing)
    pictures = []
    for column, title in enumerate(("Loss", "Accuracy")):
        train = [((last - count / 2) / steps, sums[column] / count) for last, count, *sums in record.training]
        test = [(epoch + 1.0, row[column]) for epoch, row in enumerate(scored)]
        draw = functools.partial(curves, title, train, test, name, record.best_epoch, percent=title == "Accuracy")
        pictures.append(at_each_width(draw, (PHONE, CURVES_WIDTH)))
    return '<div class="curves">' + "\n".join(pictures) + "</div>"


def _slowest(profile: Profile) -> str:
    rows = [("ms", "share", "phase", "kernel", "layer", "shape", "GFLOP/s")]
    each_step = [kernel for kernel in profile.kernels if kernel.phase != "setup"]
    for k in sorted(each_step, key=lambda kernel: -kernel.seconds)[:SLOWEST_SHOWN]:
        figures = f"{k.seconds * 1e3:.3f}", f"{k.seconds / profile.total_seconds:.1%}"
        layers = shortened(", ".join(k.layers), 50)
        rows.append((*figures, k.phase, k.name, layers, format_shape(k.shape), f"{k.gflops:.1f}"))
    return html_table(rows, (0, 1, 6))


def report(
    title: str,
    note: str,
    figures: Mapping[str, str],
    record: Record,
    data: Dataset,
    verdict: mistakes.Verdict,
    profile: Profile,
) -> bytes:
    cards = "".join(f"<div><dt>{escaped(name)}</dt><dd>{escaped(text)}</dd></div>" for name, text in figures.items())
    timed = f"One step has {len(profile.kernels)} kernels. Timed singly they take {profile.total_seconds * 1e3:.2f} ms."
    labels, guesses = data.y_test, verdict.guesses
    names = list(data.class_names or ())
    names += map(str, range(len(names), max(data.classes, guesses.max() + 1)))
    when = (
        "the last epoch" if record.best_epoch is None else f"epoch {record.best_epoch}, the best on the validation set"
    )
    sections = [
        ("Loss and accuracy", "The learning rate rises and falls in each epoch.", _learning(record)),
        (
            "Confusion matrix",
            f"The {len(labels):,} test images, after {when}. {mistakes.most_confused(labels, guesses, names)}",
            at_each_width(functools.partial(confusion, labels, guesses, names), (PHONE, TABLET)),
        ),
        ("Accuracy of each class", "On the test set, worst first.", mistakes.by_class(labels, guesses, names)),
        (
            "Most confident mistakes",
            "As the model saw them. Wrong labels often show here.",
            mistakes.most_confident(data, verdict, names),
        ),
        (
            "Memory plan",
            "Of one training step, as fixed before the first one ran.",
            at_each_width(profile.plan.memory_svg),
        ),
        ("Slowest kernels", timed, _slowest(profile)),
    ]
    body = (f"<section><h2>{heading}</h2><p>{text}</p>\n{content}</section>" for heading, text, content in sections)
    return html_page(title, "\n".join([f"<p>{escaped(note)}</p><dl>{cards}</dl>", *body]), STYLE)
