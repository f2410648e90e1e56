"""Whether a float array is a parameter, state or a constant. Few files say, so this also goes by name, use and values.

An array that would be a parameter gets a second look. If it is certainly a fixed table it becomes state, and if it may
be one it stays undecided: the model runs, but asks the user before it hands out its parameters.

The first of these rules that fits an array decides, also inside a branch or a loop:

- An array that shapes the graph, like the scales of a Resize, is a constant.
- The mean or variance of a BatchNormalization is state, also behind a cast.
- An array whose role the file declares, as staticgraph and PyTorch's newer exporter do, has that role.
- An array whose name ends in running_mean, running_var, mask or the like is state.
- An array that no gradient reaches is a constant.
- An attention mask, an exponent, a dropout ratio, a rotary table, the window of an STFT, class weights and a
  quantization scale are state, or constants if they are one number.
- The first state of a recurrence is state if it is all zeros. So are nameless ones or zeros that stand for a gain or a
  bias that a layer lacks.
- The weight or the bias of a layer is a parameter.
- Zeros and ones, zeros and one number below -9999, and values that are not finite are taken for a mask, and are state.
- A single number is a parameter if it is named like a weight, or if PyTorch's older exporter named it. Any other single
  number is a constant, and any other array is a parameter.

In the second look, tables of sines and cosines, their frequencies, and arrays that standardize an input become state.
These stay undecided: such a table that PyTorch calls a parameter; a ramp, a window or another formula; a filter bank;
symmetric kernels; random frequencies; an array that is only subtracted or divided by; and a nameless array that shifts
or scales an input. Integer and bool arrays are constants. Constant nodes are members only in a model that has no float
initializer.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnx

from staticgraph.errors import FormatError
from staticgraph.importers.onnx import formulas
from staticgraph.importers.onnx.members import Decision, Role
from staticgraph.importers.onnx.structure import Node
from staticgraph.importers.onnx.usage import PRODUCTS, SPREADS, Usage, is_statistic
from staticgraph.ir.dtypes import Array

# Inputs where a stored array is no weight: masks, exponents, ratios, class weights, tables and scales.
UNTRAINED_INPUTS = {
    **dict.fromkeys(("DequantizeLinear", "Dropout", "Pow"), (1,)),
    **dict.fromkeys(("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"), (2,)),
    "Attention": (3, 4, 5),
    "RotaryEmbedding": (1, 2),
    "STFT": (2,),
}
RECURRENT = ("GRU", "LSTM", "RNN")
NORMALIZATIONS = tuple(f"{kind}Normalization" for kind in ("Batch", "Group", "Instance", "Layer", "RMS"))
LAYERS = (*PRODUCTS, *RECURRENT, *NORMALIZATIONS, "PRelu")
STATE_NAMES = re.compile(r"((running|moving|avg)_(mean|var|variance)|(^|[._/])mask)(:\d+)?$")
OWN_CONSTANTS = re.compile(r"constant(_\d+)?")
MASKED = -1e4  # The least that models add to a score to hide it.
GENERATED = re.compile(r"^(_?val_\d+|\d+|onnx::\w+)$|Constant|_output_\d+$|^const_fold_opt")
FOLDED_CONSTANT = re.compile(r"_?val_\d+")  # PyTorch's newer exporter.
WEIGHT_NAMES = re.compile(
    r"(^|[._/])(weight|bias|gain|gamma|temperature|logit_scale|ReadVariableOp(/resource)?)(:\d+)?$"
)
MODULE_PATH = re.compile(r"[A-Za-z_]\w*(\.\w+)*\.[A-Za-z_]\w*")
SETTING_NAMES = re.compile(r"(^|[._/])(eps|epsilon|momentum|mean|std|min|max)$")
NORMALIZER_NAMES = re.compile(r"(^|[._/])(mean|std|stddev|variance)(:\d+)?$")
OWN_ROLES = "staticgraph.roles"
PYTORCH_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
PYTORCH_ROLES: dict[str, Role] = {"PARAMETER": "parameter", "BUFFER": "state", "CONSTANT_TENSOR": "state"}

SHAPES_THE_GRAPH = Decision("constant", "it shapes the graph", optional=True)
STATISTIC = Decision("state", "it is a statistic of a batch normalization")


def _own_roles(model: onnx.ModelProto) -> dict[str, Role] | None:
    for entry in model.metadata_props:
        if entry.key == OWN_ROLES:
            roles = json.loads(entry.value)
            if not isinstance(roles, dict) or any(role not in ("parameter", "state") for role in roles.values()):
                raise FormatError(f"its metadata {OWN_ROLES} is damaged, expected 'parameter' or 'state' by name")
            return roles
    return None


def _pytorch_roles(model: onnx.ModelProto) -> dict[str, Role]:
    values = (*model.graph.value_info, *model.graph.input)
    entries = ((value.name, entry) for value in values for entry in value.metadata_props if entry.key == PYTORCH_KIND)
    return {name: PYTORCH_ROLES[entry.value] for name, entry in entries if entry.value in PYTORCH_ROLES}


class RoleClassifier:
    """The first rule that fits an array decides."""

    def __init__(self, model: onnx.ModelProto, usage: Usage) -> None:
        self._usage, self._producer = usage, model.producer_name
        self._settings, self._reached = usage.settings(), usage.reached()
        self._after_layers = usage.after((*LAYERS, "Gather"))
        # PyTorch's older exporter names only parameters and buffers. The newer one also names what it folds.
        newer = any(FOLDED_CONSTANT.fullmatch(name) for name in usage.uses)
        self._names_only_weights = model.producer_name == "pytorch" and not newer
        self._own = _own_roles(model)
        self._declared = _pytorch_roles(model) if self._own is None else self._own

    def decide(self, name: str, array: Array) -> Decision:
        first = self._first_look(name, array)
        if first.role != "parameter" or array.size == 1 or name in (self._own or ()):
            return first
        found = self._as_table(name, array)
        if found is None and name not in self._declared:
            found = self._as_normalizer(name)
        if found is None:
            return first
        role, reason = found
        # PyTorch calls a frozen weight a parameter too, so its word leaves the question open.
        return replace(first, role="undecided" if name in self._declared else role, reason=reason, revised=True)

    def _as_table(self, name: str, array: Array) -> tuple[Role, str] | None:
        if formulas.is_table_of_waves(array):
            return "state", "its values are sines and cosines"
        spread = {node.operator for node, _ in self._usage.readers(name, (*SPREADS, "Einsum", "Gemm", "MatMul", "Mul"))}
        is_formula = formulas.follows_a_formula(array)
        if spread >= {"Sin", "Cos"}:
            return "state" if is_formula else "undecided", "it holds the frequencies of sines and cosines"
        if is_formula:
            return "undecided", "its values follow a formula"
        if formulas.is_sparse_table(array):
            return "undecided", "it is mostly zero and never negative, like a filter bank"
        readers = self._usage.readers(name)
        is_kernel = any(node.operator in ("Conv", "ConvTranspose") and place == 1 for node, place in readers)
        if is_kernel and formulas.are_designed_filters(array):
            return "undecided", "its kernels are symmetric, like those of a fixed filter"
        return None

    def _as_normalizer(self, name: str) -> tuple[Role, str] | None:
        readers = self._usage.readers(name)
        if not readers or WEIGHT_NAMES.search(name) or any(node.operator in LAYERS for node, _ in readers):
            return None
        on_input = all(self._after_layers.isdisjoint(node.inputs) for node, _ in readers)
        undoes = all(node.operator in ("Div", "Sub") and place == 1 for node, place in readers)
        if NORMALIZER_NAMES.search(name):
            return "state", "it is named like a mean or a deviation"
        if undoes and on_input:
            return "state", "it standardizes an input"
        if undoes:
            return "undecided", "it is subtracted or divided by, like a statistic"
        if on_input and GENERATED.search(name) and all(node.operator in ("Add", "Mul") for node, _ in readers):
            return "undecided", "it has no name of its own, and shifts or scales an input"
        return None

    def _first_look(self, name: str, array: Array) -> Decision:
        readers, role = self._usage.readers(name), self._declared.get(name)
        if name in self._settings or array.size == 0:
            return SHAPES_THE_GRAPH
        if any(is_statistic(node, place) for node, place in readers):
            return STATISTIC
        if role is not None and (name in self._reached or self._own is not None):
            was_constant = array.size == 1 or name not in self._reached or bool(OWN_CONSTANTS.fullmatch(name))
            return Decision(role, "the file says so", optional=was_constant, revised=True)
        if STATE_NAMES.search(name):
            return Decision("state", "it is named like a statistic or a mask")
        if name not in self._reached:
            return Decision("constant", "no gradient reaches it", optional=True)
        if self._producer == "staticgraph" and OWN_CONSTANTS.fullmatch(name):
            return Decision("constant", "staticgraph wrote it as a constant", optional=True)
        if self._producer == "staticgraph" and self._own is None:
            return Decision("parameter", "staticgraph wrote it as a variable, without saying of which kind")
        if readers and all(place in UNTRAINED_INPUTS.get(node.operator, ()) for node, place in readers):
            reason = f"it is a setting or a table of {readers[0][0].operator}"
            return Decision("constant", reason, optional=True) if array.size == 1 else Decision("state", reason)
        return self._by_use(name, array) or self._by_value(name, array)

    def _by_use(self, name: str, array: Array) -> Decision | None:
        spread, generated = self._usage.readers(name, SPREADS), bool(GENERATED.search(name))
        single = array.size == 1

        def only(test: Callable[[Node, int], bool]) -> bool:
            return bool(spread) and all(test(node, place) for node, place in spread)

        def starts(node: Node, place: int) -> bool:
            unrolled = generated and (node.operator == "Mul" or (node.operator in ("Gemm", "MatMul") and place == 0))
            return _is_first_state(node, place) or (unrolled and any(n.operator in PRODUCTS for n, _ in spread))

        def fills(node: Node, place: int) -> bool:
            if node.operator in NORMALIZATIONS and place > 0:
                return (generated or self._normalizes_groups(node)) and bool((array == int(place == 1)).all())
            is_bias = place == (3 if node.operator in RECURRENT else 2) and node.operator in (*PRODUCTS, *RECURRENT)
            return is_bias and bool(FOLDED_CONSTANT.fullmatch(name)) and not array.any()

        if only(starts) and not array.any():
            return Decision("state", "it is a first state of zeros", optional=single, revised=True)
        if only(lambda node, place: node.operator in RECURRENT and _is_first_state(node, place)):
            return Decision("parameter", "it is a first state that was learned", optional=single, revised=True)
        if only(fills):
            reason = "it is an exporter's filler for a gain or a bias that the layer lacks"
            return Decision("state", reason, optional=single, revised=True)
        layers = ("PRelu",) if array.ndim == 0 else LAYERS
        for node, _ in self._usage.readers(name):
            if node.operator in layers:
                return Decision("parameter", f"it is a weight of {node.operator}", optional=single)
        return None

    def _by_value(self, name: str, array: Array) -> Decision:
        if array.size > 1:
            if _looks_like_mask(array):
                return Decision("state", "its values are those of a mask")
            return Decision("parameter", "a gradient reaches it, and nothing marks it as fixed")
        if array.ndim and any(self._adds_to_product(node) for node, _ in self._usage.readers(name)):
            if not (self._declared and GENERATED.search(name)) and not SETTING_NAMES.search(name):
                return Decision("parameter", "it is the bias of a product", optional=True, revised=True)
            return Decision("constant", "it is one number that is not named like a weight", optional=True, revised=True)
        if GENERATED.search(name):
            return Decision("constant", "it is one number without a name of its own", optional=True)
        named = self._names_only_weights or WEIGHT_NAMES.search(name) or MODULE_PATH.fullmatch(name)
        if named and not self._declared and not SETTING_NAMES.search(name) and np.isfinite(array).all():
            return Decision("parameter", "it is one number that is named like a weight", optional=True, revised=True)
        return Decision("constant", "it is one number that is not named like a weight", optional=True)

    def _adds_to_product(self, node: Node) -> bool:
        makers = (self._usage.makers.get(self._usage.before_moves(name)) for name in node.inputs)
        return node.operator == "Add" and any(maker is not None and maker.operator in PRODUCTS for maker in makers)

    def _normalizes_groups(self, node: Node) -> bool:
        """Exporters write a group normalization as one of instances between two reshapes."""
        around = [self._usage.makers.get(node.inputs[0]), *(reader for reader, _ in self._usage.uses[node.outputs[0]])]
        reshaped = len(around) > 1 and all(other is not None and other.operator == "Reshape" for other in around)
        return node.operator == "InstanceNormalization" and reshaped


def _is_first_state(node: Node, place: int) -> bool:
    if node.operator == "Scan":
        return bool(place < len(node.inputs) - node.attributes["num_scan_inputs"])
    return place in (5, 6) if node.operator in RECURRENT else node.operator == "Loop" and place >= 2


def _looks_like_mask(array: Array) -> bool:
    """Zeros and ones, or zeros and a very negative number. A fresh bias or gain has only one of the two."""
    low, high = float(array.min()), float(array.max())
    if not np.isfinite([low, high]).all():
        return True
    return ((low, high) == (0, 1) or (low <= MASKED and high == 0)) and bool(((array == low) | (array == high)).all())
