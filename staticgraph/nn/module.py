"""The base of all layers."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from fnmatch import fnmatchcase
from typing import Any, Self

from staticgraph import hints, spellings
from staticgraph.errors import ArgumentError, DTypeError
from staticgraph.files.writing import PathLike
from staticgraph.ir.dtypes import Array, as_array
from staticgraph.ir.origin import NO_LAYER, Layer, current_layer, inside
from staticgraph.nn.chainer_files import SavedAs
from staticgraph.nn.loadable import joined
from staticgraph.nn.loading import load_arrays, load_file
from staticgraph.nn.summary import summary
from staticgraph.runtime.state import Variable, read_variables, save_variables

_training: ContextVar[bool] = ContextVar("training", default=False)
_paths: ContextVar[dict[int, str]] = ContextVar("paths")


@functools.cache
def _takes_train(forward: Callable[..., Any]) -> bool:
    return "train" in inspect.signature(forward).parameters


def matches(path: str, pattern: str) -> bool:
    """A pattern is a path with ``*`` and ``?``, and takes in all that lies below it."""
    return path == pattern or fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}.*")


@hints.missing_members(spellings.MODULE_MEMBERS)
class Module:
    """Subclasses keep layers, parameters and state as attributes (lists and dicts too), and write ``forward``.

    ``forward`` may take a ``train`` argument, or read ``self.training``. ``print(model)`` lists the layers, the shapes
    of their weights and the numbers of parameters. An error in a layer's call names the layer by its path.
    """

    _chainer_only: tuple[str, ...] = ()  # Arrays that Chainer saves with this layer, and that we have no use for.
    _is_sequential = False  # Its members with numbers for names are applied in turn.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define forward")

    @property
    def training(self) -> bool:
        """The ``train`` of the call in progress."""
        return _training.get()

    @property
    def built(self) -> bool:
        """False while this layer's weights wait for the size of its first input."""
        return True

    def _build_from(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Take the input size that stored weights of these shapes imply, if they imply one."""

    def _making_room(self, prefix: str, arrays: Mapping[str, Array]) -> AbstractContextManager[None]:
        """Add the variables that ``arrays`` needs under ``prefix``, and take them back if the load fails."""
        return nullcontext()

    def __call__(self, *args: Any, train: bool | None = None, **kwargs: Any) -> Any:
        """Build this layer's part of the graph. ``train`` defaults to that of the calling module, else False."""
        if train is None and len(args) == 2 and isinstance(args[1], bool):
            train, args = args[1], args[:1]
        outer = current_layer.get()
        paths = {id(module): path for path, module in self.named_modules()} if outer is NO_LAYER else _paths.get({})
        layer = Layer(paths.get(id(self), outer.path), self if outer is NO_LAYER else outer.root)
        tokens = _paths.set(paths), _training.set(self.training if train is None else train)
        try:
            if _takes_train(type(self).forward):
                kwargs["train"] = self.training
            with inside(layer):
                return self.forward(*args, **kwargs)
        finally:
            _paths.reset(tokens[0])
            _training.reset(tokens[1])

    def __repr__(self) -> str:
        """A table of the layers, the shapes of their weights, and the numbers of parameters."""
        return summary(self._contents())

    def members(self) -> Mapping[str, Any]:
        """What this module holds, by the name that it has in a path."""
        return vars(self)

    def _contents(self) -> Iterator[tuple[str, Any]]:
        """The modules, variables and functions by their paths. What is shared recurs, but without its own members."""
        seen: set[int] = set()
        pending: list[tuple[str, Any]] = [("", self)]
        while pending:
            path, item = pending.pop()
            if callable(item) or (isinstance(item, Variable) and item.saved):
                yield path, item
            if id(item) not in seen and isinstance(item, Module | list | tuple | dict):
                seen.add(id(item))
                holder = item.members() if isinstance(item, Module) else item
                children = holder.items() if isinstance(holder, Mapping) else enumerate(holder)
                pending += reversed([(joined(path, str(key)), child) for key, child in children])

    def _walk(self) -> Iterable[tuple[str, Any]]:
        """Each of the contents once, by its first path."""
        first: dict[int, tuple[str, Any]] = {}
        for path, item in self._contents():
            first.setdefault(id(item), (path, item))
        return first.values()

    def named_modules(self) -> list[tuple[str, Module]]:
        """This module and all modules inside it, each by its path."""
        return [(path, item) for path, item in self._walk() if isinstance(item, Module)]

    def named_variables(self) -> list[tuple[str, Variable]]:
        """The parameters and state that exist so far, each by its path."""
        return [(path, item) for path, item in self._walk() if isinstance(item, Variable)]

    def _all_variables(self) -> list[tuple[str, Variable]]:
        for path, module in self.named_modules():
            if not module.built:
                raise ArgumentError(
                    f"layer {path + ' ' if path else ''}({type(module).__name__}) has no weights yet, since its "
                    "input size is None; call the model on an input first"
                )
        return self.named_variables()

    def named_parameters(self) -> list[tuple[str, Variable]]:
        """The ``parameters``, each by its path."""
        named = [(path, v) for path, v in self._all_variables() if v.trainable and not v.frozen]
        if doubts := [f"  {path}: {variable.doubt}" for path, variable in named if variable.doubt is not None]:
            advice = "name each in import_onnx(parameters=...) to train it, or in import_onnx(state=...) to keep it"
            raise ArgumentError("\n".join([f"the file does not say whether these are weights; {advice}:", *doubts]))
        return named

    def parameters(self) -> list[Variable]:
        """The variables that an optimizer should train."""
        return [variable for _, variable in self.named_parameters()]

    def _matching(self, where: str, patterns: tuple[str, ...]) -> list[Variable]:
        variables, found = self._all_variables(), []
        for pattern in patterns or ("*",):
            if not isinstance(pattern, str):
                raise DTypeError(f"{where}: got {type(pattern).__name__}, expected patterns as separate strings")
            own = [v for path, v in variables if matches(path, pattern)]
            if patterns and not own:
                some = ", ".join(path for path, _ in variables[:5])
                raise ArgumentError(f"{where}: {pattern!r} matches nothing; the names are {some}...")
            found += own
        return found

    def freeze(self, *patterns: str, statistics: bool = False) -> Self:
        """Keep the parameters that match, by default all, out of training. It holds for the graphs built from now on.

        With ``statistics``, batch normalization there also uses its running statistics in training, and keeps them.
        """
        for variable in self._matching("freeze", patterns):
            variable.frozen |= variable.trainable or statistics
        return self

    def unfreeze(self, *patterns: str) -> Self:
        """Undo ``freeze`` for the parameters and statistics that match, by default all."""
        for variable in self._matching("unfreeze", patterns):
            variable.frozen = False
        return self

    def _saved(self, trainable_only: bool) -> dict[str, Variable]:
        return {path: variable for path, variable in self._all_variables() if not (trainable_only and variable.frozen)}

    def state_dict(self, *, trainable_only: bool = False) -> dict[str, Array]:
        """Copies of all parameters and state, by path. ``trainable_only`` leaves out what is frozen."""
        return read_variables(self._saved(trainable_only))

    def load_state_dict(self, state: Mapping[str, Any], *, partial: bool = False) -> None:
        """Take every parameter and state from ``state``, or raise and change nothing.

        With ``partial``, what ``state`` lacks stays as it is. PyTorch's ``num_batches_tracked`` entries are ignored.
        """
        if not isinstance(state, Mapping):
            raise DTypeError(f"load_state_dict: got {type(state).__name__}, expected a dict of names to arrays")
        arrays = {str(name): as_array(value, f"load_state_dict: {name}") for name, value in state.items()}
        load_arrays(self, arrays, "the state dict", partial)

    def save(self, path: PathLike, metadata: Mapping[str, str] | None = None, *, trainable_only: bool = False) -> None:
        """Write all parameters and state to one safetensors file, which is replaced atomically.

        ``trainable_only`` leaves out what is frozen. Load such a file with ``partial``.
        """
        save_variables(path, self._saved(trainable_only), metadata)

    def load(
        self, path: PathLike, *, prefix: str = "", partial: bool = False, saved_as: SavedAs = None
    ) -> dict[str, str]:
        """Read a file of ``save``, ``Function.save_state`` or Chainer's ``save_npz``, and return its metadata.

        Any safetensors file with the right names will do. Optimizer slots and random counters are skipped, floats of
        another width are converted, and a layer whose input size is ``None`` takes it from the file. ``prefix`` picks
        one part of a larger model, such as ``"encoder"``. With ``partial``, what the file lacks stays as it is. A load
        that fails changes nothing.

        A Chainer file is recognized by its content, and is read by these rules:

        - ``l1/W`` of a ``Chain`` goes to the attribute ``l1``, and ``blocks/0/W`` of a ``ChainList`` to the first entry
          of the list ``blocks``.
        - A tied weight that is stored under several paths goes to the one variable that the module shares. Copies that
          differ are refused.
        - A start that all names share, such as the ``predictor/`` of a ``Classifier``, is dropped if the module lacks
          it.
        - Of a trainer's snapshot, only the main model is read. Pick another with ``prefix="updater/model:gen"``.
        - The ``N`` of a batch normalization is ignored. Python objects are refused, since nothing is unpickled.

        Chainer's ``Sequential`` does not number functions, and numbers five links 0, 4, 3, 2, 1. A ``ChainList`` has
        the same keys in true order, and a ``Sequential`` that was edited may have any order. The load takes the order
        that the shapes fit. Where several fit it raises ``FormatError``, and ``saved_as`` settles the order:

        - ``"Sequential"`` or ``"ChainList"`` says what each ``nn.Sequential`` was in Chainer. A ``"Sequential"`` was
          built by its constructor and ``append`` alone.
        - A list such as ``[0, 2, 3, 1]`` gives the number in the file of each layer that has weights, which in Chainer
          is the link's ``name``.
        - A dict such as ``{"": "ChainList", "0": "Sequential"}`` says the same by path, where ``""`` is the module
          itself. A Python list counts as a ``ChainList`` unless its path is given.

        Functions before the first link change Chainer's order, so keep as many there as the original had. An ``.npz``
        file whose keys have dots and no slashes, such as a saved ``state_dict()``, is read in true order.
        """
        return load_file(self, path, prefix, partial, saved_as)


class Sequential(Module):
    """Applies layers, and functions of one tensor, in turn. They are named by their position."""

    _is_sequential = True

    def __init__(self, *layers: Callable[..., Any]) -> None:
        self.layers: list[Callable[..., Any]] = []
        for layer in layers:
            self.append(layer)

    def append(self, layer: Callable[..., Any]) -> None:
        """Add a layer or a function at the end."""
        if not callable(layer):
            raise DTypeError(
                f"Sequential: got {type(layer).__name__}, expected layers or functions as separate arguments"
            )
        self.layers.append(layer)

    def members(self) -> Mapping[str, Any]:
        others = {name: value for name, value in vars(self).items() if name != "layers"}
        return {str(place): layer for place, layer in enumerate(self.layers)} | others

    def __len__(self) -> int:
        return len(self.layers)

    def __getitem__(self, place: int) -> Callable[..., Any]:
        return self.layers[place]

    def forward(self, *values: Any) -> Any:
        outer = current_layer.get()
        result: Any = values[0] if len(values) == 1 else values
        for place, layer in enumerate(self.layers):
            with inside(outer._replace(path=joined(outer.path, str(place)))):
                result = layer(*result) if isinstance(result, tuple) else layer(result)
        return result
