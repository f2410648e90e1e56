"""Matrix products, and the recurrent unit that is built on one."""

from __future__ import annotations

from staticgraph.errors import ShapeError
from staticgraph.functions.checks import Operand, floats, whole
from staticgraph.ir.sizes import Dim, Shape, below, differ, product
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import broadcast, common_shape, full
from staticgraph.ops.cast import cast, expect, widen
from staticgraph.ops.einsum import einsum
from staticgraph.ops.elementwise import apply, same_dtype
from staticgraph.ops.leaves import as_tensor
from staticgraph.ops.recurrence import Recurrence
from staticgraph.ops.shaping import reshape, transpose
from staticgraph.ops.slicing import narrow, split

__all__ = ["linear", "matmul", "sru"]


def weight(where: str, value: Operand, x: Tensor) -> Tensor:
    """A weight of any float dtype, in the dtype of the arithmetic on ``x``."""
    return cast(floats(where, as_tensor(value, where, x.dtype)), widen(x).dtype)


def biased(where: str, y: Tensor, b: Operand | None, x: Tensor, shape: Shape, trailing: int = 0) -> Tensor:
    """``y + b`` in the dtype of ``x``, where ``b`` has ``shape`` and is shared along the last ``trailing`` axes."""
    if b is not None:
        y = y + reshape(expect(weight(where, b, x), shape, f"{where}: b"), shape + (1,) * trailing)
    return cast(y, x.dtype)


def count_features(where: str, x: Tensor, n_batch_axes: int) -> Dim:
    if not 1 <= whole(where, "n_batch_axes", n_batch_axes) < x.ndim:
        raise ShapeError(
            f"{where}: got x of shape {x.shape} with n_batch_axes={n_batch_axes}, "
            "expected at least one batch axis and one axis after them"
        )
    return product(x.shape[n_batch_axes:])


def linear(x: Operand, W: Operand, b: Operand | None = None, n_batch_axes: int = 1) -> Tensor:
    """``x @ W.T + b`` for ``W`` of ``(out, in)`` and ``b`` of ``(out,)``.

    The axes of x after the first ``n_batch_axes`` flatten to ``in``, and become one of length ``out``.

    >>> F.linear(sg.input("x", ("batch", 2, 3)), np.ones((10, 6))).shape
    ('batch', 10)
    """
    x = floats("linear", x)
    w = weight("linear", W, x)
    features = count_features("linear", x, n_batch_axes)
    if w.ndim != 2 or differ(w.shape[1], features):
        raise ShapeError(f"linear: got W of shape {w.shape} for x of shape {x.shape}, expected (out, {features})")
    w = expect(w, (w.shape[0], features), f"linear: for x of shape {x.shape}, W")
    rows = reshape(widen(x), (*x.shape[:n_batch_axes], features))
    batch = range(n_batch_axes)
    return biased("linear", einsum(rows, [*batch, "i"], w, "oi", [*batch, "o"]), b, x, w.shape[:1])


def matmul(a: Operand, b: Operand, transa: bool = False, transb: bool = False) -> Tensor:
    """``numpy.matmul``: ``(..., m, k)`` and ``(..., k, n)`` give ``(..., m, n)``, and the leading axes broadcast.

    A flag first swaps the last two axes, and does nothing to a vector.

    >>> F.matmul(np.ones((5, 2, 3)), np.ones((4, 3)), transb=True).shape
    (5, 2, 4)
    """
    a, b = same_dtype("matmul", (a, b))
    if a.ndim == 0 or b.ndim == 0:
        raise ShapeError(f"matmul: got {a.shape} and {b.shape}, expected at least one axis on each")
    a_axes = "k" if a.ndim == 1 else "km" if transa else "mk"
    b_axes = "k" if b.ndim == 1 else "nk" if transb else "kn"
    stack = common_shape(f"matmul: before the last two axes of {a.shape} and {b.shape}", [a.shape[:-2], b.shape[:-2]])

    # An operand drops the axes that it would be repeated along, so its gradient sums them in the product.
    # a keeps a batch of one, since a reshape after the product would part it from its epilogue.
    stacked = [axis for axis, size in enumerate(stack) if size != 1 or axis >= len(stack) - len(a.shape[:-2])]

    def labelled(x: Tensor, axes: str, keeps_ones: bool) -> tuple[Tensor, list[object]]:
        sizes = dict(enumerate(x.shape[:-2], len(stack) - len(x.shape[:-2])))
        own = [axis for axis, size in sizes.items() if size != 1 or (keeps_ones and stack[axis] == 1)]
        matrix = x.shape[-len(axes) :]
        squeezed = reshape(widen(x), (*(sizes[axis] for axis in own), *matrix))
        return broadcast(squeezed, (*(stack[axis] for axis in own), *matrix), "matmul"), [*own, *axes]

    inner = a.shape[a_axes.index("k") - len(a_axes)], b.shape[b_axes.index("k") - len(b_axes)]
    if differ(*inner):
        raise ShapeError(
            f"matmul: got {a.shape} and {b.shape}, expected equal inner sizes, not {inner[0]} and {inner[1]}"
        )
    free = (a_axes + b_axes).replace("k", "")
    y = einsum(*labelled(a, a_axes, True), *labelled(b, b_axes, False), [*stacked, *free])
    return cast(reshape(y, stack + y.shape[len(stacked) :]), a.dtype)


