"""A call of each function of the wider library, with its definition in NumPy or SciPy."""

import functools
import zlib

import numpy as np
import scipy.special as S

import staticgraph.functions as F
from tests.library import models as M
from tests.operators import models as core
from tests.operators.cases import Case

CASES = {}


def N(*shape):
    return lambda rng: rng.standard_normal(shape)


def U(low, high, *shape):
    return lambda rng: rng.uniform(low, high, shape or (3, 7))


def K(low, high, *shape):
    return lambda rng: rng.integers(low, high, shape, np.int32)


def B(*shape):
    return lambda rng: rng.random(shape) < 0.5


def case(label, model, *makers, call=None, **options):
    """``label`` starts with the function's name. Only the function gets the ``options``."""
    rng = np.random.default_rng(zlib.crc32(label.encode()))
    arrays = [np.asarray(make(rng) if callable(make) else make) for make in makers]
    function = functools.partial(call, getattr(F, label.split()[0])) if call else getattr(F, label.split()[0])
    CASES[label] = Case(functools.partial(function, **options), model, arrays, {})


def relu(x):
    return np.maximum(x, 0)


# Element by element.
for name in "arctan arcsinh ceil cosh expm1 floor rint sign sinh square isnan isinf isfinite".split():
    case(name, getattr(np, name), U(-3, 3))
for name in ("arccos", "arcsin", "arctanh", "tan", "log1p"):
    case(name, getattr(np, name), U(-0.9, 0.9))
for name in ("arccosh", "log2", "log10"):
    case(name, getattr(np, name), U(1.2, 9))
for name in ("erfc", "erfcx", "ndtr", "log_ndtr"):
    case(name, getattr(S, name), U(-2, 12))
for name in ("erfinv", "erfcinv", "ndtri"):
    case(name, getattr(S, name), U(0.02, 0.98))
AWAY_FROM_POLES = np.array([[-3.4, -1.7, -0.5, 0.3], [0.9, 1.5, 2.6, 4], [7.5, 8.5, 30, 2.1]])
case("lgamma", S.gammaln, AWAY_FROM_POLES)
case("digamma", S.digamma, AWAY_FROM_POLES)
case("polygamma", lambda x: S.polygamma(2, x), AWAY_FROM_POLES, call=lambda f, x: f(2, x))
case("polygamma of a tensor", S.polygamma, K(0, 4, 3, 4), AWAY_FROM_POLES)
case("zeta", S.zeta, U(1.5, 6), U(0.7, 9))
case("fix", np.trunc, U(-3, 3))
case("fmod", np.fmod, U(-9, 9), U(1, 2, 7))
case("floor_divide", np.floor_divide, U(-9, 9), U(1, 2, 7))
case("remainder", np.remainder, U(-9, 9), U(-2, -1, 7))
case("floor_divide of integers", np.floor_divide, K(-9, 9, 3, 7), K(-4, 0, 7))
case("remainder of integers", np.remainder, K(-9, 9, 3, 7), K(1, 4, 7))
case("arctan2", np.arctan2, N(3, 7), N(7))
case("linear_interpolate", lambda p, x, y: p * x + (1 - p) * y, N(3, 4), N(3, 4), N(4))
case("bias", lambda x, y: x + y[:, None], N(2, 3, 4), N(3))
case("scale", lambda x, y: x * y, N(2, 3, 4), N(4), axis=-1)
case("add of three", lambda a, b, c: a + b + c, N(3, 1), N(2), N())
for name in ("logical_and", "logical_or", "logical_xor"):
    case(name, getattr(np, name), B(3, 4), B(4))
case("logical_not", np.logical_not, B(3, 4))
case("any", lambda x: x.any(1), B(9, 2), axis=1)
case("all", lambda x: x.all(1), B(9, 2), axis=1)

