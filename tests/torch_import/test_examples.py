"""The examples that are written in PyTorch, each run briefly."""

import re

from tests.test_examples import example, figures  # noqa: F401


def test_waves(example):  # noqa: F811
    assert figures("largest error", example("waves_in_pytorch.py", "--steps", 1000))[0] < 0.02


def test_soft_actor_critic(example):  # noqa: F811
    """Random actions score about -1200."""
    returns = re.findall(r"mean return (-\d+)", example("soft_actor_critic.py", "--steps", 5000))
    assert int(returns[-1]) > -700
