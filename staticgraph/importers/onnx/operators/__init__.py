"""A converter for each ONNX operator: a function of a ``Call`` and the operands, with None for one left out."""

from staticgraph.importers.onnx.call import Converter
from staticgraph.importers.onnx.operators import (
    activations,
    arithmetic,
    control,
    draws,
    indexing,
    normalization,
    products,
    quantization,
    recurrent,
    reductions,
    resampling,
    sequences,
    shapes,
    signals,
    windows,
)

CONVERTERS: dict[str, Converter] = {
    **activations.CONVERTERS,
    **arithmetic.CONVERTERS,
    **control.CONVERTERS,
    **draws.CONVERTERS,
    **indexing.CONVERTERS,
    **normalization.CONVERTERS,
    **products.CONVERTERS,
    **quantization.CONVERTERS,
    **recurrent.CONVERTERS,
    **reductions.CONVERTERS,
    **resampling.CONVERTERS,
    **sequences.CONVERTERS,
    **shapes.CONVERTERS,
    **signals.CONVERTERS,
    **windows.CONVERTERS,
}
