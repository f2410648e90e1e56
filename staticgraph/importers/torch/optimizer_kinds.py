"""The optimizers of ``torch.optim`` that run by our formulas, and what each keeps in its groups and its state."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

import torch

from staticgraph.errors import ArgumentError
from staticgraph.optim import formulas


class Kind(NamedTuple):
    formula: formulas.Formula
    numbers: tuple[str, ...]  # Beside the rate and the weight decay.
    flags: tuple[str, ...]  # Beside maximize.
    slots: dict[str, str]  # PyTorch's name for each.


_MOMENTS = {"m": "exp_avg", "v": "exp_avg_sq", "v_max": "max_exp_avg_sq", "u": "exp_inf", "mu_product": "mu_product"}
_AVERAGES = {"ms": "square_avg", "mg": "grad_avg", "ms_step": "acc_delta", "v": "momentum_buffer"}
_DECOUPLED = "decoupled_weight_decay"
_KINDS = {
    torch.optim.SGD: Kind(formulas.sgd, ("momentum", "dampening"), ("nesterov",), _AVERAGES),
    torch.optim.Adam: Kind(formulas.adam, ("eps", "betas"), ("amsgrad", _DECOUPLED), _MOMENTS),
    torch.optim.NAdam: Kind(formulas.nadam, ("eps", "momentum_decay", "betas"), (_DECOUPLED,), _MOMENTS),
    torch.optim.RAdam: Kind(formulas.radam, ("eps", "betas"), (_DECOUPLED,), _MOMENTS),
    torch.optim.Adamax: Kind(formulas.adamax, ("eps", "betas"), (), _MOMENTS),
    torch.optim.RMSprop: Kind(formulas.rmsprop, ("eps", "alpha", "momentum"), ("centered",), _AVERAGES),
    torch.optim.Adagrad: Kind(formulas.adagrad, ("eps", "lr_decay"), (), {"sum": "sum"}),
    torch.optim.Adadelta: Kind(formulas.adadelta, ("eps", "rho"), (), _AVERAGES),
}
_STEPS = {inspect.unwrap(kind.step) for kind in _KINDS}


def is_fused_step(function: Any) -> bool:
    """Only the innermost wrapper counts. Dynamo traces those around it, and so the hooks and a subclass's own code."""
    if function.__code__.co_name != "_use_grad":
        return False
    if function.__wrapped__ not in _STEPS:
        fused = ", ".join(kind.__name__ for kind in _KINDS)
        raise ArgumentError(f"{function.__qualname__} is not supported, but AdamW, {fused} are")
    return True


def kind_of(optimizer: Any) -> Kind:
    return next(_KINDS[kind] for kind in type(optimizer).__mro__ if kind in _KINDS)


def numbers_of(optimizer: Any) -> tuple[str, ...]:
    return "lr", "weight_decay", *kind_of(optimizer).numbers


def flags_of(optimizer: Any) -> tuple[str, ...]:
    return "maximize", "differentiable", *kind_of(optimizer).flags


def settings_of(optimizer: Any) -> tuple[str, ...]:
    """The keys of a group that a step reads."""
    return *numbers_of(optimizer), *flags_of(optimizer)
