"""``staticgraph info`` prints what ``sg.info`` returns, which includes why a backend cannot run."""

from __future__ import annotations

import argparse

import staticgraph as sg
from staticgraph.files.text import format_table


def run(args: argparse.Namespace) -> int:
    print(format_table(list(sg.info().items()), ()))
    return 0
