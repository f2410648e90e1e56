"""The README and the docs: their Python runs, their links lead somewhere, and the reference is complete."""

import re
import runpy
import textwrap
from pathlib import Path

import pytest

import staticgraph as sg
from staticgraph import data, nn, optim
from staticgraph.cli import main
from staticgraph.optim import schedules

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "examples/README.md"]
FENCED = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def page_name(page):
    return str(page.relative_to(ROOT))


def python_blocks(page):
    """Padded with empty lines, so that a traceback gives the line in the page."""
    text = page.read_text("utf-8")
    blocks = (match for match in FENCED.finditer(text) if match[2] == "python")
    return ["\n" * text.count("\n", 0, match.start(3)) + textwrap.dedent(match[3]) for match in blocks]


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


@pytest.mark.parametrize("page", [page for page in PAGES if python_blocks(page)], ids=page_name)
def test_the_python_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in python_blocks(page):
        exec(compile(block, str(page), "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", re.sub("`[^`]*`", "", prose(page))):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_reference_has_every_public_name():
    words = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text("utf-8")))
    assert [name for module in (sg, nn, optim, schedules, data) for name in module.__all__ if name not in words] == []


def test_the_function_reference_follows_the_docstrings():
    script = runpy.run_path(str(ROOT / "docs/reference.py"))
    assert script["PAGE"].read_text("utf-8") == script["text"](), "run python docs/reference.py"


@pytest.mark.parametrize("name", ["train", "predict", "plan", "export"])
def test_the_manual_has_every_option(name, capsys):
    with pytest.raises(SystemExit):
        main([name, "--help"])
    options = set(re.findall(r"--[a-z][a-z-]+", capsys.readouterr().out)) - {"--help"}
    assert options and options <= set(re.findall(r"--[a-z][a-z-]+", (ROOT / "docs/command.md").read_text("utf-8")))
