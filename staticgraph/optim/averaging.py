"""A moving average of the weights."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

import staticgraph.functions as F
from staticgraph.errors import ArgumentError, DTypeError
from staticgraph.functions.checks import within
from staticgraph.ir.dtypes import INT64, is_float
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import cast
from staticgraph.optim.gradients import listed, working_dtype
from staticgraph.runtime.state import Variable, read_variables, write_variables


class MovingAverage:
    """``averages[w] = decay * averages[w] + (1 - decay) * w`` after each step, from the first one's weights on."""

    def __init__(self, params: Iterable[Variable], decay: float = 0.999) -> None:
        self.decay = within("MovingAverage", "decay", decay, 0, 1)
        self.averages: dict[Variable, Variable] = {}
        for weight in listed("MovingAverage", params, "such as model.parameters()"):
            if not isinstance(weight, Variable) or not is_float(weight.dtype):
                raise DTypeError(f"MovingAverage: got {weight!r}, expected parameters or state of floats")
            self.averages[weight] = average = Variable(weight.value.astype(working_dtype([weight])))
            average.owner, average.role = weight, "average"
        self._steps = Variable(np.zeros((), INT64))
        self._steps.role, self._steps.serves = "average.t", list(self.averages)
        self._steps.decay = self.decay

    def after(self, updates: Mapping[Variable, Tensor]) -> dict[Variable, Tensor]:
        """``updates``, with those of the averages."""
        followed = {self._steps: self._steps + 1}
        for weight, average in self.averages.items():
            new = cast(updates.get(weight, weight), average.dtype)
            followed[average] = F.where(self._steps > 0, average + (new - average) * (1 - self.decay), new)
        return dict(updates) | followed

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside, the weights hold their averages: to evaluate, save or export them."""
        if not self._steps.value:
            raise ArgumentError("MovingAverage: no step has been taken with the updates that .after() gave")
        trained = read_variables({weight: weight for weight in self.averages})
        try:
            write_variables(read_variables(self.averages))
            yield
        finally:
            write_variables(trained)
