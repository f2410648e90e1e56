"""Finding a C compiler, and running it."""

from __future__ import annotations

import functools
import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from staticgraph.backends.native import host
from staticgraph.backends.native.cpu import Cpu, from_macros
from staticgraph.backends.native.host import ADVICE
from staticgraph.errors import BackendError
from staticgraph.files.cache import digest

# No -ffast-math: these only drop errno and traps, which keep loops from vectorizing.
FLAGS = ("-std=gnu11", "-O2", "-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing", "-pipe")
GCC_FLAGS = (
    *("-ftree-vectorize", "-fvect-cost-model=dynamic", "-fno-tree-loop-distribute-patterns"),
    *("-fno-thread-jumps", "-fno-tree-pre"),  # They turn selections into branches, which do not vectorize.
    "-falign-loops=32",  # Else the microkernel's speed depends on where it happens to lie.
    "-fno-schedule-insns",  # On ARM it moves loads up until the sums of a tile no longer fit the registers.
)


@dataclass(frozen=True)
class Toolchain:
    command: tuple[str, ...]  # Empty for one that is gone, and that only the cache remembers.
    flags: tuple[str, ...]
    version: str
    cpu: Cpu
    fingerprint: str  # Of the compiler, its flags and the processor that it builds for.
    needs: tuple[str, ...] = ()  # What a machine must have to run its code.

    @property
    def vector_bytes(self) -> int:
        return self.cpu.vector_bytes

    def compile(self, source: Path, contract: bool) -> Path:
        """``contract`` allows fused multiply-adds. In elementwise code they would break ``a*b - max(a*b)``."""
        compiler, built = host.compiler_call(self.command, _is_zig(self.command)), source.with_suffix(".o")
        contraction = f"-ffp-contract={'fast' if contract else 'off'}"
        _run([*compiler, *self.flags, contraction, "-c", source.name, "-o", built.name], source.parent)
        return built

    def link(self, objects: Sequence[Path]) -> Path:
        """They lie in one folder."""
        library, names = objects[0].with_suffix(host.LIBRARY_SUFFIX), [path.name for path in objects]
        _run(host.link_call(self.command, _is_zig(self.command), self.flags, names, library.name), library.parent)
        return library


def _is_zig(command: Sequence[str]) -> bool:
    return "cc" in command and ("ziglang" in command or Path(command[0]).stem in ("zig", "python-zig"))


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
        program, *options = [named] if os.path.isfile(named) else host.split_words(named)
        if os.path.dirname(program):  # It will run in another folder.
            program = os.path.abspath(shutil.which(program, path=path) or program)
        return [(program, *options)]
    found: list[tuple[str, ...]] = [(p,) for name in ("cc", "gcc", "clang") if (p := shutil.which(name, path=path))]
    zig: list[tuple[str, ...]] = []
    if importlib.util.find_spec("ziglang"):
        zig.append((sys.executable, "-m", "ziglang", "cc"))
    return zig + found if host.PREFERS_ZIG else found + zig


def _macros(call: Sequence[str]) -> dict[str, str]:
    listing = _run([*call, "-dM", "-E", "-x", "c", os.devnull])
    return {words[1]: words[-1] for line in listing.splitlines() if len(words := line.split(maxsplit=2)) > 1}


def _probe(command: tuple[str, ...], extra: tuple[str, ...]) -> Toolchain:
    is_zig = _is_zig(command)
    call, processor = host.compiler_call(command, is_zig), host.processor_flags(command + extra, is_zig)
    if processor and host.may_have_avx_vnni() and "__AVXVNNI__" in _macros([*call, "-march=native"]):
        processor += ("-mavxvnni",)
    macros = _macros([*call, *processor, *extra])
    if not macros.keys() & {"__GNUC__", "__clang__"} or not host.is_target_of(macros):
        raise BackendError(f"{command[0]!r} is not GCC or Clang for 64-bit {host.SYSTEM}; {ADVICE}")
    flags = FLAGS + host.FLAGS + processor + (() if "__clang__" in macros else GCC_FLAGS + host.GCC_FLAGS)
    if is_zig:
        flags += ("-fno-sanitize=undefined", "-g0")  # Zig turns both on by default.
    if "__AVX512F__" in macros:
        flags += ("-mprefer-vector-width=512",)  # Else compilers split these vectors in two.
    version = macros.get("__VERSION__", "").strip('"')
    label = version if "__clang__" in macros else f"GCC {version}"
    fingerprint = digest(*command, *flags, *extra, *map(" ".join, sorted(macros.items())))
    needs = host.needs_of(macros, command + extra)
    return Toolchain(command, flags + extra, label, from_macros(macros), fingerprint, needs)


@functools.cache
def _find(named: str, extra: str, path: str) -> Toolchain | str:
    reason = f"no C compiler was found; {ADVICE}"
    try:
        commands = _commands(named, path)
        flags = tuple(host.split_words(extra))
    except ValueError as error:
        return f"CC or STATICGRAPH_CFLAGS cannot be split into words: {error}"
    for command in commands:
        try:
            return _probe(command, flags)
        except BackendError as error:
            reason = str(error) if ADVICE in str(error) else f"{error}; {ADVICE}"
    return reason


def find_toolchain(more_flags: str = "") -> Toolchain:
    """``CC``, else the system's compiler, else the ziglang package. ``STATICGRAPH_CFLAGS`` adds flags."""
    named, extra, path = (os.environ.get(name, "").strip() for name in ("CC", "STATICGRAPH_CFLAGS", "PATH"))
    found = _find(named, f"{extra} {more_flags}".strip(), path)
    if isinstance(found, str):
        raise BackendError(found)
    return found


def find_avx2_toolchain() -> Toolchain | None:
    """The same compiler, if it builds for a newer x86-64 processor without having been told to."""
    usual = find_toolchain()
    newer = [f"-mno-{name}" for name in ("avx512f", "avxvnni") if name in usual.cpu.features]
    if not newer or any(flag.startswith(("-march", "-mcpu=n")) for flag in usual.flags):
        return None
    return find_toolchain(" ".join([*newer, "-mtune=generic"]))
