"""Checks a formula, or a sample of PyTorch's own test suite, through ``sg.from_torch``: values and gradients."""

import random
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils import _pytree as tree

import staticgraph as sg

PLAIN = (torch.float32, torch.float64, torch.int32, torch.int64, torch.bool)


class Formula(torch.nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula = formula

    def forward(self, x):
        return self.formula(x)


def assert_agrees(formula, x, backends=("numpy",), example=None):
    """``formula`` gives a list. With an ``example`` to trace it on, the sizes in which that differs are free."""
    x, example = x.detach().requires_grad_(x.is_floating_point()), x if example is None else example
    free = {axis: torch.export.Dim.DYNAMIC for axis in range(x.ndim) if x.shape[axis] != example.shape[axis]}
    model, expected = sg.from_torch(Formula(formula), example, dynamic_shapes=[free] if free else None), formula(x)
    ys = model(*model.inputs)
    for y, want in list(zip(ys, expected, strict=True)):
        if want.requires_grad:
            seed = torch.randn_like(want)
            ys.append(sg.grad(y, model.inputs[0], seed.numpy()))
            expected += torch.autograd.grad(want, x, seed, retain_graph=True)
    for backend in backends:
        results = sg.compile(model.inputs, ys, backend=backend)(x.detach())
        torch.testing.assert_close([torch.from_numpy(result) for result in results], list(expected))


class Sample(torch.nn.Module):
    """A call, as a module of the call's tensors."""

    def __init__(self, callee, args, kwargs):
        super().__init__()
        self.callee = callee
        leaves, self.form = tree.tree_flatten((tuple(args), kwargs))
        self.tensors = [x.detach().clone(memory_format=torch.contiguous_format) for x in leaves if torch.is_tensor(x)]
        self.others = [... if torch.is_tensor(x) else (x,) for x in leaves]

    def forward(self, *tensors):
        rest = iter(tensors)
        args, kwargs = tree.tree_unflatten([next(rest) if x is ... else x[0] for x in self.others], self.form)
        return [y for y in tree.tree_leaves(self.callee(*args, **kwargs)) if torch.is_tensor(y)]


def _is_plain(tensors):
    return bool(tensors) and all(x.dtype in PLAIN and x.layout == torch.strided for x in tensors)


def _eager(make):
    """A sample, its outputs, their seeds, and the gradients by input or weight. None unless it is fit to compare."""
    try:
        sample = make()
        inputs = [x.clone().requires_grad_(x.is_floating_point()) for x in sample.tensors]
        buffers, stream = [x.clone() for x in sample.buffers()], torch.get_rng_state()
        with mock.patch("torch.manual_seed"), mock.patch("torch.set_rng_state"):
            outputs = sample(*inputs)
        is_random = not stream.equal(torch.get_rng_state())
        if is_random or not (_is_plain(inputs) and _is_plain(outputs)) or not all(x.numel() for x in inputs):
            return None
        seeds = {place: torch.randn_like(y) for place, y in enumerate(outputs) if y.requires_grad}
        sources = {key: x for key, x in [*enumerate(inputs), *sample.named_parameters()] if x.requires_grad}
        ys = [outputs[place] for place in seeds]
        found = torch.autograd.grad(ys, [*sources.values()], [*seeds.values()], allow_unused=True) if ys else ()
    except (RuntimeError, TypeError, ValueError, NotImplementedError):
        return None
    for buffer, before in zip(sample.buffers(), buffers):
        buffer.data.copy_(before)
    gradients = {key: g.to_dense() for key, g in zip(sources, found) if g is not None and g.to_dense().isfinite().all()}
    return sample, outputs, seeds, gradients


def _compare(sample, outputs, seeds, gradients):
    model = sg.from_torch(sample, sample.tensors)
    ys, sources = model(*model.inputs, train=True), dict([*enumerate(model.inputs), *model.named_parameters()])
    given = [seed.numpy() for seed in seeds.values()]
    found = sg.grad([ys[place] for place in seeds], [sources[key] for key in gradients], given) if gradients else []
    found = [np.zeros(want.shape, "f4") if g is None else g for g, want in zip(found, gradients.values())]
    results = sg.compile(model.inputs, [*ys, *found], backend="numpy")(*sample.tensors)
    for got, want in zip(results, [*outputs, *gradients.values()], strict=True):
        want = want.detach().double().numpy()
        scale = np.abs(want[np.isfinite(want)]).max(initial=1e-2)
        np.testing.assert_allclose(got.astype("f8"), want, rtol=0, atol=1e-3 * scale, strict=True)


def check(list_makers, is_refused):
    """One sample, chosen by a fixed seed. Without any that PyTorch itself can compare here, there is nothing to do."""
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        makers = list_makers()
        random.Random(0).shuffle(makers)
        case = next(filter(None, map(_eager, makers)), None)
        if case is None:
            pytest.skip("its samples are random, or have no plain tensors")
        if is_refused:
            with pytest.raises(sg.Error):
                _compare(*case)
        else:
            _compare(*case)
