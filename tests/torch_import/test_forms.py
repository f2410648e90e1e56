"""How the importer translates the arguments of windows, scatters, resizing and integer arithmetic."""

import itertools

import pytest
import torch

import staticgraph as sg
from tests.torch_import.samples import Formula, assert_agrees

T = torch.nn.functional
IMAGE, LARGER = (2, 4, 9, 8), (3, 4, 13, 12)


def normal(*shape):
    torch.manual_seed(0)
    return torch.randn(shape, dtype=torch.float64)


def pools(x, kernel, stride, pad, ceil):
    window = kernel, stride, pad
    return [
        *T.max_pool2d(x, *window, (2, 1), ceil, return_indices=True),
        *T.max_pool2d(x[0].round(), *window, 1, ceil, return_indices=True),
        *(T.avg_pool2d(x, *window, ceil, *options) for options in [(False,), (True,), (True, 5)]),
    ]


@pytest.mark.parametrize("ceil", [False, True])
def test_pooling(ceil):
    windows = list(itertools.product([2, (3, 4)], [1, (2, 3), 4], [0, 1]))
    assert_agrees(lambda x: [y for window in windows for y in pools(x, *window, ceil)], normal(*IMAGE))


def test_pooling_of_integers():
    x = (normal(*IMAGE) * 1e9).int()
    assert_agrees(lambda x: [*T.max_pool2d(x, 3, 2, 1, return_indices=True), T.max_pool2d(x.to(torch.int8), 2)], x)
    with pytest.raises(sg.ArgumentError, match="int64"):
        sg.from_torch(Formula(lambda x: T.max_pool2d(x, 2)), x.long())(x.long())


def test_transposed_convolutions():
    def formula(x):
        w, b = x.reshape(4, 2, -1)[..., :6].reshape(4, 2, 3, 2), x[0, :, 0, 0]
        options = [(2, 1, 1, 2, 1), ((3, 1), (0, 2), (2, 0), 2, 1), (1, 1, 2, 2, 3), ((2, 1), 0, (1, 1), 2, 2)]
        return [T.conv_transpose2d(x, w, b, *own) for own in options]

    assert_agrees(formula, normal(*IMAGE))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_resizing_against_aliasing(mode):
    options = [{"size": (4, 11)}, {"size": (9, 3)}, {"scale_factor": (0.4, 1.7)}]
    assert_agrees(lambda x: [T.interpolate(x, mode=mode, antialias=True, **own) for own in options], normal(*IMAGE))
    # Where a scale leaves a size as it is, PyTorch's gradient is not that of its own result.
    assert_agrees(lambda x: [T.interpolate(x.detach(), None, (1.05, 0.7), mode, antialias=True)], normal(*IMAGE))


def scatters(x):
    edges = x.flatten(1).T
    table, rows = x[:2, :, 0, 0].T[:, :1].repeat(1, edges.shape[1]), (edges[:, 0].detach() * 1e4).long() % 3
    return [
        table.scatter_reduce(0, index, edges.tanh() + 1, how, include_self=with_old)
        for index in (rows[:, None].expand_as(edges), (edges.detach() * 1e4).long() % 3)
        for how, with_old in [("amax", False), ("amin", True), ("prod", False), ("mean", True)]
    ]


FREE = {
    "scatters": scatters,
    "pooling": lambda x: [*pools(x, 3, 2, 1, False), T.adaptive_avg_pool2d(x, 3), T.adaptive_max_pool2d(x, 3)],
    "nearest": lambda x: [T.interpolate(x, (7, 19), mode=mode) for mode in ("nearest", "nearest-exact")],
    "padding": lambda x: [T.pad(x, (1, -x.shape[3] % 5, -1, 2), mode) for mode in ("constant", "replicate", "reflect")],
}


@pytest.mark.parametrize("name", FREE)
def test_free_sizes(name):
    assert_agrees(FREE[name], normal(*LARGER), example=normal(*IMAGE))


def test_integers_keep_every_bit():
    def formula(n):
        small, rows = n % 7 - 3, n[0] % 3
        return [
            n @ n.T,
            torch.addmm(n[:, :4], n, n.T, beta=2, alpha=-3),
            n.prod(1),
            n.cumprod(0),
            n**3,
            small ** (n % 200),
            3 ** (n % 40),
            n.index_add(1, rows, n),
            n.scatter_reduce(1, n % 3, n, "prod"),
            (n // 8).scatter_reduce(1, n % 3, n // 8, "mean"),
            *(torch.div(n, small | 1, rounding_mode=mode) for mode in ("floor", "trunc")),
            n.fmod(small | 1),
        ]

    assert_agrees(formula, (normal(4, 5) * 2**61).long() + 1, ("numpy", "native"))


def test_floor_division_of_floats_is_exact():
    values = torch.tensor([-torch.inf, -7.5, -1, -0.1, 0, 0.1, 1, 3e7, torch.inf])
    a, b = (x.clone() for x in torch.meshgrid(values, values, indexing="ij"))
    got = sg.compile_torch(lambda a, b: (a // b, a % b), backend="numpy")(a, b)
    torch.testing.assert_close(got, (a // b, a % b), rtol=0, atol=0, equal_nan=True)
