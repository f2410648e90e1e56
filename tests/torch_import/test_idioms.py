"""Idioms of published training code, each beside eager PyTorch. The comments say where an idiom is at home."""

import argparse
import copy
import math
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as T
from torch.utils.checkpoint import checkpoint

import staticgraph as sg
from tests.torch_import.twins import Program, agrees, descend, finite, mlp, sgd

AGREE, REFUSED = [], []


def idiom(make):
    AGREE.append(make)
    return make


def refused(why):
    return lambda make: REFUSED.append(pytest.param(make, why, id=make.__name__))


def fitting(loss_of, net=None, optimizer=None, held=(), **options):
    net = mlp(4, 5, 2) if net is None else net
    optimizer = optimizer or sgd(net)
    return Program(lambda *batch: descend(optimizer, loss_of(net, *batch)), [net, optimizer, held], **options)


def labelled(call):
    return torch.randn(6, 4), torch.randint(2, (6,))


# Gradients as data


@idiom
def a_step_on_the_flattened_weights():  # TRPO
    net = mlp(4, 5, 2)

    def step(x, y):
        flat = nn.utils.parameters_to_vector(torch.autograd.grad(T.mse_loss(net(x), y), list(net.parameters())))
        nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(net.parameters()) - 0.1 * flat, net.parameters())

    return Program(step, [net])


@idiom
def a_scaler_that_is_switched_off():  # nanoGPT
    net, scaler = mlp(4, 5, 2), torch.amp.GradScaler("cpu", enabled=False)
    optimizer = sgd(net)

    def step(x, y):
        scaler.scale(T.mse_loss(net(x), y)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return Program(step, [net])


@idiom
def clamping_each_gradient():  # DQN
    net = mlp(4, 5, 2)
    optimizer = torch.optim.RMSprop(net.parameters())

    def step(x, y):
        loss = T.smooth_l1_loss(net(x), y)
        optimizer.zero_grad()
        loss.backward()
        for p in net.parameters():
            p.grad.data.clamp_(-0.01, 0.01)
        optimizer.step()
        return loss

    return Program(step, [net, optimizer])


@idiom
def returning_gradients_and_their_norm():
    net = mlp(4, 5, 2)
    optimizer = sgd(net)

    def step(x, y):
        descend(optimizer, T.mse_loss(net(x), y))
        return net[0].weight.grad, sum(p.grad.norm().item() ** 2 for p in net.parameters()) ** 0.5

    return Program(step, [net])


@idiom
def gradients_for_an_optimizer_outside():
    net = mlp(4, 5, 2)
    optimizer = torch.optim.Rprop(net.parameters())

    def step(x, y):
        net.zero_grad()
        T.mse_loss(net(x), y).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 0.1)

    return Program(step, [net, optimizer], between=lambda call: optimizer.step(), gradients=True)


@idiom
def zeroing_in_place_after_the_step():
    net = mlp(4, 5, 2)
    optimizer = sgd(net, momentum=0.9)

    def step(x, y):
        T.mse_loss(net(x), y).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)

    return Program(step, [net, optimizer], gradients=True)


@idiom
def accumulating_by_a_counter():  # nanoGPT, and most trainers
    net, state = mlp(4, 5, 2), argparse.Namespace(count=0)
    optimizer = torch.optim.AdamW(net.parameters(), 0.01)

    def step(x, y):
        (T.mse_loss(net(x), y) / 2).backward()
        state.count += 1
        if state.count % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()

    return Program(step, [net, optimizer, state], gradients=True, calls=7)


@idiom
def descending_by_hand():  # The word language model, and every tutorial
    net = mlp(4, 5, 2)

    def step(x, y):
        net.zero_grad()
        T.mse_loss(net(x), y).backward()
        for p in net[0].parameters():
            p.data.add_(p.grad, alpha=-0.1)
        for p in net[2].parameters():
            p.data = p.data - 0.1 * p.grad.data

    return Program(step, [net], gradients=True)


@idiom
def sharpness_aware_minimization():
    net = mlp(4, 5, 2)
    optimizer = sgd(net, momentum=0.9)

    def step(x, y):
        optimizer.zero_grad()
        T.mse_loss(net(x), y).backward()
        with torch.no_grad():
            norm = torch.stack([p.grad.norm(2) for p in net.parameters()]).norm(2)
            old = [p.data.clone() for p in net.parameters()]
            for p in net.parameters():
                p.add_(p.grad * (0.05 / (norm + 1e-12)))
        optimizer.zero_grad()
        T.mse_loss(net(x), y).backward()
        for p, data in zip(net.parameters(), old):
            p.data = data
        optimizer.step()

    return Program(step, [net, optimizer])


