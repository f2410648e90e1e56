"""When a function is traced again, what its results hold, and for which sizes a trace serves."""

import collections
import dataclasses
import logging
import random
import threading
import time
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as T

import staticgraph as sg
from tests.torch_import.twins import Net, Program, agrees, mean_square, sgd

Output = collections.namedtuple("Output", "loss")


def functions_used(step, calls):
    return len({(step(*arguments), step.function)[1] for arguments in calls})


USES_OF_A_FLOAT = {
    "arithmetic": lambda x, k: (x * k + (1 - k) ** 2) / k - k % 0.3,
    "power": lambda x, k: x.abs() ** k + k**x,
    "alpha": lambda x, k: torch.add(x, x.exp(), alpha=k).addcmul(x, x, value=k),
    "bounds": lambda x, k: x.clamp(-k, k) + T.hardtanh(x, -k, k) + (x > k),
    "lerp": lambda x, k: x.lerp(x.exp(), k),
    "fill": lambda x, k: x.masked_fill(x > 0, k) + torch.full_like(x, k) + torch.where(x > 0, k, 0.5) + torch.tensor(k),
    "activations": lambda x, k: T.leaky_relu(x, k) + T.elu(x, k) + T.softplus(x, k),
    "in place": lambda x, k: x.clone().mul_(k).add_(x, alpha=1 - k),
    "for each": lambda x, k: torch._foreach_lerp([x], [x.exp()], k) + torch._foreach_mul([x], k),
    "batch norm": lambda x, k: T.batch_norm(x, mean := torch.zeros(4), torch.ones(4), None, None, True, k) + mean,
    "python": lambda x, k: x * max(k, 0.35) * np.pi * abs(k - 0.5),
}


@pytest.mark.parametrize("use", USES_OF_A_FLOAT)
def test_a_float_that_changes_becomes_an_input(use):
    step, x, functions = sg.compile_torch(USES_OF_A_FLOAT[use], backend="numpy"), torch.randn(5, 4), set()
    for k in (0.2, 0.3, 0.4, 0.7, 0.9):
        torch.testing.assert_close(step(x, k), USES_OF_A_FLOAT[use](x, k))
        functions.add(step.function)
    assert len(functions) == 2


def test_a_dropout_rate_that_changes_becomes_an_input():
    layer, functions = nn.Dropout(), set()
    step = sg.compile_torch(layer, backend="numpy")
    for layer.p in (0.1, 0.3, 0.6, 1.0, 0.0):
        y = step(torch.ones(20_000))
        assert (y == 0).float().mean() == pytest.approx(layer.p, abs=0.02)
        assert y.max() == pytest.approx(0 if layer.p == 1 else 1 / (1 - layer.p))
        functions.add(step.function)
    assert len(functions) == 2


def test_an_int_that_changes():
    def function(x, k):
        return x[k] * k, x[:k].sum(0)

    agrees(lambda: Program(function, [], lambda call: (torch.randn(9, 2), call + 2), calls=5))
    assert functions_used(sg.compile_torch(lambda x, k: x[k] * k), [(torch.ones(9), k) for k in range(2, 7)]) == 2


def test_an_attribute_with_the_name_of_a_changing_global_is_traced_once():
    model = nn.Linear(4, 4)
    step = sg.compile_torch(model, sgd(model), lambda model, x: Output(model(x).sum()).loss, backend="numpy")
    functions = set()
    for x in torch.randn(5, 3, 4):
        globals()["loss"] = step(x)
        functions.add(step.function)
    assert len(functions) == 1


def test_slices_of_a_data_set_are_traced_once():
    data, labels = torch.randn(40, 4), torch.randint(4, (40,))
    step = sg.compile_torch(nn.Linear(4, 4), None, lambda model, x, y: T.cross_entropy(model(x), y), backend="numpy")
    batches = [*zip(data.split(6), labels.split(6)), (data[:7].clone(), labels[:7].clone()), (data[1:5], labels[1:5])]
    assert functions_used(step, batches) == 1


def test_the_third_trace_says_what_changed():
    net = Net(lambda net, x: net.a(x) * len(net.phase), phase="a")
    step = sg.compile_torch(net, None, mean_square, backend="numpy")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for net.phase in ("a", "bb", "a"):
            step(torch.ones(5, 4))
    net.phase = "ccc"
    with pytest.warns(RuntimeWarning, match=r"third time.*model\.phase"):
        step(torch.ones(5, 4))


def test_results_hold_values():
    @dataclasses.dataclass
    class Result:
        scores: torch.Tensor

    def loss_fn(model, x):
        return model(x).sum(), x.size(0), {"top": x.max().item()}, Result(model(x))

    model = Net()
    step = sg.compile_torch(model, None, loss_fn, backend="numpy")
    for size in (8, 3):
        x = torch.randn(size, 4)
        _, count, notes, result = step(x)
        assert (count, notes) == (size, {"top": x.max().item()}) and type(count) is int
        assert type(result.scores) is torch.Tensor
        torch.testing.assert_close(result.scores, model(x))


def test_a_batch_may_be_any_mapping():
    step = sg.compile_torch(nn.Linear(4, 2), None, lambda model, batch: model(**batch), backend="numpy")
    assert functions_used(step, [(collections.UserDict(input=torch.ones(size, 4)),) for size in (3, 5)]) == 1


def test_print_prints_in_each_call(capsys):
    step = sg.compile_torch(lambda x: print("sum", x.sum()), backend="numpy")
    step(torch.ones(2))
    step(torch.ones(3))
    assert capsys.readouterr().out == "sum tensor(2.)\nsum tensor(3.)\n"


