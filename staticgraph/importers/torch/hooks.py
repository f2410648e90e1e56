"""Where Dynamo's tracer turns to ``stand_ins.py``, and what the primitives there do in a trace.

Dynamo has no way to replace a function for one trace only. So a few methods of its tracer are wrapped while we hold
its lock, and the wrappers act only in the thread that asked for them. Eager PyTorch is never touched.
"""

from __future__ import annotations

import contextlib
import inspect
import random
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._dynamo import trace_rules, variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, DictGetItemSource, GlobalSource
from torch._dynamo.symbolic_convert import InliningInstructionTranslator, InstructionTranslatorBase
from torch._dynamo.variables import builder, user_defined
from torch._dynamo.variables.builder import VariableBuilder, wrap_fx_proxy
from torch._dynamo.variables.builtin import SetAttrBuiltinVariable
from torch._dynamo.variables.functions import WrapperUserFunctionVariable
from torch._dynamo.variables.higher_order_ops import AutogradFunctionApplyVariable, CheckpointHigherOrderVariable

from staticgraph.errors import ArgumentError
from staticgraph.importers.torch import optimizers, stand_ins
from staticgraph.importers.torch.operators import recurrent
from staticgraph.importers.torch.sizes import branch_on

Tracer = Any  # Dynamo's InstructionTranslator.
Value = Any  # Dynamo's VariableTracker: its record of one Python value.
NONE = variables.ConstantVariable.create(None)

_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    torch.autograd.grad: stand_ins.grad,
    torch.autograd.backward: stand_ins.backward,
    torch.autograd.Variable: stand_ins.variable,
    torch.optim.Optimizer.zero_grad: stand_ins.optimizer_zero_grad,
    torch.nn.Module.zero_grad: stand_ins.module_zero_grad,
    torch.distributions.Distribution.__init__: stand_ins.distribution_init,
    torch.distributions.Distribution._validate_sample: stand_ins.nothing,
    torch.distributions.kl_divergence: stand_ins.kl_divergence,
    torch.nn.modules.transformer._detect_is_causal_mask: stand_ins.is_said_to_be_causal,
    torch.backends.mha.get_fastpath_enabled: stand_ins.nothing,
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
_VIEWS = ("T", "mT", "H", "mH", "real")
_GETATTR = "var_getattr" if hasattr(variables.TensorVariable, "var_getattr") else "tp_getattro_impl"  # Since 2.14.
_function_call = AutogradFunctionApplyVariable.call_function
_torch_call = variables.TorchInGraphFunctionVariable.call_function


def _example(proxy: Any) -> Any:
    return proxy.node.meta["example_value"] if isinstance(proxy, torch.fx.Proxy) else proxy


def _fake(x: Value) -> Any:
    return _example(x.as_proxy())


def _inline(tx: Tracer, function: Callable[..., Any], args: Any, kwargs: Any) -> Value:
    return variables.VariableTracker.build(tx, function).call_function(tx, list(args), kwargs)


def _guarded_attribute(tx: Tracer, x: Value, name: str) -> Value:
    """One that Dynamo would look up on its fake of the tensor."""
    source = AttrSource(x.source, name)
    scope = {"L": tx.output.local_scope, "G": tx.output.global_scope}
    return variables.VariableTracker.build(tx, eval(source.name, scope), source).realize()


def _known_tensors(tx: Tracer) -> dict[int, Value]:
    """The inputs and the leaves that were made inside, by the id of their fakes."""
    output = tx.output
    known = [*output.input_source_to_var.values(), *output.leaf_var_creation_order]
    return {id(_fake(x)): x for x in known if isinstance(x, variables.TensorVariable)}


