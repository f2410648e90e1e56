import re
from pathlib import Path

import numpy as np
import pytest

from tests.cli.models import save_linear


def gigaflops(done):
    assert done.status == 0 and "peak memory" in done.out, done
    return float(re.search(r"([\d.e+-]+) GFLOP", done.out)[1])


def test_plan_counts_flops_of_sizes_that_could_never_run(command):
    save_linear("m.onnx", ["batch", 500], np.zeros((200, 500)))
    product = 2 * 500 * 200 / 1e9
    assert gigaflops(command("plan", "m.onnx", "--size", "batch=64")) == pytest.approx(64 * product, rel=0.02)
    huge = command("plan", "m.onnx", "--train", "--size", "batch=1000000000", "--html", "plan.html")
    assert gigaflops(huge) == pytest.approx(2e9 * product, rel=0.02)  # The input needs no gradient.
    assert "<svg" in Path("plan.html").read_text()
    assert "a training step" in huge.out and "Adam" in Path("plan.html").read_text()
    plain = command("plan", "m.onnx").out
    assert "taking batch=1" in plain and "This is inference" in plain


def test_plan_refuses_in_one_line(command):
    save_linear("m.onnx", ["batch", 5], np.zeros((2, 5)))
    Path("cut.onnx").write_bytes(Path("m.onnx").read_bytes()[:60])
    assert "missing.onnx" in command("plan", "missing.onnx").refusal()
    assert "cut.onnx" in command("plan", "cut.onnx").refusal()
    assert "no size named 'n'; its named sizes are ['batch']" in command("plan", "m.onnx", "--size", "n=3").refusal()
    assert "nowhere" in command("plan", "m.onnx", "--html", "nowhere/plan.html").refusal()


@pytest.mark.parametrize(
    "arguments",
    [
        "plan m.onnx --size 3",
        "plan m.onnx --size n=-1",
        "train --epochs 0",
        "train --lr nan",
        "fly",
        "train --validation 1",
        "train --validation 10%",
        "train --image-size 0",
        "train --image-size 3x4x5",
        "train --image-size 5000",
        "predict m.onnx",
    ],
)
def test_bad_options_show_the_usage(command, arguments):
    with pytest.raises(SystemExit, match="2"):
        command(*arguments.split())


def test_info_follows_the_environment(command, monkeypatch, tmp_path):
    monkeypatch.setenv("STATICGRAPH_THREADS", "3")
    monkeypatch.setenv("STATICGRAPH_CACHE", str(tmp_path / "cache"))
    rows = dict(re.split(r"\s\s+", line, maxsplit=1) for line in command("info").out.splitlines())
    assert rows["threads"] == "3" and rows["cache folder"] == str(tmp_path / "cache")
    assert rows["backend native"] == rows["backend numpy"] == "available"
    assert rows["vector width"] in ("128 bits", "256 bits", "512 bits")
    assert re.fullmatch("available|unavailable: .+", rows["backend cupy"])
    monkeypatch.setenv("STATICGRAPH_THREADS", "many")
    assert "STATICGRAPH_THREADS" in command("info").refusal()
