"""What ``model.onnx`` says of itself in its metadata: its classes, and how a picture becomes its input."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import onnx
from pydantic import StrictStr

from staticgraph import FormatError
from staticgraph.cli.schema import Finite, parse
from staticgraph.data import Dataset

CLASSES_KEY, PREPROCESSING_KEY, VERSION = "staticgraph.classes", "staticgraph.preprocessing", 1
AXES = ("channels", "height", "width")
STEPS = "turn upright by EXIF; lay over white; convert to grey or RGB; stretch, bilinear; map 0..255 onto black..white"


@dataclass(frozen=True)
class Description:
    class_names: tuple[str, ...] | None
    black: float  # The input values of the darkest and the brightest pixel.
    white: float
    gives_probabilities: bool


@dataclass(frozen=True)
class _Entries:
    """Those that are read back. The others are for people and other programs."""

    classes: tuple[StrictStr, ...] | None
    black: Finite
    white: Finite
    scores: Literal["logits", "probabilities"]


def value_range(data: Dataset) -> tuple[float, float]:
    """Black and white. Arrays do not say, so it is the usual range that they nearly fill, or else their own."""
    if data.files is not None:
        return 0, 255
    low, high = float(data.x_train.min()), float(data.x_train.max())
    for white in (1, 255, 65535):
        if low >= 0 and white / 2 < high <= white:
            return 0, white
    return low, high if high > low else low + 1


def as_metadata(description: Description, shape: tuple[int, ...], scaling: str) -> dict[str, str]:
    metadata = {}
    if description.class_names is not None:
        metadata[CLASSES_KEY] = json.dumps(description.class_names, ensure_ascii=False)
    preprocessing = {
        "version": VERSION,
        **dict(zip(AXES, shape, strict=True)),
        "steps": STEPS,
        "black": description.black,
        "white": description.white,
        "scaling_in_graph": scaling,
        "scores": "probabilities" if description.gives_probabilities else "logits",
    }
    return metadata | {PREPROCESSING_KEY: json.dumps(preprocessing)}


def as_macros(description: Description | None, shape: tuple[Any, ...]) -> dict[str, Any]:
    """For exported C, with the shape of the model's input."""
    if description is None:
        return {}
    names: dict[str, Any] = {"class_names": description.class_names} if description.class_names else {}
    scores = "probabilities" if description.gives_probabilities else "logits"
    names |= {axis: size for axis, size in zip(AXES, shape[1:], strict=False) if isinstance(size, int)}
    return names | {"preprocessing": STEPS, "black": description.black, "white": description.white, "scores": scores}


def read_description(model: onnx.ModelProto, path: Path) -> Description | None:
    """None for a file that ``staticgraph train`` did not write, or wrote before it had these entries."""
    entries = {entry.key: entry.value for entry in model.metadata_props}
    if PREPROCESSING_KEY not in entries:
        return None
    try:
        stored, names = json.loads(entries[PREPROCESSING_KEY]), json.loads(entries.get(CLASSES_KEY, "null"))
        if (version := stored["version"]) == VERSION:
            known = parse(_Entries, stored | {"classes": names})
            return Description(known.classes, known.black, known.white, known.scores == "probabilities")
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise FormatError(f"{path}: its metadata is damaged ({type(error).__name__}: {error})") from None
    raise FormatError(
        f"{path}: got {PREPROCESSING_KEY} of version {version!r}, expected {VERSION}; upgrade staticgraph"
    )