# Activations.
case("clipped_relu", lambda x: x.clip(0, 0.5), N(3, 7), z=0.5)
case("relu6", lambda x: x.clip(0, 6), U(-3, 9))
case("crelu", lambda x: np.hstack([relu(x), relu(-x)]), N(3, 4))
case("elu", lambda x: np.where(x > 0, x, 0.7 * np.expm1(x)), N(3, 7), alpha=0.7)
case("selu", lambda x: 2 * np.where(x > 0, x, 0.7 * np.expm1(x)), N(3, 7), alpha=0.7, scale=2)
case("gelu by tanh", lambda x: x * S.expit(2 * (2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)), N(3, 7), approximate="tanh")
case("hard_sigmoid", lambda x: (x / 5 + 0.5).clip(0, 1), U(-4, 4))
case("hard_swish", lambda x: x * (x + 3).clip(0, 6) / 6, U(-5, 5))
case("swish", lambda x, b: x * S.expit(x * b[:, None]), N(2, 3, 4), N(3))
case("prelu", lambda x, w: np.where(x > 0, x, x * w[:, None]), N(2, 3, 4), N(3))
case("maxout", lambda x: x.reshape(2, 3, 2, 2).max(2), N(2, 6, 2), pool_size=2)
case("rrelu", lambda x: np.where(x > 0, x, x * 0.3), N(3, 7), l=0.2, u=0.4, train=False)

# Shapes and indices.
for name in ("fliplr", "flipud", "copy"):
    case(name, getattr(np, name), N(2, 3))
for name in ("hstack", "vstack", "dstack"):
    case(name, lambda *xs, name=name: getattr(np, name)(xs), N(2, 3), N(2, 3), call=lambda f, *xs: f(xs))
case("identity", lambda *xs: xs, N(2), N(3))
case("forget", np.sin, N(3), call=lambda f, x: f(F.sin, x))
case("broadcast", np.broadcast_arrays, N(3, 1), N(2))
case("flatten", np.ravel, N(2, 3))
case("moveaxis", lambda x: np.moveaxis(x, (0, -1), (2, 1)), N(2, 3, 4, 5), source=(0, -1), destination=(2, 1))
case("rollaxis", lambda x: np.rollaxis(x, 0, 2), N(2, 3, 4), axis=0, start=2)
case("swapaxes", lambda x: x.swapaxes(0, 2), N(2, 3, 4), axis1=0, axis2=-1)
case("separate", lambda x: list(x.T), N(2, 3), axis=1)
case("tile", lambda x: np.tile(x, (2, 1, 3)), N(2, 3), reps=(2, 1, 3))
case("repeat", lambda x: x.repeat(2, 0), N(2, 3), repeats=2, axis=0)
case("repeat each", lambda x: x.repeat((2, 0, 1), 1), N(2, 3), repeats=(2, 0, 1), axis=1)
case(
    "depth2space",
    lambda x: sum(np.kron(x[:, 2 * k : 2 * k + 2], np.eye(4)[k].reshape(2, 2)) for k in range(4)),
    N(2, 8, 2, 3),
    r=2,
)
case("space2depth", lambda x: np.hstack([x[:, :, i::2, j::2] for i, j in np.ndindex(2, 2)]), N(2, 3, 4, 2), r=2)
case("pad_sequence", lambda a, b: np.array([[*a, 7, 7], [*b, 7]]), N(2), N(3), call=lambda f, *xs: f(xs, 4, 7))
case("transpose_sequence", lambda a, b: [np.r_[a[0], b[0]], a[1:]], N(2), N(1), call=lambda f, *xs: f(xs))
for mode in ("edge", "reflect", "wrap"):
    case(
        f"pad {mode}",
        lambda x, mode=mode: np.pad(x, ((0, 0), (2, 7)), mode),
        N(2, 3),
        pad_width=((0, 0), (2, 7)),
        mode=mode,
    )
case("take_along_axis", lambda x, i: np.take_along_axis(x, i, 1), N(2, 3, 4), K(-3, 3, 2, 5, 1), axis=1)
case("select_item", lambda x, t: x[range(3), t], N(3, 4), K(0, 4, 3))
case("permutate", lambda x, i: x[:, np.argsort(i)], N(2, 4), np.int32([2, 0, 3, 1]), axis=1, inv=True)
case("scatter_add", M.scatter_add, N(3, 4), N(3), call=lambda f, a, b: f(a, (slice(1, None), [0, 2, 0]), b))
case("one_hot", lambda t: (t[..., None] == np.arange(4)).astype("i4"), K(-1, 4, 3, 2), n=4, dtype="int32")
case("diagonal", lambda x: x.diagonal(-1, 2, 0), N(3, 2, 4), offset=-1, axis1=2, axis2=0)
case("tril", lambda x: np.tril(x, -1), N(2, 3, 4), k=-1)
case("triu", lambda x: np.triu(x, 1), N(3, 4), k=1)

