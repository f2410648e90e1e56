"""Records pytorch_layers.npz with PyTorch 2.13: ``python -m tests.loops.record_pytorch``."""

from pathlib import Path

import numpy as np

FILE = Path(__file__).with_name("pytorch_layers.npz")
IN_SIZE, OUT_SIZE, LENGTHS = 3, 4, [2, 5, 1, 4]
# The class, its layers and options, and whether it is given a state and lengths.
CASES = {
    "lstm": ("LSTM", 1, {}, False, False),
    "lstm_everything": ("LSTM", 2, {"bidirectional": True}, True, True),
    "gru": ("GRU", 2, {}, True, False),
    "gru_everything": ("GRU", 2, {"bidirectional": True}, True, True),
    "rnn": ("RNN", 1, {}, False, True),
    "rnn_relu": ("RNN", 2, {"nonlinearity": "relu", "bidirectional": True}, True, False),
}


def record(kind, layers, options, has_state, has_lengths):
    import torch
    from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

    layer = getattr(torch.nn, kind)(IN_SIZE, OUT_SIZE, layers, batch_first=True, dtype=torch.float64, **options)
    shape = (layers * (1 + layer.bidirectional), len(LENGTHS), OUT_SIZE)
    given = {"x": torch.randn(len(LENGTHS), max(LENGTHS), IN_SIZE, dtype=torch.float64, requires_grad=True)}
    for name in ("h0", "c0")[: has_state * (1 + (kind == "LSTM"))]:
        given[name] = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    x, *state = given.values()
    packed = pack_padded_sequence(x, LENGTHS, batch_first=True, enforce_sorted=False) if has_lengths else x
    ys, last = layer(packed, (tuple(state) if kind == "LSTM" else state[0]) if state else None)
    results = [
        pad_packed_sequence(ys, batch_first=True)[0] if has_lengths else ys,
        *(last if kind == "LSTM" else [last]),
    ]
    leaves = given | dict(layer.named_parameters())
    gradients = torch.autograd.grad(sum(y.sin().sum() for y in results), list(leaves.values()))
    arrays = leaves | dict(zip(("ys", "h", "c"), results)) | {f"{k}.grad": g for k, g in zip(leaves, gradients)}
    return {name: array.detach().numpy() for name, array in arrays.items()}


if __name__ == "__main__":
    import torch

    torch.manual_seed(0)
    np.savez(FILE, **{f"{name}/{key}": array for name, case in CASES.items() for key, array in record(*case).items()})
