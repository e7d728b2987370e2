"""Seed the global random generators, which only a user's reward function draws from."""

import random

import numpy as np
import torch
import torch.distributed as dist


def seed_globally(seed: int, occasion: int | str) -> None:
    """The draws of a step, or of an evaluation, then don't depend on what ran before it, such as a resume."""
    random.seed(f"{seed} {occasion} {dist.get_rank()}")
    np.random.seed(random.getrandbits(32))
    torch.manual_seed(random.getrandbits(63))
