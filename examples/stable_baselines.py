"""stable-baselines3's soft actor-critic, with its gradient step compiled. The rest of the library is unchanged.

pip install "staticgraph[torch]" stable-baselines3
python examples/stable_baselines.py [--eager]
"""

import argparse
import time

import torch
from stable_baselines3 import SAC
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.utils import polyak_update
from torch.nn.functional import mse_loss

import staticgraph as sg


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


class CompiledSAC(SAC):
    """Sampling from the replay buffer and logging stay in Python, around one compiled call for each batch."""

    def train(self, gradient_steps, batch_size=64):
        self.policy.set_training_mode(True)
        optimizers = [self.actor.optimizer, self.critic.optimizer, self.ent_coef_optimizer]
        self._update_learning_rate([optimizer for optimizer in optimizers if optimizer is not None])
        for count in range(gradient_steps):
            batch = self.replay_buffer.sample(batch_size, env=self._vec_normalize_env)
            if self.use_sde:
                self.actor.reset_noise()
            losses = self.learn_from(batch, moves_targets=count % self.target_update_interval == 0)
            for name, loss in losses.items():
                self.logger.record_mean(f"train/{name}", loss.item())
        self._n_updates += gradient_steps

    @sg.compile_torch
    def learn_from(self, batch, moves_targets):
        actions, log_density = self.actor.action_log_prob(batch.observations)
        if self.ent_coef_optimizer is None:
            heat = self.ent_coef_tensor
        else:
            heat = self.log_ent_coef.detach().exp()
            descend(self.ent_coef_optimizer, -(self.log_ent_coef * (log_density.detach() + self.target_entropy)).mean())

        with torch.no_grad():
            following, next_density = self.actor.action_log_prob(batch.next_observations)
            worth = torch.stack(self.critic_target(batch.next_observations, following)).amin(0)
            discounts = self.gamma if batch.discounts is None else batch.discounts
            goal = batch.rewards + (1 - batch.dones) * discounts * (worth - heat * next_density[:, None])
        errors = [mse_loss(estimate, goal) for estimate in self.critic(batch.observations, batch.actions)]
        critic_loss = descend(self.critic.optimizer, sum(errors) / 2)

        worth = torch.stack(self.critic(batch.observations, actions)).amin(0)
        actor_loss = descend(self.actor.optimizer, (heat * log_density[:, None] - worth).mean())
        if moves_targets:
            polyak_update(self.critic.parameters(), self.critic_target.parameters(), self.tau)
            polyak_update(self.batch_norm_stats, self.batch_norm_stats_target, 1.0)
        return {"ent_coef": heat, "critic_loss": critic_loss, "actor_loss": actor_loss}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=8000)
    parser.add_argument("--eager", action="store_true", help="use the library's own class, to compare")
    args = parser.parse_args()

    start = time.perf_counter()
    model = (SAC if args.eager else CompiledSAC)("MlpPolicy", "Pendulum-v1", learning_rate=1e-3, seed=0, device="cpu")
    model.learn(args.steps)
    mean, _ = evaluate_policy(model, model.get_env())
    print(f"mean return {mean:.1f}, {time.perf_counter() - start:.1f} s in all")


if __name__ == "__main__":
    main()
