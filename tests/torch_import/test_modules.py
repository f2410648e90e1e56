"""``sg.from_torch``: values and gradients against PyTorch's."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper

import staticgraph as sg
import staticgraph.functions as F
from tests.test_docs import PYTORCH_PAGES, blocks
from tests.torch_import.samples import Formula, assert_agrees

nn, T = torch.nn, torch.nn.functional
IDS = torch.tensor([[2, 0, 2], [1, 3, 0]])


def written_in_place(x):
    y = x.clone()
    y[:, 1] *= 3
    y[..., ::2, -1] = x[..., ::2, 0]
    y[0, IDS[1, :2]] += 1
    return [y.relu_()]


FAMILIES = {
    "ties": lambda x: [
        (r := x - x.detach() + x.round().detach()).amax(1),
        r.max(2)[0],
        r.maximum(r.flip(0)),
        T.hardtanh(r),
        r.clamp(0, 1),
    ],
    "promotion": lambda x: [
        IDS / 2,
        IDS * 0.5,
        (x > 0) + IDS[0, 0],
        x.float() + x,
        (IDS - 2) // 2,
        -IDS % 3,
        IDS.cumsum(1),
        (x > 0).sum(),
    ],
    "activations": lambda x: [f(x * 3) for f in (T.gelu, T.silu, T.mish, T.elu, T.hardswish, T.softplus, T.logsigmoid)],
    "in place": written_in_place,
    "indices": lambda x: [
        x[:, IDS],
        x[0, 0].gather(1, IDS),
        x[0, 0].scatter_add(0, IDS, x[1, 1, :2, :3]),
        x.sort(2)[0],
        x.topk(2)[0],
        x.unfold(2, 3, 2),
    ],
    "scatter reductions": lambda x: [
        table.scatter_reduce(1, index, values, how, include_self=with_old)
        for table, values in [(x[0, 0], x[1, 0]), (x[0, 0].round(), x[1, 0].round() + x[1, 0] - x[1, 0].detach())]
        for index in (IDS[:, [0, 1, 2, 0, 1, 1]].repeat(3, 1)[:5], IDS.flatten().expand(5, 6))
        for how in ("amax", "amin", "mean", "prod")
        for with_old in (False, True)
    ],
    "bags": lambda x: (
        [
            T.embedding_bag(IDS.flatten(), x[0, 0], IDS.new_tensor([0, 2, 2, 5]), mode=mode, **options)
            for mode in ("sum", "mean", "max")
            for options in ({}, {"include_last_offset": False, "padding_idx": 2})
        ]
        + [T.embedding_bag(IDS, x[0, 0], mode="sum", per_sample_weights=x[1, 0, :2, :3])]
    ),
    "bits": lambda x: [
        result
        for n in [(x * 1e17).long(), (x * 1e8).int(), (x * 30).to(torch.int8), (x.abs() * 60).to(torch.uint8)]
        for result in (n & n.flip(0), n | 5, n ^ n.flip(1), ~n, n << 3, n >> 2, n >> (n.flip(2) & 7), 1 << (n & 3))
    ],
    "pooling": lambda x: [
        *(T.max_pool2d(x, 2, 2, 1, dilation, ceil_mode=True) for dilation in (1, 2)),
        *T.max_pool2d(x, 3, 2, 1, return_indices=True),
        *(T.avg_pool2d(x, 3, 2, 1, ceil, padded) for ceil in (False, True) for padded in (False, True)),
        T.adaptive_avg_pool2d(x, (2, 4)),
        *T.adaptive_max_pool2d(x, (2, 4), return_indices=True),
    ],
    "resampling": lambda x: [
        *(T.interpolate(x, scale_factor=1.7, mode=mode) for mode in ("nearest", "bilinear", "bicubic")),
        T.pad(x, (2, -1, 1, 0), "reflect"),
        T.conv_transpose2d(x, x.reshape(4, 2, 5, 6), None, 2, 1, 1),
        T.conv2d(x, x[:, :2, :3, :2], padding="same", groups=2),
    ],
    "norms": lambda x: [
        T.layer_norm(x, (5, 6), x[0, 0]),
        T.group_norm(x, 2),
        T.instance_norm(x),
        T.rms_norm(x, (6,)),
        x.std(1),
        T.normalize(x),
    ],
    "losses": lambda x: [
        T.cross_entropy(x[:, :, 0, :3], IDS, x[0, :, 0, 0].detach().exp(), ignore_index=2, label_smoothing=0.1),
        T.nll_loss(x[:, :, 0, :3], IDS, reduction="sum"),
        T.binary_cross_entropy_with_logits(x[0], x[1].sigmoid(), pos_weight=x[0, 0, 0].detach().exp()),
        T.binary_cross_entropy(x[0].sigmoid(), x[1].sigmoid()),
        T.smooth_l1_loss(x[0], x[1]),
    ],
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("family", FAMILIES)
def test_operators(family):
    torch.manual_seed(0)
    assert_agrees(FAMILIES[family], torch.randn(2, 4, 5, 6, dtype=torch.float64), ("numpy", "native"))


def test_names_ties_modes_and_free_sizes():
    net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3, bias=False)).eval()
    net[2].weight, x = net[0].weight, torch.randn(7, 3)
    net[0].bias.requires_grad_(False)
    model = sg.from_torch(net, (x[:2],), dynamic_shapes={"input": {0: torch.export.Dim("rows")}})
    assert [name for name, _ in model.named_parameters()] == ["0.weight", "1.weight", "1.bias"]
    assert model.inputs[0].shape == ("rows", 3) and not net.training
    for mode in (True, False):
        got = sg.compile(model.inputs, model(*model.inputs, train=mode))(x)
        np.testing.assert_allclose(got, net.train(mode)(x).detach(), atol=1e-5)
    for name, value in model.state_dict().items():
        np.testing.assert_allclose(value, net.state_dict()[name], atol=1e-6)
    with pytest.raises(sg.ShapeError, match="dynamic_shapes"):
        model(sg.input("x", (2, 4)))


def test_dilated_max_pooling_plans_what_onnxs_does(tmp_path):
    shape = (8, 16, 32, 32)
    x, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, size)
        for name, size in (("x", shape), ("y", "nchw"))
    )
    node = helper.make_node("MaxPool", ["x"], ["y"], kernel_shape=[3, 3], dilations=[2, 2], pads=[1] * 4)
    onnx.save(helper.make_model(helper.make_graph([node], "pool", [x], [y])), tmp_path / "pool.onnx")
    models = sg.import_onnx(tmp_path / "pool.onnx"), sg.from_torch(torch.nn.MaxPool2d(3, 1, 1, 2), torch.ones(shape))
    theirs, ours = (sg.compile(m.inputs, sg.grad(m(*m.inputs), m.inputs)).plan().peak_bytes for m in models)
    assert ours == theirs


def test_a_second_derivative():
    model = sg.from_torch(Formula(lambda x: (x**3).sum()), torch.ones(2))
    (x,) = model.inputs
    assert sg.compile([x], sg.grad(F.sum(sg.grad(model(x), x)), x))([1, 2]).tolist() == [6, 12]


def test_samples_follow_their_distributions():
    def draw(p):
        normal = torch.normal(p, 2 * p)
        return (
            normal,
            torch.distributions.Categorical(p).sample(),
            torch.multinomial(p, 2),
            torch.multinomial(p, 3, True),
        )

    sg.seed(0)
    shares = np.array([0.5, 0.0, 0.3, 0.2], "f4")
    model = sg.from_torch(Formula(draw), torch.ones(20_000, 4))
    (p,) = model.inputs
    normal, one, apart, repeated = sg.compile([p], model(p))(np.tile(shares, (20_000, 1)))
    np.testing.assert_allclose([normal.mean(0), normal.std(0) / 2], [shares, shares], atol=0.03)
    for drawn in (one, apart[:, 0], *repeated.T):
        np.testing.assert_allclose(np.bincount(drawn) / len(drawn), shares, atol=0.015)
    assert (apart[:, 0] != apart[:, 1]).all() and (apart != 1).all() and (repeated[:, 0] == repeated[:, 1]).any()
    assert sg.grad(F.sum(model(p)[0]), [p]) == [None]


def test_the_manual_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for page in PYTORCH_PAGES:
        for block in blocks(page, "py"):
            exec(compile(block, str(page), "exec"), namespace)
    assert isinstance(namespace["body"], sg.nn.Module)
