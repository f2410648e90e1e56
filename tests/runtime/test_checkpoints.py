import os
import signal
import threading
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import staticgraph as sg
from staticgraph import nn
from tests.runtime.models import batch, bits, classifier, run_python, training

VERSION_1 = Path(__file__).parent / "files" / "state-v1.safetensors"
VERSION_2 = VERSION_1.with_name("state-v2.safetensors")
posix = pytest.mark.skipif(os.name != "posix", reason="needs signals, links and resource limits")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


def test_metadata_that_could_not_be_loaded_is_refused_and_the_old_file_stays(path):
    count = sg.state(np.zeros(2, "float32"), name="count")
    function = sg.compile([], count, updates={count: count + 1}, backend="numpy")
    function.save_state(path, {"note": "é"})
    with pytest.raises(sg.FormatError, match="nothing was written"):
        function.save_state(path, {"note": "é" * 17_000_000})  # Each takes six bytes in the header.
    assert function.load_state(path) == {"note": "é"}


def test_resumed_run_in_a_new_process_matches_bit_for_bit(backend, path, tmp_path):
    step, _, opt = training(backend)
    for index in range(7):
        if index == 3:
            opt.lr = 0.003
            step.save_state(path, {"next": "3"})
        step(*batch(index))
    step.save_state(tmp_path / "unbroken")
    resume = """if True:
        import sys
        from tests.runtime.models import batch, training
        training(sys.argv[1], hidden=2)  # Names must not depend on what the process built before.
        step, _, _ = training(sys.argv[1], seed=99)
        for index in range(int(step.load_state(sys.argv[2])["next"]), 7):
            step(*batch(index))
        step.save_state(sys.argv[2])
    """
    done = run_python(resume, backend, path, PYTHONHASHSEED="7")
    assert done.returncode == 0, done.stderr
    assert path.read_bytes() == (tmp_path / "unbroken").read_bytes()


def test_load_reaches_a_function_that_has_already_run(backend, path):
    step, _, _ = training(backend)
    step.save_state(path)
    first = [step(*batch(index)) for index in range(2)]
    assert step.load_state(str(path)) == {}
    assert [step(*batch(index)) for index in range(2)] == first


def test_extra_variables_come_back_and_a_module_skips_them(path):
    layer, x = nn.Linear(2, 2, nobias=True, initialW=3), sg.input("x", (1, 2))
    count = sg.state(np.int32(0), "count")
    function = sg.compile([x], layer(x), backend="numpy")
    function.save_state(path, {"epoch": "4"}, extra={"best/W": sg.state(np.full((2, 2), 7, "f4"))})
    stored, best = sg.read_checkpoint(path), sg.state(np.zeros((2, 2), "f4"))
    fresh = nn.Linear(2, 2, nobias=True)
    fresh.load(path)
    path.unlink()
    assert (fresh.W.value == 3).all() and stored.arrays.keys() == {"W", "best/W"}
    with pytest.raises(sg.FormatError, match=f"(?s){path.name}.*unexpected: best/W"):
        function.load_state(stored)
    assert function.load_state(stored, extra={"best/W": best}) == {"epoch": "4"}
    assert (best.value == 7).all()
    assert sg.compile([x], layer(x), updates={count: count + 1}, backend="numpy").updated == {"count": count}


@pytest.mark.parametrize(
    ("extra", "cause"), [({"w": sg.state(1)}, "has that name too"), ({"v": 1}, "a variable"), ([1], "a dict")]
)
def test_bad_extra_variables_are_refused(path, extra, cause):
    with pytest.raises(sg.Error, match=cause):
        sg.compile([], sg.state(0, "w"), backend="numpy").save_state(path, extra=extra)
    assert not path.exists()


def test_file_is_plain_safetensors_with_a_version(path):
    step, model, _ = training("numpy")
    step.save_state(path, {"epoch": "2"})
    with safetensors.safe_open(path, "np") as file:
        assert file.metadata()["staticgraph.format_version"] == "2"
        assert file.metadata()["epoch"] == "2"
        np.testing.assert_array_equal(file.get_tensor("0.W"), model[0].W.value)
        assert {"0.W.adam.m", "1.avg_var", "adam.lr", "adam.t", "random"} < set(file.keys())


