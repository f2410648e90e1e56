"""What the ranks of the tests run. An assertion that fails on any rank ends the job with its message."""

import itertools
import json
import os
import re
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import distributed, nn, optim
from staticgraph.distributed import job, startup
from tests.runtime.models import batch, bits, classifier

RANK, SIZE = distributed.rank(), distributed.size()
BATCH_SIZES = (7, 7, 7, 1, 7, 7, 7, 7, 1, 7)  # Uneven on two and three ranks, and a batch of one leaves shards empty.


def parallel_step(model, shape, backend, make_optimizer=optim.Adam, *, weighted=True, **options):
    x, t = sg.input("x", ("batch", *shape)), sg.input("t", ("batch",), "int32")
    loss = F.softmax_cross_entropy(model(x, train=True), t)
    opt, weight = make_optimizer(model.parameters(), lr=0.01), x.shape[0] if weighted else None
    grads = distributed.all_reduce(sg.grad(loss, opt.params), weight=weight)
    distributed.broadcast(opt.params)
    mean_loss = distributed.all_reduce(loss, weight=weight)
    return sg.compile([x, t], mean_loss, updates=opt.apply(grads), backend=backend, threads=1, **options)


def own(arrays):
    return [array[distributed.shard(len(array))] for array in arrays]


def everyone(value):
    return startup.joined().gather(value)


def assert_replicas_equal(step):
    states = everyone({name: job.digest(data.hex()) for name, data in bits(step).items()})
    assert states == [states[0]] * SIZE


def images(index):
    rng, size = np.random.default_rng(index), BATCH_SIZES[index]
    return rng.normal(size=(size, 2, 6, 6)).astype("f4"), rng.integers(0, 3, size).astype("i4")


def convnet():
    layers = (nn.Convolution2D(8, 3, pad=1), F.tanh, nn.Linear(96), F.tanh, nn.Linear(200), F.tanh, nn.Linear(3))
    return nn.Sequential(*layers)


def momentum(params, lr):
    return optim.SGD(params, lr, momentum=0.9)


def train(backend, folder):
    sg.seed(RANK)
    step = parallel_step(convnet(), (2, 6, 6), backend, momentum)
    losses = [float(step(*own(images(index)))) for index in range(10)]
    step.save_state(Path(folder, f"rank{RANK}"), {"losses": json.dumps(losses)})


def values(backend):
    x, n = sg.input("x", (2, 3)), sg.input("n", ("length",), "int64")
    half, scale = F.cast(x, np.float16) * 10000, F.sum(x) * 0 + RANK
    once = distributed.all_reduce({"view": x.T, "none": None, "half": half, "constant": np.float64([RANK])})
    outputs = [
        once,
        distributed.all_reduce(n, "sum"),
        distributed.all_reduce(x - once["view"].T + 1, "sum"),  # It needs the result of another.
        distributed.all_reduce(x / scale * scale, weight=scale),  # NaN on rank 0, whose weight is 0.
        sg.grad(distributed.all_reduce(x * x, "sum") * (RANK + 1.0), x),
        x + 1,
    ]
    xs = np.random.default_rng(0).uniform(4, 6, (SIZE, 2, 3)).astype("f4")
    for options in ({}, {"optimize": False}):
        function = sg.compile([x, n], outputs, backend=backend, **options)
        means, total, nested, weighted, gradient, local = function(xs[RANK], [2**60 + RANK, -1])
        np.testing.assert_allclose(means["view"], xs.mean(0).T, 1e-6)
        np.testing.assert_allclose(means["half"], xs.mean(0) * 10000, 2e-3)  # Their sum is beyond float16.
        assert (means["none"], means["constant"], means["half"].dtype) == (None, (SIZE - 1) / 2, np.float16)
        assert total.tolist() == [sum(2**60 + rank for rank in range(SIZE)), -SIZE]
        np.testing.assert_allclose(nested, SIZE, 1e-5)
        np.testing.assert_allclose(weighted, np.average(xs, 0, range(SIZE)), 1e-6)
        np.testing.assert_allclose(gradient, 2 * xs[RANK] * SIZE * (SIZE + 1) / 2, 1e-6)
        np.testing.assert_array_equal(local, xs[RANK] + 1)


