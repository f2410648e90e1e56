"""Trees: a leaf, ``None``, or a tuple, list or dict of trees."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

Path: TypeAlias = tuple[Any, ...]


def leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each leaf, with the keys and positions that lead to it."""
    if isinstance(tree, Mapping | list | tuple):
        for key, child in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from leaves(child, (*path, key))
    elif tree is not None:
        yield path, tree


def filled(template: Any, values: Iterator[Any]) -> Any:
    """A tree like ``template``, with ``values`` as its leaves."""
    if isinstance(template, Mapping):
        return {key: filled(child, values) for key, child in template.items()}
    if isinstance(template, list | tuple):
        children = [filled(child, values) for child in template]
        return getattr(template, "_make", list if isinstance(template, list) else tuple)(children)
    return None if template is None else next(values)


def spelled(root: str, path: Path) -> str:
    return root + "".join(f"[{key!r}]" for key in path)
