"""Whole training steps as people write them in PyTorch, under sg.compile_torch. Noise comes with the batch."""

import copy
import itertools
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.distributions import Categorical, NegativeBinomial, Normal, kl_divergence
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

import staticgraph as sg

from .harness import alternate, burst, chosen, mean_and_least, take_turns


@dataclass
class Job:
    step: Callable
    draw: Callable  # The arguments of call number i.
    held: list  # Modules, optimizers and tensors that the step changes.
    between: Callable = lambda: None  # Plain Python after each call.

    def run(self, batches):
        results = []
        for batch in batches:
            results.append(self.step(*batch))
            self.between()
        return results

    def trace(self, batches):
        """The results on these batches, and how far each thing that it holds has moved."""
        before = [0 if isinstance(held, torch.optim.Optimizer) else numbers(held) for held in self.held]
        results = torch.tensor([float(result) for result in tree_leaves(self.run(batches))])
        return [results, *(numbers(held) - old for held, old in zip(self.held, before, strict=True))]


def numbers(held):
    """All that one module, optimizer or tensor holds, as one vector."""
    if isinstance(held, torch.optim.Optimizer):
        slots = [held.state.get(weight, {}) for group in held.param_groups for weight in group["params"]]
        parts = [own[key] for own in slots for key in sorted(own) if key != "step"]
    else:
        parts = (
            [held] if isinstance(held, torch.Tensor) else filter(torch.is_floating_point, held.state_dict().values())
        )
    return torch.cat([part.detach().flatten().float() for part in parts])


def check_agreement(name, ours, theirs):
    """Of two traces. Returns the relative differences of the results, and the largest of the rest."""
    results, *moves = (float((a - b).norm() / b.norm()) for a, b in zip(ours, theirs, strict=True))
    if not (results < 1e-3 and all(move < 0.05 for move in moves)):
        raise SystemExit(f"{name}: the results differ from PyTorch's by {results:.0e}, and the state by {moves}")
    return results, max(moves)


def eager(model, optimizer, loss_fn):
    """What the short form of sg.compile_torch stands for."""

    def step(*batch):
        loss = loss_fn(model, *batch)
        descend(optimizer, loss)
        return loss.detach()

    return step


def classify(model, x, y):
    return F.cross_entropy(model(x), y)


def mlp(*widths, activation=nn.ReLU):
    layers = [layer for m, n in itertools.pairwise(widths) for layer in (nn.Linear(m, n), activation())]
    return nn.Sequential(*layers[:-1])


def adam(*modules, lr=1e-3):
    return torch.optim.Adam([p for m in modules for p in m.parameters()], lr=lr, eps=1e-5)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def ppo():
    actor, critic = mlp(8, 64, 64, 4, activation=nn.Tanh), mlp(8, 64, 64, 1, activation=nn.Tanh)
    optimizer = adam(actor, critic, lr=3e-4)

    def step(seen, actions, old_log_p, advantages, returns):
        policy = Categorical(logits=actor(seen))
        ratio = (policy.log_prob(actions) - old_log_p).exp()
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
        loss = F.mse_loss(critic(seen).squeeze(1), returns) / 2 - gain - 0.01 * policy.entropy().mean()
        optimizer.zero_grad()
        loss.backward()
        norm = nn.utils.clip_grad_norm_([*actor.parameters(), *critic.parameters()], 0.5)
        optimizer.step()
        return {"loss": loss.detach(), "norm": norm, "clipped": ((ratio - 1).abs() > 0.2).float().mean()}

    def anneal():
        optimizer.param_groups[0]["lr"] *= 0.9999

    def draw(i):
        return torch.randn(64, 8), torch.randint(4, (64,)), torch.randn(64) / 5 - 1.4, torch.randn(64), torch.randn(64)

    return Job(step, draw, [actor, critic, optimizer], anneal)