@pytest.mark.parametrize("file", [VERSION_1, VERSION_2], ids=["1", "2"])
def test_file_of_each_version_loads(file):
    step, model, opt = training("numpy", seed=5)
    assert step.load_state(file) == {"epoch": "1"}
    np.testing.assert_array_equal(model[0].W.value, np.arange(20).reshape(5, 4))
    assert (opt.lr, step.state["adam.t"].value[0], step.state["random"].value[1]) == (0.25, 2, 2)
    assert classifier().load(file) == {"epoch": "1"}


def test_checksum_is_the_crc_of_the_file_with_blank_digits(path):
    training("numpy")[0].save_state(path, {"note": "é"})
    with safetensors.safe_open(path, "np") as file:
        digits = file.metadata()["staticgraph.checksum"]
    assert int(digits, 16) == zlib.crc32(path.read_bytes().replace(digits.encode(), b"00000000", 1))


def test_every_flipped_bit_is_refused(path):
    saved = sg.compile([], [sg.state(np.float32([[1, 2]]), "a"), sg.state(np.int32(3), "b")], backend="numpy")
    saved.save_state(path, {"epoch": "1"})
    whole = path.read_bytes()
    with path.open("r+b", buffering=0) as file:
        for bit in range(8 * len(whole)):
            damaged = bytearray(whole)
            damaged[bit // 8] ^= 1 << bit % 8
            file.seek(0)
            file.write(damaged)
            with pytest.raises(sg.FormatError):
                saved.load_state(path)


@pytest.mark.parametrize(
    "edits",
    [
        {b'version":"2"': b'version":"1"'},
        {b'version":"2"': b'version":"1"', b"staticgraph.checksum": b"xtaticgraph.checksum"},
        {b"staticgraph.format": b"xtaticgraph.format", b"staticgraph.checksum": b"xtaticgraph.checksum"},
    ],
)
def test_damage_to_the_own_keys_does_not_turn_the_check_off(path, edits):
    content = VERSION_2.read_bytes()
    for old, new in edits.items():
        content = content.replace(old, new)
    path.write_bytes(content)
    with pytest.raises(sg.FormatError, match="damaged"):
        classifier().load(path)


@pytest.mark.parametrize("keeps_metadata", [False, True])
def test_file_rewritten_by_the_library_loads(path, keeps_metadata):
    with safetensors.safe_open(VERSION_2, "np") as file:
        metadata = file.metadata() if keeps_metadata else {"epoch": "1"}
    safetensors.numpy.save_file(safetensors.numpy.load_file(VERSION_2), path, metadata)
    assert training("numpy")[0].load_state(path) == {"epoch": "1"}


def test_newer_version_is_refused(path):
    safetensors.numpy.save_file(safetensors.numpy.load_file(VERSION_1), path, {"staticgraph.format_version": "3"})
    with pytest.raises(sg.FormatError, match="version 3.*upgrade"):
        training("numpy")[0].load_state(path)


def test_any_name_dtype_and_shape_comes_back(path):
    names = ["__metadata__", "", "staticgraph.escaped:1", 'a/b\n"\0', "重み", "\udc80", "staticgraph.format_version"]
    values = [np.float16([1.5]), np.array(True), np.zeros((0, 2)), np.int64([2**62]), np.float32([-0.0, np.nan])]
    values += [np.uint8([255]), np.int32([[1], [2]])]
    saved = sg.compile([], list(map(sg.state, values, names)), backend="numpy")
    saved.save_state(path, {name: name for name in names})
    loaded = sg.compile([], [sg.state(np.zeros_like(v), name) for v, name in zip(values, names)], backend="numpy")
    assert loaded.load_state(path) == {name: name for name in names}
    assert bits(loaded) == {name: value.tobytes() for name, value in zip(names, values)}


def test_mismatch_lists_every_difference_and_loads_nothing(path):
    training("numpy", seed=1, hidden=7)[0].save_state(path)
    arrays = safetensors.numpy.load_file(path)
    arrays["stray"], arrays["4.b"] = arrays.pop("adam.t"), arrays["4.b"].astype("f8")
    safetensors.numpy.save_file(arrays, path)
    step, _, _ = training("numpy")
    before = bits(step)
    with pytest.raises(sg.FormatError) as refusal:
        step.load_state(path)
    for line in (
        "missing: adam.t int64(6,)",
        "unexpected: stray int64(6,)",
        "0.W is stored as float32(7, 4), expected float32(5, 4)",
        "4.b is stored as float64(3,), expected float32(3,)",
    ):
        assert line in str(refusal.value)
    assert bits(step) == before


def test_truncated_or_foreign_file_loads_nothing(path):
    whole, (step, model, _) = VERSION_1.read_bytes(), training("numpy")
    before = bits(step)
    cuts = [whole[:length] for length in (*range(0, len(whole), 97), len(whole) - 1)]
    for content in (*cuts, whole + b"x", b"\xff" * 8 + whole[8:], b"PK\x03\x04 no archive"):
        path.write_bytes(content)
        for load in (step.load_state, model.load):
            with pytest.raises(sg.FormatError, match="state.safetensors"):
                load(path)
    assert bits(step) == before


def test_bad_paths_and_metadata_are_refused(path, tmp_path):
    step, _, _ = training("numpy")
    with pytest.raises(FileNotFoundError) as refusal:
        step.load_state(path)
    assert isinstance(refusal.value, sg.FormatError)
    for target in (tmp_path, tmp_path / "absent" / "state"):
        with pytest.raises(sg.FormatError, match="cannot write"):
            step.save_state(target)
    with pytest.raises(sg.DTypeError, match="strings"):
        step.save_state(path, {"epoch": 3})
    with pytest.raises(sg.DTypeError, match="path"):
        step.save_state(None)
    assert not list(tmp_path.iterdir())


@posix
@pytest.mark.parametrize("killed", [False, True], ids=["full disk", "kill"])
def test_save_that_stops_halfway_leaves_the_old_file(path, tmp_path, killed):
    """Past the limit on a file's size the system fails the write, or kills the process, as the signal is set."""
    path.write_bytes(VERSION_1.read_bytes())
    save = f"""if True:
        import resource, signal, sys
        from tests.runtime.models import training
        step, _, _ = training("numpy")
        signal.signal(signal.SIGXFSZ, signal.{"SIG_DFL" if killed else "SIG_IGN"})
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        step.save_state(sys.argv[1])
    """
    done = run_python(save, path, PYTHONDONTWRITEBYTECODE="1")
    assert path.read_bytes() == VERSION_1.read_bytes()
    if killed:
        assert done.returncode == -signal.SIGXFSZ
    else:
        assert f"cannot write {path}" in done.stderr
        assert list(tmp_path.iterdir()) == [path]


@posix
def test_save_keeps_links_and_permissions(path, tmp_path):
    path.touch(0o600)
    (link := tmp_path / "latest").symlink_to(path)
    step, _, _ = training("numpy")
    step.save_state(link, {"through": "link"})
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert step.load_state(path) == {"through": "link"}


def test_save_during_training_holds_one_whole_step(backend, path):
    a, b = sg.state(np.zeros(50_000, "f4"), "a"), sg.state(np.zeros(50_000, "f4"), "b")
    step = sg.compile([], [], updates={a: a + 1, b: b - 1}, backend=backend)
    step()
    worker = threading.Thread(target=lambda: [step() for _ in range(500)])
    worker.start()
    for _ in range(10):
        step.save_state(path)
        stored = safetensors.numpy.load_file(path)
        assert {*stored["a"].tolist(), *(-stored["b"]).tolist()} == {stored["a"][0]}
    worker.join()
