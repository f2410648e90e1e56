"""The ``staticgraph`` command. See docs/command.md."""

from __future__ import annotations

import os
import signal
import sys
import warnings
from collections.abc import Sequence

from staticgraph.cli.options import make_parser
from staticgraph.errors import Error
from staticgraph.reports.text import printable

__all__ = ["main"]


def _say(kind: str, message: object) -> None:
    line = printable(" ".join(map(str.strip, str(message).splitlines())))
    sys.stderr.write(f"staticgraph: {kind}: {line}\n")  # One write, so that the lines of several ranks do not mix.


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    parser = make_parser()
    args = parser.parse_args(argv)
    if args.command is None:
        parser.print_help()
        return 2
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: _say("warning", message)
        try:
            status: int = args.run(args)
            sys.stdout.flush()
            return status
        except BrokenPipeError:  # As under `| head`. Python flushes again at exit, so that needs somewhere to go.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except Error as error:
            _say("error", error)
        except OSError as error:
            _say("error", f"{error.filename}: {error.strerror}" if error.filename else error)
        except MemoryError as error:
            _say("error", f"out of memory: {error}")
        except KeyboardInterrupt:
            _say("interrupted", "no file was left half written")
            return 128 + signal.SIGINT
    return 1
