import numpy as np
import pytest
from numpy.testing import assert_array_equal

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim
from tests.runtime.models import training


def names_of(outputs, inputs=(), updates=None):
    state = sg.compile(inputs, outputs, updates=updates, backend="numpy").state
    return {variable: name for name, variable in state.items()}


def test_state_is_named_by_its_path():
    weights = ["0.W", "0.b", "1.gamma", "1.beta", "4.W", "4.b"]
    slots = [f"{name}.adam.{slot}" for name in weights for slot in "mv"]
    for _ in range(2):
        assert set(training("numpy")[0].state) == {
            *weights,
            *slots,
            "1.avg_mean",
            "1.avg_var",
            "adam.lr",
            "adam.t",
            "random",
        }


def test_names_follow_the_graph_and_not_the_order_of_creation():
    for order in (1, -1):
        first, second = [nn.Sequential(nn.Linear(2, 2)) for _ in range(2)][::order]
        gain, shift = [sg.parameter(np.ones(2, "f4")) for _ in range(2)][::order]
        x = sg.input("x", (1, 2))
        loss = F.sum(second(first(x)) * gain + shift)
        opt = optim.SGD([shift, gain, second[0].W, first[0].W][::order], 0.1, momentum=0.9)
        names = names_of(loss, [x], opt.minimize(loss))
        assert [names[v] for v in (first[0].W, second[0].W, gain, shift)] == [
            "0.W",
            "0.W_1",
            "parameter",
            "parameter_1",
        ]
        assert names[opt.slot(second[0].W, "v")] == "0.W_1.sgd.v"


def test_name_from_the_user_wins_and_may_not_clash():
    layer, x, own = nn.Linear(2, 2), sg.input("x", (1, 2)), sg.state(np.ones(2, "f4"), "W")
    names = names_of(layer(x) + own, [x])
    assert (names[own], names[layer.W]) == ("W", "W_1")
    with pytest.raises(sg.Error, match="two parameters or states are named 'W'"):
        names_of([own, sg.parameter([1.0], "W")])


def test_any_string_names_an_input_or_a_size(backend):
    names = ["self", "", "args", '*/ \n#error "', "\udc80", "backend"]
    inputs = [sg.input(name, (name or "n",)) for name in names]
    function = sg.compile(inputs, {name: F.sum(x) for name, x in zip(names, inputs)}, backend=backend)
    assert function(**{name: np.ones(k) for k, name in enumerate(names, 1)}) == dict(zip(names, range(1, 7)))
    assert function.plan(**{name or "n": 2 for name in names}).peak_bytes > 0


def test_names_are_only_labels(backend):
    """Any text can name an input or a parameter, and names that look alike stay distinct."""
    names = ["in:0", "in_0", "in/0", "a */ b", 'say "x"', "double", "größe", "end\\"]
    inputs = [sg.input(name, (3,)) for name in names]
    total = sg.parameter(np.full(3, 0.5, np.float32), name="w */\n#error")
    for k, x in enumerate(inputs):
        total = total + x * 2**k
    f = sg.compile(inputs, total, backend=backend)
    got = f(**{name: np.full(3, k, np.float32) for k, name in enumerate(names)})
    assert_array_equal(got, np.full(3, 0.5 + sum(k * 2**k for k in range(8))))
