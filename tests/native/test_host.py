"""What differs by system, as far as one system can check it. tests/cross/hosts.sh runs the others."""

import shutil
import subprocess
import sys

import pytest

from staticgraph.backends.native import host
from staticgraph.backends.native.cpu import from_macros
from staticgraph.backends.native.source import compose
from staticgraph.backends.native.toolchain import find_toolchain
from staticgraph.backends.native.unit import RUNTIME

ZIG = [sys.executable, "-m", "ziglang", "cc"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (r"C:\tools\new\clang.exe -O1", [r"C:\tools\new\clang.exe", "-O1"]),
        (r'"C:\Program Files\zig.exe" cc -I"D:\a b"', [r"C:\Program Files\zig.exe", "cc", r"-ID:\a b"]),
        (r"\\server\O'Brien\#1\gcc.exe", [r"\\server\O'Brien\#1\gcc.exe"]),
    ],
)
def test_a_windows_command_keeps_its_backslashes(text, words):
    assert host.split_words(text, windows=True) == words


def test_a_compiler_whose_path_has_spaces_needs_no_quotes(tmp_path, monkeypatch):
    (compiler := tmp_path / "my own cc").write_text(f'#!/bin/sh\nexec {" ".join(find_toolchain().command)} "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    assert find_toolchain().command == (str(compiler),)


@pytest.mark.skipif(host.ARCHITECTURE != "x86_64" or not shutil.which("gcc"), reason="needs GCC for x86-64")
@pytest.mark.parametrize(
    ("flags", "lacks", "is_for_one_model"),
    [("", "", False), ("-march=x86-64-v2", "AVX", False), ("-march=native", "", True), ("-mbmi2", "", True)],
)
def test_code_states_what_it_needs(flags, lacks, is_for_one_model, monkeypatch):
    monkeypatch.setenv("CC", "gcc")
    monkeypatch.setenv("STATICGRAPH_CFLAGS", flags)
    needs = find_toolchain().needs
    assert "SSE42" in needs and lacks not in needs and not host.lacking(needs)
    assert any("model" in need for need in needs) == is_for_one_model


def test_clang_takes_square_roots_without_a_call(tmp_path, monkeypatch):
    """Unless told that errno does not matter, it calls libm for negative numbers, and so does not vectorize."""
    monkeypatch.setenv("CC", subprocess.list2cmdline(ZIG))
    (tmp_path / "root.c").write_text("void f(float *x) { for (int i = 0; i < 64; i++) x[i] = __builtin_sqrtf(x[i]); }")
    subprocess.run([*ZIG, *find_toolchain().flags, "-S", "root.c", "-o", "root.s"], cwd=tmp_path, check=True)
    assert "sqrt" in (assembly := (tmp_path / "root.s").read_text()) and "sqrtf" not in assembly


@pytest.mark.parametrize("target", ["x86_64-windows-gnu", "aarch64-windows-gnu", "aarch64-macos", "x86_64-macos"])
def test_the_pool_compiles_for_other_systems(target, tmp_path):
    (tmp_path / "pool.c").write_text(compose([RUNTIME], from_macros(())))
    command = [*ZIG, "-target", target, "-std=gnu11", "-Wall", "-Werror", "-c", "pool.c", "-o", "pool.o"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[:2000]
