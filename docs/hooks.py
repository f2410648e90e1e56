"""MkDocs hooks. The site has the layout of the repository, so that every relative link works in both."""

import argparse
import importlib
import inspect
import json
import logging
import re
from collections import defaultdict
from pathlib import Path

import griffe
import onnx
from mkdocs.structure.files import File

from staticgraph.cli.options import make_parser
from staticgraph.importers.onnx import qlinear
from staticgraph.importers.onnx.tracing import NEWEST_OPSET, OLDEST_OPSET, is_supported

ROOT = Path(__file__).parent.parent
CONTENT = ("README.md", "CHANGELOG.md", "docs/*.md", "docs/*.svg", "docs/*.css", "examples/**/*.*")
REFERENCE = "docs/reference.md"
MARKER = re.compile(r"<!-- (\w+): (.*) -->")
EXAMPLE = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)
# These members have docstrings, but only staticgraph itself uses them.
INTERNAL = "!^(_.*|borrow_threads|checked|count|doubt|reconcile|saved)$"

log = logging.getLogger("mkdocs.hooks")
anchors = set()  # Those that the reference must have.


class FencedExamples(griffe.Extension):
    """Markdown would take the ``>>>`` of an example for a quotation."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = EXAMPLE.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)


def on_files(files, config):
    for file in list(files):
        if file.src_dir == config.docs_dir:
            files.remove(file)
    for path in sorted(path for pattern in CONTENT for path in ROOT.glob(pattern) if path.suffix != ".pyc"):
        files.append(File(path.relative_to(ROOT).as_posix(), str(ROOT), config.site_dir, config.use_directory_urls))


def directive(path, **options):
    return f"::: {path}\n    options: {json.dumps(options)}\n"


def header(module):
    return directive(module, members=False, show_root_heading=False, show_root_toc_entry=False)


def entry(package, prefix, name, level):
    anchors.add(f"{package}.{name}")
    options = {"heading_level": level, "toc_label": f"{prefix}.{name}", "filters": [INTERNAL]}
    return directive(f"{package}.{name}", **options)


def public(package):
    module = importlib.import_module(package)
    named = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    return {name: value for name, value in named.items() if not inspect.ismodule(value)}


def names(package, prefix):
    return [header(package), *(entry(package, prefix, name, 3) for name in public(package))]


def subjects(package, prefix):
    """The names, under a heading for each file that defines some."""
    by_file, parts = defaultdict(list), [header(package)]
    for name, value in public(package).items():
        by_file[value.__module__].append(name)
    for module, own in sorted(by_file.items()):
        parts += [f"### {module.rpartition('.')[2].capitalize()}\n", header(module)]
        parts += [entry(package, prefix, name, 4) for name in own]
    return parts


def commands(package):
    (subparsers,) = (action for action in make_parser()._actions if isinstance(action, argparse._SubParsersAction))
    for name, parser in subparsers.choices.items():
        parser.formatter_class = lambda prog: argparse.HelpFormatter(prog, width=100)
        yield from (f"### staticgraph {name}\n", header(f"{package}.{name}"), f"```text\n{parser.format_help()}```\n")


def operators(_):
    standard = sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain})
    supported = [name for name in standard if is_supported(name, OLDEST_OPSET) or is_supported(name, NEWEST_OPSET)]
    yield f"Opsets {OLDEST_OPSET} to {NEWEST_OPSET} of the standard domain are read, with these operators:\n"
    yield ", ".join(f"`{name}`" for name in supported) + ".\n"
    yield f"From `{qlinear.DOMAIN}`, these quantized operators are read:\n"
    yield ", ".join(f"`{name}`" for name in sorted(qlinear.FLOAT_OPERATORS)) + ".\n"


GENERATORS = {"names": names, "subjects": subjects, "commands": commands, "operators": operators}


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri != REFERENCE:
        return markdown
    return MARKER.sub(lambda marker: "\n".join(GENERATORS[marker[1]](*marker[2].split(" as "))), markdown)


def on_page_content(html, page, **_):
    if page.file.src_uri == REFERENCE:
        for anchor in sorted(anchors - set(re.findall(r'id="([^"]+)"', html))):
            log.warning("the reference lacks %s", anchor)
