"""Optimizers, with the formulas of ``torch.optim``. They build the ``updates`` of ``sg.compile``."""

from staticgraph.optim import schedules
from staticgraph.optim.base import Optimizer, clip_by_global_norm
from staticgraph.optim.rules import SGD, Adagrad, Adam, AdamW, RMSprop

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "Optimizer", "RMSprop", "clip_by_global_norm", "schedules"]
