"""Memory that a step shares with PyTorch, and tensors that share memory with each other."""

import contextlib
import copy
import gc
import os
import signal
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import staticgraph as sg
from staticgraph.backends.native.executable import NativeExecutable
from tests.torch_import.twins import Fit, Net, Program, agrees, descend, mean_square, sgd, trains_as_eager


def test_a_teacher_whose_weights_get_new_data(form):
    def make():
        student, teacher = nn.Linear(4, 3), nn.Linear(4, 3).requires_grad_(False)

        def follow(call):
            for slow, fast in zip(teacher.parameters(), student.parameters()):
                slow.data = 0.5 * slow.data + 0.5 * fast.data

        return Fit(student, lambda model, x: (model(x) - teacher(x)).square().mean(), between=follow, held=teacher)

    trains_as_eager(make, form)


def test_two_trained_weights_in_one_memory_are_refused(form):
    def make():
        net = Net()
        net.b.weight = nn.Parameter(net.a.weight.t())
        return Fit(net)

    with pytest.raises(sg.ArgumentError, match=r"weight and \S*weight share memory"):
        trains_as_eager(make, form)


@pytest.mark.parametrize("as_argument", [True, False])
def test_a_large_view_of_a_trained_weight_is_read_before_the_step(as_argument):
    def make():
        net = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256))
        optimizer, view = sgd(net), net[1].weight.detach()

        def step(x, fixed=view):
            return descend(optimizer, net[1](torch.tanh(net[0](x) @ fixed)).square().mean())

        return Program(step, [net], lambda call: (torch.randn(8, 256), view)[: 1 + as_argument])

    agrees(make, "native")


def test_a_view_of_a_trained_weight_that_is_read_after_the_step_is_refused():
    net = nn.Linear(4, 4)
    optimizer = sgd(net)
    step = sg.compile_torch(lambda x, view: (descend(optimizer, mean_square(net, x)), view.sum()))
    step(torch.ones(2, 4), torch.ones(4))
    with pytest.raises(sg.ArgumentError, match="share memory"):
        step(torch.ones(2, 4), net.bias.detach())


def test_one_tensor_as_two_arguments_of_which_one_is_changed(form):
    def loss(model, x, target):
        return (model(x.mul_(0.5).relu_()) - target).square().mean()

    def draw(call):
        return (torch.randn(5, 4),) * 2 if call != 1 else (torch.randn(5, 4), torch.randn(5, 4))

    trains_as_eager(lambda: Fit(nn.Linear(4, 4), loss, draw=draw), form)


def test_overlapping_arguments_of_which_one_is_changed_are_refused():
    step, series = sg.compile_torch(lambda a, b: a.mul_(2) + b, backend="numpy"), torch.ones(9)
    step(series[:3], series[3:6])
    with pytest.raises(sg.ArgumentError, match="share memory"):
        step(series[:3], series[2:5])
    assert series.tolist() == [2] * 3 + [1] * 6


def test_results_share_memory_as_in_pytorch():
    def function(x, weight=torch.zeros(3)):  # noqa: B008
        y = (x + 1).t()
        return x[1:, 0], weight.detach(), y, y[1]

    x = torch.zeros(2, 3)
    of_input, of_weight, whole, row = sg.compile_torch(function, backend="numpy")(x)
    for result in (of_input, of_weight, row):
        result += 5
    assert x.tolist() == [[0, 0, 0], [5, 0, 0]] and function.__defaults__[0].tolist() == [5, 5, 5]
    assert whole.tolist() == [[1, 1], [6, 6], [1, 1]] and whole.stride() == (1, 3)


def test_autograd_notices_that_a_step_has_changed_a_saved_weight():
    model, z = nn.Linear(4, 4), torch.ones(5, 4, requires_grad=True)
    step = sg.compile_torch(model, torch.optim.Adam(model.parameters(), 0.5), mean_square, backend="numpy")
    pending = model(z).sum()
    step(torch.ones(5, 4))
    with pytest.raises(RuntimeError, match="inplace operation"):
        pending.backward()


@pytest.fixture
def setups(monkeypatch):
    """The executables that have run a kernel of their setup."""
    found, run = set(), NativeExecutable.run_kernels

    def watched(own, first, end):
        found.update([own] * (first < min(end, own.program.setup)))
        run(own, first, end)

    monkeypatch.setattr(NativeExecutable, "run_kernels", watched)
    return found


