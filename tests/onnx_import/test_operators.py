"""What the conformance cases leave out: named sizes, older opsets, rare options and gradients."""

import numpy as np
import onnx
import pytest

import staticgraph as sg
import staticgraph.functions as F
from tests.onnx_import.models import assert_same, compiled, feed_for, normal, on_runtime, outputs_of, parse

IMAGE, ROWS, STEPS = "float[n, 4, h, w] x", "float[n, h, 6] x", "float[5, n, 3] x"
BINDINGS = ({"n": 2, "h": 7, "w": 6}, {"n": 1, "h": 4, "w": 9})
LARGEST, NONE = 2**63 - 1, np.zeros(0, np.float32)
KERNEL, GAIN, BIAS = normal(4, 2, 3, 2), normal(4), normal(4, seed=1)


def window(operator, options, opset=18):
    if operator.startswith("Conv"):
        return parse(IMAGE, f"y = {operator} <group = 2, {options}> (x, k, b)", opset, k=KERNEL, b=BIAS)
    return parse(IMAGE, f"y = {operator} <kernel_shape = [3, 2], {options}> (x)", opset)


def resize(options, scales=(1.0, 1.0, 2.0, 3.0), opset=18):
    return parse(IMAGE, f"y = Resize <{options}> (x, roi, s)", opset, roi=NONE, s=list(scales))


def recurrent(operator, gates, options, outputs="y, last"):
    weights = {"w": normal(2, 2 * gates, 3), "r": normal(2, 2 * gates, 2), "b": normal(2, 4 * gates)}
    nodes = f"""n = Shape <start = 1, end = 2> (x)  lengths = Slice(all, zero, n)
        {outputs} = {operator} <hidden_size = 2, direction = "bidirectional", {options}> (x, w, r, b, lengths)"""
    declared = ", ".join(f"float[] {name}" for name in outputs.split(", "))
    return parse(STEPS, nodes, 18, declared, all=np.array([3, 5], np.int32), zero=[0], **weights)


def scan(body, options=""):
    nodes = f"""start = Gather(x, zero)
        last, y = Scan <num_scan_inputs = 1, {options} body = step (float[] s, float[] e) => (float[] t, float[] o)
            {{ {body} }}> (start, x)"""
    return nodes, 18, "float[] last, float[] y"


