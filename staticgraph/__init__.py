"""staticgraph compiles a whole neural-network training step ahead of time."""

import importlib as _importlib
import os as _os
from typing import TYPE_CHECKING as _TYPE_CHECKING

if not _os.path.isdir(_os.path.join(__path__[0], "passes")):  # A source tree without the symlinks.
    __path__.append(_os.path.dirname(__path__[0]))

from staticgraph import data, functions, nn, optim, version
from staticgraph import hints as _hints
from staticgraph import spellings as _spellings
from staticgraph.checkpoint import Checkpoint
from staticgraph.checkpoint import read as read_checkpoint
from staticgraph.errors import (
    ArgumentError,
    BackendError,
    BoundsError,
    DTypeError,
    Error,
    FormatError,
    MemoryLimitError,
    NumericsError,
    PlanError,
    ShapeError,
)
from staticgraph.functions import random
from staticgraph.functions.control import cond, scan, while_loop
from staticgraph.importers.torch import compile_torch, from_torch, watch_torch
from staticgraph.ir.tensor import Tensor
from staticgraph.nn import initializers
from staticgraph.ops.custom import CustomOp
from staticgraph.ops.random import seed
from staticgraph.passes.transforms.autodiff import grad
from staticgraph.passes.transforms.forward import hessian, hvp, jacobian, jvp
from staticgraph.passes.transforms.vmap import vmap
from staticgraph.reports.plan import Plan
from staticgraph.reports.profile import Profile
from staticgraph.runtime.function import Function, compile
from staticgraph.runtime.info import info
from staticgraph.runtime.loading import load
from staticgraph.runtime.placeholders import constant, input, parameter, state
from staticgraph.runtime.state import Variable

__version__ = version.VERSION

# Loaded at first use, since importing onnx takes longer than all the rest.
_LAZY = {
    "check_gradients": "gradient_check",
    "export_c": "exporters.c_export",
    "export_onnx": "exporters.onnx_export",
    "import_onnx": "importers.onnx",
}

if _TYPE_CHECKING:
    from staticgraph.exporters.c_export import export_c
    from staticgraph.exporters.onnx_export import export_onnx
    from staticgraph.gradient_check import check_gradients
    from staticgraph.importers.onnx import import_onnx
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            _hints.missing(__name__, _spellings.PACKAGE)(name)
        return getattr(_importlib.import_module(f"staticgraph.{_LAZY[name]}"), name)


__all__ = [
    "ArgumentError",
    "BackendError",
    "BoundsError",
    "Checkpoint",
    "CustomOp",
    "DTypeError",
    "Error",
    "FormatError",
    "Function",
    "MemoryLimitError",
    "NumericsError",
    "Plan",
    "PlanError",
    "Profile",
    "ShapeError",
    "Tensor",
    "Variable",
    "check_gradients",
    "compile",
    "compile_torch",
    "cond",
    "constant",
    "data",
    "export_c",
    "export_onnx",
    "from_torch",
    "functions",
    "grad",
    "hessian",
    "hvp",
    "import_onnx",
    "info",
    "initializers",
    "input",
    "jacobian",
    "jvp",
    "load",
    "nn",
    "optim",
    "parameter",
    "random",
    "read_checkpoint",
    "scan",
    "seed",
    "state",
    "vmap",
    "watch_torch",
    "while_loop",
]
