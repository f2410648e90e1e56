"""Recognizing attention that is written out: a product, its scale and masks, softmax, dropout and a product.

The scores and the weights must have no other use. ``sg.grad`` runs this before it differentiates.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from staticgraph.ir.graph import AnyGraph, Graph, moved
from staticgraph.ir.sizes import Dim, Shape
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.attention import Guard, Terms, attend, score_shape
from staticgraph.ops.broadcast import Broadcast, broadcast, full
from staticgraph.ops.cast import Identity, StopGradient, expect
from staticgraph.ops.einsum import Einsum
from staticgraph.ops.elementwise import is_function, where
from staticgraph.ops.leaves import Constant, positions
from staticgraph.ops.loop import Loop, with_bodies
from staticgraph.ops.reductions import Max
from staticgraph.ops.shaping import Ints, Reshape, reshape, transpose
from staticgraph.ops.softmax import Softmax
from staticgraph.passes.rewrites.simplify import splat

MOST_STEPS = 6  # Between the softmax and each product.
NO_TERMS = Terms()


@dataclass(frozen=True)
class _Match:
    """The scores, or after the softmax the weights, as the operator has them. ``path`` holds the nodes so far."""

    q: Tensor
    k: Tensor
    path: tuple[Tensor, ...]
    scale: float = 1.0
    terms: Terms = NO_TERMS
    guard: Guard = Guard.NONE

    def through(self, *nodes: Tensor) -> _Match:
        return replace(self, path=(*self.path, *nodes))

    def with_terms(self, **terms: Tensor | None) -> _Match:
        return replace(self, terms=self.terms._replace(**terms))

    def term(self, x: Tensor) -> Tensor:
        """An operand of a node on the path, whose leading axes may have been merged or split."""
        return reshape(_from_positions(x), score_shape(self.q, self.k))

    def bias(self) -> Tensor | None:
        """With the minus infinity that a mask without a bias stands for."""
        visible, bias, _ = self.terms
        return bias if bias is not None or visible is None else where(visible, full((), 0, self.q.dtype), -math.inf)


def _source(x: Tensor) -> Tensor:
    while isinstance(x.op, Broadcast):
        (x,) = x.inputs
    return x


def _from_positions(x: Tensor) -> Tensor:
    """A constant with one value up to its diagonal and another above it need not be stored."""
    source = _source(x)
    if not isinstance(source.op, Constant) or source.ndim < 2 or min(source.dims[-2:]) < 2:
        return x
    if source.count != math.prod(shape := source.dims[-2:]):
        return x
    array = source.op.reference().reshape(shape)
    lower, upper = array[:1, 0], array[:1, 1]
    if any((row[: last + 1] != lower).any() or (row[last + 1 :] != upper).any() for last, row in enumerate(array)):
        return x
    return broadcast(where(positions(shape, 1) <= positions(shape, 0), np.array(lower), np.array(upper)), x.shape)


def _aligned(x: Tensor, labels: Ints, wanted: Ints, shape: Sequence[Dim]) -> Tensor:
    """x with the axes that ``wanted`` labels, repeated along those that it lacks."""
    turned = transpose(x, [labels.index(label) for label in wanted if label in labels])
    sizes = {label: size for label, size in zip(wanted, shape, strict=True) if label in labels}
    checked = expect(turned, tuple(sizes.values()), "matmul: an operand")
    return broadcast(reshape(checked, [sizes.get(label, 1) for label in wanted]), tuple(shape))


def _first_product(node: Tensor, op: Einsum) -> _Match | None:
    if node.ndim < 2 or len(op.roles.depth) != 1:
        return None
    *lead, query, key = op.out
    (q, q_labels), (k, k_labels) = sorted(zip(node.inputs, (op.a, op.b), strict=True), key=lambda side: key in side[1])
    if key in q_labels or query in k_labels:
        return None
    (depth,) = op.roles.depth
    width = q.shape[q_labels.index(depth)]
    q = _aligned(q, q_labels, (*lead, query, depth), (*node.shape[:-1], width))
    return _Match(q, _aligned(k, k_labels, (*lead, key, depth), (*node.shape[:-2], node.shape[-1], width)), (node,))


def _keeps_matrices(node: Tensor) -> bool:
    return type(node.op) is Identity or (isinstance(node.op, Reshape) and node.shape[-2:] == node.inputs[0].shape[-2:])


def _with_lead(x: Tensor, lead: Shape) -> Tensor:
    return reshape(x, (*lead, *x.shape[-2:]))


def _scaled(match: _Match, factor: Tensor, divides: bool) -> _Match | None:
    value, source = splat(factor), _source(factor)
    if value is not None and 0 < (number := float(value.item())) < math.inf:
        number, bias = 1 / number if divides else number, match.terms.bias
        return replace(match, scale=match.scale * number).with_terms(bias=None if bias is None else bias * number)
    if match.terms != NO_TERMS or source.shape[-1:] not in ((), (1,)):
        return None
    return replace(match, q=match.q / source if divides else match.q * source)


def _masked(match: _Match, visible: Tensor, fill: Tensor) -> _Match:
    visible, old = match.term(visible), match.terms
    both = visible if old.visible is None else old.visible & visible
    if old.bias is None and splat(fill) == -math.inf:
        return match.with_terms(visible=both)
    bias = match.bias()
    return match.with_terms(visible=both, bias=where(visible, 0 if bias is None else bias, match.term(fill)))


def _score_step(node: Tensor, place: int, match: _Match) -> _Match | None:
    """``node``, whose operand at ``place`` is the scores so far."""
    if _keeps_matrices(node):
        lead = node.shape[:-2] if match.terms == NO_TERMS else match.q.shape[:-2]  # A mask would not reshape for free.
        return replace(match, q=_with_lead(match.q, lead), k=_with_lead(match.k, lead))
    if is_function(node, "where"):
        condition = _from_positions(node.inputs[0])
        return _masked(match, condition if place == 1 else ~condition, node.inputs[3 - place])
    other = node.inputs[1 - place]
    if is_function(node, "multiply", "divide"):
        return _scaled(match, other, is_function(node, "divide"))
    term, bias = match.term(other) if is_function(node, "add") else -match.term(other), match.bias()
    return match.with_terms(bias=term if bias is None else bias + term)


def _places(node: Tensor, functions: dict[str, Ints]) -> Ints:
    """The operands through which the path may go on."""
    return (0,) if _keeps_matrices(node) else next((own for f, own in functions.items() if is_function(node, f)), ())


def _scores(node: Tensor, steps: int = MOST_STEPS) -> _Match | None:
    if isinstance(node.op, Einsum):
        return _first_product(node, node.op)
    functions = {"add": (0, 1), "multiply": (0, 1), "subtract": (0,), "divide": (0,), "where": (1, 2)}
    for place in _places(node, functions) if steps else ():
        if (inner := _scores(node.inputs[place], steps - 1)) and (match := _score_step(node, place, inner)):
            return match.through(node)
    return None


def _empty_rows_of(condition: Tensor) -> Tensor | None:
    """x, if the condition is ``max(x, -1) == -inf``."""
    test = _source(condition)
    if is_function(test, "equal") and test.inputs[0].op == Max((test.ndim - 1,)) and splat(test.inputs[1]) == -math.inf:
        return test.inputs[0].inputs[0]
    return None


def _without_stop(x: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The scores behind the ONNX importer's guard, which stops the gradient of empty rows; and the guard's nodes."""
    if is_function(x, "where"):
        condition, stopped, scores = x.inputs
        if isinstance(stopped.op, StopGradient) and stopped.inputs[0] is scores is _empty_rows_of(condition):
            return scores, (x, stopped, condition, _source(condition), _source(condition).inputs[0])
    return x, ()


