"""Small models written in ONNX's text syntax, and onnxruntime to judge them."""

import numpy as np
import onnx
import onnxruntime

import staticgraph as sg


def parse(inputs, nodes, opset=18, outputs="float[] y", **arrays):
    """``arrays`` become initializers. Lists are int64, or float32 if they hold a float."""
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}, "custom": 1]> model ({inputs}) => ({outputs}) {{ {nodes} }}'
    )
    for name, value in arrays.items():
        array = np.asarray(value)
        plain_float = array.dtype == np.float64 and not isinstance(value, np.ndarray)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype("f4") if plain_float else array, name))
    return model


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def feed_for(inputs, sizes):
    shapes = ([sizes.get(size, size) for size in x.shape] for x in inputs)
    return {x.name: normal(*shape, seed=seed).astype(x.dtype) for seed, (x, shape) in enumerate(zip(inputs, shapes))}


def on_runtime(model, feed):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)


def outputs_of(module, *inputs, **options):
    result = module(*inputs, **options)
    return list(result) if isinstance(result, tuple) else [result]


def compiled(module, backend="numpy", train=False):
    return sg.compile(module.inputs, outputs_of(module, *module.inputs, train=train), backend=backend)


def assert_same(results, expected, tolerance=1e-4):
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=tolerance, atol=tolerance, strict=True)
