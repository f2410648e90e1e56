"""Whatever a graph holds comes back from a file."""

import collections
import dataclasses
import enum
import json
from pathlib import Path

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn
from staticgraph.ir.tensor import Kind, Op, Spec
from staticgraph.runtime.saved.vocabulary import classes
from tests.saved.graphs import as_bits, every_graph

Pair = collections.namedtuple("Pair", "low high")


@pytest.fixture
def reloaded(tmp_path):
    def reloaded(inputs, outputs, **options):
        original = sg.compile(inputs, outputs, backend="numpy", **options)
        original.save(tmp_path / "function.sg")
        return original, sg.load(tmp_path / "function.sg")

    return reloaded


def test_every_function_and_its_gradient(reloaded):
    for label, build in every_graph():
        inputs, outputs, arrays = build()
        original, loaded = reloaded(inputs, outputs, optimize=False)
        assert as_bits(loaded(*arrays)) == as_bits(original(*arrays)), label


def test_every_class_of_version_1_can_still_be_made():
    for name, stored in json.loads((Path(__file__).parent / "vocabulary-v1.json").read_text()).items():
        kind = classes()[name]
        if issubclass(kind, enum.Enum):
            assert set(stored) <= set(kind.__members__), name
        else:
            fields = dataclasses.fields(kind)
            required = {f.name for f in fields if f.default is f.default_factory is dataclasses.MISSING}
            assert required <= set(stored) <= {f.name for f in fields}, name


def test_the_structure_of_results_and_any_name(reloaded):
    x, odd = sg.input('"bytes" \udc80', ("größe",)), sg.state(np.float16([-0.0, np.nan]), name="bytes")
    outputs = {"bytes": [x, None], (1, "a"): Pair(F.min(x), F.max(x)), 2.5: (odd,)}
    original, loaded = reloaded([x], outputs)
    results = loaded(**{x.name: [3, 1, 2]})
    assert repr(results) == repr(original([3, 1, 2])) and results[1, "a"].high == 3
    assert loaded.state["bytes"].value.tobytes() == np.float16([-0.0, np.nan]).tobytes()
    assert loaded.plan(größe=4).peak_bytes == original.plan(größe=4).peak_bytes


def test_state_of_every_dtype_and_without_elements(reloaded):
    values = [np.arange(3).astype(dtype) for dtype in ("f2", "f4", "f8", "i4", "i8", "?")]
    values += [np.float32(7), np.zeros((0, 2), "f4")]
    assert as_bits(reloaded([], [sg.state(value) for value in values])[1]()) == as_bits(values)


def test_a_deep_graph(reloaded):
    y = x = sg.input("x", (), "int32")
    for _ in range(3000):
        y = y + 1
    assert reloaded([x], y)[1](5) == 3005


def test_a_cache_for_decoding_goes_on_where_it_was(tmp_path):
    x, block = sg.input("x", (1, "time", 8)), nn.TransformerBlock(8, 2, causal=True)
    decode = sg.compile([x], block(x, cache=nn.KeyValueCache(4)), backend="numpy")
    tokens = np.random.default_rng(0).normal(size=(1, 4, 8))
    decode(tokens[:, :3])
    decode.save(tmp_path / "decode.sg")
    loaded = sg.load(tmp_path / "decode.sg")
    whole = sg.compile([x], block(x), backend="numpy")(tokens)
    np.testing.assert_allclose(loaded(tokens[:, 3:]), whole[:, 3:], atol=1e-5)
    with pytest.raises(sg.BoundsError, match="KeyValueCache"):
        loaded(tokens[:, 3:])


def test_checks_and_their_origins_stay(reloaded):
    x, y = sg.input("x", ("n",)), sg.input("y", ("m",))
    _, loaded = reloaded([x, y], F.log(x + y), check_numerics=True)
    with pytest.raises(sg.ShapeError):
        loaded([1, 2], [1, 2, 3])
    with pytest.raises(sg.NumericsError, match=r"log .*\(test_graphs.py:\d+\)"):
        loaded([1], [-2])


@dataclasses.dataclass(frozen=True)
class Take(Op):
    """It has the name of one of ours."""

    kind = Kind.HOST

    def infer(self, x):
        return Spec(x.shape, x.dtype)


def test_python_code_is_refused_by_name(tmp_path):
    x, path = sg.input("x", (3,)), tmp_path / "function.sg"
    path.write_text("the old file")
    first, second = sg.CustomOp(np.sort, name="sorting"), sg.CustomOp(np.flip, name="flipping")
    inside_a_loop = sg.scan(lambda carry, _: (second(carry), None), x, length=2)[0]
    with pytest.raises(sg.ArgumentError, match=r"CustomOp 'sorting'.*test_graphs.py.*CustomOp 'flipping'"):
        sg.compile([x], [first(x), inside_a_loop], backend="numpy").save(path)
    with pytest.raises(sg.ArgumentError, match="'take' is not staticgraph's own"):
        sg.compile([x], Take()(x), backend="numpy").save(path)
    assert path.read_text() == "the old file"
