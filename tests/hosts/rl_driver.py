"""Run a checkout's own train_rl.py on fixed rollouts, since sampling needs its GPU inference server.

rl_driver.py TREE {stock,adapter} ARGUMENTS...
"""

import functools
import random
import runpy
import sys

from megatron_kl import cpu

cpu.enable()
cpu.enable_megatron_lm()

from megatron.core.distributed import DistributedDataParallel
from megatron.core.models import backends
from megatron.rl import rl_utils
from megatron.rl.agent.api import TokenRollout
from megatron.training import get_args, get_tokenizer, training

from megatron_kl.app.model.layers import CausalAttention
from megatron_kl.hosts import megatron_lm, megatron_rl
from tests.hosts import support


def rollout(rng):
    length = rng.randint(8, 15) * support.STRETCH
    tokens = [rng.randrange(1, 50) for _ in range(length)] + [get_tokenizer().eod]
    mask = [index % 6 > 2 or index == length for index in range(length + 1)]  # turns of a tool and of the policy
    extra = {"policy_epoch": [[(0, 0)]], "kv_cache_epoch": [[(0, 0)]], "num_evictions": [0]}
    known = {name: value for name, value in extra.items() if name in TokenRollout.model_fields}
    return TokenRollout(
        trajectory=[tokens],
        generation_mask=[mask],
        logprobs=[[-4.0] * sum(mask)],
        reward=rng.random(),
        env_id="e",
        **known,
    )


def fixed_rollouts(model, inference_model, optimizer, prompts, group_size):
    rng = random.Random(get_args().curr_iteration)
    return [[rollout(rng) for _ in range(group_size)] for _ in range(prompts)]


def measuring(adapted, *args, **kwargs):
    step = functools.partial(adapted.__wrapped__, *args, **kwargs)
    support.measure("Megatron RL", support.with_and_without(megatron_rl.ADAPTER, step))
    return adapted(*args, **kwargs)


if __name__ == "__main__":
    tree, mode, *words = sys.argv[1:]
    backends.LocalSpecProvider.core_attention = lambda _: CausalAttention  # the stock one refuses packed sequences
    # Megatron RL passes this even in fp32, where there is no Float16Module to take it.
    DistributedDataParallel.forward = lambda self, *args, fp32_output=True, **kwargs: self.module(*args, **kwargs)
    rl_utils.get_environment_rollouts = fixed_rollouts
    if mode == "adapter":
        megatron_lm.install()
    if support.MEASURING:
        training.train_step = functools.partial(measuring, training.train_step)
    sys.argv = [f"{tree}/train_rl.py", *words]
    runpy.run_path(sys.argv[0], run_name="__main__")
