import pytest

from staticgraph.passes.loops import blocks


@pytest.fixture
def small_blocks(monkeypatch):
    """Small graphs run in blocks too."""
    for name, value in {"LEAST_BYTES": 0, "BLOCK_BYTES": 4096, "LEAST_ROWS": 3, "LEAST_GROWTH": 0}.items():
        monkeypatch.setattr(blocks, name, value)