def sru(
    x: Operand,
    W: Operand,
    b: Operand,
    c0: Operand | None = None,
    *,
    use_tanh: bool = True,
    mask_x: Operand | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The simple recurrent unit. Returns ``(h, c, c_last)``.

    ``x``, ``h`` and ``c`` are ``(batch, f, time)``, ``W`` is ``(3f, f)`` and ``b`` is ``(2f,)``. ``c0``, ``mask_x``
    and ``c_last`` are ``(batch, f)``.

    The rows of ``W`` are ``Wz``, ``Wf`` and ``Wr``, and ``b`` is ``bf`` and then ``br``. The layer is one matrix
    product and one scan, whatever the length:

        v = x[t] * mask_x     f = sigmoid(Wf v + bf)     r = sigmoid(Wr v + br)
        c[t] = f * c[t - 1] + (1 - f) * (Wz v)           h[t] = r * tanh(c[t]) + (1 - r) * v

    >>> x = sg.input("x", ("batch", 4, "time"), "float64")
    >>> [y.shape for y in F.sru(x, np.ones((12, 4)), np.zeros(8))]
    [('batch', 4, 'time'), ('batch', 4, 'time'), ('batch', 4)]
    """
    given = {"x": x, "W": W, "b": b} | {name: v for name, v in (("c0", c0), ("mask_x", mask_x)) if v is not None}
    tensors = dict(zip(given, same_dtype("sru", list(given.values())), strict=True))
    x = tensors["x"]
    if x.ndim != 3 or below(x.shape[2], 1):
        raise ShapeError(f"sru: got x of shape {x.shape}, expected (batch, f, time) with at least one step")
    batch, width, time = x.shape

    def operand(name: str, shape: Shape) -> Tensor:
        return widen(expect(tensors[name], shape, f"sru: for x of shape {tensors['x'].shape}, {name}"))

    def each_step(name: str) -> Tensor:
        return reshape(operand(name, (batch, width)), (batch, 1, width))

    v = transpose(widen(x), (0, 2, 1))
    if mask_x is not None:
        v = v * each_step("mask_x")
    z, forget, reset = split(einsum(v, "btf", operand("W", (3 * width, width)), "gf", "btg"), 2, [width] * 3)
    forget_bias, reset_bias = split(operand("b", (2 * width,)), 0, [width] * 2)
    forget, reset = apply("sigmoid", forget + forget_bias), apply("sigmoid", reset + reset_bias)
    inflow = (1 - forget) * z
    start = full(v.shape, 0, v.dtype) if c0 is None else broadcast(each_step("c0"), v.shape)
    c = forget * Recurrence(1)(forget, inflow, start) + inflow
    h = reset * (apply("tanh", c) if use_tanh else c) + (1 - reset) * v
    last = reshape(narrow(c, 1, time - 1, 1), (batch, width))
    return cast(transpose(h, (0, 2, 1)), x.dtype), cast(transpose(c, (0, 2, 1)), x.dtype), cast(last, x.dtype)
