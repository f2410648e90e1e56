"""Graph networks of torch_geometric, trained on a whole graph of Cora's size."""

import copy
from functools import partial

import torch
from torch.nn import functional as F
from torch_geometric import nn

import staticgraph as sg

from .harness import alternate, chosen

CLASSES = 7
NETWORKS = {
    "gcn": lambda features, width: nn.GCN(features, width, 2, CLASSES),
    "sage": lambda features, width: nn.GraphSAGE(features, width, 2, CLASSES),
    "gat": lambda features, width: nn.GAT(features, width, 2, CLASSES, heads=8),
}


def training_step(model):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    def step(x, edges, labels):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x, edges), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def graphs(*names, nodes=2708, edges=10556, features=1433, width=64, threads=2, rounds=5):
    """Full-batch training steps under compile_torch, beside eager PyTorch's."""
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    batch = torch.rand(nodes, features), torch.randint(nodes, (2, edges)), torch.randint(CLASSES, (nodes,))
    for name, network in chosen(NETWORKS, names).items():
        model = network(features, width)
        theirs, ours = training_step(copy.deepcopy(model)), sg.compile_torch(training_step(model), threads=threads)
        for _ in range(3):
            torch.testing.assert_close(ours(*batch), theirs(*batch), rtol=1e-3, atol=0)
        our_time, their_time = alternate(partial(ours, *batch), partial(theirs, *batch), rounds=rounds)
        times = {"ours, ms": 1e3 * our_time, "PyTorch, ms": 1e3 * their_time, "ratio": their_time / our_time}
        yield {"network": name} | {title: f"{value:.2f}" for title, value in times.items()}
