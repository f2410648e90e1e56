"""The README and the docs: their programs run, their links and names lead somewhere, and the reference is complete."""

import inspect
import operator
import pkgutil
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from PIL import Image

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import data, distributed, nn, optim
from staticgraph.cli.options import make_parser
from staticgraph.optim import schedules

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "examples/README.md"]
REFERENCE = ROOT / "docs/reference.md"
PYTORCH_PAGES = [ROOT / "docs/pytorch.md", ROOT / "README.md"]  # tests/torch_import runs their "py" blocks.
FENCED = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
MODULES = {"sg": sg, "F": F, "nn": nn, "optim": optim, "schedules": schedules, "data": data, "distributed": distributed}


def page_name(page):
    return str(page.relative_to(ROOT))


def blocks(page, language):
    """Padded with empty lines, so that a traceback gives the line in the page."""
    text = page.read_text("utf-8")
    found = (match for match in FENCED.finditer(text) if match[2] == language)
    return ["\n" * text.count("\n", 0, match.start(3)) + textwrap.dedent(match[3]) for match in found]


def python_blocks(page):
    return blocks(page, "python")


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


@pytest.mark.parametrize("page", [page for page in PAGES if python_blocks(page)], ids=page_name)
def test_the_python_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in python_blocks(page):
        exec(compile(block, str(page), "exec"), namespace)


def test_the_classifier_ships_as_c(tmp_path):
    """That section's commands and its C, on pictures whose class is their colour."""
    for name, colour in {"cat": (200, 20, 20), "dog": (20, 20, 200)}.items():
        (tmp_path / "pets" / name).mkdir(parents=True)
        for index in range(8):
            picture = Image.new("RGB", (32, 32), colour)
            picture.paste("white", (4 * index, 0, 4 * index + 4, 32))
            picture.save(tmp_path / "pets" / name / f"{index}.png")
    picture.save(tmp_path / "new.jpg")
    page = ROOT / "docs/command.md"
    (source,) = blocks(page, "c")
    (tmp_path / "classify.c").write_text(source)
    commands = [block for block in blocks(page, "sh") if "exported" in block]
    python = f"STATICGRAPH_BACKEND=numpy {shlex.quote(sys.executable)}"
    script = f'python() {{ {python} "$@"; }}; staticgraph() {{ python -m staticgraph "$@"; }}' + "".join(commands)
    done = subprocess.run(["bash", "-ec", script], cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "dog"


def test_no_program_escapes_the_tests():
    assert {page for page in PAGES if blocks(page, "py")} == set(PYTORCH_PAGES)
    assert not [page for page in PAGES if blocks(page, "")]


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_the_command_takes_the_options_that_are_shown(page):
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        if line.startswith("staticgraph "):
            make_parser().parse_args(shlex.split(line, comments=True)[1:])


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links_lead_somewhere(page):
    """./dev docs checks the site. This checks the plain Markdown, and needs no tool."""
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", re.sub("`[^`]*`", "", prose(page))):
        target = (page.parent / path).resolve() if path else page
        assert target.exists(), path
        if target == REFERENCE.resolve() and anchor.startswith("staticgraph."):
            pkgutil.resolve_name(anchor)
        elif anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def dotted_names(page):
    """Such as ``nn.Linear``, wherever the prose has one as code."""
    pattern = rf"(?<![\w./-])(?:{'|'.join(MODULES)})(?:\.\w+)+"
    return {name for span in re.findall("`([^`]*)`", prose(page)) for name in re.findall(pattern, span)}


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_every_name_in_the_prose_exists(page):
    for name in dotted_names(page):
        module, _, path = name.partition(".")
        operator.attrgetter(path)(MODULES[module])


def public_objects():
    """All that the ``__all__`` of a public package names, by its path."""
    found, packages = {}, [sg, distributed]
    for package in packages:
        for name in package.__all__:
            value = found[f"{package.__name__}.{name}"] = getattr(package, name)
            if inspect.ismodule(value) and value not in packages:
                packages.append(value)
    return packages, found


def test_the_reference_has_every_public_package():
    packages, _ = public_objects()
    listed = re.findall(r"<!-- (?:names|subjects): (\S+)", REFERENCE.read_text("utf-8"))
    assert set(listed) == {package.__name__ for package in packages}


def test_every_public_name_has_a_docstring():
    """Its own: one that a class inherits describes another class, and a dataclass makes one up from its fields."""
    _, found = public_objects()
    docstrings = {path: value.__doc__ or "" for path, value in found.items()}
    lacking = [path for path, text in docstrings.items() if not text or text.startswith(f"{path.split('.')[-1]}(")]
    assert not lacking
