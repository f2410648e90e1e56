"""Architectures of timm, transformers and torch_geometric, from random weights, beside eager PyTorch."""

import time
from functools import partial

import torch
from torch.nn import functional as F

import staticgraph as sg

from .harness import chosen
from .torch_models import language, through_the_backend, trained_alike, transformers, vision

WIDTHS = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}
BART = {"d_model": 64, "encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 128, "decoder_ffn_dim": 128}
SOUND = {"conv_dim": (32, 32), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_conv_pos_embeddings": 16}


def labelled(task, kind, *shape, **options):
    config = transformers.AutoConfig.for_model(kind, num_labels=5, **options)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config)
    batches = [(torch.randn(n, *shape), torch.randint(5, (n,))) for n in (8, 8, 6)]
    return model, lambda model, x, labels: model(x, labels=labels).loss, batches


def graph(kind, **options):
    from torch_geometric.nn import models

    model = getattr(models, kind)(9, 32, 2, 5, **options)
    batches = [(torch.randn(n, 9), torch.randint(n, (2, 3 * n + 1)), torch.randint(5, (n,))) for n in (90, 70, 100)]
    return model, lambda model, x, edges, labels: F.cross_entropy(model(x, edges), labels), batches


ARCHITECTURES = {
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
    "densenet": lambda: vision("densenet121", block_config=(2, 2)),
    "efficientnetv2": lambda: vision("test_efficientnet"),
    "ghostnet": lambda: vision("ghostnet_050"),
    "nfnet": lambda: vision("test_nfnet"),
    "resnest": lambda: vision("resnest14d"),
    "mobilevit": lambda: vision("mobilevit_xxs"),
    "xcit": lambda: vision("xcit_nano_12_p16_224", depth=2),
    "edgenext": lambda: vision("edgenext_xx_small"),
    "gpt2": lambda: language("CausalLM", "gpt2", n_embd=64, n_layer=2, n_head=4),
    "opt": lambda: language("CausalLM", "opt", ffn_dim=128, word_embed_proj_dim=64, **WIDTHS),
    "qwen3": lambda: language("CausalLM", "qwen3", num_key_value_heads=2, head_dim=16, **WIDTHS),
    "gemma2": lambda: language("CausalLM", "gemma2", num_key_value_heads=2, head_dim=16, **WIDTHS),
    "mixtral": lambda: language("CausalLM", "mixtral", num_key_value_heads=2, num_local_experts=4, **WIDTHS),
    "albert": lambda: language("MaskedLM", "albert", embedding_size=32, **WIDTHS),
    "mpnet": lambda: language("MaskedLM", "mpnet", **WIDTHS),
    "modernbert": lambda: language("MaskedLM", "modernbert", pad_token_id=0, **WIDTHS),
    "wav2vec2": lambda: labelled("AudioClassification", "wav2vec2", 800, **SOUND, **WIDTHS),
    "dinov2": lambda: labelled("ImageClassification", "dinov2", 3, 56, 56, image_size=70, **WIDTHS),
    "segformer": lambda: labelled("ImageClassification", "segformer", 3, 64, 64, depths=[1, 1, 1, 1]),
    "gcn": lambda: graph("GCN"),
    "sage": lambda: graph("GraphSAGE"),
    "gin": lambda: graph("GIN", norm="layer_norm"),
    "gat": lambda: graph("GAT", heads=1, v2=True),
    "edge_cnn": lambda: graph("EdgeCNN"),
    "pna": lambda: graph("PNA", aggregators=["mean", "min", "std"], scalers=["amplification"], deg=torch.arange(7)),
}


def torch_architectures(*names, whole=False):
    """Trains each for three steps through the backend of torch.compile, or with --whole as one compiled step.

    It fails unless losses, weights and slots are PyTorch's.
    """
    engine, optimizer = (
        sg.compile_torch if whole else through_the_backend,
        partial(torch.optim.SGD, lr=1e-4, momentum=0.9),
    )
    for name, make in chosen(ARCHITECTURES, names).items():
        start = time.perf_counter()
        with sg.watch_torch() as report:
            _, (losses, moves) = trained_alike(name, make, optimizer, engine)
        yield {
            "architecture": name,
            "losses differ by": f"{losses:.0e}",
            "state differs by": f"{moves:.0e}",
            "s": f"{time.perf_counter() - start:.0f}",
            "parts": len(report.parts),
            "graph breaks": len(report.breaks),
            "left to PyTorch": ", ".join(dict.fromkeys(own.name for own in report.left)),
        }
