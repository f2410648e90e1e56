"""No command loses a file: earlier runs, runs that overlap, permissions, and the paths that a checkpoint holds."""

import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from staticgraph.cli import trainer
from tests.cli.models import save_linear
from tests.cli.saved import assert_same_run, contents, patterns, save_npz

FILES = ["model.onnx", "report.html", "state.safetensors"]
QUICK = ("--data", "data.npz", "--batch-size", 8, "--backend", "numpy", "--model", "mlp")
RESUME = ("train", "--resume", "--backend", "numpy")


@pytest.fixture(autouse=True)
def small_data(tmp_path):
    save_npz(tmp_path, patterns())


def own_files(folder):
    return {name: Path(folder, name).read_bytes() for name in FILES}


def test_every_earlier_run_is_kept_and_resumes(command):
    runs = []
    for seed in range(4):
        command("train", *QUICK, "--epochs", 1, "--seed", seed)
        runs.append(own_files("runs/latest"))
    assert [own_files(f"runs/latest/{place}") for place in ("earlier/1", "earlier/2", "previous", "")] == runs
    assert sorted(os.listdir("runs/latest")) == sorted([*FILES, "earlier", "previous"])
    command("train", *QUICK, "--epochs", 2, "--out", "runs/unbroken")
    assert command(*RESUME, "--epochs", 2, "--out", "runs/latest/earlier/1").status == 0
    assert_same_run("runs/unbroken", "runs/latest/earlier/1")


def test_a_stopped_run_is_not_mixed_with_another_and_other_files_stay(command):
    for seed in range(2):
        command("train", *QUICK, "--epochs", 1, "--seed", seed, "--out", "run")
    Path("run/previous/notes.txt").write_bytes(b"mine")
    for name in ("model.onnx", "report.html"):  # As after Ctrl-C.
        Path("run", name).unlink()
    stopped = Path("run/state.safetensors").read_bytes()
    command("train", *QUICK, "--epochs", 1, "--seed", 2, "--out", "run")
    assert contents("run/previous") == {"state.safetensors": stopped, "notes.txt": b"mine"}


def meanwhile(monkeypatch, step, action):
    """Do something in the middle of the next run."""
    note = trainer.Trainer._note

    def interrupted(self, *figures):
        note(self, *figures)
        if self.record.step == step:
            monkeypatch.setattr(trainer.Trainer, "_note", note)
            action()

    monkeypatch.setattr(trainer.Trainer, "_note", interrupted)


@pytest.mark.parametrize(("step", "slow", "fast"), [(3, "", "previous"), (9, "previous", "")])
def test_a_run_that_starts_and_ends_during_another_keeps_both_results(command, monkeypatch, step, slow, fast):
    """An epoch has six steps, so the slow run has saved at step 9 but not at step 3."""
    first, second = ("train", *QUICK, "--epochs", 3), ("train", *QUICK, "--epochs", 1, "--seed", 1)
    command(*first, "--out", "runs/slow")
    command(*second, "--out", "runs/fast")
    meanwhile(monkeypatch, step, lambda: command(*second))
    assert Path(command(*first, "--json").results()["out"]) == Path("runs/latest", slow)
    assert_same_run("runs/slow", Path("runs/latest", slow))
    assert_same_run("runs/fast", Path("runs/latest", fast))


def test_a_run_that_is_resumed_twice_at_once_gives_two_results(command, monkeypatch):
    for out in ("run", "gentle", "bold"):
        command("train", *QUICK, "--epochs", 1, "--out", out)
    gentle, bold = (*RESUME, "--epochs", 2, "--lr", 1e-4, "--out"), (*RESUME, "--epochs", 2, "--lr", 1e-2, "--out")
    command(*gentle, "gentle")
    command(*bold, "bold")
    meanwhile(monkeypatch, 8, lambda: command(*bold, "run"))
    command(*gentle, "run")
    assert_same_run("gentle", "run")
    assert_same_run("bold", "run/previous")


def test_processes_that_train_at_once_keep_all_results(command):
    start = [sys.executable, "-m", "staticgraph", "train", *map(str, QUICK), "--epochs", "6", "--seed"]
    processes = [
        subprocess.Popen([*start, seed], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) for seed in "012"
    ]
    assert [process.wait(300) for process in processes] == [0, 0, 0]
    results = [own_files(model.parent) for model in Path("runs/latest").rglob("model.onnx")]
    pairs = {(files["model.onnx"], files["state.safetensors"]) for files in results}
    for seed in range(3):
        command("train", *QUICK, "--epochs", 6, "--seed", seed, "--out", "runs/alone")
        alone = own_files("runs/alone")
        assert (alone["model.onnx"], alone["state.safetensors"]) in pairs


def test_the_lock_of_a_killed_run_does_not_block_the_folder(command):
    os.mkdir("run")
    killed = "import filelock, os; lock = filelock.SoftFileLock('run/.moving'); lock.acquire(); os._exit(0)"
    subprocess.run([sys.executable, "-c", killed], check=True)
    assert command("train", *QUICK, "--epochs", 1, "--out", "run").status == 0
    assert sorted(os.listdir("run")) == FILES


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
def test_a_resumed_run_keeps_the_permissions_of_its_files(command):
    command("train", *QUICK, "--epochs", 1, "--out", "run")
    modes = dict(zip(FILES, (0o640, 0o604, 0o600)))
    for name, mode in modes.items():
        Path("run", name).chmod(mode)
    assert command(*RESUME, "--epochs", 2, "--out", "run").status == 0
    assert {name: stat.S_IMODE(Path("run", name).stat().st_mode) for name in FILES} == modes


@pytest.mark.parametrize("out", ["home/alice/project/run", "scratch/run"])
def test_no_file_of_a_run_spells_out_a_path_and_it_resumes_from_anywhere(command, tmp_path, monkeypatch, out):
    (home := tmp_path / "home/alice").mkdir(parents=True)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(home))
    paths = "--data", save_npz(home, patterns()), "--model", save_linear(home / "m.onnx", ["n", 30], np.zeros((3, 30)))
    command("train", *QUICK, *paths, "--epochs", 1, "--out", tmp_path / out)
    for content in own_files(out).values():
        assert b"alice" not in content and tmp_path.name.encode() not in content
    monkeypatch.chdir(home / "..")
    assert command(*RESUME, "--epochs", 2, "--out", tmp_path / out).status == 0


def test_a_moved_run_finds_its_data_or_asks_for_it(command):
    command("train", *QUICK, "--epochs", 1)
    shutil.move("runs/latest", "kept")
    assert command(*RESUME, "--epochs", 2, "--out", "kept").status == 0
    os.rename("data.npz", "other.npz")
    assert "give its new path with --data" in command(*RESUME, "--epochs", 3, "--out", "kept").refusal()


@pytest.mark.parametrize("page", ["model.onnx", "link.html", "weights.bin", "data.npz"])
def test_plan_writes_its_page_over_nothing_but_a_page(command, page):
    model = onnx.load(save_linear("model.onnx", ["n", 30], np.ones((3, 30))))
    onnx.save(model, "model.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    os.link("model.onnx", "link.html")
    before = contents(".")
    assert page in command("plan", "model.onnx", "--html", page, "--backend", "numpy").refusal()
    assert contents(".") == before
    assert [command("plan", "model.onnx", "--html", "plan", "--backend", "numpy").status for _ in range(2)] == [0, 0]