def sac():
    actor, critics = mlp(17, 256, 256, 12), nn.ModuleList(mlp(23, 256, 256, 1) for _ in range(2))
    targets, log_alpha = copy.deepcopy(critics).requires_grad_(False), torch.zeros(1, requires_grad=True)
    optimizers = [adam(critics), adam(actor, lr=3e-4), torch.optim.Adam([log_alpha], lr=1e-3)]

    def act(seen, noise):
        mean, log_spread = actor(seen).chunk(2, 1)
        policy = Normal(mean, log_spread.clamp(-5, 2).exp())
        raw = mean + policy.scale * noise
        return raw.tanh(), (policy.log_prob(raw) - torch.log(1 - raw.tanh() ** 2 + 1e-6)).sum(1, keepdim=True)

    def values(networks, seen, actions):
        return [network(torch.cat([seen, actions], 1)) for network in networks]

    def step(seen, actions, rewards, following, done, noise):
        alpha = log_alpha.exp().detach()
        with torch.no_grad():
            next_actions, log_p = act(following, noise[0])
            goal = rewards + 0.99 * (1 - done) * (torch.min(*values(targets, following, next_actions)) - alpha * log_p)
        critic_loss = sum(F.mse_loss(value, goal) for value in values(critics, seen, actions))
        descend(optimizers[0], critic_loss)
        actions, log_p = act(seen, noise[1])
        actor_loss = (alpha * log_p - torch.min(*values(critics, seen, actions))).mean()  # The critics as just updated.
        descend(optimizers[1], actor_loss)
        descend(optimizers[2], -(log_alpha * (log_p.detach() - 6)).mean())
        for weight, slow in zip(critics.parameters(), targets.parameters(), strict=True):
            slow.data.copy_(0.005 * weight.data + 0.995 * slow.data)
        return critic_loss.detach(), actor_loss.detach()

    def draw(i):
        moves = torch.randn(256, 17), torch.rand(256, 6), torch.randn(256, 1), torch.randn(256, 17)
        return *moves, torch.rand(256, 1).round(), torch.randn(2, 256, 6) / 2

    return Job(step, draw, [actor, critics, targets, log_alpha, *optimizers])


def gan():
    maker = nn.Sequential(
        *(nn.Linear(64, 64 * 49), nn.Unflatten(1, (64, 7, 7)), nn.BatchNorm2d(64), nn.ReLU()),
        *(nn.ConvTranspose2d(64, 32, 4, 2, 1, bias=False), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.ConvTranspose2d(32, 1, 4, 2, 1), nn.Tanh()),
    )
    convolutions = nn.Conv2d(1, 32, 4, 2, 1), nn.LeakyReLU(0.2), nn.Conv2d(32, 64, 4, 2, 1), nn.LeakyReLU(0.2)
    critic = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(64 * 49, 1))
    for_maker, for_critic = adam(maker, lr=1e-4), adam(critic, lr=1e-4)

    def step(real, codes, mix):
        fake = maker(codes)
        between = (mix * real + (1 - mix) * fake.detach()).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        penalty = ((slope.flatten(1).norm(dim=1) - 1) ** 2).mean()
        critic_loss = critic(fake.detach()).mean() - critic(real).mean() + 10 * penalty
        descend(for_critic, critic_loss)
        maker_loss = -critic(fake).mean()
        descend(for_maker, maker_loss)
        return critic_loss.detach(), maker_loss.detach()

    def draw(i):
        return torch.randn(32, 1, 28, 28).tanh(), torch.randn(32, 64), torch.rand(32, 1, 1, 1)

    return Job(step, draw, [maker, critic, for_maker, for_critic])


def burgers():
    net = mlp(2, 32, 32, 32, 32, 1, activation=nn.Tanh).double()
    optimizer, edge = adam(net), torch.rand(200, 2, dtype=torch.float64)

    def slope(y, x):
        return torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)[0]

    def step(points):
        points = points.detach().requires_grad_()
        u = net(points)
        u_x, u_t = slope(u, points).split(1, 1)
        residual = u_t + u * u_x - 0.01 * slope(u_x, points)[:, :1]
        loss = residual.square().mean() + F.mse_loss(net(edge), -torch.sin(torch.pi * edge[:, :1]))
        descend(optimizer, loss)
        return loss.detach()

    return Job(step, lambda i: (torch.rand(2000, 2, dtype=torch.float64),), [net, optimizer])


def counts_vae():
    """The weight of the divergence is a Python float that changes in every call."""
    encoder = nn.Sequential(nn.Linear(2000, 128, bias=False), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 20))
    decoder, log_shape = mlp(10, 128, 2000), nn.ParameterList([torch.zeros(2000)])
    optimizer = adam(encoder, decoder, log_shape)

    def step(counts, noise, weight):
        mean, log_spread = encoder(counts.log1p()).chunk(2, 1)
        rate = counts.sum(1, keepdim=True) * decoder(mean + noise * log_spread.exp()).softmax(1)
        shape = log_shape[0].exp()
        likelihood = NegativeBinomial(shape, logits=(rate + 1e-8).log() - shape.log()).log_prob(counts)
        divergence = kl_divergence(Normal(mean, log_spread.exp()), Normal(0.0, 1.0))
        loss = (weight * divergence.sum(1) - likelihood.sum(1)).mean()
        descend(optimizer, loss)
        return loss.detach()

    def draw(i):
        return torch.poisson(torch.rand(128, 2000) * 3), torch.randn(128, 10), 1 - 0.9**i

    return Job(step, draw, [encoder, decoder, log_shape, optimizer])


