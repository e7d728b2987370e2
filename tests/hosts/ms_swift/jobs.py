"""Run ms-swift's own `megatron sft` and `megatron rlhf` on tiny models. Only vLLM has a stand-in of its own here."""

import contextlib
import json
import os
import random
import shlex
import sys
import traceback
import types
import zlib
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from tokenizers import pre_tokenizers

from megatron_kl._support import patched
from tests.support.models import TinyModels, write_jsonl
from tests.support.ranks import ROOT

PLUGIN = ROOT / "megatron_kl/hosts/ms_swift/plugin.py"
VOCAB = 264
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
END = 258
# The flags of ms-swift's examples/megatron/{sft,lora/dense,rlhf/gkd/dense,grpo/dense_colocate}.sh, without those that
# name models, data, sizes, the layout, the learning rate or a logger.
SFT = """sft --save_safetensors true --sequence_parallel true --recompute_granularity full --recompute_method uniform
    --recompute_num_layers 1 --finetune true --cross_entropy_loss_fusion true --no_save_optim true
    --no_save_rng true"""
LORA = "--tuner_type lora --lora_rank 8 --lora_alpha 32 --target_modules all-linear --merge_lora false"
GKD = """rlhf --rlhf_type gkd --lmbda 1 --beta 1 --max_completion_length 8192 --use_vllm true
    --vllm_mode colocate --sleep_level 1 --offload_teacher_model true --recompute_granularity selective --finetune
    --no_save_optim --no_save_rng --temperature 1.0 --padding_free true --sequence_parallel true"""
GRPO = """rlhf --rlhf_type grpo --save_safetensors true --use_vllm true --vllm_mode colocate
    --max_completion_length 2048 --tuner_type full --beta 0.001 --importance_sampling_level token --epsilon 0.2
    --epsilon_high 0.2 --dynamic_sample false --overlong_filter true --loss_type grpo --sleep_level 2
    --offload_model true --offload_bridge false --offload_optimizer true --recompute_granularity selective --finetune
    --no_save_optim --no_save_rng --temperature 1.0 --padding_free true --log_completions true
    --num_generations 2 --reward_funcs first_token"""
RESUMABLE = "--no_save_optim false --no_save_rng false"
# With so large an epsilon, Adam's step follows the gradient's size, and so the weights show any error in it.
ADAM = {"lr": 0.1, "eps": 1.0, "betas": (0.9, 0.95), "weight_decay": 0}
_SMALL = """--model_type qwen3 --teacher_model_type qwen3 --template chatml --check_model false
    --add_version false --torch_dtype float32 --fp16 false --bf16 false --max_length 64
    --attention_backend auto --micro_batch_size 2 --global_batch_size 4 --train_iters 2 --logging_steps 1
    --lr 0.1 --adam_eps 1 --weight_decay 0 --clip_grad 0 --lr_decay_style constant --dataloader_num_workers 0
    --dataloader_pin_memory false --load_from_cache_file false --masked_softmax_fusion false"""


class Files:
    """This folder has tiny Qwen3 models with a tokenizer of bytes, and data sets."""

    def __init__(self, root):
        self.root = root
        self._models = TinyModels(root)
        rng = random.Random(0)

        def text():
            return "".join(rng.choices("abcdefgh", k=rng.randint(2, 9)))

        turns = [[{"role": role, "content": text()} for role in ("user", "assistant")] for _ in range(24)]
        self.chats = write_jsonl(root / "chats.jsonl", [{"messages": each} for each in turns])
        with_hints = [{"messages": each, "teacher_prompt": text() + each[0]["content"]} for each in turns]
        self.hinted = write_jsonl(root / "hinted.jsonl", with_hints)

    def model(self, kind="qwen3", **changes):
        folder = self._models(kind, **{"num_hidden_layers": 2, "vocab_size": VOCAB, **changes})
        tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *SPECIAL]
        vocabulary = {token: index for index, token in enumerate(tokens)}
        transformers.Qwen2Tokenizer(vocabulary, [], extra_special_tokens=SPECIAL).save_pretrained(folder)
        return folder


class Engine:
    """It stands for vLLM. An answer and its logprobs follow from the prompt and its place in the batch."""

    lengths = (2, 7)

    def __init__(self, trainer):
        self.engine = mock.Mock()
        self.inner_model_executor = types.SimpleNamespace(is_sleeping=False)
        self._trainer = trainer

    def infer(self, infer_requests, **_):
        first = dist.get_rank() * len(infer_requests)
        return [self._answer(request, first + index) for index, request in enumerate(infer_requests)]

    def _answer(self, request, place):
        from swift.infer_engine import protocol

        rng = random.Random(zlib.crc32(request.messages[-1]["content"].encode()) + place)
        ids = [*(rng.randrange(64, 90) for _ in range(rng.randint(*self.lengths))), END]
        choice = protocol.ChatCompletionResponseChoice(
            index=0,
            message=protocol.ChatMessage("assistant", self._trainer.template.tokenizer.decode(ids[:-1])),
            finish_reason="length" if place == 3 else "stop",
            logprobs={"content": [{"logprob": rng.uniform(-6.5, -5)} for _ in ids]},
            token_ids=ids,
        )
        return protocol.RolloutOutput(response=protocol.ChatCompletionResponse("tiny", [choice], usage=None))


