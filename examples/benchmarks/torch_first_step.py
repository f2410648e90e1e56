"""Seconds to the end of a published model's first training step, from empty caches, beside torch.compile.

python torch_first_step.py [resnet18] [minilm]
"""

import os
import subprocess
import sys
import tempfile
import time

import torch
import transformers
from torch_models import eager, import_timm

import staticgraph as sg


def resnet18():
    model = import_timm().create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)
    batch = torch.randn(16, 3, 128, 128), torch.randint(10, (16,))
    return model, lambda own, x, y: torch.nn.functional.cross_entropy(own(x), y), batch


def minilm():
    import_timm()  # transformers imports torchvision too.
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=3, use_kernels=False)
    batch = torch.randint(1000, 9000, (16, 64)), torch.ones(16, 64, dtype=torch.long), torch.randint(3, (16,))
    return model, lambda own, ids, mask, y: own(input_ids=ids, attention_mask=mask, labels=y).loss, batch


MODELS = {"resnet18": resnet18, "minilm": minilm}
ENGINES = {
    "staticgraph": sg.compile_torch,
    "torch.compile": lambda model, optimizer, loss_fn: eager(torch.compile(model), optimizer, loss_fn),
}


def first_step(name, engine):
    model, loss_fn, batch = MODELS[name]()
    optimizer, start = torch.optim.AdamW(model.train().parameters(), 2e-5), time.perf_counter()
    ENGINES[engine](model, optimizer, loss_fn)(*batch)
    return time.perf_counter() - start


def in_a_new_process(name, engine):
    with tempfile.TemporaryDirectory() as empty:
        caches = {"STATICGRAPH_CACHE": f"{empty}/a", "TORCHINDUCTOR_CACHE_DIR": f"{empty}/b", "TMPDIR": empty}
        command = [sys.executable, __file__, name, engine]
        return float(subprocess.check_output(command, env=os.environ | caches).split()[-1])


if __name__ == "__main__":
    if sys.argv[-1] in ENGINES:
        print(first_step(*sys.argv[1:]))
    else:
        for name in sys.argv[1:] or MODELS:
            ours, theirs = (in_a_new_process(name, engine) for engine in ENGINES)
            print(f"{name}: {ours:.1f} s, torch.compile {theirs:.1f} s: {ours / theirs:.2f} of its time", flush=True)
