"""Models of timm and transformers, in the short form of sg.compile_torch. Published weights are downloaded."""

import copy
import time
from functools import partial
from importlib.metadata import version
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import nn

import staticgraph as sg
from staticgraph import data

from .harness import Child, alternate, chosen, empty_caches, mean_and_least, timed
from .torch_steps import Job, check_agreement, classify, eager

# A CUDA build of torchvision, which both libraries import, does not load beside a CPU build of torch without these.
if version("torch").endswith("+cpu") and not version("torchvision").endswith("+cpu"):
    for operator in ("nms", "qnms"):
        torch.library.define(f"torchvision::{operator}", "(Tensor a, Tensor b, float c) -> Tensor")

import timm
import transformers


# Each of these gives a model, its loss, and three batches, of which the last is smaller.
def vision(name, side=64, sizes=(8, 8, 6), **options):
    batches = [(torch.randn(n, 3, side, side), torch.randint(10, (n,))) for n in sizes]
    return timm.create_model(name, num_classes=10, **options), classify, batches


def own_loss(model, ids, mask, labels):
    return model(input_ids=ids, attention_mask=mask, labels=labels).loss


def sentences(size, length, words, classes=0):
    """Without classes, the labels are the ids."""
    ids, mask = (
        torch.randint(3, words, (size, length)),
        torch.arange(length) < torch.randint(length // 2, length + 1, (size, 1)),
    )
    return ids, mask.long(), torch.randint(classes, (size,)) if classes else ids


def language(task, kind, **options):
    config = transformers.AutoConfig.for_model(kind, vocab_size=500, use_cache=False, **options)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config)
    return model, own_loss, [sentences(n, n + 9, 500) for n in (8, 8, 6)]


def minilm():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=3, use_kernels=False)
    return model, own_loss, [sentences(2 * n, 56 + n, 9000, 3) for n in (8, 8, 6)]


def distilgpt2():
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "distilbert/distilgpt2", use_cache=False, use_kernels=False
    )
    return model, own_loss, [(ids, None, ids) for ids in (torch.randint(9000, (n, 64)) for n in (4, 4, 3))]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(5000, 128, padding_idx=0), nn.Linear(256, 9)
        self.lstm = nn.LSTM(128, 128, 2, batch_first=True, bidirectional=True)

    def forward(self, ids):
        return self.head(self.lstm(self.embed(ids))[0]).transpose(1, 2)


def tagger():
    shapes = (32, 38), (32, 38), (24, 36)
    return Tagger(), classify, [(torch.randint(5000, shape), torch.randint(9, shape)) for shape in shapes]


PUBLISHED = {
    "resnet18": lambda: vision("resnet18.a1_in1k", 128, (16, 16, 12), pretrained=True),
    "efficientnet": lambda: vision("efficientnet_b0", 96, (16, 16, 12)),
    "minilm": minilm,
    "distilgpt2": distilgpt2,
    "tagger": tagger,
}


def through_the_backend(model, optimizer, loss_fn):
    torch.compiler.reset()
    model.compile(backend="staticgraph")
    return eager(model, optimizer, loss_fn)


def trained_alike(name, make, make_optimizer, ours=sg.compile_torch):
    """Our step and PyTorch's on the first batch, and how far they differ after three steps without dropout."""
    torch.manual_seed(0)
    (model, loss_fn, batches), jobs = make(), []
    for part in model.modules():
        part.training = isinstance(part, nn.BatchNorm2d)
    for engine in (ours, eager):
        own = copy.deepcopy(model)
        optimizer = make_optimizer(own.parameters())
        jobs.append(Job(engine(own, optimizer, loss_fn), None, [nn.ParameterList(own.parameters()), optimizer]))
    differences = check_agreement(name, *(job.trace(batches) for job in jobs))
    return [partial(job.step, *batches[0]) for job in jobs], differences


def torch_models(*names, rounds=5, backend=False):
    """Times a step with AdamW against eager PyTorch with its fused optimizer. It fails unless they agree.

    With --backend it goes through torch.compile, and PyTorch runs the optimizer.
    """
    ratios, engine = [], through_the_backend if backend else sg.compile_torch
    for name, make in chosen(PUBLISHED, names).items():
        steps, _ = trained_alike(name, make, partial(torch.optim.AdamW, lr=2e-5, eps=1e-4, fused=True), engine)
        ours, theirs = alternate(*steps, rounds=rounds)
        ratios.append(theirs / ours)
        yield {
            "model": name,
            "ms": f"{ours * 1e3:.1f}",
            "eagerly": f"{theirs * 1e3:.1f}",
            "times as fast": f"{ratios[-1]:.2f}",
        }
    yield mean_and_least(ratios)


def new_head(steps):
    model = timm.create_model("resnet50.a1_in1k", pretrained=True, num_classes=10).requires_grad_(False).eval()
    model.fc.requires_grad_(True)
    digits = data.load()
    x, t = torch.tensor(digits.x_train), torch.tensor(digits.y_train).long()
    x = nn.functional.interpolate((x - x.mean()) / x.std(), 128, mode="bilinear").expand(-1, 3, -1, -1)
    return model, classify, [(x[rows], t[rows]) for rows in torch.randint(len(x), (steps, 16))]


def lora(steps):
    import peft

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32", use_cache=False, use_kernels=False)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    text = transformers.AutoTokenizer.from_pretrained(name)("\n".join(topics.values()), verbose=False)
    windows = torch.tensor(text.input_ids).unfold(0, 128, 128)
    return model, own_loss, [(ids, None, ids) for ids in windows[torch.randint(len(windows), (steps, 2))]]


def torch_frozen(*names, steps=60):
    """Trains on the same batches in both precisions, in turns. The loss is the mean over the second half."""
    for name, make in chosen({"resnet50": new_head, "lora": lora}, names).items():
        torch.manual_seed(0)
        (model, loss_fn, batches), runs = make(steps), {}
        for precision in ("float32", "int8"):
            own = copy.deepcopy(model)
            optimizer = torch.optim.AdamW([p for p in own.parameters() if p.requires_grad], 1e-3)
            runs[sg.compile_torch(own, optimizer, loss_fn, precision=precision)] = []
        for batch in batches:
            for step, results in runs.items():
                start = time.perf_counter()
                results.append((float(step(*batch)), time.perf_counter() - start))
        (loss, seconds), (int8_loss, int8_seconds) = (np.mean(own[steps // 2 :], 0) for own in runs.values())
        yield {
            "model": name,
            "float32, ms": f"{seconds * 1e3:.0f}",
            "int8, ms": f"{int8_seconds * 1e3:.0f}",
            "times as fast": f"{seconds / int8_seconds:.2f}",
            "float32's loss": f"{loss:.4f}",
            "int8's": f"{int8_loss:.4f}",
        }


def first_step(name, is_ours):
    model, loss_fn, batches = PUBLISHED[name]()
    optimizer = torch.optim.AdamW(model.train().parameters(), 2e-5)
    if is_ours:
        yield timed(lambda: sg.compile_torch(model, optimizer, loss_fn)(*batches[0]))
    else:
        yield timed(lambda: eager(torch.compile(model), optimizer, loss_fn)(*batches[0]))


def torch_first_step(*names):
    """Seconds to the end of a published model's first training step, in a new process and from empty caches."""
    for name in chosen(PUBLISHED, names or ("resnet18", "minilm")):
        row = {"model": name}
        for title, is_ours in (("staticgraph", True), ("torch.compile", False)):
            with empty_caches(), Child(first_step, name, is_ours) as child:
                row[title] = f"{next(child):.1f}"
        yield row
