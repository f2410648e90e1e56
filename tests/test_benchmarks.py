"""Each benchmark starts, and the small ones run. No test looks at a time."""

import re
import shutil
from functools import partial

import pytest

from examples.benchmarks.__main__ import BENCHMARKS, main
from examples.benchmarks.harness import ROOT, take_turns

NOT_IN_THE_TEST_EXTRA = ("torch", "torch_geometric", "torchvision", "timm", "transformers")


@pytest.fixture
def run(capsys):
    def cells(command):
        main(*command.split())
        return [re.split(r"  +", line) for line in capsys.readouterr().out.splitlines()]

    return cells


@pytest.mark.parametrize("name", BENCHMARKS)
def test_each_is_listed_and_explains_its_options(name, capsys):
    main()
    assert f"\n{name} " in capsys.readouterr().out
    try:
        with pytest.raises(SystemExit, match="0"):
            main(name, "--help")
    except ModuleNotFoundError as error:
        if error.name not in NOT_IN_THE_TEST_EXTRA:
            raise
        pytest.skip(f"needs {error.name}")
    assert f"usage: python -m examples.benchmarks {name}" in capsys.readouterr().out


def test_the_docs_name_each_and_no_other():
    text = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md"))
    commands = set(re.findall(r"python -m examples\.benchmarks ([\w-]+)", text))
    assert commands <= BENCHMARKS.keys() <= commands | set(re.findall(r"`([\w-]+)[ `]", text))


@pytest.mark.parametrize("command", ["nothing", "plans nothing", "training tiny --engines nothing"])
def test_an_unknown_name_is_refused(run, command):
    with pytest.raises(SystemExit, match="nothing"):
        run(command)


def test_each_contender_gets_its_own_times():
    assert take_turns([partial(float, seconds) for seconds in (1, 2, 3)], 2, pause=0) == [[1, 1], [2, 2], [3, 3]]


@pytest.mark.parametrize(
    ("command", "first_cells"),
    [
        ("training tiny --engines native,numpy --rounds 1", ["tiny native", "tiny numpy"]),
        ("plans tiny", ["tiny"]),
        ("ratios batch call --workload tiny --rounds 1", ["batch", "call"]),
        ("winograd 3x3 --channels 2", ["3x3"]),
        ("products 64x64x64 --rounds 1", ["64x64x64 a b'", "64x64x64 a b", "64x64x64 a' b"]),
        ("cores tiny --threads 2", ["tiny"]),
        ("shipping onnx c --rounds 1", ["onnx", "c"]),
    ],
)
def test_a_small_one_runs(run, command, first_cells):
    titles, *rows = run(command)
    assert [row[0] for row in rows] == first_cells and 1 < len(rows[0]) <= len(titles)


def test_against_takes_only_staticgraph_from_the_other_checkout(run, tmp_path):
    def bits():
        titles, row, *_ = run(f"against {tmp_path} tiny --seconds 0.01 --pictures black")
        return row[titles.index("bits")]

    with pytest.raises(SystemExit, match="stopped"):
        bits()
    shutil.copytree(ROOT / "staticgraph", tmp_path / "staticgraph")
    assert bits() == "same"
    with open(tmp_path / "staticgraph/optim/__init__.py", "a") as changed:
        changed.write("Adam = Adamax\n")
    assert bits() == "DIFFERENT"