CASES = {
    "conv_uneven_pads": window("Conv", "pads = [2, 0, 0, 1], strides = [2, 1], dilations = [1, 2]", 9),
    "conv_same_upper": window("Conv", 'auto_pad = "SAME_UPPER", strides = [2, 3]'),
    "conv_same_lower": window("Conv", 'auto_pad = "SAME_LOWER"'),
    "deconv_uneven_pads": window("ConvTranspose", "pads = [2, 0, 0, 1], strides = [2, 3], output_padding = [1, 2]"),
    "deconv_same": window("ConvTranspose", 'auto_pad = "SAME_UPPER", strides = [2, 2]'),
    "deconv_same_lower": window("ConvTranspose", 'auto_pad = "SAME_LOWER", strides = [2, 1]', 10),
    "max_pool_ceil": window("MaxPool", "strides = [3, 2], pads = [1, 1, 1, 1], ceil_mode = 1"),
    "max_pool_same": window("MaxPool", 'strides = [2, 2], auto_pad = "SAME_LOWER"'),
    "average_ceil": window("AveragePool", "strides = [2, 2], pads = [1, 0, 1, 1], ceil_mode = 1", 19),
    "average_counts_pads": window(
        "AveragePool", "strides = [2, 2], pads = [1, 0, 1, 0], ceil_mode = 1, count_include_pad = 1", 19
    ),
    "average_same": window("AveragePool", 'strides = [2, 2], auto_pad = "SAME_UPPER"', 9),
    "lp_pool": window("LpPool", "p = 3, strides = [1, 2]"),
    "pool_and_unpool": parse(
        IMAGE,
        """even = Slice(x, a, b, c)  p, i = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (even)
        y = MaxUnpool <kernel_shape = [2, 2], strides = [2, 2]> (p, i)""",
        a=[0, 0],
        b=[4, 6],
        c=[2, 3],
    ),
    "pool_indices": parse(
        IMAGE,
        "y, i = MaxPool <kernel_shape = [3, 2], pads = [1, 1, 0, 1], storage_order = 1> (x)",
        outputs="float[] y, int64[] i",
    ),
    "upsample_9": parse(IMAGE, 'y = Upsample <mode = "linear"> (x, s)', 9, s=[1.0, 1.0, 2.0, 1.5]),
    "resize_10_nearest": parse(IMAGE, "y = Resize(x, s)", 10, s=[1.0, 1.0, 0.6, 2.5]),
    "resize_repeats": resize('coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"'),
    "resize_does_not_repeat": resize('coordinate_transformation_mode = "asymmetric"', opset=13),
    "resize_for_nn": resize('coordinate_transformation_mode = "tf_half_pixel_for_nn"', (1.0, 1.0, 1.5, 2.0), 11),
    "resize_linear": resize('mode = "linear"'),
    "resize_corners": resize('mode = "linear", coordinate_transformation_mode = "align_corners"'),
    "resize_cubic": resize('mode = "cubic", exclude_outside = 1', (1.0, 1.0, 1.7, 0.7)),
    "resize_antialias": resize('mode = "linear", antialias = 1, exclude_outside = 1', (1.0, 1.0, 0.5, 0.4)),
    "resize_to_scaled_shape": parse(
        IMAGE,
        """s = Shape(x)  f = Cast <to = 1> (s)  m = Mul(f, factors)  d = Floor(m)
        sizes = Cast <to = 7> (d)  y = Resize <mode = "linear"> (x, , , sizes)""",
        factors=[1.0, 1.0, 1.5, 2.0],
    ),
    **{
        f"grid_{mode}_{padding}": parse(
            IMAGE + ", float[n, 3, 5, 2] g",
            f'y = GridSample <mode = "{mode}", padding_mode = "{padding}", align_corners = {corners}> (x, g)',
        )
        for mode, padding, corners in (
            ("bilinear", "zeros", 0),
            ("bilinear", "reflection", 1),
            ("bilinear", "border", 0),
            ("bicubic", "zeros", 1),
            ("nearest", "reflection", 0),
        )
    },
    "softmax_11_flattens": parse(IMAGE, "y = Softmax <axis = 2> (x)", 11),
    "log_softmax_9_flattens": parse(IMAGE, "y = LogSoftmax(x)", 9),
    "log_softmax_13": parse(IMAGE, "y = LogSoftmax(x)", 13),
    "log_softmax_spelled_out": parse(
        ROWS,
        """m = ReduceMax <axes = [1]> (x)  d = Sub(x, m)  e = Exp(d)
        s = ReduceSum <axes = [1]> (e)  l = Log(s)  y = Add(m, l)""",
        11,
    ),
    "hardmax_11": parse(ROWS, "y = Hardmax(x)", 11),
    "clip_9": parse(ROWS, "y = Clip <max = 0.5> (x)", 9),
    "pad_9": parse(IMAGE, "y = Pad <pads = [0, 1, 2, -1, 0, 0, 1, 2], value = 1.5> (x)", 9),
    **{
        f"pad_{mode}": parse(IMAGE, f'y = Pad <mode = "{mode}"> (x, p)', 19, p=[0, 0, 3, 0, 0, 0, 1, 2])
        for mode in ("edge", "reflect", "wrap")
    },
    "pad_to_a_multiple": parse(
        ROWS,
        """h = Shape <start = 1, end = 2> (x)  m = Neg(h)  r = Mod(m, five)
        p = Concat <axis = 0> (zeros, r, zero)  y = Pad(x, p)""",
        five=[5],
        zeros=[0] * 4,
        zero=[0],
    ),
    "slice_9": parse(IMAGE, "y = Slice <starts = [1, -5], ends = [1000, -1], axes = [3, 2]> (x)", 9),
    "slice_backwards": parse(IMAGE, "y = Slice(x, a, b, c, d)", a=[-1, 5], b=[-LARGEST, 0], c=[2, 3], d=[-1, -2]),
    "slice_by_sizes": parse(
        IMAGE, """n = Shape <end = 1> (x)  a = Neg(n)  y = Slice(x, a, b, c)""", b=[LARGEST], c=[3]
    ),
    "split_11": parse(ROWS, "y, z = Split <axis = -1, split = [1, 5]> (x)", 11, "float[] y, float[] z"),
    "split_18": parse(ROWS, "y, z = Split <axis = 1, num_outputs = 2> (x)", 18, "float[] y, float[] z"),
    "squeeze_11": parse(ROWS, "u = Unsqueeze <axes = [-1, 0]> (x)  y = Squeeze <axes = [0]> (u)", 11),
    "flatten_by_shape": parse(
        IMAGE,
        """s = Shape(x)  n = Gather(s, zero)  u = Unsqueeze <axes = [0]> (n)
        t = Concat <axis = 0> (u, rest)  y = Reshape(x, t)""",
        9,
        zero=0,
        rest=[2, -1],
    ),
    "shape_product": parse(
        IMAGE,
        """s = Shape <start = 2> (x)  p = ReduceProd(s)  d = Div(p, two)  e = Mul(d, two)
        z = Sub(p, e)  t = Concat <axis = 0> (rest, p)  r = Reshape(x, t)  y = Slice(r, z, p, last)""",
        two=[2],
        rest=[0, 0],
        last=[2],
    ),
    "expand_as_pytorch": parse(
        IMAGE,
        """c = Conv <strides = [2, 2], group = 2> (x, k)  s = Shape <start = 2> (c)
        t = Concat <axis = 0> (keep, s)  same = Equal(t, minus)  u = Where(same, one, t)  e = Expand(v, u)
        y = Add(c, e)""",
        k=KERNEL,
        v=normal(4, 1, 1),
        keep=[-1],
        minus=-1,
        one=1,
    ),
    "causal_mask": parse(
        ROWS,
        """s = Shape(x)  h = Gather(s, one)  r = Range(zero, h, one)  c = Unsqueeze(r, ones)
        seen = LessOrEqual(r, c)  t = Transpose <perm = [0, 2, 1]> (x)  p = MatMul(x, t)  q = Where(seen, p, low)
        y = Softmax(q)""",
        zero=0,
        one=1,
        ones=[1],
        low=-1e9,
    ),
    "position_table": parse(
        ROWS,
        "h = Shape <start = 1, end = 2> (x)  p = Slice(table, zero, h)  y = Add(p, x)",
        table=normal(9, 6),
        zero=[0],
    ),
    "tile_and_trilu": parse(ROWS, "s = Shape(x)  r = Min(s, two)  t = Tile(x, r)  y = Trilu(t, k)", two=2, k=-1),
    "last_by_size": parse(
        ROWS, "s = Shape(x)  h = Gather(s, one)  i = Sub(h, one)  y = Gather <axis = 1> (x, i)", one=1
    ),
    "gather_repeats": parse(IMAGE, "y = Gather <axis = 2> (x, i)", i=[[0, -1], [3, 0]]),
    "gather_elements": parse(ROWS, "i = ArgMin <axis = 1> (x)  y = GatherElements <axis = 1> (x, i)"),
    "scatter_9": parse(
        ROWS, "i = ArgMax <axis = 1> (x)  u = ReduceMean <axes = [1]> (x)  y = Scatter <axis = 1> (x, i, u)", 9
    ),
    **{
        f"scatter_{how}": parse(
            "float[4, h] x, float[3, h] u", f'y = ScatterND <reduction = "{how}"> (x, i, u)', i=[[2], [-4], [2]]
        )
        for how in ("add", "mul", "max", "min")
    },
    **{
        f"reduce_{name}": parse(IMAGE, f"y = Reduce{name} <axes = [-1, 1], keepdims = 0> (x)", 11)
        for name in ("L1", "L2", "LogSumExp", "Min", "Prod", "Sum", "SumSquare")
    },
    "cumulative_sum": parse(ROWS, "y = CumSum <reverse = 1> (x, one)", one=1),
    "top_k_9": parse(ROWS, "y, i = TopK <k = 3, axis = 1> (x)", 9, "float[] y, int64[] i"),
    "einsum_three": parse(ROWS + ", float[6, 6] m", 'y = Einsum <equation = "...i,ii,...j->j..."> (x, m, x)'),
    "einsum_broadcast": parse(ROWS + ", float[1, 6, w] m", 'y = Einsum <equation = "...ij, ...jk"> (x, m)'),
    "depth_to_space_9": parse(IMAGE, "y = DepthToSpace <blocksize = 2> (x)", 9),
    "batch_norm_9": parse(IMAGE, "y = BatchNormalization(x, g, b, m, v)", 9, g=GAIN, b=BIAS, m=-GAIN, v=1 + BIAS**2),
    "instance_norm": parse(IMAGE, "y = InstanceNormalization(x, g, b)", 9, g=GAIN, b=BIAS),
    "group_norm": parse(IMAGE, "y = GroupNormalization <num_groups = 2> (x, g, b)", 21, g=GAIN, b=BIAS),
    "layer_norm": parse(ROWS, "y, m, d = LayerNormalization(x, g)", 17, "float[] y, float[] m, float[] d", g=normal(6)),
    "rms_norm": parse(ROWS, "y = RMSNormalization(x, g)", 23, g=normal(6)),
    "lrn": parse(IMAGE, "y = LRN <size = 3, alpha = 0.5> (x)", 9),
    "lp_norm": parse(ROWS, "y = LpNormalization <axis = 1> (x)", 9),
    "attention": parse("float[n, 2, h, 4] x", "y = Attention <is_causal = 1> (x, x, x)", 23),
    "cross_entropy": parse(
        ROWS, "t = ArgMin <axis = 1, keepdims = 0> (x)  y = SoftmaxCrossEntropyLoss <ignore_index = 1> (x, t)"
    ),
    **{
        name: parse(ROWS, f"y = {name}(x)", 9)
        for name in ("Asinh", "Atan", "Cosh", "Elu", "Selu", "Shrink", "Sinh", "Softsign")
    },
    **{
        name: parse(ROWS, f"t = Tanh(x)  u = Mul(t, c)  y = {name}(u)", 9, c=0.9)
        for name in ("Acos", "Asin", "Atanh", "Tan")
    },
    "fmod": parse(ROWS, "y = Mod <fmod = 1> (x, d)", d=normal(6)),
    "lstm": recurrent("LSTM", 4, "clip = 1.5", "y, last, cell"),
    "gru": recurrent("GRU", 3, "linear_before_reset = 1"),
    "rnn": recurrent("RNN", 1, 'activations = ["LeakyRelu", "Tanh"], activation_alpha = [0.3]'),
    "scan_linear": parse(
        "float[h, n] x", *scan("g = Sigmoid(e)  d = Sub(s, e)  k = Mul(g, d)  t = Add(e, k)  o = Mul(t, s)"), zero=0
    ),
    "scan_backwards": parse(
        "float[h, n] x",
        *scan("k = Mul(s, e)  t = Sub(e, k)  o = Neg(s)", "scan_input_directions = [1], scan_output_axes = [1],"),
        zero=0,
    ),
    "scan_not_linear": parse(
        STEPS, *scan("k = Mul(s, e)  t = Tanh(k)  o = Add(t, start)", "scan_input_directions = [1],"), zero=0
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_values_match_the_runtime_for_each_size(name):
    module = sg.import_onnx(CASES[name])
    function = compiled(module)
    for sizes in BINDINGS:
        feed = feed_for(module.inputs, sizes)
        expected = on_runtime(CASES[name], feed)
        assert_same(function(**feed), expected)
        fixed = [sg.input(name, value.shape) for name, value in feed.items()]
        assert_same(sg.compile(fixed, outputs_of(module, *fixed), backend="numpy")(**feed), expected)


def test_cases_together_in_one_function(backend):
    names = ("conv_uneven_pads", "deconv_same", "max_pool_ceil", "resize_linear", "pad_reflect", "group_norm")
    x, feed = sg.input("x", ("n", 4, "h", "w")), {"x": normal(2, 4, 7, 6)}
    function = sg.compile([x], [sg.import_onnx(CASES[name])(x) for name in names], backend=backend)
    assert_same(function(**feed), [on_runtime(CASES[name], feed)[0] for name in names])


def in_float64(model):
    wide = onnx.ModelProto()
    wide.CopyFrom(model)
    for x in wide.graph.input:
        x.type.tensor_type.elem_type = onnx.TensorProto.DOUBLE
    for tensor in wide.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and tensor.name not in ("s", "factors"):
            tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor).astype("f8"), tensor.name))
    return wide


