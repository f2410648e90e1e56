"""The compile cache and the choice of compiler, each seen from new processes."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
from staticgraph.backends.native.toolchain import Toolchain, find_toolchain

SCRIPT = """
import numpy as np, staticgraph as sg, staticgraph.functions as F
x = sg.input("x", ("n", 3))
f = sg.compile([x], F.sum(F.relu(x) * 2, 1))
g = sg.compile([x], x + 1)
assert (f(np.ones((4, 3), "f4")) == 6).all() and (g(np.ones((4, 3), "f4")) == 2).all()
print(f.backend)
"""


@pytest.fixture
def start(tmp_path):
    """Starts the script with a compiler that logs each build."""
    compiler = tmp_path / "logging-cc"
    real = " ".join(find_toolchain().command)
    compiler.write_text(f'#!/bin/sh\ncase "$*" in *-shared*) echo >> "{tmp_path}/builds";; esac\nexec {real} "$@"\n')
    compiler.chmod(0o755)

    def start(script=SCRIPT, **settings):
        plain = {k: v for k, v in os.environ.items() if k != "STATICGRAPH_BACKEND"}
        env = plain | {"CC": str(compiler), "STATICGRAPH_CACHE": str(tmp_path / "cache")} | settings
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, "-W", "always", "-c", script], env=env, **pipes)

    return start


def builds(tmp_path, *processes):
    for process in processes:
        out, errors = process.communicate(timeout=300)
        assert (process.returncode, out, errors) == (0, "native\n", "")
    log = tmp_path / "builds"
    count = len(log.read_text()) if log.exists() else 0
    log.unlink(missing_ok=True)
    return count


def test_processes_fill_one_cache_together(start, tmp_path):
    assert builds(tmp_path, *(start() for _ in range(3))) >= 3
    assert builds(tmp_path, start()) == 0
    assert builds(tmp_path, start(SCRIPT.replace("(4, 3)", "(7, 3)"))) == 0, "another batch size needs no compiler"


def test_a_warm_cache_needs_no_compiler(start, tmp_path):
    builds(tmp_path, start())
    assert builds(tmp_path, start(CC="/no/such/cc"), start(CC="/no/such/cc", STATICGRAPH_BACKEND="native")) == 0
    new = SCRIPT.replace("F.relu(x) * 2", "abs(x) * 2")
    out, errors = start(new, CC="/no/such/cc").communicate()
    assert out == "numpy\n" and errors.count("RuntimeWarning") == 1 and "install a C compiler" in errors
    assert "BackendError" in start(new, CC="/no/such/cc", STATICGRAPH_BACKEND="native").communicate()[1]


def test_a_cache_that_a_better_processor_filled_is_not_used(start, tmp_path):
    builds(tmp_path, start())
    other = "from staticgraph.backends.native import host; host.SYSTEM += ' of another kind'"
    plain = "from staticgraph.backends.native import host; host.features = frozenset"
    for change in (other, plain) if find_toolchain().needs[1:] else (other,):
        assert start(change + SCRIPT, CC="/no/such/cc").communicate()[0] == "numpy\n"


def test_damaged_and_foreign_files_are_not_loaded(start, tmp_path):
    cold, cache = builds(tmp_path, start()), tmp_path / "cache"

    def flip(path):
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data)

    def give_away(path):
        os.chown(path, 12345, -1) if os.geteuid() == 0 else path.chmod(0o666)

    damages = [("*.bin", flip), ("*.bin", lambda p: os.truncate(p, 5000)), ("*.key", flip), ("*.bin", give_away)]
    for pattern, damage in damages:
        for path in cache.glob(pattern):
            damage(path)
        assert builds(tmp_path, start()) == cold
    assert builds(tmp_path, start()) == 0


def test_a_folder_that_cannot_be_written_or_that_others_can(start, tmp_path):
    (tmp_path / "file").touch()
    assert builds(tmp_path, start(STATICGRAPH_CACHE=str(tmp_path / "file" / "cache"))) > 0
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache").chmod(0o777)
    builds(tmp_path, start())
    (own,) = (tmp_path / "cache").iterdir()
    assert own.stat().st_mode & 0o777 == 0o700


def test_the_size_limit_removes_only_our_files(start, tmp_path):
    (tmp_path / "cache").mkdir(0o700)
    (tmp_path / "cache" / "notes.txt").write_text("mine")
    builds(tmp_path, start(STATICGRAPH_CACHE_LIMIT="25000"))
    assert 4 < sum(path.stat().st_size for path in (tmp_path / "cache").iterdir()) <= 25004
    assert (tmp_path / "cache" / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("compiler", ["/no/such/cc", shutil.which("false")])
def test_no_compiler_warns_once_unless_native_was_asked_for(start, compiler):
    out, errors = start(CC=compiler).communicate()
    assert out == "numpy\n"
    assert errors.count("RuntimeWarning") == 1 and "install a C compiler" in errors
    asked = start(CC=compiler, STATICGRAPH_BACKEND="native")
    assert "BackendError" in asked.communicate()[1] and asked.returncode == 1


@pytest.mark.parametrize(("fails_on", "gives_way"), [("sg_kernel", True), ("sg_is_nan", False)])
def test_only_a_compiler_that_builds_nothing_counts_as_none(start, tmp_path, fails_on, gives_way):
    compiler, real = tmp_path / "failing-cc", " ".join(find_toolchain().command)
    refusal = f'case "$a" in *.c) grep -q {fails_on} "$a" && echo out of order >&2 && exit 1;; esac'
    compiler.write_text(f'#!/bin/sh\nfor a; do {refusal}; done\nexec {real} "$@"\n')
    compiler.chmod(0o755)
    out, errors = start(CC=str(compiler)).communicate()
    assert "out of order" in errors
    assert (out, errors.count("RuntimeWarning")) == (("numpy\n", 1) if gives_way else ("", 0))


def test_source_is_one_text_that_compiles(tmp_path):
    x = sg.input("*/ #error", ("n", 8, 9, 9))
    w = sg.parameter([[[[1.0] * 3] * 3] * 8] * 8, name="*/ #error")
    y = sg.CustomOp(abs, name="*/ #error")(F.convolution_2d(x, w))
    (tmp_path / "step.c").write_text(sg.compile([x], F.softmax(y)).source("native", n=2))
    command = [*find_toolchain().command, "-Wall", "-Werror", "-c", "step.c", "-o", "step.o"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[:2000]


def test_drivers_share_their_tile_loops(tmp_path, monkeypatch):
    monkeypatch.setenv("STATICGRAPH_CACHE", str(tmp_path))
    monkeypatch.setenv("STATICGRAPH_CFLAGS", "-O0 -DTILES", prepend=" ")
    texts, compile_file = [], Toolchain.compile
    monkeypatch.setattr(Toolchain, "compile", lambda *args: (texts.append(args[1].read_text()), compile_file(*args))[1])
    x = sg.input("x", (1, 2, 8, 8))
    assert (sg.compile([x], x @ x, backend="native")(np.ones(x.shape)) == 8).all()
    attends = sg.compile([x], F.scaled_dot_product_attention(x, x, x), backend="native")
    assert (attends(np.ones(x.shape)) == 1).all()
    assert sum("    check_igemm(p, first, end, 4);" in text for text in texts) == 1
