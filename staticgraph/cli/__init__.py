"""The ``staticgraph`` command. See docs/command.md. The reference shows the header of each subcommand's file."""

from __future__ import annotations

import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence

from staticgraph import Error
from staticgraph.cli.messages import say_on_stderr
from staticgraph.cli.options import make_parser

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    parser = make_parser()
    args = parser.parse_args(argv)
    if args.command is None:
        parser.print_help()
        return 2
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A console's encoding may lack the letters of a class.
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: say_on_stderr("warning", message)
        try:
            status: int = args.run(args)
            sys.stdout.flush()
            return status
        except BrokenPipeError:  # As under `| head`. Python flushes again at exit, so that needs somewhere to go.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except Error as error:
            say_on_stderr("error", error)
        except OSError as error:
            say_on_stderr("error", f"{error.filename}: {error.strerror}" if error.filename else error)
        except MemoryError as error:
            say_on_stderr("error", f"out of memory: {error}")
        except KeyboardInterrupt:
            say_on_stderr("interrupted", "no file was left half written")
            return 128 + signal.SIGINT
    return 1