def _guard(condition: Tensor, p: Tensor, match: _Match) -> _Match | None:
    """Where ``condition`` holds, the weights ``p`` are replaced by zeros."""
    if is_function(condition, "not_equal") and set(condition.inputs) == {p}:
        return replace(match, guard=Guard.NAN_ROWS).through(condition)
    sums, mask = [x for x in match.path if is_function(x, "add", "subtract")], _empty_rows_of(condition)
    if mask is None or len(sums) != 1 or not is_function(sums[0], "add") or match.terms.visible is not None:
        return None
    return replace(match, guard=Guard.EMPTY_ROWS) if any(_source(x) is _source(mask) for x in sums[0].inputs) else None


def _is_dropout(condition: Tensor) -> bool:
    return is_function(condition, "less_equal") and is_function(condition.inputs[1], "scramble")


def _weight_step(node: Tensor, place: int, match: _Match) -> _Match | None:
    if _keeps_matrices(node):
        return match
    factor, (condition, *_) = match.terms.factor, node.inputs
    if is_function(node, "multiply"):
        other = match.term(node.inputs[1 - place])
        return match.with_terms(factor=other if factor is None else factor * other)
    if splat(node.inputs[3 - place]) != 0:
        return None
    if place == 1 and _is_dropout(condition):
        return match.with_terms(
            factor=where(match.term(condition), full((), 1, node.dtype) if factor is None else factor, 0)
        )
    # Any other selection may be there to drop a NaN, which a factor of zero would not.
    return _guard(condition, node.inputs[2], match) if place == 2 and factor is None else None