# The first two give float32 statistics whatever their input is, and the last has no slope.
@pytest.mark.parametrize("name", [name for name in CASES if name not in ("layer_norm", "rms_norm", "hardmax_11")])
def test_gradients_match_finite_differences(name):
    module = sg.import_onnx(in_float64(CASES[name]))
    floats = (y for y in outputs_of(module, *module.inputs) if y.dtype.kind == "f")
    loss = sum(F.sum(F.sin(y + 0.3)) for y in floats)
    feed, weights = feed_for(module.inputs, BINDINGS[0]), module.parameters()
    value = sg.compile(module.inputs, loss, backend="numpy")
    slopes = sg.compile(module.inputs, sg.grad(loss, [*module.inputs, *weights]), backend="numpy")(**feed)
    starts = [*feed.values(), *(weight.value for weight in weights)]
    directions = [normal(*start.shape, seed=9) for start in starts]

    def moved(distance):
        points = [start + distance * direction.astype("f8") for start, direction in zip(starts, directions)]
        for weight, point in zip(weights, points[len(feed) :]):
            weight.value = point
        return value(*points[: len(feed)])

    claimed = sum((slope * direction).sum() for slope, direction in zip(slopes, directions) if slope is not None)
    assert claimed == pytest.approx((moved(1e-7) - moved(-1e-7)) / 2e-7, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize(
    ("nodes", "x", "expected"),
    [
        ("y = Elu(x)", [200, 0, -200], [1, 1, 0]),
        ("y = Asinh(x)", [0, 1e30, -1e30], [1, 1e-30, 1e-30]),
        ("y = ReduceL2(x)", [0, 0, 0], [0, 0, 0]),
        ("y = ReduceProd(x)", [2, 0, 3], [0, 6, 0]),
        ("y = LogSoftmax(x)", [1, 1, -200], [-0.5, -0.5, 1]),
    ],
)
def test_gradients_at_awkward_points(nodes, x, expected):
    module = sg.import_onnx(parse("float[3] x", nodes))
    gradient = sg.compile(module.inputs, sg.grad(module(*module.inputs), module.inputs[0]), backend="numpy")
    np.testing.assert_allclose(gradient(np.array(x, np.float32)), expected, rtol=1e-5)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Attention(x, x, x, seen)",
        """t = Transpose <perm = [0, 1, 3, 2]> (x)  s = MatMul(x, t)  bias = Where(seen, zero, low)  b = Add(s, bias)
        p = Softmax(b)  bad = IsNaN(p)  q = Where(bad, zero, p)  y = MatMul(q, x)""",
    ],
)
def test_a_fully_masked_row_adds_nothing_to_the_gradient(nodes):
    seen = np.array([[True, False], [False, False]])
    module = sg.import_onnx(parse("float[1, 1, 2, 3] x", nodes, 23, seen=seen, zero=0.0, low=-np.inf))
    gradient = sg.compile(module.inputs, sg.grad(module(*module.inputs), module.inputs), backend="numpy")
    # The first row sees only itself, so it is its own value.
    assert_same(gradient(normal(1, 1, 2, 3)), [np.array([[[[1, 1, 1], [0, 0, 0]]]], "f4")])