def _leaves_behind(tx: Tracer, outputs: Value, wanted: Value = NONE) -> Value:
    known, reached, seen = _known_tensors(tx), set(), set()
    pending = [torch.autograd.graph.get_gradient_edge(_fake(y)).node for y in outputs.items if _fake(y).requires_grad]
    if len(pending) < len(outputs.items):
        raise ArgumentError("the loss depends on no tensor that requires a gradient")
    while pending:
        if (step := pending.pop()) is not None and step not in seen:
            seen.add(step)
            pending += [following for following, _ in step.next_functions]
            reached.update([id(step.variable)] if hasattr(step, "variable") else [])
    if not reached <= known.keys():
        raise ArgumentError("the gradient would flow on into a tensor that was computed outside; detach that tensor")
    leaves = [x for key, x in known.items() if key in reached and x.requires_grad]
    for x in leaves:
        if x.source is not None:
            install_guard(AttrSource(x.source, "is_leaf").make_guard(GuardBuilder.CONSTANT_MATCH))
    if not wanted.is_python_constant() or wanted.as_python_constant() is not None:
        if any(_fake(x).grad_fn is not None for x in wanted.items):
            raise ArgumentError("backward got inputs that are no leaves; use torch.autograd.grad")
        chosen = {id(_fake(x)) for x in wanted.items}
        leaves = [x for x in leaves if id(_fake(x)) in chosen]
    return variables.TupleVariable(leaves)


def _hooks_of(tx: Tracer, x: Value, kind: Value) -> Value:
    hooks = NONE if x.source is None else _guarded_attribute(tx, x, kind.as_python_constant())
    if isinstance(hooks, variables.ConstantVariable):
        return variables.TupleVariable([])
    return hooks.call_method(tx, "values", [], {})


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


def _plain_grad(tx: Tracer, *args: Value, **kwargs: Value) -> Value:
    with tx.output.shape_env.suppress_guards():  # We derive the gradients ourselves, for any sizes.
        return _torch_call(variables.TorchInGraphFunctionVariable(torch.autograd.grad), tx, list(args), kwargs)


def _set_requires_grad(tx: Tracer, x: Value, flag: Value) -> Value:
    x, requires, effects = x.realize(), bool(flag.as_python_constant()), tx.output.side_effects
    if _fake(x).requires_grad == requires:
        return NONE
    if _fake(x).grad_fn is not None:
        raise ArgumentError("only a leaf can be frozen; use detach()")
    _fake(x).requires_grad_(requires)
    x.requires_grad = requires
    tx.output.create_proxy("call_function", stand_ins.set_requires_grad, (x.as_proxy(), requires), {})
    if x.source is not None:
        effects.store_attr(x, "requires_grad", variables.ConstantVariable.create(requires))
    elif x not in tx.output.leaf_var_creation_order:
        tx.output.leaf_var_creation_order.append(x)
        effects.store_attr(x, "grad", NONE)
    return NONE


def _set_data(tx: Tracer, x: Value, data: Value) -> Value:
    old, new = _fake(x), _fake(data)
    if old.dtype != new.dtype or old.shape != new.shape:
        raise ArgumentError("assigning .data of another shape or dtype is not supported")
    torch.autograd.graph.increment_version(old)  # See _get_attribute.
    tx.output.create_proxy("call_function", stand_ins.set_data, (x.as_proxy(), data.as_proxy()), {})
    return NONE


def _update(tx: Tracer, optimizer: Value, place: Value, group: Value, weights: Value, gradients: Value) -> Value:
    """A call reads the group's numbers itself, but for those that the function may have changed by now."""
    install_guard(optimizer.source.make_guard(GuardBuilder.ID_MATCH))
    real = optimizer.value.param_groups[place.as_python_constant()]
    is_changed = tx.output.side_effects.is_modified(group.realize())
    assigned = {}
    for key in optimizers.settings_of(optimizer.value):
        if is_changed or any(isinstance(x, torch.Tensor) for x in torch.utils._pytree.tree_leaves(real[key])):
            assigned[key] = group.call_method(
                tx, "__getitem__", [variables.ConstantVariable.create(key)], {}
            ).as_proxy()
    args = place.as_python_constant(), weights.as_proxy(), gradients.as_proxy(), assigned
    node = tx.output.create_proxy("call_function", stand_ins.update, args, {}).node
    node.meta["optimizer"] = optimizer.value
    node.meta["sources"] = optimizer.source, weights.items
    torch.autograd.graph.increment_version([_fake(weight) for weight in weights.items])
    return NONE


def _begin(tx: Tracer) -> Value:
    """A mask is taken to select something. Many operators ask, and could not be traced without an answer."""
    sizes = tx.output.shape_env
    constrain = sizes._constrain_range_for_size
    sizes._constrain_range_for_size = lambda symbol, min=None, max=None: constrain(symbol, min or 1, max)
    return NONE


