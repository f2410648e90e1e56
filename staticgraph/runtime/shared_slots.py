"""Finding stored state that parameters share, such as a group's rate, by those parameters and not by its place."""

from __future__ import annotations

import re
from collections.abc import Mapping

import numpy as np

from staticgraph.checkpoint import Checkpoint, Service
from staticgraph.checkpoint.matching import MismatchError, OrderError
from staticgraph.ir.dtypes import Array
from staticgraph.runtime.rival_slots import with_rivals_paired
from staticgraph.runtime.state import Variable, services


def _kind(service: Service) -> str:
    role = service.role.partition(" ")[0]  # A decay may follow.
    return re.sub(r"\.\d+$", ".", role)  # The number is the place of a group.


def _served(service: Service) -> set[str]:
    return {name for name in service.parameters if name is not None}


def _origin(name: str, wanted: Service, stored: Mapping[str, Service], source: str) -> str | None:
    """The stored array of the same kind that served these parameters."""
    alike = {key: _served(service) for key, service in stored.items() if _kind(service) == _kind(wanted)}
    own = _served(wanted)
    if same := [key for key, served in alike.items() if served == own]:
        return name if name in same else same[0]
    overlapping = [key for key, served in alike.items() if served & own]
    if len(overlapping) > 1:
        raise MismatchError(
            f"{source} does not match, so nothing was loaded: the parameters that share {name} were saved with "
            f"{' and '.join(overlapping)}; group them as they were"
        )
    return overlapping[0] if overlapping else None


def _reordered(array: Array, saved: Service, wanted: Service, variable: Variable) -> Array:
    """A parameter that the file lacks keeps its entry, as it keeps its other slots."""
    if array.shape != (len(saved.parameters),) or array.dtype != variable.dtype:
        return array
    entries, result = dict(zip(saved.parameters, array, strict=True)), variable.value
    for place, parameter in enumerate(wanted.parameters):
        if parameter is not None and parameter in entries:
            result[place] = entries[parameter]
    return result


def _counted(stored: Checkpoint, name: str, wanted: Service, mark: str, source: str) -> Array:
    """Unequal step counts without a record. A parameter with a moment other than zero has taken steps."""
    counts = stored.arrays[name]
    with_moments = {key.rpartition(mark)[0] for key, array in stored.arrays.items() if mark in key and array.any()}
    has_stepped = np.array([parameter in with_moments for parameter in wanted.parameters])
    result: Array = has_stepped * counts.max()
    if not np.array_equal(np.sort(result), np.sort(counts)):
        raise OrderError(source, f"which parameter each of the unequal step counts in {name} belongs to")
    return result


def _recounted(
    stored: Checkpoint, name: str, wanted: Service, variables: Mapping[str, Variable], source: str, same_order: bool
) -> Array:
    """Step counts of version 1. An imported model may now train other arrays, and then their places tell nothing."""
    mark, counts = f".{wanted.role.rpartition('.')[0]}.", stored.arrays[name]
    before, now = ({key.rpartition(mark)[0] for key in keys if mark in key} for keys in (stored.arrays, variables))
    if counts.dtype != variables[name].dtype:
        return counts
    if before == now:
        is_certain = same_order or len(np.unique(counts)) < 2 or counts.shape != variables[name].shape
        return counts if is_certain else _counted(stored, name, wanted, mark, source)
    if len(np.unique(counts[counts != 0])) > 1:
        raise MismatchError(
            f"{source} does not match, so nothing was loaded: {name} counts unequal steps for other parameters; "
            f"the two differ in {', '.join(sorted(before ^ now))}"
        )
    return np.array([counts.max(initial=0) * (parameter in before) for parameter in wanted.parameters], counts.dtype)


def arrays_for(
    variables: Mapping[str, Variable], stored: Checkpoint, source: str, same_order: bool
) -> dict[str, Array]:
    """The stored arrays, under the names and in the order of ``variables``.

    Where the file has only places to go by, ``same_order`` says that they hold.
    """
    if not same_order:
        stored = with_rivals_paired(variables, stored, source)
    saved = {name: service for name, service in stored.serves.items() if name in stored.arrays}
    moved, taken = {}, set()
    for name, wanted in services(variables).items():
        if (origin := _origin(name, wanted, saved, source)) is not None:
            array, variable = stored.arrays[origin], variables[name]
            moved[name] = _reordered(array, saved[origin], wanted, variable) if variable.entry_for_each else array
            taken.add(origin)
        elif variables[name].entry_for_each and name in stored.arrays and name not in saved:
            moved[name] = _recounted(stored, name, wanted, variables, source, same_order)
            taken.add(name)
    rest = {name: array for name, array in stored.arrays.items() if name not in taken}
    return {f"{name} (of other parameters)" if name in moved else name: array for name, array in rest.items()} | moved
