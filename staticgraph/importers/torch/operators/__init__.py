"""A converter for each operator of ATen that is kept whole. PyTorch decomposes the others into these."""

from staticgraph.importers.torch.operators import (
    complex_values,
    draws,
    elementwise,
    indexing,
    layers,
    linalg,
    recurrent,
    reductions,
    shapes,
    spectra,
    windows,
)
from staticgraph.importers.torch.operators.table import COMPLEX_CONVERTERS, CONVERTERS, name_of

__all__ = [
    "COMPLEX_CONVERTERS",
    "CONVERTERS",
    "complex_values",
    "draws",
    "elementwise",
    "indexing",
    "layers",
    "linalg",
    "name_of",
    "recurrent",
    "reductions",
    "shapes",
    "spectra",
    "windows",
]
