"""The lines that the command prints."""

from __future__ import annotations

import sys

from staticgraph.files.text import printable


def say_on_stderr(kind: str, message: object) -> None:
    line = printable(" ".join(map(str.strip, str(message).splitlines())))
    sys.stderr.write(f"staticgraph: {kind}: {line}\n")  # One write, so that the lines of several ranks do not mix.
