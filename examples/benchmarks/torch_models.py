"""Trains architectures of timm and transformers, from random weights, with sg.compile_torch and with PyTorch.

python torch_models.py [NAME...]

It fails unless the losses and the weights' movements agree over three steps, of which the last has a smaller batch.
"""

import copy
import sys
import time
from importlib.metadata import version

import torch
import transformers

import staticgraph as sg

WIDTHS = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}
BART = {"d_model": 64, "encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 128, "decoder_ffn_dim": 128}


def import_timm():
    # A CUDA build of torchvision, which timm imports, does not load beside a CPU build of torch without these.
    if "timm" not in sys.modules and version("torch").endswith("+cpu") and not version("torchvision").endswith("+cpu"):
        for operator in ("nms", "qnms"):
            torch.library.define(f"torchvision::{operator}", "(Tensor a, Tensor b, float c) -> Tensor")
    import timm

    return timm


def vision(name, **options):
    batches = [(torch.randn(n, 3, 64, 64), torch.randint(10, (n,))) for n in (8, 8, 6)]
    model = import_timm().create_model(name, num_classes=10, drop_path_rate=0.0, **options)
    return model, lambda own, x, y: torch.nn.functional.cross_entropy(own(x), y), batches


def language(task, kind, **options):
    import_timm()  # transformers imports torchvision too.
    config = transformers.AutoConfig.for_model(kind, vocab_size=500, use_cache=False, **options)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config)
    batches = [
        (torch.randint(3, 500, (n, n + 9)), torch.arange(n + 9) < torch.arange(9, n + 9)[:, None]) for n in (8, 8, 6)
    ]
    return model, lambda own, ids, mask: own(input_ids=ids, attention_mask=mask.long(), labels=ids).loss, batches


MODELS = {
    "mobilenetv3": lambda: vision("mobilenetv3_small_050"),
    "convnext": lambda: vision("convnext_atto"),
    "regnet": lambda: vision("regnety_002"),
    "vit": lambda: vision("vit_tiny_patch16_224", img_size=64, depth=2),
    "swin": lambda: vision("swin_tiny_patch4_window7_224", img_size=64, depths=(2, 2), num_heads=(3, 6), window_size=4),
    "mixer": lambda: vision("mixer_s16_224", img_size=64),
    "poolformer": lambda: vision("poolformer_s12"),
    "llama": lambda: language("CausalLM", "llama", num_key_value_heads=2, **WIDTHS),
    "gpt_neox": lambda: language("CausalLM", "gpt_neox", **WIDTHS),
    "bloom": lambda: language("CausalLM", "bloom", hidden_size=64, n_layer=2, n_head=4),
    "mamba": lambda: language("CausalLM", "mamba", hidden_size=32, num_hidden_layers=1),
    "deberta": lambda: language("MaskedLM", "deberta-v2", **WIDTHS),
    "roberta": lambda: language("MaskedLM", "roberta", **WIDTHS),
    "t5": lambda: language("Seq2SeqLM", "t5", d_model=64, d_ff=128, num_layers=2, decoder_start_token_id=0),
    "bart": lambda: language("Seq2SeqLM", "bart", **BART),
}


def eager(model, optimizer, loss_fn):
    def step(*batch):
        optimizer.zero_grad()
        (loss := loss_fn(model, *batch)).backward()
        optimizer.step()
        return loss.detach()

    return step


def train(engine, model, loss_fn, batches):
    """The losses, and how far each weight has moved. Evaluation mode turns dropout off."""
    model = copy.deepcopy(model).train()
    for part in model.modules():
        part.training = isinstance(part, torch.nn.BatchNorm2d)
    start = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    step = engine(model, torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9), loss_fn)
    losses = torch.stack([step(*batch) for batch in batches])
    return losses, torch.nn.utils.parameters_to_vector(model.parameters()).detach() - start


def agrees(name):
    torch.manual_seed(0)
    problem, start = MODELS[name](), time.perf_counter()
    try:
        pairs = zip(train(sg.compile_torch, *problem), train(eager, *problem), strict=True)
    except sg.Error as error:
        print(f"{name}: {error}", flush=True)
        return False
    losses, moves = (float((ours - theirs).norm() / theirs.norm()) for ours, theirs in pairs)
    print(
        f"{name}: losses differ by {losses:.0e}, moves by {moves:.0e} ({time.perf_counter() - start:.0f} s)", flush=True
    )
    return losses < 1e-3 and moves < 0.05


if __name__ == "__main__":
    sys.exit(not min(list(map(agrees, sys.argv[1:] or MODELS))))
