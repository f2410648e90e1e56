"""Import paths of earlier releases. Each gives the module itself, from where it lives now."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "arguments": "runtime.arguments",
    "exporters.onnx_import": "importers.onnx",
    "function": "runtime.function",
    "functions.arguments": "functions.checks",
    "ir.variable": "runtime.state",
    "launch": "ranks",
    "passes.autodiff": "passes.transforms.autodiff",
    **{f"passes.{name}": f"passes.rewrites.{name}" for name in ("fold_norm", "lookups", "simplify", "specialize")},
    **{
        f"passes.{name}": f"passes.planning.{name}"
        for name in ("bufferize", "fuse", "groups", "hoist", "layout", "limit", "memory", "rematerialize", "schedule")
    },
    "placeholders": "runtime.placeholders",
    "step": "runtime.step",
    "stepping": "runtime.diagnosis",
    "views": "reports",
}


def _present_name(name: str) -> str | None:
    for old, new in MOVED.items():
        if f"{name}.".startswith(f"staticgraph.{old}."):
            return f"staticgraph.{new}{name.removeprefix(f'staticgraph.{old}')}"
    return None


class MovedModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        present = _present_name(name)
        if present is None or importlib.util.find_spec(present) is None:
            return None
        return ModuleSpec(name, self, loader_state=present)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)
