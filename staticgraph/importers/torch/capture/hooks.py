"""Where Dynamo's tracer turns to the stand-ins and the corrections.

Dynamo has no way to replace a function for one trace only. So some methods of its tracer are wrapped while we hold
its lock, and the wrappers act only in the thread that asked for them. Eager PyTorch is never touched. A hook takes
the arguments of its method, and returns None to leave the call to Dynamo.
"""

from __future__ import annotations

import contextlib
import inspect
import random
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch._dynamo import output_graph, symbolic_convert, trace_rules, variables
from torch._dynamo.variables.builtin import SetAttrBuiltinVariable

from staticgraph.errors import ArgumentError
from staticgraph.importers.torch import optimizer_kinds
from staticgraph.importers.torch.capture import stand_ins
from staticgraph.importers.torch.capture.corrections import CORRECTIONS, drawn_once
from staticgraph.importers.torch.capture.memos import MEMOS
from staticgraph.importers.torch.capture.primitives import (
    NONE,
    PRIMITIVES,
    Tracer,
    Value,
    example,
    finish,
    inline,
    set_data,
    set_requires_grad,
    torch_call,
)
from staticgraph.importers.torch.operators import recurrent

# PyTorch's own would read a mask's values, or take a fused operator for a whole layer.
_TRANSFORMERS: dict[Any, Callable[..., Any]] = {
    torch.backends.mha.get_fastpath_enabled: stand_ins.nothing,
    torch.nn.TransformerEncoder.forward: stand_ins.encoder_forward,
    torch.nn.modules.transformer._detect_is_causal_mask: stand_ins.is_said_to_be_causal,
}
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    torch.autograd.grad: stand_ins.grad,
    torch.autograd.backward: stand_ins.backward,
    torch.autograd.Variable: stand_ins.variable,
    torch.optim.Optimizer.zero_grad: stand_ins.optimizer_zero_grad,
    torch.nn.Module.zero_grad: stand_ins.module_zero_grad,
    torch.distributions.Distribution.__init__: stand_ins.distribution_init,
    torch.distributions.Distribution._validate_sample: stand_ins.validate_sample,
    torch.distributions.Geometric.__init__: stand_ins.geometric_init,
    torch.distributions.kl_divergence: stand_ins.kl_divergence,
    **_TRANSFORMERS,
}
# PyTorch's own would take a float that changes for a constant.
_FOR_SYMBOLS: dict[Any, Callable[..., Any]] = {
    torch.nn.functional.batch_norm: stand_ins.batch_norm,
    torch.nn.functional.dropout: stand_ins.dropout,
}
_METHODS: dict[str, Callable[..., Any]] = {
    "backward": stand_ins.tensor_backward,
    "requires_grad_": stand_ins.requires_grad_,
}
_REFUSED_METHODS = ("register_hook", "register_post_accumulate_grad_hook", "retain_grad")
# Dynamo would not enter these. A scheduler also wraps its optimizer's step.
_ENTERED = {module.__file__ for module in (torch.optim.lr_scheduler, torch.optim.swa_utils, torch.amp.grad_scaler)}
_CONVOLUTIONS = {getattr(torch, f"conv{kind}{n}d") for kind in ("", "_transpose") for n in (1, 2, 3)}


def _python_call(tx: Tracer, callee: Value, args: Any, kwargs: Any, *rest: Any, **options: Any) -> Value | None:
    function = getattr(callee, "fn", None)
    if not inspect.isfunction(function):
        return None
    if function in PRIMITIVES:
        return PRIMITIVES[function](tx, *args, **kwargs)
    stand_in = stand_ins.optimizer_step if optimizer_kinds.is_fused_step(function) else _FUNCTIONS.get(function)
    if stand_in is None or stand_in.__code__ is tx.f_code:  # A stand-in may call its original.
        return None
    return inline(tx, stand_in, args, kwargs)


def _library_call(callee: Value, tx: Tracer, args: Any, kwargs: Any) -> Value | None:
    """Of a function that Dynamo would put into the graph, or would skip."""
    function = callee.value
    if not (inspect.isroutine(function) or function is torch.autograd.Variable):
        return None
    if isinstance(getattr(function, "__self__", None), random.Random):
        drawn_once()
    if function is warnings.warn and all(x.is_python_constant() for x in args[:2]):
        warnings.warn(*(x.as_python_constant() for x in args[:2]), stacklevel=1)  # Python too shows it only once.
        return NONE
    if function in _FUNCTIONS:
        return inline(tx, _FUNCTIONS[function], args, kwargs)
    if function in _FOR_SYMBOLS and any(_is_changing_float(x) for x in (*args, *kwargs.values())):
        return inline(tx, _FOR_SYMBOLS[function], args, kwargs)
    if function in (torch.nn.functional.embedding, torch.nn.functional.embedding_bag):
        given = inspect.signature(function).bind(*args, **kwargs).arguments
        given.pop("sparse", None)  # A dense gradient gives the same step.
        return torch_call(callee, tx, [], given)
    if "requires_grad" in kwargs and kwargs["requires_grad"].as_python_constant():
        made = callee.call_function(tx, args, {key: x for key, x in kwargs.items() if key != "requires_grad"})
        set_requires_grad(tx, made, kwargs["requires_grad"])
        return made
    return _for_any_size(callee, tx, args, kwargs)