# Reductions and order.
WITH_ZEROS = np.array([[2.0, 0, 3, -1, 0.5], [0, 1.5, 0, 2, 1], [1, -2, 0.5, 3, -1]])
case("argmin", lambda x: x.argmin(1).astype("i4"), N(3, 4), axis=1)
case("average", lambda x, w: np.average(x, 1, w), N(3, 4), U(1, 2, 4), call=lambda f, x, w: f(x, 1, w))
case("var", lambda x: x.var((0, 2), ddof=1), N(2, 3, 4), axis=(0, 2), ddof=1)
case("std", lambda x: x.std(1, keepdims=True), N(3, 4), axis=1, keepdims=True)
case("norm", lambda x: np.linalg.norm(x, 3, 1), N(3, 4), p=3, axis=1)
case("batch_l2_norm_squared", lambda x: (x * x).sum((1, 2)), N(2, 3, 4))
case("prod", lambda x: x.prod(1), WITH_ZEROS, axis=1)
case("prod down", lambda x: x.prod(0), WITH_ZEROS, axis=0)
case("sum_to", lambda x: x.sum((0, 2))[:, None], N(2, 3, 4), shape=(3, 1))
case("cumsum", lambda x: x[::-1].cumsum(0)[::-1], N(3, 4), axis=0, reverse=True)
case("cumprod", lambda x: x.cumprod(1), WITH_ZEROS, axis=1)
case("sort", lambda x: np.sort(x, 0), N(5, 3), axis=0)
case("argsort", lambda x: np.argsort(-x, kind="stable").astype("i4"), K(0, 3, 2, 9), descending=True)
case("top_k", lambda x: [np.sort(x)[:, :-3:-1], np.argsort(-x)[:, :2].astype("i4")], N(3, 30), k=2)

# Products and linear algebra.
for equation, *shapes in (("...ij,jk,k->i...", (2, 3, 4), (4, 5), (5,)), ("iij,k", (3, 3, 2), (4,))):
    case(
        f"einsum {equation}",
        functools.partial(np.einsum, equation),
        *(N(*shape) for shape in shapes),
        call=lambda f, *xs, e=equation: f(e, *xs),
    )
case("tensordot", lambda a, b: np.tensordot(a, b, ([2, 1], [0, 2])), N(2, 3, 4), N(4, 5, 3), axes=([2, 1], [0, 2]))
case("batch_matmul", lambda a, b: a[:, None] @ b, N(2, 3), N(2, 3, 4), transa=True)
case(
    "bilinear",
    lambda a, c, W, u, v, b: np.einsum("nj,nk,jkl->nl", a, c, W) + a @ u + c @ v + b,
    *(N(5, 2), N(5, 3), N(2, 3, 4), N(2, 4), N(3, 4), N(4)),
)
NEEDS_PIVOTS = np.array([[0, 2, 1, 0.5], [0, 0, 3, 1], [4, 1, 0, -1], [1, -2, 0.5, 3]])
case("det", np.linalg.det, NEEDS_PIVOTS)
case("inv", np.linalg.inv, NEEDS_PIVOTS)
case("batch_det", np.linalg.det, N(6, 3, 3))
case("batch_inv", np.linalg.inv, [NEEDS_PIVOTS, NEEDS_PIVOTS.T[::-1]])
case(
    "cholesky",
    lambda a: np.linalg.cholesky(a + a.mT),
    U(-1, 1, 2, 3, 3)(np.random.default_rng(0)) + 4 * np.eye(3),
    call=lambda f, a: f(a + F.swapaxes(a, 1, 2)),
)
case("solve", np.linalg.solve, [NEEDS_PIVOTS, NEEDS_PIVOTS.T[::-1]], N(2, 4, 3))
case("solve with one matrix", np.linalg.solve, NEEDS_PIVOTS, N(2, 4, 3))
case("solve for a vector", np.linalg.solve, [NEEDS_PIVOTS, NEEDS_PIVOTS.T[::-1]], N(4))
case("solve_triangular", lambda a, b: np.linalg.solve(np.tril(a), b), U(1, 2, 2, 5, 5), N(5, 2))
case("solve_triangular upper", lambda a, b: np.linalg.solve(np.triu(a), b), U(1, 2, 3, 3), N(3, 1), upper=True)
for name, length in (("fft", 6), ("ifft", 5), ("fft 130", 130), ("ifft 521", 521)):
    case(
        name,
        lambda a, b, name=name: [(y := getattr(np.fft, name.split()[0])(a + 1j * b)).real, y.imag],
        N(2, length),
        N(2, length),
        call=lambda f, *xs: f(xs),
    )
