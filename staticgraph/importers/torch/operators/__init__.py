"""A converter for each operator of ATen that is kept whole. PyTorch decomposes the others into these."""

from staticgraph.importers.torch.operators import (
    draws,
    elementwise,
    indexing,
    layers,
    recurrent,
    reductions,
    shapes,
    windows,
)
from staticgraph.importers.torch.operators.table import CONVERTERS, name_of

__all__ = [
    "CONVERTERS",
    "draws",
    "elementwise",
    "indexing",
    "layers",
    "name_of",
    "recurrent",
    "reductions",
    "shapes",
    "windows",
]
