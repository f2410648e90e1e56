"""The file format: safetensors, with our version and the user's notes in its metadata."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass

import safetensors
import safetensors.numpy

from staticgraph.checkpoint.files import PathLike, accessing
from staticgraph.errors import DTypeError, FormatError
from staticgraph.ir.dtypes import Array

VERSION = 1
OWN = "staticgraph."
VERSION_KEY, AUXILIARY_KEY, ESCAPE = f"{OWN}format_version", f"{OWN}auxiliary", f"{OWN}escaped:"
LENGTH_BYTES = 8  # Before the header, which is padded to a multiple of as many.


@dataclass(frozen=True)
class Checkpoint:
    arrays: dict[str, Array]
    metadata: dict[str, str]
    auxiliary: frozenset[str]  # Optimizer slots and random counters, which belong to no module.


def escaped(text: str) -> str:
    """Any string is a name, but safetensors keeps one for itself and takes only valid UTF-8."""
    plain = text != "__metadata__" and not text.startswith(OWN) and text.encode(errors="replace").decode() == text
    return text if plain else ESCAPE + json.dumps(text)


def _unescaped(text: str) -> str:
    return str(json.loads(text.removeprefix(ESCAPE))) if text.startswith(ESCAPE) else text


def encode(
    arrays: Mapping[str, Array], auxiliary: list[str], metadata: Mapping[str, str] | None
) -> list[bytes | memoryview]:
    """The pieces of the file."""
    notes = {} if metadata is None else metadata
    if not isinstance(notes, Mapping) or not all(isinstance(text, str) for pair in notes.items() for text in pair):
        raise DTypeError(f"got metadata={metadata!r}, expected a dict of strings to strings")
    stored = {escaped(key): escaped(value) for key, value in notes.items()}
    stored[VERSION_KEY] = str(VERSION)
    stored[AUXILIARY_KEY] = json.dumps(auxiliary)
    data = safetensors.numpy.save({escaped(name): array for name, array in arrays.items()}, stored)
    # The library writes metadata in a random order. Sorted, equal states give equal files.
    end = LENGTH_BYTES + int.from_bytes(data[:LENGTH_BYTES], "little")
    header = json.dumps(json.loads(data[LENGTH_BYTES:end]), sort_keys=True, separators=(",", ":")).encode()
    header += b" " * (-len(header) % LENGTH_BYTES)
    return [len(header).to_bytes(LENGTH_BYTES, "little"), header, memoryview(data)[end:]]


def read(path: PathLike) -> Checkpoint:
    """A safetensors file from another program has no version, and is read as plain arrays."""
    with accessing(path, "read") as file:
        data = file.read_bytes()  # Not mapped, since a file that shrinks meanwhile would kill the process.
    try:
        arrays = {_unescaped(name): array for name, array in safetensors.numpy.load(data).items()}
        end = LENGTH_BYTES + int.from_bytes(data[:LENGTH_BYTES], "little")
        stored = json.loads(data[LENGTH_BYTES:end]).get("__metadata__") or {}
        version = stored.pop(VERSION_KEY, str(VERSION))
        if version == str(VERSION):
            auxiliary = frozenset(json.loads(stored.pop(AUXILIARY_KEY, "[]")))
            return Checkpoint(arrays, {_unescaped(key): _unescaped(value) for key, value in stored.items()}, auxiliary)
    except KeyError as error:
        raise FormatError(f"{file} holds arrays of type {error}, which NumPy does not have") from None
    except (safetensors.SafetensorError, ValueError, TypeError) as error:
        raise FormatError(f"{file} is truncated, damaged or not a safetensors file ({error})") from None
    raise FormatError(f"{file} has format version {version}, and this staticgraph reads version {VERSION}; upgrade it")
