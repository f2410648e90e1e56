"""The straight-line code of a fused kernel, for one element."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from staticgraph.codegen.gathers import footprint
from staticgraph.codegen.nest import Arguments, counting_strides
from staticgraph.codegen.scalar import apply, expression, loaded, stored, stored_type, value_type
from staticgraph.ir.program import Access
from staticgraph.ir.tensor import Kind, Tensor
from staticgraph.ops.indexing import CheckIndex
from staticgraph.ops.shaping import Ints


def operand_strides(
    nodes: Sequence[Tensor], reads: Mapping[Tensor, Access], writes: Mapping[Tensor, Access]
) -> list[Ints]:
    """The strides, along the kernel's axes, of everything that ``nodes`` touch. Results come first."""
    strides = [access.strides for access in writes.values()]
    for node in nodes:
        if node.op.kind is Kind.GATHER:
            strides += footprint(node, reads).strides
        elif node.inputs:
            strides += [reads[x].strides for x in node.inputs if x in reads and x not in nodes]
        else:
            strides.append(counting_strides(node))
    return strides


class Body:
    """Collects statements. Every load comes before every store, so a result may overwrite an operand.

    ``place`` gives the offset of the current element for some strides. Operands that are the same for
    all elements are loaded once, by ``preamble``.
    """

    def __init__(self, reads: Mapping[Tensor, Access], place: Callable[[Ints], str]) -> None:
        self.reads, self.place, self.pointer = reads, place, Arguments()
        self.values: dict[Tensor, str] = {}
        self.lines: list[str] = []
        self.checks: list[CheckIndex] = []
        self._uniform: list[str] = []
        self._stores: list[str] = []
        self._written: set[Access] = set()

    def element(self, access: Access, strides: Ints, extra: str = "0") -> str:
        return f"{self.pointer(access)}[{self.place(strides)}{'' if extra == '0' else ' + ' + extra}]"

    def define(self, node: Tensor, text: str, lines: list[str] | None = None) -> None:
        self.values[node] = name = f"v{len(self.values)}"
        (self.lines if lines is None else lines).append(f"const {value_type(node.dtype)} {name} = {text};")

    def value(self, node: Tensor) -> str:
        if node not in self.values:
            access = self.reads[node]
            text = loaded(node.dtype, self.element(access, access.strides))
            self.define(node, text, None if any(access.strides) else self._uniform)
        return self.values[node]

    def compute(self, node: Tensor) -> None:
        """An elementwise node."""
        operands = {x: self.value(x) for x in node.inputs}
        counted = f"({value_type(node.dtype)})({self.place(counting_strides(node))})" if not node.inputs else ""
        self.define(node, counted or expression(node, operands, self.checks))

    def scan(self, node: Tensor, carry: str, is_first: str) -> None:
        a, b, start = map(self.value, node.inputs)
        self.define(node, f"{is_first} ? {start} : {carry}")
        scaled = apply("multiply", node.dtype, [a, self.values[node]])
        self.lines.append(f"{carry} = {apply('add', node.dtype, [scaled, b])};")

    def store(self, node: Tensor, access: Access) -> None:
        self._stores.append(f"{self.target(access)} = {stored(node.dtype, self.value(node))};")

    def target(self, access: Access) -> str:
        self._written.add(access)
        return self.element(access, access.strides)

    def statements(self) -> list[str]:
        return self.lines + self._stores

    def pointers(self) -> Iterable[tuple[str, str]]:
        """The type and the name of each argument."""
        for access, name in self.pointer.names.items():
            yield f"{'' if access in self._written else 'const '}{stored_type(access.dtype)} *", name

    def preamble(self) -> list[str]:
        return list(self._uniform)
