"""What can be put around any rule. Each wrapper takes a rule and gives one of the same kind.

A ``Rule`` updates one parameter and its slots. A ``JointRule`` sees the gradients of all parameters together.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

import staticgraph.functions as F
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import cast, widen
from staticgraph.optim.gradients import clip_by_global_norm
from staticgraph.runtime.state import Variable

Updates = dict[Variable, Tensor]
Gradients = dict[Variable, Tensor]
Rule = Callable[[Variable, Tensor, Tensor], Updates]  # From the parameter, the value to start from, and its gradient.
JointRule = Callable[[Gradients], Updates]


def with_master(rule: Rule, master: Variable) -> Rule:
    """The float32 ``master`` holds the steps that 16 bits are too coarse for, unless the weight was assigned."""

    def wrapped(parameter: Variable, w: Tensor, gradient: Tensor) -> Updates:
        wide = widen(w)
        updates = rule(parameter, F.where(F.equal(cast(master, w.dtype), w), master, wide), gradient)
        return updates | {parameter: cast(updates[parameter], w.dtype), master: updates[parameter]}

    return wrapped


def on_used_rows(rule: Rule) -> Rule:
    """A row whose gradient is all zero keeps its weights and its slots. The pass ``row_updates`` then skips it."""

    def wrapped(parameter: Variable, w: Tensor, gradient: Tensor) -> Updates:
        updates = rule(parameter, w, gradient)
        tables = [x for x in updates if (x is parameter or x.owner is parameter) and x.shape == parameter.shape]
        is_used = F.not_equal(F.sum(abs(gradient), range(1, parameter.ndim), keepdims=True), 0)
        return updates | {table: F.where(is_used, updates[table], table) for table in tables}

    return wrapped


def clipped(rule: JointRule, limit: float) -> JointRule:
    def wrapped(gradients: Gradients) -> Updates:
        scaled = clip_by_global_norm(gradients, limit)
        return rule({parameter: gradient for parameter, gradient in scaled.items() if gradient is not None})

    return wrapped


def accumulated(rule: JointRule, period: int, calls: Variable, sums: Mapping[Variable, Variable]) -> JointRule:
    """One call in each ``period`` takes a step, by the mean of their gradients."""

    def wrapped(gradients: Gradients) -> Updates:
        totals = {parameter: sums[parameter] + cast(g, sums[parameter].dtype) for parameter, g in gradients.items()}
        is_due = calls + 1 >= period
        stepped = rule({parameter: total / period for parameter, total in totals.items()})
        waiting = {sums[parameter]: total for parameter, total in totals.items()} | {calls: calls + 1}
        taken = {state: F.where(is_due, new, state) for state, new in stepped.items()}
        return taken | {state: F.where(is_due, 0, new) for state, new in waiting.items()}

    return wrapped
