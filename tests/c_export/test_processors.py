"""A CNN, an LSTM and a transformer train to Python's losses and weights on each processor."""

import ctypes
import ctypes.util
import platform
import re

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
from staticgraph.backends.native import backend as native
from staticgraph.passes.planning import narrow
from tests.c_export.machines import MACHINES, ZIG, call, check_footprint, defined, on_the_board, trace
from tests.c_export.models import BATCH, MODELS, training

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")


def check_training(machine, name, folder, trained=slice(None)):
    step, batches = training(name, trained, threads=2)
    sg.export_c(step, folder, processor=MACHINES[machine].processor, batch=BATCH)
    got = trace(MACHINES[machine], folder, batches)
    oracle, _ = training(name, trained, optimize=False)
    np.testing.assert_allclose(np.ravel(got.outputs), [oracle(*batch) for batch in batches], rtol=1e-5)
    step.load_state(got.checkpoint)
    if MACHINES[machine].processor != "portable":
        assert (folder / "model.safetensors").read_bytes() == got.checkpoint.read_bytes()
    for key, variable in oracle.state.items():
        np.testing.assert_allclose(step.state[key].value, variable.value, rtol=1e-4, atol=1e-5, err_msg=key)
    return got


def check_symbols(folder, nm):
    libm = ctypes.CDLL(ctypes.util.find_library("m"))
    libc = ctypes.CDLL(ctypes.util.find_library("c"))
    for symbol in call(folder, nm, "--undefined-only", "--just-symbols", "model.o").split():
        is_helper = re.fullmatch(r"mem(cpy|move|set|cmp)|__aeabi_\w+|__stack_chk_\w+|_GLOBAL_OFFSET_TABLE_", symbol)
        assert is_helper or (hasattr(libm, symbol) and not hasattr(libc, symbol)), symbol


@pytest.mark.parametrize("name", MODELS)
@on_the_board
def test_on_a_cortex_m4(name, tmp_path):
    check_footprint(tmp_path, check_training("cortex-m4", name, tmp_path).stack_bytes)
    check_symbols(tmp_path, "arm-none-eabi-nm")


@pytest.mark.parametrize("name", MODELS)
def test_portable_c_on_this_machine(name, tmp_path):
    """With the first half of the weights frozen."""
    got = check_training("portable", name, tmp_path, slice(4, None))
    assert 0 < got.stack_bytes <= defined(tmp_path, "STACK_BYTES")
    check_symbols(tmp_path, "nm")


@pytest.mark.parametrize("name", ["cnn", "transformer"])
def test_narrow_memory_in_portable_c(name, tmp_path, monkeypatch):
    monkeypatch.setattr(narrow, "LEAST_BYTES", 0)
    step, batches = training(name, precision="bfloat16")
    sg.export_c(step, tmp_path, processor="portable", batch=BATCH)
    got, (oracle, _) = trace(MACHINES["portable"], tmp_path, batches), training(name, optimize=False)
    np.testing.assert_allclose(np.ravel(got.outputs), [oracle(*batch) for batch in batches], rtol=0.02)
    assert got.stack_bytes <= defined(tmp_path, "STACK_BYTES")
    sg.export_c(oracle, tmp_path / "wide", processor="portable", batch=BATCH)
    assert defined(tmp_path, "RAM_BYTES") < defined(tmp_path / "wide", "RAM_BYTES")


@pytest.mark.parametrize("name", MODELS)
def test_as_webassembly(name, tmp_path):
    check_training("wasm32", name, tmp_path)


def test_portable_c_through_clang(tmp_path):
    check_training("portable-wasm32", "lstm", tmp_path)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.cross
def test_on_aarch64(name, tmp_path):
    check_training("aarch64", name, tmp_path)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.cross
def test_on_a_big_endian_processor(name, tmp_path):
    check_training("powerpc", name, tmp_path, slice(4, None))


@on_x86
def test_on_x86_64_v3(tmp_path):
    check_training("x86-64-v3", "lstm", tmp_path)
    assert "__cpu_" not in call(tmp_path, "nm", "model.o")  # Zig links a table of features that nothing fills.


@on_x86
@pytest.mark.parametrize("compiler", [["cc"], [*ZIG, "-mcpu=baseline"]], ids=["cc", "zig"])
@pytest.mark.cross
def test_only_an_old_processor_is_called_old(compiler, tmp_path):
    sg.export_c(training("lstm")[0], tmp_path, processor="x86-64-v3", batch=BATCH)
    call(tmp_path, *compiler, "-O2", "main.c", "model.c", "-lm", "-pthread", "-o", "a.out")
    assert call(tmp_path, "qemu-x86_64", "-cpu", "Haswell", "./a.out").count("step") == 3
    for old in "Nehalem", "IvyBridge":
        with pytest.raises(AssertionError, match="too old"):
            call(tmp_path, "qemu-x86_64", "-cpu", old, "./a.out")


@on_x86
@pytest.mark.cross
def test_on_windows(tmp_path, monkeypatch):
    for name, value in {"PREFIX": tmp_path / "wine", "DEBUG": "-all", "DLLOVERRIDES": "mscoree,mshtml="}.items():
        monkeypatch.setenv(f"WINE{name}", str(value))
    check_training("windows", "cnn", tmp_path)


def test_clang_vectorizes_square_roots(tmp_path):
    x = sg.input("x", (1000,))
    sg.export_c(sg.compile([x], F.sqrt(x) + 1, backend="numpy", threads=1), tmp_path, processor="x86-64-v3")
    call(tmp_path, *ZIG, "-target", "x86_64-linux-gnu", "-O2", "-fmath-errno", "-S", "model.c", "-o", "model.s")
    assert re.search(r"vsqrtps.*ymm", (tmp_path / "model.s").read_text())


@pytest.mark.parametrize("processor", ["x86-64-v3", "aarch64", "wasm32", "portable"])
def test_the_exporting_machine_does_not_matter(processor, tmp_path, monkeypatch):
    sg.export_c(training("cnn", threads=2)[0], tmp_path / "here", processor=processor, batch=BATCH)
    monkeypatch.setattr(native, "find_toolchain", lambda: pytest.fail("it asked the compiler"))
    monkeypatch.setattr("staticgraph.backends.native.cpu._cache_bytes", lambda: 256 << 10)
    sg.export_c(training("cnn", threads=2)[0], tmp_path / "there", processor=processor, batch=BATCH)
    assert (tmp_path / "here/model.c").read_bytes() == (tmp_path / "there/model.c").read_bytes()
