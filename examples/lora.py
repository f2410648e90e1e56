"""Fine-tunes a published language model with LoRA. The model, the optimizer and the loop are PyTorch's.

pip install "staticgraph[torch]" transformers
python examples/lora.py
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import staticgraph as sg


class LowRank(torch.nn.Module):
    """A frozen layer, plus a product of two thin matrices that starts at zero."""

    def __init__(self, layer, size, outputs, rank=8):
        super().__init__()
        self.layer, self.down = layer, torch.nn.Linear(size, rank, bias=False)
        self.up = torch.nn.Linear(rank, outputs, bias=False)
        torch.nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.layer(x) + self.up(self.down(x))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="one of the GPT-2 family")
    parser.add_argument("--text", type=Path, help="by default Python's own manual")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--precision", default="int8", help="of the frozen weights")
    parser.add_argument("--out", default="lora.pt")
    args = parser.parse_args()

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, use_kernels=False).requires_grad_(False)
    for block in model.transformer.h:
        block.attn.c_attn = LowRank(block.attn.c_attn, *block.attn.c_attn.weight.shape)
    adapters = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    text = args.text.read_text("utf-8") if args.text else "\n".join(topics.values())
    windows = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0].unfold(0, 64, 16)

    optimizer = torch.optim.AdamW(adapters.values(), lr=2e-3)

    def loss_of(model, ids):
        return model(ids, labels=ids, use_cache=False).loss

    step = sg.compile_torch(model.train(), optimizer, loss_of, precision=args.precision)
    for i in range(args.steps):
        loss = step(windows[torch.randint(len(windows), (4,))])
        if i % 10 == 0 or i == args.steps - 1:
            print(f"step {i + 1}: loss {loss:.3f}", flush=True)

    torch.save(adapters, args.out)
    prompt = tokenizer("A function definition", return_tensors="pt")
    model.eval().compile(backend="staticgraph", dynamic=True, options={"precision": args.precision})
    print(tokenizer.decode(model.generate(**prompt, max_new_tokens=60, do_sample=True)[0]))


if __name__ == "__main__":
    main()
