"""Telling apart the state of *rivals*: several optimizers or moving averages of one kind in one function.

Their arrays are named by the order in which the graph first uses them, as ``adam.lr`` and ``adam.lr_1``, and another
program may use them in another order. So the rivals of the file are paired with those of the function by whatever
differs between them: the parameters that they serve, a decay, or a rate that the function already has.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

from staticgraph.checkpoint import Checkpoint, Service
from staticgraph.checkpoint.matching import OrderError
from staticgraph.ir.dtypes import Array
from staticgraph.runtime.state import Variable, services


def _namesakes(variables: Mapping[str, Variable], stored: Checkpoint) -> dict[str, list[list[str]]]:
    """For each kind of optimizer, the lists of names that differ only in their suffix, in its order."""
    alike: dict[tuple[Variable | None, str], list[str]] = defaultdict(list)
    for name, variable in variables.items():
        if variable.role is not None and (variable.serves or variable.owner is not None):
            alike[variable.owner, variable.role].append(name)
    kinds: dict[str, list[list[str]]] = defaultdict(list)
    for (_, role), names in alike.items():
        if len(names) > 1 and all(name in stored.arrays for name in names):
            kinds[role.partition(".")[0]].append(sorted(names, key=lambda name: (len(name), name)))
    return kinds


def _mark(service: Service | None, array: Array, by_value: bool) -> Hashable:
    """What a shared array shows of its rival. Without a record, a vector of step counts still shows its length."""
    known = array.shape if service is None else (service.role, frozenset(service.parameters))
    return (known, array.tobytes()) if by_value else known


def _pairings(names: Sequence[str], variables: Mapping[str, Variable], stored: Checkpoint) -> Iterator[list[int]]:
    """For each of these shared arrays, the place of its stored one, whenever their marks leave no choice."""
    wanted = services(variables) if stored.serves else {}
    for by_value in (False, True):
        ours = [_mark(wanted.get(name), variables[name].value, by_value) for name in names]
        theirs = [_mark(stored.serves.get(name), stored.arrays[name], by_value) for name in names]
        if len(set(ours)) == len(names) and set(ours) == set(theirs):
            yield [theirs.index(mark) for mark in ours]


def _origins(groups: list[list[str]], variables: Mapping[str, Variable], stored: Checkpoint) -> dict[str, str]:
    """The stored name for each name of one kind whose rival is certain."""
    shared = [names for names in groups if variables[names[0]].serves]
    count = max(map(len, shared), default=0)
    found = ((names, each) for names in shared if len(names) == count for each in _pairings(names, variables, stored))
    rivals, pairing = next(found, ([], []))
    origins: dict[str, str] = {}
    for names in groups:
        owner = variables[names[0]].owner
        # A parameter has slots only of the rivals that serve it.
        places = [
            place for name, place in zip(rivals, pairing, strict=True) if owner in (None, *variables[name].serves)
        ]
        if len(places) == len(names):
            origins |= {name: names[sorted(places).index(place)] for name, place in zip(names, places, strict=True)}
    return origins


def _is_in_doubt(names: Sequence[str], stored: Checkpoint) -> bool:
    """Whether the order matters, and no record of the parameters that they serve settles it."""
    values: dict[Hashable, set[bytes]] = defaultdict(set)
    for name in names:
        served = frozenset(stored.serves[name].parameters) if name in stored.serves else None
        values[served].add(stored.arrays[name].tobytes())
    return any(len(different) > 1 for different in values.values())


def with_rivals_paired(variables: Mapping[str, Variable], stored: Checkpoint, source: str) -> Checkpoint:
    """The checkpoint as the program of ``variables`` would have named it."""
    origins: dict[str, str] = {}
    for groups in _namesakes(variables, stored).values():
        origins |= _origins(groups, variables, stored)
        for names in groups:
            if names[0] not in origins and _is_in_doubt(names, stored):
                raise OrderError(source, f"which of {' and '.join(names)} belongs to which optimizer or average")
    arrays = {name: stored.arrays[origins.get(name, name)] for name in stored.arrays}
    serves = {name: stored.serves[origins.get(name, name)] for name in stored.serves}
    return replace(stored, arrays=arrays, serves=serves)
