"""Layers that own their weights, with the arguments and weight names of Chainer's links."""

from staticgraph.nn.attention import KeyValueCache, MultiHeadAttention, TransformerBlock
from staticgraph.nn.convolution import (
    Convolution2D,
    ConvolutionND,
    Deconvolution2D,
    DeconvolutionND,
    LocalConvolution2D,
)
from staticgraph.nn.dense import SRU, Dense, Dropout, EmbedID, Linear
from staticgraph.nn.module import Module, Sequential
from staticgraph.nn.normalization import BatchNormalization, LayerNormalization, RMSNormalization
from staticgraph.nn.recurrent import GRU, LSTM, RNN

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "SRU",
    "BatchNormalization",
    "Convolution2D",
    "ConvolutionND",
    "Deconvolution2D",
    "DeconvolutionND",
    "Dense",
    "Dropout",
    "EmbedID",
    "KeyValueCache",
    "LayerNormalization",
    "Linear",
    "LocalConvolution2D",
    "Module",
    "MultiHeadAttention",
    "RMSNormalization",
    "Sequential",
    "TransformerBlock",
]
