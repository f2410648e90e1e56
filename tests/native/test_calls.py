"""call.h takes arguments without Python's checks, so it must accept and refuse just what those do."""

import pickle
import sys
import threading
import weakref

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim
from staticgraph.runtime.function import Function


def unaligned(array):
    copy = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


LAYOUTS = [
    np.copy,
    np.asfortranarray,
    unaligned,
    lambda a: np.repeat(a, 2, -1)[..., ::2],
    lambda a: np.flip(np.flip(a).copy()),
    lambda a: np.pad(a, 1)[(slice(1, -1),) * a.ndim],
    lambda a: a.astype(a.dtype.newbyteorder()),
    lambda a: pickle.loads(pickle.dumps(a)),  # As from a loader's process. Its dtype is an equal copy.
    lambda a: a.tolist(),
]


@pytest.mark.parametrize("dtype", ["float32", "int64", "float16", "uint8"])
def test_any_layout_at_any_size_gives_numpys_result(dtype):
    x, unused = sg.input("x", ("rows", 3, "columns"), dtype), sg.input("unused", ("rows",))
    function = sg.compile([unused, x], [F.cast(x, "float32") * 2, x], backend="native")
    rng = np.random.default_rng(0)
    for low, high in (9, 17), (65, 129):  # The second is used where it lies.
        for layout in LAYOUTS * 2:
            rows, columns = rng.integers(low, high, 2)
            array = rng.integers(100, size=(rows, 3, columns)).astype(dtype)
            doubled, same = function(np.zeros(rows, "f4"), layout(array))
            np.testing.assert_array_equal(doubled, array.astype("f4") * 2, strict=True)
            np.testing.assert_array_equal(same, array, strict=True)
            assert doubled.flags.writeable and not np.shares_memory(same, array)


def test_new_sizes_of_a_prepared_range_need_no_planner(monkeypatch):
    x = sg.input("x", ("batch", 2, "height", "width"))
    y = nn.Convolution2D(2, 4, 3, 2, 1)(x) + F.mean(F.cast(F.arange(x.shape[2]), "float32"))
    function, oracle = sg.compile([x], y, backend="native"), sg.compile([x], y, backend="numpy", optimize=False)
    function.prepare(batch=(1, 3), height=(12, 20), width=(17, 32))
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=rng.integers((1, 2, 12, 17), (4, 3, 21, 33))).astype("f4") for _ in range(40)]
    expected = list(map(oracle, arrays))
    monkeypatch.delattr(Function, "_entry_for")
    for array, wanted in zip(arrays, expected, strict=True):
        np.testing.assert_allclose(function(x=array), wanted, atol=1e-5)


def test_a_warm_function_refuses_what_a_cold_one_does():
    table, ids, scale = sg.input("table", ("rows", 2)), sg.input("ids", ("n",), "int64"), sg.input("scale", ("n", 1))
    function = sg.compile([table, ids, scale], table[ids] * scale, backend="native")
    function.prepare(rows=(5, 8), n=(3, 4))
    good = [np.ones((6, 2), "f4"), np.int64([0, 5, 1]), np.ones((3, 1), "f4")]
    for place, bad, error, text in [
        (0, np.ones((6, 3), "f4"), sg.ShapeError, "table"),
        (0, np.ones((6, 2, 1), "f4"), sg.ShapeError, "table"),
        (0, np.ones((6, 2), "i4"), sg.DTypeError, "int32"),
        (0, np.ma.ones((6, 2), "f4"), sg.DTypeError, "masked"),
        (0, np.ones((5, 2), "f4"), sg.BoundsError, r"5.* 5"),
        (1, np.int64([0, 7, 1]), sg.BoundsError, r"7.* 6"),
        (1, None, sg.DTypeError, "ids"),
        (2, np.ones((4, 1), "f4"), sg.ShapeError, "scale"),
    ]:
        assert function(*good).shape == (3, 2)
        with pytest.raises(error, match=text):
            function(*good[:place], bad, *good[place + 1 :])
    for arguments in good[:2], good * 2:
        with pytest.raises(TypeError, match="expected"):
            function(*arguments)


def test_a_prepared_step_still_refuses_an_empty_batch():
    x, layer = sg.input("x", ("batch", 2)), nn.Linear(2)
    loss = F.mean(layer(x))
    step = sg.compile([x], loss, updates=optim.SGD(layer.parameters(), lr=0.1).minimize(loss), backend="native")
    step.prepare(batch=(0, 4))
    with pytest.raises(sg.ShapeError, match="empty batch"):
        step(np.ones((0, 2), "f4"))


def test_a_brief_call_sees_no_half_of_a_write():
    x, a, b = sg.input("x", ()), sg.state(np.zeros(50_000, "f4")), sg.state(np.zeros(50_000, "f4"))
    write = sg.compile([], [], updates={a: a + 1, b: b + 1}, backend="native")
    read = sg.compile([x], [a[0] + x, (b[-4:] * 1.5)[-1] + x], backend="native")  # The product is hoisted.
    zero, writer = np.zeros((), "f4"), threading.Thread(target=lambda: [write() for _ in range(300)])
    read(zero), write()
    writer.start()
    while writer.is_alive():
        first, last = read(zero)
        assert first * 1.5 == last
    assert read(zero) == [301, 451.5]


def test_calls_keep_no_reference():
    x = sg.input("x", ("n",))
    function = sg.compile([x], [x + 1, F.sum(x)], backend="native")
    for array in np.ones(8, "f4"), np.ones(100_000, "f4"):
        function(array)
        before = sys.getrefcount(array), sys.getrefcount(array.dtype)
        results = [function(array)[0] for _ in range(50)]
        references = [weakref.ref(own) for result in results for own in (result, result.base) if own is not None]
        del results
        assert not any(reference() is not None for reference in references)
        assert (sys.getrefcount(array), sys.getrefcount(array.dtype)) == before


@pytest.mark.skipif(sys.platform != "linux", reason="it limits the address space")
def test_results_that_do_not_fit_are_refused_before_the_update():
    import resource

    x, count = sg.input("x", ()), sg.state(np.int64(0))
    function = sg.compile([x], F.broadcast_to(x, (1 << 25,)) + 1, updates={count: count + 1}, backend="native")
    function(1.0)
    limits = resource.getrlimit(resource.RLIMIT_AS)
    with open("/proc/self/statm") as file:
        mapped = int(file.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (32 << 20), limits[1]))
    try:
        with pytest.raises(sg.MemoryLimitError, match="134217728 bytes for the results"):
            function(1.0)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert count.value == 1
