"""Normalization. Every operand has the rank of x, with length 1 on the axes that it is shared along."""

from __future__ import annotations

from dataclasses import dataclass

from staticgraph.ir.tensor import Kind, Op, Spec, Tensor
from staticgraph.ops.broadcast import SumTo, sum_over
from staticgraph.ops.elementwise import apply
from staticgraph.ops.reductions import extent
from staticgraph.ops.shaping import Ints


@dataclass(frozen=True)
class FixedNormalization(Op):
    """``gamma * (x - mean) / sqrt(var + eps) + beta``, with statistics that are shared along ``axes``."""

    kind = Kind.COMPOSITE
    axes: Ints
    eps: float

    def infer(self, x: Tensor, gamma: Tensor, beta: Tensor, mean: Tensor, var: Tensor) -> Spec:
        return Spec(x.shape, x.dtype)

    def inverse_deviation(self, var: Tensor) -> Tensor:
        return 1 / apply("sqrt", var + self.eps)

    def expand(self, x: Tensor, gamma: Tensor, beta: Tensor, mean: Tensor, var: Tensor) -> Tensor:
        inverse = self.inverse_deviation(var)
        if gamma.shape == var.shape:
            return (x - mean) * (gamma * inverse) + beta
        return (x - mean) * inverse * gamma + beta

    def gradient(
        self, gy: Tensor, y: Tensor, x: Tensor, gamma: Tensor, beta: Tensor, mean: Tensor, var: Tensor
    ) -> tuple[Tensor | None, ...]:
        inverse, centred = self.inverse_deviation(var), x - mean
        gx = gy * (gamma * inverse)
        if gamma.shape == beta.shape == mean.shape == var.shape:  # Then two sums serve all four.
            total, g_gamma = SumTo(var.shape)(gy), SumTo(var.shape)(gy * centred) * inverse
            return gx, g_gamma, total, -total * (gamma * inverse), g_gamma * gamma * (inverse * inverse * -0.5)
        g_var = SumTo(var.shape)(gx * centred) * (inverse * inverse * -0.5)
        g_gamma = SumTo(gamma.shape)(gy * centred * inverse)
        return gx, g_gamma, SumTo(beta.shape)(gy), -SumTo(mean.shape)(gx), g_var


@dataclass(frozen=True)
class Normalization(FixedNormalization):
    """The same, where ``mean`` and ``var`` are those of x itself over ``axes``.

    Their share of the gradient is in that of x, in closed form. They are still operands, so that a
    second derivative sees how they depend on x.
    """

    def gradient(
        self, gy: Tensor, y: Tensor, x: Tensor, gamma: Tensor, beta: Tensor, mean: Tensor, var: Tensor
    ) -> tuple[Tensor | None, ...]:
        inverse, centred, count = self.inverse_deviation(var), x - mean, extent(x, self.axes)
        outside = gamma.shape == var.shape  # Then gamma moves out of the sums, and two serve all three gradients.
        g = gy if outside else gy * gamma
        total, moment = sum_over(g, self.axes), sum_over(g * centred, self.axes)
        shift, slope = total / count, moment * (inverse * inverse) / count
        scale = gamma * inverse if outside else inverse
        g_gamma = moment * inverse if outside else SumTo(gamma.shape)(gy * (centred * inverse))
        return (g - shift - centred * slope) * scale, g_gamma, SumTo(beta.shape)(gy), None, None
