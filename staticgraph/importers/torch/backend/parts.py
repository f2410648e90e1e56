"""A stretch of Dynamo's graph that we run. If a call turns out to be beyond us, PyTorch runs it from then on."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from staticgraph.errors import BackendError, MemoryLimitError, NumericsError
from staticgraph.importers.torch.backend import report
from staticgraph.importers.torch.backend.gradients import Differentiated
from staticgraph.importers.torch.backend.signature import Signature
from staticgraph.importers.torch.capture.lowering import cause_of
from staticgraph.importers.torch.running.building import Built
from staticgraph.importers.torch.running.runner import Runner
from staticgraph.ir.origin import Origin

_ASKED_FOR = (BackendError, MemoryLimitError, NumericsError)  # They follow from the options.


class Part:
    def __init__(
        self, signature: Signature, module: torch.fx.GraphModule, origin: Origin, options: Mapping[str, Any]
    ) -> None:
        self._signature, self._module, self._options = signature, module, options
        self._runner: Runner | None = None
        self._lock = threading.RLock()
        self.origin, self.has_backward = origin, bool(signature.sources)
        self.operators = sum(node.op.startswith("call") for node in module.graph.nodes)
        self.left: report.Left | None = None

    def as_function(self) -> Callable[..., Any]:
        """A graph can call only what has a name."""

        def staticgraph_part(*inputs: Any) -> Any:
            return self._call(inputs)

        return staticgraph_part

    def _call(self, inputs: Sequence[Any]) -> Any:
        if self.left is not None or forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
            return self._in_pytorch(inputs)
        try:
            with self._lock:
                return self._run(inputs)
        except _ASKED_FOR:
            raise
        except Exception as error:
            why = cause_of(error)
        results = self._in_pytorch(inputs)  # Nothing has changed yet. For a bad input, it raises PyTorch's own error.
        self.left, self._runner = report.Left("a whole part", self.origin, why), None
        report.warn_of([self.left])
        return results

    def _run(self, inputs: Sequence[Any]) -> Any:
        if self._signature.counts:
            inputs = list(inputs)
            for place in self._signature.counts:
                inputs[place] = torch.empty(inputs[place], 0, dtype=torch.bool)
        runner = self._runner = self._runner or self._new_runner(inputs)
        results = runner(*inputs)
        if report.watching and (built := runner.latest) is not None:
            report.note_call(self, built.function, built.arrays(inputs))
        return results

    def _new_runner(self, inputs: Sequence[Any]) -> Runner:
        signature, held = self._signature, self._signature.static
        build: Callable[..., Built] = functools.partial(Built, conditions=(), options=self._options)
        if signature.sources:
            held = held & signature.unchanging
            build = functools.partial(Differentiated, signature=signature, again=self._again, options=self._options)
        fed = set(range(len(inputs))) - held
        return Runner(signature.tape, inputs, signature.names, (), fed, build, lambda why: None)

    def _in_pytorch(self, inputs: Sequence[Any]) -> Any:
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            return self._module.forward(*inputs)

    def _again(self, inputs: Sequence[Any]) -> list[Any]:
        """All results of the signature, with PyTorch's own history."""
        counts = self._signature.counts
        outputs = self._in_pytorch([len(x) if place in counts else x for place, x in enumerate(inputs)])
        return [*outputs, *(inputs[place] for place in self._signature.written)]
