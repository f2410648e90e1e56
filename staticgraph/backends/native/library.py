"""From functions as text to addresses: compiled in parallel, cached one by one, and loaded.

The key is a hash of the text, the flags, the compiler and the processor. The cache checks each library's owner and hash
before it is loaded.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import itertools
import os
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from staticgraph import progress
from staticgraph.backends.native import host
from staticgraph.backends.native.cpu import Cpu
from staticgraph.backends.native.source import compose, tile_sources
from staticgraph.backends.native.toolchain import Toolchain
from staticgraph.backends.native.unit import Unit
from staticgraph.cores import usable_cores
from staticgraph.errors import BackendError
from staticgraph.files.cache import DiskCache, digest

LEAST_BUNDLE = 6  # Starting a compiler costs as much as a few small functions.
MOST_BUNDLE = 48
KEPT_LIBRARIES = 128  # Beyond those that loaded programs use.
COMPILES_PER_TRIM = 20


class Library:
    """Unloaded once nothing refers to it, since a process can map only so many files."""

    def __init__(self, path: Path) -> None:
        self.data = path.read_bytes()  # For a function that is saved when the file has gone.
        self._handle = ctypes.CDLL(str(path))
        weakref.finalize(self, host.unload, self._handle).atexit = False

    def address(self, symbol: str) -> int:
        return ctypes.addressof(ctypes.c_char.in_dll(self._handle, symbol))


_by_key: weakref.WeakValueDictionary[str, Library] = weakref.WeakValueDictionary()
_recent: collections.deque[Library] = collections.deque(maxlen=KEPT_LIBRARIES)
_compiles = 0


@functools.cache
def _surroundings(header: str, operand: str | None, cpu: Cpu) -> str:
    return digest(compose([Unit("", header, operand=operand)], cpu))


@functools.lru_cache(maxsize=4096)
def source_key(unit: Unit, cpu: Cpu) -> str:
    """Of all the text that a compiler reads for this function. Code with an equal key means the same in any release."""
    return digest(_surroundings(unit.header, unit.operand, cpu), unit.symbol, unit.text)


@functools.lru_cache(maxsize=4096)
def _key(unit: Unit, toolchain: Toolchain) -> str:
    return digest(toolchain.fingerprint, source_key(unit, toolchain.cpu))


def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="staticgraph-", ignore_cleanup_errors=True)


def from_bytes(data: bytes) -> Library:
    """By way of a temporary file, unless that could not be removed or its folder forbids running code."""
    if host.LOCKS_LOADED_FILES and (stored := DiskCache().store((), data)) is not None:
        with contextlib.suppress(OSError):
            return Library(stored)
    try:
        with _temporary_folder() as folder:
            # The loader knows a library by its path, so the name must change with the code.
            (path := Path(folder, digest(data) + host.LIBRARY_SUFFIX)).write_bytes(data)
            return Library(path)
    except OSError:
        if (stored := DiskCache().store((), data)) is None:
            raise
        return Library(stored)


def _bundles(units: Sequence[Unit]) -> list[list[Unit]]:
    """Each driver alone and first, since they take longest. Generated functions are dealt out evenly."""
    bundles = [[unit] for unit in units if not unit.text]
    for vector in (True, False):
        alike = sorted((u for u in units if u.text and (u.operand is not None) == vector), key=lambda u: -len(u.text))
        count = max(-(-len(alike) // MOST_BUNDLE), min(2 * usable_cores(), -(-len(alike) // LEAST_BUNDLE)))
        bundles += [alike[start::count] for start in range(count)]
    return bundles


def _object(text: str, contract: bool, is_shared: bool, toolchain: Toolchain, folder: Path, cache: DiskCache) -> Path:
    """One that several libraries share is cached by itself."""
    key = digest(toolchain.fingerprint, text)
    source = folder / f"{key[:12]}.c"
    if is_shared and (data := cache.read(key)) is not None:
        source.with_suffix(".o").write_bytes(data)
        return source.with_suffix(".o")
    source.write_text(text, encoding="utf-8")
    built = toolchain.compile(source, contract)
    if is_shared:
        cache.store([key], built.read_bytes())
    return built


def _compile(units: Sequence[Unit], toolchain: Toolchain, cache: DiskCache) -> dict[Unit, Library]:
    global _compiles
    bundles, cpu = _bundles(units), toolchain.cpu
    own = [compose(bundle, cpu, kinds=()) for bundle in bundles]
    shared = [tile_sources(bundle[0], cpu) for bundle in bundles]
    contracts = dict.fromkeys(itertools.chain(*shared), True)  # For each text.
    contracts |= {text: bundle[0].operand is not None for text, bundle in zip(own, bundles, strict=True)}
    try:
        with (
            progress.stage("compiling C, which later runs find cached", len(contracts)) as stage,
            _temporary_folder() as folder,
            ThreadPoolExecutor(usable_cores()) as pool,
        ):

            def build(text: str) -> Path:
                built = _object(text, contracts[text], text not in own, toolchain, Path(folder), cache)
                stage.done += 1
                return built

            def link(bundle: Sequence[Unit], text: str, others: list[str]) -> Library:
                data = toolchain.link([objects[part] for part in (text, *others)]).read_bytes()
                cache.store((_key(unit, toolchain) for unit in bundle), data)
                return from_bytes(data)

            objects = dict(zip(contracts, pool.map(build, contracts), strict=True))
            libraries = list(pool.map(link, bundles, own, shared))
    except OSError as error:
        raise BackendError(f"compiled code cannot be written or loaded: {error}") from None
    if _compiles % COMPILES_PER_TRIM == 0 or "STATICGRAPH_CACHE_LIMIT" in os.environ:
        cache.trim()
    _compiles += 1
    _recent.extend(libraries)
    return {unit: library for bundle, library in zip(bundles, libraries, strict=True) for unit in bundle}


def find(units: Iterable[Unit], toolchain: Toolchain) -> dict[Unit, Library]:
    """The library of each function that needs no compiler. Its addresses are valid while the caller keeps it."""
    keys = {unit: _key(unit, toolchain) for unit in units}
    found = {unit: library for unit, key in keys.items() if (library := _by_key.get(key)) is not None}
    if len(found) == len(keys):
        return found
    cache = DiskCache()
    opened: dict[Path, Library] = {}
    for unit, key in keys.items():
        if unit not in found and (path := cache.find(key)) is not None:
            try:
                opened[path] = library = opened.get(path) or Library(path)
                library.address(unit.symbol)
            except (OSError, ValueError):
                continue
            found[unit] = _by_key[key] = library
    _recent.extend(opened.values())
    return found


def load(units: Sequence[Unit], toolchain: Toolchain) -> dict[Unit, Library]:
    """Like ``find``, but it compiles the others."""
    found = find(units, toolchain)
    if missing := [unit for unit in units if unit not in found]:
        found |= _compile(missing, toolchain, DiskCache())
        _by_key.update({_key(unit, toolchain): found[unit] for unit in missing})
    return found
