"""The pages as a browser lays them out."""

import html
import json
import re
from pathlib import Path

import pytest

from tests.c_export.machines import in_chromium

# A window cannot be as narrow as a phone, but a frame can.
MEASURE = """
<iframe width="{width}" height="800" srcdoc="{page}"></iframe><pre></pre>
<script>onload = () => {{
  const inner = frames[0], page = inner.document;
  const shown = selector => [...page.querySelectorAll(selector)].filter(e => e.checkVisibility());
  const scale = e => e.getScreenCTM ? Math.hypot(e.getScreenCTM().a, e.getScreenCTM().b) : 1;
  const sizes = shown("body *").map(e => parseFloat(inner.getComputedStyle(e).fontSize) * scale(e));
  const right = Math.max(page.documentElement.scrollWidth, ...shown("text").map(e => e.getBoundingClientRect().right));
  document.querySelector("pre").textContent = JSON.stringify([Math.min(...sizes), right, shown("svg").length]);
}}</script>"""


@pytest.mark.cross
def test_text_is_readable_on_a_phone_and_a_desktop(command):
    assert command("train", "--epochs", 1, "--model", "mlp", "--out", "run").status == 0
    assert command("plan", "run/model.onnx", "--train", "--html", "plan.html").status == 0
    for page, pictures in (("plan.html", 2), ("run/report.html", 4)):
        for width in (390, 1280):
            frame = Path("frame.html").resolve()
            frame.write_text(MEASURE.format(width=width, page=html.escape(Path(page).read_text("utf-8"))), "utf-8")
            smallest, right, shown = json.loads(re.search("<pre>(.*?)</pre>", in_chromium(frame))[1])
            assert round(smallest, 2) >= 11 and right <= width and shown == pictures
