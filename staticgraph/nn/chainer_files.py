"""Which of a module's variables each array of a Chainer file is.

A ``ChainList`` numbers its links in order and a ``Sequential`` mostly backwards, and the file does not say which it
was. So each container tries every numbering, and keeps the one under which most shapes fit.
"""

from __future__ import annotations

import copy
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, get_args

from staticgraph.checkpoint.npz import dotted
from staticgraph.errors import ArgumentError, Error, FormatError
from staticgraph.ir.dtypes import Array
from staticgraph.nn.loadable import Loadable, is_module, joined
from staticgraph.ops.random import generator
from staticgraph.runtime.state import Variable

Container: TypeAlias = Literal["Sequential", "ChainList"]
SavedAs: TypeAlias = Container | Mapping[str, Container] | None
Numbering: TypeAlias = dict[str, str]  # The file's name for each of our members.


def _sequential_order(places: Sequence[int]) -> list[int]:
    """Chainer inserts each link after the first one's place, which counts functions too, in a list of only links."""
    order: list[int] = []
    for place in places:
        order.insert(places[0] + 1, place)
    return order


def _has_weights(item: object) -> bool:
    return is_module(item) and (bool(item.named_variables()) or not all(m.built for _, m in item.named_modules()))


def _may_be_link(item: object) -> bool:
    """Our own layers without weights, such as dropout, are functions in Chainer. A user's may be either."""
    return is_module(item) and (item._is_sequential or not type(item).__module__.startswith("staticgraph."))


def _numberings(layers: Mapping[int, Any], stored: int) -> Iterator[tuple[Container, Numbering]]:
    """``stored`` is how many numbers the file uses, which under a partial load may be fewer than our links."""
    weighted = [place for place, layer in layers.items() if _has_weights(layer)]
    possible = [place for place, layer in layers.items() if place not in weighted and _may_be_link(layer)]
    nested = [place for place in possible if layers[place]._is_sequential]
    for weightless in ([], nested, possible):
        links = sorted(weighted[:stored] + weightless)
        yield "Sequential", {str(place): str(number) for number, place in enumerate(_sequential_order(links))}
        yield "ChainList", {str(place): str(number) for number, place in enumerate(links)}
    yield "ChainList", {str(place): str(place) for place in layers}


def _equal(a: Array, b: Array) -> bool:
    return a is b or (a.shape == b.shape and a.dtype == b.dtype and a.tobytes() == b.tobytes())


@dataclass
class _Match:
    """One way to read a part of the file."""

    targets: dict[str, str | None] = field(default_factory=dict)  # The variable for each key, or None if it is unused.
    fitting: int = 0  # How many of them have the right shape.
    undecided: list[str] = field(default_factory=list)  # Containers that another numbering fits as well.

    @classmethod
    def of(cls, parts: Iterable[_Match]) -> _Match:
        whole = cls()
        for part in parts:
            whole.targets |= part.targets
            whole.fitting += part.fitting
            whole.undecided += part.undecided
        return whole