for length in (6, 7, 66, 75):
    case(f"rfft {length}", lambda x: [(y := np.fft.rfft(x)).real, y.imag], N(2, length))
for length, bins in ((6, 4), (7, 3), (66, 36), (75, 38)):
    case(
        f"irfft {length}",
        lambda a, b, length=length: np.fft.irfft(a + 1j * b, length),
        *(N(2, bins), N(2, bins)),
        call=lambda f, *xs, n: f(xs, n),
        n=length,
    )
case(
    "stft",
    lambda x, window: M.stft(np.pad(x, [(0, 0), (4, 4)], "reflect"), np.pad(window, (1, 2)), 3),
    *(N(2, 20), N(5)),
    call=lambda f, x, window: f(x, 8, 3, window=window),
)
case("stft with gaps", lambda x: M.stft(x, np.ones(3), 4), N(2, 20), n_fft=3, hop=4, center=False)

# Convolutions, pooling and sampling.
for n in (1, 3):
    WINDOW = {"stride": (2,) * n, "pad": (1,) * n, "dilate": (1,) * n, "groups": 1}
    case(
        f"convolution_{n}d",
        functools.partial(core.convolution, **WINDOW, cover_all=False),
        N(2, 3, *[4] * n),
        N(4, 3, *[2] * n),
        N(4),
        **WINDOW,
    )
    case(
        f"deconvolution_{n}d",
        functools.partial(core.deconvolution, **WINDOW, outsize=None),
        N(2, 3, *[3] * n),
        N(3, 4, *[2] * n),
        N(4),
        **WINDOW,
    )
    case(
        f"max_pooling_{n}d",
        lambda x: [M.blocks(x, 2).max(-1), M.blocks(x, 2).argmax(-1)],
        N(2, 3, *[4] * n),
        ksize=2,
        return_indices=True,
    )
    case(f"average_pooling_{n}d", lambda x: M.blocks(x, 2).mean(-1), N(2, 3, *[4] * n), ksize=2)
WINDOW = {"stride": (1, 1), "pad": (1, 1), "cover_all": False}
case(
    "dilated_convolution_2d",
    functools.partial(core.convolution, **WINDOW, dilate=(2, 2), groups=1),
    N(2, 3, 4, 5),
    N(4, 3, 2, 2),
    pad=1,
    dilate=2,
)
case(
    "depthwise_convolution_2d",
    lambda x, w: np.einsum(
        "nchwij,mcij->ncmhw", np.lib.stride_tricks.sliding_window_view(x, (2, 2), (2, 3)), w
    ).reshape(2, 12, 2, 3),
    N(2, 3, 3, 4),
    N(4, 3, 2, 2),
)
case(
    "shift",
    lambda x: np.hstack(
        [np.pad(x, ((0, 0),) * 3 + ((2, 2),))[:, c, :, at : at + 5] for c, at in (([0], 4), ([1], 0), ([2, 3], 2))]
    ),
    N(2, 4, 3, 5),
    ksize=(1, 3),
    dilate=2,
)
case(
    "spatial_pyramid_pooling_2d",
    lambda x: np.hstack([M.blocks(x, k).max(-1).reshape(2, -1, 1, 1) for k in (4, 2)]),
    N(2, 3, 4, 4),
    pyramid_height=2,
)
for name, n in (("1d", 1), ("2d", 2), ("3d", 3), ("nd", 2)):
    case(
        f"unpooling_{name}",
        lambda x, n=n: M.unpooled(x, 3, 2, 1, (4,) * n),
        N(2, 2, *[3] * n),
        ksize=3,
        stride=2,
        pad=1,
    )
