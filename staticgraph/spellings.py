"""What other libraries call the things that have another name here."""

from __future__ import annotations


def _each_rank(theirs: str, ours: str) -> dict[str, str]:
    return {theirs.format(rank): ours.format(rank) for rank in (1, 2, 3)}


def _as_functions(**names: str) -> dict[str, str]:
    return {theirs: f"F.{ours}, which nn.Sequential takes as it is" for theirs, ours in names.items()}


def _each(names: str, ours: str) -> dict[str, str]:
    return {name: ours.format(name) for name in names.split()}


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
    "chunk": "F.split_axis",
    "unbind": "F.separate",
    "masked_fill": "F.where",
    "bmm": "F.matmul",
    "nll_loss": "F.select_item, or F.softmax_cross_entropy on the logits",
    **{f"adaptive_avg_pool{rank}d": "F.mean over the spatial axes" for rank in (1, 2, 3)},
}
OPTIMIZERS = {
    "lr_scheduler": "optim.schedules",
    "MomentumSGD": "optim.SGD, with momentum=",
    "NesterovAG": "optim.SGD, with nesterov=True",
    "AdaGrad": "optim.Adagrad",
    "AdaDelta": "optim.Adadelta",
    "SparseAdam": "optim.Adam, with sparse=",
}
_IN_A_STEP = "sg.grad(loss, parameters), or sg.compile(inputs, loss, updates=optimizer.minimize(loss))"
_NO_ZEROING = "nothing in its place: each step computes its gradients anew"
_ON_A_DEVICE = "sg.compile(..., backend=...), which moves the state"
PACKAGE = {
    **FUNCTIONS,
    **_each("zeros ones full zeros_like ones_like full_like arange stack where einsum matmul", "F.{}"),
    **_each("tensor from_numpy as_tensor", "sg.constant, or sg.input for what each call brings"),
    **_each("no_grad inference_mode", "a function without updates, or F.stop_gradient"),
    **_each("device cuda", _ON_A_DEVICE),
    "manual_seed": "sg.seed",
    "save": "model.save(path), function.save_state(path) or function.save(path)",
}
TENSOR_MEMBERS = {
    **{name: FUNCTIONS[name] for name in "abs chunk clamp gather masked_fill round split topk unbind".split()},
    **_each("all any argmax argmin argsort cos cumsum exp flip log log_softmax matmul norm pow prod", "F.{}"),
    **_each("relu sigmoid sin softmax sort sqrt square squeeze std tanh tril triu var", "F.{}"),
    **_each("view view_as reshape_as", "x.reshape(...)"),
    **_each("expand expand_as", "F.broadcast_to"),
    **_each("to type type_as float double half long int bool", "x.astype(dtype)"),
    **_each("item numpy tolist data", "sg.compile(inputs, x) to compute it, or .value of a parameter"),
    **_each("backward grad", _IN_A_STEP),
    **_each("requires_grad requires_grad_", "model.freeze(pattern), or F.stop_gradient"),
    **_each("contiguous clone", "x itself: a tensor is immutable, and the compiler chooses its layout"),
    **_each("cpu cuda device", _ON_A_DEVICE),
    "unsqueeze": "F.expand_dims(x, axis)",
    "permute": "x.transpose(...)",
    "flatten": "x.reshape(x.shape[0], -1), or F.flatten for all axes",
    "repeat": "F.tile",
    "repeat_interleave": "F.repeat",
    "detach": "F.stop_gradient",
    "dim": "x.ndim",
    "numel": "x.size",
    "t": "x.T",
}
MODULE_MEMBERS = {
    "eval": "model(x), since a call is for inference unless it says train=True",
    "train": "model(x, train=True)",
    "zero_grad": _NO_ZEROING,
    "requires_grad_": "model.freeze() or model.unfreeze()",
    "register_buffer": "an attribute that holds sg.state(value)",
    "register_parameter": "an attribute that holds sg.parameter(value)",
    "add_module": "an attribute, or a list or dict in one",
    **_each("modules children named_children apply", "model.named_modules()"),
    **_each("buffers named_buffers", "model.named_variables()"),
    **_each("float double half bfloat16", "dtype= of each layer, or sg.compile(..., precision=...)"),
    **_each("to cpu cuda", _ON_A_DEVICE),
}
OPTIMIZER_MEMBERS = {
    "zero_grad": _NO_ZEROING,
    **_each("state_dict load_state_dict", "function.save_state and function.load_state, which include the optimizer"),
}
# Each advice starts with one of our keywords, and applies to the functions that have it.
KEYWORDS = {
    **dict.fromkeys(("dim", "dims"), ("axis=", "axes=")),
    "keepdim": ("keepdims=",),
    "padding": ("pad=, with a number: ksize // 2 for 'same'",),
    "kernel_size": ("ksize=",),
    "dilation": ("dilate=",),
    "ceil_mode": ("cover_all=",),
    "output_padding": ("outsize=, with the size of the result",),
    "bias": ("nobias=True for no bias", "b="),
    "weight": ("W=", "class_weight=", "gamma="),
    "input": ("x=",),
    "target": ("t=",),
    "p": ("ratio=",),
    "negative_slope": ("slope=",),
    "min": ("x_min=",),
    "max": ("x_max=",),
    "size": ("shape=",),
    "reduction": ("reduce=, where 'no' stands for 'none'",),
    "ignore_index": ("ignore_label=",),
    "momentum": ("decay=, which is 1 - momentum",),
    "affine": ("use_gamma= and use_beta=",),
    "attn_mask": ("mask=",),
    "dropout_p": ("dropout=",),
    "is_causal": ("causal=",),
    "num_layers": ("n_layers=",),
    "num_groups": ("groups=",),
    "dim_feedforward": ("hidden=",),
    "learning_rate": ("lr=",),
    **dict.fromkeys(("correction", "unbiased"), ("ddof=",)),
    **dict.fromkeys(("num_heads", "nhead"), ("heads=",)),
    **dict.fromkeys(("in_features", "input_size", "num_embeddings"), ("in_size=",)),
    **dict.fromkeys(("out_features", "hidden_size", "embedding_dim"), ("out_size=",)),
    **dict.fromkeys(("num_features", "num_channels", "normalized_shape", "embed_dim", "d_model"), ("size=",)),
}
NEEDLESS_KEYWORDS = {
    **_each("inplace out", "the compiler decides what is computed in place"),
    **_each("foreach fused", "every update is fused"),
    "batch_first": "a layer's input has the batch first",
    "device": "sg.compile(..., backend=...) chooses the device",
    "training": "nn.Dropout and nn.BatchNormalization follow model(x, train=True)",
}
