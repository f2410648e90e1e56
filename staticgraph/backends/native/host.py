"""All that the native backend does differently by operating system or processor. Its C counterpart is threads.h."""

from __future__ import annotations

import _ctypes
import contextlib
import ctypes
import functools
import importlib
import os
import platform
import re
import shlex
import sys
import sysconfig
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from staticgraph.backends.native.extensions import EXTENSIONS, enabled_by
from staticgraph.files.cache import digest

WINDOWS = sys.platform == "win32"
# Windows on ARM reports its own processor even to a Python for x86-64, which it emulates.
_MACHINE = sysconfig.get_platform().removeprefix("win-") if WINDOWS else platform.machine()
ARCHITECTURE = {"amd64": "x86_64", "arm64": "aarch64"}.get(_MACHINE, _MACHINE)
SYSTEM = f"{sys.platform} {ARCHITECTURE}"

ADVICE = (
    "install a C compiler (Windows, Linux or macOS: pip install ziglang; Debian and Ubuntu: apt install gcc; "
    "macOS: xcode-select --install), or name one in CC"
)
LIBRARY_SUFFIX = ".dll" if WINDOWS else ".so"
FLAGS = ("-DSG_EXPORT=__declspec(dllexport)",) if WINDOWS else ("-fPIC",)
# GCC spills AVX vectors to a stack that Windows aligns to only 16 bytes.
GCC_FLAGS = ("-Wa,-muse-unaligned-vector-move",) if WINDOWS else ()
PREFERS_ZIG = WINDOWS  # Whatever else is on the PATH there is likely to be a part of some other program.
LOCKS_LOADED_FILES = WINDOWS

# With Zig on Windows. Kernels need no start-up code, so they link straight to the system's DLLs.
_SYSTEM_DLLS = ("ucrtbase.dll", "kernel32.dll", "ntdll.dll")
_LINK_FLAGS = (
    *("-dll", "-noentry", "-nodefaultlib", "-Brepro"),
    *("-lldmingw", "-auto-import:no"),  # In this mode the linker reads a DLL without an import library.
    "-alternatename:_fltused=__ImageBase",  # Objects refer to it, and only a C runtime would read it.
)

_CHOOSES_PROCESSOR = ("-march=", "-mcpu=", "-target", "--target")
_ADDS_NO_OTHER_INSTRUCTIONS = re.compile(r"-m(arch|cpu)=(x86.64(.v[234])?|armv8-a|baseline)$|-m(no-|tune=|prefer-)")
_SIGNS_OF_A_MODEL = ("__PCLMUL__", "__SSE4A__", "__AVXVNNI__", "__ARM_FEATURE_CRC32")  # No general level has them.


def split_words(text: str, windows: bool = WINDOWS) -> list[str]:
    """As the system's shell would. On Windows, backslashes and apostrophes are a part of paths."""
    words = shlex.shlex(text, posix=True)
    words.whitespace_split, words.commenters = True, ""
    if windows:
        words.escape, words.quotes = "", '"'
    return list(words)


def _zig_tool(command: Sequence[str], tool: str) -> list[str]:
    """``zig cc`` builds a whole C runtime before its first DLL, and cannot run under Wine. Its parts need neither."""
    return [*command[: command.index("cc")], tool]


def compiler_call(command: Sequence[str], is_zig: bool) -> list[str]:
    if not (WINDOWS and is_zig):
        return list(command)
    return [*_zig_tool(command, "clang"), f"--target={ARCHITECTURE}-windows-msvc", *command[command.index("cc") + 1 :]]


def link_call(
    command: Sequence[str], is_zig: bool, flags: Sequence[str], objects: Sequence[str], library: str
) -> list[str]:
    if not (WINDOWS and is_zig):
        return [*command, *flags, "-shared", *objects, "-o", library, *(() if WINDOWS else ("-lm", "-pthread"))]
    system = [os.path.join(os.environ["SYSTEMROOT"], "System32", name) for name in _SYSTEM_DLLS]
    return [*_zig_tool(command, "lld-link"), *_LINK_FLAGS, *objects, *system, f"-out:{library}"]


def unload(library: ctypes.CDLL) -> None:
    getattr(_ctypes, "FreeLibrary" if WINDOWS else "dlclose")(library._handle)


@functools.cache
def features() -> frozenset[str]:
    """NumPy asks the processor itself, so this is also right in a virtual machine or an emulator."""
    detected = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    return frozenset(name for name, present in detected.items() if present)


def has_fast_bfloat16() -> bool:
    """As AMD's Zen 4 and 5 have. On Intel's Cooper Lake, which lacks VBMI, vdpbf16ps gains nothing, and on those with
    FP16 it does half as much as float32."""
    return {"AVX512BF16", "AVX512VBMI"} <= features() and "AVX512FP16" not in features()


def may_have_avx_vnni() -> bool:
    """As Intel's processors without AVX-512 have since 2021. NumPy does not detect it, but they all have GFNI."""
    return {"AVX2", "GFNI"} <= features() and "AVX512F" not in features()


@functools.cache
def _model() -> str:
    description = []
    with contextlib.suppress(OSError):
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
        description = re.findall(r"^(?:model name|flags|Features|CPU part|isa|cpu)\s*:.*", first, re.MULTILINE)
    return f"the processor model {digest(*description or [platform.processor()], *sorted(features()))[:12]}"


def processor_flags(given: Iterable[str], is_zig: bool) -> tuple[str, ...]:
    """For this processor's vectors, in code that runs on any other that has them too."""
    if any(flag.startswith(_CHOOSES_PROCESSOR) for flag in given):
        return ()
    flags = tuple(f"-m{name}" for name, extension in EXTENSIONS.items() if extension.detected_as in features())
    if "-mavx2" in flags:  # A prefetch that takes the line from other cores. The few without it ignore it.
        flags += ("-mprfchw",)
    if flags == ("-mdotprod",):  # Arm's extensions are a part of the processor's name.
        return ("-mcpu=baseline+dotprod",) if is_zig and not WINDOWS else ("-march=armv8.2-a+dotprod",)
    if is_zig and not WINDOWS:  # It builds for this very model by default, and takes -mtune as the choice of one.
        return ("-mcpu=baseline", *flags)
    return (*flags, "-mtune=native") if ARCHITECTURE == "x86_64" else flags


def is_target_of(macros: Collection[str]) -> bool:
    """Whether a compiler with these predefined macros builds libraries that this process can load."""
    architecture = ARCHITECTURE not in ("x86_64", "aarch64") or f"__{ARCHITECTURE}__" in macros
    return architecture and ("_WIN64" if WINDOWS else "__LP64__") in macros


def needs_of(macros: Collection[str], given: Iterable[str]) -> tuple[str, ...]:
    """What it takes to run a compiler's code. With instructions that cannot be detected, that is this very model."""
    detected = filter(None, (EXTENSIONS[name].detected_as for name in enabled_by(macros)))
    chosen = any(re.match(r"-m\w", flag) and not _ADDS_NO_OTHER_INSTRUCTIONS.match(flag) for flag in given)
    return (SYSTEM, *detected, *([_model()] if chosen or any(sign in macros for sign in _SIGNS_OF_A_MODEL) else []))


def lacking(needs: Iterable[str]) -> list[str]:
    """Those of ``needs`` that this machine does not meet."""
    return [need for need in needs if need != SYSTEM and need not in features() and need != _model()]
