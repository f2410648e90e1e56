"""Learning-rate schedules. Each is a function of the step, counted from 0: ``opt.lr = schedule(step)``."""

from __future__ import annotations

import math
from collections.abc import Callable

from staticgraph.functions.checks import within

__all__ = ["cosine", "one_cycle", "step_decay"]

Schedule = Callable[[int], float]


def cosine(lr: float, steps: int, *, warmup: int = 0, final: float = 0.0) -> Schedule:
    """Climbs in a line to ``lr`` over ``warmup`` steps, then follows half a cosine that is ``final`` at ``steps``."""
    within("cosine", "lr", lr, 0)
    within("cosine", "final", final, 0)
    within("cosine", "warmup", warmup, 0, within("cosine", "steps", steps, 1) - 1)

    def schedule(step: int) -> float:
        if step < warmup:
            return lr * (step + 1) / warmup
        done = min((step - warmup) / (steps - warmup), 1)
        return final + (lr - final) * (1 + math.cos(math.pi * done)) / 2

    return schedule


def one_cycle(lr: float, steps: int, *, rise: float = 0.25) -> Schedule:
    """A triangle: up from 0 to ``lr`` over the share ``rise`` of the steps, then down to 0 at ``steps``."""
    within("one_cycle", "lr", lr, 0)
    within("one_cycle", "steps", steps, 1)
    within("one_cycle", "rise", rise, 0, 1)

    def schedule(step: int) -> float:
        done = (step + 0.5) / steps  # The middle of the step, so that none is wasted on a rate of 0.
        if not 0 < done < 1:
            return 0.0
        return lr * (done / rise if done < rise else (1 - done) / (1 - rise))

    return schedule


def step_decay(lr: float, every: int, *, factor: float = 0.1) -> Schedule:
    """Starts at ``lr``, and is multiplied by ``factor`` after each ``every`` steps."""
    within("step_decay", "lr", lr, 0)
    within("step_decay", "every", every, 1)
    within("step_decay", "factor", factor, 0, 1)
    return lambda step: lr * factor ** (step // every)