def test_a_logger_logs_in_each_call(caplog):
    logger = logging.getLogger("user")
    step = sg.compile_torch(lambda x: logger.warning("sum %s", x.sum().item()), backend="numpy")
    step(torch.ones(2))
    step(torch.ones(3))
    assert [record.getMessage() for record in caplog.records if record.name == "user"] == ["sum 2.0", "sum 3.0"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.squeeze(),
        lambda x: x.squeeze(0).shape,
        lambda x: x[:2] + x[-3:].sum(),
        lambda x: x[1:].sum(0) + x[::2].sum(0),
        lambda x: x.t().reshape(-1).mul_(2).sum() + x,
        lambda x: (x.t().contiguous().add_(1), x),
        lambda x: len(x.chunk(2)),
        lambda x: x + x.new_ones(3, 1) if len(x) in (1, 3) else x,
    ],
)
def test_a_batch_of_one_after_larger_ones(function):
    agrees(lambda: Program(function, [], lambda call: (torch.randn([4, 1, 3, 1, 2][call], 3),), calls=5))


def test_one_compiled_function_calls_another():
    inner = sg.compile_torch(torch.sin)
    torch.testing.assert_close(sg.compile_torch(lambda x: inner(x) * 2)(torch.ones(2)), 2 * torch.ones(2).sin())


def test_pytorchs_generator_repeats_and_resumes_dropout():
    step = sg.compile_torch(nn.Dropout(0.5), None, lambda model, x: (model(x), model(x)), backend="numpy")
    torch.manual_seed(3)
    (first, beside), state, (second, _) = step(torch.ones(200)), torch.get_rng_state(), step(torch.ones(200))
    assert not torch.equal(first, second) and not torch.equal(first, beside)
    torch.set_rng_state(state)
    assert torch.equal(step(torch.ones(200))[0], second)
    torch.manual_seed(3)
    assert torch.equal(step(torch.ones(200))[0], first)


def test_a_seed_inside_the_function_is_refused():
    def function(x):
        torch.manual_seed(5)
        return x + torch.rand(2)

    with pytest.raises(sg.ArgumentError, match="test_tracing.py"):
        sg.compile_torch(function)(torch.ones(2))


def test_other_threads_go_on_as_before_during_a_trace(monkeypatch):
    monkeypatch.setattr(
        torch.distributions.Distribution, "_validate_args", True
    )  # torch.compile turns it off for good.
    done, errors = threading.Event(), []

    def prefetch():
        while not done.is_set():
            random.random()
            try:
                torch.distributions.Normal(0.0, -1.0)
            except ValueError as error:
                errors.append(error)
            else:
                errors.append(None)
            time.sleep(0.001)

    (thread := threading.Thread(target=prefetch)).start()
    try:
        sg.compile_torch(nn.Linear(4, 4), None, mean_square, backend="numpy")(torch.ones(5, 4))
    finally:
        done.set()
        thread.join()
    assert errors and all(errors)


def recent(net, x):
    return (x[:, -5:] if x.shape[1] > 5 else x).sum(1)


def of_one(net, x):
    return x.sum(1) * (7 if x.shape[1] == 1 else 1)


@pytest.mark.parametrize(("formula", "length"), [(recent, 8), (of_one, 1)])
@pytest.mark.parametrize("entry", ["from_torch", "step.function"])
def test_sizes_for_which_a_trace_does_not_hold_are_refused(entry, formula, length, tmp_path):
    if entry == "from_torch":
        body = sg.from_torch(Net(formula), torch.ones(2, 4, 1), dynamic_shapes=({1: torch.export.Dim("time")},))
        function = sg.compile(body.inputs, body(*body.inputs), backend="numpy")
    else:
        (step := sg.compile_torch(Net(formula), backend="numpy"))(torch.ones(2, 4, 1))
        function = step.function
    function.save(tmp_path / "saved")
    for own in (function, sg.load(tmp_path / "saved")):
        result = own(np.ones((2, 3, 1), "f4"))
        assert (result if entry == "from_torch" else result[0][0]).tolist() == [[3], [3]]
        with pytest.raises(sg.ShapeError, match="was traced for"):
            own(np.ones((2, length, 1), "f4"))


def test_a_free_batch_may_be_one_or_large():
    attention = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    net = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Flatten(2), attention).eval()
    body = sg.from_torch(net, torch.ones(4, 2, 3, 3), dynamic_shapes=({0: torch.export.Dim("n")},))
    for x in (torch.randn(1, 2, 3, 3), torch.randn(20, 2, 3, 3)):
        np.testing.assert_allclose(sg.compile(body.inputs, body(*body.inputs))(x), net(x).detach(), atol=1e-5)


def test_an_imported_module_carries_a_buffer_that_it_assigns():
    def forward(net, x):
        net.total = net.total + x.detach()
        net.shown = x  # Nothing reads it.
        return net.total * 2

    net = Net(forward, total=nn.Buffer(torch.zeros(2)))
    body = sg.from_torch(net, torch.ones(2))
    function = sg.compile(body.inputs, body(*body.inputs), backend="numpy")
    assert [function([1, 2]).tolist() for _ in range(2)] == [[2, 4], [4, 8]]
    assert net.total.tolist() == [0, 0] and not hasattr(net, "shown")


def counts(net, x):
    net.calls += 1
    return x * net.calls


def carries(net, x):
    net.h = (x + net.h).detach()
    return x * net.h


def collects(net, x):
    net.seen["last"] = x.detach() + net.seen["last"]
    return x


@pytest.mark.parametrize(("formula", "name"), [(counts, "calls"), (carries, "h"), (collects, "seen")])
def test_an_imported_module_that_carries_python_values_is_refused(formula, name):
    with pytest.raises(sg.ArgumentError, match=rf"reads .*\.{name}.* and then changes it"):
        sg.from_torch(Net(formula, calls=0, h=torch.zeros(2), seen={"last": 0}), torch.ones(2))