def shards():
    for n in (0, 1, 2, 7, 9):
        parts = everyone(list(range(n)[distributed.shard(n)]))
        assert parts == [part.tolist() for part in np.array_split(np.arange(n), SIZE)]


def masks(backend):
    sg.seed(0)
    draw = sg.compile([], F.dropout(np.ones(400, "f4")), backend=backend)
    drawn = np.concatenate([everyone((draw() > 0).tolist()) for _ in range(2)])
    agreement = (drawn[:, None] == drawn[None]).mean(-1)[np.triu_indices(len(drawn), 1)]
    assert np.abs(agreement - 0.5).max() < 0.12
    assert_replicas_equal(draw)


def statistics(backend, folder):
    """Batch norm and dropout, with no common seed."""
    sg.seed(RANK)
    step, path = parallel_step(model := classifier(), (4,), backend), Path(folder, f"from{SIZE}")
    x, t = batch(0, 2 * SIZE + 1)
    hidden = x @ model[0].W.value.T
    step(*own((x, t)))
    parts = np.array_split(hidden, SIZE)
    np.testing.assert_allclose(model[1].avg_mean.value, 0.1 * hidden.mean(0), atol=1e-6)
    variance = sum(len(part) * part.var(0, ddof=1) for part in parts) / len(x)
    np.testing.assert_allclose(model[1].avg_var.value, 0.9 + 0.1 * variance, 1e-5)
    if RANK == 0:
        step.save_state(path)

    def go_on():
        losses = [float(step(*own(batch(index, size)))) for index, size in enumerate((len(x), 1, len(x)))]
        assert all(np.isfinite(variable.value).all() for variable in step.state.values())
        assert_replicas_equal(step)
        return losses, bits(step)

    unbroken = go_on()
    step.load_state(path)
    assert go_on() == unbroken
    assert len(step.profile(*own((x, t))).plan.kernels) > 0 and bits(step) == unbroken[1]
    step.load_state(Path(folder, "from1"))
    go_on()


def schedules():
    def deep(**options):
        sg.seed(0)
        layers = [layer for _ in range(8) for layer in (nn.Linear(128), F.tanh)]
        return parallel_step(nn.Sequential(*layers, nn.Linear(3)), (4,), "numpy", **options)

    def messages(plan):
        return [(kernel.name, kernel.shape) for kernel in plan.kernels if kernel.name.startswith("all_reduce")]

    step = deep()
    plan = step.plan(batch=2048)
    names = [kernel.name for kernel in plan.kernels]
    starts = [index for index, name in enumerate(names) if name == "all_reduce_start"]
    products = [index for index, kernel in enumerate(plan.kernels) if kernel.flops > 10**7]
    assert 3 <= len(starts) <= 5
    assert all(any(a < index < b for index in products) for a, b in itertools.pairwise(starts[:-1]))
    assert names.index("all_reduce_finish") > max(starts[-1], products[-1])
    weights = sum(variable.nbytes for variable in step.state.values() if variable.trainable)
    assert plan.sent_bytes == weights + 12 and "sent" in str(plan)  # With the loss, and a weight for each call.

    limit = plan.peak_bytes * 4 // 5
    lean = deep(memory_limit=limit if RANK else None)
    assert (lean.plan(batch=2048).flops > plan.flops) == (RANK > 0)
    assert messages(lean.plan(batch=2048)) == messages(plan)
    for function in (step, lean):
        function(*batch(RANK, 2048))
    for name, variable in step.state.items():
        np.testing.assert_allclose(lean.state[name].value, variable.value, atol=1e-6)
    assert_replicas_equal(lean)


