"""Inference beside onnxruntime. It needs torch and onnxscript too, and huggingface_hub to fetch MiniLM."""

import itertools
import tempfile
from functools import partial

import numpy as np
import onnxruntime
import torch
from onnxruntime.quantization import quantize_dynamic
from torch import nn

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import optim

from .engines.on_staticgraph import Trained
from .harness import alternate, chosen
from .workloads import WORKLOADS


def unit(before, after, kernel, stride=1, groups=1):
    convolution = nn.Conv2d(before, after, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(after))


class InvertedResidual(nn.Module):
    """Widens, filters each channel, squeezes and excites, and narrows again."""

    def __init__(self, before, after, stride):
        super().__init__()
        wide = 4 * before
        self.filter = nn.Sequential(
            unit(before, wide, 1), nn.ReLU6(), unit(wide, wide, 3, stride, wide), nn.Hardswish()
        )
        self.excite = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(wide, before, 1), nn.ReLU(), nn.Conv2d(before, wide, 1), nn.Hardsigmoid()
        )
        self.narrow, self.skip = unit(wide, after, 1), stride == 1 and before == after

    def forward(self, x):
        h = self.filter(x)
        y = self.narrow(h * self.excite(h))
        return x + y if self.skip else y


def mobilenet():
    stages = [(16, 24, 2), (24, 24, 1), (24, 32, 2), (32, 32, 1), (32, 64, 2), (64, 64, 1)]
    head = unit(64, 256, 1), nn.Hardswish(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(256, 10)
    return nn.Sequential(unit(3, 16, 3, 2), nn.Hardswish(), *(InvertedResidual(*stage) for stage in stages), *head)


def decoder():
    return nn.Sequential(
        *(nn.ConvTranspose2d(64, 64, 4, 2, 1), nn.GroupNorm(8, 64), nn.SiLU()),
        *(nn.Upsample(scale_factor=2), nn.ReflectionPad2d(1), nn.Conv2d(64, 32, 3)),
        *(nn.InstanceNorm2d(32, affine=True), nn.LeakyReLU(0.2)),
        *(nn.Upsample(scale_factor=2, mode="bilinear"), nn.Conv2d(32, 32, 3, padding=1), nn.ELU()),
        *(nn.Conv2d(32, 12, 3, padding=1), nn.PixelShuffle(2), nn.Tanh()),
    )


def encoder():
    layers = (nn.TransformerEncoderLayer(128, 4, 512, activation="gelu", batch_first=True) for _ in range(4))
    return nn.Sequential(*layers, nn.Linear(128, 10))


# Each with the shape of one sample.
EXPORTED = {"mobilenet": (mobilenet, (3, 96, 96)), "decoder": (decoder, (64, 8, 8)), "encoder": (encoder, (64, 128))}


def export(name, path, torchscript):
    make, sample = EXPORTED[name]
    torch.manual_seed(0)
    model, example = make(), torch.randn(4, *sample)
    with torch.no_grad():
        for _ in range(30):  # Running statistics that fit the data, as a trained model has.
            model(example)
    options = {"dynamic_axes": {"x": {0: "batch"}}} if torchscript else {"dynamic_shapes": ({0: "batch"},)}
    torch.onnx.export(
        model.eval(), (example,), path, input_names=["x"], dynamo=not torchscript, verbose=False, **options
    )
    return path


def download_minilm():
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def sentences(size, length):
    rng = np.random.default_rng(size)
    ids = rng.integers(1000, 30000, (size, length))
    mask = np.arange(length) < rng.integers(length // 2, length + 1, (size, 1))
    return {"input_ids": ids, "attention_mask": mask.astype("int64"), "token_type_ids": np.zeros_like(ids)}


def noise(size, sample):
    return {"x": np.random.default_rng(size).normal(size=(size, *sample)).astype("f4")}


def session_for(path, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def beside_onnxruntime(name, function, path, feeds, rounds):
    session = session_for(path, function.threads)
    for feed in feeds:
        expected = session.run(None, feed)[0]
        error = np.abs(function(**feed) - expected).max()
        if not error <= min(1e-3, 1e-4 * np.abs(expected).max()):
            raise SystemExit(f"{name} differs from onnxruntime by {error:.1e}")
        ours, theirs = alternate(partial(function, **feed), partial(session.run, None, feed), rounds=rounds)
        yield {
            "model and input": f"{name} {'x'.join(map(str, next(iter(feed.values())).shape))}",
            "largest difference": f"{error:.0e}",
            "native, ms": f"{ours * 1e3:.2f}",
            "onnxruntime, ms": f"{theirs * 1e3:.2f}",
            "times as fast": f"{theirs / ours:.2f}",
        }


def compiled(model):
    return sg.compile(model.inputs, model(*model.inputs), backend="native")


def inference(*names, rounds=21):
    """Times minilm, which is imported, and resnet18 or another workload with a free batch, which is exported."""
    for name, work in chosen({"minilm": None, **WORKLOADS}, names or ("resnet18", "minilm")).items():
        if work is None:
            path, feeds = download_minilm(), itertools.starmap(sentences, itertools.product((1, 16), (16, 64, 128)))
            yield from beside_onnxruntime(name, compiled(sg.import_onnx(path)), path, feeds, rounds)
            continue
        x = sg.input("x", ("batch", *work.x[1:]))
        function = sg.compile([x], work.forward(Trained(), x), backend="native")
        with tempfile.TemporaryDirectory() as folder:
            sg.export_onnx(function, path := f"{folder}/model.onnx")
            yield from beside_onnxruntime(name, function, path, [noise(size, work.x[1:]) for size in (1, 8)], rounds)


def int8(*, rounds=11):
    """MiniLM in each engine's float32 and int8. onnxruntime gets the file that its own quantizer makes."""
    path = download_minilm()
    model, ours = sg.import_onnx(path), {}
    for precision in ("float32", "int8"):
        ours[precision] = sg.compile(model.inputs, model(*model.inputs), backend="native", precision=precision)
    with tempfile.TemporaryDirectory() as folder:
        quantize_dynamic(path, small := f"{folder}/int8.onnx", per_channel=True, reduce_range=True)
        theirs = [session_for(file, ours["int8"].threads) for file in (path, small)]
    for size, length in ((1, 16), (1, 128), (16, 64)):
        feed = sentences(size, length)
        calls = [partial(function, **feed) for function in ours.values()]
        calls += [lambda session=session, feed=feed: session.run(None, feed)[0] for session in theirs]
        exact, times = calls[2](), alternate(*calls, rounds=rounds)
        errors = (np.linalg.norm(call() - exact) / np.linalg.norm(exact) for call in calls[1::2])
        yield {
            "input": f"{size}x{length}",
            "float32 and int8, ms": ", ".join(f"{seconds * 1e3:.1f}" for seconds in times[:2]),
            "onnxruntime's, ms": ", ".join(f"{seconds * 1e3:.1f}" for seconds in times[2:]),
            "best against best": f"{min(times[2:]) / min(times[:2]):.2f}",
            "int8's error, ours and its": ", ".join(f"{error:.1%}" for error in errors),
        }


def onnx_models(*names, torchscript=False, rounds=5):
    """Imports minilm, and mobilenet, decoder and encoder as PyTorch exports them, by Dynamo or by --torchscript.

    It fails unless each agrees with onnxruntime at two batch sizes, and lowers a loss when it is fine-tuned.
    """
    sg.seed(0)
    for name, exported in chosen({"minilm": None, **EXPORTED}, names).items():
        feeds = [noise(size, exported[1]) if exported else sentences(size, 8 * size) for size in (3, 8)]
        with tempfile.TemporaryDirectory() as folder:
            path = export(name, f"{folder}/model.onnx", torchscript) if exported else download_minilm()
            function = compiled(model := sg.import_onnx(path))
            yield from beside_onnxruntime(name, function, path, feeds, rounds)
        target = np.random.default_rng(0).normal(scale=0.5, size=function(**feeds[0]).shape).astype("f4")
        loss = F.mean_squared_error(model(*model.inputs, train=True), target)
        step = sg.compile(model.inputs, loss, updates=optim.Adam(model.parameters(), lr=1e-4).minimize(loss))
        losses = [float(step(**feeds[0])) for _ in range(8)]
        if not losses[-1] < losses[0]:
            raise SystemExit(f"fine-tuning {name} gives the losses {losses}")
