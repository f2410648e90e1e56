"""The file of a saved function: earlier versions, damage, and saves that fail."""

import ctypes
import hashlib
import json
import os

import numpy as np
import pytest

import staticgraph as sg
from staticgraph import checkpoint
from tests.runtime.models import batch, training
from tests.saved.record import FOLDER, batches

VERSION_1 = FOLDER / "function-v1.sg"


def test_a_file_of_version_1_opens_whole_and_trains_on(backend):
    step, recorded = sg.load(VERSION_1, backend=backend), json.loads((FOLDER / "function-v1.json").read_text())
    assert {name: variable.value.tolist() for name, variable in step.state.items()} == recorded["state"]
    np.testing.assert_allclose([step(*arrays)["loss"] for arrays in batches()], recorded["losses"], rtol=1e-4)


@pytest.fixture
def refusal(tmp_path, monkeypatch):
    """The message for a file with these bytes, which comes before any library is opened."""
    monkeypatch.setattr(ctypes, "CDLL", lambda *arguments: pytest.fail("code was loaded"))

    def refusal(data):
        (tmp_path / "bad.sg").write_bytes(data)
        with pytest.raises(sg.FormatError, match="bad.sg") as caught:
            sg.load(tmp_path / "bad.sg")
        return str(caught.value)

    return refusal


def test_any_damage_is_refused(refusal):
    data = VERSION_1.read_bytes()
    for place in [*range(40), *range(40, len(data), len(data) // 30), len(data) - 1]:
        assert "damaged" in refusal(data[:place] + bytes([data[place] ^ 4]) + data[place + 1 :])
        assert "damaged" in (message := refusal(data[:place])) or "truncated" in message
    assert "damaged" in refusal(data + b"\n")
    assert "damaged" in refusal(data.replace(b"\r\n", b"\n"))


def test_a_newer_version_is_refused(refusal):
    data = bytearray(VERSION_1.read_bytes()[:-32])
    data[16:20] = (2).to_bytes(4, "little")
    assert "has format version 2, and this staticgraph reads up to 1" in refusal(data + hashlib.sha256(data).digest())


def test_an_operator_of_a_newer_release_is_refused_by_name(refusal, tmp_path):
    document = checkpoint.read_function(VERSION_1)
    document["step"]["ops"][-1] = {"record": ["Teleport", {}]}
    checkpoint.write_function(tmp_path / "newer.sg", document)
    assert "'Teleport'" in refusal((tmp_path / "newer.sg").read_bytes())


@pytest.mark.parametrize("part", ["step", "values", "options", "code"])
@pytest.mark.parametrize("value", [None, [{}]])
def test_a_malformed_document_is_refused(refusal, tmp_path, part, value):
    checkpoint.write_function(tmp_path / "other.sg", checkpoint.read_function(VERSION_1) | {part: value})
    assert "malformed" in refusal((tmp_path / "other.sg").read_bytes())


def test_functions_and_checkpoints_are_told_apart(refusal, tmp_path):
    step, _, _ = training("numpy")
    step.save_state(tmp_path / "state")
    assert "load_state" in refusal((tmp_path / "state").read_bytes())
    with pytest.raises(sg.FormatError, match="sg.load"):
        step.load_state(VERSION_1)
    with pytest.raises(FileNotFoundError):
        sg.load(tmp_path / "absent")


def test_a_save_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    (step, _, _), path = training("numpy"), tmp_path / "step.sg"
    step.save(path)
    old = path.read_bytes()
    step(*batch(0))

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(sg.FormatError, match="No space"):
        step.save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == old
