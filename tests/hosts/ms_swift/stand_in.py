"""A stand-in for ms-swift 4.6.0's trainers, on a real Megatron model. It makes the calls that the adapter wraps.

Its functions look each other up in their modules, as the host's do. Each sequence is a row, and there is no pipeline.
"""

import contextlib
import dataclasses
import functools
import importlib.machinery
import sys
import types

import torch

from megatron_kl.hosts.ms_swift import ADAPTER
from megatron_kl.hosts.ms_swift.job import TRAINERS

DEFAULTS = {
    "rlhf_type": None, "task_type": "causal_lm", "use_ray": False, "skip_megatron_init": False, "tuner_type": "full",
    "use_megatron_fsdp": False, "context_parallel_size": 1, "cp_partition_mode": "zigzag", "padding_free": False,
    "beta": 0.04, "top_p": 1.0, "top_k": -1, "repetition_penalty": 1.0, "kl_in_reward": False, "loss_type": "grpo",
    "scale_rewards": "group", "overlong_filter": False, "mcore_model": None, "model": None, "iteration": 0,
    "structured_outputs_regex": None, "ref_model": None, "mcore_ref_model": None,
}  # fmt: skip


def host(name):
    return sys.modules[f"{TRAINERS}.{name}"]


class RLHFMegatronArgumentsMixin(types.SimpleNamespace):
    def __post_init__(self):
        pass


class MegatronSftArguments(RLHFMegatronArgumentsMixin):
    def __init__(self, **changes):
        super().__init__(**DEFAULTS | changes)
        self.__post_init__()


class SwiftSft:
    def run(self):
        pass


class BaseMegatronTrainer:
    """It trains on the loop's rows, and leaves the gradient in place of an optimizer's step."""

    ref_models = teacher_models = gkd_logits_topk = rollout_importance_sampling_mode = None
    disable_rollout_importance_sampling = False
    temperature = 0.8
    sft_alpha = 0.3
    steps_per_generation = 1
    load_teacher_model_context = contextlib.nullcontext

    def __init__(self, args, loop, **models):
        vars(self).update(models, args=args, loop=loop, beta=args.beta)
        self.state = types.SimpleNamespace(iteration=args.iteration)
        self.wrapped_models = loop.model
        self.unwrapped_models = loop.chunks.policies

    def prepared(self, micro_batches):
        return micro_batches

    def train_step(self):
        arguments = self.loop.arguments(fields=("loss_mask", "logprobs"))
        micro_batches = list(arguments["data_iterator"][0])
        for data in micro_batches:
            data["labels"] = data["labels"].masked_fill(data.pop("loss_mask") == 0, -100)
        arguments |= {"forward_step_func": self.forward_step, "data_iterator": iter(self.prepared(micro_batches))}
        return host("base").get_forward_backward_func()(model=self.wrapped_models, **arguments), 1.0, True


def _inputs(data):
    return {name: data[name] for name in ("input_ids", "position_ids", "attention_mask")}


class MegatronTrainer(BaseMegatronTrainer):
    def forward_step(self, data_iterator, model):
        data = next(data_iterator)
        mask = data["labels"] != -100
        return model(**_inputs(data), labels=data["labels"]), lambda losses: ((losses * mask).sum(), mask.sum(), {})


@dataclasses.dataclass
class TeacherOutput:
    full_logits: object
    labels: torch.Tensor
    is_topk_mode = False


class MegatronGKDTrainer(BaseMegatronTrainer):
    def prepared(self, micro_batches):
        self._compute_teacher_logits_local(micro_batches)
        return micro_batches

    def _compute_teacher_logits_local(self, encoded_batches):
        for data in encoded_batches:
            with torch.no_grad():
                logits = host("gkd_trainer").forward_step_helper(self.teacher_models[0], _inputs(data))
            data["teacher_output"] = TeacherOutput(full_logits=logits, labels=data["labels"])

    def forward_step(self, data_iterator, model):
        data = next(data_iterator)
        given = {"labels": data["labels"], "teacher_output": data["teacher_output"], "data_source": "dataset"}
        return model(**_inputs(data)), functools.partial(self.loss_func, **given)

    def loss_func(self, output_tensor, *, labels, teacher_output, data_source):
        total, count = host("gkd_trainer").gkd_loss(output_tensor)
        losses = self.unwrapped_models[0].compute_language_model_loss(labels, output_tensor.transpose(0, 1))
        return total + self.sft_alpha * (losses * (labels != -100)).sum(), count, {}


class MegatronGRPOTrainer(BaseMegatronTrainer):
    """Its advantages are 0, so the loss is the KL alone."""

    def prepared(self, micro_batches):
        return self._generate_and_score_completions(micro_batches)

    def _generate_and_score_completions(self, inputs):
        return [self._maybe_compute_logps(data) for data in inputs]

    def null_ref_context(self):
        return contextlib.nullcontext(self.ref_models)

    def compute_per_token_logps(self, model, data_iterator, temperature):
        return host("utils").compute_per_token_logps_fn(model, next(data_iterator), temperature)

    def _maybe_compute_logps(self, batch):
        assert self.beta == 0  # the adapter runs the reference itself
        old, _ = self.compute_per_token_logps(self.unwrapped_models[0], iter([batch]), self.temperature)
        assert not old.requires_grad
        batch["grpo_batch"] = types.SimpleNamespace(
            completion_mask=batch["labels"] != -100,
            old_per_token_logps=old,
            ref_per_token_logps=None,
            rollout_per_token_logps=batch["logprobs"],
        )
        return batch

    def forward_step(self, data_iterator, model):
        data = next(data_iterator)
        return _logprobs(model(**_inputs(data)), data, self.temperature), functools.partial(self.loss_func, data=data)

    def loss_func(self, output_tensor, data):
        record = data["grpo_batch"]
        log_ratio = record.ref_per_token_logps - output_tensor
        losses = self.beta * (log_ratio.exp() - log_ratio - 1)
        return (losses * record.completion_mask).sum(), record.completion_mask.sum(), {}

    def _compute_kl_from_batches(self, mini_batch_data):
        raise NotImplementedError


def _logprobs(logits, data, temperature):
    if temperature != 1:
        logits.div_(temperature)
    return host("vocab_parallel_utils").compute_logps_and_entropy_from_logits(logits, data["labels"])[0]


def compute_per_token_logps_fn(model, data, temperature, no_grad=True):
    with torch.no_grad():
        logits = model(**_inputs(data))
    return _logprobs(logits, data, temperature), None


def install():
    """Make the host's modules. What the adapter only replaces, or never calls here, is just a signature."""
    from megatron.core.pipeline_parallel import get_forward_backward_func

    contents = globals() | {
        "get_forward_backward_func": get_forward_backward_func,
        "forward_step_helper": lambda model, inputs: model(**inputs),
        "save_mcore_checkpoint": lambda output_dir: None,
        "gkd_loss": lambda student_logits, gather_fn: None,
        "compute_logps_and_entropy_from_logits": lambda logits, labels, compute_entropy=False: None,
        "compute_advantages": lambda beta, kl_values: None,
        "reconstruct_tensor_cp": lambda cp_size, num_samples, cp_partition_mode: None,
        "pad_logps_back_to_batch": lambda logits_to_keep, seq_lengths, pad_value: None,
    }
    for name in ("swift", "swift.megatron", *(point.module for point in ADAPTER.patch_points)):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__spec__ = importlib.machinery.ModuleSpec(name, loader=None)
    sys.modules["swift"].__version__ = "4.6.0"
    for point in ADAPTER.patch_points:
        name = point.name.split(".")[0]
        setattr(sys.modules[point.module], name, contents[name])
