"""Which of a module's variables each array of a Chainer file is.

A ``ChainList`` numbers its links in order and a ``Sequential`` mostly backwards, and the file does not say which it
was. A ``Sequential`` that was edited may have any order. So each container takes the numbering under which most shapes
fit. Unless the user has said what it was, no other numbering may fit as well.
"""

from __future__ import annotations

import copy
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, get_args

import networkx as nx

from staticgraph.checkpoint.npz import dotted
from staticgraph.errors import ArgumentError, Error, FormatError
from staticgraph.ir.dtypes import Array
from staticgraph.nn.loadable import Loadable, is_module, joined
from staticgraph.ops.random import generator
from staticgraph.runtime.state import Variable

Container: TypeAlias = Literal["Sequential", "ChainList"]
Told: TypeAlias = Container | Sequence[int]  # Or the number in the file of each layer that has weights.
SavedAs: TypeAlias = Told | Mapping[str, Told] | None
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


def _given_numbering(told: Sequence[int], weighted: Sequence[str], numbers: Sequence[str], path: str) -> Numbering:
    given = [str(number) for number in told]
    if sorted(given) != sorted(numbers) or len(given) > len(weighted):
        raise ArgumentError(
            f"load: got saved_as={list(told)} for {_shown(path)}, expected the file's numbers {', '.join(numbers)} in "
            f"the order of its {len(weighted)} layers with weights"
        )
    return dict(zip(weighted, given, strict=False))


def _by_shapes(fits: Mapping[str, Sequence[str]]) -> Numbering:
    """As many layers as can be, each with another of the numbers that it ``fits``."""
    # Ints, since networkx walks sets of nodes, and a set of strings has another order in each process.
    graph: nx.Graph[int] = nx.Graph((int(ours), -1 - int(n)) for ours, numbers in fits.items() for n in numbers)
    pairs = nx.bipartite.maximum_matching(graph, [node for node in graph if node >= 0])
    return {ours: str(-1 - pairs[int(ours)]) for ours in fits if int(ours) in pairs}


def _may_be_exchanged(
    numbering: Numbering, fits: Mapping[str, Sequence[str]], matters: Callable[[Numbering, Numbering], bool]
) -> bool:
    """Whether some layers could pass their numbers round in a circle, each by a change that ``matters``."""
    holders = {number: ours for ours, number in numbering.items() if ours in fits}
    takes: nx.DiGraph[str] = nx.DiGraph()
    for own, ours in holders.items():
        takes.add_edges_from((ours, holders[n]) for n in fits[ours] if n in holders and matters({ours: n}, {ours: own}))
    return not nx.is_directed_acyclic_graph(takes)


def _shown(path: str) -> str:
    return f"layer {path}" if path else "the model"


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
        self.counts: Counter[str] = Counter()  # Of the arrays at and below each key.
        for key in arrays:
            parts = key.split(".")
            for depth, part in enumerate(parts):
                self.below[".".join(parts[:depth])].add(part)
                self.counts[".".join(parts[: depth + 1])] += 1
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

        def read(numbering: Numbering) -> _Match:
            pairs = numbering.items()
            return _Match.of(self.match(layers[int(ours)], joined(path, ours), joined(key, n)) for ours, n in pairs)

        numbers = sorted((name for name in self.below[key] if name.isdecimal()), key=int)
        weighted = [str(place) for place, layer in layers.items() if _has_weights(layer)]
        told = self._told(path, is_list)
        if told is not None and not isinstance(told, str):
            return read(_given_numbering(told, weighted, numbers, path))
        known = _numberings(layers, int(numbers[-1]) + 1 if numbers else 0)
        candidates = [(kind, each, read(each)) for kind, each in known if self.by_chainer or kind == "ChainList"]
        best = max(self.score(match) for _, _, match in candidates)
        tied = [(kind, numbering, match) for kind, numbering, match in candidates if self.score(match) == best]
        settled = [candidate for candidate in tied if candidate[0] == told]
        (_, numbering, chosen), *rivals = settled or tied
        is_open = not all(self._same(chosen, rival) for _, _, rival in rivals)
        if self.by_chainer and not (settled and chosen.fitting == len(chosen.targets)):
            fits = {ours: [n for n in numbers if self._fits(read({ours: n}), joined(key, n))] for ours in weighted}
            by_shapes = _by_shapes(fits)
            if self.score(edited := read(by_shapes)) > best:
                chosen = edited
                is_open = _may_be_exchanged(by_shapes, fits, lambda a, b: not self._same(read(a), read(b)))
            else:  # A layer that takes its input size from the wrong arrays is refused at its first call.
                is_open |= _may_be_exchanged(numbering, fits, lambda a, b: self._only_values_differ(read(a), read(b)))
        if is_open:
            chosen.undecided.append(path)
        return chosen

    def _told(self, path: str, is_list: bool) -> Told | None:
        default: Told | None = "ChainList" if is_list else None
        if isinstance(self.saved_as, Mapping):
            return self.saved_as.get(path, default)
        if isinstance(self.saved_as, str):
            return default or self.saved_as
        return self.saved_as if self.saved_as is not None and not path else default

    def _fits(self, match: _Match, key: str) -> bool:
        """Whether it takes all that the file has at ``key``, each in its shape."""
        return match.fitting == len(match.targets) == self.counts[key]

    def _only_values_differ(self, one: _Match, other: _Match) -> bool:
        a, b = ({path: array.shape for path, array in self.by_variable(match)[0].items()} for match in (one, other))
        return a == b and not self._same(one, other)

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
    for kind in kinds:
        is_numbers = isinstance(kind, list | tuple) and all(isinstance(number, int) for number in kind)
        if not is_numbers and kind not in get_args(Container):
            raise ArgumentError(
                f"load: got saved_as={saved_as!r}, expected 'Sequential', 'ChainList', a list of numbers, "
                "or a dict of those"
            )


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
    if clashes:
        first, second = clashes[0]
        raise FormatError(
            f"{source} does not match, so nothing was loaded: {first} and {second} differ, "
            f"but the module shares {match.targets[first]} between them"
        )
    if match.undecided and match.fitting == len(match.targets):
        paths = list(dict.fromkeys(match.undecided))
        raise FormatError(
            f"{source}: the shapes fit {' and '.join(map(_shown, paths))} in several orders, and the file "
            "does not say how Chainer numbered the links, so nothing was loaded; give load "
            "saved_as='Sequential' or saved_as='ChainList', or, for a Sequential that was edited with insert or del, "
            "a list with each layer's number in the file. A dict gives one for each path, as in "
            f"saved_as={dict.fromkeys(paths, 'Sequential')}"
        )
    ours = {path for path, _ in module.named_variables()} | set(renamed)
    waiting = {path for path, layer in module.named_modules() if not layer.built}
    for key in arrays.keys() - match.targets.keys():  # It must not pass for one of our paths.
        renamed[key.replace(".", "/") if key in ours or key.rpartition(".")[0] in waiting else key] = arrays[key]
    return renamed
