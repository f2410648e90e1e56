"""The straight-line code of a fused kernel, for one element."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from staticgraph.codegen.gathers import Site, footprint, gather
from staticgraph.codegen.nest import Arguments, Numbers, counting_strides
from staticgraph.codegen.scalar import (
    SCANS,
    Accumulator,
    apply,
    converted,
    horner,
    loaded,
    stored,
    stored_type,
    value_type,
)
from staticgraph.ir.dtypes import FLOAT16, FLOAT32, HALVES, INT32, extremes
from staticgraph.ir.extents import varies
from staticgraph.ir.program import Access, Kernel
from staticgraph.ir.table import Table
from staticgraph.ir.tensor import Kind, Tensor
from staticgraph.ops.cast import Cast, Copy, Saturate
from staticgraph.ops.elementwise import Elementwise
from staticgraph.ops.formulas import Polynomial
from staticgraph.ops.indexing import CheckIndex
from staticgraph.ops.leaves import Iota
from staticgraph.ops.shaping import Ints, ints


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


def checked_at_once(index: str, low: str, high: str, number: int) -> str:
    """The index, or 0 if it is out of range, which refuses the call."""
    return f"SG_CHECK_INDEX({index}, {low}, {high}, {number})"


class Body:
    """Collects statements. Every load comes before every store, so a result may overwrite an operand.

    ``place`` gives the offset of the current element for some strides. Operands that are the same for
    all elements are loaded once, by ``preamble``.
    """

    def __init__(self, reads: Mapping[Tensor, Access], place: Callable[[Ints], str], number: Numbers) -> None:
        self.reads, self.place, self.number, self.pointer = reads, place, number, Arguments()
        self.values: dict[Tensor, str] = {}
        self.lines: list[str] = []
        self.checks: list[CheckIndex] = []
        self.checked: Callable[[str, str, str, int], str] = checked_at_once
        self.store_half: Callable[[Access, str], str] | None = None  # Gives another statement that stores float16.
        self._numbering = itertools.count()
        self._uniform: list[str] = []
        self._stores: list[str] = []
        self._written: set[Access] = set()

    def element(self, access: Access, strides: Ints, extra: str = "0") -> str:
        return f"{self.pointer(access)}[{self.place(strides)}{'' if extra == '0' else ' + ' + extra}]"

    def define(self, node: Tensor, text: str, lines: list[str] | None = None) -> None:
        self.values[node] = name = f"v{next(self._numbering)}"
        # A byte that goes back to floats would be packed into narrow lanes and out again.
        kind = value_type(INT32 if isinstance(node.op, Saturate) and node not in self.reads else node.dtype)
        (self.lines if lines is None else lines).append(f"const {kind} {name} = {text};")

    def value(self, node: Tensor) -> str:
        if node not in self.values:
            access = self.reads[node]
            text = loaded(access.dtype, self.element(access, access.strides))
            self.define(node, text, None if any(access.strides) else self._uniform)
        return self.values[node]

    @contextmanager
    def scope(self) -> Iterator[list[str]]:
        """Gives the statements of an inner loop, once it has ended. Its values are not known after it."""
        outer, inner = (self.lines, self._stores, self.values), list[str]()
        self.lines, self._stores, self.values = [], [], dict(self.values)
        yield inner
        inner += self.statements()
        self.lines, self._stores, self.values = outer

    def compute(self, node: Tensor) -> None:
        """An elementwise node."""
        self.define(node, ELEMENTS[node.op](self, node, node.op, *map(self.value, node.inputs)))

    def compute_all(self, kernel: Kernel, site: Site, run: str) -> tuple[list[str], list[str]]:
        """All of a kernel without a heavy operator. ``run`` is where each reduction folds, with ``{}`` for its number.

        Gives the declarations of the scans' carries, and the code of the gathers, which comes before the statements.
        """
        carries: list[str] = []
        gathering: list[str] = []
        for node in kernel.body:
            if node.op.kind is Kind.GATHER:
                lines, value = gather(node, kernel.reads, site)
                gathering += lines
                self.define(node, value)
            elif node.op.kind is Kind.SCAN:
                declaration, carry = site.temporary(node.dtype)
                carries.append(declaration)
                scan, operands = SCANS[node.op], list(map(self.value, node.inputs))
                self.define(node, scan.result(node.op, node.dtype, operands, carry))
                self.lines.append(f"{carry} = {scan.next_carry(node.dtype, operands, self.values[node])};")
            elif node.op.kind is not Kind.REDUCE:
                self.compute(node)
        self.fold_and_store(kernel, run)
        return carries, gathering

    def fold_and_store(self, kernel: Kernel, run: str) -> None:
        for number, node in enumerate(node for node in kernel.body if node.op.kind is Kind.REDUCE):
            self.lines.append(Accumulator(node).fold(run.format(number), self.value(node.inputs[0])))
        for node, access in kernel.writes.items():
            if node.op.kind is not Kind.REDUCE:
                self.store(node, access)

    def store(self, node: Tensor, access: Access) -> None:
        if access.dtype != node.dtype:
            self._stores.append(f"{self.target(access)} = sg_keep_bfloat({self.value(node)});")
            return
        value = self.value(node)
        if isinstance(node.op, Cast) and node.dtype in HALVES and node.inputs[0].dtype == FLOAT32:
            value = self.values.get(node.inputs[0], value)  # The store rounds it, and once is enough.
        if node.dtype == FLOAT16 and self.store_half is not None:
            self._stores.append(self.store_half(access, value))
        else:
            self._stores.append(f"{self.target(access)} = {stored(node.dtype, value)};")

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


def _check_index(body: Body, node: Tensor, op: CheckIndex, index: str) -> str:
    """A failure reports the check's number in its kernel, from 1."""
    body.checks.append(op)
    low, high = map(body.number, ints((op.low, op.high)))
    return body.checked(index, low, high, len(body.checks))


def _iota(body: Body, node: Tensor, op: Iota) -> str:
    position = body.place(counting_strides(node))
    if varies(op.start) or op.start:
        position = f"{body.number(op.start)} + {position}"
    return f"({value_type(node.dtype)})({position})"


# Each takes the body, the node, its operator and the texts of its operands.
ELEMENTS = Table[Callable[..., str]](
    "generated code",
    {
        Elementwise: lambda body, node, op, *operands: apply(op.function, node.dtype, operands),
        Cast: lambda body, node, op, x: converted(x, node.inputs[0].dtype, node.dtype),
        Saturate: lambda body, node, op, x, zero: "sg_saturate({}, {}, {}, {})".format(x, zero, *extremes(op.dtype)),
        Polynomial: lambda body, node, op, x: horner(op.coefficients, node.dtype, x),
        Copy: lambda body, node, op, x: x,
        Iota: _iota,
        CheckIndex: _check_index,
    },
)
