"""One call of a Python function under Dynamo.

Dynamo gives a graph of the tensor operations, guards on all that the Python has read, and new bytecode. That bytecode
fetches the graph's inputs, calls the graph, and then repeats the function's side effects on Python objects. We keep
the guards and the bytecode ourselves, which is cheaper than ``torch.compile`` and shares no cache with it.
"""

from __future__ import annotations

import builtins
import itertools
import re
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo import convert_frame
from torch._dynamo.guards import CheckFunctionManager
from torch._dynamo.utils import dynamo_timed, get_metrics_context
from torch._dynamo.variables.torch_function import torch_function_mode_stack_state_mgr
from torch._guards import CompileContext, TracingContext, compile_context, tracing

from staticgraph.errors import ArgumentError, Error
from staticgraph.importers.torch.capture.axes import freeing
from staticgraph.importers.torch.capture.hooks import standing_in
from staticgraph.importers.torch.capture.inspection import carried_values, member_names
from staticgraph.importers.torch.capture.lowering import lower
from staticgraph.importers.torch.capture.stand_ins import begin, finish
from staticgraph.importers.torch.places import DEPENDS_ON_DATA, Names, innermost, refusal
from staticgraph.importers.torch.sizes import conditions_of
from staticgraph.importers.torch.tape import Tape
from staticgraph.passes.pipeline import collector_paused

SETTINGS = {
    "trace_autograd_ops": True,
    "allow_rnn": True,
    "capture_scalar_outputs": True,
    "capture_dynamic_output_shape_ops": True,
    "capture_profiler_record_function": True,  # Or it logs that it ignores one in each optimizer.
    "enable_dynamo_decompositions": False,
    "record_runtime_overhead": False,
    "side_effect_replay_policy": "silent",  # Or it formats a message for each, which nobody reads.
    "use_lamba_guard_for_object_aliasing": False,  # In C++ they are quicker to build and to check.
    "reorderable_logging_functions": {print},
    # Whatever changes becomes an input, and no guard is left out to save time.
    "assume_static_by_default": True,
    "automatic_dynamic_shapes": True,
    "specialize_float": False,
    "allow_unspec_int_on_nn_module": True,
    "force_nn_module_property_static_shapes": False,
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
}
_numbers = itertools.count()


