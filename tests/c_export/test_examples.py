"""The examples that export C."""

import base64
import json
import re
import sys
from pathlib import Path

import pytest
import wasmtime

from tests.c_export.machines import call, in_chromium, on_the_board

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name, folder, *arguments):
    return call(folder, sys.executable, EXAMPLES / name, "--out", folder, *arguments)


def test_train_from_c(tmp_path):
    assert float(example("train_from_c.py", tmp_path, "--steps", "150").split()[-1]) > 0.85


@on_the_board
def test_sensor_adapts_within_the_memory_of_its_header(tmp_path):
    before, _, after, in_python = map(int, re.findall(r"(\d+) of 200", example("sensor_on_cortex_m4.py", tmp_path)))
    assert before < 120 and after > 170 and abs(after - in_python) <= 1
    text, data, bss = map(int, call(tmp_path, "arm-none-eabi-size", "firmware.elf").splitlines()[1].split()[:3])
    header = (tmp_path / "sensor.h").read_text()
    ram, flash = (int(re.search(rf"{name}_BYTES (\d+)", header)[1]) for name in ("RAM", "FLASH"))
    assert data + bss <= ram <= 256 << 10 and text + data <= flash


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    example("digits_in_browser.py", folder := tmp_path_factory.mktemp("page"))
    return folder / "index.html"


def test_the_page_holds_all_that_it_needs(page):
    text = page.read_text("utf-8")
    code = base64.b64decode(json.loads(re.search(r'id="embedded">(.*?)</script>', text)[1])["code"])
    module = wasmtime.Module(wasmtime.Engine(), code)
    assert not module.imports and not re.search(r"(src|href)=", text)
    assert set(re.findall(r'call\("(\w+)"', text)) < {export.name for export in module.exports}


@pytest.mark.cross
def test_the_page_trains_in_chromium(page):
    shown = in_chromium(page)
    done, steps, accuracy = re.search(r"Done. Step (\d+) of (\d+), .* test accuracy ([\d.]+)%", shown).groups()
    assert done == steps and float(accuracy) > 95