case("unpooling_2d twice", lambda x: np.kron(x, np.ones((2, 2))), N(2, 3, 2, 4), ksize=2, cover_all=False)
case("upsampling_2d", lambda x, i: M.unpooled(x, 2, 2, 0, (3, 5), i), N(2, 3, 2, 3), K(0, 4, 2, 3, 2, 3), ksize=2)
case("resize", lambda x: M.resized(x, (7, 3), False), N(2, 3, 4, 5), size=(7, 3))
case("resize nearest", lambda x: x[..., np.arange(7) * 3 // 7], N(2, 4, 3), size=7, mode="nearest")
case("resize_images", lambda x: M.resized(x, (2, 9), True), N(2, 3, 4, 5), output_shape=(2, 9))
case(
    "grid_sample",
    lambda x, g: M.sampled(x, g[..., 1] * 2 + 1.5, g[..., 0] * 2.5 + 2),
    N(2, 3, 4, 5),
    U(-1.3, 1.3, 2, 3, 3, 2),
)
case(
    "spatial_transformer_sampler",
    lambda x, g: M.sampled(x, (g[:, 1] + 1) * 1.5, (g[:, 0] + 1) * 2),
    N(2, 3, 4, 5),
    U(-1.5, 1.5, 2, 2, 3, 3),
)
case(
    "spatial_transformer_grid",
    lambda t: np.tensordot(t, [*np.meshgrid([-1, 0, 1], [-1, 1]), np.ones((2, 3))], 1),
    N(4, 2, 3),
    output_shape=(2, 3),
)
case("deformable_convolution_2d_sampler", M.deformable, N(2, 3, 4, 4), N(2, 4, 4, 3), N(5, 3, 1, 2))
ROIS, IMAGES = np.array([[0.2, 0.9, 5.1, 6.2], [-1.7, 2.3, 3.2, 9.4], [2.1, 2.2, 2.4, 2.9]]), np.int32([1, 0, 1])


def regions(f, x, **options):
    return f(x, ROIS * 2, IMAGES, (2, 3), 0.5, **options)


case("roi_average_pooling_2d", lambda x: M.roi_pooling(np.mean, x, ROIS, IMAGES, (2, 3)), N(2, 3, 6, 7), call=regions)
case("roi_max_pooling_2d", lambda x: M.roi_pooling(np.max, x, ROIS, IMAGES, (2, 3)), N(2, 3, 6, 8), call=regions)
case(
    "roi_pooling_2d",
    lambda x: M.roi_pooling(np.max, x, ROIS, IMAGES, (2, 3), 1),
    N(2, 3, 6, 7),
    call=lambda f, x: f(x, np.c_[IMAGES, ROIS[:, [1, 0, 3, 2]]], 2, 3, 1),
)
case("roi_average_align_2d", lambda x: M.roi_align(False, x, ROIS, IMAGES, (2, 3)), N(2, 3, 6, 7), call=regions)
case(
    "roi_max_align_2d",
    lambda x: M.roi_align(True, x, ROIS, IMAGES, (2, 3), 2),
    N(2, 3, 6, 8),
    call=regions,
    sampling_ratio=2,
)

# Normalization.
case(
    "group_normalization",
    lambda x, g, b: M.group_normalization(x, 2, g, b),
    N(3, 4, 5),
    N(4),
    N(4),
    call=lambda f, x, *affine: f(x, 2, *affine),
)
case("instance_normalization", lambda x, g, b: M.group_normalization(x, 4, g, b), N(3, 4, 5, 2), N(4), N(4))
case("normalize", lambda x: x / (np.linalg.norm(x, axis=1, keepdims=True) + 0.1), N(3, 4), eps=0.1)
case(
    "local_response_normalization",
    lambda x: x / (2 + 0.3 * x**2 @ (abs(np.subtract.outer(*[range(5)] * 2)) < 2)) ** 0.75,
    N(3, 5),
    n=3,
    alpha=0.3,
)
FAR = np.array([9.0, -9, 9]), np.array([99, 0.001, 99])  # Then the corrections are clipped, and so are constants.
case(
    "batch_renormalization",
    lambda *xs: M.batch_renormalization(*xs, *FAR),
    N(6, 3),
    N(3),
    N(3),
    rmax=1.5,
    dmax=0.5,
    running_mean=FAR[0],
    running_var=FAR[1],
)
case(
    "fixed_batch_renormalization",
    lambda x, g, b, m, v: g * (x - m) / (v + 2e-5) ** 0.5 + b,
    N(4, 3),
    N(3),
    N(3),
    N(3),
    U(1, 2, 3),
)
case("decorrelated_batch_normalization", lambda x: M.whitened(x, 2, 0.01), N(9, 6), groups=2, eps=0.01)
case(
    "fixed_decorrelated_batch_normalization",
    lambda x, m, p: np.einsum("gij,ngj->ngi", p, x.reshape(4, 2, 3) - m).reshape(4, 6),
    N(4, 6),
    N(2, 3),
    N(2, 3, 3),
    groups=2,
)

# Losses and scores.
PAIR, LABELS = (N(5, 3), N(5, 3)), np.int32([0, 2, 1, -1, 2])
case("squared_error", lambda a, b: (a - b) ** 2, *PAIR)
case("squared_difference", lambda a, b: (a - b) ** 2, *PAIR)
case("absolute_error", lambda a, b: abs(a - b), *PAIR)
case("mean_absolute_error", lambda a, b: abs(a - b).mean(), *PAIR)
case("huber_loss", lambda a, b: S.huber(0.7, a - b).sum(1), *PAIR, delta=0.7)
case("hinge", lambda x, t: (relu(1 - x * (2 * np.eye(3)[t] - 1)) ** 2).sum() / 5, N(5, 3), K(0, 3, 5), norm="L2")
case(
    "contrastive",
    lambda a, b, y: np.mean(np.where(y, d := np.linalg.norm(a - b, axis=1), relu(3 - d)) ** 2) / 2,
    *PAIR,
    K(0, 2, 5),
    margin=3,
)
case("triplet", lambda a, p, n: relu(((a - p) ** 2 - (a - n) ** 2).sum(1) + 0.2).mean(), N(5, 3), *PAIR)
case("cross_covariance", lambda y, z: (np.cov(y.T, z.T, bias=True)[:3, 3:] ** 2).sum() / 2, *PAIR)
case("decov", lambda h: np.cov(h.T, bias=True) * (1 - np.eye(3)), N(5, 3), reduce="no")
case(
    "discriminative_margin_based_clustering_loss",
    M.clustering,
    N(2, 3, 4, 5),
    K(0, 4, 2, 4, 5),
    delta_v=0.5,
    delta_d=1.5,
    max_embedding_dim=3,
    norm=2,
)
case("gaussian_kl_divergence", lambda m, v: (m * m + np.exp(v) - v - 1).sum() / 2, *PAIR)
case(
    "gaussian_nll",
    lambda x, m, v: (x - m) ** 2 / np.exp(v) / 2 + np.log(2 * np.pi * np.exp(v)) / 2,
    N(5, 3),
    *PAIR,
    reduce="no",
)
case("bernoulli_nll", lambda x, y: np.mean(np.logaddexp(0, y) - x * y), U(0, 1), N(3, 7), reduce="mean")
case("black_out", M.black_out, N(5, 3), K(0, 6, 5), N(6, 3), K(0, 6, 5, 2))
case(
    "negative_sampling",
    lambda x, t, W, s: np.logaddexp(0, np.einsum("nf,nsf->ns", x, W[np.c_[t, s[:, 1:]]]) * [-1, 1, 1])[t >= 0].sum(),
    N(5, 3),
    LABELS,
    N(6, 3),
    K(0, 6, 5, 3),
    call=lambda f, x, t, W, samples: f(x, t, W, lambda shape: samples, 2),
)
case(
    "softmax_cross_entropy smoothed",
    lambda x, t: -((0.8 * np.eye(3)[t] + 0.2 / 3) * S.log_softmax(x, 1) @ [1, 2, 3])[t >= 0].mean(),
    N(5, 3),
    LABELS,
    label_smoothing=0.2,
    class_weight=[1, 2, 3],
)
case("softmax_cross_entropy soft", lambda x, t: -(t * S.log_softmax(x, 1)).sum(1).mean(), N(5, 3, 2), U(0, 1, 5, 3, 2))
case(
    "softmax_cross_entropy divergence",
    lambda x, t: S.rel_entr(t, S.softmax(x, 1)).sum(1),
    N(5, 3),
    U(0.1, 1, 5, 3),
    reduce="no",
    soft_target_loss="kl-divergence",
)
case("sigmoid_cross_entropy soft", lambda x, t: np.mean(np.logaddexp(0, x) - x * t), N(3, 7), U(0, 1))
case("binary_accuracy", lambda y, t: ((y >= 0) == t)[t >= 0].mean(), N(4, 5), K(-1, 2, 4, 5))
case("r2_score", lambda p, t: np.mean(1 - ((p - t) ** 2).mean(0) / t.var(0)), *PAIR)
SUMMARIES = {
    "classification_summary": slice(4),
    "precision": slice(0, 4, 3),
    "recall": slice(1, 4, 2),
    "f1_score": slice(2, 4),
}
for name, parts in SUMMARIES.items():
    case(name, lambda y, t, parts=parts: M.summary(y, t)[parts], N(60, 3), K(-1, 3, 60))

# Sequences.
LENGTHS = np.int32([4, 2, 3])
case(
    "connectionist_temporal_classification",
    M.ctc,
    N(4, 3, 3),
    np.int32([[1, 1], [2, -1], [9, 9]]),
    LENGTHS,
    np.int32([2, 1, 0]),
    call=lambda f, x, t, *lengths: f(x, t, 0, *lengths, reduce="no"),
)
case("crf1d", M.crf, N(2, 2), N(4, 3, 2), K(0, 2, 4, 3), LENGTHS, call=lambda f, *xs: f(*xs[:3], "no", lengths=xs[3]))
case("argmax_crf1d", M.best_paths, N(2, 2), N(4, 3, 2), LENGTHS, call=lambda f, *xs: f(*xs[:2], lengths=xs[2]))
case("lstm", lambda c, x: M.interleaved_lstm([c], [x]), N(3, 2), N(3, 8))
case("slstm", lambda *xs: M.interleaved_lstm(xs[:2], xs[2:]), N(3, 2), N(3, 2), N(3, 8), N(3, 8))
case(
    "tree_lstm",
    lambda a, b, x: M.lstm(np.array([a, b]), (g := np.array(np.split(x, 5, 1)))[:1], g[1:2], g[3:], g[2]),
    N(3, 2),
    N(3, 2),
    N(3, 10),
)


def two_layers(f, *arrays):
    """Behind a layer of two directions, the weights for x come twice."""
    *states, ws, bs, x = arrays
    ws, gates = [list(own) for own in ws], ws.shape[1] // 2
    for own in ws[2:]:
        own[:gates] = [F.tile(w, (1, 2)) for w in own[:gates]]
    *lasts, ys = f(2, 0.5, *states, ws, [list(own) for own in bs], [x[0], x[1, :2], x[2, :1]], train=False)
    return [*lasts, F.concat(ys, 0)]


for kind, gates in (("lstm", 4), ("gru", 3), ("rnn", 1)):
    for prefix, sides in (("", 1), ("bi", 2)):
        case(
            f"n_step_{prefix}{kind}",
            lambda *xs, kind=kind, sides=sides: M.n_step(kind, sides, xs[:-3], *xs[-3:], [3, 2, 1]),
            *[N(2 * sides, 3, 2)] * (1 + (kind == "lstm")),
            N(2 * sides, 2 * gates, 2, 2),
            N(2 * sides, 2 * gates, 2),
            N(3, 3, 2),
            call=two_layers,
        )

# With their noise given or off. test_random.py looks at the noise.
case("gaussian", lambda m, v, e: m + np.exp(v / 2) * e, N(5, 3), *PAIR, call=lambda f, m, v, e: f(m, v, eps=e))
case("zoneout", lambda h, x: x, *PAIR, train=False)
case("gumbel_softmax", lambda x: np.eye(3)[x.argmax(1)], [[9.0, 0, 0], [0, 0, 9]], call=lambda f, x: f(x * 99))
case(
    "simplified_dropconnect",
    lambda x, W, b, m: np.einsum("ni,noi->no", x, W * m * 2) + b,
    N(5, 3),
    N(4, 3),
    N(4),
    B(5, 4, 3),
    call=lambda f, *xs: f(*xs[:3], mask=xs[3]),
)

TESTED = {label.split()[0] for label in CASES}
