"""The file format: safetensors, with our version, a checksum and the user's notes in its metadata."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from staticgraph.checkpoint.container import SIGNATURE
from staticgraph.errors import DTypeError, FormatError
from staticgraph.files.writing import PathLike, accessing
from staticgraph.ir.dtypes import BFLOAT16, Array

VERSION = 2
OWN = "staticgraph."
VERSION_KEY, AUXILIARY_KEY, ESCAPE = f"{OWN}format_version", f"{OWN}auxiliary", f"{OWN}escaped:"
CHECKSUM_KEY, SERVES_KEY = f"{OWN}checksum", f"{OWN}serves"
OWN_KEYS = {None: set(), "1": {AUXILIARY_KEY}, "2": {AUXILIARY_KEY, CHECKSUM_KEY, SERVES_KEY}}  # By version.
BLANK_CHECKSUM = "00000000"  # Stands in for the checksum while that is computed.
LENGTH_BYTES = 8  # Before the header, which is padded to a multiple of as many.
MOST_HEADER_BYTES = 100_000_000  # safetensors reads no longer one.
# The library's own reader for NumPy lacks bfloat16.
DTYPES: dict[str, Any] = {"BF16": BFLOAT16, "BOOL": "?", "C64": "<c8", "F16": "<f2", "F32": "<f4", "F64": "<f8"}
DTYPES |= {f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)}


class Service(NamedTuple):
    """What an array that several parameters share is for. Its name alone depends on the order of a list."""

    role: str
    parameters: list[str | None]  # None for one that is not in the file.


@dataclass(frozen=True)
class Checkpoint:
    """The ``metadata`` and the ``arrays`` of a checkpoint. ``Function.load_state`` takes it in place of a path.

    A checkpoint is one safetensors file with an array for each name, and equal states give equal files. Beside the
    user's own keys, its metadata has these:

    - ``staticgraph.format_version`` is ``2``.
    - ``staticgraph.checksum`` is the CRC-32 of the whole file, as eight lowercase hex digits. It is computed with zeros
      for those digits, and with the header as it is written: compact ASCII JSON with sorted keys, padded with spaces to
      a multiple of 8 bytes. It shows accidental damage, and is no signature.
    - ``staticgraph.serves`` is a JSON object with ``[role, [names of parameters]]`` for each array that parameters
      share, such as ``adam.t``. A parameter that is not in the file is ``null``. Where two moving averages have the
      same parameters, each role ends in a space and the decay.
    - ``staticgraph.auxiliary`` is a JSON list of the names that belong to optimizers and random streams.
    - ``frozen_crc32`` is written by portable C, which leaves its frozen weights out. It is the CRC-32 of a compact,
      sorted JSON object with the CRC-32 of each frozen array.

    A name or note that safetensors cannot hold (``__metadata__``, or text that is not valid UTF-8), or that starts with
    ``staticgraph.``, is stored as ``staticgraph.escaped:`` followed by its JSON form.

    Version 1 lacks ``checksum`` and ``serves``. It loads unchecked, as does a safetensors file without any
    ``staticgraph.`` key. A file whose keys do not go with its version is refused as damaged. To edit a checkpoint with
    another tool, drop the ``staticgraph.`` keys.
    """

    path: str
    arrays: dict[str, Array]
    metadata: dict[str, str]
    auxiliary: frozenset[str]  # Optimizer slots and random counters, which belong to no module.
    serves: dict[str, Service]


def escaped(text: str) -> str:
    """Any string is a name, but safetensors keeps one for itself and takes only valid UTF-8."""
    plain = text != "__metadata__" and not text.startswith(OWN) and text.encode(errors="replace").decode() == text
    return text if plain else ESCAPE + json.dumps(text)


def _unescaped(text: str) -> str:
    return str(json.loads(text.removeprefix(ESCAPE))) if text.startswith(ESCAPE) else text


def split(data: bytes) -> tuple[dict[str, Any], memoryview]:
    """A file's header, and the bytes of its arrays."""
    end = LENGTH_BYTES + int.from_bytes(data[:LENGTH_BYTES], "little")
    return json.loads(data[LENGTH_BYTES:end]), memoryview(data)[end:]


