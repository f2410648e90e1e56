"""``sg.export_onnx``: any compiled function, up to a whole training step, as standard ONNX."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Literal

from onnx import ModelProto

from staticgraph.errors import ArgumentError, DTypeError
from staticgraph.exporters.onnx_export.model import OWN_KEYS, make_model
from staticgraph.exporters.onnx_export.storage import save
from staticgraph.runtime.admission import Claim
from staticgraph.runtime.function import Function
from staticgraph.runtime.int8_step import with_int8_state

__all__ = ["export_onnx"]


def _checked_metadata(metadata: object) -> dict[str, str]:
    if not isinstance(metadata, Mapping):
        raise DTypeError(f"export_onnx: got {type(metadata).__name__} as metadata, expected a dict of strings")
    for key, value in metadata.items():
        if not isinstance(key, str) or not isinstance(value, str):
            got = f"{key!r}: {type(value).__name__}"
            raise DTypeError(f"export_onnx: got {got} in metadata, expected two strings; json.dumps makes one")
        if key in OWN_KEYS:
            raise ArgumentError(f"export_onnx: got {key!r} in metadata, which the export writes itself")
        try:
            (key + value).encode()
        except UnicodeEncodeError:
            raise ArgumentError(f"export_onnx: the metadata {key!r} has a surrogate, which UTF-8 cannot hold") from None
    return dict(metadata)


def export_onnx(
    function: Function,
    path: str | os.PathLike[str],
    *,
    state: Literal["io", "frozen"] | None = None,
    metadata: Mapping[str, str] | None = None,
) -> ModelProto:
    """Write ``function`` with its present weights to ``path``, in opset 18, and return the model.

    Inputs keep their names and named sizes. The function's outputs come first, in order. Weights above
    2 GiB go to ``path + ".data"``. What cannot be exported is refused before any file is written.

    The file uses only the standard domain, at IR version 8. Every function of ``F`` can be exported, but a ``CustomOp``
    or an all-reduce cannot. Where onnxruntime has no kernel, the file spells the operator out, which runs more slowly.
    That covers float64 convolution, pooling, normalization and ``erf``; windows whose kernel or stride is a named size;
    and pooling over more than three axes or with windows that can hold only padding.

    Outputs are called by the keys of a dict, or else ``output``, or ``output_0``, ``output_1`` and so on. The
    ``s.next`` outputs follow in the order of the state inputs. State has its name in ``function.state``, and a node has
    its layer's path, as in ``0/Conv``. A name that is taken gets a suffix, but a clash among inputs and updated state
    that you have named is refused. The metadata entry ``staticgraph.roles`` tells parameters from state, so that
    ``import_onnx`` can go on training the file.

    State that the function only reads, such as the learning rate, is a plain initializer. To feed it, give it an update
    to itself: ``opt.minimize(loss) | {opt.rate: opt.rate}``. With ``state="frozen"``, dropout draws the same mask in
    every run.

    The model and its ``.data`` file are replaced atomically, and must stay together. If another model's weights have
    that name, these go to ``path + ".1.data"``.

    Args:
        state: What becomes of updates. ``"frozen"`` drops them. With ``"io"`` each updated state ``s`` is an
            initializer that is also an input, and has the output ``s.next``: feeding those back trains.
        metadata: Strings by name, such as the classes or a licence, for the model's ``metadata_props``. onnxruntime
            returns them in ``session.get_modelmeta().custom_metadata_map``.
    """
    if not isinstance(function, Function):
        raise DTypeError(f"export_onnx: got {type(function).__name__}, expected a function from sg.compile")
    if not isinstance(path, str | os.PathLike):
        raise DTypeError(f"export_onnx: got {type(path).__name__} as the path, expected a file name")
    if state not in (None, "io", "frozen"):
        raise ArgumentError(f"export_onnx: got state={state!r}, expected 'io', 'frozen' or None")
    notes = _checked_metadata({} if metadata is None else metadata)
    step = with_int8_state(function.step) if function.options.precision == "int8" else function.step
    if step.updates and state is None:
        updated = [name for name, variable in step.state.items() if variable in step.updates]
        raise ArgumentError(
            f"export_onnx: this function updates {', '.join(updated[:3])}{', ...' * (len(updated) > 3)}; "
            "pass state='io' to export the updates too, or state='frozen' to drop them"
        )
    carried = step.updates if state == "io" else {}
    if not step.outputs and not carried:
        raise ArgumentError("export_onnx: the model would have no outputs, expected at least one")

    def write() -> ModelProto:
        model, arrays = make_model(step, carried)
        for key, value in notes.items():
            model.metadata_props.add(key=key, value=value)
        save(model, arrays, os.fsdecode(path))
        return model

    return Claim(reads=step.state.values()).run(write)  # All weights are of one moment.
