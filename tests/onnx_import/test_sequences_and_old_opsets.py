"""Sequences of a known length, and the operators that opsets 7 and 8 define in their own way."""

import numpy as np
import pytest

import staticgraph as sg
from tests.onnx_import.models import assert_same, compiled, normal, on_runtime, parse

LOOP = """e = SequenceEmpty()  s = Loop <body = b (int64 i, bool c, seq(float[]) old) => (bool d, seq(float[]) new) {
    d = Identity(c)  f = Cast <to = 1> (i)  row = Mul(x, f)  new = SequenceInsert(old, row) }> (two, yes, e)"""


@pytest.mark.parametrize(
    "nodes",
    [
        "s = SplitToSequence <axis = 1> (x, two)  y = SequenceAt(s, last)",
        "s = SplitToSequence <axis = -1> (x, parts)  n = SequenceLength(s)  i = Sub(n, two)  y = SequenceAt(s, i)",
        """s = SplitToSequence <axis = 1, keepdims = 0> (x)  t = SequenceErase(s, two)
            y = ConcatFromSequence <axis = 0> (t)""",
        """a = Neg(x)  s = SequenceConstruct(x, x)  t = SequenceInsert(s, a, last)
            y = ConcatFromSequence <axis = -1, new_axis = 1> (t)""",
        f"{LOOP}  y = ConcatFromSequence <axis = 1> (s)",
    ],
)
def test_sequences(nodes):
    model, x = parse("float[n, 5] x", nodes, two=2, last=-1, parts=[1, 4], yes=True), normal(3, 5)
    assert_same(compiled(sg.import_onnx(model))(x), on_runtime(model, {"x": x}))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = SplitToSequence(x)", "'y' is a sequence"),
        ("s = SplitToSequence(x)  y = Relu(s)", "got a sequence"),
        ("y = SequenceAt(x, two)", "got a tensor"),
        ("s = SplitToSequence(x)  y = SequenceAt(s, two)", "position 2 in a sequence of 2"),
    ],
)
def test_misused_sequences_are_refused(nodes, message):
    with pytest.raises(sg.Error, match=message):
        sg.import_onnx(parse("float[2] x", nodes, two=2))


@pytest.mark.parametrize("opset", [7, 8])
@pytest.mark.parametrize(
    "nodes",
    [
        "n = BatchNormalization(x, c, c, c, c)  p = MaxPool <kernel_shape = [2, 2]> (n)  y = Flatten(p)",
        "y = BatchNormalization <spatial = 0> (x, each, each, each, each)",
        "y = Upsample <scales = [1.0, 1.0, 2.0, 1.5]> (x)",
        'y = Upsample <mode = "linear", scales = [1.0, 1.0, 2.0, 2.0]> (x)',
        "f = Flatten(x)  g = Gemm <transB = 1> (f, f, c)  m = MatMul(g, g)  s = Sum(m, g)  y = Max(s, g)",
        "k = Constant <value = float[1] {0.5}> ()  p = PRelu(x, k)  g = Greater(p, k)  y = Cast <to = 1> (g)",
    ],
)
def test_opsets_7_and_8(opset, nodes):
    model = parse("float[2, 2, 4, 4] x", nodes, opset, c=[1.0, 2.0], each=1 + np.abs(normal(2, 4, 4)))
    x = normal(2, 2, 4, 4)
    assert_same(compiled(sg.import_onnx(model))(x), on_runtime(model, {"x": x}))
