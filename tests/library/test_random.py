"""Random values: their distributions, their independence, and that they repeat."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import random
from tests.onnx_export.runtime import session, train

COUNT, LEVEL = 200_000, 1e-3
LOGITS = np.array([0.0, 1, -np.inf, 2.5], "f4")


def drawing(build, backend="numpy"):
    sg.seed(0)
    return sg.compile([], build(), backend=backend)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("name", "law"), [("uniform", stats.uniform), ("normal", stats.norm), ("gumbel", stats.gumbel_r)]
)
def test_continuous_distributions(backend, name, law, dtype):
    values = drawing(lambda: getattr(random, name)(COUNT, dtype=dtype), backend)()
    assert values.dtype == dtype and stats.kstest(values, law.cdf).pvalue > LEVEL
    for tail in (law.cdf(values), law.sf(values)):
        assert stats.binomtest(int((tail < 1e-3).sum()), COUNT, 1e-3).pvalue > LEVEL


def test_float16_stays_below_one():
    assert drawing(lambda: random.uniform(COUNT, dtype="float16"))().max() == 1 - 2**-11


@pytest.mark.parametrize(
    ("build", "shares"),
    [
        (lambda: random.randint(-2, 5, COUNT) + 2, [1 / 7] * 7),
        (lambda: random.bernoulli(0.2, COUNT), [0.8, 0.2]),
        (lambda: random.categorical(F.broadcast_to(LOGITS + 2**20, (COUNT, 4))), special.softmax(LOGITS.astype("f8"))),
        (
            lambda: F.argmax(F.gumbel_softmax(F.broadcast_to(LOGITS, (COUNT, 4))), 1),
            special.softmax(LOGITS.astype("f8")),
        ),
        (lambda: sg.vmap(lambda _: random.permutation(5)[2])(np.zeros(COUNT)), [0.2] * 5),
        (lambda: F.zoneout(np.zeros(COUNT), np.ones(COUNT), 0.3), [0.3, 0.7]),
        (lambda: F.simplified_dropconnect(np.ones((COUNT, 2)), np.ones((1, 2)))[:, 0] / 2, [0.25, 0.5, 0.25]),
        (lambda: F.floor(F.rrelu(-np.ones(COUNT), 0.2, 0.6) * -10 - 2), [0.25] * 4),
        (lambda: F.gaussian(np.ones(COUNT), np.full(COUNT, np.log(4))) > 3, stats.norm.cdf([1, -1])),
    ],
)
def test_discrete_distributions(build, shares):
    counts, shares = np.bincount(drawing(build)().astype(int)), np.array(shares)
    assert len(counts) == len(shares) and not counts[shares == 0].any()
    assert stats.chisquare(counts[shares > 0], shares[shares > 0] * COUNT).pvalue > LEVEL


def test_independence():
    """Of neighbours, of two nodes, of two calls, of a loop's steps and of vmap's examples."""

    def build():
        steps = sg.scan(lambda _, x: (None, random.uniform(COUNT)), None, length=2)[1]
        return [
            random.uniform(COUNT),
            random.uniform(COUNT),
            steps,
            sg.vmap(lambda _: random.uniform(COUNT))(np.zeros(2)),
        ]

    function = drawing(build)
    (a, b, steps, examples), later = function(), function()[0]
    for pair in ((a[1:], a[:-1]), (a[256:], a[:-256]), (a, b), (a, later), steps, examples):
        assert stats.chi2_contingency(np.histogram2d(*pair, 16)[0]).pvalue > LEVEL


def test_the_first_value_of_the_first_call_is_random_too():
    values = drawing(lambda: F.stack([random.normal() for _ in range(60)]))()
    assert len(set(values.tolist())) == 60


def all_kinds():
    draws = [random.uniform(50, -1, 2), random.normal((5, 10)), random.normal(9, dtype="f8"), random.gumbel(7)]
    return [*draws, random.randint(0, 99, 20), random.bernoulli(np.full(20, 0.5)), random.categorical(np.ones((9, 3)))]


def check_same_draws(backend):
    ours, reference = drawing(all_kinds, backend), drawing(all_kinds)
    for _ in range(2):
        for got, expected in zip(ours(), reference()):
            assert_allclose(got.get() if backend == "cupy" else got, expected, rtol=1e-5, atol=1e-6)


def test_backends_and_onnx_agree(tmp_path):
    check_same_draws("native")
    sg.export_onnx(reference := drawing(all_kinds), tmp_path / "m.onnx", state="io")
    for results in train(session(tmp_path / "m.onnx"), [{}, {}])[0]:
        for got, expected in zip(results, reference(), strict=True):
            assert_allclose(got, expected, rtol=1e-5, atol=1e-6)


def test_a_resumed_run_repeats_them(backend, tmp_path):
    first, resumed = drawing(all_kinds, backend), sg.compile([], all_kinds(), backend=backend)
    first()
    first.save_state(tmp_path / "state")
    resumed.load_state(tmp_path / "state")
    for got, expected in zip(resumed(), first()):
        assert_array_equal(got, expected)


def test_refusals():
    for call in (lambda: random.randint(3, 3), lambda: random.randint(0, 2**40), lambda: random.normal(2, dtype="i4")):
        with pytest.raises(sg.Error, match="random"):
            call()


@pytest.mark.parametrize(("dtype", "low"), [("float16", 100), ("float32", 100_000), ("float32", -100_001)])
def test_uniform_stays_below_its_upper_end(backend, dtype, low):
    high = sg.input("high", (), dtype)
    draws = [sg.random.uniform((20_000,), low, end, dtype=dtype) for end in (low + 1, high)]
    for values in sg.compile([high], draws, backend=backend)(low + 1):
        assert (values.min(), values.max()) == (low, np.nextafter(np.array(low + 1, dtype), np.array(low, dtype)))
