"""Parameters and state, as users read, assign, save and load them."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from staticgraph import checkpoint
from staticgraph.backends.storage import Stored, copy_all
from staticgraph.errors import DTypeError, ShapeError
from staticgraph.files.writing import PathLike, replace_file
from staticgraph.ir.dtypes import Array, as_array, is_float
from staticgraph.runtime.admission import Claim

Key = TypeVar("Key")


class LastWrite:
    """Each write to any state leaves a new mark here. While it stays, a function need not look at its own state."""

    mark = object()


last_write = LastWrite()


class Variable(Stored):
    """A tensor with a stored value at a fixed address, shared by every function that uses it.

    ``sg.parameter`` and ``sg.state`` make one. ``trainable`` marks a parameter, and training leaves a variable that is
    ``frozen`` as it is.
    """

    __slots__ = ("decay", "entry_for_each", "frozen", "optional", "owner", "role", "serves")

    def __init__(
        self, value: Array, name: str | None = None, *, trainable: bool = False, borrowed: bool = False
    ) -> None:
        super().__init__(value, name, trainable=trainable, borrowed=borrowed)
        # Unnamed state is called "<owner's name>.<role>", as in "0.W.adam.m".
        self.owner: Variable | None = None
        self.role: str | None = None
        self.serves: Sequence[Variable] = ()  # The parameters that share it, by which a checkpoint finds it again.
        self.entry_for_each = False  # It is a vector, in the order of those parameters.
        self.decay: float | None = None  # Of a running statistic, so that an exported model can go on training.
        self.frozen = False  # Optimizers and layers leave it as it is.
        self.optional = False  # It is zeros after loading a file that lacks it.

    @property
    def value(self) -> Array:
        """A copy of the value. Assigning writes through to every compiled function."""
        return Claim(reads=[self]).run(lambda: self.host().copy())

    @value.setter
    def value(self, value: Any) -> None:
        write_variables({self: value})

    def checked(self, value: Any) -> Array:
        """``value`` as an array that this variable can take."""
        where = f"assigning to {self!r}"
        if isinstance(value, np.ndarray) and is_float(value.dtype) != is_float(self.dtype):
            raise DTypeError(f"{where}: got dtype {value.dtype}, expected {self.dtype}")
        array = as_array(value, where, self.dtype, copy=False)
        if array.shape != self.shape:
            raise ShapeError(f"{where}: got shape {array.shape}, expected {self.shape}")
        return array

    @property
    def saved(self) -> bool:
        """Whether it is among a module's variables. A constant of an imported model is not."""
        return True

    @property
    def doubt(self) -> str | None:
        """Why it may not be meant to be trained, if nobody has said. An imported model's file seldom tells."""
        return None

    def reconcile(self, name: str, arrays: dict[str, Array], variables: Mapping[str, Variable]) -> None:
        """Amend the ``arrays`` about to be loaded into ``variables``, if they were saved when it had another role."""

    def __deepcopy__(self, memo: object) -> Variable:
        twin = Variable(self.value, self.name, trainable=self.trainable)
        twin.frozen = self.frozen
        return twin


def read_variables(variables: Mapping[Key, Variable]) -> dict[Key, Array]:
    """Copies of the values, all of one moment."""
    return Claim(reads=variables.values()).run(lambda: {key: v.host().copy() for key, v in variables.items()})


def write_variables(values: Mapping[Variable, Any]) -> None:
    """Assign all of them, or none."""
    arrays = {variable: variable.checked(value) for variable, value in values.items()}
    Claim(writes=arrays).run(overwrite, arrays)


def mark_written(variables: Iterable[Variable]) -> None:
    for variable in variables:
        variable.clocks[0].ticks += 1
    last_write.mark = object()


def overwrite(arrays: Mapping[Variable, Array]) -> None:
    """The caller has been admitted to these variables, and has checked the arrays."""
    hosts = [variable.host() for variable in arrays]
    mark_written(arrays)  # First, since a write that goes unnoticed is wrong, and a false alarm is only slow.
    copy_all(hosts, arrays.values())


def services(variables: Mapping[str, Variable]) -> dict[str, checkpoint.Service]:
    names = {variable: name for name, variable in variables.items()}
    shared = [variable for variable in names if variable.serves]

    def role(variable: Variable) -> str:
        """Only their decays tell two moving averages of the same parameters apart."""
        others = (other for other in shared if other is not variable and other.role == variable.role)
        if variable.decay is not None and any(set(other.serves) == set(variable.serves) for other in others):
            return f"{variable.role} {variable.decay}"
        return str(variable.role)

    return {names[v]: checkpoint.Service(role(v), [names.get(parameter) for parameter in v.serves]) for v in shared}


def save_variables(
    path: PathLike, variables: Mapping[str, Variable], metadata: Mapping[str, str] | None, extra: Container[str] = ()
) -> None:
    """A module that loads the file skips the variables that have a role, and those named in ``extra``."""
    auxiliary = [name for name, variable in variables.items() if variable.role is not None or name in extra]

    def encode() -> list[bytes | memoryview]:
        arrays = {name: variable.host() for name, variable in variables.items()}
        return checkpoint.encode(arrays, auxiliary, services(variables), metadata)

    replace_file(path, *Claim(reads=variables.values()).run(encode))


def load_variables(
    variables: Mapping[str, Variable],
    arrays: Mapping[str, Array],
    source: str,
    *,
    exact: bool,
    absent: Sequence[str] = (),
) -> None:
    arrays = {name: np.zeros(v.dims, v.dtype) for name, v in variables.items() if v.optional} | dict(arrays)
    for name, variable in variables.items():
        variable.reconcile(name, arrays, variables)
    checkpoint.check_match(variables, arrays, source, exact=exact, absent=absent)
    write_variables({variable: arrays[name] for name, variable in variables.items()})
