"""Which of a model's stored arrays are parameters, which are state, and which are plain constants.

ONNX does not say, so this goes by how each array is used.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from staticgraph.importers.onnx.files import ELEMENT_TYPES
from staticgraph.importers.onnx.structure import Body, Node
from staticgraph.ir.dtypes import Array, is_float
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.leaves import constant
from staticgraph.runtime.state import Variable

Uses = dict[str, list[tuple[Node, int]]]

# For each operator, the first of the inputs that shape the graph. What they are computed from must stay constant.
FIRST_SETTING = {
    **dict.fromkeys(("ConstantOfShape", "If", "Range"), 0),
    **dict.fromkeys(("Expand", "OneHot", "Pad", "Reshape", "Resize", "Slice", "Split", "Tile", "TopK", "Upsample"), 1),
}
NO_GRADIENT = (
    *("ArgMax", "ArgMin", "Equal", "Greater", "GreaterOrEqual", "Hardmax", "IsInf", "IsNaN", "Less", "LessOrEqual"),
    "QuantizeLinear",
)
# Inputs where a stored array is no weight: masks, exponents, class weights, tables, scales and first states.
UNTRAINED_INPUTS = {
    **dict.fromkeys(("DequantizeLinear", "Pow"), (1,)),
    **dict.fromkeys(("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"), (2,)),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), (5, 6)),
    "Attention": (3, 4, 5),
    "RotaryEmbedding": (1, 2),
}
SHAPE_ONLY = ("EyeLike", "RandomNormalLike", "RandomUniformLike", "Shape", "Size")
PRODUCTS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")
LAYERS = (
    *(*PRODUCTS, "GRU", "LSTM", "PRelu", "RNN"),
    *(f"{kind}Normalization" for kind in ("Batch", "Group", "Instance", "Layer", "RMS")),
)
MOVES = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
STATE_NAMES = re.compile(r"((running|moving|avg)_(mean|var|variance)|(^|[._/])mask)(:\d+)?$")
OWN_CONSTANTS = re.compile(r"constant(_\d+)?")
MASKED = -1e4  # The least that models add to a score to hide it.


def sort_arrays(body: Body, producer: str) -> tuple[Body, dict[str, Tensor]]:
    """``body`` without its arrays, and a parameter, a state or a constant for each of them."""
    body = _with_own_statistics(_with_hidden_weights(_with_inner_arrays(body), untie=producer == "pytorch"))
    nodes, uses = list(body.all_nodes()), _uses(body)
    makers = {name: node for node in nodes for name in node.outputs}
    fixed = _settings(body, nodes)
    results = [*body.outputs, *(name for node in nodes for inner in node.bodies for name in inner.outputs)]
    reached = _sources(results, nodes, _trained_inputs)

    def tensor(name: str, array: Array) -> Tensor:
        if not is_float(array.dtype) or name in fixed or array.size == 0:
            return constant(array)
        readers = _readers(name, uses)
        if STATE_NAMES.search(name) or any(_is_statistic(node, place) for node, place in readers):
            return Variable(array)
        if name not in reached:
            return constant(array)
        if producer == "staticgraph":  # Its own files tell constants by their name.
            return constant(array) if OWN_CONSTANTS.fullmatch(name) else Variable(array, trainable=True)
        if readers and all(place in UNTRAINED_INPUTS.get(node.operator, ()) for node, place in readers):
            return constant(array) if array.size == 1 else Variable(array)
        if array.ndim == 0 and all(node.operator != "PRelu" for node, _ in readers):
            return constant(array)
        if any(node.operator in LAYERS for node, _ in readers):
            return Variable(array, trainable=True)
        if array.size == 1:
            is_bias = any(_adds_to_product(node, makers) for node, _ in readers)
            return Variable(array, trainable=True) if is_bias else constant(array)
        return Variable(array, trainable=not _looks_like_mask(array))

    return replace(body, arrays={}), {name: tensor(name, array) for name, array in body.arrays.items()}


def _uses(body: Body) -> Uses:
    uses: Uses = defaultdict(list)
    for node in body.all_nodes():
        for place, name in enumerate(node.inputs):
            uses[name].append((node, place))
    return uses


def _readers(name: str, uses: Uses) -> list[tuple[Node, int]]:
    """The nodes that compute with a value, beyond those that only move it."""
    readers, seen, pending = [], {name}, [name]
    while pending:
        for node, place in uses[pending.pop()]:
            if place >= len(_value_inputs(node)):
                continue
            if node.operator not in MOVES:
                readers.append((node, place))
            elif node.outputs[0] not in seen:
                seen.add(node.outputs[0])
                pending.append(node.outputs[0])
    return readers


def _sources(names: Iterable[str], nodes: list[Node], follow: Callable[[Node], Iterable[str]]) -> set[str]:
    found = set(names)
    for node in reversed(nodes):
        if not found.isdisjoint(filter(None, node.outputs)):
            found.update(follow(node))
    return found


def _value_inputs(node: Node) -> tuple[str, ...]:
    """Those whose values count, not just their shape or dtype."""
    return node.inputs[: 0 if node.operator in SHAPE_ONLY else 1 if node.operator == "CastLike" else None]


def _trained_inputs(node: Node) -> tuple[str, ...]:
    to_integers = node.operator == "Cast" and ELEMENT_TYPES.get(node.attributes["to"], np.dtype(int)).kind != "f"
    return () if to_integers or node.operator in NO_GRADIENT else _value_inputs(node)


def _settings(body: Body, nodes: list[Node]) -> set[str]:
    """The values that shape the graph. One that follows the data, such as a Pad's fill, pins no weight behind it."""
    varying = {*body.inputs, *(name for node in nodes for inner in node.bodies for name in inner.inputs)}
    for node in nodes:
        if node.bodies or not varying.isdisjoint(_value_inputs(node)):
            varying.update(filter(None, node.outputs))
    needed = (name for node in nodes for name in node.inputs[FIRST_SETTING.get(node.operator, len(node.inputs)) :])
    return _sources((name for name in needed if name not in varying), nodes, _value_inputs)


