"""Kernels for other vector widths than this machine's, and from another compiler."""

import platform
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from staticgraph.backends.native import backend as native
from staticgraph.backends.native.cpu import Cpu
from staticgraph.backends.native.source import compose
from staticgraph.backends.native.target import NativeTarget
from staticgraph.backends.native.toolchain import find_toolchain
from staticgraph.backends.native.unit import SERIAL, Unit
from staticgraph.backends.options import CompileOptions
from staticgraph.runtime.planner import Planner
from tests import small_workloads

ZIG = [sys.executable, "-m", "ziglang", "cc"]
PROCESSORS = {"sse2": Cpu(), "avx512": Cpu(("avx512f",), 1 << 20), "neon": Cpu(("neon",))}
PROCESSORS["portable"] = Cpu(("portable",))


def losses(name, **options):
    work = small_workloads.build(name)
    step = work.step(**options)
    return [step(*work.batch(5)) for _ in range(2)]


@pytest.mark.parametrize("cpu", PROCESSORS.values(), ids=PROCESSORS)
def test_the_tiles_of_other_processors(cpu, monkeypatch):
    """The compiler splits vectors that this machine lacks, so their blocking and edges run anywhere."""
    toolchain = find_toolchain()
    other = type(toolchain)(toolchain.command, toolchain.flags, "", cpu, f"{toolchain.fingerprint}{cpu}")
    monkeypatch.setattr(native, "find_toolchain", lambda: other)
    np.testing.assert_allclose(losses("grouped", backend="native"), losses("grouped", backend="numpy"), rtol=1e-4)


def test_ziglang(monkeypatch):
    monkeypatch.setenv("CC", subprocess.list2cmdline(ZIG))
    np.testing.assert_allclose(losses("lenet", backend="native"), losses("lenet", backend="numpy"), rtol=1e-4)


def test_compiles_for_the_other_architecture(tmp_path: Path):
    step, printer = (
        small_workloads.build("resnet20").step(),
        NativeTarget(CompileOptions(threads=2), PROCESSORS["neon"]),
    )
    (tmp_path / "step.c").write_text(
        native.source(Planner(step.step, printer, step.options).exact((16,)).program, printer)
    )
    target = "aarch64-linux-gnu" if platform.machine() == "x86_64" else "x86_64-linux-gnu"
    command = [*ZIG, "-target", target, "-O1", "-Wall", "-Werror", "-c", "step.c"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[:2000]


@pytest.mark.parametrize("dialect", [[], ["-DSG_PLAIN_C"]], ids=["gnu", "plain"])
def test_every_driver_is_c11_when_portable(dialect):
    templates = ("matmul.h", "convolution.h", "filter_gradient.h", "attention_gradient.h", "scatter.h", "sort.h")
    templates += ("linalg.h", "fourier.h")
    units = [Unit("", name, operand=real) for name in templates for real in ("float", "double")]
    text = compose(
        [SERIAL, *(Unit("", name) for name in ("scalar_wide.h", "loop.h", "put.h")), *units],
        PROCESSORS["portable"],
    )

    def compiler(*flags):
        return subprocess.run(
            ["cc", *dialect, *flags, "-xc", "-"], input=text, capture_output=True, text=True, check=False
        )

    assert compiler("-std=c11", "-pedantic", "-Wall", "-Werror", "-fsyntax-only").stderr == ""
    if dialect:
        own = compiler("-E").stdout
        own = own[own.index("typedef struct sg_runner") :]
        assert not re.findall(r"__attribute__|__asm|__atomic|__builtin_(?!inf|nan|isnan)|#pragma|\blong\b", own)
