"""Running exported files on onnxruntime."""

import numpy as np
import onnx
import onnxruntime

import staticgraph as sg


def session(path):
    """Every file that a test runs is standard, and passes the strict checker."""
    onnx.checker.check_model(str(path), full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def operators(model):
    return [node.op_type for node in model.graph.node]


def assert_close(got, expected, tolerance=5e-5):
    """Relative to the largest finite element. Infinities and NaN must be in the same places."""
    expected = np.asarray(expected)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(got, expected)
        return
    scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=0.125))
    np.testing.assert_allclose(got.astype("f8"), expected.astype("f8"), rtol=0, atol=tolerance * scale)


def assert_exports(path, inputs, outputs, *feeds, tolerance=5e-5, load=session):
    """onnxruntime agrees with the graph as written on each list of arrays. Returns the model."""
    function = sg.compile(inputs, list(outputs), backend="numpy", optimize=False)
    model = sg.export_onnx(function, path)
    runtime = load(str(path))
    for arrays in feeds:
        results = runtime.run(None, {x.name: array for x, array in zip(inputs, arrays, strict=True)})
        for got, expected in zip(results, function(*arrays), strict=True):
            assert_close(got, expected, tolerance)
    return model


def train(runtime, batches):
    """Feeds the state back. Returns the function's outputs at each step, and the last state."""
    names, state, results = [output.name for output in runtime.get_outputs()], {}, []
    for batch in batches:
        values = dict(zip(names, runtime.run(None, batch | state), strict=True))
        state = {x.name: values.pop(f"{x.name}.next") for x in runtime.get_overridable_initializers()}
        results.append(list(values.values()))
    return results, state
