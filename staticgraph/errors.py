"""Every refusal that staticgraph raises."""


class Error(Exception):
    """The base of all errors that staticgraph raises. Each of its subclasses is also one of Python's own errors."""

    layer: str | None = None  # The path in the model of the layer whose call raised it.


class ArgumentError(Error, ValueError):
    """A bad value that is neither a shape nor a dtype."""


class ShapeError(Error, ValueError):
    """A shape, axis or window option that does not fit."""


class DTypeError(Error, TypeError):
    """A dtype or a Python type that does not fit."""


class BoundsError(Error, IndexError):
    """An index, token or label out of range."""


class NumericsError(Error, ArithmeticError):
    """A NaN or an infinity, found under ``check_numerics=True``."""


class BackendError(Error, RuntimeError):
    """A backend that cannot run here, or that failed."""


class PlanError(Error, RuntimeError):
    """The verifier rejected a plan. This is a fault in staticgraph, not in the user's graph."""


class FormatError(Error, ValueError):
    """A file that cannot be read or written, or that does not hold what it should."""


class MemoryLimitError(Error, MemoryError):
    """A plan that does not fit. ``required_bytes`` is a limit that can be met.

    That limit, and every larger one, can be met for the same sizes, backend and threads. It is the least that the
    search found, and not a proven minimum.
    """

    def __init__(self, message: str, required_bytes: int = 0) -> None:
        super().__init__(message)
        self.required_bytes = required_bytes
