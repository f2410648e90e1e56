"""The options of ``sg.compile``."""

import dataclasses

import numpy as np
import pytest

import staticgraph as sg

UNUSUAL = {
    "backend": "numpy",
    "threads": 3,
    "memory_limit": 10**6,
    "optimize": False,
    "check_numerics": True,
    "winograd": False,
    "tf32": True,
    "precision": "int8",
}


def doubling(**options):
    x = sg.input("x", (2,))
    return sg.compile([x], x * 2, **options)


def test_every_option_is_saved_and_loaded(tmp_path):
    doubling(**UNUSUAL).save(tmp_path / "f.sg")
    loaded = sg.load(tmp_path / "f.sg")
    assert dataclasses.asdict(loaded.options) == UNUSUAL
    assert loaded(np.array([1, 2], "f4")).tolist() == [2, 4]


def test_the_environment_is_read_when_a_function_is_compiled(monkeypatch):
    monkeypatch.setenv("STATICGRAPH_WINOGRAD", "off")
    monkeypatch.setenv("STATICGRAPH_TF32", "1")
    left, told = doubling(backend="numpy", winograd=None), doubling(backend="numpy", winograd=True, tf32=False)
    monkeypatch.undo()
    assert [(f.options.winograd, f.options.tf32) for f in (left, told)] == [(False, True), (True, False)]


@pytest.mark.parametrize(
    ("name", "value"), [("optimise", False), ("optimize", "no"), ("memory_limit", -1), ("threads", 0), ("tf32", 2)]
)
def test_a_bad_option_is_named(name, value):
    with pytest.raises(sg.ArgumentError, match=f"got {name}"):
        doubling(**{name: value})
