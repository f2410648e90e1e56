"""What Dynamo traces in place of the parts of PyTorch at which it would break the graph.

A stand-in is plain Python, which Dynamo inlines with its usual guards and side effects. Where Python cannot say what
is needed, it calls a primitive: a function without a body, whose meaning in the trace ``primitives.py`` gives.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.distributions import constraints
from torch.fx.experimental.symbolic_shapes import guard_scalar


# Primitives. The first three also become nodes of Dynamo's graph.
def set_requires_grad(x: torch.Tensor, requires: bool) -> None:
    """``x.requires_grad = requires``."""


def set_data(x: torch.Tensor, data: torch.Tensor) -> None:
    """``x.data = data``."""


def update(optimizer: Any, place: int, group: dict[str, Any], weights: list[Any], gradients: list[Any]) -> None:
    """A step of the optimizer's formula for one of its groups."""


def leaves_behind(outputs: list[Any], wanted: list[Any] | None = None) -> Any:
    """The tensors whose ``.grad`` a backward pass from ``outputs`` may reach: all, or those that are ``wanted``."""


def hooks_of(leaf: torch.Tensor, kind: str) -> Any:
    """The functions that were registered on a tensor."""


def plain_grad(*args: Any, **kwargs: Any) -> Any:
    """``torch.autograd.grad``, without the hooks of its inputs."""


def divergence_formula(p: type, q: type) -> Any:
    """The function that is registered for two kinds of distribution."""


def is_lazy(kind: type, name: str) -> Any:
    """Whether a kind of distribution computes this attribute at its first use."""


def refuse(why: str) -> None:
    """End the trace with an error."""


def begin() -> None:
    """The function is about to be called."""


def finish() -> None:
    """The function has returned."""


def _listed(value: Any) -> list[Any]:
    return [value] if isinstance(value, torch.Tensor) else list(value)


def _hooked(x: torch.Tensor, gradient: Any) -> Any:
    if gradient is not None:
        for hook in hooks_of(x, "_backward_hooks"):
            changed = hook(gradient)
            gradient = gradient if changed is None else changed
    return gradient


