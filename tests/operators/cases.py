"""Random calls of every operator, each with a model that gives the right answer."""

import functools
import math
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
from tests.operators import models


class Case(NamedTuple):
    function: Callable
    model: Callable
    arrays: list
    options: dict

    def build(self, *xs):
        return listed(self.function(*xs, **self.options))

    def expected(self):
        wide = [a.astype(np.float64) if a.dtype.kind == "f" else a for a in self.arrays]
        with np.errstate(all="ignore"):
            return [np.asarray(y) for y in listed(self.model(*wide, **self.options))]

    def astype(self, dtype):
        return self._replace(arrays=[a.astype(dtype) if a.dtype.kind == "f" else a for a in self.arrays])

    def placeholders(self, prefix="x", named=False):
        """With ``named``, every axis of every operand has a name of its own."""
        return [
            sg.input(f"{prefix}{i}", [f"{prefix}{i}_{axis}" for axis in range(a.ndim)] if named else a.shape, a.dtype)
            for i, a in enumerate(self.arrays)
        ]

    def __repr__(self):
        return f"operands of {[a.shape for a in self.arrays]} with {self.options}"


def listed(result):
    return list(result) if isinstance(result, list | tuple) else [result]


class Draw:
    """``smallest`` and ``largest`` bound the sizes of axes."""

    def __init__(self, seed, smallest=1, largest=4):
        self.rng, self.smallest, self.largest = np.random.default_rng(seed), smallest, largest

    def int(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def ints(self, count, low, high):
        return tuple(self.int(low, high) for _ in range(count))

    def one_of(self, *choices):
        return choices[self.int(0, len(choices) - 1)]

    def flag(self):
        return self.one_of(False, True)

    def size(self, least=0):
        return self.int(max(least, self.smallest), self.largest)

    def shape(self, fewest=0, most=3, least=0):
        return tuple(self.size(least) for _ in range(self.int(fewest, most)))

    def narrower(self, shape):
        """A shape that broadcasts to ``shape``."""
        return tuple(self.one_of(size, size, 1) for size in shape[self.one_of(0, self.int(0, len(shape))) :])

    def axis(self, ndim):
        return self.int(-ndim, ndim - 1)

    def subset(self, ndim):
        return tuple(int(a) for a in self.rng.permutation(ndim)[: self.int(1, ndim)])

    def axes(self, ndim):
        return self.one_of(None, self.axis(ndim), tuple(a - ndim * self.flag() for a in self.subset(ndim)))

    def normal(self, *shape):
        return np.asarray(self.rng.standard_normal(shape))

    def positive(self, *shape):
        return np.asarray(self.rng.uniform(0.5, 2, shape))

    def labels(self, shape, low, high):
        return np.asarray(self.rng.integers(low, high, shape, self.one_of(np.int32, np.int64)))

    def window(self, ndim, dilated=True, cover_all=False, padded=True):
        """A size, a kernel, its positions (at least one) and the options. Strides and pads may pass the kernel."""
        most = 3 if ndim < 3 else 2
        while True:
            size, kernel = self.ints(ndim, 1, self.largest + 5 - 2 * min(ndim, 3)), self.ints(ndim, 1, most)
            stride, pad = self.ints(ndim, 1, self.one_of(1, 3)), self.ints(ndim, 0, (most - 1) * padded)
            dilate = self.ints(ndim, 1, 1 + dilated)
            out = models.positions(size, kernel, stride, pad, dilate, cover_all)
            if min(out) >= 1:
                return size, kernel, out, {"stride": stride, "pad": pad} | ({"dilate": dilate} if dilated else {})


MAKERS = {}
# For each operator, the sets of operands that it is linear in while the others stand still, apart from a constant.
LINEAR = {}
FIRST, BILINEAR, ALL = [slice(1)], [slice(1), slice(1, 2)], [slice(None)]


def maker(*names, linear=None):
    def register(make):
        for name in names:
            MAKERS[name] = functools.partial(make, name)
            if linear:
                LINEAR[name] = linear
        return make

    return register


def draw_case(name, seed, **sizes):
    model, arrays, options, *function = MAKERS[name](Draw([zlib.crc32(name.encode()), seed], **sizes))
    return Case(function[0] if function else getattr(F, name), model, arrays, options)


def spatial(name, draw):
    return draw.one_of(1, 1, 2, 3, 4) if name.endswith("_nd") else 2


@maker("convolution_2d", "convolution_nd", linear=BILINEAR)
def _(name, draw):
    cover_all, groups, ci, co = draw.flag(), draw.one_of(1, 1, 2, 3), draw.size(), draw.size()
    size, kernel, _, options = draw.window(spatial(name, draw), cover_all=cover_all)
    arrays = [draw.normal(draw.size(), ci * groups, *size), draw.normal(co * groups, ci, *kernel)]
    arrays += [draw.normal(co * groups)] * draw.flag()
    return models.convolution, arrays, options | {"groups": groups, "cover_all": cover_all}


@maker("deconvolution_2d", "deconvolution_nd", linear=BILINEAR)
def _(name, draw):
    groups, ci, co = draw.one_of(1, 1, 2, 3), draw.size(), draw.size()
    size, kernel, out, options = draw.window(spatial(name, draw))
    out = tuple(map(draw.one_of, out, models.positions(size, kernel, **options, cover_all=True)))
    usual = [s * (d - 1) + r * (k - 1) + 1 - 2 * p for d, k, s, p, r in zip(out, kernel, *options.values())]
    arrays = [draw.normal(draw.size(), ci * groups, *out), draw.normal(ci * groups, co, *kernel)]
    arrays += [draw.normal(co * groups)] * draw.flag()
    outsize = None if min(usual) > 0 and draw.flag() else size
    return models.deconvolution, arrays, options | {"groups": groups, "outsize": outsize}


@maker("local_convolution_2d", linear=BILINEAR)
def _(name, draw):
    ci, co, (size, kernel, out, options) = draw.size(), draw.size(), draw.window(2, dilated=False, padded=False)
    arrays = [draw.normal(draw.size(), ci, *size), draw.normal(co, *out, ci, *kernel)]
    return models.local_convolution, arrays + [draw.normal(co, *out)] * draw.flag(), {"stride": options["stride"]}


@maker("im2col", "im2col_nd", linear=FIRST)
def _(name, draw):
    cover_all = draw.flag()
    size, kernel, out, options = draw.window(spatial(name, draw), cover_all=cover_all)
    n, c = draw.size(), draw.size()
    shape = (n, c * math.prod(kernel), *out) if name == "im2col" else (n, c, *kernel, *out)
    options |= {"ksize": kernel, "cover_all": cover_all, "pval": draw.one_of(0, -1.5)}
    return lambda x, **kw: models.im2col(x, **kw).reshape(shape), [draw.normal(n, c, *size)], options


@maker("col2im", "col2im_nd", linear=FIRST)
def _(name, draw):
    size, kernel, out, options = draw.window(spatial(name, draw))
    out = tuple(map(draw.one_of, out, models.positions(size, kernel, **options, cover_all=True)))
    col = draw.normal(draw.size(), draw.size(), *kernel, *out)
    if name == "col2im_nd":
        return models.col2im, [col], options | {"dims": size}
    flat = col.reshape(len(col), math.prod(col.shape[1:4]), *out)
    options |= {"dims": size, "ksize": kernel}
    return lambda x, ksize, **kw: models.col2im(x.reshape(col.shape), **kw), [flat], options


def pooling(name, draw, cover_all):
    """Every window holds an element, so that the result is finite."""
    while True:
        size, kernel, _, options = draw.window(spatial(name, draw), dilated=False, cover_all=cover_all)
        options["ksize"] = kernel
        if np.isfinite(models.max_pooling(np.ones((1, 1, *size)), cover_all=cover_all, **options)).all():
            return [draw.normal(draw.size(), draw.size(), *size)], options


@maker("max_pooling_2d", "max_pooling_nd")
def _(name, draw):
    cover_all = draw.flag()
    arrays, options = pooling(name, draw, cover_all)
    return models.max_pooling, arrays, options | {"cover_all": cover_all}


@maker("average_pooling_2d", "average_pooling_nd", linear=FIRST)
def _(name, draw):
    arrays, options = pooling(name, draw, False)
    return models.average_pooling, arrays, options | ({"pad_value": draw.one_of(0, None)} if "nd" in name else {})


@maker("linear", linear=BILINEAR)
def _(name, draw):
    batch, rest, out = draw.shape(1, 2), draw.shape(1, 2), draw.size()

    def model(x, w, b=0, *, n_batch_axes):
        return x.reshape(*batch, math.prod(rest)) @ w.T + b

    arrays = [draw.normal(*batch, *rest), draw.normal(out, math.prod(rest))] + [draw.normal(out)] * draw.flag()
    return model, arrays, {"n_batch_axes": len(batch)}


@maker("matmul", linear=BILINEAR)
def _(name, draw):
    stack, (m, k, n), flags = draw.shape(0, 2), draw.shape(3, 3), {"transa": draw.flag(), "transb": draw.flag()}

    def operand(matrix, swapped):
        return draw.normal(*draw.one_of((k,), *[draw.narrower(stack) + matrix[:: -1 if swapped else 1]] * 4))

    def model(a, b, transa, transb):
        return np.matmul(*(x.mT if flag and x.ndim > 1 else x for x, flag in ((a, transa), (b, transb))))

    return model, [operand((m, k), flags["transa"]), operand((k, n), flags["transb"])], flags


@maker("sru")
def _(name, draw):
    n, f, time = draw.size(), draw.size(), draw.size(1)
    extras = draw.one_of((), ("c0",), ("mask_x",), ("c0", "mask_x"))
    arrays = [draw.normal(n, f, time), draw.normal(3 * f, f) / max(f, 1) ** 0.5, draw.normal(2 * f)]

    def with_extras(sru):
        return lambda *xs, use_tanh: sru(*xs[:3], **dict(zip(extras, xs[3:])), use_tanh=use_tanh)

    arrays += [draw.normal(n, f) for _ in extras]
    return with_extras(models.sru), arrays, {"use_tanh": draw.flag()}, with_extras(F.sru)


UNARY = {
    "absolute": np.abs,
    "cos": np.cos,
    "erf": models.erf,
    "exp": np.exp,
    "gelu": lambda x: x * (1 + models.erf(x / 2**0.5)) / 2,
    "negative": np.negative,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": models.sigmoid,
    "silu": lambda x: x * models.sigmoid(x),
    "sin": np.sin,
    "tanh": np.tanh,
}
OF_POSITIVES = {"log": np.log, "sqrt": np.sqrt, "rsqrt": lambda x: x**-0.5}


@maker(*UNARY, *OF_POSITIVES)
def _(name, draw):
    return (UNARY | OF_POSITIVES)[name], [(draw.normal if name in UNARY else draw.positive)(*draw.shape())], {}


@maker("leaky_relu")
def _(name, draw):
    options = {"slope": draw.one_of(0.2, 0, -1, 3)}
    return lambda x, slope: np.where(x > 0, x, slope * x), [draw.normal(*draw.shape())], options


@maker("softplus")
def _(name, draw):
    options = {"beta": draw.one_of(1, 0.5, 3, -2)}
    return lambda x, beta: np.log1p(np.exp(beta * x)) / beta, [draw.normal(*draw.shape())], options


@maker("clip")
def _(name, draw):
    low, high = draw.one_of((-0.5, 0.75), (None, 0.25), (-1, None))
    return lambda x, x_min, x_max: np.clip(x, x_min, x_max), [draw.normal(*draw.shape())], {"x_min": low, "x_max": high}


def broadcasting(draw, count):
    shape = draw.shape()
    return [draw.narrower(shape) for _ in range(count)]


@maker("maximum", "minimum")
@maker("multiply", linear=BILINEAR)
@maker("add", "subtract", linear=ALL)
def _(name, draw):
    return getattr(np, name), [draw.normal(*shape) for shape in broadcasting(draw, 2)], {}


@maker("power")
@maker("divide", linear=FIRST)
def _(name, draw):
    arrays = [draw.positive(*shape) for shape in broadcasting(draw, 2)]
    return getattr(np, name), [arrays[0], np.asarray(arrays[1] * draw.one_of(1, -1))], {}


@maker("where", linear=[slice(1, None)])
def _(name, draw):
    condition, x, y = (draw.normal(*shape) for shape in broadcasting(draw, 3))
    return np.where, [np.asarray(condition > 0), x, y], {}


@maker("max", "min")
@maker("sum", linear=FIRST)
def _(name, draw):
    shape = draw.shape(1, 4, least=name != "sum")
    return getattr(np, name), [draw.normal(*shape)], {"axis": draw.axes(len(shape)), "keepdims": draw.flag()}


@maker("mean", linear=FIRST)
def _(name, draw):
    x = draw.normal(*draw.shape(1, 3, least=1))
    if draw.flag():
        return np.mean, [x], {"axis": draw.axes(x.ndim), "keepdims": draw.flag()}
    axis = draw.axis(x.ndim)
    arrays, options = [x, draw.positive(x.shape[axis])], {"keepdims": draw.flag()}
    return lambda x, w, **k: np.average(x, axis, w, **k), arrays, options, lambda x, w, **k: F.mean(x, axis, w, **k)


SOFT = {
    "logsumexp": models.logsumexp,
    "log_softmax": lambda x, axis: x - models.logsumexp(x, axis, True),
    "softmax": lambda x, axis: np.exp(x - models.logsumexp(x, axis, True)),
}


@maker(*SOFT)
def _(name, draw):
    x = draw.normal(*draw.shape(1, 3, least=name == "logsumexp"))
    return SOFT[name], [x], {"axis": draw.axes(x.ndim) if name == "logsumexp" else draw.axis(x.ndim)}


def shaping(name):
    def register(options):
        def make(name, draw):
            shape, arguments = options(draw, draw.shape(1, 3))
            product, model = getattr(F, name), getattr(np, "split" if name == "split_axis" else name)
            return lambda x: model(x, *arguments), [draw.normal(*shape)], {}, lambda x: product(x, *arguments)

        maker(name, linear=FIRST)(make)

    return register


shaping("reshape")(lambda draw, shape: (shape, [draw.one_of(shape[::-1], (1, -1), (math.prod(shape[:2]), *shape[2:]))]))
shaping("transpose")(lambda draw, shape: (shape, [draw.one_of(None, tuple(draw.rng.permutation(len(shape)) - 1))]))
shaping("broadcast_to")(lambda draw, shape: (draw.narrower(shape), [shape]))
shaping("squeeze")(lambda draw, shape: ((1, *shape, 1), [draw.one_of(0, -1, (0, -1))]))
shaping("expand_dims")(lambda draw, shape: (shape, [draw.one_of(draw.axis(len(shape) + 1), (0, -1))]))
shaping("flip")(lambda draw, shape: (shape, [draw.axes(len(shape))]))


@shaping("split_axis")
def _(draw, shape):
    axis, sections = draw.axis(len(shape)), draw.int(1, 3)
    return draw.one_of((tuple(sections * d for d in shape), [sections, axis]), (shape, [draw.ints(2, -3, 5), axis]))


@maker("pad", linear=FIRST)
def _(name, draw):
    x = draw.normal(*draw.shape(1, 3))
    widths = draw.one_of(draw.int(0, 2), draw.ints(2, 0, 2), [draw.ints(2, 0, 2) for _ in x.shape])
    return np.pad, [x], {"pad_width": widths, "mode": "constant", "constant_values": draw.one_of(0, 2.5)}


@maker("concat", "stack", linear=ALL)
def _(name, draw):
    shape, model = list(draw.shape(1, 3)), np.stack if name == "stack" else np.concatenate
    axis, arrays = draw.axis(len(shape) + (name == "stack")), []
    for _ in range(draw.int(1, 3)):
        if name == "concat":
            shape[axis] = draw.size()
        arrays.append(draw.normal(*shape))
    return lambda *xs, axis: model(xs, axis), arrays, {"axis": axis}, lambda *xs, axis: getattr(F, name)(xs, axis)


def draw_index(draw, shape):
    """Any mix of NumPy's kinds of index. NumPy refuses some of them."""
    items, axis = [], 0
    common, skipped = draw.shape(0, 2), draw.int(0, len(shape))
    kinds = ["int", "slice", "slice", "none", "..."] + ["array", "array", "mask"] * draw.flag()
    while axis < len(shape) and draw.int(0, 7):
        kind, size = draw.one_of(*kinds), max(shape[axis], 1)
        if kind == "none":
            items.append(None)
        elif kind == "...":
            kinds.remove("...")
            items.append(...)
            axis += min(skipped, len(shape) - axis)
        elif kind == "mask":
            count = draw.int(0, 2)
            items.append(draw.normal(*shape[axis : axis + count]) > -0.5)
            axis += count
        else:
            ends = [draw.one_of(None, draw.int(-size - 2, size + 2)) for _ in range(2)]
            span = slice(*ends, draw.one_of(None, 1, -1, 2, -2, 3))
            array = draw.labels(draw.narrower(common), -size, size)
            items.append({"int": draw.axis(size), "slice": span, "array": draw.one_of(array, array.tolist())}[kind])
            axis += 1
    return tuple(items)


@maker("get_item", linear=FIRST)
def _(name, draw):
    while True:
        x = draw.normal(*draw.shape(1, 4))
        index = draw_index(draw, x.shape)
        try:
            if x[index].size or not draw.smallest:
                return lambda x, slices: x[slices], [x], {"slices": index}
        except IndexError:
            continue


def draw_view(draw, length):
    """A shape, strides and offset within ``length`` cells."""
    while True:
        shape = draw.shape(0, 3)
        strides, offset = draw.ints(len(shape), -3, 4), draw.int(0, max(length - 1, 0))
        cells = models.cells(shape, strides, offset)
        if ((cells >= 0) & (cells < length)).all():
            return shape, strides, offset


@maker("as_strided", linear=FIRST)
def _(name, draw):
    x = draw.normal(*draw.shape(1, 3, least=1))
    view = draw_view(draw, x.size)
    options = dict(zip(("shape", "strides", "storage_offset"), view))
    return lambda x, **_: x.ravel()[models.cells(*view)], [x], options


@maker("embed_id", linear=[slice(1, 2)])
def _(name, draw):
    table, ignored = draw.normal(draw.size(1), draw.size()), draw.one_of(None, -1, 0)
    ids = draw.labels(draw.shape(0, 2), ignored or 0, len(table))
    return (
        lambda x, w, ignore_label: w[x] * np.expand_dims(x != ignore_label, -1),
        [ids, table],
        {"ignore_label": ignored},
    )


def reduction(draw):
    return {"normalize": draw.flag(), "reduce": draw.one_of("mean", "no")}


@maker("softmax_cross_entropy")
def _(name, draw):
    n, classes, rest, ignored = draw.size(), draw.size(1), draw.shape(0, 2), draw.one_of(-1, 0)
    options = {"class_weight": draw.one_of(None, draw.positive(classes)), "ignore_label": ignored} | reduction(draw)
    arrays = [draw.normal(n, classes, *rest), draw.labels((n, *rest), ignored, classes)]
    return models.softmax_cross_entropy, arrays, options


@maker("sigmoid_cross_entropy")
def _(name, draw):
    shape = draw.shape(1, 3)
    return models.sigmoid_cross_entropy, [draw.normal(*shape), draw.labels(shape, -1, 2)], reduction(draw)


@maker("mean_squared_error")
def _(name, draw):
    shape = draw.shape(least=1)
    return lambda a, b: np.mean((a - b) ** 2), [draw.normal(*shape), draw.normal(*shape)], {}


@maker("batch_normalization", "fixed_batch_normalization")
def _(name, draw):
    x = draw.normal(*draw.shape(2, 4, least=1))
    given = draw.one_of(None, draw.subset(x.ndim))
    shared = (0, *range(draw.int(2, x.ndim), x.ndim)) if given is None else given
    shape = [size for axis, size in enumerate(x.shape) if axis not in shared]
    arrays = [x, draw.normal(*shape), draw.normal(*shape)]
    arrays += [draw.normal(*shape), draw.positive(*shape)] * name.startswith("fixed")
    options = {"eps": draw.one_of(0.05, 0.5), "axis": given}
    return lambda *xs, eps, axis: models.normalization(*xs, eps=eps, axis=shared), arrays, options


@maker("layer_normalization")
def _(name, draw):
    def model(x, gamma, beta, eps):
        return gamma * (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps) + beta

    size = draw.size(1)
    return model, [draw.normal(*draw.shape(1, 3), size), draw.normal(size), draw.normal(size)], {"eps": 0.05}
