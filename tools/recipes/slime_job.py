"""Run slime's real parser and actor on fixed rollouts, without Ray or SGLang. Each rank is a fork of this import."""

import os
import sys
import types
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from megatron_kl import cpu
from megatron_kl._support import patched
from tests.hosts import support

cpu.enable()
cpu.enable_megatron_lm()
# The actor imports these for the rollout and for sleeping, and neither happens here.
support.pretend_installed("sglang", "sglang_router", "torch_memory_saver")

from slime.utils import accelerator


class _InCpuMode(accelerator.cuda.CUDAAccelerator):
    def is_available(self):
        return True


accelerator.set_accelerator(_InCpuMode())

from megatron.core.models import backends
from slime.backends.megatron_utils import actor, checkpoint, initialize, model
from slime.backends.megatron_utils import arguments as megatron_arguments
from slime.utils import arguments, data

from megatron_kl.app.model import build, layers
from recipes.outcome import Result, gradients_of, notices
from recipes.slime_config import Job
from tests.mcore.head.test_head import ops_used
from tests.support.models import make_rollouts

ROWS = make_rollouts(4, group_size=2)


def layer_spec(args, config, vp_stage):
    return build._local_spec(config, vp_stage)


def _without_a_cluster() -> None:
    support.act_as_a_gpu_worker()
    os.environ["SLIME_DESTROY_WORLD_PROCESS_GROUP"] = "0"
    actor.monkey_patch_torch_dist = lambda: None  # it lets groups be rebuilt after sleeping
    initialize.np = types.SimpleNamespace(__version__="1.", random=np.random)  # slime insists on NumPy 1
    data.ray = types.SimpleNamespace(get=lambda value: value)
    checkpoint._load_checkpoint_hf = lambda **_: (0, 0)  # the seeded random weights stay
    megatron_arguments._hf_validate_args = lambda *_: None
    backends.LocalSpecProvider.layer_norm = lambda *_, **__: layers.RMSNorm  # torch's refuses sequence parallelism
    actor.AutoTokenizer = mock.MagicMock()
    actor.UpdateWeightFromDistributed = lambda *_, **__: types.SimpleNamespace(pop_metrics=dict)


def _rollouts(args) -> dict:
    """Return a rollout batch of two optimizer steps."""
    tokens = [torch.tensor(row["prompt_ids"] + row["response_ids"]) for row in ROWS]
    masks = [torch.tensor(row["loss_mask"]) for row in ROWS]
    rewards = [row["reward"] - 0.5 for row in ROWS]
    batch = {
        "tokens": tokens,
        "loss_masks": masks,
        "total_lengths": list(map(len, tokens)),
        "response_lengths": list(map(len, masks)),
        "rewards": rewards,
        "raw_reward": rewards,
        "truncated": [0] * len(ROWS),
        "partition": list(range(len(ROWS))),
        "rollout_mask_sums": torch.tensor([float(mask.sum()) for mask in masks]),
        "rollout_log_probs": [torch.full(mask.shape, -4.9) for mask in masks],
        "micro_batch_indices": [[0], [1], [2, 3]],
        "num_microbatches": [2, 1],
        "global_batch_sizes": [2, 2],
    }
    if args.use_opd and args.opd_type != "megatron":
        batch["teacher_log_probs"] = [torch.full(mask.shape, -4.0) for mask in masks]
    if args.use_rollout_routing_replay:
        draws = torch.Generator().manual_seed(0)
        scores = [torch.rand(len(row) - 1, args.num_layers, args.num_experts, generator=draws) for row in tokens]
        batch["rollout_routed_experts"] = [each.topk(args.moe_router_topk).indices.int() for each in scores]
    return batch


def parse(job: Job, settings: str | None):
    """Return slime's arguments. `settings` is the value of MEGATRON_KL, or None for stock slime."""
    _without_a_cluster()
    sys.argv = ["train.py", *job.words]
    if settings is not None:
        os.environ["MEGATRON_KL"] = settings
        sys.argv += ["--custom-megatron-init-path", "megatron_kl.hosts.slime.install"]
    if settings not in (None, "1"):
        sys.argv.append("--use-kl-loss")  # as examples/hosts/slime.sh does
    os.chdir(os.environ["SLIME_CHECKOUT"])  # recipes name its files and modules from there
    args = arguments.parse_args()
    vars(args).update(bf16=False, params_dtype=torch.float32, offload_train=False)
    os.environ["ENABLE_ROUTING_REPLAY"] = str(int(args.use_routing_replay))
    return args


def start(args):
    trainer = object.__new__(actor.MegatronTrainRayActor)
    trainer._rank = dist.get_rank()
    has_teacher = args.use_opd and args.opd_type == "megatron"
    trainer.init(args, "actor", with_ref=args.kl_coef != 0 or args.use_kl_loss, with_opd_teacher=has_teacher)
    return trainer


def run(job: Job, settings: str | None, *, rollouts: int = 1) -> Result:
    args = parse(job, settings)
    metrics = []

    def log(_, values, step_key):
        metrics.append({name: float(value) for name, value in values.items() if not name.startswith("perf/")})

    with patched(model.logging_utils, log=log), ops_used() as used:
        trainer = start(args)
        for number in range(rollouts):
            trainer.train(number, [types.SimpleNamespace(inner=_rollouts(args))])
    return Result(metrics, gradients_of(trainer.optimizer), set(used), notices())