def _finish(tx: Tracer) -> Value:
    output = tx.output
    guarded = {guard.name for guard in output.guards}
    for node in output.graph.find_nodes(op="call_function", target=stand_ins.update):
        optimizer, weights = node.meta.pop("sources")
        if any(name.startswith(f"{optimizer.name}.state") for name in guarded):
            raise ArgumentError("the function uses the state of an optimizer that it also steps")
        for weight in weights:
            # The function zeroes this gradient before each use, so storing it would be wasted.
            if weight.source is not None and f"{weight.source.name}.grad" not in guarded:
                output.side_effects.store_attr(weight.realize(), "grad", NONE)
    # With these Dynamo would refuse a result that requires a gradient. Ours refuse the backward pass instead.
    output.autograd_grad_consumed_grad_fns.clear()
    output.leaf_var_creation_order.clear()
    return NONE


def _divergence_formula(tx: Tracer, p: Value, q: Value) -> Value:
    formula = torch.distributions.kl._dispatch_kl(p.as_python_constant(), q.as_python_constant())
    if formula is NotImplemented:
        raise ArgumentError(f"PyTorch has no divergence between {p.as_python_constant()} and {q.as_python_constant()}")
    return variables.VariableTracker.build(tx, formula)


def _refuse(tx: Tracer, why: Value) -> Value:
    raise ArgumentError(why.as_python_constant())


_PRIMITIVES: dict[Any, Callable[..., Value]] = {
    stand_ins.leaves_behind: _leaves_behind,
    stand_ins.hooks_of: _hooks_of,
    stand_ins.plain_grad: _plain_grad,
    stand_ins.set_requires_grad: _set_requires_grad,
    stand_ins.update: _update,
    stand_ins.divergence_formula: _divergence_formula,
    stand_ins.refuse: _refuse,
    stand_ins.begin: _begin,
}


def _python_call(tx: Tracer, callee: Value, args: Any, kwargs: Any, *rest: Any, **options: Any) -> Value | None:
    function = getattr(callee, "fn", None)
    if not inspect.isfunction(function):
        return None
    if function in _PRIMITIVES:
        return _PRIMITIVES[function](tx, *args, **kwargs)
    stand_in = stand_ins.optimizer_step if optimizers.is_fused_step(function) else _FUNCTIONS.get(function)
    return None if stand_in is None else _inline(tx, stand_in, args, kwargs)


def _library_call(callee: Value, tx: Tracer, args: Any, kwargs: Any) -> Value | None:
    """Of a function that Dynamo would put into the graph, or would skip."""
    function = callee.value
    if not (inspect.isroutine(function) or function is torch.autograd.Variable):
        return None
    if isinstance(getattr(function, "__self__", None), random.Random):
        _drawn_once()
    if function is warnings.warn and all(x.is_python_constant() for x in args[:2]):
        warnings.warn(*(x.as_python_constant() for x in args[:2]), stacklevel=1)  # Python too shows it only once.
        return NONE
    if function in _FUNCTIONS:
        return _inline(tx, _FUNCTIONS[function], args, kwargs)
    if function in recurrent.CELLS:
        fakes = torch.fx.node.map_aggregate([x.as_proxy() for x in args], _example)
        cell = variables.ConstantVariable.create(recurrent.CELLS[function])
        return _inline(tx, recurrent.whole_layer, [cell, *args], kwargs) if recurrent.can_stay_whole(fakes) else None
    if function in _FOR_SYMBOLS and any(_is_changing_float(x) for x in (*args, *kwargs.values())):
        return _inline(tx, _FOR_SYMBOLS[function], args, kwargs)
    if function in (torch.nn.functional.embedding, torch.nn.functional.embedding_bag):
        given = inspect.signature(function).bind(*args, **kwargs).arguments
        given.pop("sparse", None)  # A dense gradient gives the same step.
        return _torch_call(callee, tx, [], given)
    if "requires_grad" in kwargs and kwargs["requires_grad"].as_python_constant():
        made = callee.call_function(tx, args, {key: x for key, x in kwargs.items() if key != "requires_grad"})
        _set_requires_grad(tx, made, kwargs["requires_grad"])
        return made
    return None


