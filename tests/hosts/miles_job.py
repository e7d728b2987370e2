"""Run miles's real parser, conversion, scheduler and actor, without Ray or SGLang. Each rank forks this import."""

# ruff: noqa: E402

import os
import sys
import types
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from megatron_kl import cpu
from tests.hosts import support

cpu.enable()
cpu.enable_megatron_lm()
# The actor imports these for the rollout, the dashboard and moving memory off a GPU, none of which happens here.
support.pretend_installed("sglang", "sglang_router", "torch_memory_saver", "polars", "mooncake")

from megatron.core.fusions import fused_cross_entropy
from megatron.core.models import backends
from miles.backends.megatron_utils import actor, checkpoint, initialize
from miles.ray.rollout import train_data_conversion
from miles.utils import arguments, object_store
from miles.utils.ft_utils.heartbeat_utils import SimpleHeartbeat
from miles.utils.ft_utils.indep_dp import IndepDPInfo
from miles.utils.misc import load_function
from miles.utils.tracking_utils import tracking
from miles.utils.types import Sample

from megatron_kl.app.model import build, layers
from megatron_kl.mcore.hf import weights as hf_weights
from megatron_kl.mcore.model.chunks import Chunks


def layer_spec(args, config, vp_stage):
    return build._local_spec(config, vp_stage)


def _load_weights(ddp_model, optimizer, args, load_path):
    """miles needs Megatron Bridge for such a folder."""
    for model in Chunks(ddp_model).models:
        hf_weights.load(model, Path(load_path))
    if optimizer is not None:
        optimizer.reload_model_params()
    return 0, 0


def _perturb_weights(ddp_model, optimizer, args, load_path):
    """A recipe's architecture has no folder. Its policy has the seeded weights, and each later model other ones."""
    if optimizer is None:
        for parameter in ddp_model[0].parameters():
            parameter.data.mul_(1.1)
    return 0, 0


def _without_a_cluster():
    support.act_as_a_gpu_worker()
    actor.load_tokenizer = initialize._build_tokenizer = mock.MagicMock()
    actor.UpdateWeightFromDistributed = lambda *_, **__: types.SimpleNamespace(pop_metrics=dict)
    arguments.hf_validate_args = arguments.sglang_validate_args = lambda *_: None
    backends.LocalSpecProvider.layer_norm = lambda *_, **__: layers.RMSNorm  # torch's refuses sequence parallelism
    # Stock's cross-entropy rounds its gradient to bf16 even in an fp32 model, which would blur every comparison.
    fused_cross_entropy.torch = types.SimpleNamespace(**vars(torch) | {"bfloat16": torch.float32})
    object_store.ray = types.SimpleNamespace(put=lambda value: value, get=lambda value: value)


class Trainer:
    """`settings` is the value of MEGATRON_KL, or None for stock miles. `changes` go into the parsed arguments.

    Attributes:
        logged: What miles has logged on this rank, without its times.
        data: This rank's latest rollout batch, as the actor has left it.
    """

    def __init__(self, words, settings, *, policy=None, role="actor", **changes):
        _without_a_cluster()
        checkpoint._load_checkpoint_hf = _perturb_weights if policy is None else _load_weights
        sys.argv = ["train.py", *words]
        if settings is not None:
            os.environ["MEGATRON_KL"] = settings
            sys.argv += ["--custom-megatron-init-path", "megatron_kl.hosts.miles.install"]
        os.chdir(os.environ["MILES_CHECKOUT"])  # recipes name its files and modules from there
        self.args = args = arguments.parse_args()
        vars(args).update({"bf16": False, "params_dtype": torch.float32, "offload_train": False} | changes)
        if policy is not None and args.finetune:  # a new job would start from --ref-load
            args.load = str(policy)
        self.logged = []
        tracking.log = lambda _, values, step_key: self.logged.append(
            {name: float(value) for name, value in values.items() if not name.startswith("perf/")}
        )
        object_store.init_instance(args)
        self.actor = object.__new__(actor.MegatronTrainRayActor)
        vars(self.actor).update(_rank=dist.get_rank(), _heartbeat=SimpleHeartbeat(), _indep_dp_store_addr=None)
        self.first_rollout = self.actor.init(
            args,
            role,
            with_ref=role == "actor" and (args.kl_coef != 0 or args.use_kl_loss),
            with_opd_teacher=args.use_opd and args.opd_type == "megatron",
            indep_dp_info=IndepDPInfo.create_trivial(),
        )
        actor.train_dump_utils.save_debug_train_data = lambda _, rollout_id, rollout_data: None
        get_data_iterator = actor.get_data_iterator

        def keeping_data(args, model, rollout_data):
            self.data = rollout_data
            return get_data_iterator(args, model, rollout_data)

        actor.get_data_iterator = keeping_data

    def _sample(self, number, row):
        args = self.args
        tokens = row["prompt_ids"] + row["response_ids"]
        sample = Sample(
            index=number,
            tokens=tokens,
            response_length=len(row["response_ids"]),
            loss_mask=row["loss_mask"],
            reward=row["reward"] - 0.5,
            rollout_log_probs=row.get("logprobs"),
            metadata={"source_name": row.get("source")},
        )
        if args.use_opd and args.opd_type != "megatron":
            sample.teacher_log_probs = [-4.0] * sample.response_length
        if args.use_rollout_routing_replay:
            draws = torch.Generator().manual_seed(number)
            scores = torch.rand(len(tokens) - 1, args.num_layers, args.num_experts, generator=draws)
            sample.rollout_routed_experts = scores.topk(args.moe_router_topk).indices.int().numpy()
        return sample

    def split(self, rows, *, scheduled=True):
        """Return each replica's batch, as the rollout manager does. Unless `scheduled`, it has no micro-batches."""
        path = self.args.custom_convert_samples_to_train_data_path
        samples = [self._sample(number, row) for number, row in enumerate(rows)]
        data = train_data_conversion.convert_samples_to_train_data(
            self.args, samples, {}, path and load_function(path), None
        )
        config = self.actor.train_parallel_config
        return train_data_conversion.split_train_data_by_dp(
            self.args, data, config if scheduled else {"dp_size": config["dp_size"]}
        )

    def train(self, number, rows):
        """With `offload_train`, the actor then destroys its process groups, and rebuilds them for the next batch."""
        self.actor.train(number, self.split(rows))
        if self.args.offload_train:
            self.actor.sleep()
