"""Times and checks the cases of ``function_cases.py``."""

import statistics
import time
from functools import partial

import numpy as np
import torch

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn

from .function_cases import SIZES, cases, uniform
from .harness import KEEP_HEAP, Child, chosen, timed

TURN_SECONDS = 0.012
TOLERANCE = 2e-3  # Of the largest element. PyTorch's float32 sums of a million terms drift nearly as far.
GOAL = 1.5


def leaves(tree):
    return [leaf for branch in tree for leaf in leaves(branch)] if isinstance(tree, list | tuple) else [tree]


def address(tensor):
    return tensor.untyped_storage().data_ptr()


def with_views_copied(call, operands):
    """We return arrays of their own, so PyTorch must copy a result that is only a view of an operand."""
    given = set(map(address, operands))
    views = [address(y) in given or (0 in y.stride() and not y.is_contiguous()) for y in leaves(call())]
    if not any(views):
        return call
    copy = partial(torch.clone, memory_format=torch.contiguous_format)
    result = call()
    if isinstance(result, torch.Tensor):
        return lambda: call().contiguous() if not result.is_contiguous() else call().clone()
    return lambda: [copy(y) if is_view else y for y, is_view in zip(leaves(call()), views, strict=True)]


class Pair:
    """One case as two calls without arguments, ours and PyTorch's."""

    def __init__(self, case, threads):
        self.case, self.threads = case, threads
        self.inputs = [sg.input(f"x{place}", array.shape, array.dtype) for place, array in enumerate(case.operands)]
        self.tensors = list(map(torch.from_numpy, case.operands))
        self.their_call = partial(case.theirs, *self.tensors)
        self.parameters, self.weights = {}, {}
        if case.is_layer:
            layer = case.ours()
            self.results = layer(*self.inputs, train=True)
            self.parameters = dict(layer.named_parameters())
            self.weights = {name: torch.tensor(variable.value) for name, variable in self.parameters.items()}
            self.their_call = partial(case.theirs, self.weights, *self.tensors)
        else:
            self.results = case.ours(*self.inputs)

    def _compiled(self, inputs, results, arrays):
        return partial(sg.compile(inputs, results, backend="native", threads=self.threads), *arrays)

    def forward(self):
        ours = self._compiled(self.inputs, self.results, self.case.operands)
        return ours, with_views_copied(self.their_call, self.tensors)

    def gradient(self):
        """The results, and the gradients of all floats for given gradients of the results. None if it has none."""
        results = leaves(self.results)
        places = [place for place, y in enumerate(results) if y.dtype.kind == "f"]
        pairs = zip([*self.inputs, *self.parameters.values()], [*self.tensors, *self.weights.values()], strict=True)
        sources = {x: tensor for x, tensor in pairs if x.dtype.kind == "f"}
        if not (self.case.has_gradient and places and sources):
            return None
        seeds = [np.asarray(uniform(results[place].shape), results[place].dtype) for place in places]
        given = [sg.input(f"g{place}", seed.shape, seed.dtype) for place, seed in enumerate(seeds)]
        total = sum(F.cast(F.sum(results[place] * g), "float32") for place, g in zip(places, given, strict=True))
        gradients = sg.grad(total, list(sources))
        ours = self._compiled([*self.inputs, *given], [*results, *gradients], [*self.case.operands, *seeds])
        wanted = [tensor.requires_grad_() for tensor in sources.values()]
        their_seeds = list(map(torch.from_numpy, seeds))

        def theirs():
            ys = leaves(self.their_call())
            shaped = [
                seed if seed.ndim == ys[k].ndim else seed[None] for k, seed in zip(places, their_seeds, strict=True)
            ]
            return [*ys, *torch.autograd.grad([ys[place] for place in places], wanted, shaped)]

        return ours, with_views_copied(theirs, [*self.tensors, *their_seeds])


def agree(ours, theirs, is_random):
    ours, theirs = leaves(ours), [y.detach().numpy() for y in leaves(theirs)]
    if [y.squeeze().shape for y in ours] != [y.squeeze().shape for y in theirs]:
        return False
    if is_random:
        return True
    floor = 1e-3 * max(float(np.abs(y).max()) for y in theirs)  # For a gradient that is zero but for rounding.
    for mine, other in zip(ours, theirs, strict=True):
        mine, other = mine.astype("f8").ravel(), other.astype("f8").ravel()
        if not np.abs(mine - other).max() <= TOLERANCE * max(floor, np.abs(other).max()):
            return False
    return True


def least_seconds(calls, rounds):
    """The fastest call of each, in turns. That leaves out the calls that the other's spinning threads have slowed."""
    least = [float("inf")] * len(calls)
    for _ in range(rounds):
        for place, call in enumerate(calls):
            end = time.perf_counter() + TURN_SECONDS
            least[place] = min(least[place], timed(call))
            while time.perf_counter() < end:
                least[place] = min(least[place], timed(call))
    return least


def measured(case, threads, rounds):
    """For each pass: its name, both times, and whether the results agree."""
    pair = Pair(case, threads)
    for name, make_calls in (("forward", pair.forward), ("gradient", pair.gradient)):
        if calls := make_calls():
            agrees = agree(*(call() for call in calls), case.is_random)
            yield name, *least_seconds(calls, rounds), agrees


def not_covered(families):
    public = {name: getattr(module, name) for module in (F, nn) for name in module.__all__}
    covered = [public[name] for name in families if name in public]
    return [name for name, value in public.items() if callable(value) and value not in covered]


def rows(names, threads, rounds):
    threads = threads or torch.get_num_threads()
    torch.set_num_threads(threads)
    families = {}
    for at_each_size in zip(*map(cases, SIZES.values()), strict=True):
        families.setdefault(at_each_size[0].name.split()[0], []).append(at_each_size)
    ratios, different = {}, []
    for at_each_size in (each for family in chosen(families, names).values() for each in family):
        row = {"function".ljust(37): at_each_size[0].name}
        for size, case in zip(SIZES, at_each_size, strict=True):
            row |= {f"{size} {name}".ljust(18): "" for name in ("forward", "gradient")}
            for name, ours, theirs, agrees in measured(case, threads, rounds):
                label = f"{case.name}, {size} {name}"
                ratios[label] = ours / theirs
                row[f"{size} {name}".ljust(18)] = f"{ours / theirs:5.2f} {ours * 1e6:8.1f} us"
                if not agrees:
                    different.append(label)
        yield row
    if not names:
        yield f"Not covered: {', '.join(not_covered(families))}."
    yield "The worst:"
    for label in sorted(ratios, key=ratios.get, reverse=True)[:10]:
        yield {"case".ljust(55): label, "multiple of PyTorch's time": f"{ratios[label]:.2f}"}
    over = sum(ratio > GOAL for ratio in ratios.values())
    mean = statistics.geometric_mean(ratios.values())
    yield f"{len(ratios)} timings on {threads} threads: geometric mean {mean:.2f}, {over} over {GOAL}."
    if different:
        raise SystemExit(f"The results differ from PyTorch's: {'; '.join(different)}")


def functions(*names, threads=0, rounds=3):
    """Times whole calls of each function and layer, or of those named, and checks their results against PyTorch's.

    A cell has our time as a multiple of PyTorch's, and then our time. A gradient's time includes the forward pass.
    Where PyTorch returns a view of an operand, it copies that, as we do. The allocator keeps its pages, so that neither
    engine pays for fresh ones. With threads 0, both take as many as PyTorch would.
    """
    with Child(rows, names, threads, rounds, env=KEEP_HEAP) as child:
        yield from child