class _Matcher:
    def __init__(self, module: Loadable, arrays: Mapping[str, Array], saved_as: SavedAs, by_chainer: bool) -> None:
        self.arrays, self.saved_as, self.by_chainer = arrays, saved_as, by_chainer
        # Chainer saves what is shared under each of its paths, and we know it by the first.
        self.paths = {id(item): path for path, item in [*module.named_modules(), *module.named_variables()]}
        self.below: dict[str, set[str]] = defaultdict(set)
        for key in arrays:
            parts = key.split(".")
            for depth, part in enumerate(parts):
                self.below[".".join(parts[:depth])].add(part)
        self.known: dict[tuple[str, str], _Match] = {}

    def by_variable(self, match: _Match) -> tuple[dict[str, Array], list[tuple[str, str]]]:
        """The array for each variable, and the pairs of keys that differ though they are one variable."""
        first: dict[str, str] = {}
        clashes = []
        for key, path in match.targets.items():
            if path is not None and not _equal(self.arrays[first.setdefault(path, key)], self.arrays[key]):
                clashes.append((first[path], key))
        return {path: self.arrays[key] for path, key in first.items()}, clashes

    def score(self, match: _Match) -> tuple[int, int, int]:
        return match.fitting, -len(self.by_variable(match)[1]), len(match.targets)

    def match(self, item: object, path: str, key: str) -> _Match:
        """Read what the file has at ``key`` as ``item``."""
        path = self.paths.get(id(item), path)
        if isinstance(item, Variable) and key in self.arrays:
            return _Match({key: path}, int(self.arrays[key].shape == item.shape))
        if key not in self.below or not (is_module(item) or isinstance(item, list | tuple | dict)):
            return _Match()
        if (path, key) not in self.known:
            self.known[path, key] = self._holder(item, path, key)
        return self.known[path, key]

    def _holder(self, item: Any, path: str, key: str) -> _Match:
        if isinstance(item, list | tuple):
            return self._numbered(dict(enumerate(item)), path, key, is_list=True)
        if not is_module(item):
            return self._named(item, path, key)
        own = {name: joined(key, name) for name in self.below[key] if joined(key, name) in self.arrays}
        unused = _Match({own[name]: None for name in item._chainer_only if name in own})
        unused.fitting = len(unused.targets)
        if not item.built:
            item = _built_copy(item, {name: self.arrays[stored].shape for name, stored in own.items()})
        if not item.built:
            return _Match({stored: joined(path, name) for name, stored in own.items()} | unused.targets)
        members = item.members()
        layers = {int(name): members[name] for name in members if item._is_sequential and name.isdecimal()}
        others = {name: member for name, member in members.items() if not (layers and name.isdecimal())}
        return _Match.of([unused, self._named(others, path, key), self._numbered(layers, path, key, is_list=False)])

    def _named(self, members: Mapping[Any, Any], path: str, key: str) -> _Match:
        return _Match.of(self.match(x, joined(path, str(name)), joined(key, str(name))) for name, x in members.items())

    def _numbered(self, layers: Mapping[int, Any], path: str, key: str, is_list: bool) -> _Match:
        if not layers:
            return _Match()
        stored = max((int(name) + 1 for name in self.below[key] if name.isdecimal()), default=0)
        candidates = []
        for kind, numbering in _numberings(layers, stored):
            if kind == "Sequential" and not self.by_chainer:
                continue
            parts = (self.match(layers[int(ours)], joined(path, ours), joined(key, n)) for ours, n in numbering.items())
            match = _Match.of(parts)
            candidates.append((self.score(match), kind, match))
        best = max(score for score, _, _ in candidates)
        tied = [(kind, match) for score, kind, match in candidates if score == best]
        told = self.saved_as.get(path) if isinstance(self.saved_as, Mapping) else None if is_list else self.saved_as
        settled = [match for kind, match in tied if kind == (told or ("ChainList" if is_list else None))]
        chosen, *rivals = settled or [match for _, match in tied]
        if not all(self._same(chosen, rival) for rival in rivals):
            chosen.undecided.append(path)
        return chosen

    def _same(self, one: _Match, other: _Match) -> bool:
        a, b = self.by_variable(one)[0], self.by_variable(other)[0]
        return a.keys() == b.keys() and all(_equal(a[path], b[path]) for path in a)


def _built_copy(layer: Loadable, shapes: Mapping[str, tuple[int, ...]]) -> Loadable:
    """The layer as these weights would size it, if they do. The layer and the seed stay as they were."""
    trial, randomness = copy.copy(layer), generator().bit_generator.state
    try:
        trial._build_from(shapes)
    except Error:
        return layer
    finally:
        generator().bit_generator.state = randomness
    return trial


def check_saved_as(saved_as: SavedAs) -> None:
    kinds = saved_as.values() if isinstance(saved_as, Mapping) else [] if saved_as is None else [saved_as]
    if any(kind not in get_args(Container) for kind in kinds):
        raise ArgumentError(f"load: got saved_as={saved_as!r}, expected 'Sequential', 'ChainList' or a dict of them")


def from_chainer(module: Loadable, stored: Mapping[str, Array], saved_as: SavedAs, source: str) -> dict[str, Array]:
    """The arrays by the module's paths. Those that it has no place for keep their keys."""
    arrays = {dotted(key): array for key, array in stored.items()}
    # Keys with only dots, as in a saved state dict, are not Chainer's, so they are in order.
    matcher = _Matcher(module, arrays, saved_as, by_chainer=any("/" in key for key in stored))
    columns = zip(*(key.split(".")[:-1] for key in arrays), strict=False)
    shared = [parts[0] for parts in itertools.takewhile(lambda parts: len(set(parts)) == 1, columns)]  # "predictor"
    starts = (".".join(shared[:depth]) for depth in range(len(shared) + 1))
    match = max((matcher.match(module, "", start) for start in starts), key=matcher.score)
    renamed, clashes = matcher.by_variable(match)
    if match.undecided and match.fitting == len(match.targets):
        paths = list(dict.fromkeys(match.undecided))
        where = ", ".join(f"layer {path}" if path else "the model" for path in paths)
        raise FormatError(
            f"{source}: Chainer numbers a Sequential's links in another order than a ChainList's, and the shapes do "
            f"not show which one {where} was saved as, so nothing was loaded; give load saved_as='Sequential' or "
            f"saved_as='ChainList', or one for each path, as in saved_as={dict.fromkeys(paths, 'Sequential')}"
        )
    if clashes:
        first, second = clashes[0]
        raise FormatError(
            f"{source} does not match, so nothing was loaded: {first} and {second} differ, "
            f"but the module shares {match.targets[first]} between them"
        )
    ours = {path for path, _ in module.named_variables()} | set(renamed)
    waiting = {path for path, layer in module.named_modules() if not layer.built}
    for key in arrays.keys() - match.targets.keys():  # It must not pass for one of our paths.
        renamed[key.replace(".", "/") if key in ours or key.rpartition(".")[0] in waiting else key] = arrays[key]
    return renamed