def _served_top_k(trainer, handle, topk, teacher_client):
    """It stands for a teacher's server. Its answers are so short that they leave some tokens out."""
    rng = random.Random(0)
    logprobs = [[rng.uniform(-5, -2) for _ in range(topk)] for _ in range(27)]
    return [(logprobs, [rng.sample(range(VOCAB), topk) for _ in logprobs]) for _ in handle["flat_global"]]


@contextlib.contextmanager
def _without_vllm():
    from swift.megatron.trainers import rollout_mixin
    from swift.rewards import ORM, orms

    class FirstToken(ORM):
        def __call__(self, completions, **_):
            return [ord(text[0]) / 10 + len(text) for text in completions]

    orms["first_token"] = FirstToken
    with (
        patched(rollout_mixin, is_vllm_available=lambda: True, check_vllm_version_ge=lambda _: True),
        patched(rollout_mixin, vllm_sleep=mock.Mock(), sleep_vllm_engine=mock.Mock(), VLLMInferClient=mock.Mock()),
        patched(rollout_mixin.MegatronRolloutMixin, _infer_teacher_requests=_served_top_k),
        patched(rollout_mixin.MegatronRolloutMixin, _prepare_vllm_engine=lambda trainer: Engine(trainer)),
        patched(rollout_mixin.MegatronRolloutMixin, _move_model_to_vllm=lambda trainer: None),
    ):
        yield


@contextlib.contextmanager
def _recording(batches):
    """Note each micro-batch that is trained on, before the host splits it over the ranks."""
    from swift.megatron.trainers import base, rollout_mixin

    def noting(replace):
        def replace_data_iterator(trainer, iterator):
            iterator = replace(trainer, iterator)
            if isinstance(iterator, list) or not trainer.unwrapped_models[0].training:
                return iterator
            step = [next(iterator) for _ in range(trainer.args.num_microbatches)]
            batches.append([_described(data) for data in step])
            return iter(step)

        return replace_data_iterator

    with contextlib.ExitStack() as stack:
        for owner in (base.BaseMegatronTrainer, rollout_mixin.MegatronRolloutMixin):
            stack.enter_context(patched(owner, _replace_data_iterator=noting(owner._replace_data_iterator)))
        yield


def _described(data):
    found = {name: data.get(name) for name in ("input_ids", "labels", "position_ids", "loss_scale")}
    found = {name: None if value is None else value.tolist() for name, value in found.items()}
    if "teacher_model_inputs" in data:
        found["teacher"] = _described(data["teacher_model_inputs"])
    if record := data.get("grpo_batch"):
        rows = list(zip(record.advantages, record.rollout_per_token_logps, record.completion_mask, strict=True))
        found["advantages"] = [advantages[mask].tolist() for advantages, _, mask in rows]
        found["sampler"] = [logprobs[mask].tolist() for _, logprobs, mask in rows]
        found["truncated"] = record.truncated_mask.tolist()
        found["has_reference"] = record.ref_per_token_logps is not None
    return found


def _in_this_process(method):
    return lambda *args, **options: method(*args, **options | {"num_proc": None})


def run(command, settings, *, output):
    """Run `megatron COMMAND` on this rank, with `settings` in MEGATRON_KL, or with None without the plugin."""
    import datasets
    from megatron.core import parallel_state
    from swift import megatron
    from swift.megatron.pipelines.train import sft
    from swift.megatron.utils import megatron_lm_utils as saving

    from megatron_kl import _support
    from megatron_kl.hosts import ms_swift

    name, *flags = shlex.split(command)
    words = [*_SMALL.split(), "--output_dir", str(output), *flags]
    if settings is not None:
        words += ["--external_plugins", str(PLUGIN)]
    batches = []
    _support._warned.clear()
    with (
        mock.patch.dict(os.environ, MEGATRON_KL=settings or ""),
        patched(sft, plot_images=mock.Mock()),
        patched(dist, destroy_process_group=mock.Mock()),  # the next job uses it
        patched(datasets.Dataset, map=_in_this_process(datasets.Dataset.map)),
        # Megatron loads an fp32 model's optimizer into parameters that require a gradient.
        patched(saving, _load_optimizer_state_dict=torch.no_grad()(saving._load_optimizer_state_dict)),
        _without_vllm(),
        _recording(batches),
    ):
        try:
            getattr(megatron, f"megatron_{name}_main")(words)
        finally:
            ms_swift.ADAPTER.uninstall()
            parallel_state.destroy_model_parallel()
            for module in [module for module in sys.modules if module.startswith("_swift_external_")]:
                del sys.modules[module]
    dist.barrier()
    return {"batches": batches, "warnings": " ".join(_support._warned)}


def run_all(jobs):
    """Run each (command, settings, output). One that is refused gives its message."""
    results = []
    for command, settings, output in jobs:
        try:
            results.append(run(command, settings, output=output))
        except ValueError as error:
            results.append({"refusal": str(error), "traceback": traceback.format_exc()})
    return results


def logged(output):
    """Return the rows of training that ms-swift has logged, and those of evaluation."""
    rows = [json.loads(line) for line in (Path(output) / "logging.jsonl").read_text().splitlines()]
    return [row for row in rows if "grad_norm" in row], [row for row in rows if "eval_loss" in row]
