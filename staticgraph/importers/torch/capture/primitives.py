"""What each primitive of ``stand_ins.py`` does, in terms of Dynamo's records."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource

from staticgraph.errors import ArgumentError
from staticgraph.importers.torch import optimizer_kinds
from staticgraph.importers.torch.capture import stand_ins

Tracer = Any  # Dynamo's InstructionTranslator.
Value = Any  # Dynamo's VariableTracker: its record of one Python value.
NONE = variables.ConstantVariable.create(None)
torch_call = variables.TorchInGraphFunctionVariable.call_function


def example(proxy: Any) -> Any:
    return proxy.node.meta["example_value"] if isinstance(proxy, torch.fx.Proxy) else proxy


def fake(x: Value) -> Any:
    return example(x.as_proxy())


def inline(tx: Tracer, function: Callable[..., Any], args: Any, kwargs: Any) -> Value:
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
    return {id(fake(x)): x for x in known if isinstance(x, variables.TensorVariable)}


def _leaves_behind(tx: Tracer, outputs: Value, wanted: Value = NONE) -> Value:
    known, reached, seen = _known_tensors(tx), set(), set()
    pending = [torch.autograd.graph.get_gradient_edge(fake(y)).node for y in outputs.items if fake(y).requires_grad]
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
    if isinstance(wanted, variables.ListVariable):
        if any(fake(x).grad_fn is not None for x in wanted.items):
            raise ArgumentError("backward got inputs that are no leaves; use torch.autograd.grad")
        chosen = {id(fake(x)) for x in wanted.items}
        leaves = [x for x in leaves if id(fake(x)) in chosen]
    return variables.TupleVariable(leaves)


def _hooks_of(tx: Tracer, x: Value, kind: Value) -> Value:
    hooks = NONE if x.source is None else _guarded_attribute(tx, x, kind.as_python_constant())
    if isinstance(hooks, variables.ConstantVariable):
        return variables.TupleVariable([])
    return hooks.call_method(tx, "values", [], {})


def _plain_grad(tx: Tracer, *args: Value, **kwargs: Value) -> Value:
    with tx.output.shape_env.suppress_guards():  # We derive the gradients ourselves, for any sizes.
        return torch_call(variables.TorchInGraphFunctionVariable(torch.autograd.grad), tx, list(args), kwargs)


def set_requires_grad(tx: Tracer, x: Value, flag: Value) -> Value:
    x, requires, effects = x.realize(), bool(flag.as_python_constant()), tx.output.side_effects
    if fake(x).requires_grad == requires:
        return NONE
    if fake(x).grad_fn is not None:
        raise ArgumentError("only a leaf can be frozen; use detach()")
    fake(x).requires_grad_(requires)
    x.requires_grad = requires
    tx.output.create_proxy("call_function", stand_ins.set_requires_grad, (x.as_proxy(), requires), {})
    if x.source is not None:
        effects.store_attr(x, "requires_grad", variables.ConstantVariable.create(requires))
    elif x not in tx.output.leaf_var_creation_order:
        tx.output.leaf_var_creation_order.append(x)
        effects.store_attr(x, "grad", NONE)
    return NONE


def set_data(tx: Tracer, x: Value, data: Value) -> Value:
    old, new = fake(x), fake(data)
    if old.dtype != new.dtype or old.shape != new.shape:
        raise ArgumentError("assigning .data of another shape or dtype is not supported")
    torch.autograd.graph.increment_version(old)  # So that autograd refuses a stale value, as for a write through .data.
    tx.output.create_proxy("call_function", stand_ins.set_data, (x.as_proxy(), data.as_proxy()), {})
    return NONE


def _update(tx: Tracer, optimizer: Value, place: Value, group: Value, weights: Value, gradients: Value) -> Value:
    """A call reads the group's numbers itself, but for those that the function may have changed by now."""
    install_guard(optimizer.source.make_guard(GuardBuilder.ID_MATCH))
    real = optimizer.value.param_groups[place.as_python_constant()]
    is_changed = tx.output.side_effects.is_modified(group.realize())
    assigned = {}
    for key in optimizer_kinds.settings_of(optimizer.value):
        if is_changed or any(isinstance(x, torch.Tensor) for x in torch.utils._pytree.tree_leaves(real[key])):
            setting = group.call_method(tx, "__getitem__", [variables.ConstantVariable.create(key)], {})
            assigned[key] = setting.as_proxy()
    args = place.as_python_constant(), weights.as_proxy(), gradients.as_proxy(), assigned
    node = tx.output.create_proxy("call_function", stand_ins.update, args, {}).node
    node.meta["optimizer"] = optimizer.value
    node.meta["sources"] = optimizer.source, weights.items
    torch.autograd.graph.increment_version([fake(weight) for weight in weights.items])
    return NONE


def _begin(tx: Tracer) -> Value:
    """A mask is taken to select something. Many operators ask, and could not be traced without an answer."""
    sizes = tx.output.shape_env
    constrain = sizes._constrain_range_for_size
    sizes._constrain_range_for_size = lambda symbol, min=None, max=None: constrain(symbol, min or 1, max)
    return NONE


def finish(tx: Tracer) -> Value:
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


def _is_lazy(tx: Tracer, kind: Value, name: Value) -> Value:
    attribute = inspect.getattr_static(kind.as_python_constant(), name.as_python_constant(), None)
    return variables.VariableTracker.build(tx, isinstance(attribute, torch.distributions.utils.lazy_property))


def _refuse(tx: Tracer, why: Value) -> Value:
    raise ArgumentError(why.as_python_constant())


PRIMITIVES: dict[Any, Callable[..., Value]] = {
    stand_ins.leaves_behind: _leaves_behind,
    stand_ins.hooks_of: _hooks_of,
    stand_ins.plain_grad: _plain_grad,
    stand_ins.set_requires_grad: set_requires_grad,
    stand_ins.update: _update,
    stand_ins.divergence_formula: _divergence_formula,
    stand_ins.is_lazy: _is_lazy,
    stand_ins.refuse: _refuse,
    stand_ins.begin: _begin,
}
