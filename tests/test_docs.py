"""The README and the docs: their Python runs, their links and names lead somewhere, and the reference is complete."""

import operator
import re
import runpy
import textwrap
from pathlib import Path

import pytest

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import data, distributed, nn, optim
from staticgraph.cli import main
from staticgraph.optim import schedules

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "examples/README.md"]
FENCED = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
MODULES = {"sg": sg, "F": F, "nn": nn, "optim": optim, "schedules": schedules, "data": data, "distributed": distributed}
NOT_OURS = {  # PyTorch's names, and a stand-in for any name.
    "migrating.md": {"nn.Parameter", "nn.Conv2d", "nn.MultiheadAttention", "nn.Embedding"},
    "pytorch.md": {"nn.TransformerEncoderLayer", "nn.Sequential"},
    "operators.md": {"F.name"},
    "reference.md": {"F.name"},
}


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


def code_spans(page):
    return re.findall("`([^`]*)`", prose(page))


def dotted_names(page):
    """Such as ``nn.Linear``, wherever the prose has one as code."""
    pattern = rf"(?<![\w./-])(?:{'|'.join(MODULES)})(?:\.\w+)+"
    return {name for span in code_spans(page) for name in re.findall(pattern, span)}


def exists(name):
    module, _, path = name.partition(".")
    try:
        operator.attrgetter(path)(MODULES[module])
    except AttributeError:
        return False
    return True


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_every_name_in_the_prose_exists(page):
    assert {name for name in dotted_names(page) if not exists(name)} <= NOT_OURS.get(page.name, set())


def test_the_reference_has_every_public_name():
    public = {
        f"{alias}.{name}"
        for alias, module in MODULES.items()
        for name in module.__all__
        if not any(getattr(module, name) is other for other in MODULES.values())
    }
    # The functions have a page of their own, which the next test checks.
    assert {name for name in public if not name.startswith("F.")} - dotted_names(ROOT / "docs/api.md") == set()


def test_the_function_reference_follows_the_docstrings():
    script = runpy.run_path(str(ROOT / "docs/reference.py"))
    assert script["PAGE"].read_text("utf-8") == script["text"](), "run python docs/reference.py"


@pytest.mark.parametrize("name", ["train", "predict", "plan", "export"])
def test_the_manual_has_every_option(name, capsys):
    with pytest.raises(SystemExit):
        main([name, "--help"])
    options = set(re.findall(r"--[a-z][a-z-]+", capsys.readouterr().out)) - {"--help"}
    assert options and options <= set(re.findall(r"--[a-z][a-z-]+", (ROOT / "docs/command.md").read_text("utf-8")))
