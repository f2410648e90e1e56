"""Writes reference.md from the docstrings: python docs/reference.py"""

import inspect
import sys
from collections import defaultdict
from pathlib import Path

import staticgraph.functions as F

PAGE = Path(__file__).with_suffix(".md")
HEAD = """# Function reference

Every function of `staticgraph.functions`, by subject. `help(F.name)` has the details and an example, and
[Operators](operators.md) the rules that they share. `python docs/reference.py` writes this page from the docstrings.
"""


def summary(item):
    return " ".join(inspect.getdoc(item).split("\n\n")[0].split()).replace("``", "`")


def row(name):
    signature = inspect.signature(getattr(F, name))
    plain = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    cells = f"`{name}{inspect.Signature(plain)}`", summary(getattr(F, name))
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def text():
    subjects, lines = defaultdict(list), [HEAD]
    for name in F.__all__:
        subjects[getattr(F, name).__module__].append(name)
    for module, names in sorted(subjects.items()):
        lines += [f"## {module.rpartition('.')[2].capitalize()}", "", summary(sys.modules[module]), ""]
        lines += ["| function | meaning |", "|---|---|", *map(row, names), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(text(), "utf-8")
