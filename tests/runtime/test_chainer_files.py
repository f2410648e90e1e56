"""Files that Chainer wrote (files/chainer/write.py), against the outputs that it computed."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn
from staticgraph.nn import Sequential
from tests.operators.checks import normal

FILES = Path(__file__).parent / "files" / "chainer"


class InTurn(nn.Module):
    def __init__(self, links):
        self.links = links

    def forward(self, h):
        for link in self.links:
            h = F.tanh(link(h))
        return h


class Tied(nn.Module):
    def __init__(self):
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
        self.second.W = self.first.W

    def forward(self, h):
        return self.second(F.tanh(self.first(h)))


def dense(*sizes):
    return [layer for size in sizes for layer in (nn.Linear(size), F.tanh)]


def mixed():
    return Sequential(*(layer for _ in range(3) for layer in (Sequential(*dense(3, 3, 3)), F.tanh)))


def assert_computes(model, name):
    x = sg.input("x", (4, 3))
    with np.load(FILES / "outputs.npz") as outputs:
        np.testing.assert_allclose(sg.compile([x], model(x), backend="numpy")(outputs["x"]), outputs[name], atol=1e-5)


MODELS = {
    "five": lambda: Sequential(*dense(4, 5, 6, 7, 2)),
    "function_first": lambda: Sequential(F.tanh, *dense(4, 5, 6, 7, 2)),
    "weightless_link": lambda: Sequential(nn.Linear(4), Sequential(F.tanh, nn.Dropout()), *dense(5, 2)),
    "nested": lambda: Sequential(
        nn.Linear(4), nn.BatchNormalization(), Sequential(*dense(5, 6, 7)), nn.Dropout(), nn.Linear(2)
    ),
    "edited": lambda: Sequential(*dense(4, 5, 6, 2)),
    "tied": Tied,
    "shared": lambda: Sequential(*[Sequential(*dense(3))] * 3),
    "updater": lambda: Sequential(*dense(4, 5, 2)),
    "trainer": lambda: Sequential(*dense(4, 5, 2)),
}


@pytest.mark.parametrize("sized", [False, True], ids=["sizes from the file", "called before"])
@pytest.mark.parametrize("name", MODELS)
def test_shapes_settle_the_order(name, sized):
    model = MODELS[name]()
    if sized:
        model(sg.input("x", (4, 3)))
    model.load(FILES / f"{name}.npz")
    assert_computes(model, name)


@pytest.mark.parametrize(
    ("name", "make", "saved_as"),
    [
        ("square", lambda: Sequential(*dense(3, 3, 3, 3)), "Sequential"),
        ("chain_list", lambda: Sequential(*dense(3, 3, 3)), "ChainList"),
        ("mixed", mixed, {"": "ChainList", "0": "Sequential", "2": "Sequential", "4": "Sequential"}),
    ],
)
def test_equal_shapes_need_the_option(name, make, saved_as):
    model = make()
    with pytest.raises(sg.FormatError, match="saved_as='Sequential'"):
        model.load(FILES / f"{name}.npz")
    assert not model.named_variables()
    model.load(FILES / f"{name}.npz", saved_as=saved_as)
    assert_computes(model, name)


@pytest.mark.parametrize("sized", [False, True], ids=["sizes from the file", "called before"])
@pytest.mark.parametrize("saved_as", [[0, 2, 3, 1], {"": (0, 2, 3, 1)}])
def test_an_edited_sequential_with_equal_shapes_needs_its_numbers(sized, saved_as):
    """The shapes also fit the order of a Sequential that was not edited, and no ChainList."""
    model = Sequential(*dense(3, 3, 3, 2))
    if sized:
        model(sg.input("x", (4, 3)))
    with pytest.raises(sg.FormatError, match="the model in several orders.*edited"):
        model.load(FILES / "edited_square.npz")
    with pytest.raises(sg.ArgumentError, match="expected the file's numbers 0, 1, 2, 3"):
        model.load(FILES / "edited_square.npz", saved_as=[0, 2, 2, 1])
    model.load(FILES / "edited_square.npz", saved_as=saved_as)
    assert_computes(model, "edited_square")


def test_layers_of_one_width_need_no_option_if_their_inputs_differ(tmp_path):
    weights = [normal(4, 6, seed=1), normal(4, 4, seed=2), normal(3, 4, seed=3)]
    np.savez(tmp_path / "mlp.npz", **{f"{place}/W": w for place, w in zip((0, 2, 1), weights, strict=True)})
    model = Sequential(*(nn.Linear(len(w), nobias=True) for w in weights))
    model.load(tmp_path / "mlp.npz")
    for layer, w in zip(model.layers, weights, strict=True):
        assert_allclose(layer.W.value, w)


def test_list_is_a_chain_list_unless_shapes_or_the_option_differ(tmp_path):
    for name, sizes, saved_as in [
        ("chain_list", (3, 3, 3), None),
        ("five", (4, 5, 6, 7, 2), None),
        ("square", (3, 3, 3, 3), {"links": "Sequential"}),
    ]:
        with np.load(FILES / f"{name}.npz") as arrays:
            np.savez(tmp_path / "chain.npz", **{f"links/{key}": arrays[key] for key in arrays})
        model = InTurn(dense(*sizes)[::2])
        model.load(tmp_path / "chain.npz", saved_as=saved_as)
        assert_computes(model, name)


def test_chainer_numbers_the_links_of_a_sequential_backwards(backend, tmp_path):
    """Chainer saves three links as 0, 2 and 1."""
    weights = [normal(5, 6, seed=1), normal(4, 5, seed=2), normal(3, 4, seed=3)]
    np.savez(tmp_path / "mlp.npz", **{f"{place}/W": w for place, w in zip((0, 2, 1), weights, strict=True)})
    first, second, third = (nn.Linear(*w.T.shape, nobias=True) for w in weights)
    model, x, data = nn.Sequential(first, F.tanh, second, F.tanh, third), sg.input("x", (2, 6)), normal(2, 6)
    model.load(tmp_path / "mlp.npz")
    expected = np.tanh(np.tanh(data @ weights[0].T) @ weights[1].T) @ weights[2].T
    assert_allclose(sg.compile([x], model(x), backend=backend)(data), expected, atol=1e-5)


def test_partial_load_into_a_longer_model():
    model = Sequential(*dense(3, 3, 3, 3), nn.Linear(3, 3))
    model.load(FILES / "square.npz", partial=True, saved_as="Sequential")
    assert_computes(Sequential(*model.layers[:-1]), "square")


@pytest.mark.parametrize("prefix", ["predictor", "updater/model:main", "updater/model:main/predictor/"])
def test_prefix_in_a_snapshot(prefix):
    model = MODELS["trainer"]()
    model.load(FILES / "trainer.npz", prefix=prefix)
    assert_computes(model, "trainer")


def test_refusals():
    with pytest.raises(sg.FormatError, match="differ, but the module shares 0.W"):
        Sequential(*dense(3) * 4).load(FILES / "square.npz")
    with pytest.raises(sg.FormatError, match="unexpected"):
        Sequential(*dense(3, 3, 3)).load(FILES / "square.npz", saved_as="Sequential")
    with pytest.raises(sg.FormatError, match="is stored as"):
        Sequential(*dense(4, 5, 9, 7, 2)).load(FILES / "five.npz")
    with pytest.raises(sg.ArgumentError, match="saved_as='list'"):
        Tied().load(FILES / "tied.npz", saved_as="list")