def _is_changing_float(x: Value) -> bool:
    return isinstance(x.realize(), variables.SymNodeVariable) and x.python_type() is float


def _checkpoint(callee: Value, tx: Tracer, args: Any, kwargs: Any) -> Value | None:
    is_reentrant = kwargs.get("use_reentrant", NONE).as_python_constant() is not False
    if is_reentrant and not any(x.is_tensor() and x.requires_grad for x in args):
        return _inline(tx, stand_ins.untracked_checkpoint, args, kwargs)
    return None


def _plain_optimizer(maker: Any, value: Any) -> Value | None:
    """Dynamo's own record of an optimizer loses writes to its attributes, and marks the user's parameters."""
    return maker.wrap_user_defined(value) if isinstance(value, torch.optim.Optimizer) else None


def _always_an_input(x: Any) -> str | None:
    """``torch.compile`` may have marked a parameter as a constant of its graphs."""
    return "unguarded" if getattr(x, "_dynamo_static_input_type", None) == "guarded" else None


def _method_call(x: Value, tx: Tracer, name: str, args: Any, kwargs: Any) -> Value | None:
    if name in _REFUSED_METHODS:
        raise ArgumentError(f"{name} is not supported inside the function; use an autograd.Function or autograd.grad")
    return _inline(tx, _METHODS[name], [x, *args], kwargs) if name in _METHODS else None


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


def _set_attribute(setter: Value, tx: Tracer, args: Any, kwargs: Any) -> Value | None:
    x, name, value = args
    if not x.is_tensor() or not name.is_python_constant():
        return None
    handler = {"requires_grad": _set_requires_grad, "data": _set_data}.get(name.as_python_constant())
    return None if handler is None else handler(tx, x, value)


def _drawn_once(*call: Any, **options: Any) -> None:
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


def _is_skipped(filename: str | None, *rest: Any, **options: Any) -> Any:
    """Dynamo does not enter the schedulers, which also wrap their optimizer's step."""
    return trace_rules.SkipResult(False, "a scheduler") if filename == torch.optim.lr_scheduler.__file__ else None


_HOOKS: list[tuple[Any, str, Callable[..., Value | None]]] = [
    (InstructionTranslatorBase, "inline_user_function_return", _python_call),
    (variables.TorchInGraphFunctionVariable, "call_function", _library_call),
    (variables.SkipFunctionVariable, "call_function", _library_call),
    (variables.TensorVariable, "call_method", _method_call),
    (variables.TensorVariable, _GETATTR, _get_attribute),
    (trace_rules, "check_file", _is_skipped),
    (SetAttrBuiltinVariable, "call_function", _set_attribute),
    (variables.misc.DebuggingVariable, "call_function", _print),
    (variables.misc.LoggingLoggerVariable, "call_method", _log),
    (variables.SymNodeVariable, "evaluate_expr", _branch),
    (WrapperUserFunctionVariable, "call_function", _cached_call),
    (variables.RandomVariable, "call_method", _drawn_once),
    (user_defined, "call_random_fn", _drawn_once),
    (variables.UserDefinedClassVariable, "call_function", _library_call),
    (AutogradFunctionApplyVariable, "call_function", _differentiable_backward),
    (CheckpointHigherOrderVariable, "_call_function", _checkpoint),
    (VariableBuilder, "_wrap", _plain_optimizer),
    (builder, "get_static_address_type", _always_an_input),
    (InliningInstructionTranslator, "get_globals_source_and_value", _foreign_global),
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
def standing_in(at_the_end: Callable[[Any], None]) -> Iterator[None]:
    """``at_the_end`` gets Dynamo's records when the function has returned. Afterwards they are cleared."""

    def finish(tx: Tracer) -> Value:
        at_the_end(tx.output)
        return _finish(tx)

    with torch._dynamo.convert_frame.compile_lock, contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(_PRIMITIVES, {stand_ins.finish: finish}))
        for owner, name, hook in _HOOKS:
            method = _wrapped(getattr(owner, name), hook, threading.get_ident())
            stack.enter_context(mock.patch.object(owner, name, method))
        yield
