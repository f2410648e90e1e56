"""Optimizers, with the formulas of ``torch.optim``. They build the ``updates`` of ``sg.compile``."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from staticgraph import hints as _hints
from staticgraph import spellings as _spellings
from staticgraph.optim import schedules
from staticgraph.optim.averaging import MovingAverage
from staticgraph.optim.base import Optimizer
from staticgraph.optim.gradients import clip_by_global_norm
from staticgraph.optim.rules import SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, AMSGrad, NAdam, RAdam, RMSprop

if not _TYPE_CHECKING:
    __getattr__ = _hints.missing(__name__, _spellings.OPTIMIZERS)

__all__ = [
    "SGD",
    "AMSGrad",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "MovingAverage",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "clip_by_global_norm",
    "schedules",
]

_hints.add_keyword_hints(__name__)
