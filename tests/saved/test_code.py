"""The native code in a saved function, and what happens where it is of no use."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import checkpoint
from staticgraph.backends.native import host
from staticgraph.backends.native.toolchain import find_avx2_toolchain, find_toolchain
from tests import small_workloads
from tests.runtime.models import batch, bits, run_python, training

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
SIZES = (8, 5, 1, 77)

TRAIN = """
import json, sys, numpy as np, staticgraph as sg
source, data, target = sys.argv[1:]
step, arrays, losses = sg.load(source), list(np.load(data).values()), []
for x, t in zip(arrays[::2], arrays[1::2]):
    losses.append((float(step(x, t)), step.backend))
step.save(target)
print(json.dumps(losses))
"""


@pytest.fixture(autouse=True)
def default_backend(monkeypatch):
    monkeypatch.delenv("STATICGRAPH_BACKEND", raising=False)


@pytest.fixture
def lose_the_compiler(monkeypatch, tmp_path):
    def lose():
        monkeypatch.setenv("CC", "no-such-compiler")
        monkeypatch.setenv("STATICGRAPH_CACHE", str(tmp_path / "empty"))

    return lose


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A step that has run once, and the two losses that it gives next."""
    (step, _, _), path = training("native"), tmp_path_factory.mktemp("saved") / "step.sg"
    step(*batch(0))
    step.save(path)
    return path, losses(step)


def losses(step):
    return [step(*batch(1)), step(*batch(2, size=11))]


def edited(path, folder, **changes):
    document = checkpoint.read_function(path)
    checkpoint.write_function(folder / "edited.sg", document | {"code": [row | changes for row in document["code"]]})
    return folder / "edited.sg"


def test_a_new_process_trains_on_with_the_same_bits_and_no_compiler(tmp_path):
    work = small_workloads.build("lenet")
    step, batches = work.step(backend="native", threads=2), [work.batch(size, size) for size in SIZES]
    step(*batches[0])
    step.save(tmp_path / "0")
    expected = [[float(step(*arrays)), "native"] for arrays in batches * 2]

    np.savez(tmp_path / "data.npz", *(array for arrays in batches for array in arrays))
    bare = {"CC": "no-such-compiler", "PATH": "", "STATICGRAPH_CACHE": str(tmp_path / "empty")}
    got = []
    for turn, threads in enumerate("21"):  # The second process reads what the first has saved, on one core.
        files = tmp_path / str(turn), tmp_path / "data.npz", tmp_path / str(turn + 1)
        done = run_python(TRAIN, *files, STATICGRAPH_THREADS=threads, **bare)
        assert (done.returncode, done.stderr) == (0, "")
        got += json.loads(done.stdout)
    assert got == expected
    assert bits(sg.load(tmp_path / "2")) == bits(step)


def test_batches_that_change_a_convolutions_blocks_are_covered(tmp_path, lose_the_compiler):
    """Its design, and so its code, changes back and forth with how the batch divides."""
    x = sg.input("x", ("batch", 64, 8, 8))
    weights = [sg.parameter(np.ones((n, 64, 3, 3), "f4")) for n in (64, 128)]
    y = F.convolution_2d(F.max_pooling_2d(F.convolution_2d(x, weights[0], pad=1), 2), weights[1], pad=1)
    sg.compile([x], sg.grad(F.sum(y * y), weights), backend="native", threads=2).save(tmp_path / "step.sg")
    lose_the_compiler()
    loaded = sg.load(tmp_path / "step.sg", backend="native")
    for size in (3, 6, 11, 17, 21, 30, 41):
        assert all(g.min() > 0 for g in loaded(np.ones((size, 64, 8, 8), "f4")))


def test_a_function_that_never_ran(tmp_path, lose_the_compiler):
    step, _, _ = training("native")
    step.save(tmp_path / "step.sg")
    expected = losses(step)
    lose_the_compiler()
    assert losses(sg.load(tmp_path / "step.sg", backend="native")) == expected


def test_each_load_has_its_own_state_and_reads_checkpoints(saved, tmp_path):
    path, expected = saved
    first, second = sg.load(path), sg.load(path)
    first(*batch(1))
    assert losses(second) == expected
    first.save_state(tmp_path / "state")
    rebuilt, _, _ = training("native", seed=5)
    rebuilt.load_state(tmp_path / "state")
    assert rebuilt(*batch(2, size=11)) == expected[1]
    rebuilt.save_state(tmp_path / "state")
    first.load_state(tmp_path / "state")
    assert bits(first) == bits(second)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"needs": ["plan9 mips"]}, "needs plan9 mips"),
        ({"needs": [host.SYSTEM, "AVX1024"]}, "needs AVX1024"),
        ({"kernels": "older"}, "another release"),
        ({"data": b"no library"}, "cannot be loaded"),
    ],
)
def test_code_for_elsewhere_is_compiled_anew_or_gives_way_to_numpy(saved, tmp_path, lose_the_compiler, changes, reason):
    path, expected = edited(saved[0], tmp_path, **changes), saved[1]
    assert losses(sg.load(path, backend="native")) == expected
    lose_the_compiler()
    with pytest.warns(RuntimeWarning, match=f"{reason}.*install a C compiler") as caught:
        step = sg.load(path)
        np.testing.assert_allclose(losses(step), expected, rtol=1e-5)
    assert len(caught) == 1 and caught[0].filename == __file__ and step.backend == "numpy"
    with pytest.raises(sg.BackendError, match=reason):
        sg.load(path, backend="native")


