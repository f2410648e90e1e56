"""Branches and loops on data, against onnxruntime, with the weights inside them trainable."""

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose

import staticgraph as sg
import staticgraph.functions as F


def model(signature, *lines):
    header = '<ir_version: 8, opset_import: ["" : 18]>'
    return onnx.parser.parse_model(f"{header} graph {signature} {{ {' '.join(lines)} }}")


# Both branches call their weight w.
BRANCH = model(
    "(float[n, 2] x) => (float[n, 2] y)",
    "total = ReduceSum <keepdims = 0> (x)  zero = Constant <value = float {0}> ()  positive = Greater(total, zero)",
    "y = If (positive) <then_branch = a () => (float[n, 2] t) {",
    "  w = Constant <value = float[2, 2] {1, 2, 3, 4}> ()  t = MatMul(x, w) },",
    "else_branch = b () => (float[n, 2] t) { w = Constant <value = float[2, 2] {0, 1, -1, 5}> ()  t = MatMul(x, w) }>",
)
GROWING = """y = Loop({trips}, first, x) <body = step (int64 i, bool going, float[n, 2] v) => (bool on, float[n, 2] u)
    <float[2, 2] w = {{1.5, 0.1, -0.2, 1.25}}> {{
        u = MatMul(v, w)  size = ReduceL1 <keepdims = 0> (u)  limit = Constant <value = float {{50}}> ()
        on = Less(size, limit) }}>"""
FIRST = "first = Constant <value = bool {1}> ()"
UNTIL = model("(float[n, 2] x) => (float[n, 2] y)", FIRST, GROWING.format(trips='""'))
AT_MOST = model(
    "(float[n, 2] x) => (float[n, 2] y)", FIRST, "most = Constant <value = int64 {4}> ()", GROWING.format(trips="most")
)
COUNTED = model(
    "(float[n, 2] x) => (float[n, 2] y)",
    "shape = Shape(x)  zero = Constant <value = int64 {0}> ()  rows = Gather(shape, zero)  start = Gather(x, zero)",
    FIRST,
    "last, y = Loop(rows, first, start)",
    "<body = step (int64 i, bool going, float[2] h) => (bool on, float[2] k, float[2] o)",
    "<float[2, 2] w = {0.5, 0.1, -0.2, 0.25}> {",
    "  row = Gather(x, i)  p = MatMul(h, w)  s = Add(p, row)  k = Tanh(s)  o = Identity(k)  on = Identity(going) }>",
)


@pytest.mark.parametrize(("proto", "weights"), [(BRANCH, 2), (UNTIL, 1), (AT_MOST, 1), (COUNTED, 1)])
def test_values_and_the_gradients_of_inner_weights(proto, weights, backend):
    module, runtime = sg.import_onnx(proto), onnxruntime.InferenceSession(proto.SerializeToString())
    parameters, y = module.parameters(), module(*module.inputs)
    assert len(parameters) == weights
    function = sg.compile(module.inputs, [y, *sg.grad(F.sum(y), parameters)], backend=backend)
    for x in (np.float32([[1, 2]]), np.float32([[-3, 1], [0.5, -9], [1, 1]])):
        value, *slopes = function(x)
        assert_allclose(value, runtime.run(None, {"x": x})[0], rtol=1e-5)
        for weight, slope in zip(parameters, slopes):
            start, sums = weight.value, []
            for step in (1e-3, -1e-3):
                weight.value = start + np.float32([[step, 0], [0, 0]])
                sums.append(function(x)[0].sum())
            weight.value = start
            assert_allclose(slope[0, 0], (sums[0] - sums[1]) / 2e-3, rtol=0.02, atol=1e-3)


def test_a_loop_without_a_bound_is_refused_where_it_would_be_cut_short():
    module = sg.import_onnx(UNTIL)
    with pytest.raises(sg.BoundsError, match="number of steps 10001"):
        sg.compile(module.inputs, module(*module.inputs), backend="native")([[0, 0]])
