"""Compute what an RL host's step should give, with transformers in float64."""

from pathlib import Path
from typing import NamedTuple

import torch

from tests.support.models import load, logprobs, make_rollouts

ROWS = make_rollouts(4, seed=0)
MASK = torch.tensor([scored for row in ROWS for scored in row["loss_mask"]]).bool()
TEMPERATURE = 0.7


class Models(NamedTuple):
    """Each is a folder. The `sampler` stands for stale weights, or for another engine."""

    policy: Path
    reference: Path
    sampler: Path

    @classmethod
    def of(cls, tiny):
        sizes = {"num_hidden_layers": 2, "vocab_size": 128}  # our builder would pad another, and hosts count padding in
        return cls(tiny(**sizes), tiny(drift=0.02, **sizes), tiny(drift=0.008, **sizes))


def scored(model, temperature=TEMPERATURE):
    """Return the logprobs of the scored tokens, under a model or its folder."""
    if isinstance(model, Path):
        return scored(load(model), temperature).detach()
    return torch.cat([logprobs(model, row, temperature) for row in ROWS])[MASK]


def k3(p, q):
    return torch.expm1(q - p) - (q - p)


def true_kl(p, q, sampler):
    """For each token that `sampler` drew, return an unbiased estimate of KL(p || q). Its gradient is unbiased too."""
    return (p - sampler).exp() * k3(p, q)


def add_unnamed_noise(model):
    """Add noise in training that no attribute gives away."""
    model.decoder.register_forward_hook(
        lambda layer, _, hidden: hidden + 0.1 * layer.training * torch.randn_like(hidden)
    )


def add_dropout(model):
    model.decoder.layers[0].hidden_dropout = 0.1
