"""Which copy of an NVIDIA library is taken where several releases of CUDA are installed."""

import ctypes
import sys
from types import SimpleNamespace

import pytest

import staticgraph as sg
from staticgraph.backends.cupy import libraries, nvrtc

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the names and folders are those of Linux")
WHEELS = {12: "nvidia/cuda_nvrtc/lib/libnvrtc.so.12", 13: "nvidia/cu13/lib/libnvrtc.so.13"}


def install(monkeypatch, release, finder_takes):
    runtime = SimpleNamespace(runtimeGetVersion=lambda: release * 1000 + 90)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=SimpleNamespace(runtime=runtime)))
    finder = SimpleNamespace(load_nvidia_dynamic_lib=lambda name: SimpleNamespace(abs_path=finder_takes))
    monkeypatch.setitem(sys.modules, "cuda.pathfinder", finder)


@pytest.mark.parametrize("release", WHEELS)
def test_the_wheel_of_cupys_release_is_taken(monkeypatch, tmp_path, release):
    for file in WHEELS.values():
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).touch()
    install(monkeypatch, release, str(tmp_path / WHEELS[13]))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(ctypes, "CDLL", str)
    assert libraries.load("nvrtc") == str(tmp_path / WHEELS[release])


def test_the_builtins_of_nvrtc_are_loaded_before_it(monkeypatch, tmp_path):
    nvrtc_file, loaded = tmp_path / WHEELS[13], []
    builtins = nvrtc_file.with_name("libnvrtc-builtins.so.13.0")
    nvrtc_file.parent.mkdir(parents=True)
    nvrtc_file.touch()
    builtins.touch()
    install(monkeypatch, 13, str(nvrtc_file))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(ctypes, "CDLL", loaded.append)
    libraries.load("nvrtc")
    assert loaded == [str(builtins), str(nvrtc_file)]


def test_the_real_nvrtc_12_compiles_for_a_gpu_that_13_has_dropped(monkeypatch):
    install(monkeypatch, 12, WHEELS[13])
    assert nvrtc.Compiler().compile("__global__ void f() {}", "sm_70").startswith(b"\x7fELF")


def test_without_a_wheel_only_a_library_of_the_same_release_is_taken(monkeypatch):
    installed = {"/cuda/libcublas.so.13.1", "libcublas.so.12"}

    def open_library(path):
        if path not in installed:
            raise OSError(path)
        return path

    monkeypatch.setattr(sys, "path", [])
    monkeypatch.setattr(ctypes, "CDLL", open_library)
    for release, expected in ((13, "/cuda/libcublas.so.13.1"), (12, "libcublas.so.12")):
        install(monkeypatch, release, "/cuda/libcublas.so.13.1")
        assert libraries.load("cublas") == expected
    installed.remove("libcublas.so.12")
    with pytest.raises(sg.BackendError, match=r"built for CUDA 12.*libcublas.so.13.*cupy-cuda12x"):
        libraries.load("cublas")
