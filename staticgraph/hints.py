"""Refusals of the names and keywords in ``spellings``, which say what to write in their place."""

from __future__ import annotations

import functools
import inspect
import re
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any, NoReturn, TypeVar, cast

from staticgraph.errors import Error
from staticgraph.spellings import KEYWORDS, NEEDLESS_KEYWORDS

_UNEXPECTED = re.compile(r"got an unexpected keyword argument '(\w+)'")

Class = TypeVar("Class", bound=type)
Function = TypeVar("Function", bound=Callable[..., Any])


class UnknownName(Error, AttributeError):
    """A name that PyTorch or Chainer has."""


class UnknownKeyword(Error, TypeError):
    """An argument that PyTorch has."""


def missing(module: str, ours: Mapping[str, str]) -> Callable[[str], NoReturn]:
    """A module's ``__getattr__``."""

    def refuse(name: str) -> NoReturn:
        message = f"module {module!r} has no attribute {name!r}"
        raise UnknownName(f"{message}; use {ours[name]}") if name in ours else AttributeError(message)

    return refuse


class _MissingMember:
    """A ``__getattr__`` in its class would slow every other attribute down, and hide the errors of properties."""

    def __init__(self, name: str, advice: str) -> None:
        self.name, self.advice = name, advice

    def refuse(self, instance: object, *value: object) -> NoReturn:
        raise UnknownName(f"{type(instance).__name__!r} object has no attribute {self.name!r}; use {self.advice}")

    def __get__(self, instance: object, owner: type | None = None) -> object:
        return self if instance is None else self.refuse(instance)


class _MissingSlot(_MissingMember):
    """Its class takes no new attributes, so an assignment is refused too."""

    __set__ = _MissingMember.refuse


def missing_members(ours: Mapping[str, str]) -> Callable[[Class], Class]:
    """A class decorator. Subclasses and instances may still use the names for members of their own."""

    def listed(instance: object) -> list[str]:
        return [name for name in object.__dir__(instance) if name not in ours or hasattr(instance, name)]

    def decorate(kind: Class) -> Class:
        member = _MissingSlot if "__slots__" in vars(kind) else _MissingMember
        for name, value in {"__dir__": listed, **{name: member(name, ours[name]) for name in ours}}.items():
            setattr(kind, name, value)
        return kind

    return decorate


def _keyword_advice(theirs: str, taken: Collection[str]) -> str | None:
    if theirs in NEEDLESS_KEYWORDS:
        return f"leave it out: {NEEDLESS_KEYWORDS[theirs]}"
    return next((f"use {ours}" for ours in KEYWORDS.get(theirs, ()) if ours.partition("=")[0] in taken), None)


def _keywords_of(target: Callable[..., Any]) -> set[str]:
    """A class may pass its keywords on to the constructors of its bases."""
    functions = [vars(base).get("__init__") for base in target.__mro__] if isinstance(target, type) else [target]
    return {name for own in functions if inspect.isfunction(own) for name in inspect.signature(own).parameters}


def with_keyword_hints(function: Function, owner: type | None = None) -> Function:
    """``function``, whose refusal of PyTorch's keywords names ours. ``owner`` is the class that it constructs."""
    target = owner or function

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except TypeError as error:
            found = _UNEXPECTED.search(str(error))
            if not found or found[1] not in kwargs or not (advice := _keyword_advice(found[1], _keywords_of(target))):
                raise
            raise UnknownKeyword(f"{target.__name__}: {found[0]}; {advice}") from None

    return cast(Function, call)


def add_keyword_hints(package: str) -> None:
    """Give them to each function and constructor in the package's ``__all__``."""
    names = vars(sys.modules[package])
    hinted = functools.cache(with_keyword_hints)  # Two names for one function stay one function.
    for name in names["__all__"]:
        item = names[name]
        if inspect.isfunction(item):
            names[name] = hinted(item)
            setattr(sys.modules[item.__module__], name, names[name])  # multiprocessing finds a function there.
        elif isinstance(item, type) and inspect.isfunction(constructor := inspect.getattr_static(item, "__init__")):
            type.__setattr__(item, "__init__", with_keyword_hints(constructor, item))