def header_bytes(header: Mapping[str, Any], checksum: str = BLANK_CHECKSUM) -> bytes:
    """All that comes before the arrays. The library writes in a random order; sorted, equal states give equal files."""
    whole = {**header, "__metadata__": header["__metadata__"] | {CHECKSUM_KEY: checksum}}
    text = json.dumps(whole, sort_keys=True, separators=(",", ":")).encode()
    text += b" " * (-len(text) % LENGTH_BYTES)
    return len(text).to_bytes(LENGTH_BYTES, "little") + text


def _checksum(header: Mapping[str, Any], values: memoryview) -> str:
    return f"{zlib.crc32(values, zlib.crc32(header_bytes(header))):08x}"


def encode(
    arrays: Mapping[str, Array], auxiliary: list[str], serves: Mapping[str, Service], metadata: Mapping[str, str] | None
) -> list[bytes | memoryview]:
    """The pieces of the file."""
    notes = {} if metadata is None else metadata
    if not isinstance(notes, Mapping) or not all(isinstance(text, str) for pair in notes.items() for text in pair):
        raise DTypeError(f"got metadata={metadata!r}, expected a dict of strings to strings")
    stored = {escaped(key): escaped(value) for key, value in notes.items()}
    stored[VERSION_KEY] = str(VERSION)
    stored[AUXILIARY_KEY] = json.dumps(auxiliary)
    stored[SERVES_KEY] = json.dumps(serves, sort_keys=True)
    # The metadata is added here, since some releases of the library write invalid JSON for metadata without arrays.
    header, values = split(safetensors.numpy.save({escaped(name): array for name, array in arrays.items()}))
    header["__metadata__"] = stored
    start = header_bytes(header, _checksum(header, values))
    if (length := len(start) - LENGTH_BYTES) > MOST_HEADER_BYTES:
        raise FormatError(
            f"the names and the metadata take {length:,} bytes as JSON, and a checkpoint holds at most "
            f"{MOST_HEADER_BYTES:,}; nothing was written, so keep large metadata in a file of its own"
        )
    return [start, values]


def _why_unreadable(header: Mapping[str, Any], values: memoryview) -> str | None:
    stored = header.get("__metadata__") or {}
    version = stored.get(VERSION_KEY)
    if version not in OWN_KEYS:
        return f"has format version {version}, and this staticgraph reads 1 to {VERSION}; upgrade it"
    # The keys vouch for each other, so that damage to the version cannot turn the check off.
    own = {key for key in stored if key.startswith(OWN) and not key.startswith(ESCAPE)}
    if stray := own - {VERSION_KEY, *OWN_KEYS[version]}:
        return f"is damaged: it has the key {min(stray)!r}, which does not go with its format version ({version})"
    if CHECKSUM_KEY in OWN_KEYS[version] and stored.get(CHECKSUM_KEY) != _checksum(header, values):
        return "is damaged: its checksum does not match its content"
    return None


def _array(dtype: str, shape: list[int], data: bytearray) -> Array:
    return np.frombuffer(data, DTYPES[dtype]).reshape(shape)


def read(path: PathLike) -> Checkpoint:
    """The arrays and the metadata of a checkpoint, without a function or a module to load them into.

    A safetensors file from another program has no version, and is read as plain arrays.
    """
    with accessing(path, "read") as file:
        data = file.read_bytes()  # Not mapped, since a file that shrinks meanwhile would kill the process.
    if data.startswith(SIGNATURE):
        raise FormatError(f"{file} holds a whole function, not only state; read it with sg.load")
    try:
        entries = safetensors.deserialize(data)  # type: ignore[no-untyped-call, unused-ignore]
        arrays = {_unescaped(name): _array(**entry) for name, entry in entries}
        header, values = split(data)
        if (problem := _why_unreadable(header, values)) is None:
            stored = header.get("__metadata__") or {}
            own = {VERSION_KEY, *OWN_KEYS[str(VERSION)]}
            notes = {_unescaped(key): _unescaped(value) for key, value in stored.items() if key not in own}
            serves = {name: Service(*fields) for name, fields in json.loads(stored.get(SERVES_KEY, "{}")).items()}
            auxiliary = frozenset(json.loads(stored.get(AUXILIARY_KEY, "[]")))
            return Checkpoint(os.fspath(path), arrays, notes, auxiliary, serves)
    except KeyError as error:
        raise FormatError(f"{file} holds arrays of type {error}, which NumPy does not have") from None
    except (safetensors.SafetensorError, ValueError, TypeError) as error:
        raise FormatError(f"{file} is truncated, damaged or not a safetensors file ({error})") from None
    raise FormatError(f"{file} {problem}")
