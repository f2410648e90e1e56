"""ONNX's own node cases, which the onnx package generates.

Run all of them on a backend with ``python -m tests.onnx_import.conformance native``.
"""

import collections
import functools
import sys
import warnings

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

import staticgraph as sg
from staticgraph.importers.onnx.operators import draws


@functools.cache
def all_cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return load_model_tests(kind="node")


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def build(case):
    """The placeholders, their arrays and the outputs. An input becomes a constant only where the model asks."""
    module = sg.import_onnx(case.model)
    arrays = {x.name: np.asarray(as_array(value)) for x, value in zip(case.model.graph.input, case.data_sets[0][0])}
    fed = {x.name: x for x in module.inputs}
    while True:
        try:
            outputs = module(*(fed.get(x.name, arrays[x.name]) for x in module.inputs))
        except sg.ShapeError as error:
            needed = [name for name in fed if f"values of the input {name!r}" in str(error)]
            if not needed:
                raise
            del fed[needed[0]]
        else:
            return list(fed.values()), [arrays[name] for name in fed], outputs


def verdict(case, backend):
    """``("passed" | "drawn" | "refused" | "wrong" | "crashed", why)``.

    A case that expects the draws of another generator is "drawn": only its shapes and dtypes are compared.
    """
    drawn = any(node.op_type in draws.CONVERTERS for node in case.model.graph.node)
    try:
        inputs, arrays, outputs = build(case)
        outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
        with np.errstate(all="ignore"):
            results = sg.compile(inputs, outputs, backend=backend)(*arrays)
    except (sg.PlanError, sg.BackendError) as error:
        return "crashed", repr(error)
    except sg.Error as error:
        # Every case is a valid model, so to call one damaged is a fault of ours.
        return "crashed" if "damaged" in str(error) else "refused", str(error)
    except Exception as error:
        return "crashed", repr(error)
    try:
        for result, expected in zip(results, map(as_array, case.data_sets[0][1]), strict=True):
            assert (result.shape, result.dtype) == (np.shape(expected), np.asarray(expected).dtype)
            if not drawn:
                rtol = (
                    max(case.rtol, 2**-6) if result.dtype == "bfloat16" else case.rtol
                )  # As ONNX's own runner has it.
                np.testing.assert_allclose(result, np.asarray(expected), rtol=rtol, atol=case.atol, strict=True)
    except AssertionError as error:
        return "wrong", " ".join(str(error).split())[:300]
    return "drawn" if drawn else "passed", ""


def survey(cases, backend):
    verdicts = collections.defaultdict(dict)
    for case in cases:
        kind, why = verdict(case, backend)
        verdicts[kind][case.name] = why
    return verdicts


if __name__ == "__main__":
    found = survey(all_cases(), sys.argv[1])
    for name, reason in (found["wrong"] | found["crashed"]).items():
        print(name, reason)
    print({kind: len(names) for kind, names in found.items()})
    sys.exit(bool(found["wrong"] or found["crashed"]))
