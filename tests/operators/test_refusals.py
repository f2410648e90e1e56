"""Each refusal comes from the line that builds the node, and names the operator, what came and what was expected."""

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim

SHAPE, DTYPE, VALUE = sg.ShapeError, sg.DTypeError, sg.ArgumentError


def f(*shape, dtype="float32"):
    return sg.input("x", shape, dtype)


def i(*shape):
    return f(*shape, dtype="int32")


def d(*shape):
    return f(*shape, dtype="float64")


IMAGE, W, MATRIX, PARAMETERS = f(2, 4, 7, 7), f(6, 4, 3, 3), f(3, 4), [sg.parameter([1.0])]
BAD_WINDOWS = [("stride", (1,)), ("stride", (1, 1, 1)), ("stride", 0), ("stride", 1.5), ("pad", -1), ("pad", (1,))]
WINDOWED = {
    "convolution": lambda call, **options: call(IMAGE, W, **options),
    "deconvolution": lambda call, **options: call(IMAGE, f(4, 6, 3, 3), **options),
    "max_pooling": lambda call, **options: call(IMAGE, 3, **options),
    "average_pooling": lambda call, **options: call(IMAGE, 3, **options),
    "im2col": lambda call, **options: call(IMAGE, 3, **options),
}

REFUSALS = [  # The operator, its arguments (with a dict of options last), the class, and a text that shows what came.
    *[
        (getattr(F, f"convolution_{rank}"), *rest)
        for rank in ("2d", "nd")
        for rest in [
            ((i(2, 4, 7, 7), W), DTYPE, "int32"),
            ((IMAGE, i(6, 4, 3, 3)), DTYPE, "int32"),
            ((IMAGE, W, i(6)), DTYPE, "int32"),
            ((IMAGE, f(6, 4, 3)), SHAPE, "(6, 4, 3)"),
            ((f(2, 4), f(6, 4)), SHAPE, "(2, 4)"),
            ((f(2, 5, 7, 7), W), SHAPE, "(2, 5, 7, 7)"),
            ((IMAGE, f(5, 2, 3, 3), {"groups": 2}), SHAPE, "groups=2"),
            ((IMAGE, W, {"groups": 0}), SHAPE, "groups=0"),
            ((IMAGE, W, f(5)), SHAPE, "(5,)"),
            ((IMAGE, W, f(1, 6)), SHAPE, "(1, 6)"),
            ((IMAGE, W, {"dilate": 4}), SHAPE, "dilate (4, 4)"),
            ((IMAGE, W, {"dilate": 0}), SHAPE, "dilate=0"),
            ((IMAGE, f(6, 4, 0, 3)), SHAPE, "(0, 3)"),
        ]
    ],
    (F.convolution_2d, (f(2, 4, 7), f(6, 4, 3)), SHAPE, "(2, 4, 7)"),
    *[
        (getattr(F, f"deconvolution_{rank}"), *rest)
        for rank in ("2d", "nd")
        for rest in [
            ((IMAGE, W), SHAPE, "(2, 4, 7, 7)"),
            ((IMAGE, f(4, 2, 3, 3), {"groups": 3}), SHAPE, "groups=3"),
            ((IMAGE, f(4, 2, 3, 3), f(2), {"groups": 2}), SHAPE, "(2,)"),
            ((IMAGE, f(4, 2, 3, 3), {"stride": 2, "outsize": (17, 15)}), SHAPE, "17"),
            ((IMAGE, f(4, 2, 3, 3), {"stride": 2, "outsize": (15, 13)}), SHAPE, "13"),
            ((IMAGE, f(4, 2, 3, 3), {"outsize": (9,)}), SHAPE, "(9,)"),
            ((IMAGE, f(4, 2, 3, 3), {"pad": 5}), SHAPE, "(-1, -1)"),
        ]
    ],
    (F.local_convolution_2d, (IMAGE, f(6, 5, 4, 4, 3, 3)), SHAPE, "(6, 5, 4, 4, 3, 3)"),
    (F.local_convolution_2d, (IMAGE, f(6, 5, 5, 3, 3, 3)), SHAPE, "(6, 5, 5, 3, 3, 3)"),
    (F.local_convolution_2d, (IMAGE, f(6, 5, 5, 4, 3, 3), f(6)), SHAPE, "(6,)"),
    (F.local_convolution_2d, (IMAGE, W), SHAPE, "(6, 4, 3, 3)"),
    (F.im2col, (IMAGE, 8), SHAPE, "(8, 8)"),
    (F.im2col, (IMAGE, 0), SHAPE, "ksize=0"),
    (F.im2col_nd, (i(1, 1, 4), 2), DTYPE, "int32"),
    (F.col2im, (f(1, 8, 3, 3), 2, 2, 0, (8, 6)), SHAPE, "(8, 6)"),
    (F.col2im, (f(1, 7, 3, 3), 2, 2, 0, (6, 6)), SHAPE, "(1, 7, 3, 3)"),
    (F.col2im, (f(1, 8, 9), 2, 2, 0, (6, 6)), SHAPE, "(1, 8, 9)"),
    (F.col2im, (f(1, 8, 3, 3), 2, 2, 0, (6,)), SHAPE, "(6,)"),
    (F.col2im_nd, (f(1, 2, 2, 3, 3), 2, 0, (6,)), SHAPE, "(1, 2, 2, 3, 3)"),
    (F.col2im_nd, (f(1, 2, 2, 3), 2, 0, (4,)), SHAPE, "(4,)"),
    (F.max_pooling_2d, (f(1, 1, 4), 2), SHAPE, "(1, 1, 4)"),
    (F.average_pooling_nd, (IMAGE, 2, {"pad_value": 1}), VALUE, "pad_value=1"),
    (F.linear, (MATRIX, f(2, 5)), SHAPE, "(2, 5)"),
    (F.linear, (MATRIX, f(2, 4), f(3)), SHAPE, "(3,)"),
    (F.linear, (MATRIX, f(2, 4), {"n_batch_axes": 0}), SHAPE, "n_batch_axes=0"),
    (F.matmul, (MATRIX, MATRIX), SHAPE, "(3, 4)"),
    (F.matmul, (f(2, 3, 4), f(5, 4, 3)), SHAPE, "(5, 4, 3)"),
    (F.matmul, (MATRIX, d(4)), DTYPE, "float64"),
    (F.matmul, (MATRIX, 2.0), SHAPE, "()"),
    (F.get_item, (MATRIX, (0, 0, 0)), SHAPE, "3 indices"),
    (F.get_item, (MATRIX, (..., ...)), SHAPE, "2 ellipses"),
    (F.get_item, (MATRIX, 1.0), DTYPE, "float64"),
    (F.get_item, (MATRIX, f(2)), DTYPE, "float32"),
    (F.get_item, (MATRIX, MATRIX > 0), DTYPE, "computed mask"),
    (F.get_item, (MATRIX, [True, False]), SHAPE, "(2,)"),
    (F.get_item, (MATRIX, ([0, 1], [0, 1, 2])), SHAPE, "(3,)"),
    (F.get_item, (MATRIX, slice(0, 2, 0)), VALUE, "step 0"),
    *[(op, (MATRIX, 2), SHAPE, "axis 2") for op in (F.sum, F.mean, F.max, F.argmax, F.logsumexp, F.softmax, F.flip)],
    (F.sum, (MATRIX, (1, -1)), SHAPE, "(1, -1)"),
    (F.sum, (MATRIX > 0,), DTYPE, "bool"),
    (F.min, (f(3, 0), 1), SHAPE, "(3, 0)"),
    (F.mean, (MATRIX, 1, f(3)), SHAPE, "(3,)"),
    (F.mean, (MATRIX, (0, 1), f(3)), SHAPE, "(0, 1)"),
    (F.cast, (MATRIX, "complex64"), DTYPE, "complex64"),
    (F.cast, (MATRIX, "float33"), DTYPE, "float33"),
    (F.sru, (f(2, 3), f(9, 3), f(6)), SHAPE, "(2, 3)"),
    (F.sru, (f(2, 3, 0), f(9, 3), f(6)), SHAPE, "(2, 3, 0)"),
    (F.sru, (f(2, 3, 4), f(3, 9), f(6)), SHAPE, "(3, 9)"),
    (F.sru, (f(2, 3, 4), f(9, 3), f(9)), SHAPE, "(9,)"),
    (F.sru, (f(2, 3, 4), f(9, 3), f(6), f(1, 3)), SHAPE, "(1, 3)"),
    (F.sru, (f(2, 3, 4), f(9, 3), f(6), {"mask_x": f(2, 3, 4)}), SHAPE, "mask_x"),
    (F.sru, (f(2, 3, 4), d(9, 3), f(6)), DTYPE, "float64"),
    (F.as_strided, (MATRIX, (13,), (1,)), SHAPE, "0 to 12"),
    (F.as_strided, (MATRIX[1:], (9,), (1,)), SHAPE, "4 to 12"),
    (F.as_strided, (MATRIX, (2,), (-1,)), SHAPE, "-1 to 0"),
    (F.as_strided, (MATRIX, (2, 2), (1,)), SHAPE, "(1,)"),
    (F.as_strided, (MATRIX, (-1,), (1,)), SHAPE, "(-1,)"),
    (F.add, (MATRIX, f(3)), SHAPE, "(3,)"),
    (F.add, (MATRIX, np.ones(4)), DTYPE, "float64"),
    (F.add, (MATRIX, "a"), DTYPE, "str"),
    *[(op, (i(2), i(2)), DTYPE, "int32") for op in (F.divide, F.power, F.matmul)],
    *[(op, (i(2, 2),), DTYPE, "int32") for op in (F.log, F.relu, F.rsqrt, F.gelu, F.mean, F.softmax, F.dropout)],
    (F.where, (MATRIX, MATRIX, 0), DTYPE, "float32"),
    (F.clip, (MATRIX, None, None), VALUE, "None"),
    (F.clip, (MATRIX, 2, 1), VALUE, "x_min=2"),
    (F.softplus, (MATRIX, 0), VALUE, "beta=0"),
    *[(F.dropout, (MATRIX, ratio), VALUE, str(ratio)) for ratio in (1, -0.1, np.nan)],
    *[(F.reshape, (MATRIX, shape), SHAPE, str(shape)) for shape in [(5, 2), (5, -1), (-1, -1), (-2, -6), (0, -1)]],
    (F.transpose, (MATRIX, (0, 0)), SHAPE, "(0, 0)"),
    (F.broadcast_to, (MATRIX, (4,)), SHAPE, "(3, 4)"),
    (F.squeeze, (MATRIX, 0), SHAPE, "(3, 4)"),
    (F.expand_dims, (MATRIX, 3), SHAPE, "axis 3"),
    (F.expand_dims, (MATRIX, None), SHAPE, "None"),
    (F.concat, ([MATRIX, f(2, 4)],), SHAPE, "(2, 4)"),
    (F.concat, ([MATRIX, i(3, 4)],), DTYPE, "int32"),
    (F.concat, ([],), SHAPE, "no tensors"),
    (F.concat, (3,), DTYPE, "int"),
    (F.stack, ([MATRIX, f(3, 1)],), SHAPE, "(3, 1)"),
    (F.split_axis, (MATRIX, 3, 1), SHAPE, "3 sections"),
    (F.pad, (MATRIX, -1, "constant"), SHAPE, "-1"),
    (F.pad, (MATRIX, (1, 2, 3), "constant"), SHAPE, "(1, 2, 3)"),
    (F.pad, (MATRIX, 1, "median"), VALUE, "median"),
    (F.embed_id, (MATRIX, i(2)), DTYPE, "float32"),
    (F.embed_id, (i(2), f(4)), SHAPE, "(4,)"),
    *[(op, (MATRIX, f(3)), DTYPE, "float32") for op in (F.softmax_cross_entropy, F.accuracy)],
    *[(op, (MATRIX, i(4)), SHAPE, "(4,)") for op in (F.softmax_cross_entropy, F.sigmoid_cross_entropy, F.accuracy)],
    (F.softmax_cross_entropy, (MATRIX, i(3), {"reduce": "sum"}), VALUE, "sum"),
    (F.softmax_cross_entropy, (MATRIX, i(3), {"class_weight": f(3)}), SHAPE, "(3,)"),
    (F.mean_squared_error, (MATRIX, f(3, 1)), SHAPE, "(3, 1)"),
    (F.batch_normalization, (IMAGE, f(7), f(7)), SHAPE, "(7,)"),
    (F.batch_normalization, (IMAGE, f(4), f(4), {"running_mean": np.zeros(4)}), DTYPE, "ndarray"),
    (F.batch_normalization, (IMAGE, f(4), f(4), {"running_var": sg.state([1.0])}), SHAPE, "(1,)"),
    (F.batch_normalization, (IMAGE, f(4), f(4), {"eps": -1}), VALUE, "eps=-1"),
    (F.fixed_batch_normalization, (IMAGE, f(4), f(4), f(4), d(4)), DTYPE, "float64"),
    (F.layer_normalization, (f(4), f(4), f(4)), SHAPE, "(4,)"),
    (F.layer_normalization, (MATRIX, f(3), f(3)), SHAPE, "(3,)"),
    (sg.grad, (MATRIX, i(2)), DTYPE, "int32"),
    (sg.grad, (MATRIX, MATRIX, f(4)), SHAPE, "(4,)"),
    (sg.grad, (MATRIX, MATRIX, d(3, 4)), DTYPE, "float64"),
    (sg.grad, ([MATRIX], MATRIX, [None, None]), VALUE, "2 grad_outputs"),
    (sg.input, ("x", (None, 3)), SHAPE, "None"),
    (sg.input, ("x", (-1, 3)), SHAPE, "-1"),
    (sg.input, ("x", (3,), {"strides": (-1,), "storage_offset": 1}), SHAPE, "storage_offset=1"),
    (sg.parameter, ([1, 2],), DTYPE, "int32"),
    (nn.Linear, (3, -1), SHAPE, "-1"),
    (nn.Linear, (3, 2, {"dtype": "int32"}), DTYPE, "int32"),
    (nn.Linear, (3, 2, {"initialW": np.ones((3, 2))}), SHAPE, "(3, 2)"),
    (nn.Linear, (3, 2, {"initialW": "he"}), DTYPE, "str"),
    (nn.Convolution2D, (3, 4, 3, {"groups": 2}), SHAPE, "groups=2"),
    (nn.Deconvolution2D, (None, 4, 3, {"stride": 0}), SHAPE, "stride=0"),
    (nn.BatchNormalization, (3, {"decay": 2}), VALUE, "decay=2"),
    (nn.Dropout, (1,), VALUE, "ratio=1"),
    (optim.SGD, (PARAMETERS, -1), VALUE, "lr=-1"),
    (optim.SGD, (PARAMETERS, 1, {"nesterov": True}), VALUE, "momentum=0"),
    (optim.SGD, ([], 1), VALUE, "no parameters"),
    (optim.SGD, (nn.Linear(1, 1), 1), DTYPE, "Linear"),
    (optim.Adam, (PARAMETERS, {"betas": (0.9, 1)}), VALUE, "(0.9, 1)"),
    (optim.clip_by_global_norm, (MATRIX, 1), DTYPE, "Tensor"),
    (optim.clip_by_global_norm, ([MATRIX], 0), VALUE, "limit=0"),
]


