"""Finding the arrays of a model wherever an exporter put them, and undoing its merging and copying of them.

Exporters store equal arrays once. Statistics that were merged with other arrays get a copy of their own, named
``OUTPUT.running_mean`` or ``OUTPUT.running_var``, and so do the Identity copies that TorchScript's exporter writes.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from staticgraph.importers.onnx.members import Tie
from staticgraph.importers.onnx.roles import GENERATED
from staticgraph.importers.onnx.structure import Body, Node
from staticgraph.importers.onnx.usage import PRODUCTS, Usage, is_statistic
from staticgraph.ir.dtypes import is_float


def with_inner_arrays(body: Body) -> Body:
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


def with_hidden_weights(body: Body, untie: bool) -> Body:
    """Some weights are written as nodes, not initializers.

    PyTorch stores equal weights once and copies them with Identity, although they are to be trained apart.
    Some other exporters write every weight as a Constant.
    """
    uses, arrays, nodes = Usage(body).uses, dict(body.arrays), []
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


def with_own_statistics(body: Body) -> tuple[Body, dict[str, str]]:
    """Exporters merge equal arrays, so fresh statistics may be one with a gain or a bias. Each gets its own again.

    Also gives the source of each copy that was found behind a cast.
    """
    usage, arrays, nodes, sources = Usage(body), dict(body.arrays), [], {}
    for node in body.nodes:
        inputs = list(node.inputs)
        for place, name in enumerate(inputs):
            source = usage.before_moves(name, ("Cast", "CastLike", "Identity"))
            if not is_statistic(node, place) or source not in body.arrays:
                continue
            array, readers = arrays[source], usage.readers(source)
            elsewhere = any(not is_statistic(reader, other) or other != place for reader, other in readers)
            if elsewhere or (len(readers) > 1 and len(np.unique(array)) == 1):
                inputs[place] = f"{node.outputs[0]}.running_{'mean' if place == 3 else 'var'}"
                arrays[inputs[place]] = array
                if source != usage.before_moves(name, ("Identity",)):
                    sources[inputs[place]] = source
        nodes.append(replace(node, inputs=tuple(inputs)))
    return replace(body, nodes=tuple(nodes), arrays=arrays), sources


def find_ties(body: Body, usage: Usage, names: Iterable[str]) -> dict[str, Tie]:
    """Among these matrices, the copies of a table that is looked up, and the transposes that an exporter folded.

    Other equal matrices stay apart: layers that were cloned from one are equal until they are trained.
    """

    def is_table(name: str) -> bool:
        return any(node.operator == "Gather" and place == 0 for node, place in usage.readers(name))

    ties: dict[str, Tie] = {}
    alike: dict[object, list[str]] = defaultdict(list)
    matrices = [name for name in names if body.arrays[name].ndim == 2 and min(body.arrays[name].shape) > 1]
    for name in sorted(matrices, key=lambda name: (not is_table(name), bool(GENERATED.search(name)))):
        array = body.arrays[name]
        low, high = array.min(), array.max()
        if ((array == low) | (array == high)).all():  # Such as zeros, or an identity: equal by no choice.
            continue
        earlier = alike[array.dtype, array.size, low, high]
        for source in earlier:
            folded = GENERATED.search(name) and not GENERATED.search(source)
            options = [Tie(source, True)] * bool(is_table(source) or folded) + [Tie(source, False)] * is_table(source)
            if tie := next((tie for tie in options if np.array_equal(tie.of(body.arrays[source]), array)), None):
                ties[name] = tie
                break
        else:
            earlier.append(name)
    return ties
