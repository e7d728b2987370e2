"""Megatron Bridge's own recipes for Qwen3, on a tiny model, over Transformer Engine's stand-ins."""

import functools
import json
import os
import random
import sys

import torch

from tests.hosts import float64_divergence, support
from tests.support import cuda_libraries

MODEL = "Qwen/Qwen3-0.6B"  # the recipes' name for it, which is a folder here
LENGTH = 32 * support.STRETCH
# These are kernels that have no stand-in.
FUSIONS = """apply_rope_fusion gradient_accumulation_fusion cross_entropy_loss_fusion masked_softmax_fusion
    moe_permute_fusion persist_layer_norm bias_activation_fusion bias_dropout_fusion""".split()  # noqa: SIM905


def _import_bridge(folder):
    os.environ.update(HF_HUB_OFFLINE="1", CUDA_DEVICE_MAX_CONNECTIONS="1")
    cuda_libraries.extensions.import_transformer_engine(cuda_libraries.TRANSFORMER_ENGINE)
    from megatron_kl.app import job

    job.import_megatron()
    sys.path.append(str(folder))
    import megatron.bridge.recipes.qwen.qwen3
    import megatron.bridge.training.finetune
    import megatron.bridge.training.gpt_step  # noqa: F401


def bridge_ranks(folder):
    return cuda_libraries._server(_import_bridge, folder)


def write_inputs(folder, model):
    """Copy `model` to where the recipes look for it, with a tokenizer, and write prompts and completions."""
    import shutil

    import tokenizers
    import transformers

    shutil.copytree(model, folder / MODEL)
    words = {f"w{index}": index for index in range(support.VOCAB)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"bos_token": "w1", "eos_token": "w2", "pad_token": "w0"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder / MODEL)
    rng = random.Random(0)

    def text():
        return " ".join(f"w{rng.randrange(30, 60)}" for _ in range(support.STRETCH * rng.randint(2, 7)))

    (folder / "data").mkdir()
    rows = [json.dumps({"input": text(), "output": text()}) for _ in range(100)]
    (folder / "data" / "training.jsonl").write_text("\n".join(rows) + "\n")


def _config(recipe, changes):
    from megatron.bridge.recipes.qwen import qwen3

    kind, _, scheme = recipe.partition(":")
    config = getattr(qwen3, f"qwen3_600m_{kind}_config")(*filter(None, [scheme]))
    smaller = {
        **{f"model.{name}": False for name in FUSIONS},
        "model.seq_length": LENGTH,
        "dataset.seq_length": LENGTH,
        "dataset.num_workers": 0,
        "dataset.persistent_workers": False,
        "dataset.pin_memory": False,
        "train.train_iters": 3,
        "train.global_batch_size": 2,
        "train.micro_batch_size": 1,
        "train.manual_gc": False,
        "validation.eval_iters": 0,
        "scheduler.lr_warmup_iters": 0,
        "scheduler.lr_decay_iters": 100,
        "optimizer.lr": 1e-2,
        "optimizer.adam_eps": 1e-5,
        "logger.log_interval": 1,
        "logger.tensorboard_dir": None,
        "checkpoint.save": None,
        "checkpoint.load": None,
        "checkpoint.async_save": False,
        "checkpoint.pretrained_checkpoint": MODEL,
    }
    if kind != "pretrain":
        smaller |= {
            "dataset.hf_dataset": None,
            "dataset.hf_validation_proportion": None,
            "dataset.dataset_root": "data",
            "dataset.do_validation": False,
            "dataset.do_test": False,
            "dataset.offline_packing_specs.packed_sequence_size": LENGTH,
            "dataset.offline_packing_specs.num_tokenizer_workers": 1,
        }
    for path, value in (smaller | changes).items():
        *owners, name = path.split(".")
        setattr(functools.reduce(getattr, owners, config), name, value)
    return config


def run(folder, recipe, settings, changes, *, float64=None, on_start=None):
    """Return a row for each step, and this rank's trained weights. With `settings` None, the job is stock's."""
    from megatron.bridge.training import callbacks, finetune, gpt_step, initialize, pretrain

    from megatron_kl.hosts import megatron_bridge

    initialize.compile_helpers = lambda: None  # the wheel has them built, and no Makefile
    os.chdir(folder)
    sys.argv = ["recipe.py"]
    if settings is not None:
        os.environ["MEGATRON_KL"] = f"kl_backend=torch,{settings}"
        megatron_bridge.install()
    if float64 is not None:
        float64_divergence.add_to_the_loss(float64)
    if on_start is not None:
        on_start()
    rows, weights = [], {}

    class Record(callbacks.Callback):
        def on_train_step_end(self, context):
            losses = {name: value.item() for name, value in context.loss_dict.items()}
            tokens = int(context.state._flops_seqlen_sum)
            rows.append({**losses, "grad norm": float(context.grad_norm), "counted tokens": tokens})

        def on_train_end(self, context):
            trained = [item for chunk in context.model for item in chunk.named_parameters() if item[1].requires_grad]
            weights.update({name: torch.tensor(value.tolist()) for name, value in trained})

    start = pretrain.pretrain if recipe == "pretrain" else finetune.finetune
    with support.no_warning_of_ours():
        start(_config(recipe, changes), gpt_step.forward_step, callbacks=[Record()])
    return rows, {name: value.numpy() for name, value in weights.items()}
