"""Run a checkout's own train_rl.py on fixed rollouts, since sampling needs its GPU inference server.

rl_driver.py TREE {stock,adapter,masked} ARGUMENTS...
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
from megatron.core.num_microbatches_calculator import get_num_microbatches
from megatron.rl import rl_utils
from megatron.rl.agent.api import TokenRollout
from megatron.training import get_args, get_tokenizer, training

from megatron_kl.app.model.layers import CausalAttention
from megatron_kl.hosts import megatron_lm, megatron_rl
from megatron_kl.rl.fraction import draw_share
from tests.hosts import support

scoring_passes = []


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


class Masking:
    """The stock trainer scores everything here, and its loss only masks and weights the KL as `FRACTION` would."""

    FRACTION = 0.3

    def __init__(self):
        self.batch = -1
        rl_utils.prepare_data_for_update = functools.partial(self.prepare, rl_utils.prepare_data_for_update)
        rl_utils.calculate_grpo_loss = functools.partial(self.loss, rl_utils.calculate_grpo_loss)

    def prepare(self, original, **arguments):
        before = len(scoring_passes)
        result = original(**arguments)
        self.total = (len(scoring_passes) - before) // 2
        self.batch += 1
        self.trained = 0
        return result

    def loss(self, original, *, kl_beta, **arguments):
        count = get_num_microbatches()
        place = self.trained % count
        start = (self.trained - place) % self.total
        self.trained += 1
        share = draw_share(count, self.FRACTION, seed=get_args().seed, step=self.batch, minibatch=start)
        weight = share.weight * (place in share.indices)
        loss, kl, *rest = original(kl_beta=weight * kl_beta, **arguments)
        return loss, weight * kl, *rest


def counted(original, *args, **kwargs):
    scoring_passes.append(1)
    print("a scoring pass", flush=True)
    return original(*args, **kwargs)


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
    rl_utils.logprobs_forward_step = functools.partial(counted, rl_utils.logprobs_forward_step)
    if mode == "masked":
        Masking()
    if mode == "adapter":
        megatron_lm.install()
    if support.MEASURING:
        training.train_step = functools.partial(measuring, training.train_step)
    sys.argv = [f"{tree}/train_rl.py", *words]
    runpy.run_path(sys.argv[0], run_name="__main__")