def _entry(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    begin()
    result = function(*args, **kwargs)
    finish()
    return result


def new_entry() -> types.CodeType:
    """Dynamo remembers what has changed between the traces of one piece of code, which it knows by its name."""
    return _entry.__code__.replace(co_name=f"entry_{next(_numbers)}")


def _refusal(error: Exception) -> Error:
    stack = getattr(error, "real_stack", None) or getattr(error, "user_stack", None) or ()
    where = innermost((frame.filename, frame.lineno or 0) for frame in stack)
    said = str(error).strip()
    if re.search(r"data[- ]dependent|dynamic (?:output )?shape", said, re.IGNORECASE):
        return refusal(where, DEPENDS_ON_DATA)
    if raised := re.search(r"(?:raised exception|got) (\w+\(.*\))$", said, re.MULTILINE):  # As eager code would.
        return ArgumentError(f"{where} raises {raised[1]}")
    explanation = re.search(r"Explanation: (.*)", said)
    why = said.partition("\n")[0] + (f": {explanation[1]}" if explanation else "")
    is_explained = isinstance(error, Error | torch._dynamo.exc.Unsupported)
    return refusal(where, why if is_explained else f"{type(error).__name__}: {why}")


class _Guards(CheckFunctionManager):
    """A guard may compare an object's id, which another object can get once the first is gone."""

    holds: Callable[[Mapping[str, Any]], bool]

    def invalidate(self, *args: Any, **kwargs: Any) -> None:
        self.holds = lambda call: False


class Trace:
    """It serves each call, given as a dict of its function, args and kwargs, for which ``guards.holds``."""

    def __init__(
        self,
        entry: types.CodeType,
        call: Mapping[str, Any],
        free_axes: Sequence[tuple[torch.Tensor, set[int]]],
        replays: bool = True,
        allows_ones: bool = True,
    ) -> None:
        """Unless it ``replays``, a call leaves out the side effects.

        Dynamo takes a free size to be at least 2. With ``allows_ones`` the tape serves a size of 1 too, as that of
        ``torch.export`` does, unless ``conditions`` rule it out. The guards never do, since tracing again is exact.
        """
        self._globals: dict[str, Any] = {
            "__name__": __name__,
            "__builtins__": builtins,
            "begin": begin,
            "finish": finish,
        }
        self._graph_name = ""
        self.tape = Tape([], [], {}, {}, [], {}, set(), {}, {})
        self.examples: list[Any] = []  # The graph's inputs in this call.
        self.input_names: list[str] = []
        self.temporaries: set[int] = set()  # The inputs that are new in each call: numbers, arrays and gradients.
        self.carried: list[str] = []  # Without replays: the Python values that it reads and then changes.
        names, members = self._names(call), dict[int, str]()

        def inspect(output: Any) -> None:
            members.update(member_names(output, names))
            self.carried = [] if replays else carried_values(output, names)

        with (
            collector_paused(),  # It would take a tenth of the time, and find little.
            standing_in(at_the_end=inspect),
            torch._dynamo.config.patch(**SETTINGS, replay_side_effects=replays),
            torch.fx.experimental._config.patch(backed_size_oblivious=allows_ones),
            get_metrics_context(),
            dynamo_timed("staticgraph"),
            compile_context(CompileContext(convert_frame.get_compile_id({}))),
        ):
            traced, graphs = self._convert_frame(entry, call, free_axes)
            output = traced.tracer_output.output_graph
            for module, examples, arguments, context in graphs[-1:]:
                self._graph_name, self.examples = module.meta["backend_id"], examples
                with tracing(context):
                    self.tape = lower(module, examples, context.fake_mode, names)
                self._describe_inputs(arguments, members, names)
            self.free_axes = self.tape.free_axes()
            self.conditions = conditions_of(output.shape_env, self.free_axes, allows_ones)
            if allows_ones:
                _guard_against_ones(output.shape_env)
            self.guards = _Guards(entry, output)  # Last, since the steps before add conditions on sizes.
        self.guards.holds = self.guards.guard_manager.root.check
        self._code = traced.bytecode

    def _names(self, call: Mapping[str, Any]) -> Names:
        return Names(call["function"], {"L": call, "G": self._globals})

    def _convert_frame(self, entry: types.CodeType, call: Mapping[str, Any], free_axes: Any) -> tuple[Any, list[Any]]:
        graphs = []

        def take(module: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., None]:
            arguments = [node.meta["grapharg"] for node in module.graph.find_nodes(op="placeholder")]
            graphs.append((module, list(examples), arguments, TracingContext.get()))
            return lambda *inputs: None

        try:
            with torch_function_mode_stack_state_mgr, freeing(free_axes):
                frame = entry, self._globals, dict(call), vars(builtins), ()
                return convert_frame.compile_frame(*frame, take, one_graph=True, restart_reasons=set()), graphs
        except Exception as error:
            raise _refusal(error) from error

    def _describe_inputs(self, arguments: Sequence[Any], members: Mapping[int, str], names: Names) -> None:
        for place, argument in enumerate(arguments):
            name = members.get(id(self.examples[place])) or names.of(argument.source.name)
            self.input_names.append(f"{name}_{place}" if name in self.input_names else name)
            if argument.pass_arg_as_tensor or re.search(r"\.grad$|^___from_numpy", argument.source.name):
                self.temporaries.add(place)

    def with_graph(self, graph: Callable[..., Any]) -> Callable[..., Any]:
        """A function of a call's ``function``, ``args`` and ``kwargs``. It calls ``graph`` in place of Dynamo's."""
        self.examples = []
        # Dynamo never frees the guards, so the globals that they share must not hold the graph.
        return types.FunctionType(self._code, self._globals | {self._graph_name: graph})

    def change(self, call: Mapping[str, Any]) -> str:
        """Why the trace does not hold for a call."""
        failed = self.guards.guard_manager.root.check_verbose(call).verbose_code_parts
        if not failed:
            return "an object that it used is gone"
        said = failed[0].partition("  #")[0].strip()
        return f"this no longer holds: {self._names(call).of(said)}"


def _guard_against_ones(shape_env: Any) -> None:
    for symbol, example in list(shape_env.backed_var_to_val.items()):
        if symbol.is_integer and example > 1:
            shape_env.evaluate_expr(symbol >= 2)