def test_without_its_code_a_file_loads_none(saved, tmp_path, lose_the_compiler):
    path, expected = saved
    assert losses(sg.load(path, native_code=False, backend="native")) == expected
    lose_the_compiler()
    with pytest.warns(RuntimeWarning, match="numpy"):
        step = sg.load(path, native_code=False)
    np.testing.assert_allclose(losses(step), expected, rtol=1e-5)
    step.save(tmp_path / "again.sg")
    assert checkpoint.read_function(tmp_path / "again.sg")["code"] == []


def test_code_survives_a_machine_that_cannot_run_it(saved, tmp_path, lose_the_compiler):
    lose_the_compiler()
    sg.load(saved[0], backend="numpy").save(tmp_path / "again.sg")
    assert losses(sg.load(tmp_path / "again.sg", backend="native")) == saved[1]


def test_sizes_without_code_run_on_numpy_after_one_warning(tmp_path, lose_the_compiler):
    x, total = sg.input("x", ("rows", "columns")), sg.state(np.float32(0), name="total")
    step = sg.compile([x], F.sum(x, 0), updates={total: total + F.sum(x * 0.5)}, backend="native")
    step.save(tmp_path / "step.sg", sizes=[{"rows": 1, "columns": 1}])
    lose_the_compiler()
    loaded, strict = sg.load(tmp_path / "step.sg"), sg.load(tmp_path / "step.sg", backend="native")
    shapes, ran_on = [(1, 1), (30, 20), (1, 1), (40, 30), (30, 20), (1, 1)], []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for shape in shapes:
            assert loaded(np.ones(shape)).tolist() == [shape[0]] * shape[1]
            ran_on.append(loaded.backend)
    assert ran_on == ["native", "numpy", "native", "numpy", "numpy", "native"]
    assert len(caught) == 1 and "these sizes need new code" in str(caught[0].message)
    assert loaded.state["total"].value == sum(rows * columns for rows, columns in shapes) / 2
    with pytest.raises(sg.BackendError, match="these sizes need new code"):
        strict(np.ones((30, 20)))
    with pytest.raises(sg.BackendError, match="these sizes need new code"):
        loaded.save(tmp_path / "more.sg", sizes=[{"rows": 30, "columns": 20}])


@pytest.mark.parametrize("options", [{"check_numerics": True}, {"optimize": False}, {"memory_limit": 10**6}])
def test_options_are_kept(options, tmp_path, lose_the_compiler):
    x = sg.input("x", ("n", 3))
    summed = sg.scan(lambda total, row: (total + row, None), np.zeros(3, "f4"), x)[0]
    sg.compile([x], summed, backend="native", threads=3, **options).save(tmp_path / "step.sg")
    lose_the_compiler()
    loaded = sg.load(tmp_path / "step.sg")
    assert loaded(np.ones((7, 3))).tolist() == [7, 7, 7]
    assert (loaded.backend, loaded.threads) == ("native", 3)
    assert {name: getattr(loaded.options, name) for name in options} == options
    assert sg.load(tmp_path / "step.sg", threads=1).threads == 1


@pytest.mark.parametrize("sizes", [{"batch": (3, 1)}, [1], [{"rows": 1}], [{"batch": -1}], 4])
def test_bad_sizes_are_refused(sizes, tmp_path):
    with pytest.raises(sg.Error, match="batch"):
        training("numpy")[0].save(tmp_path / "step.sg", sizes=sizes)
    assert not list(tmp_path.iterdir())


def test_a_saved_range_needs_no_compiler_at_any_of_its_sizes(tmp_path, lose_the_compiler):
    step, _, _ = training("native")
    step.save(tmp_path / "step.sg", sizes={"batch": (1, 20)})
    expected = [step(*batch(size, size=size)) for size in range(1, 21)]
    lose_the_compiler()
    loaded = sg.load(tmp_path / "step.sg", backend="native")
    assert [loaded(*batch(size, size=size)) for size in range(1, 21)] == expected


@pytest.mark.skipif(host.SYSTEM != "linux x86_64", reason="reads the processor's flags from Linux")
def test_avx_vnni_is_used_only_where_it_runs_and_is_saved_beside_plain_avx2(monkeypatch):
    monkeypatch.setattr(host, "may_have_avx_vnni", lambda: True)
    monkeypatch.setenv("STATICGRAPH_CFLAGS", "-DASKS_AGAIN")
    assert ("avxvnni" in find_toolchain().cpu.features) == ("avx_vnni" in Path("/proc/cpuinfo").read_text().split())
    monkeypatch.setenv("STATICGRAPH_CFLAGS", "-mavxvnni")
    assert any("processor model" in need for need in find_toolchain().needs)
    assert "avxvnni" not in find_avx2_toolchain().cpu.features


@pytest.mark.skipif(find_avx2_toolchain() is None, reason="the compiler does not build for AVX-512")
def test_a_processor_without_avx512_runs_the_saved_code(saved, lose_the_compiler, monkeypatch):
    path, expected = saved
    lose_the_compiler()
    monkeypatch.setattr(host, "lacking", lambda needs: [need for need in needs if "avx512" in need.lower()])
    loaded = sg.load(path, backend="native")
    assert loaded._backend.target.cpu.vector_bytes == 32
    np.testing.assert_allclose(losses(loaded), expected, rtol=1e-5)