def _for_any_size(callee: Value, tx: Tracer, args: Any, kwargs: Any) -> Value | None:
    """PyTorch's fakes would unroll a recurrent layer, and would ask which library suits a convolution's batch."""
    if not inspect.isbuiltin(function := callee.value):
        return None
    if function in recurrent.CELLS:
        fakes = torch.fx.node.map_aggregate([x.as_proxy() for x in args], example)
        cell = variables.ConstantVariable.create(recurrent.CELLS[function])
        return inline(tx, recurrent.whole_layer, [cell, *args], kwargs) if recurrent.can_stay_whole(fakes) else None
    if function in _CONVOLUTIONS:
        with tx.output.shape_env.suppress_guards():
            return torch_call(callee, tx, args, kwargs)
    return None


def _is_changing_float(x: Value) -> bool:
    return isinstance(x.realize(), variables.SymNodeVariable) and x.python_type() is float


def _method_call(x: Value, tx: Tracer, name: str, args: Any, kwargs: Any) -> Value | None:
    if name in _REFUSED_METHODS:
        raise ArgumentError(f"{name} is not supported inside the function; use an autograd.Function or autograd.grad")
    return inline(tx, _METHODS[name], [x, *args], kwargs) if name in _METHODS else None


def _set_attribute(setter: Value, tx: Tracer, args: Any, kwargs: Any) -> Value | None:
    x, name, value = args
    if not x.is_tensor() or not name.is_python_constant():
        return None
    handler = {"requires_grad": set_requires_grad, "data": set_data}.get(name.as_python_constant())
    return None if handler is None else handler(tx, x, value)


def _is_skipped(filename: str | None, *rest: Any, **options: Any) -> Any:
    return trace_rules.SkipResult(False, "plain Python") if filename in _ENTERED else None


def _note_lines(tracer: Any, tx: Tracer, node: torch.fx.Node) -> None:
    """Dynamo would also quote each line, and parse it to underline the call."""
    lines = []
    while tx is not None:
        lines.append(f'File "{tx.f_code.co_filename}", line {tx.lineno}')
        tx = tx.parent
    node.meta["stack_trace"] = "\n".join(reversed(lines))


_HOOKS: list[tuple[Any, str, Callable[..., Any]]] = [
    (symbolic_convert.InstructionTranslatorBase, "inline_user_function_return", _python_call),
    (variables.TorchInGraphFunctionVariable, "call_function", _library_call),
    (variables.SkipFunctionVariable, "call_function", _library_call),
    (variables.UserDefinedClassVariable, "call_function", _library_call),
    (variables.TensorVariable, "call_method", _method_call),
    (SetAttrBuiltinVariable, "call_function", _set_attribute),
    (trace_rules, "check_file", _is_skipped),
    (output_graph.SubgraphTracer, "_maybe_preserve_original_meta", _note_lines),
    *CORRECTIONS,
    *MEMOS,
]


def _wrapped(original: Callable[..., Value], hook: Callable[..., Value | None], thread: int) -> Callable[..., Value]:
    def method(*args: Any, **kwargs: Any) -> Value:
        try:
            result = hook(*args, **kwargs) if threading.get_ident() == thread else None
        except ArgumentError as error:
            vars(error).setdefault("real_stack", torch._guards.TracingContext.extract_stack())  # As Dynamo's have.
            raise
        return original(*args, **kwargs) if result is None else result

    return method


@contextlib.contextmanager
def _hooked(hooks: Sequence[tuple[Any, str, Callable[..., Any]]]) -> Iterator[None]:
    with torch._dynamo.convert_frame.compile_lock, contextlib.ExitStack() as stack:
        for owner, name, hook in hooks:
            method = _wrapped(getattr(owner, name), hook, threading.get_ident())
            stack.enter_context(mock.patch.object(owner, name, method))
        yield


def keeping_layers_whole() -> contextlib.AbstractContextManager[None]:
    """All that the backend of ``torch.compile`` needs."""

    def python_call(tx: Tracer, callee: Value, *args: Any, **options: Any) -> Value | None:
        function = getattr(callee, "fn", None)
        is_ours = inspect.isfunction(function) and function in _TRANSFORMERS
        return _python_call(tx, callee, *args, **options) if is_ours else None

    def library_call(callee: Value, *args: Any) -> Value | None:
        is_ours = inspect.isfunction(callee.value) and callee.value in _TRANSFORMERS
        return _library_call(callee, *args) if is_ours else _for_any_size(callee, *args)

    ours: dict[Any, Callable[..., Any]] = {_python_call: python_call, _library_call: library_call}
    return _hooked([*((owner, name, ours[hook]) for owner, name, hook in _HOOKS if hook in ours), *MEMOS])


@contextlib.contextmanager
def standing_in(at_the_end: Callable[[Any], None]) -> Iterator[None]:
    """``at_the_end`` gets Dynamo's records when the function has returned. Afterwards they are cleared."""

    def at_finish(tx: Tracer) -> Value:
        at_the_end(tx.output)
        return finish(tx)

    with _hooked(_HOOKS), mock.patch.dict(PRIMITIVES, {stand_ins.finish: at_finish}):
        symbolic_convert._import_module.cache_clear()  # It would give the globals of a module that has been replaced.
        yield
