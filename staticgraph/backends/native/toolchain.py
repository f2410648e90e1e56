"""Finding a C compiler, and running it."""

from __future__ import annotations

import functools
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from staticgraph.backends.cache import digest
from staticgraph.backends.native.cpu import Cpu, from_macros
from staticgraph.errors import BackendError

ADVICE = (
    "install a C compiler (Debian and Ubuntu: apt install gcc; macOS: xcode-select --install; "
    "or on either: pip install ziglang), or name one in CC"
)
# No -ffast-math: these only drop errno and traps, which keep loops from vectorizing.
FLAGS = ("-std=gnu11", "-O2", "-fPIC", "-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing", "-pipe")
GCC_FLAGS = (
    *("-ftree-vectorize", "-fvect-cost-model=dynamic", "-fno-tree-loop-distribute-patterns"),
    *("-fno-thread-jumps", "-fno-tree-pre"),  # They turn selections into branches, which do not vectorize.
)


@dataclass(frozen=True)
class Toolchain:
    command: tuple[str, ...]
    flags: tuple[str, ...]
    version: str
    cpu: Cpu
    fingerprint: str  # Of the compiler, its flags and the processor that it builds for.

    @property
    def vector_bytes(self) -> int:
        return self.cpu.vector_bytes

    def build(self, source: Path, library: Path, contract: bool) -> None:
        """``contract`` allows fused multiply-adds. In elementwise code they would break ``a*b - max(a*b)``."""
        contraction = f"-ffp-contract={'fast' if contract else 'off'}"
        link = ("-shared", source.name, "-o", library.name, "-lm", "-pthread")
        _run([*self.command, *self.flags, contraction, *link], source.parent)


def _run(command: Sequence[str], folder: Path | None = None) -> str:
    # A sanitizer that was preloaded for the kernels has no business in the compiler.
    environment = {k: v for k, v in os.environ.items() if k != "LD_PRELOAD" or "san" not in v}
    try:
        done = subprocess.run(
            command,
            input="",
            capture_output=True,
            text=True,
            errors="replace",
            cwd=folder,
            env=environment,
            check=False,
        )
    except OSError as error:
        raise BackendError(f"the C compiler {command[0]!r} cannot be started ({error.strerror}); {ADVICE}") from None
    if done.returncode:
        raise BackendError(
            f"the C compiler {command[0]!r} failed with status {done.returncode}: {done.stderr[:2000].strip()}"
        )
    return done.stdout


def _commands(named: str, path: str) -> list[tuple[str, ...]]:
    if named:
        program, *options = shlex.split(named)
        return [
            (os.path.abspath(shutil.which(program, path=path) or program) if os.sep in program else program, *options)
        ]
    found = [(place,) for name in ("cc", "gcc", "clang") if (place := shutil.which(name, path=path))]
    return found + [(sys.executable, "-m", "ziglang", "cc")] * (importlib.util.find_spec("ziglang") is not None)


def _probe(command: tuple[str, ...], extra: tuple[str, ...]) -> Toolchain:
    x86 = platform.machine().lower() in ("x86_64", "amd64")
    chosen = any(flag.startswith(("-march=", "-mcpu=", "-target", "--target")) for flag in command + extra)
    native = ("-march=native",) if x86 and not chosen else ()
    listing = _run([*command, *native, *extra, "-dM", "-E", "-x", "c", os.devnull])
    macros = {words[1]: words[-1] for line in listing.splitlines() if len(words := line.split(maxsplit=2)) > 1}
    if "__GNUC__" not in macros or macros.get("__SIZEOF_LONG__") != "8":
        raise BackendError(f"{command[0]!r} is not GCC or Clang for a 64-bit Unix; {ADVICE}")
    flags = FLAGS + native + (() if "__clang__" in macros else GCC_FLAGS)
    if "ziglang" in command:
        flags += ("-fno-sanitize=undefined", "-g0")  # Zig turns both on by default.
    if "__AVX512F__" in macros:
        flags += ("-mprefer-vector-width=512",)  # Else compilers split these vectors in two.
    version = macros.get("__VERSION__", "").strip('"')
    label = version if "__clang__" in macros else f"GCC {version}"
    fingerprint = digest(*command, *flags, *extra, *sorted(listing.splitlines()))
    return Toolchain(command, flags + extra, label, from_macros(macros), fingerprint)


@functools.cache
def _find(named: str, extra: str, path: str) -> Toolchain | str:
    reason = f"no C compiler was found; {ADVICE}"
    try:
        commands, flags = _commands(named, path), tuple(shlex.split(extra))
    except ValueError as error:
        return f"CC or STATICGRAPH_CFLAGS cannot be split into words: {error}"
    for command in commands:
        try:
            return _probe(command, flags)
        except BackendError as error:
            reason = str(error) if ADVICE in str(error) else f"{error}; {ADVICE}"
    return reason


def find_toolchain() -> Toolchain:
    """``CC``, else the system's compiler, else the ziglang package. ``STATICGRAPH_CFLAGS`` adds flags."""
    settings = (os.environ.get(name, "").strip() for name in ("CC", "STATICGRAPH_CFLAGS", "PATH"))
    found = _find(*settings)
    if isinstance(found, str):
        raise BackendError(found)
    return found
