"""What a release offered stays: each name, from its package and from the module that held it, with its arguments."""

import importlib
import inspect
import json
from pathlib import Path

import pytest

from tests.runtime.models import run_python

RELEASED = json.loads(Path(__file__).with_name("released_names.json").read_text())


@pytest.mark.parametrize("path", RELEASED)
def test_a_released_name_is_where_it_was(path):
    (package, _, name), then = path.rpartition("."), RELEASED[path]
    now = getattr(importlib.import_module(package), name)
    assert name in importlib.import_module(package).__all__
    assert getattr(importlib.import_module(then["home"]), now.__name__) is now
    if then["arguments"]:
        arguments = [argument for argument in inspect.signature(now).parameters if argument != "self"]
        assert arguments[: len(then["arguments"])] == then["arguments"]
    assert set(then.get("members", ())) <= set(dir(now))


def test_a_moved_module_is_loaded_once():
    code = """if True:
        import staticgraph as sg, staticgraph.views.plan, staticgraph.exporters.onnx_import.module
        from staticgraph.importers.onnx import module
        assert sg.views.plan.Plan is sg.Plan and sg.function.Function is sg.Function
        assert staticgraph.exporters.onnx_import.module is module
    """
    done = run_python(code)
    assert done.returncode == 0, done.stderr