def test_group_norm_18_has_one_scale_for_each_group():
    x, gain = normal(2, 4, 3), normal(2)
    model = parse("float[2, 4, 3] x", "y = GroupNormalization <num_groups = 2> (x, g, g)", 18, g=gain)
    groups = x.reshape(2, 2, 6)
    centred = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    assert_same(compiled(sg.import_onnx(model))(x), [((centred + 1) * gain[:, None]).reshape(x.shape)])


def test_integer_division_of_sizes_rounds_towards_zero():
    nodes = "h = Shape(x)  a = Sub(five, h)  q = Div(a, two)  n = Add(q, five)  y = Expand(one, n)"
    function = compiled(sg.import_onnx(parse("float[h] x", nodes, five=[5], two=[2], one=1.0)))
    assert [len(function(normal(size))[0]) for size in (2, 6, 8)] == [6, 5, 4]


@pytest.mark.parametrize(
    ("operator", "number", "expected"),
    [("BitwiseAnd", -4, [4, 12]), ("BitwiseOr", 2, [6, 15]), ("BitwiseXor", 5, [3, 8]), ("Pow", 2, [36, 169])],
)
def test_bits_and_powers_of_a_free_size_give_a_shape(operator, number, expected):
    nodes = f"h = Shape(x)  n = {operator}(h, number)  y = Expand(one, n)"
    function = compiled(sg.import_onnx(parse("float[h] x", nodes, number=[number], one=1.0)))
    assert [len(function(normal(size))[0]) for size in (6, 13)] == expected


def test_an_index_out_of_range_is_refused_when_it_runs(backend):
    function = compiled(sg.import_onnx(parse("int64[n] i", "y = Gather(table, i)", table=normal(3, 2))), backend)
    with pytest.raises(sg.BoundsError, match="index 3"):
        function([0, 3])


def test_what_needs_a_number_says_so_and_works_once_it_has_one():
    model = parse(
        "float[t, 1, 3] x, int64[1] shape",
        "h = RNN <hidden_size = 2> (x, w, r)  y = Reshape(h, shape)",
        w=normal(1, 2, 3),
        r=normal(1, 2, 2),
    )
    module, x = sg.import_onnx(model), sg.input("x", ("time", 1, 3))
    with pytest.raises(sg.ShapeError, match="Reshape node 'y'.*input 'shape'"):
        module(x, module.inputs[1])
    feed = {"x": normal(4, 1, 3), "shape": np.array([-1])}
    assert_same([sg.compile([x], module(x, [-1]), backend="numpy")(feed["x"])], on_runtime(model, feed))