def assert_explains(refusal, name, came):
    message = str(refusal.value)
    assert message.startswith(name) and "expected" in message and came in message, message


@pytest.mark.parametrize(
    ("operator", "arguments", "error", "came"), REFUSALS, ids=[f"{row[0].__name__} {row[3]}" for row in REFUSALS]
)
def test_refusal(operator, arguments, error, came):
    arguments, options = (arguments[:-1], arguments[-1]) if isinstance(arguments[-1], dict) else (arguments, {})
    with pytest.raises(error) as refusal:
        operator(*arguments, **options)
    assert_explains(refusal, operator.__name__, came)


@pytest.mark.parametrize(
    "name", [name for name in F.__all__ if name.removesuffix("_2d").removesuffix("_nd") in WINDOWED]
)
def test_bad_window_option(name):
    for option, value in BAD_WINDOWS:
        with pytest.raises(SHAPE) as refusal:
            WINDOWED[name.removesuffix("_2d").removesuffix("_nd")](getattr(F, name), **{option: value})
        assert_explains(refusal, name, f"{option}={value}")


DEFERRED = [  # The operator, what it builds from operands whose sizes are all named, and shapes that do not fit.
    ("add", F.add, [(3,), (4,)]),
    ("matmul", F.matmul, [(2, 3), (4, 2)]),
    ("matmul", F.matmul, [(2, 2, 2), (3, 2, 2)]),
    ("linear", F.linear, [(2, 3), (4, 2)]),
    ("linear", F.linear, [(2, 3), (4, 3), (1,)]),
    ("convolution", F.convolution_2d, [(1, 2, 5, 5), (4, 3, 3, 3)]),
    ("convolution", F.convolution_2d, [(1, 2, 2, 5), (4, 2, 3, 3)]),
    ("convolution", F.convolution_2d, [(1, 2, 5, 5), (4, 2, 0, 3)]),
    ("convolution", lambda x, w: F.convolution_nd(x, w, groups=2), [(1, 2, 5), (3, 1, 3)]),
    ("deconvolution", lambda x, w: F.deconvolution_nd(x, w, outsize=(9,)), [(1, 2, 5), (2, 1, 3)]),
    ("deconvolution", lambda x, w: F.deconvolution_nd(x, w, pad=1), [(1, 2, 1), (2, 1, 2)]),
    ("local_convolution_2d", F.local_convolution_2d, [(1, 1, 4, 4), (1, 2, 3, 1, 2, 2)]),
    ("im2col", lambda x: F.im2col(x, 3), [(1, 1, 2, 3)]),
    ("col2im", lambda x: F.col2im(x, 2, 1, 0, (3, 3)), [(1, 5, 2, 2)]),
    ("col2im", lambda x: F.col2im(x, 2, 1, 0, (3, 3)), [(1, 4, 2, 3)]),
    ("max_pooling", lambda x: F.max_pooling_nd(x, 4, 1), [(1, 1, 3)]),
    ("average_pooling", lambda x: F.average_pooling_nd(x, x.shape[2:]), [(1, 1, 0)]),
    ("sru", F.sru, [(2, 3, 0), (9, 3), (6,)]),
    ("sru", F.sru, [(2, 3, 4), (9, 3), (6,), (1, 3)]),
    ("as_strided", lambda x: F.as_strided(x, (5,), (1,)), [(4,)]),
    ("get_item", lambda x: x[[True, False]], [(3,)]),
    ("reshape", lambda x: F.reshape(x, (2, -1)), [(5,)]),
    ("squeeze", lambda x: F.squeeze(x, 0), [(2,)]),
    ("concat", lambda *xs: F.concat(xs), [(2, 3), (1, 3)]),
    ("stack", lambda *xs: F.stack(xs), [(2,), (1,)]),
    ("split_axis", lambda x: F.split_axis(x, 2, 0), [(5,)]),
    ("max", F.max, [(0,)]),
    ("mean_squared_error", F.mean_squared_error, [(3, 1), (3, 3)]),
    ("batch_normalization", F.batch_normalization, [(2, 3), (1,), (3,)]),
    ("layer_normalization", F.layer_normalization, [(2, 3), (3,), (1,)]),
]


@pytest.mark.parametrize(("name", "build", "shapes"), DEFERRED, ids=[row[0] for row in DEFERRED])
def test_check_waits_for_named_sizes(name, build, shapes):
    xs = [sg.input(f"x{k}", [f"x{k}_{axis}" for axis in range(len(shape))]) for k, shape in enumerate(shapes)]
    function = sg.compile(xs, build(*xs), backend="numpy")
    with pytest.raises(SHAPE) as refusal:
        function(*map(np.ones, shapes))
    assert_explains(refusal, name, "test_refusals.py")


@pytest.mark.parametrize(("misuse", "hint"), [(bool, "F.where"), (np.asarray, "sg.compile"), (float, "sg.compile")])
def test_tensor_is_not_a_value(misuse, hint):
    with pytest.raises(sg.Error, match=hint):
        misuse(MATRIX)


def test_tensor_is_immutable():
    with pytest.raises(sg.DTypeError, match="immutable"):
        MATRIX[0] = 1
