"""CUDA source to cubins, which needs no GPU. NVRTC is called directly, since CuPy would flush denormals to zero."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from staticgraph.backends.cupy import libraries
from staticgraph.backends.cupy.commands import ceil_div, compose
from staticgraph.errors import BackendError
from staticgraph.files.cache import DiskCache, digest

OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=false")
LEAST_TEXTS = 8  # Fewer are not worth a compilation of their own.


class Compiler:
    def __init__(self) -> None:
        self.library = libraries.load("nvrtc")
        self.library.nvrtcGetErrorString.restype = ctypes.c_char_p
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
        self.version = f"NVRTC {major.value}.{minor.value}"

    def _call(self, name: str, *args: object) -> None:
        if status := getattr(self.library, name)(*args):
            raise BackendError(f"{name} failed with {self.library.nvrtcGetErrorString(status).decode()}")

    def _fetch(self, program: ctypes.c_void_p, what: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"nvrtcGet{what}Size", program, ctypes.byref(size))
        data = ctypes.create_string_buffer(size.value)
        self._call(f"nvrtcGet{what}", program, data)
        return data.raw

    def capabilities(self) -> list[int]:
        """The compute capabilities that it compiles for, such as 90."""
        count = ctypes.c_int()
        self._call("nvrtcGetNumSupportedArchs", ctypes.byref(count))
        known = (ctypes.c_int * count.value)()
        self._call("nvrtcGetSupportedArchs", known)
        return list(known)

    def architecture(self, capability: int) -> str:
        """A GPU that is newer than NVRTC gets PTX, which the driver compiles."""
        known = self.capabilities()
        if capability in known:
            return f"sm_{capability}"
        if capability < min(known):
            raise BackendError(
                f"{self.version} has dropped this GPU's compute capability, {capability / 10}; "
                "install CuPy for an earlier release of CUDA"
            )
        return f"compute_{max(older for older in known if older < capability)}"

    def compile(self, source: str, architecture: str) -> bytes:
        """A cubin for an architecture such as ``sm_90``, or PTX for one such as ``compute_90``."""
        program, options = ctypes.c_void_p(), [o.encode() for o in (f"--gpu-architecture={architecture}", *OPTIONS)]
        self._call("nvrtcCreateProgram", ctypes.byref(program), source.encode(), b"staticgraph.cu", 0, None, None)
        try:
            if self.library.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options)):
                log = self._fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
                raise BackendError(f"{self.version} could not compile for {architecture}:\n{log[:4000]}")
            return self._fetch(program, "CUBIN" if architecture.startswith("sm_") else "PTX")
        finally:
            self._call("nvrtcDestroyProgram", ctypes.byref(program))


def _read(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError:  # Another process has trimmed the cache.
        return None


def cubins(texts: Sequence[str], compiler: Compiler, architecture: str, threads: int) -> dict[str, bytes]:
    """A cubin that holds each text, from the disk cache where it can be. Texts that are compiled together share one."""
    cache, read = DiskCache(), functools.cache(_read)
    setting = digest(compiler.version, architecture, *OPTIONS, compose(()))
    paths = {text: cache.find(digest(setting, text)) for text in texts}
    found = {text: data for text, path in paths.items() if path is not None and (data := read(path)) is not None}
    if missing := [text for text in texts if text not in found]:
        count = min(threads, ceil_div(len(missing), LEAST_TEXTS))
        shares = [missing[first::count] for first in range(count)]
        with ThreadPoolExecutor(count) as pool:
            built = list(pool.map(lambda share: compiler.compile(compose(share), architecture), shares))
        for share, cubin in zip(shares, built, strict=True):
            cache.store((digest(setting, text) for text in share), cubin)
            found |= dict.fromkeys(share, cubin)
        cache.trim()
    return found
