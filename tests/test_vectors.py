"""The operator vectors, on each backend."""

import json
from pathlib import Path

import pytest

from tests.vectors.run import check_refusal, check_values

FILES = sorted((Path(__file__).parent / "vectors").glob("*.json"))
CASES = [case for path in FILES for case in json.loads(path.read_text(encoding="utf-8"))]


def cases(refused):
    return [pytest.param(case, id=case["name"]) for case in CASES if ("raises" in case) == refused]


def test_vectors_are_found():
    assert cases(refused=False) and cases(refused=True)


@pytest.mark.parametrize("case", cases(refused=False))
def test_values_and_gradients(backend, case):
    check_values(case, backend, onnx=False)


@pytest.mark.parametrize("case", cases(refused=True))
def test_refusal(case):
    check_refusal(case)