def citations():
    """A fixed graph, and a fixed boolean mask of the nodes that have labels."""
    nodes, layers = 2700, nn.ModuleList([nn.Linear(500, 64), nn.Linear(64, 7)])
    features, labels, known = torch.rand(nodes, 500), torch.randint(7, (nodes,)), torch.rand(nodes) < 0.1
    source, target = torch.cat([torch.randint(nodes, (2, 20000)), torch.arange(nodes).expand(2, -1)], 1)
    optimizer = adam(layers, lr=0.01)

    def spread(h):
        scale = h.new_zeros(nodes).scatter_add_(0, target, h.new_ones(len(target))).rsqrt()
        return torch.zeros_like(h).index_add_(0, target, h[source] * (scale[source] * scale[target])[:, None])

    def step():
        loss = F.cross_entropy(spread(layers[1](spread(layers[0](features)).relu()))[known], labels[known])
        descend(optimizer, loss)
        return loss.detach()

    return Job(step, lambda i: (), [layers, optimizer])


def forecaster():
    """Gradients add up in `.grad` over three calls. The fourth also steps, and moves an average of the weights."""
    encoder = nn.Linear(7, 64), nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True)
    model = nn.Sequential(*encoder, nn.Flatten(), nn.Linear(64 * 48, 12))
    optimizer = torch.optim.NAdam(model.parameters(), 1e-4, eps=1e-5)
    average = copy.deepcopy(model).requires_grad_(False)

    def step(past, future, last):
        loss = F.smooth_l1_loss(model(past), future) / 4
        loss.backward()
        if last:
            nn.utils.clip_grad_value_(model.parameters(), 0.05)
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                torch._foreach_lerp_(list(average.parameters()), list(model.parameters()), 0.1)
        return loss.detach()

    return Job(step, lambda i: (torch.randn(16, 48, 7), torch.randn(16, 12), i % 4 == 3), [model, average, optimizer])


JOBS = {job.__name__: job for job in (ppo, sac, gan, burgers, counts_vae, citations, forecaster)}
SECOND_DERIVATIVES = ("gan", "burgers")  # torch.compile has none.


def started(make, wrap):
    """A job after six calls, and their trace."""
    torch.manual_seed(0)
    job = make()
    job.step = wrap(job.step)
    return job, job.trace([job.draw(i) for i in range(6)])


def torch_steps(*names, rounds=5, quick=False):
    """Times each step against the fastest of torch.compile, and eager PyTorch on one thread and on all.

    It fails unless results, weights and slots agree with eager PyTorch's. --quick leaves torch.compile out.
    """
    threads, ratios = torch.get_num_threads(), []

    def turn(job, batches, count):
        torch.set_num_threads(count)
        return burst(partial(job.run, batches), 0.3) / len(batches)

    for name, make in chosen(JOBS, names).items():
        torch.set_num_threads(threads)
        (ours, got), (theirs, want) = started(make, sg.compile_torch), started(make, lambda step: step)
        check_agreement(name, got, want)
        engines, batches = [(ours, threads), (theirs, threads), (theirs, 1)], [theirs.draw(i) for i in range(6, 14)]
        if not quick and name not in SECOND_DERIVATIVES:
            engines.append((started(make, torch.compile)[0], threads))
            engines[-1][0].run(batches)
        times = take_turns([partial(turn, job, batches, count) for job, count in engines], rounds)
        own, *others = (statistics.median(seconds) * 1e3 for seconds in times)
        ratios.append(min(others) / own)
        cells = [f"{ms:.3f}" for ms in others]
        peers = dict(itertools.zip_longest(("eager", "on one thread", "torch.compile"), cells, fillvalue=""))
        yield {"step": name, "ms": f"{own:.3f}", **peers, "times as fast": f"{ratios[-1]:.2f}"}
    yield mean_and_least(ratios)


def torch_call(*, rounds=21):
    """Microseconds for a call on a tiny MLP, Python included, beside eager PyTorch."""

    def step():
        model = mlp(64, 64, 64, 10)
        return eager(model, torch.optim.Adam(model.parameters(), fused=True), classify)

    for name, make, batch in (
        ("training", step, (torch.randn(32, 64), torch.randint(10, (32,)))),
        ("evaluation at batch 1", lambda: mlp(64, 64, 64, 10).eval(), (torch.randn(1, 64),)),
    ):
        with torch.set_grad_enabled(make is step):
            ours, theirs = alternate(partial(sg.compile_torch(make()), *batch), partial(make(), *batch), rounds=rounds)
        yield {"call": name, "microseconds": f"{ours * 1e6:.0f}", "eagerly": f"{theirs * 1e6:.0f}"}
