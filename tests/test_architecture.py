"""The listings in docs/architecture.md are what the compiler makes of the step on that page."""

import string

import pytest

from staticgraph.ir.tensor import Kind
from tests.test_docs import FENCED, ROOT, python_blocks

PAGE = ROOT / "docs/architecture.md"


@pytest.fixture(scope="module")
def names():
    namespace = {}
    exec(python_blocks(PAGE)[0], namespace)
    return namespace


def listings(language):
    return [" ".join(match[3].split()) for match in FENCED.finditer(PAGE.read_text("utf-8")) if match[2] == language]


def test_the_graph(names):
    letters, called, lines = iter(string.ascii_lowercase), {}, []
    for node in names["step"].step.graph.nodes:
        if node.op.kind is Kind.VIEW:
            called[node] = called[node.inputs[0]]
        elif node.op.kind is Kind.LEAF:
            called[node] = node.name or str(node.op.reference())
        else:
            called[node], operands = next(letters), ", ".join(called[x] for x in node.inputs)
            lines.append(f"{called[node]} = {node.op.name}({operands}) ({', '.join(map(str, node.shape))})")
    assert listings("graph") == [" ".join(lines)]


def test_the_groups(names):
    lines = (f"{index} {', '.join(kernel.ops)}" for index, kernel in enumerate(names["plan"].kernels))
    assert listings("groups") == [" ".join(lines)]


def test_the_offsets(names):
    program = names["plan"].program

    def places(accesses):
        return ", ".join(
            f"{program.offsets[b]}..{program.offsets[b] + b.nbytes}" if b.home is None else b.home.name
            for b in (access.buffer for access in accesses.values())
            if b.home is None or b.home.name
        )

    lines = (f"{index} reads {places(k.reads)} writes {places(k.writes)}" for index, k in enumerate(program.kernels))
    assert listings("offsets") == [" ".join(lines)]


def test_the_c(names):
    source = " ".join(names["step"].source("native", batch=8).split())
    assert [listing in source for listing in listings("c")] == [True, True]
