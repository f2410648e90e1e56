"""Import four ONNX models, check them against onnxruntime, and fine-tune them.

    python examples/benchmarks/onnx_models.py [--time] [--models minilm decoder] [--exporter torchscript]

MiniLM comes from the Hugging Face hub; PyTorch exports the others, with a free batch size.
Needs onnxruntime, torch, onnxscript and huggingface_hub.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import nn

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import optim

TOLERANCE = 1e-3
STEPS = 8


def unit(before: int, after: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Module:
    convolution = nn.Conv2d(before, after, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(after))


class InvertedResidual(nn.Module):
    """Widens, filters each channel, squeezes and excites, and narrows again."""

    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        wide = 4 * before
        self.filter = nn.Sequential(
            unit(before, wide, 1), nn.ReLU6(), unit(wide, wide, 3, stride, wide), nn.Hardswish()
        )
        self.excite = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(wide, before, 1), nn.ReLU(), nn.Conv2d(before, wide, 1), nn.Hardsigmoid()
        )
        self.narrow, self.skip = unit(wide, after, 1), stride == 1 and before == after

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h = self.filter(x)
        y = self.narrow(h * self.excite(h))
        return x + y if self.skip else y


def mobilenet() -> nn.Module:
    stages = [(16, 24, 2), (24, 24, 1), (24, 32, 2), (32, 32, 1), (32, 64, 2), (64, 64, 1)]
    head = (
        unit(64, 256, 1),
        nn.Hardswish(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear(256, 10),
    )
    return nn.Sequential(unit(3, 16, 3, 2), nn.Hardswish(), *(InvertedResidual(*stage) for stage in stages), *head)


def decoder() -> nn.Module:
    return nn.Sequential(
        *(nn.ConvTranspose2d(64, 64, 4, 2, 1), nn.GroupNorm(8, 64), nn.SiLU()),
        *(nn.Upsample(scale_factor=2), nn.ReflectionPad2d(1), nn.Conv2d(64, 32, 3)),
        *(nn.InstanceNorm2d(32, affine=True), nn.LeakyReLU(0.2)),
        *(nn.Upsample(scale_factor=2, mode="bilinear"), nn.Conv2d(32, 32, 3, padding=1), nn.ELU()),
        *(nn.Conv2d(32, 12, 3, padding=1), nn.PixelShuffle(2), nn.Tanh()),
    )


def encoder() -> nn.Module:
    layers = (nn.TransformerEncoderLayer(128, 4, 512, activation="gelu", batch_first=True) for _ in range(4))
    return nn.Sequential(*layers, nn.Linear(128, 10))


# Each with the shape of one sample.
TORCH_MODELS = {
    "mobilenet": (mobilenet, (3, 96, 96)),
    "decoder": (decoder, (64, 8, 8)),
    "encoder": (encoder, (64, 128)),
}


def export(name: str, folder: str, exporter: str) -> str:
    make, sample = TORCH_MODELS[name]
    torch.manual_seed(0)
    model, example, path = make(), torch.randn(4, *sample), str(Path(folder) / f"{name}.onnx")
    with torch.no_grad():
        for _ in range(30):  # Running statistics that fit the data, as a trained model has.
            model(example)
    options: dict[str, Any] = {"dynamo": False, "dynamic_axes": {"x": {0: "batch"}}}
    if exporter == "dynamo":
        options = {"dynamic_shapes": ({0: "batch"},), "verbose": False}
    torch.onnx.export(model.eval(), (example,), path, input_names=["x"], **options)
    return path


def download_minilm() -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def make_feed(name: str, batch: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(batch)
    if name in TORCH_MODELS:
        return {"x": rng.normal(size=(batch, *TORCH_MODELS[name][1])).astype(np.float32)}
    ids = rng.integers(1000, 30000, (batch, 8 * batch))
    mask = np.arange(ids.shape[1]) < rng.integers(ids.shape[1] // 2, ids.shape[1] + 1, (batch, 1))
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)}


def milliseconds(run: Callable[[], object]) -> float:
    """The median of the calls of about a second, after a pause that lets the other engine's threads go to sleep."""
    time.sleep(0.3)
    times: list[float] = []
    while len(times) < 5 or sum(times) < 1:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def fine_tune(model: Any, feed: dict[str, np.ndarray], like: np.ndarray, backend: str | None) -> list[float]:
    """Losses while the model learns random targets."""
    target = np.random.default_rng(0).normal(scale=0.5, size=like.shape).astype(np.float32)
    loss = F.mean_squared_error(model(*model.inputs, train=True), target)
    updates = optim.Adam(model.parameters(), lr=1e-4).minimize(loss)
    step = sg.compile(model.inputs, loss, updates=updates, backend=backend)
    return [float(step(**feed)) for _ in range(STEPS)]


def check(name: str, path: str, options: argparse.Namespace) -> bool:
    model = sg.import_onnx(path)
    infer = sg.compile(model.inputs, model(*model.inputs), backend=options.backend)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = infer.threads
    session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    large, small = make_feed(name, 8), make_feed(name, 3)
    error = np.max([np.abs(infer(**feed) - session.run(None, feed)[0]).max() for feed in (large, small)])
    line = f"{name:10} {len(model.parameters()):3} parameters, largest difference {error:.1e}"
    if options.time:
        ours, theirs = milliseconds(lambda: infer(**large)), milliseconds(lambda: session.run(None, large))
        line += f", batch 8 on {infer.threads} threads: {infer.backend} {ours:.2f} ms, onnxruntime {theirs:.2f} ms"
    losses = fine_tune(model, small, infer(**small), options.backend)
    print(f"{line}, loss {losses[0]:.4f} -> {losses[-1]:.4f}", flush=True)
    return bool(error <= TOLERANCE and losses[-1] < losses[0])


def main() -> int:
    names = ["minilm", *TORCH_MODELS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=names, default=names)
    parser.add_argument("--exporter", choices=("dynamo", "torchscript"), default="dynamo", help="PyTorch's exporter")
    parser.add_argument("--backend")
    parser.add_argument("--time", action="store_true", help="also time inference beside onnxruntime")
    options = parser.parse_args()
    sg.seed(0)
    with tempfile.TemporaryDirectory() as folder:
        failed = [
            name
            for name in options.models
            if not check(
                name, export(name, folder, options.exporter) if name in TORCH_MODELS else download_minilm(), options
            )
        ]
    if failed:
        print(f"failed: {', '.join(failed)}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
