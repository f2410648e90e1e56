"""What a release offered stays: each name, from its package, with its arguments."""

import importlib
import inspect
import json
from pathlib import Path

import pytest

RELEASED = json.loads(Path(__file__).with_name("released_names.json").read_text())


@pytest.mark.parametrize("path", RELEASED)
def test_a_released_name_is_where_it_was(path):
    (package, _, name), then = path.rpartition("."), RELEASED[path]
    now = getattr(importlib.import_module(package), name)
    assert name in importlib.import_module(package).__all__
    if then["arguments"]:
        arguments = [argument for argument in inspect.signature(now).parameters if argument != "self"]
        assert arguments[: len(then["arguments"])] == then["arguments"]
    assert set(then.get("members", ())) <= set(dir(now))
