import json
from typing import NamedTuple

import pytest

from staticgraph.cli import main
from staticgraph.data import decoding


class Done(NamedTuple):
    status: int
    out: str
    err: str

    def refusal(self):
        """The one line that a failed command printed."""
        assert self.status == 1 and self.err.startswith("staticgraph: error: ") and self.err.count("\n") == 1, self
        return self.err

    def lines(self):
        """What ``predict --json`` printed."""
        return list(map(json.loads, self.out.splitlines()))

    def results(self):
        """What ``train --json`` ended with."""
        assert self.status == 0, self.err
        return json.loads(self.out.splitlines()[-1])


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs ``staticgraph`` in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        return Done(main(list(map(str, arguments))), *capsys.readouterr())

    return run


@pytest.fixture
def own_cache(tmp_path_factory, monkeypatch):
    """Decoded pictures go here, and not into the user's cache."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("STATICGRAPH_CACHE", str(folder))
    return folder / "pictures"


@pytest.fixture(autouse=True)
def no_bar_for_pictures(monkeypatch):
    """On a busy machine even a few pictures could take long enough to show one."""
    monkeypatch.setattr(decoding, "SECONDS_BEFORE_BAR", 1e9)
