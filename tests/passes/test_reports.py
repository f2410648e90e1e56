import json
import os
import re
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim
from tests.passes.models import batch, residual_network, training_step

SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture(scope="module")
def step():
    return training_step(residual_network(1), "numpy")


def test_kernels_name_their_layers_and_lines_through_autodiff_and_fusion(backend):
    model, x = nn.Sequential(nn.Linear(8, 6), F.tanh, nn.Linear(6, 4)), sg.input("x", (5, 8))
    y, line = model(x), sys._getframe().f_lineno
    loss = F.sum(y * y)
    plan = sg.compile([x], loss, updates=optim.SGD(model.parameters(), 0.1).minimize(loss), backend=backend).plan()
    products = [kernel for kernel in plan.kernels if "matmul" in kernel.ops]
    found = sorted((kernel.phase, kernel.layers[0]) for kernel in products)
    assert found == [("backward", "0"), ("backward", "2"), ("backward", "2"), ("forward", "0"), ("forward", "2")]
    assert all(kernel.sources[0] == f"test_reports.py:{line}" for kernel in products)
    assert products[0].flops >= 2 * 5 * 8 * 6


def test_the_table_has_a_row_for_each_kernel_and_the_peak(step):
    plan = step.plan(batch=4)
    header, *rows = str(plan).split("\n\n")[0].splitlines()
    memory = str(plan).splitlines()[-1]
    assert header.split() == ["#", "phase", "kernel", "shape", "MFLOP", "live", "layer", "source"]
    assert [row.split()[:2] for row in rows] == [[str(i), kernel.phase] for i, kernel in enumerate(plan.kernels)]
    assert memory.startswith(f"peak memory {plan.peak_bytes / 1e6:.1f} MB")


def test_the_text_lists_the_largest_buffers_at_the_peak_and_the_most_expensive_kernels():
    model, x = nn.Sequential(nn.Linear(10, 1000), nn.Linear(1000, 30), nn.Linear(30, 1)), sg.input("x", (50, 10))
    plan = sg.compile([x], model(x), backend="numpy").plan()
    _, buffers, kernels, _ = (section.splitlines() for section in str(plan).split("\n\n"))
    assert re.match(r"  200.0 kB, forward value: \w+ in layer 0, float32 50x1000, test_reports.py", buffers[1])
    assert not any("layer 2" in line for line in buffers)  # It runs after the peak.
    assert re.match(r"  7[345]%, .* in layer 1,", kernels[1]) and re.match(r"  2[456]%, .* in layer 0,", kernels[2])
    assert all(f"<li>{line.strip()}</li>" in plan.to_html() for line in buffers[1:] + kernels[1:])
    assert "training" not in str(plan) + plan.to_html()


def test_a_training_step_says_so(step):
    plan = step.plan(batch=4)
    assert all("a training step of" in text for text in (str(plan), repr(plan), plan.to_html()))


def test_drawing_replaces_a_file_whole(step, tmp_path):
    (path := tmp_path / "plan.html").write_text("old")
    os.link(path, tmp_path / "open elsewhere")
    step.plan(batch=4).draw(path)
    assert (tmp_path / "open elsewhere").read_text() == "old" and path.read_text().endswith("</html>\n")


def test_the_picture_shows_buffers_to_scale(step):
    boxes = ElementTree.fromstring(step.plan(batch=4).memory_svg()).iter(f"{SVG}rect")
    heights = {box[0].text: float(box.get("height")) for box in boxes if len(box)}
    image = next(height for tip, height in heights.items() if tip.startswith("input: x"))
    activation = next(
        height for tip, height in heights.items() if tip.startswith("forward value: convolution in layer 0")
    )
    assert activation / image == pytest.approx(16 / 3, rel=0.01)


def test_drawings_are_whole_files_without_scripts_or_links(step, tmp_path):
    plan = step.plan(batch=4)
    plan.draw(tmp_path / "plan.svg")
    plan.draw(str(tmp_path / "plan.HTML"))
    texts = [element.text for element in ElementTree.parse(tmp_path / "plan.svg").iter(f"{SVG}text")]
    assert all(kernel.name in texts for kernel in plan.kernels)
    page = (tmp_path / "plan.HTML").read_text()
    assert page.count("<svg") == plan._repr_html_().count("<svg") == 2 * 3  # For a phone, a tablet and a desktop.
    assert "<script" not in page and "href" not in page and "src=" not in page


def test_names_stay_text():
    name = '</svg><script>&"\0\n\ud800'
    x, size = sg.input(name, ("<n>", 4)), {"<n>": 3}
    plan = sg.compile([x], sg.CustomOp(np.sin, name=name)(x), backend="numpy").plan(**size)
    page = ElementTree.fromstring(plan.to_html().encode())
    assert not [element for element in page.iter() if "script" in element.tag]
    assert any('</svg><script>&"' in (element.text or "") for element in page.iter())
    assert all(line.isprintable() and not line.startswith("\\ud800") for line in str(plan).split("\n"))


def test_a_plan_without_kernels_can_be_shown(tmp_path):
    plan = sg.compile([], [], backend="numpy").plan()
    plan.draw(tmp_path / "plan.svg")
    assert ElementTree.parse(tmp_path / "plan.svg").getroot().tag == f"{SVG}svg"
    assert "0 kernels" in str(plan)


def test_bad_paths_are_refused(step, tmp_path):
    with pytest.raises(sg.ArgumentError, match=".svg or .html"):
        step.plan(batch=4).draw(tmp_path / "plan.png")
    with pytest.raises(sg.FormatError, match="cannot write"):
        step.plan(batch=4).draw(tmp_path / "missing" / "plan.svg")
    with pytest.raises(sg.ArgumentError, match="at least 340"):
        step.plan(batch=4).memory_svg(100)
    assert not list(tmp_path.iterdir())


def test_a_profile_gives_records_a_table_and_a_trace(step, tmp_path):
    profile = step.profile(*batch(4))
    kernels = step.plan(batch=4).kernels
    assert [(k.name, k.layers) for k in profile.kernels] == [(k.name, k.layers) for k in kernels]
    assert all(k.gflops * k.seconds == pytest.approx(k.flops / 1e9) for k in profile.kernels)
    assert len(str(profile).splitlines()) - 1 == profile._repr_html_().count("<tr>") == len(kernels) + 1
    profile.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["dur"] / 1e6 for event in events] == pytest.approx(profile.seconds)
    assert events[-1]["ts"] / 1e6 == pytest.approx(sum(profile.seconds[:-1]))
    assert {event["ph"] for event in events} == {"X"}
