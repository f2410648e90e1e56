"""Where Dynamo would silently differ from eager PyTorch. Each function takes the place of one of its methods."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.source import AttrSource, DictGetItemSource, GlobalSource
from torch._dynamo.symbolic_convert import InliningInstructionTranslator
from torch._dynamo.variables import builder, user_defined
from torch._dynamo.variables.builder import VariableBuilder, wrap_fx_proxy
from torch._dynamo.variables.functions import WrapperUserFunctionVariable
from torch._dynamo.variables.higher_order_ops import AutogradFunctionApplyVariable, CheckpointHigherOrderVariable

from staticgraph.errors import ArgumentError
from staticgraph.importers.torch.capture import stand_ins
from staticgraph.importers.torch.capture.primitives import (
    NONE,
    Tracer,
    Value,
    inline,
)
from staticgraph.importers.torch.sizes import branch_on

_VIEWS = ("T", "mT", "H", "mH", "real")
_GETATTR = "var_getattr" if hasattr(variables.TensorVariable, "var_getattr") else "tp_getattro_impl"  # Since 2.14.
_function_call = AutogradFunctionApplyVariable.call_function


def _differentiable_backward(callee: Value, tx: Tracer, args: Any, kwargs: Any) -> Value:
    """Dynamo traces an ``autograd.Function``'s backward under ``no_grad``, which would drop second derivatives."""
    before = set(tx.output.nn_modules)
    result = _function_call(callee, tx, args, kwargs)
    for name in tx.output.nn_modules.keys() - before:
        if name.startswith("bwd_body"):
            graph = tx.output.nn_modules[name].graph
            switches = graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
            for node in switches[:1] + switches[1:][-1:]:
                graph.erase_node(node)
    return result


def _checkpoint(callee: Value, tx: Tracer, args: Any, kwargs: Any) -> Value | None:
    is_reentrant = kwargs.get("use_reentrant", NONE).as_python_constant() is not False
    if is_reentrant and not any(x.is_tensor() and x.requires_grad for x in args):
        return inline(tx, stand_ins.untracked_checkpoint, args, kwargs)
    return None


def _plain_object(maker: Any, value: Any) -> Value | None:
    """Dynamo's own record of an optimizer loses writes to its attributes, and marks the user's parameters."""
    if type(value) in weakref.ProxyTypes:  # A bound method is the one way to the object behind a proxy.
        return VariableBuilder(maker.tx, AttrSource(AttrSource(maker.source, "__repr__"), "__self__"))(
            value.__repr__.__self__
        )
    return maker.wrap_user_defined(value) if isinstance(value, torch.optim.Optimizer) else None


def _always_an_input(x: Any) -> str | None:
    """``torch.compile`` may have marked a parameter as a constant of its graphs."""
    return "unguarded" if getattr(x, "_dynamo_static_input_type", None) == "guarded" else None


def _get_attribute(x: Value, tx: Tracer, name: str) -> Value | None:
    """Dynamo would fetch these again after the graph, when they may have changed.

    ``.data`` becomes ``detach``. A write through it could silently change what a backward pass reads, and so autograd
    now refuses that.
    """
    if name == "data":
        return x.call_method(tx, "detach", [], {})
    if name == "grad" and tx.output.side_effects.has_pending_mutation_of_attr(x, name):
        return tx.output.side_effects.load_attr(x, name)
    return (
        wrap_fx_proxy(tx, variables.GetAttrVariable.create_getattr_proxy(x.as_proxy(), name))
        if name in _VIEWS
        else None
    )


def drawn_once(*call: Any, **options: Any) -> None:
    """Dynamo would take a generator's state for a constant."""
    raise ArgumentError("Python's random numbers are not supported; use torch.rand, or pass them as arguments")


def _foreign_global(tx: Tracer, name: str) -> Any:
    """For code that was run by ``exec``. Dynamo 2.13 would look in the module that has its ``__name__``."""
    if getattr(sys.modules.get(tx.f_globals.get("__name__")), "__dict__", None) is tx.f_globals:
        return None
    scope = GlobalSource(tx.output.install_global_by_id("___unnamed_scope", tx.f_globals))
    return tx.f_globals, VariableBuilder(tx, scope)(tx.f_globals), DictGetItemSource(scope, name)


def _print(callee: Value, tx: Tracer, args: Any, kwargs: Any) -> Value:
    """It prints after the graph. Dynamo would forget a call from any but the outermost function."""
    if kwargs.keys() - {"flush"}:
        raise ArgumentError(f"printing with {', '.join(kwargs)} is not supported")
    tx.output.root_tx.debug_locals.append((callee, list(args)))
    return NONE


def _log(logger: Value, tx: Tracer, name: str, args: Any, kwargs: Any) -> Value | None:
    if name.partition("_")[0] not in ("debug", "info", "warning", "error"):
        return None
    method = variables.misc.DebuggingVariable(getattr(logger.value, name), source=AttrSource(logger.source, name))
    return _print(method, tx, args, {})


def _branch(number: Value, *rest: Any, **options: Any) -> None:
    """Dynamo adds no guard for what earlier ones imply, and some of those are left out of a tape's conditions."""
    if isinstance(number.sym_num, torch.SymBool):
        branch_on(number.sym_num)


def _cached_call(callee: Value, tx: Tracer, args: Any, kwargs: Any) -> Value | None:
    """Dynamo would run a function behind ``functools.cache`` anew in each call, with new tensors and new draws."""
    is_cached = type(callee) is WrapperUserFunctionVariable and hasattr(callee.wrapper_obj, "cache_info")
    if not is_cached or not all(x.is_python_constant() for x in (*args, *kwargs.values())):
        return None
    named = {key: x.as_python_constant() for key, x in kwargs.items()}
    result = callee.wrapper_obj(*(x.as_python_constant() for x in args), **named)
    return variables.VariableTracker.build(
        tx, result, GlobalSource(tx.output.install_global_by_id("___cached", result))
    )


CORRECTIONS: list[tuple[Any, str, Callable[..., Any]]] = [
    (AutogradFunctionApplyVariable, "call_function", _differentiable_backward),
    (CheckpointHigherOrderVariable, "_call_function", _checkpoint),
    (VariableBuilder, "_wrap", _plain_object),
    (builder, "get_static_address_type", _always_an_input),
    (variables.TensorVariable, _GETATTR, _get_attribute),
    (variables.RandomVariable, "call_method", drawn_once),
    (user_defined, "call_random_fn", drawn_once),
    (InliningInstructionTranslator, "get_globals_source_and_value", _foreign_global),
    (variables.misc.DebuggingVariable, "call_function", _print),
    (variables.misc.LoggingLoggerVariable, "call_method", _log),
    (variables.SymNodeVariable, "evaluate_expr", _branch),
    (WrapperUserFunctionVariable, "call_function", _cached_call),
]
