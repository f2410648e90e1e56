"""Layers that own their weights, with the arguments and weight names of Chainer's links.

An input size of ``None`` is inferred at the first call. Weights are float32 unless ``dtype`` says otherwise, and every
layer takes an ``x`` of any float dtype. Most layers call their weights ``W`` and ``b``, and normalizations call theirs
``gamma`` and ``beta``.

``initialW`` and ``initial_bias`` are a number, an array, one of ``sg.initializers``, or a function that fills or
returns an array. By default biases are 0. Weights are normal, with a variance of 1 over the size of all their axes but
the first, or in ``LocalConvolution2D`` of 1 over one window's inputs.
"""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from staticgraph import hints as _hints
from staticgraph import spellings as _spellings
from staticgraph.nn import initializers
from staticgraph.nn.attention import KeyValueCache, MultiHeadAttention, TransformerBlock
from staticgraph.nn.cells import CRF1d, StatelessGRU, StatelessLSTM, StatelessMGU
from staticgraph.nn.convolution import (
    Convolution1D,
    Convolution2D,
    Convolution3D,
    ConvolutionND,
    Deconvolution1D,
    Deconvolution2D,
    Deconvolution3D,
    DeconvolutionND,
    DepthwiseConvolution2D,
    DilatedConvolution2D,
    LocalConvolution2D,
)
from staticgraph.nn.dense import SRU, Dense, Dropout, EmbedID, Linear, PReLU
from staticgraph.nn.last_layer import find_last_layer
from staticgraph.nn.module import Module, Sequential
from staticgraph.nn.normalization import (
    BatchNormalization,
    GroupNormalization,
    InstanceNormalization,
    LayerNormalization,
    RMSNormalization,
)
from staticgraph.nn.recurrent import GRU, LSTM, RNN

if not _TYPE_CHECKING:
    __getattr__ = _hints.missing(__name__, _spellings.LAYERS)

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "SRU",
    "BatchNormalization",
    "CRF1d",
    "Convolution1D",
    "Convolution2D",
    "Convolution3D",
    "ConvolutionND",
    "Deconvolution1D",
    "Deconvolution2D",
    "Deconvolution3D",
    "DeconvolutionND",
    "Dense",
    "DepthwiseConvolution2D",
    "DilatedConvolution2D",
    "Dropout",
    "EmbedID",
    "GroupNormalization",
    "InstanceNormalization",
    "KeyValueCache",
    "LayerNormalization",
    "Linear",
    "LocalConvolution2D",
    "Module",
    "MultiHeadAttention",
    "PReLU",
    "RMSNormalization",
    "Sequential",
    "StatelessGRU",
    "StatelessLSTM",
    "StatelessMGU",
    "TransformerBlock",
    "find_last_layer",
    "initializers",
]

_hints.add_keyword_hints(__name__)
