"""What somebody who knows PyTorch writes first."""

import inspect
import re

import pytest

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim, spellings

X, LAYER = sg.input("x", ("batch", 3, 4, 4)), nn.Linear(3, 2)
OPTIMIZER = optim.SGD(LAYER.parameters())


@pytest.mark.parametrize(
    ("holder", "theirs", "ours"),
    [
        (nn, "Conv2d", "nn.Convolution2D"),
        (F, "cross_entropy", "F.softmax_cross_entropy"),
        (optim, "AdaGrad", "Adagrad"),
        (sg, "zeros", "F.zeros"),
        (X, "unsqueeze", "F.expand_dims"),
        (X == X, "float", "astype"),
        (LAYER.W, "data", ".value"),
        (LAYER, "eval", "train=True"),
        (OPTIMIZER, "zero_grad", "anew"),
    ],
)
def test_a_name_is_missing_and_says_what_to_use(holder, theirs, ours):
    with pytest.raises(AttributeError, match=ours):
        getattr(holder, theirs)
    assert theirs not in dir(holder)
    assert not hasattr(holder, "nothing_of_the_kind")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: nn.Convolution2D(3, 8, 3, padding=1), "Convolution2D: .*'padding'; use pad="),
        (lambda: nn.Convolution1D(3, 8, kernel_size=3), "Convolution1D: .*use ksize="),
        (lambda: nn.Dense(3, 8, bias=False), "Dense: .*use nobias=True"),
        (lambda: nn.LSTM(3, 8, batch_first=True), "leave it out"),
        (lambda: optim.Adam(LAYER.parameters(), fused=True), "leave it out"),
        (lambda: F.linear(X, LAYER.W, bias=None), "use b="),
        (lambda: F.softmax(X, dim=1), "softmax: .*use axis="),
        (lambda: F.transpose(X, dims=(0, 1, 3, 2)), "use axes="),
        (lambda: X.sum(1, keepdim=True), "sum: .*use keepdims="),
        (lambda: F.relu(X, dim=1), "'dim'$"),  # It has no axis either.
        (lambda: F.forget(lambda x: (lambda axis: x)(dim=1), X), "'dim'$"),
    ],
)
def test_a_keyword_is_refused_with_ours(call, words):
    with pytest.raises(TypeError, match=words):
        call()


def test_other_habits():
    with pytest.raises(AttributeError, match="freeze"):
        LAYER.W.requires_grad = False
    with pytest.raises(sg.ShapeError, match="F.swapaxes"):
        X.transpose(1, 2)


def test_a_model_may_use_the_names_itself():
    class Own(nn.Module):
        def __init__(self):
            self.children = [LAYER]

        def eval(self):
            return "own"

    assert (Own().eval(), list(Own().state_dict())) == ("own", ["children.0.W", "children.0.b"])
    assert {"children", "eval"} <= set(dir(Own()))


def test_a_function_is_found_by_its_own_name():
    """That is how multiprocessing sends one."""
    assert inspect.getmodule(F.relu).relu is F.relu
    assert F.pow is F.power


def test_each_advice_names_something():
    holders = {"sg": sg, "nn": nn, "F": F, "optim": optim, "x": X, "model": LAYER, "optimizer": OPTIMIZER}
    holders["function"] = sg.Function
    tables = [value for name, value in vars(spellings).items() if name.isupper() and isinstance(value, dict)]
    for holder, name in re.findall(rf"\b({'|'.join(holders)})\.(\w+)", str([[*table.values()] for table in tables])):
        assert hasattr(holders[holder], name)
    public = [getattr(module, name) for module in (F, nn, optim) for name in module.__all__]
    taken = {name for item in filter(callable, public) for name in inspect.signature(item).parameters}
    assert {ours.partition("=")[0] for row in spellings.KEYWORDS.values() for ours in row} <= taken
