"""The layers against NumPy, and decoding with a cache against decoding without."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim
from staticgraph.backends.native import library
from tests.c_export.test_export_c import build
from tests.c_export.test_export_c import run as run_program
from tests.onnx_export.runtime import session, train
from tests.operators import models
from tests.operators.checks import run
from tests.transformers.formula import in_numpy

STYLES = {
    "gpt": {"causal": True},
    "bert": {"norm_first": False, "activation": F.relu},
    "llama": {"causal": True, "rotary": 500.0, "kv_heads": 2, "head_size": 6, "norm": "rms", "nobias": True}
    | {"gated": True, "activation": F.silu},
}


def block_in_numpy(w, h, style, mask=None):
    def dense(name, x):
        return x @ w[f"{name}.W"].T + w.get(f"{name}.b", 0)

    def norm(name, x):
        x = x if style == "llama" else x - x.mean(-1, keepdims=True)
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w[f"{name}.gamma"] + w.get(f"{name}.beta", 0)

    def attend(x):
        width = STYLES[style].get("head_size", 4)
        q, k, v = (
            dense(f"attention.{name}", x).reshape(*x.shape[:2], -1, width).swapaxes(1, 2)
            for name in ("query", "key", "value")
        )
        if style == "llama":
            q, k = (models.rotary_embedding(x, base=500) for x in (q, k))
        return dense(
            "attention.output", in_numpy(q, k, v, mask, style != "bert").swapaxes(1, 2).reshape(*x.shape[:2], -1)
        )

    def network(x):
        up = dense("up", x)
        if style == "llama":
            return dense("down", up * dense("gate", x) * models.sigmoid(dense("gate", x)))
        return dense("down", np.maximum(up, 0) if style == "bert" else up * (1 + models.erf(up / 2**0.5)) / 2)

    for name, part in (("norm1", attend), ("norm2", network)):
        h = norm(name, h + part(h)) if style == "bert" else h + part(norm(name, h))
    return h


def random_block(style):
    block, rng = nn.TransformerBlock(16, 4, 24, dtype="f8", **STYLES[style]), np.random.default_rng(0)
    block.load_state_dict({name: rng.normal(0, 0.4, w.shape) for name, w in block.state_dict().items()})
    return block, rng.normal(size=(3, 7, 16))


@pytest.mark.parametrize("style", STYLES)
def test_blocks(backend, style):
    block, x = random_block(style)
    assert_allclose(run(backend, block, x), block_in_numpy(block.state_dict(), x, style), atol=1e-12)


def test_padding_reaches_nothing(backend):
    (block, x), lengths, bias = random_block("bert"), np.array([7, 2, 0]), np.linspace(0, 2, 49).reshape(7, 7)
    inside = np.arange(7) < lengths[:, None]

    def build(x):
        y = block(x, lengths=lengths, mask=bias)
        return [y, *sg.grad(y, block.parameters())]

    y, *grads = run(backend, build, np.where(inside[..., None], x, np.nan))
    assert all(np.isfinite(g).all() for g in grads)
    assert_allclose(y[1, :2], block_in_numpy(block.state_dict(), x[1:2, :2], "bert", bias[:2, :2])[0], atol=1e-12)


def test_attention_to_a_memory():
    layer, rng = nn.MultiHeadAttention(4, 1, nobias=True, dtype="f8"), np.random.default_rng(0)
    x, memory, w = rng.normal(size=(1, 3, 4)), rng.normal(size=(1, 5, 4)), layer.state_dict()
    y = in_numpy(x @ w["query.W"].T, memory[:, :4] @ w["key.W"].T, memory[:, :4] @ w["value.W"].T) @ w["output.W"].T
    assert_allclose(run("numpy", lambda x, m: layer(x, m, lengths=[4]), x, memory), y, atol=1e-12)


def test_lazy_layers_on_the_last_axis():
    model, x = nn.Sequential(nn.Dense(3), nn.RMSNormalization(eps=0)), np.arange(1, 9, dtype="f4").reshape(1, 2, 4)
    y, row = run("numpy", lambda x: [model(x), model(x[0, 1])], x)
    h = x @ model[0].W.value.T
    assert_allclose(y, h / np.sqrt((h * h).mean(-1, keepdims=True)), rtol=1e-5)
    assert_allclose(row, y[0, 1], rtol=1e-5)


class Decoder(nn.Module):
    def __init__(self, style, dtype="f4", **options):
        sg.seed(0)
        self.words, self.places = nn.EmbedID(50, 16, dtype=dtype), nn.EmbedID(128, 16, dtype=dtype)
        self.blocks = [nn.TransformerBlock(16, 4, dtype=dtype, **STYLES[style], **options) for _ in range(2)]
        self.out = nn.Dense(16, 50, dtype=dtype)

    def forward(self, ids, cache=None):
        h = self.words(ids) + self.places(F.arange(ids.shape[1]) if cache is None else cache.positions(ids.shape[1]))
        for block in self.blocks:
            h = block(h, cache=cache)
        return self.out(h)


def check_decoding(backend, style, length):
    model, cache, ids = Decoder(style), nn.KeyValueCache(length, batch=2), sg.input("ids", (2, "time"), "int32")
    cached = sg.compile([ids], model(ids, cache), backend=backend)
    for _ in range(2):
        cache.reset()
        tokens, scores = [np.array([[1, 2, 3], [4, 5, 6]])], []
        while cache.position.value < length:
            scores.append(cached(tokens[-1]).get() if backend == "cupy" else cached(tokens[-1]))
            tokens.append(scores[-1][:, -1:].argmax(-1))
        whole = sg.compile([ids], model(ids), backend="numpy", optimize=False)(np.hstack(tokens[:-1]))
        assert_allclose(np.hstack(scores), whole, atol=2e-4)
        assert_array_equal(np.hstack(tokens[1:]), whole[:, 2:].argmax(-1))
    with pytest.raises(sg.BoundsError, match=f"KeyValueCache of length {length}"):
        cached(tokens[-1])
    assert cache.position.value == length


@pytest.mark.parametrize("style", ["gpt", "llama"])
def test_decoding_gives_the_tokens_of_the_whole_sequence(backend, style):
    check_decoding(backend, style, 70)


@pytest.fixture
def new_code(monkeypatch):
    """For each load, whether it had code that was new to this test."""
    seen, new, load = set(), [], library.load

    def counting(units, toolchain):
        new.append(not seen.issuperset(units))
        seen.update(units)
        return load(units, toolchain)

    monkeypatch.setattr(library, "load", counting)
    return new


def test_decoding_compiles_once_and_copies_no_cache(new_code):
    block, cache, x = nn.TransformerBlock(64, 4, causal=True), nn.KeyValueCache(2000), sg.input("x", (1, 1, 64))
    step = sg.compile([x], block(x, cache=cache), backend="native")
    for _ in range(5):
        step(np.ones((1, 1, 64), "f4"))
    assert new_code == [True] and step.plan().arena_bytes < 2000 * 64 * 4


def training_step(**options):
    model, ids = Decoder("llama", dropout=0.1), sg.input("ids", ("batch", "time"), "int32")
    loss = F.softmax_cross_entropy(model(ids, train=True).reshape(-1, 50), ids.reshape(-1))
    return sg.compile([ids], loss, updates=optim.SGD(model.parameters(), 0.1).minimize(loss), **options)


def test_new_lengths_seldom_need_new_code(new_code):
    step, rng = training_step(backend="native", threads=2), np.random.default_rng(0)
    for _ in range(23):
        step(rng.integers(50, size=(rng.integers(2, 17), rng.integers(5, 126))))
    assert sum(new_code[3:]) <= 2, new_code


def test_a_training_step_exports(tmp_path):
    batches = np.random.default_rng(0).integers(0, 50, (3, 2, 20), "i4")
    sg.export_onnx(training_step(backend="numpy"), tmp_path / "step.onnx", state="io")
    sg.export_c(training_step(backend="numpy"), tmp_path, batch=2, time=20)
    batches.tofile(tmp_path / "ids.bin")
    build(tmp_path, "main.c", "model.c")
    wanted = list(map(training_step(backend="numpy", optimize=False), batches))
    assert_allclose(
        [float(line.split()[-1]) for line in run_program(tmp_path, "ids.bin").stdout.splitlines()], wanted, 1e-4
    )
    assert_allclose(np.ravel(train(session(tmp_path / "step.onnx"), [{"ids": x} for x in batches])[0]), wanted, 1e-4)


def test_decoding_exports(tmp_path):
    model, cache, ids = Decoder("llama"), nn.KeyValueCache(8), sg.input("ids", (1, 1), "int32")
    step, tokens = sg.compile([ids], F.sum(model(ids, cache)), backend="numpy"), np.arange(4, dtype="i4")
    sg.export_onnx(step, tmp_path / "step.onnx", state="io")
    sg.export_c(step, tmp_path)
    tokens.tofile(tmp_path / "ids.bin")
    build(tmp_path, "main.c", "model.c")
    wanted = run("numpy", lambda ids: F.sum(model(ids), 2), tokens[None])[0]
    assert_allclose(
        [float(line.split()[-1]) for line in run_program(tmp_path, "ids.bin").stdout.splitlines()], wanted, 1e-4
    )
    assert_allclose(
        np.ravel(train(session(tmp_path / "step.onnx"), [{"ids": [[t]]} for t in tokens.tolist()])[0]), wanted, 1e-4
    )


def test_refusals():
    layer, x, cache = nn.MultiHeadAttention(8, 2), sg.input("x", (1, 3, 8)), nn.KeyValueCache(4)
    for error, words, attempt in [
        (sg.ShapeError, "multiple in size", lambda: nn.MultiHeadAttention(9, 2)),
        (sg.ShapeError, "multiple in heads", lambda: nn.TransformerBlock(9, 3, kv_heads=2)),
        (sg.ShapeError, "batch or the heads", lambda: layer(x, mask=np.ones((1, 3, 3), bool))),
        (sg.ShapeError, "of batch 2", lambda: layer(x, cache=nn.KeyValueCache(4, batch=2))),
        (sg.ShapeError, "room for", lambda: layer(x, cache=nn.KeyValueCache(2))),
        (sg.ArgumentError, "for x alone", lambda: layer(x, x, cache=cache)),
        (sg.ArgumentError, "two different", lambda: sg.compile([x], layer(layer(x, cache=cache), cache=cache))),
        (sg.Error, "KeyValueCache", lambda: sg.scan(lambda h, _: (layer(h, cache=cache), None), x, length=2)),
    ]:
        with pytest.raises(error, match=words):
            attempt()