def _is_statistic(node: Node, place: int) -> bool:
    return node.operator == "BatchNormalization" and place >= 3


def _adds_to_product(node: Node, makers: dict[str, Node]) -> bool:
    for name in node.inputs if node.operator == "Add" else ():
        maker = makers.get(name)
        if maker is not None and maker.operator in MOVES:
            maker = makers.get(maker.inputs[0])
        if maker is not None and maker.operator in PRODUCTS:
            return True
    return False


def _looks_like_mask(array: Array) -> bool:
    """Zeros and ones, or zeros and a very negative number. A fresh bias or gain has only one of the two."""
    low, high = float(array.min()), float(array.max())
    if not np.isfinite([low, high]).all():
        return True
    return ((low, high) == (0, 1) or (low <= MASKED and high == 0)) and bool(((array == low) | (array == high)).all())


def _with_inner_arrays(body: Body) -> Body:
    """The arrays and float constants inside branches and loops move to the top, where they can become weights."""
    inner_bodies = [inner for node in body.all_nodes() for inner in node.bodies]
    givers = Counter(name for each in (body, *inner_bodies) for name in (*each.inputs, *each.arrays))
    givers.update(name for node in body.all_nodes() for name in node.outputs)
    arrays, constants = dict(body.arrays), []

    def unique(name: str) -> str:
        """Bodies that do not see each other may use the same names."""
        while givers[name] > 1 or name in arrays:
            name += "_"
        givers[name] = 2
        return name

    def emptied(inner: Body, outer_names: dict[str, str]) -> Body:
        names = {old: new for old, new in outer_names.items() if old not in inner.inputs}
        for name, array in inner.arrays.items():
            names[name] = unique(name)
            arrays[names[name]] = array
        nodes = []
        for node in inner.nodes:
            if node.operator == "Constant" and "value" in node.attributes and is_float(node.attributes["value"].dtype):
                names[node.outputs[0]] = unique(node.outputs[0])
                constants.append(replace(node, outputs=(names[node.outputs[0]],)))
            else:
                nodes.append(
                    with_emptied_bodies(replace(node, inputs=tuple(names.get(x, x) for x in node.inputs)), names)
                )
        return Body(inner.inputs, tuple(names.get(y, y) for y in inner.outputs), tuple(nodes), {})

    def with_emptied_bodies(node: Node, names: dict[str, str]) -> Node:
        bodies = {key: emptied(value, names) for key, value in node.attributes.items() if isinstance(value, Body)}
        return replace(node, attributes=node.attributes | bodies) if bodies else node

    nodes = [with_emptied_bodies(node, {}) for node in body.nodes]
    return replace(body, nodes=(*constants, *nodes), arrays=arrays)


def _with_hidden_weights(body: Body, untie: bool) -> Body:
    """Some weights are written as nodes, not initializers.

    PyTorch stores equal weights once and copies them with Identity, although they are to be trained apart.
    Some other exporters write every weight as a Constant.
    """
    uses, arrays, nodes = _uses(body), dict(body.arrays), []
    constants = [node for node in body.nodes if node.operator == "Constant" and "value" in node.attributes]
    in_constants = not any(is_float(array.dtype) for array in arrays.values()) and any(
        reader.operator in PRODUCTS for node in constants for reader, _ in uses[node.outputs[0]]
    )
    for node in body.nodes:
        if untie and node.operator == "Identity" and node.inputs[0] in body.arrays:
            arrays[node.outputs[0]] = arrays[node.inputs[0]]
        elif in_constants and node.operator == "Constant" and "value" in node.attributes:
            arrays[node.outputs[0]] = node.attributes["value"]
        else:
            nodes.append(node)
    return replace(body, nodes=tuple(nodes), arrays=arrays)


def _with_own_statistics(body: Body) -> Body:
    """Exporters merge equal arrays, so fresh statistics may be one with a gain or a bias. Each gets its own again."""
    uses, arrays, nodes = _uses(body), dict(body.arrays), []
    copies = {node.outputs[0]: node.inputs[0] for node in body.nodes if node.operator == "Identity"}
    for node in body.nodes:
        inputs = list(node.inputs)
        for place, name in enumerate(inputs):
            source = copies.get(name, name)
            if not _is_statistic(node, place) or source not in body.arrays:
                continue
            array, readers = arrays[source], _readers(source, uses)
            elsewhere = any(not _is_statistic(reader, other) or other != place for reader, other in readers)
            if elsewhere or (len(readers) > 1 and len(np.unique(array)) == 1):
                inputs[place] = f"{node.outputs[0]}.running_{'mean' if place == 3 else 'var'}"
                arrays[inputs[place]] = array
        nodes.append(replace(node, inputs=tuple(inputs)))
    return replace(body, nodes=tuple(nodes), arrays=arrays)