def _weights(node: Tensor, steps: int = MOST_STEPS) -> _Match | None:
    if type(node.op) is Softmax:
        scores, guard = _without_stop(node.inputs[0])
        match = _scores(scores) if node.op.axes == (node.ndim - 1,) else None
        return match and match.through(node, *guard)
    for place in _places(node, {"multiply": (0, 1), "where": (1, 2)}) if steps else ():
        if (inner := _weights(node.inputs[place], steps - 1)) and (match := _weight_step(node, place, inner)):
            return match.through(node)
    return None


def _match(node: Tensor) -> tuple[Tensor, Collection[Tensor]] | None:
    """The same value by the operator, and the nodes that it does without."""
    op = node.op
    if not isinstance(op, Einsum):
        return None
    sides = list(zip(node.inputs, (op.a, op.b), strict=True))
    for (p, labels), (v, v_labels) in (sides, sides[::-1]):
        if len(labels) < 2 or (match := _weights(p)) is None:
            continue
        own = tuple(label for label in v_labels if label not in labels)
        if op.roles.depth != labels[-1:] or labels[-2] in v_labels or len(own) != 1:
            continue
        width = v.shape[v_labels.index(own[0])]
        v = _aligned(v, v_labels, labels[:-2] + labels[-1:] + own, (*p.shape[:-2], p.shape[-1], width))
        y = attend(match.q, match.k, _with_lead(v, match.q.shape[:-2]), match.terms, match.scale, False, match.guard)
        return transpose(_with_lead(y, p.shape[:-2]), [(labels[:-1] + own).index(x) for x in op.out]), match.path
    return None


def as_attention(node: Tensor, graph: Graph, wanted: Collection[Tensor] = ()) -> Tensor | None:
    """The same value by the operator, unless the scores or the weights are ``wanted`` or have another use."""
    if (found := _match(node)) is None:
        return None
    value, path = found
    inside = {node, *path}
    is_private = all(x not in wanted and not graph.is_output(x) and inside.issuperset(graph.users(x)) for x in path)
    return value if is_private else None


def find_attention(graph: AnyGraph) -> AnyGraph:
    ends = {node for node in graph.nodes if as_attention(node, graph) is not None}
    bodies = {
        node: op
        for node in graph.nodes
        if isinstance(node.op, Loop) and (op := with_bodies(node, find_attention)) != node.op
    }
    if not ends and not bodies:
        return graph

    def build(old: Tensor, inputs: tuple[Tensor, ...]) -> Tensor:
        node = bodies[old](*inputs) if old in bodies else moved(old, inputs)
        return found[0] if old in ends and (found := _match(node)) else node

    return graph.rebuild(build)
