"""Check staticgraph against a folder of operator vectors, through its public interface.

    python run.py [--backend B] [--onnx] [FOLDER]

Each JSON file is a list of calls of ``F``, with the outputs and the gradients that they must give, or the error that
they must raise. The expected values are from float64. An element may differ by its dtype's share in ``TOLERANCES`` of
the largest expected element, or of ``SMALLEST_SCALE`` if that is larger.
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import staticgraph as sg
import staticgraph.functions as F

Json = dict[str, Any]
Array = NDArray[Any]

TOLERANCES = {"float16": 1e-2, "float32": 5e-5, "float64": 1e-11}
SMALLEST_SCALE = 0.125
EXACT = {"cast", "col2im", "col2im_nd", "im2col", "im2col_nd"}
ERRORS = {"TypeError": TypeError, "ValueError": ValueError}


class Mismatch(Exception):
    """The product did not do what the case expects."""


def to_array(spec: Json) -> Array:
    return np.array(spec["data"], dtype=spec["dtype"]).reshape(spec["shape"])


def to_index(item: Any) -> Any:
    if isinstance(item, dict):
        return slice(*item["slice"]) if "slice" in item else to_array(item["array"])
    return Ellipsis if item == "..." else item


def dtypes(value: Any) -> Iterator[str]:
    """The dtype of every array anywhere in a JSON value."""
    if isinstance(value, dict) and "dtype" in value:
        yield value["dtype"]
    elif isinstance(value, (dict, list)):
        for child in value.values() if isinstance(value, dict) else value:
            yield from dtypes(child)


def float_dtypes(case: Json) -> set[str]:
    return set(dtypes(case)) & set(TOLERANCES)


class Call:
    """A case's call, with a placeholder for each array and the values to feed them."""

    def __init__(self, case: Json) -> None:
        self.inputs: list[sg.Tensor] = []
        self.feed: dict[str, Array] = {}
        self.function = getattr(F, case["function"])
        if case["function"] == "get_item":
            x, index = case["args"]
            self.args = [self.decode(x), tuple(to_index(item) for item in index)]
        else:
            self.args = [self.decode(value) for value in case["args"]]
        self.kwargs = {key: self.decode(value) for key, value in case["kwargs"].items()}
        self.operands = list(self.inputs)

    def decode(self, value: Any) -> Any:
        if isinstance(value, dict):
            name = f"in{len(self.inputs)}"
            view = {k: self.decode(value[k]) for k in ("strides", "storage_offset") if k in value}
            self.inputs.append(sg.input(name, tuple(value["shape"]), value["dtype"], **view))
            self.feed[name] = to_array(value)
            return self.inputs[-1]
        if isinstance(value, list):
            items = [self.decode(item) for item in value]
            return items if value and isinstance(value[0], dict) else tuple(items)
        return value

    def build(self) -> list[sg.Tensor]:
        result = self.function(*self.args, **self.kwargs)
        return list(result) if isinstance(result, (list, tuple)) else [result]


def compare(label: str, got: Array, spec: Json, tolerance: float) -> None:
    want = to_array(spec)
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        raise Mismatch(f"{label} is {got.dtype}{got.shape}, expected {want.dtype}{want.shape}")
    if want.dtype.kind == "f":
        scale = float(np.abs(want).max(initial=SMALLEST_SCALE))
        right = np.abs(got.astype(np.float64) - want) <= tolerance * scale
    else:
        right = got == want
    if not right.all():
        at = tuple(int(i) for i in np.unravel_index(np.argmin(right), want.shape))
        wrong = f"{want.size - right.sum()} of {want.size} differ"
        raise Mismatch(f"{label} at {at} is {got[at]}, expected {want[at]} ({wrong})")


def run_onnx(function: sg.Function, feed: dict[str, Array]) -> list[Array]:
    import onnxruntime

    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder) / "case.onnx")
        sg.export_onnx(function, path)
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        return list(session.run(None, {i.name: feed[i.name] for i in session.get_inputs()}))


def check_refusal(case: Json) -> None:
    call = Call(case)
    outputs = call.build() if case.get("when") == "grad" else None
    try:
        if outputs is None:
            call.build()
        else:
            sg.grad(outputs, call.operands)
    except ERRORS[case["raises"]] as error:
        if isinstance(error, sg.Error):  # Not an accident, such as an unknown keyword.
            return
        raise Mismatch(f"raised {error!r}, which is not an sg.Error") from error
    raise Mismatch(f"did not raise {case['raises']}")


def check_values(case: Json, backend: str | None, onnx: bool) -> None:
    call = Call(case)
    tensors = call.build()
    expected = {f"output {i}": spec for i, spec in enumerate(case["outputs"])}
    if len(tensors) != len(expected):
        raise Mismatch(f"{len(tensors)} outputs, expected {len(expected)}")

    wanted = [i for i, spec in enumerate(case["grads"]) if spec is not None]
    if wanted:
        gys = [call.decode(spec) for spec in case["grad_outputs"]]
        grads = sg.grad(tensors, [call.operands[i] for i in wanted], grad_outputs=gys)
        if any(grad is None for grad in grads):
            raise Mismatch("a gradient is None")
        tensors = [*tensors, *grads]
        expected.update({f"gradient {i}": case["grads"][i] for i in wanted})

    for (label, spec), tensor in zip(expected.items(), tensors):
        shape, dtype = tuple(tensor.shape), np.dtype(tensor.dtype)
        if (shape, dtype.name) != (tuple(spec["shape"]), spec["dtype"]):
            want = f"{spec['dtype']}{tuple(spec['shape'])}"
            raise Mismatch(f"{label} is declared {dtype}{shape}, expected {want}")

    function = sg.compile(call.inputs, tensors, backend=backend)
    arrays = {name: array.copy() for name, array in call.feed.items()}
    results: list[Any] = run_onnx(function, arrays) if onnx else function(*arrays.values())
    if len(results) != len(expected):
        raise Mismatch(f"{len(results)} results, expected {len(expected)}")
    if not all(np.array_equal(arrays[name], array) for name, array in call.feed.items()):
        raise Mismatch("the call changed an input")

    loosest = max((TOLERANCES[dtype] for dtype in float_dtypes(case)), default=0.0)
    for (label, spec), result in zip(expected.items(), results):
        on_host = result.get() if hasattr(result, "__cuda_array_interface__") else result
        compare(label, np.asarray(on_host), spec, 0.0 if case["function"] in EXACT else loosest)


def main() -> int:
    parser = argparse.ArgumentParser(description="Check staticgraph against operator vectors.")
    parser.add_argument("folder", nargs="?", type=Path, default=Path(__file__).parent)
    parser.add_argument("--backend", help="native, numpy or cupy")
    parser.add_argument("--onnx", action="store_true", help="run float32 cases on onnxruntime")
    options = parser.parse_args()

    passed = failed = 0
    for path in sorted(options.folder.glob("*.json")):
        for case in json.loads(path.read_text(encoding="utf-8")):
            if options.onnx and ("raises" in case or float_dtypes(case) != {"float32"}):
                continue
            try:
                if "raises" in case:
                    check_refusal(case)
                else:
                    check_values(case, options.backend, options.onnx)
            except Exception as error:
                failed += 1
                kind = "" if isinstance(error, Mismatch) else f"{type(error).__name__}: "
                print(f"FAIL {case['name']}: {kind}{' '.join(str(error).split())}", flush=True)
            else:
                passed += 1
    print(f"{passed} passed, {failed} failed")
    return 0 if passed and not failed else 1


if __name__ == "__main__":
    sys.exit(main())
