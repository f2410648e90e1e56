"""Functions that add noise. Each call draws anew, and the gradient shares the draw."""

from __future__ import annotations

from staticgraph.errors import ArgumentError, DTypeError, ShapeError
from staticgraph.functions import random
from staticgraph.functions.activation import softmax
from staticgraph.functions.checks import Operand, floats, fresh, number, share, widened, within
from staticgraph.functions.products import biased, count_features, linear, weight
from staticgraph.ir.dtypes import BOOL
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import full
from staticgraph.ops.cast import StopGradient, expect, widen
from staticgraph.ops.einsum import einsum
from staticgraph.ops.elementwise import apply, same_dtype, where
from staticgraph.ops.leaves import as_tensor
from staticgraph.ops.random import survivors
from staticgraph.ops.shaping import reshape

__all__ = ["gaussian", "gumbel_softmax", "rrelu", "simplified_dropconnect", "zoneout"]


def gaussian(
    mean: Operand, ln_var: Operand, *, eps: Operand | None = None, return_eps: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """A sample ``mean + exp(ln_var / 2) * eps`` with gradients, in their one shape. ``eps`` is standard normal.

    >>> run(F.gaussian([1.0], [0.0], eps=[2.0]))
    [3.0]
    """
    mean, ln_var = same_dtype("gaussian", (mean, ln_var))
    noise = random.normal(mean.shape, dtype=mean.dtype) if eps is None else same_dtype("gaussian", (mean, eps))[1]
    ln_var, noise = expect(ln_var, mean.shape, "gaussian: ln_var"), expect(noise, mean.shape, "gaussian: eps")
    y = widened("gaussian", lambda m, v, e: m + apply("exp", v * 0.5) * e, mean, ln_var, noise)
    return (y, noise) if return_eps else y


def gumbel_softmax(log_pi: Operand, tau: Operand = 0.1, axis: int = 1) -> Tensor:
    """A soft sample of a class: ``softmax((log_pi + noise) / tau)``, in the shape of ``log_pi``.

    >>> run(F.gumbel_softmax([[0.0, -1000.0]]))
    [[1.0, 0.0]]
    """
    if not isinstance(tau, Tensor) and not number("gumbel_softmax", "tau", tau) > 0:
        raise ArgumentError(f"gumbel_softmax: got tau={tau}, expected more than 0")

    def formula(x: Tensor, tau: Tensor) -> Tensor:
        return softmax((x + random.gumbel(x.shape, dtype=x.dtype)) / tau, axis) if x.ndim else full((), 1, x.dtype)

    return widened("gumbel_softmax", formula, log_pi, tau)


def zoneout(h: Operand, x: Operand, ratio: float = 0.5, *, train: bool = True) -> Tensor:
    """In training, each element of the old state ``h`` with probability ``ratio``, and otherwise that of x.

    >>> sorted(set(run(F.zoneout(np.zeros(100), np.ones(100)))))
    [0.0, 1.0]
    """
    (h, x), ratio = same_dtype("zoneout", (h, x)), share("zoneout", "ratio", ratio)
    h = expect(h, x.shape, "zoneout: h")
    return where(survivors(x.shape, ratio), x, h) if train else fresh(x, x)


def rrelu(
    x: Operand,
    l: float = 1 / 8,  # noqa: E741
    u: float = 1 / 3,
    *,
    r: Operand | None = None,
    return_r: bool = False,
    train: bool = True,
) -> Tensor | tuple[Tensor, Tensor]:
    """``leaky_relu`` with slopes ``r``: in training uniform from ``l`` to ``u`` unless given, and otherwise their mean.

    >>> run(F.rrelu([-1.0, 2.0], 0.1, 0.3, train=False))
    [-0.2, 2.0]
    """
    x, high = floats("rrelu", x), within("rrelu", "u", u, within("rrelu", "l", l, 0, 1), 1)
    if not train:
        slopes = full(x.shape, (l + high) / 2, x.dtype)
    elif r is None:
        slopes = random.uniform(x.shape, l, high, dtype=x.dtype)
    else:
        slopes = StopGradient()(expect(same_dtype("rrelu", (x, r))[1], x.shape, "rrelu: r"))
    y = where(x >= 0, x, x * slopes)
    return (y, slopes) if return_r else y


def simplified_dropconnect(
    x: Operand,
    W: Operand,
    b: Operand | None = None,
    ratio: float = 0.5,
    train: bool = True,
    mask: Operand | None = None,
    use_batchwise_mask: bool = True,
) -> Tensor:
    """``linear`` with dropout on the weights: a mask ``(n, out, in)``, or without ``use_batchwise_mask`` one for all.

    >>> run(F.simplified_dropconnect([[1.0, 1.0]], [[1.0, 10.0]], mask=[[[True, False]]]))
    [[2.0]]
    """
    name = "simplified_dropconnect"
    x, ratio = floats(name, x), share(name, "ratio", ratio) if train else 0
    if mask is None and not ratio:
        return linear(x, W, b)
    w, features = weight(name, W, x), count_features(name, x, 1)
    if w.ndim != 2:
        raise ShapeError(f"{name}: got W of shape {w.shape}, expected (out, {features})")
    shape = (*x.shape[:1] * bool(use_batchwise_mask), w.shape[0], features)
    kept = survivors(shape, ratio) if mask is None else expect(as_tensor(mask, name), shape, f"{name}: mask")
    if kept.dtype != BOOL:
        raise DTypeError(f"{name}: got a mask of {kept.dtype}, expected bool")
    w = where(kept, expect(w, shape[-2:], f"{name}: for x of shape {x.shape}, W") * (1 / (1 - ratio)), 0)
    y = einsum(w, "noi"[-w.ndim :], reshape(widen(x), (x.shape[0], features)), "ni", "no")
    return biased(name, y, b, x, y.shape[1:])
