"""Scale a slime recipe's own flags down to a tiny model on at most two ranks."""

import re
from pathlib import Path
from typing import NamedTuple

from recipes.outcome import NotRunnableError
from tests.hosts.support import ON_A_CPU

FOLDERS = ("scripts", "examples", "slime_plugins")
_SPLITS = ("context-parallel-size", "tensor-model-parallel-size", "pipeline-model-parallel-size")
# Flags of the rollout, the cluster, the logs and the files, which the trainer's step doesn't read.
_OF_OTHER_PARTS = re.compile(
    r"sglang|eval|wandb|use-wandb|use-tensorboard|router-|prefill|colocate|update-weight|save|load|num-epoch|log-passrate"
    r"|rollout-(?!temperature|top-)|prompt-data|.*-key|multimodal-keys|rm-|custom-(rm|generate|reward)|apply-chat"
    r"|dynamic-sampling|over-sampling|n-samples-per-eval|num-steps-per-rollout|model-name|lr-|min-lr|loss-mask-type"
)
# Flags that choose CUDA kernels, or layers that only Transformer Engine has. The model gets plain attention instead.
_OF_A_GPU = re.compile(
    r"fp8|bf16|optimizer-cpu|overlap-cpu|use-precision|moe-(enable-deepep|grouped-gemm|permute-fusion)|deterministic"
    r"|attention-backend|multi-latent|(q|kv)-lora|qk-.*-dim|v-head-dim|mscale|rotary-scaling|post-.*-layernorm"
    r"|attention-output-gate|use-gated-attention|apply-layernorm-1p|allgather-cp|enable-experimental"
)
_OF_THE_SIZE = re.compile(r"decoder-(first|last)|moe-router-(num-groups|group-topk)|moe-layer-freq|expert-.*-size")
_SIZES = """--num-layers 2 --hidden-size 32 --ffn-hidden-size 48 --num-attention-heads 4 --num-query-groups 2
    --kv-channels 16 --vocab-size 128 --make-vocab-size-divisible-by 32 --seq-length 64 --max-position-embeddings 64
    --init-method-std 0.1 --spec recipes.slime_job layer_spec --debug-train-only --actor-num-nodes 1 --num-rollout 9
    --rollout-batch-size 2 --n-samples-per-prompt 2 --global-batch-size 2 --max-tokens-per-gpu 40 --micro-batch-size 1
    --data-pad-size-multiplier 4 --lr 3e-3 --lr-decay-style constant --adam-eps 1e-3 --cp-comm-type all_gather
    --position-embedding-type rope --normalization RMSNorm"""
_EXPERTS = "--num-experts 4 --moe-router-topk 2 --moe-ffn-hidden-size 16 --moe-token-dispatcher-type alltoall"


class Job(NamedTuple):
    words: list[str]
    ranks: int


def is_recipe(script: Path) -> bool:
    return bool(re.search(r"train(_async)?\.py", script.read_text()))


def _flags(words: list[str]) -> dict[str, list[str]]:
    flags: dict[str, list[str]] = {}
    values: list[str] = []
    for word in words:
        if word.startswith("--"):
            values = flags[word[2:]] = []
        else:
            values.append(word)
    return flags


def job_of(script: Path, words: list[str], tiny) -> Job:
    start = max(index for index, word in enumerate(words) if re.search(r"train(_async)?\.py$", word))
    own = _flags(words[start + 1 :])
    if own.get("train-backend", ["megatron"]) != ["megatron"]:
        raise NotRunnableError(f"it uses the back end {own['train-backend'][0]}")
    dropped = (_OF_OTHER_PARTS, _OF_A_GPU, _OF_THE_SIZE)
    flags = {name: values for name, values in own.items() if not any(kind.match(name) for kind in dropped)}
    flags |= _flags([*_SIZES.split(), *ON_A_CPU, *(_EXPERTS.split() if "num-experts" in own else [])])
    if "moe-shared-expert-intermediate-size" in own:
        flags["moe-shared-expert-intermediate-size"] = ["16"]
    split = next((name for name in _SPLITS if int(own.get(name, ["1"])[0]) > 1), None)
    flags |= {name: ["2" if name == split else "1"] for name in _SPLITS}
    ranks = 2 if split else 1
    flags |= {name: [str(ranks)] for name in ("actor-num-gpus-per-node", "num-gpus-per-node")}
    folder = str(tiny("qwen3", vocab_size=128, num_hidden_layers=2))
    flags |= {name: [folder] for name in ("hf-checkpoint", "ref-load", "load")}
    if "opd-teacher-load" in own:
        flags["opd-teacher-load"] = [folder]
    return Job([word for name, values in sorted(flags.items()) for word in (f"--{name}", *values)], ranks)


def key_of(job: Job) -> str:
    """Return a key that is equal for jobs that would run alike."""
    return repr(job)
