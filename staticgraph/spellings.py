"""What other libraries call the things that have another name here."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NoReturn

from staticgraph.errors import Error


class UnknownName(Error, AttributeError):
    """A name that PyTorch or Chainer has."""


def _each_rank(theirs: str, ours: str) -> dict[str, str]:
    return {theirs.format(rank): ours.format(rank) for rank in (1, 2, 3)}


def _as_functions(**names: str) -> dict[str, str]:
    return {theirs: f"F.{ours}, which nn.Sequential takes as it is" for theirs, ours in names.items()}


LAYERS = {
    **_each_rank("Conv{}d", "nn.Convolution{}D"),
    **_each_rank("ConvTranspose{}d", "nn.Deconvolution{}D"),
    **_each_rank("BatchNorm{}d", "nn.BatchNormalization"),
    **_each_rank("InstanceNorm{}d", "nn.InstanceNormalization"),
    **_each_rank("MaxPool{}d", "F.max_pooling_{}d, with cover_all=False"),
    **_each_rank("AvgPool{}d", "F.average_pooling_{}d"),
    **_each_rank("AdaptiveAvgPool{}d", "F.mean over the spatial axes"),
    **_as_functions(ReLU="relu", ReLU6="relu6", LeakyReLU="leaky_relu", GELU="gelu", SiLU="silu", ELU="elu"),
    **_as_functions(Tanh="tanh", Sigmoid="sigmoid", Softmax="softmax", LogSoftmax="log_softmax", Identity="identity"),
    **_as_functions(Hardswish="hard_swish", Softplus="softplus", SELU="selu"),
    "LayerNorm": "nn.LayerNormalization",
    "GroupNorm": "nn.GroupNormalization",
    "RMSNorm": "nn.RMSNormalization",
    "Embedding": "nn.EmbedID",
    "MultiheadAttention": "nn.MultiHeadAttention",
    "TransformerEncoderLayer": "nn.TransformerBlock",
    "LSTMCell": "nn.StatelessLSTM",
    "GRUCell": "nn.StatelessGRU",
    "Flatten": "x.reshape(x.shape[0], -1), which nn.Linear does by itself",
    "Upsample": "F.resize",
    "Parameter": "sg.parameter",
    "ModuleList": "a plain list",
    "ModuleDict": "a plain dict",
    "CrossEntropyLoss": "F.softmax_cross_entropy",
    "BCEWithLogitsLoss": "F.sigmoid_cross_entropy",
    "MSELoss": "F.mean_squared_error",
    "L1Loss": "F.mean_absolute_error",
    "CTCLoss": "F.connectionist_temporal_classification",
    "functional": "staticgraph.functions",
    "init": "nn.initializers",
}
FUNCTIONS = {
    **_each_rank("conv{}d", "F.convolution_{}d"),
    **_each_rank("conv_transpose{}d", "F.deconvolution_{}d"),
    **_each_rank("max_pool{}d", "F.max_pooling_{}d, with cover_all=False"),
    **_each_rank("avg_pool{}d", "F.average_pooling_{}d"),
    **{f"{kind}_norm": f"F.{kind}_normalization" for kind in ("batch", "layer", "group", "instance", "rms")},
    **{f"a{name}": f"F.arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    "cross_entropy": "F.softmax_cross_entropy",
    "binary_cross_entropy_with_logits": "F.sigmoid_cross_entropy",
    "mse_loss": "F.mean_squared_error",
    "l1_loss": "F.mean_absolute_error",
    "smooth_l1_loss": "F.huber_loss",
    "ctc_loss": "F.connectionist_temporal_classification",
    "embedding": "F.embed_id",
    "interpolate": "F.resize",
    "pixel_shuffle": "F.depth2space, with mode='CRD'",
    "hardswish": "F.hard_swish",
    "hardsigmoid": "F.hard_sigmoid, with slope=1/6",
    "cat": "F.concat, whose axis defaults to 1",
    "gather": "F.take_along_axis",
    "topk": "F.top_k",
    "clamp": "F.clip",
    "abs": "F.absolute",
    "round": "F.rint",
    "permute": "F.transpose",
    "unsqueeze": "F.expand_dims",
    "split": "F.split_axis",
    "randn": "sg.random.normal",
    "rand": "sg.random.uniform",
}
OPTIMIZERS = {
    "lr_scheduler": "optim.schedules",
    "MomentumSGD": "optim.SGD, with momentum=",
    "NesterovAG": "optim.SGD, with nesterov=True",
    "AdaGrad": "optim.Adagrad",
    "AdaDelta": "optim.Adadelta",
    "SparseAdam": "optim.Adam, with sparse=",
}


def missing(module: str, ours: Mapping[str, str]) -> Callable[[str], NoReturn]:
    """A module's ``__getattr__``."""

    def refuse(name: str) -> NoReturn:
        message = f"module {module!r} has no attribute {name!r}"
        raise UnknownName(f"{message}; use {ours[name]}") if name in ours else AttributeError(message)

    return refuse
