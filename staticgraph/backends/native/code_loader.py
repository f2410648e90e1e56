"""Where one function gets its code: from the file that it was loaded from, from the cache, or from the compiler.

A saved file holds libraries and no plans. The loaded graph is planned again for the saved processor and threads, and so
prints the same text. The compiler gets only the instruction sets that NumPy can detect, in place of ``-march=native``,
so a machine without a compiler can tell whether it may run a library. With AVX2 it also gets ``prefetchw``, which every
such processor runs or ignores.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from importlib import resources
from typing import Any

from staticgraph import progress
from staticgraph.backends.native import host, library
from staticgraph.backends.native.cpu import Cpu
from staticgraph.backends.native.library import Library, source_key
from staticgraph.backends.native.microkernels import FAST_BFLOAT16
from staticgraph.backends.native.source import header_text, tile_sources
from staticgraph.backends.native.toolchain import Toolchain
from staticgraph.backends.native.unit import RUNTIME, Unit
from staticgraph.backends.protocol import MissingCodeError
from staticgraph.errors import BackendError
from staticgraph.files.cache import DiskCache, cache_folder, digest

REMEMBERED_TOOLCHAINS = 8

_runtimes: dict[bytes, Library] = {}  # They are kept for good, since the threads of a pool live in each.


def shared_runtime(runtime: Library) -> int:
    """The address of ``RUNTIME``. Equal copies of it give way to the first, so that they share one pool."""
    return _runtimes.setdefault(runtime.data, runtime).address(RUNTIME.symbol)


@dataclass(frozen=True)
class Binary:
    """A library as a saved function holds it."""

    data: bytes
    cpu: Cpu  # What its callers must be planned for.
    needs: tuple[str, ...]


@functools.cache
def _kernels() -> str:
    """Tells one release's kernels from another's."""
    folder = resources.files("staticgraph.backends.native") / "kernels"
    return digest(*map(header_text, ["contract.h", "call_contract.h", *sorted(file.name for file in folder.iterdir())]))


def _list_key() -> str:
    return digest("toolchains", host.SYSTEM, os.environ.get("STATICGRAPH_CFLAGS", "").strip(), *asdict(Cpu()))


def _listed(cache: DiskCache) -> list[Toolchain]:
    """Those that have filled the cache, the latest first."""
    rows = json.loads(cache.read(_list_key()) or "[]")
    return [Toolchain((), (), "", Cpu(**cpu), fingerprint, tuple(needs)) for cpu, fingerprint, needs in rows]


@functools.cache
def _remember(toolchain: Toolchain, cache_name: object) -> None:
    """Keys in the cache depend on the compiler, so a process without it must be told what it was."""
    cache = DiskCache()
    listed = _listed(cache)
    if not listed or listed[0].fingerprint != toolchain.fingerprint:
        kept = [toolchain, *(other for other in listed if other.fingerprint != toolchain.fingerprint)]
        rows = [(asdict(one.cpu), one.fingerprint, one.needs) for one in kept[:REMEMBERED_TOOLCHAINS]]
        cache.store([_list_key()], json.dumps(rows).encode())


def _compile(units: Sequence[Unit], toolchain: Toolchain) -> dict[Unit, Library]:
    """A compiler that cannot even build the runtime, as one without a linker or system headers, counts as none."""
    try:
        return library.load(units, toolchain)
    except BackendError:
        try:
            library.load([RUNTIME], toolchain)
        except BackendError as error:
            raise MissingCodeError(f"{error}; {host.ADVICE}") from None
        raise


class CodeLoader:
    """Making one raises ``BackendError`` if there is no code that this machine can run, and no compiler."""

    def __init__(
        self, saved: Sequence[Mapping[str, Any]], find_compiler: Callable[[], Toolchain], is_usual: bool = True
    ) -> None:
        self._is_usual = is_usual  # A later process without a compiler should look for this one's code.
        self._find_compiler, self._why_no_compiler, self._why_not_saved = find_compiler, "", ""
        self._held: dict[Binary, set[str]] = {}  # With the source keys of the functions in each.
        self._saved: dict[str, Binary] = {}  # By source key, those that may run here.
        self._opened: weakref.WeakValueDictionary[Binary, Library] = weakref.WeakValueDictionary()
        self._begun: threading.Thread | None = None
        self.cpu = self._adopt(saved) or self._local_cpu()

    def _adopt(self, saved: Sequence[Mapping[str, Any]]) -> Cpu | None:
        """The processor to plan for, if any of the saved code runs here."""
        for row in saved:
            if row["kernels"] != _kernels() or row["cpu"].keys() != asdict(Cpu()).keys():
                self._why_not_saved = "is that of another release"
                continue
            binary = Binary(row["data"], Cpu(**row["cpu"]), tuple(row["needs"]))
            self._held.setdefault(binary, set()).update(row["keys"])
            if lacking := host.lacking(row["needs"]):
                self._why_not_saved = f"needs {lacking[0]}"
        usable = [binary for binary in self._held if not host.lacking(binary.needs)]
        for cpu in sorted(dict.fromkeys(binary.cpu for binary in usable), key=lambda cpu: -cpu.vector_bytes):
            self._saved = {key: binary for binary in usable if binary.cpu == cpu for key in self._held[binary]}
            if self._from_file([RUNTIME], cpu):
                self._why_not_saved = ""
                return cpu if host.has_fast_bfloat16() else cpu.without(FAST_BFLOAT16)
        self._saved = {}
        return None

    def _from_file(self, units: Sequence[Unit], cpu: Cpu) -> dict[Unit, Library]:
        found = {}
        for unit in units if self._saved else ():
            if (binary := self._saved.get(source_key(unit, cpu))) is not None:
                try:
                    opened = self._opened.get(binary) or _runtimes.get(binary.data) or library.from_bytes(binary.data)
                except OSError as error:  # Such as an older C library.
                    self._why_not_saved = f"cannot be loaded ({error})"
                    continue
                found[unit] = self._opened[binary] = opened
        return found

    @functools.cached_property
    def _local(self) -> list[Toolchain]:
        """The compiler. Without one, those whose code in the cache runs here."""
        try:
            compiler = self._find_compiler()
        except BackendError as error:
            self._why_no_compiler = str(error)
            listed = [
                one for one in _listed(DiskCache()) if host.has_fast_bfloat16() or FAST_BFLOAT16 not in one.cpu.features
            ]
            return [one for one in listed if not host.lacking(one.needs) and library.find([RUNTIME], one)]
        if self._is_usual:
            _remember(compiler, (cache_folder(), _list_key()))
        return [compiler]

    def _local_cpu(self) -> Cpu:
        if not self._local:
            raise BackendError(self._why_missing())
        return self._local[0].cpu

    @functools.cached_property
    def _toolchains(self) -> list[Toolchain]:
        """A compiler can build the tiles of any processor, so it adds to saved code that was made for another."""
        return [replace(toolchain, cpu=self.cpu) for toolchain in self._local]

    def _why_missing(self) -> str:
        saved = f"the saved code {self._why_not_saved}, and " if self._why_not_saved else ""
        return saved + self._why_no_compiler

    @property
    def has_saved_code(self) -> bool:
        return bool(self._saved)

    @property
    def can_compile(self) -> bool:
        return any(toolchain.command for toolchain in self._local)

    def _hold(self, found: dict[Unit, Library], toolchain: Toolchain) -> dict[Unit, Library]:
        for unit, opened in found.items():
            self._held.setdefault(Binary(opened.data, self.cpu, toolchain.needs), set()).add(source_key(unit, self.cpu))
        return found

    def has(self, units: Sequence[Unit], saved_only: bool = False) -> bool:
        """Whether they need no compiler."""
        missing = {unit for unit in units if source_key(unit, self.cpu) not in self._saved}
        for toolchain in self._toolchains if missing and not saved_only else ():
            missing -= library.find(missing, toolchain).keys()
        return not missing

    def begin(self, units: Sequence[Unit]) -> None:
        """Compile them in the background, for a ``load`` that is likely to come. That reports any failure."""

        def work() -> None:
            with contextlib.suppress(BackendError, RuntimeError), progress.hidden():  # The second, if Python is ending.
                library.load(units, self._toolchains[0])

        if not self.has_saved_code and self.can_compile and not self.has(units):
            thread = threading.Thread(target=work)
            thread.start()
            self._begun = thread

    def load(self, units: Sequence[Unit]) -> dict[Unit, Library]:
        """The library of each, and that of ``RUNTIME``."""
        units = list(dict.fromkeys([RUNTIME, *units]))
        found = self._from_file(units, self.cpu)
        if len(found) == len(units):  # It does not even look for a compiler.
            return found
        for toolchain in self._toolchains:
            if self._begun is not None and self._begun.is_alive():  # It has the tile loops, which drivers share.
                _compile([unit for unit in units if not tile_sources(unit, self.cpu)], toolchain)
                self._begun.join()
            get = _compile if toolchain.command else library.find
            found |= self._hold(get([unit for unit in units if unit not in found], toolchain), toolchain)
        if len(found) < len(units):
            raise MissingCodeError(f"these sizes need new code, but {self._why_missing()}")
        return found

    def rows(self) -> list[dict[str, Any]]:
        """All the code that it has handed out, and that which was saved for other processors."""
        held = [(binary, sorted(keys)) for binary, keys in self._held.copy().items()]
        return [{"kernels": _kernels(), "keys": keys, **asdict(binary)} for binary, keys in held]
