"""A remembered result lies as that of real tensors does."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, optimization_hint

from staticgraph.importers.torch.capture.hooks import keeping_layers_whole

CALLS = [
    lambda x: x.transpose(0, 2),
    lambda x: x[1:, :, ::2],
    lambda x: x.reshape(-1, x.shape[-1]),
    lambda x: x[:, None].expand(-1, 3, -1, -1),
    lambda x: x.unbind(1)[2],
    lambda x: x.view(torch.int32) if x.is_floating_point() else x,
    lambda x: x.contiguous(),
    lambda x: x.detach(),
    lambda x: x + 1,
    lambda x: x + 1.0,
    lambda x: (x > 0) + True,
    lambda x: (x > 0) + 1,
    lambda x: x.sum(1),
    lambda x: x.sum(1, True, dtype=torch.float64),
    lambda x: x @ x.mT,
    lambda x: torch.cat([x, x], 1),
]


def facts(y, x):
    sizes = [optimization_hint(size) for size in (*y.shape, *y.stride(), y.storage_offset())]
    return sizes, y.dtype, y.untyped_storage() is x.untyped_storage()


@pytest.mark.parametrize("call", CALLS)
def test_each_layout_and_dtype_has_its_own_result(call):
    base = torch.zeros(4, 5, 6)
    reals = [base, base.int(), base.mT.contiguous().mT, torch.zeros(7, 5, 6)[3:], torch.zeros(9, 3, 8)]
    mode = FakeTensorMode(shape_env=ShapeEnv())
    fakes = [mode.from_tensor(x, static_shapes=False) for x in reals]
    with keeping_layers_whole(), mode:
        rounds = [[call(x) for x in fakes] for _ in range(2)]
    assert mode.staticgraph_memo
    for real, fake, first, second in zip(reals, fakes, *rounds):
        assert facts(second, fake) == facts(first, fake) == facts(call(real), real)
        assert facts(first, fake)[2] or first.untyped_storage() is not second.untyped_storage()
