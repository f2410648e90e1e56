"""The code for one element. Each language defines the types and the ``sg_`` functions that it names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from staticgraph.ir.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT64, DType
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import Sum
from staticgraph.ops.cast import Cast, Copy
from staticgraph.ops.elementwise import Elementwise
from staticgraph.ops.indexing import CheckIndex
from staticgraph.ops.reductions import Max

STORED = {
    "float16": "sg_u16",
    "float32": "float",
    "float64": "double",
    "int32": "sg_i32",
    "int64": "sg_i64",
    "bool": "sg_u8",
    "uint8": "sg_u8",
    "int8": "sg_i8",
}
# Both sides of a selection are already computed, so that compilers see no branch.
EXPRESSIONS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "negative": "-{0}",
    "maximum": "sg_choose(({0} > {1}) | sg_is_nan({0}), {0}, {1})",
    "minimum": "sg_choose(({0} < {1}) | sg_is_nan({0}), {0}, {1})",
    "where": "{0} ? {1} : {2}",
    "relu": "{0} <= 0 ? 0 : {0}",
    "sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0} == 0 ? 0 : {0}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "logical_and": "{0} & {1}",
    "logical_or": "{0} | {1}",
    "logical_not": "!{0}",
    "floor_divide": "sg_floor_divide({0}, {1})",
    "scramble": "sg_scramble({0}, {1})",
}
# Signed overflow is undefined in C, and must wrap as it does in NumPy.
WRAPPING = {
    "add": "({u}){0} + ({u}){1}",
    "subtract": "({u}){0} - ({u}){1}",
    "multiply": "({u}){0} * ({u}){1}",
    "negative": "0 - ({u}){0}",
    "absolute": "{0} < 0 ? 0 - ({u}){0} : ({u}){0}",
}
EXACT_IN_HALF = {"negative", "maximum", "minimum", "where", "relu", "sign", "absolute", "floor", "rint"}


def stored_type(dtype: DType) -> str:
    return STORED[dtype.name]


def value_type(dtype: DType) -> str:
    """float16 is computed in float32 and rounded after each operator, as NumPy does."""
    return "float" if dtype == FLOAT16 else "sg_i32" if dtype == BOOL else stored_type(dtype)


def loaded(dtype: DType, place: str) -> str:
    return f"sg_from_half({place})" if dtype == FLOAT16 else f"({place} != 0)" if dtype == BOOL else place


def stored(dtype: DType, value: str) -> str:
    return f"sg_to_half({value})" if dtype == FLOAT16 else value


def _cast(value: str, source: DType, target: DType) -> str:
    if target == BOOL:
        return f"{value} != 0"
    if target == FLOAT16:
        return f"sg_round_half({value if source == FLOAT32 else f'sg_narrow_to_odd((double){value})'})"
    if source.kind == "f" and target.kind != "f":
        return f"({value_type(target)})sg_truncate_{'i64' if target == INT64 else 'i32'}({value})"
    return f"({value_type(target)}){value}"


def apply(function: str, dtype: DType, operands: Sequence[str]) -> str:
    """An elementwise function whose result has ``dtype``."""
    if dtype.kind == "i" and function in WRAPPING:
        unsigned = "sg_u64" if dtype == INT64 else "sg_u32"
        return f"({value_type(dtype)})({WRAPPING[function].format(*operands, u=unsigned)})"
    if function in EXPRESSIONS:
        text = EXPRESSIONS[function].format(*operands)
    else:
        text = f"sg_{function}_{'f64' if dtype == FLOAT64 else 'f32'}({', '.join(operands)})"
    return f"sg_round_half({text})" if dtype == FLOAT16 and function not in EXACT_IN_HALF else text


def expression(node: Tensor, values: Mapping[Tensor, str], checks: list[CheckIndex]) -> str:
    """The value of an elementwise node with operands. An index check adds itself to ``checks``.

    It reports its number there, from 1, through the pointer ``fault``.
    """
    op, operands = node.op, [values[x] for x in node.inputs]
    if isinstance(op, Elementwise):
        return apply(op.function, node.dtype, operands)
    if isinstance(op, Cast):
        return _cast(operands[0], node.inputs[0].dtype, node.dtype)
    if isinstance(op, CheckIndex):
        checks.append(op)
        return f"sg_check_index({operands[0]}, {op.low}, {op.high}, fault, {len(checks)})"
    assert isinstance(op, Copy), op
    return operands[0]


class Reduction:
    """Short runs are folded in the node's own type, and the runs in a 64-bit ``total_type``."""

    def __init__(self, node: Tensor) -> None:
        self.node = node
        self.function = "add" if isinstance(node.op, Sum) else "maximum" if isinstance(node.op, Max) else "minimum"
        self.total_dtype = FLOAT64 if node.dtype.kind == "f" else INT64
        self.run_type, self.total_type = value_type(node.dtype), value_type(self.total_dtype)

    @property
    def identity(self) -> str:
        if self.function == "add":
            return "0"
        top = "SG_INFINITY" if self.node.dtype.kind == "f" else str(2 ** (8 * self.node.dtype.itemsize - 1) - 1)
        return top if self.function == "minimum" else f"(-{top} - 1)"

    def fold(self, into: str, value: str, total: bool = False) -> str:
        dtype = self.total_dtype if total else self.node.dtype
        return f"{into} = {apply(self.function, dtype, [into, value])};"

    def result(self, total: str) -> str:
        return stored(self.node.dtype, f"({self.run_type}){total}")
