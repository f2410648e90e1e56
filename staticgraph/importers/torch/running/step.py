"""The callable that ``sg.compile_torch`` returns."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
import types
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from staticgraph.backends.options import CompileOptions
from staticgraph.errors import ArgumentError
from staticgraph.importers.torch.capture.axes import arguments_in, usual_axes
from staticgraph.importers.torch.capture.tracing import Trace, new_entry
from staticgraph.importers.torch.running.building import Built
from staticgraph.importers.torch.running.runner import Runner
from staticgraph.ir.origin import warn_user
from staticgraph.passes.pipeline import collector_paused
from staticgraph.runtime.function import Function

KEPT = 8  # Of the traces of one function.
TRACES_BEFORE_WARNING = 3
_is_being_traced = torch.compiler.is_dynamo_compiling


class _Traced(NamedTuple):
    trace: Trace
    runner: Runner
    run: Callable[..., Any]


class TorchStep:
    """It keeps the latest traces of a function, and runs the first whose guards hold."""

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        CompileOptions.checked("compile_torch", **options)
        functools.update_wrapper(self, function, updated=())
        self._function, self._options, self._entry = function, options, new_entry()
        self._traced: list[_Traced] = []  # The latest comes first.
        self._traces, self._lock = 0, threading.RLock()
        self._methods: dict[int, TorchStep] = {}

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """As a method, it is a step of its own for each object, and lives as long as that."""
        if instance is None or not inspect.isfunction(self._function):
            return self
        if id(instance) not in self._methods:
            self._methods[id(instance)] = TorchStep(self._function, self._options)
            weakref.finalize(instance, self._methods.pop, id(instance))
        return types.MethodType(self._methods[id(instance)], instance)

    @property
    def function(self) -> Function:
        """That of the latest call, to plan, profile or export."""
        if not self._traced or (built := self._traced[0].runner.latest) is None:
            raise ArgumentError("the step has no function yet; call it once")
        return built.function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _is_being_traced():  # One compiled function calls another.
            return self._function(*args, **kwargs)
        call = {"function": self._function, "args": args, "kwargs": kwargs}
        try:
            with self._lock:
                if self._traced and self._traced[0].trace.guards.holds(call):
                    return self._traced[0].run(self._function, args, kwargs)
                with collector_paused():  # Between tracing, converting and planning too.
                    return self._find(call).run(self._function, args, kwargs)
        except KeyboardInterrupt:  # On Python 3.14 it can land after `with` has taken the lock, but before the block.
            with contextlib.suppress(RuntimeError):
                self._lock.release()
            raise

    def _find(self, call: Mapping[str, Any]) -> _Traced:
        earlier = (traced for traced in self._traced[1:] if traced.trace.guards.holds(call))
        found = next(earlier, None) or self._trace(call)
        self._traced = [found, *(traced for traced in self._traced if traced is not found)][:KEPT]
        return found

    def _trace(self, call: Mapping[str, Any]) -> _Traced:
        if self._traced:
            self._count(self._traced[0].trace.change(call))
        arguments = list(arguments_in([call["args"], call["kwargs"]]))
        trace = Trace(self._entry, call, usual_axes(arguments), allows_ones=not self._traced)
        build = functools.partial(Built, conditions=trace.conditions, options=self._options)
        runner = Runner(trace.tape, trace.examples, trace.input_names, arguments, trace.temporaries, build, self._count)
        return _Traced(trace, runner, trace.with_graph(runner.__call__))

    def _count(self, why: str) -> None:
        """Of a trace after the first."""
        self._traces += 1
        if self._traces == TRACES_BEFORE_WARNING - 1:
            warn_user(f"{getattr(self, '__name__', 'a function')} is being traced for the third time, because {why}")