@idiom
def projecting_conflicting_gradients():  # PCGrad
    net = mlp(4, 5, 2)
    optimizer, weights = sgd(net), list(net.parameters())

    def step(x, y):
        errors = (net(x) - y).square().mean(0)
        a, b = (torch.cat([g.flatten() for g in torch.autograd.grad(e, weights, retain_graph=True)]) for e in errors)
        merged = a - torch.dot(a, b).clamp(max=0) * b / b.norm() ** 2 + b
        for p, g in zip(weights, merged.split([p.numel() for p in weights])):
            p.grad = g.view_as(p)
        optimizer.step()

    return Program(step, [net])


@idiom
def a_hook_that_masks_a_gradient():  # Lottery tickets
    net, mask = mlp(4, 5, 2), torch.rand(5, 4) > 0.5
    net[0].weight.register_hook(lambda g: g * mask)
    return fitting(lambda net, x, y: T.mse_loss(net(x), y), net)


@idiom
def stepping_inside_the_backward_pass():
    net = mlp(4, 2)

    def descend_now(p):
        p.data.sub_(0.1 * p.grad)
        p.grad = None

    net[0].bias.register_post_accumulate_grad_hook(descend_now)
    return Program(lambda x, y: T.mse_loss(net(x), y).backward(), [net], gradients=True)


# Derivatives by the input, and of higher order


@idiom
def fast_gradient_sign():
    def loss_of(net, x, y):
        x.requires_grad = True
        T.cross_entropy(net(x), y).backward()
        return T.cross_entropy(net((x + 0.1 * x.grad.data.sign()).detach()), y)

    return fitting(loss_of, draw=labelled)


@idiom
def projected_gradient_attack():
    def loss_of(net, x, y):
        delta = torch.zeros_like(x, requires_grad=True)
        for _ in range(2):
            T.cross_entropy(net(x + delta), y).backward()
            delta.data = (delta + 0.05 * delta.grad.detach().sign()).clamp(-0.08, 0.08)
            delta.grad.zero_()
        return T.cross_entropy(net(x + delta.detach()), y)

    return fitting(loss_of, draw=labelled)


@idiom
def a_gradient_penalty_with_variables():  # WGAN-GP
    def loss_of(net, x, y):
        mixed = torch.autograd.Variable(0.3 * x + 0.7 * x.flip(0), requires_grad=True)
        out = net(mixed)
        ones = torch.ones(out.size())
        slope = torch.autograd.grad(outputs=out, inputs=mixed, grad_outputs=ones, create_graph=True, only_inputs=True)[
            0
        ]
        return ((slope.norm(2, dim=1) - 1) ** 2).mean()

    return fitting(loss_of)


@idiom
def derivatives_by_each_column():  # Physics-informed networks
    def loss_of(net, points, y):
        x, t = points[:, :2].clone().requires_grad_(), points[:, 2:].detach().requires_grad_(True)
        u = net(torch.cat([x, t], 1))
        u_x, u_t = torch.autograd.grad(u.sum(), [x, t], create_graph=True)
        u_xx = torch.autograd.grad(u_x[:, 0].sum(), x, create_graph=True)[0]
        return (u_t - np.pi * u_xx).pow(2).mean() + torch.autograd.grad(u_xx.sum(), t, create_graph=True)[0].mean()

    return fitting(loss_of)


@idiom
def model_agnostic_meta_learning():
    def loss_of(net, x, y):
        weights = dict(net.named_parameters())
        slopes = torch.autograd.grad(T.mse_loss(net(x[:3]), y[:3]), list(weights.values()), create_graph=True)
        fast = {name: w - 0.3 * g for (name, w), g in zip(weights.items(), slopes)}
        return T.mse_loss(torch.func.functional_call(net, fast, (x[3:],)), y[3:])

    return fitting(loss_of)


@idiom
def a_gradient_by_an_activation():  # Grad-CAM, and GradNorm
    def loss_of(net, x, y):
        h = net[0](x)
        branch = h.clone()
        loss = T.mse_loss(net[2](branch.tanh()) + h[:, :2], y)
        return loss + torch.autograd.grad(loss, branch, retain_graph=True)[0].abs().sum() * h.mean()

    return fitting(loss_of)


# autograd.Function, and checkpoints


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(ctx, g):
        return g.neg() * ctx.scale, None


