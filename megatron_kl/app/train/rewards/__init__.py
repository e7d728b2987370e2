"""This package has the reward functions: the built-in ones, and users' own in our signature, verl's or TRL's."""

from megatron_kl.app.train.rewards.maths import math_verify
from megatron_kl.app.train.rewards.results import RewardResult
from megatron_kl.app.train.rewards.reward import Reward
from megatron_kl.app.train.rewards.signatures import Sample
from megatron_kl.app.train.rewards.words import contains, exact, f1

__all__ = ["Reward", "RewardResult", "Sample", "contains", "exact", "f1", "math_verify"]
