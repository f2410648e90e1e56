from typing import NamedTuple

import pytest

from staticgraph.cli import main


class Done(NamedTuple):
    status: int
    out: str
    err: str

    def refusal(self):
        """The one line that a failed command printed."""
        assert self.status == 1 and self.err.startswith("staticgraph: error: ") and self.err.count("\n") == 1, self
        return self.err


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs ``staticgraph`` in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        return Done(main(list(map(str, arguments))), *capsys.readouterr())

    return run