def grad(
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    xs = _listed(inputs)
    leaves_behind(_listed(outputs))  # It refuses a history that began outside the function.
    gradients = plain_grad(
        outputs,
        xs,
        grad_outputs,
        retain_graph=retain_graph,
        create_graph=create_graph,
        allow_unused=allow_unused,
        is_grads_batched=is_grads_batched,
        materialize_grads=materialize_grads,
    )
    with torch.set_grad_enabled(create_graph):
        return tuple([_hooked(x, gradients[place]) for place, x in enumerate(xs)])


def backward(
    tensors: Any,
    grad_tensors: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    leaves = leaves_behind(_listed(tensors), None if inputs is None else _listed(inputs))
    if not leaves:
        return
    gradients = grad(tensors, leaves, grad_tensors, retain_graph, create_graph, allow_unused=True)
    with torch.set_grad_enabled(create_graph):
        for place, leaf in enumerate(leaves):
            gradient = gradients[place]
            if gradient is None:
                continue
            if leaf.grad is None:
                leaf.grad = gradient.clone()
            elif create_graph:
                leaf.grad = leaf.grad + gradient
            else:
                leaf.grad.add_(gradient)
            for hook in hooks_of(leaf, "_post_accumulate_grad_hooks"):
                hook(leaf)


def tensor_backward(
    x: torch.Tensor, gradient: Any = None, retain_graph: Any = None, create_graph: bool = False, inputs: Any = None
) -> None:
    backward(x, gradient, retain_graph, create_graph, inputs)


def requires_grad_(x: torch.Tensor, requires_grad: bool = True) -> torch.Tensor:
    set_requires_grad(x, requires_grad)
    return x


def _zero(weights: Any, set_to_none: bool) -> None:
    for weight in weights:
        if set_to_none:
            weight.grad = None  # Without a look at the old one, so that one trace serves whatever was there.
        elif weight.grad is not None:
            weight.grad.detach().zero_()


def all_weights(optimizer: Any) -> list[Any]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def optimizer_zero_grad(optimizer: Any, set_to_none: bool = True) -> None:
    _zero(all_weights(optimizer), set_to_none)


def module_zero_grad(module: Any, set_to_none: bool = True) -> None:
    _zero(module.parameters(), set_to_none)


def optimizer_step(optimizer: Any, closure: Callable[[], Any] | None = None) -> Any:
    loss = None
    if closure is not None:
        with torch.enable_grad():
            loss = closure()
    for place, group in enumerate(optimizer.param_groups):
        weights = [weight for weight in group["params"] if weight.grad is not None]
        if weights:
            update(optimizer, place, group, weights, [weight.grad for weight in weights])
    return loss


def distribution_init(
    distribution: Any, batch_shape: Any = (), event_shape: Any = (), validate_args: Any = None
) -> None:
    """Its checks branch on the values of its arguments. Here they are assertions, which refuse the call."""
    distribution._batch_shape = torch.Size(batch_shape)
    distribution._event_shape = torch.Size(event_shape)
    if validate_args is not None:
        distribution._validate_args = validate_args
    if not distribution._validate_args or not _defines(distribution, "arg_constraints"):
        return
    kind = type(distribution)
    for name, constraint in distribution.arg_constraints.items():
        is_given = name in distribution.__dict__ or not is_lazy(kind, name)
        if is_given and not isinstance(constraint, constraints._Dependent):
            _check_constraint(constraint, getattr(distribution, name), f"the constraint on {name} of {kind.__name__}")


def geometric_init(distribution: Any, probs: Any = None, logits: Any = None, validate_args: Any = None) -> None:
    """The one distribution with a check of its own."""
    if (probs is None) == (logits is None):
        raise ValueError("Geometric takes either probs or logits")
    (value,) = torch.distributions.utils.broadcast_all(logits if probs is None else probs)
    setattr(distribution, "logits" if probs is None else "probs", value)
    distribution_init(distribution, value.shape, (), validate_args)
    if distribution._validate_args and probs is not None:
        _check_constraint(constraints.positive, value, "the constraint on probs of Geometric")


def validate_sample(distribution: Any, value: torch.Tensor) -> None:
    event_shape, kind = distribution._event_shape, type(distribution).__name__
    if value.shape[value.dim() - len(event_shape) :] != event_shape:
        raise ValueError(f"the last sizes of a value must be the event shape of {kind}")
    if _defines(distribution, "support"):
        _check_constraint(distribution.support, value, f"the test that a value is in the support of {kind}")


def _defines(distribution: Any, name: str) -> bool:
    return getattr(type(distribution), name) is not getattr(torch.distributions.Distribution, name)


def _check_constraint(constraint: Any, value: torch.Tensor, what: str) -> None:
    if isinstance(constraint, constraints._PositiveDefinite):  # Its own check branches on the value.
        is_symmetric = torch.isclose(value, value.mT, atol=1e-6).all()
        torch._assert_async(is_symmetric & (torch.linalg.cholesky_ex(value).info == 0).all(), what)
    else:
        torch._assert_async(constraint.check(value).all(), what)


def kl_divergence(p: Any, q: Any) -> Any:
    return divergence_formula(type(p), type(q))(p, q)


def batch_norm(
    input: torch.Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    eps = guard_scalar(eps)
    if not training or running_mean is None:
        return torch.nn.functional.batch_norm(input, running_mean, running_var, weight, bias, training, 0.0, eps)
    mean, var = torch.zeros_like(running_mean), torch.zeros_like(running_var)
    y = torch.nn.functional.batch_norm(input, mean, var, weight, bias, True, 1.0, eps)
    running_mean.add_((mean - running_mean) * momentum)
    running_var.add_((var - running_var) * momentum)
    return y


def dropout(input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if not training:
        return input
    factor = (torch.rand_like(input) >= p).to(input.dtype) * (1 / max(1 - p, 1e-12))
    return input.mul_(factor) if inplace else input * factor


def variable(data: torch.Tensor, requires_grad: bool = False) -> torch.Tensor:
    return requires_grad_(data.detach(), requires_grad)


def untracked_checkpoint(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """A reentrant checkpoint whose arguments need no gradient has no backward pass."""
    with torch.no_grad():
        return function(*args)


def nothing(*args: Any, **kwargs: Any) -> None:
    return None


def encoder_forward(
    encoder: Any, src: torch.Tensor, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None
) -> Any:
    """In evaluation PyTorch drops padding that comes last in every row, and gives zeros there."""
    first, padding = encoder.layers[0], src_key_padding_mask
    may_drop = torch.backends.mha._is_fastpath_enabled and encoder.use_nested_tensor and not first.training
    needs_gradient = torch.is_grad_enabled() and any([x.requires_grad for x in (src, *first.parameters())])  # noqa: C419
    if padding is None or mask is not None or src.dim() != 3 or needs_gradient or not may_drop:
        return torch.nn.TransformerEncoder.forward(encoder, src, mask, padding, is_causal)
    dropped = padding != 0
    is_last = (dropped[:, 1:] | ~dropped[:, :-1]).all()
    if not encoder.mask_check:
        torch._assert_async(is_last, "the padding must come last, with mask_check=False")
    for layer in encoder.layers:
        src = layer(src, src_key_padding_mask=padding)
    src = src.masked_fill(dropped[..., None] & is_last, 0)
    return src if encoder.norm is None else encoder.norm(src)


def is_said_to_be_causal(mask: Any, is_causal: Any = None, size: Any = None) -> bool:
    """PyTorch would read the mask's values, for a hint that changes no result."""
    return is_causal is True
