"""Soft actor-critic swings up gymnasium's pendulum. It is plain PyTorch, with one decorator on each hot function.

pip install "staticgraph[torch]" gymnasium
python examples/soft_actor_critic.py [--eager]

The update has three optimizers, a target network and random draws, and runs as one call into C.
"""

import argparse
import copy
import time

import gymnasium
import numpy as np
import torch
from torch import nn
from torch.nn.functional import mse_loss

import staticgraph as sg

BATCH, DISCOUNT, TRACKING, RANDOM_STEPS = 256, 0.99, 0.005, 500


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, outputs))


def value(critics, seen, actions):
    return [critic(torch.cat([seen, actions], 1)) for critic in critics]


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def make_agent(wrap):
    actor, critics = network(3, 2), nn.ModuleList(network(4, 1) for _ in range(2))
    targets, log_heat = copy.deepcopy(critics).requires_grad_(False), torch.zeros(1, requires_grad=True)
    for_actor, for_critics, for_heat = (
        torch.optim.Adam(weights, 1e-3, fused=True)
        for weights in (actor.parameters(), critics.parameters(), [log_heat])
    )

    def sample(seen):
        """Actions from -1 to 1, and the logarithm of their density."""
        mean, log_spread = actor(seen).chunk(2, 1)
        policy = torch.distributions.Normal(mean, log_spread.clamp(-5, 2).exp())
        raw = policy.rsample()
        return raw.tanh(), policy.log_prob(raw) - torch.log(1 - raw.tanh() ** 2 + 1e-6)

    @wrap
    @torch.no_grad()
    def act(seen):
        return sample(seen)[0]

    @wrap
    def update(seen, actions, rewards, following):
        heat = log_heat.exp().detach()
        with torch.no_grad():
            next_actions, log_density = sample(following)
            goal = rewards + DISCOUNT * (torch.min(*value(targets, following, next_actions)) - heat * log_density)
        descend(for_critics, sum(mse_loss(estimate, goal) for estimate in value(critics, seen, actions)))
        actions, log_density = sample(seen)
        descend(for_actor, (heat * log_density - torch.min(*value(critics, seen, actions))).mean())
        descend(for_heat, -(log_heat * (log_density.detach() - 1)).mean())
        with torch.no_grad():
            for slow, fast in zip(targets.parameters(), critics.parameters(), strict=True):
                slow.lerp_(fast, TRACKING)

    return act, update


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--eager", action="store_true", help="leave staticgraph out, to compare")
    args = parser.parse_args()

    start, rng = time.perf_counter(), np.random.default_rng(args.seed)
    torch.manual_seed(args.seed)
    act, update = make_agent((lambda function: function) if args.eager else sg.compile_torch)
    world, returns = gymnasium.make("Pendulum-v1"), [0.0]
    replay = [np.zeros((args.steps, width), "float32") for width in (3, 1, 1, 3)]
    seen, _ = world.reset(seed=args.seed)
    for step in range(args.steps):
        action = rng.uniform(-1, 1, 1) if step < RANDOM_STEPS else act(torch.from_numpy(seen)[None])[0].numpy()
        following, reward, _, is_over, _ = world.step(2 * action)
        for column, entry in zip(replay, (seen, action, reward, following), strict=True):
            column[step] = entry
        returns[-1] += reward
        seen = following
        if is_over:
            seen, _ = world.reset()
            returns.append(0.0)
        if step >= RANDOM_STEPS:
            rows = rng.integers(step, size=BATCH)
            update(*(torch.from_numpy(column[rows]) for column in replay))
        if (step + 1) % 2000 == 0 or step == args.steps - 1:
            print(f"step {step + 1}: mean return {np.mean(returns[-11:-1]):.1f} over the last episodes", flush=True)
    print(f"{time.perf_counter() - start:.1f} s in all")


if __name__ == "__main__":
    main()