def refusals():
    """All ranks get each error before anything is sent, so they can go on."""

    def small(*layers, **options):
        return parallel_step(nn.Sequential(*layers, nn.Linear(3)), (4,), "numpy", **options)

    with pytest.raises(sg.Error, match=r"(?s)different graphs.*only on rank 1: array 0: float32\(6, 4\)"):
        small(nn.Linear(6 if RANK else 5))
    with pytest.raises(sg.Error, match=r"(?s)different graphs.*only on rank 1: operator sin"):
        small(F.sin if RANK else F.sigmoid)(*batch(0))
    with pytest.raises(sg.Error, match=r"(?s)ranks 0 and 1 built different graphs.*only on rank 1: 2 x tanh"):
        small(F.tanh, F.tanh if RANK else lambda h: h)(*batch(0))
    step, twin, other = small(weighted=False), small(weighted=False), small(F.tanh)
    step(*batch(0)), twin(*batch(0)), other(*batch(0))
    before = bits(step)
    with pytest.raises(sg.Error, match="different graphs"):
        (step if RANK else twin)(*batch(0))
    with pytest.raises(sg.Error, match="rank 0 is at a broadcast and rank 1 at a step"):
        step(*batch(0)) if RANK else distributed.broadcast(step)
    with pytest.raises(sg.ShapeError, match="weight=x.shape"):
        step(*own(batch(0, 1)))
    with pytest.raises(sg.ShapeError, match="on every rank"):
        other(*batch(0, 0))
    assert bits(step) == before
    step(*batch(RANK))
    assert_replicas_equal(step)

    w, x = sg.parameter([float(RANK)]), sg.input("x", (1,))
    unshared = sg.compile([x], [], updates={w: w - distributed.all_reduce(F.sum(x))}, backend="numpy")
    with pytest.raises(sg.ArgumentError, match="rank 1 starts from other weights"):
        unshared(np.ones(1))
    personal = sg.compile([x], distributed.all_reduce(F.sum(x)), updates={w: w - x}, backend="numpy")
    personal(np.ones(1))
    assert w.value == RANK - 1


def fixed_shapes():
    """Shards of two samples and of one, each compiled for its own size."""
    x, model = sg.input("x", (2 - RANK, 1, 4, 4)), nn.Sequential(nn.Convolution2D(2, 3), classifier())
    loss = F.mean(model(x, train=True) ** 2)
    opt = optim.Adam(model.parameters())
    updates = opt.apply(distributed.all_reduce(sg.grad(loss, opt.params), weight=x.shape[0]))
    step = sg.compile([x], loss, updates=updates, backend="numpy", check_numerics=True)
    distributed.broadcast(step)
    step(np.random.default_rng(RANK).normal(size=x.shape))
    assert_replicas_equal(step)


def cores():
    threads = sg.compile([], sg.constant(1.0), backend="numpy").threads
    assert threads == max(1, int(os.environ["CORES_ALONE"]) // SIZE)


def behave(backend, folder):
    train(backend, folder)
    values(backend)
    masks(backend)
    statistics(backend, folder)


def cooperate():
    shards()
    cores()
    schedules()
    refusals()
    fixed_shapes()


def fail(how, path):
    if RANK == 1 and (maps := Path("/proc/self/maps")).exists():  # MPICH removes them only at a clean end.
        Path(path).with_name("segments").write_text(" ".join(re.findall(r"/dev/shm/mpich_\w+", maps.read_text())))
    if how == "early" and RANK == 1:
        raise RuntimeError("no data here")
    step = parallel_step(classifier(), (4,), "numpy")
    signal.signal(signal.SIGINT, signal.SIG_IGN if how == "kill, deaf" else signal.default_int_handler)
    for index in range(10**6):
        x, t = own(batch(index))
        if index == 5 and RANK == 1:
            if how.startswith("kill"):
                os.kill(os.getpid(), signal.SIGKILL)
            if how == "exit":
                sys.exit(0)
            t[0] = 77
        try:
            step(x, t)
        except sg.BoundsError:
            if how != "caught":
                raise
        if RANK == 0:
            step.save_state(path, {"step": str(index)})


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    print(f"rank {RANK} is done")