def test_frozen_weights_are_packed_again_only_after_a_write(setups):
    model, x = nn.Linear(300, 200).requires_grad_(False), torch.randn(64, 300)
    first, second = (sg.compile_torch(model, backend="native") for _ in range(2))
    change = sg.compile_torch(lambda: model.weight.add_(0.1).sum(), backend="numpy")
    lent = []
    first(x)
    second(x)
    writes = [
        lambda: model.weight.mul_(2),
        lambda: model.weight.data[3].zero_(),
        change,
        change,
        lambda: lent.append(model.weight.numpy()),
        lambda: np.random.default_rng(0).shuffle(lent[0]),
    ]
    for write in writes:
        write()
        for step, packs in zip((first, second, first, second), (1, 1, 0, 0)):
            setups.clear()
            torch.testing.assert_close(step(x), model(x), rtol=1e-4, atol=1e-4)
            assert len(setups) == packs


def test_a_new_rate_packs_no_frozen_weight_again(setups):
    net = nn.Sequential(nn.Linear(300, 200), nn.Linear(200, 2))
    optimizer = torch.optim.Adam(net[1].parameters())
    step = sg.compile_torch(net, optimizer, mean_square, backend="native")
    for packs in (1, 0, 0):
        setups.clear()
        step(torch.randn(64, 300))
        optimizer.param_groups[0]["lr"] /= 2
        assert len(setups) == packs


def test_a_function_whose_memory_pytorch_has_moved_refuses_to_run(tmp_path):
    model, x = nn.Linear(3000, 300), torch.ones(2, 3000)
    step = sg.compile_torch(model, None, lambda model, x: model(x))
    step(x)
    function = step.function
    model.share_memory()
    for use in (lambda: function(x), lambda: sg.export_onnx(function, tmp_path / "model.onnx")):
        with pytest.raises(sg.ArgumentError, match="has moved"):
            use()
    torch.testing.assert_close(step(x), model(x))


def test_an_interrupted_step_is_counted_if_it_was_applied(request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def loss_fn(model, x):
        model.applied += 1
        return mean_square(model, x)

    model, x = nn.Linear(512, 512), torch.randn(2048, 512)
    model.register_buffer("applied", torch.zeros(()))
    optimizer = torch.optim.Adam(model.parameters())
    step = sg.compile_torch(model, optimizer, loss_fn)
    step(x)
    for _ in range(5):
        with contextlib.suppress(KeyboardInterrupt):
            threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
            while True:
                step(x)
    assert optimizer.state[model.weight]["step"] == model.applied


def test_a_call_does_not_look_at_the_data_of_its_trainer():
    class Trainer:
        def loss_fn(self, model, x):
            return mean_square(model, x)

    trainer, model, x = Trainer(), nn.Linear(4, 3), torch.randn(5, 4)
    trainer.images, trainer.names = np.zeros((10_000, 784), "float32"), list(range(200_000))
    step = sg.compile_torch(model, sgd(model), trainer.loss_fn)
    step(x)
    tracemalloc.start()
    try:
        step(x)
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()


def test_each_object_has_its_own_compiled_method_which_goes_with_it():
    class Agent:
        def __init__(self):
            self.net = nn.Linear(4, 4)
            self.optimizer = sgd(self.net)

        @sg.compile_torch(backend="numpy")
        def learn(self, x):
            return descend(self.optimizer, mean_square(self.net, x))

    agents, x = [Agent() for _ in range(2)], torch.randn(5, 4)
    twins = copy.deepcopy(agents)
    for place in (0, 1, 0):
        torch.testing.assert_close(agents[place].learn(x), Agent.learn.__wrapped__(twins[place], x))
    assert agents[0].learn.function is not agents[1].learn.function
    gone = weakref.ref(agents[1].net.weight)
    del agents[1]
    for _ in range(3):
        gc.collect()
    assert gone() is None


def test_a_step_keeps_no_batch():
    step, x = sg.compile_torch(model := nn.Linear(4, 3), sgd(model), mean_square, backend="numpy"), torch.ones(5, 4)
    step(x)
    gone = weakref.ref(x)
    del x
    gc.collect()
    assert gone() is None


def test_new_data_keeps_its_strides_and_its_offset():
    def make():
        weight = torch.nn.Parameter(torch.zeros(3, 3))

        def step(x, y):
            weight.data = x[2:5, 1:].T
            return weight.detach()[1:], x * 2

        return Program(step, [weight])

    agrees(make)
