"""The line that a long compilation shows."""

import io
import re
import sys
import threading

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import progress
from staticgraph.backends.native import library
from staticgraph.backends.native.toolchain import Toolchain


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.shows_compiling = threading.Event()

    def isatty(self):
        return True

    def write(self, text):
        if "compiling C" in text:
            self.shows_compiling.set()
        return super().write(text)


@pytest.fixture(autouse=True)
def no_generated_code_is_cached(monkeypatch):
    find = library.find
    monkeypatch.setattr(library, "find", lambda units, toolchain: find([u for u in units if not u.text], toolchain))


def first_call():
    x = sg.state(np.ones(5))
    assert sg.compile([], F.sum(x * x), backend="native")() == 5


def test_a_terminal_sees_the_count_and_is_left_clean(monkeypatch):
    terminal, build, threads = Terminal(), Toolchain.compile, set(threading.enumerate())

    def slow_build(*args, **options):
        assert terminal.shows_compiling.wait(60)
        return build(*args, **options)

    monkeypatch.setattr(Toolchain, "compile", slow_build)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", terminal)
    first_call()
    *lines, blank, rest = terminal.getvalue().split("\r")
    assert any(re.match(r"staticgraph: compiling C.* 0/\d+ ", line) for line in lines)
    assert (blank, rest) == (" " * max(map(len, lines)), "")
    assert set(threading.enumerate()) == threads


@pytest.mark.parametrize(("stream", "quiet_seconds"), [(io.StringIO, 0), (Terminal, 3600)])
def test_a_log_and_a_short_wait_show_nothing(stream, quiet_seconds, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", quiet_seconds)
    monkeypatch.setattr(sys, "stderr", stream())
    first_call()
    assert sys.stderr.getvalue() == ""