@idiom
def reversing_a_gradient_more_and_more():  # DANN
    return fitting(
        lambda net, x, y, scale: T.mse_loss(net[2](Reversed.apply(net[0](x), scale)), y),
        draw=lambda call: (torch.randn(6, 4), torch.randn(6, 2), 2 / (1 + math.exp(-call - 1)) - 1),
    )


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x > 0).float()

    @staticmethod
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        g = g.clone()
        g[x.abs() > 1] = 0
        return g / (1 + x.abs()) ** 2


@idiom
def a_surrogate_gradient():  # Spiking and binary networks
    return fitting(lambda net, x, y: T.mse_loss(net[2](Spike.apply(net[0](x))), y))


class ExpAndSquare(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y, top = x.exp(), x.argmax(1)
        ctx.save_for_backward(x, y)
        ctx.mark_non_differentiable(top)
        return y, top, (x * x).sum(1)

    @staticmethod
    def backward(ctx, of_exp, _, of_square):
        x, y = ctx.saved_tensors
        return of_exp * y + 2 * x * of_square[:, None]


@idiom
def a_function_of_several_results_differentiated_twice():  # StyleGAN's operators
    def loss_of(net, x, y):
        x = x.clone().requires_grad_()
        a, top, b = ExpAndSquare.apply(net(x))
        return torch.autograd.grad(a.sum() + (b * top).sum(), x, create_graph=True)[0].square().mean()

    return fitting(loss_of)


@idiom
def checkpointed_blocks():
    return fitting(lambda net, x, y: T.mse_loss(net[2](checkpoint(net[:2], x, use_reentrant=False)), y))


@idiom
def a_reentrant_checkpoint_of_the_first_block():  # It trains nothing inside, since its input needs no gradient.
    return fitting(lambda net, x, y: T.mse_loss(net[2](checkpoint(net[:2], x, use_reentrant=True)), y))


# Several networks


@idiom
def freezing_the_critic_for_the_makers_turn():  # pix2pix, WGAN
    maker, critic = mlp(4, 5, 2), mlp(2, 5, 1)
    for_maker, for_critic = (torch.optim.Adam(net.parameters(), 0.01, (0.5, 0.9), 1e-4) for net in (maker, critic))

    def step(codes, real):
        fake = maker(codes)
        for p in critic.parameters():
            p.requires_grad = True
        descend(for_critic, T.softplus(critic(fake.detach())).mean() + T.softplus(-critic(real)).mean())
        for p in critic.parameters():
            p.data.clamp_(-0.3, 0.3)
        critic.requires_grad_(False)
        return descend(for_maker, -critic(fake).mean())

    return Program(step, [maker, critic, for_maker, for_critic])


@idiom
def copying_into_a_target_network_now_and_then():  # DQN, TD3
    net = mlp(4, 5, 2)
    target, optimizer = copy.deepcopy(net), sgd(net)

    def step(x, action, count):
        with torch.no_grad():
            goal = 1 + 0.9 * target(x.flip(0)).max(1)[0]
        descend(optimizer, T.mse_loss(net(x).gather(1, action.unsqueeze(1)).squeeze(), goal))
        if count % 2 == 0:
            for slow, fast in zip(target.parameters(), net.parameters()):
                slow.data.mul_(0.9)
                torch.add(slow.data, fast.data, alpha=0.1, out=slow.data)

    return Program(step, [net, target], lambda call: (*labelled(call), call), calls=6)


@idiom
def swapping_in_averaged_weights():  # The usual EMA class
    net = mlp(4, 5, 2)
    optimizer, shadow, backup = sgd(net), {name: p.data.clone() for name, p in net.named_parameters()}, {}

    def step(x, y):
        descend(optimizer, T.mse_loss(net(x), y))
        for name, p in net.named_parameters():
            shadow[name] = 0.5 * shadow[name] + 0.5 * p.data
            backup[name] = p.data
            p.data = shadow[name]
        score = net(x).detach()
        for name, p in net.named_parameters():
            p.data = backup[name]
        return score

    return Program(step, [net, shadow, backup])


@idiom
def a_queue_of_keys():  # MoCo
    net = mlp(4, 5, 2)
    net.register_buffer("queue", torch.randn(18, 2))

    def loss_of(net, x, y):
        keys = T.normalize(net(x), dim=1)
        loss = (keys @ net.queue.clone().T).logsumexp(1).mean()
        net.queue = torch.cat([keys.detach(), net.queue[:-6]])
        return loss

    return fitting(loss_of, net)


@idiom
def a_codebook_of_moving_averages():  # VQ-VAE
    net, book = mlp(4, 5, 2), nn.Embedding(3, 2)

    def loss_of(net, x, y):
        z = net(x)
        nearest = torch.cdist(z, book.weight).argmin(1)
        chosen, quantized = T.one_hot(nearest, 3).type(z.dtype), book(nearest)
        book.weight.data.mul_(0.9).add_(chosen.T @ z.detach() / (chosen.sum(0)[:, None] + 1), alpha=0.1)
        return T.mse_loss(z + (quantized - z).detach(), y) + 0.25 * T.mse_loss(z, quantized.detach())

    return fitting(loss_of, net, held=book)


# Python around the step


@idiom
def a_scheduler_inside():
    net = mlp(4, 5, 2)
    optimizer = sgd(net, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda count: min(1, (count + 1) / 3))

    def step(x, y):
        descend(optimizer, T.mse_loss(net(x), y))
        scheduler.step()
        return scheduler.get_last_lr()[0]

    return Program(step, [net, optimizer], calls=6)


@idiom
def setting_the_rate_by_a_formula():  # nanoGPT, the annotated transformer
    net = mlp(4, 5, 2)
    optimizer = torch.optim.Adam(net.parameters(), eps=1e-4)

    def step(x, y, count):
        for group in optimizer.param_groups:
            group["lr"] = 0.05 * (1 + math.cos(math.pi * count / 10))
        return descend(optimizer, T.mse_loss(net(x), y))

    return Program(step, [net, optimizer], lambda call: (torch.randn(6, 4), torch.randn(6, 2), call + 2))


@idiom
def a_meter_of_python_numbers():  # The ImageNet example
    net, meter = mlp(4, 5, 2), argparse.Namespace(total=0.0, right=0, count=0)
    optimizer = sgd(net)

    def step(x, y):
        scores = net(x)
        meter.total += descend(optimizer, T.cross_entropy(scores, y)).item() * x.size(0)
        meter.right += scores.argmax(1).eq(y).sum().item()
        meter.count += len(y)
        return meter.total / meter.count

    return Program(step, [net, meter], labelled)


@idiom
def a_closure_for_the_optimizer():  # Lightning
    net = mlp(4, 5, 2)
    optimizer = torch.optim.RAdam(net.parameters(), 0.1)

    def step(x, y):
        def closure():
            optimizer.zero_grad()
            loss = T.mse_loss(net(x), y)
            loss.backward()
            return loss

        return optimizer.step(closure)

    return Program(step, [net, optimizer], calls=7)


class Lion(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                if len(state) == 0:
                    state["mean"] = torch.zeros_like(p)
                p.add_((state["mean"] * 0.9 + p.grad * 0.1).sign_(), alpha=-group["lr"])
                state["mean"].mul_(0.99).add_(p.grad, alpha=0.01)


@idiom
def an_optimizer_of_ones_own():
    net = mlp(4, 5, 2)
    return fitting(lambda net, x, y: T.mse_loss(net(x), y), net, Lion(net.parameters()))


@idiom
def switching_modes_inside():  # TRADES, pseudo-labels
    def loss_of(net, x, y):
        net.eval()
        with torch.no_grad():
            teacher = net(x)
        net.train()
        return T.mse_loss(net(x), teacher + y)

    return fitting(loss_of, nn.Sequential(nn.Linear(4, 5, bias=False), nn.BatchNorm1d(5, momentum=None), mlp(5, 2)))


@idiom
def a_hook_that_keeps_features():  # Distillation, perceptual losses
    net, kept = mlp(4, 5, 2), {}
    net[1].register_forward_hook(lambda module, given, result: kept.update(hidden=result))
    return fitting(lambda net, x, y: T.mse_loss(net(x), y) + kept["hidden"].abs().mean(), net, held=kept)


@idiom
def truncated_backpropagation_through_time():
    net, state = nn.LSTM(4, 2), argparse.Namespace(hidden=None)

    def loss_of(net, x, y):
        out, hidden = net(x.view(3, 2, 4), state.hidden)
        state.hidden = tuple(part.detach() for part in hidden)
        return T.mse_loss(out.view(6, 2), y)

    return fitting(loss_of, net, held=state, calls=5)


@refused("random numbers")
def mixup_by_pythons_generator():
    def loss_of(net, x, y):
        share = random.uniform(0.2, 0.8)
        return T.mse_loss(net(share * x + (1 - share) * x.flip(0)), y)

    return fitting(loss_of)


@idiom
def selecting_by_a_mask_of_labels():  # Token classification
    def draw(call):
        return torch.randn(6, 4), torch.tensor([0, -100, 1, 1, -100 * (call % 2), 0])

    return fitting(lambda net, x, y: T.cross_entropy(net(x)[y != -100], y[y != -100]), draw=draw)


@idiom
def filling_in_the_values_of_next_states():  # DQN
    def loss_of(net, x, alive):
        values = torch.zeros(6)
        with torch.no_grad():
            values[alive] = net(x[alive]).max(1).values
        return T.mse_loss(net(x)[:, 0], values)

    return fitting(loss_of, draw=lambda call: (torch.randn(6, 4), torch.arange(6) != call))


@idiom
def pruned_and_normalized_weights():
    from torch.nn.utils import parametrizations, prune

    net = mlp(4, 5, 2)
    prune.l1_unstructured(net[0], "weight", 0.3)
    parametrizations.weight_norm(net[2])
    return fitting(lambda net, x, y: T.mse_loss(net(x), y), net)


@idiom
def channels_last_weights():
    net = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(12, 2)).to(memory_format=torch.channels_last)
    return fitting(
        lambda net, x, y: T.mse_loss(net(x), y),
        net,
        torch.optim.Adamax(net.parameters(), eps=1e-4),
        draw=lambda call: (torch.randn(6, 2, 3, 3).contiguous(memory_format=torch.channels_last), torch.randn(6, 2)),
    )


@idiom
def sparse_embeddings():  # word2vec, text classification
    net = nn.ModuleList([nn.Embedding(5, 2, sparse=True), nn.EmbeddingBag(5, 2, sparse=True)])
    return fitting(
        lambda net, ids, y: T.mse_loss(net[0](ids[:, 0]) * net[1](ids), y),
        net,
        draw=lambda call: (torch.randint(5, (6, 3)), torch.randn(6, 2)),
    )


@idiom
def an_assertion_on_the_data():
    def loss_of(net, x, y):
        return T.mse_loss(net(finite(x)), y)

    return fitting(loss_of)


@refused("depends on the data")
def skipping_a_step_whose_loss_is_not_finite():
    net = mlp(4, 5, 2)
    optimizer = sgd(net)

    def step(x, y):
        if math.isfinite((loss := T.mse_loss(net(x), y)).item()):
            descend(optimizer, loss)

    return Program(step, [net, optimizer])


@refused("depends on the data")
def keeping_the_confident_examples():  # FixMatch
    return fitting(lambda net, x, y: net(x)[net(x)[:, 0] > -9].mean())


@refused("RandomState")
def mixup_by_numpys_generator():
    return fitting(lambda net, x, y: T.mse_loss(net(x * np.random.beta(0.4, 0.4)), y))


@refused("random")
def choosing_a_branch_at_random():  # Supernets
    return fitting(lambda net, x, y: T.mse_loss(net(x * random.choice([1, 2, 3])), y))


@refused("random numbers")
def teacher_forcing_at_random():
    return fitting(lambda net, x, y: T.mse_loss(net(x if random.random() < 0.5 else -x), y))


@refused("test_idioms.py")
def a_line_search():
    net = mlp(4, 5, 2)
    optimizer = torch.optim.LBFGS(net.parameters(), max_iter=2)

    def step(x, y):
        def closure():
            optimizer.zero_grad()
            (loss := T.mse_loss(net(x), y)).backward()
            return loss

        optimizer.step(closure)

    return Program(step, [net])


@refused("inplace")
def changing_data_between_forward_and_backward():  # PyTorch silently uses the new weights.
    def loss_of(net, x, y):
        loss = T.mse_loss(net(x), y)
        net[2].weight.data.mul_(2)
        return loss

    return fitting(loss_of)


@refused("hook")
def a_backward_hook_on_a_layer():
    net = mlp(4, 5, 2)
    net[2].register_full_backward_hook(lambda module, given, result: (given[0] * 2,))
    return fitting(lambda net, x, y: T.mse_loss(net(x), y), net)


@refused("twice")
def batch_norm_inside_a_checkpoint():
    net = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2))
    return fitting(lambda net, x, y: T.mse_loss(checkpoint(net, x, use_reentrant=False), y), net)


@refused("state")
def resetting_the_optimizers_moments():  # Neuron resampling, ReLoRA
    net = mlp(4, 5, 2)
    optimizer = torch.optim.Adam(net.parameters())

    def step(x, y):
        descend(optimizer, T.mse_loss(net(x), y))
        for state in optimizer.state.values():
            state["exp_avg"].zero_()

    return Program(step, [net, optimizer])


@pytest.mark.parametrize("make", AGREE, ids=lambda make: make.__name__)
def test_it_gives_eagers_result(make):
    agrees(make)


@pytest.mark.parametrize(("make", "why"), REFUSED)
def test_it_is_refused_before_anything_changes(make, why):
    with pytest.raises(sg.Error, match=why):
        agrees(make)
