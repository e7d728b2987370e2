"""What the GPU command runs, most important first."""

from typing import Any, NamedTuple

SECONDS = 465  # for everything
PEER_SECONDS = 60  # for a peer's first run, in which it compiles
# Both what a bare machine needs, and all that a rehearsal has, with their dependencies.
NEEDED = ("torch", "triton", "transformers", "megatron-core", "jinja2", "psutil", "setuptools", "pytest", "hypothesis")
# These work without their dependencies.
PEERS = ("liger-kernel", "trl", "verl")

_LOGITS = {"tokens": 8192, "vocab": 131072}
_HEAD = {"op": "hidden", "tokens": 16384, "vocab": 151936, "hidden": 4096}
_DISTIL = {"tokens": 8192, "vocab": 151936, "entropy": False, "backend": "triton"}
_STEP = {"op": "step", "tokens": 4096, "vocab": 32768, "hidden": 2048, "layers": 6, "rounds": 3}
_NO_PEERS = {"only": "^$"}


class Job(NamedTuple):
    name: str
    seconds: float = 60  # for a stretch in which no peer runs
    bench: dict[str, Any] | None = None  # the options of `megatron-kl bench`
    alone: bool = False  # whether it needs a process of its own


JOBS = (
    Job("logits-alone", bench={**_LOGITS, **_NO_PEERS, "passes": "both"}),
    Job("hidden-alone", bench={**_HEAD, "only": "GEMM"}),
    Job("hidden-masked", bench={**_HEAD, "masked": 0.5, "only": "GEMM"}),
    Job("shard", bench={"tokens": 4096, "vocab": 18992, **_NO_PEERS, "cuda_graph": True, "rounds": 20}),
    Job("logits", bench=_LOGITS),
    Job("hidden", bench={**_HEAD, "only": "verl fused|Liger|TRL|Cut"}),
    Job("hidden-jsd", bench={**_DISTIL, **_HEAD, "tokens": 8192, "estimator": "jsd", "only": "Liger fused|TRL"}),
    Job("step", seconds=90, bench=_STEP),
    Job("tests", seconds=150, alone=True),
    Job("training", seconds=90),
    Job("top-k-teacher", bench={**_DISTIL, "estimator": "forward", "ref_top_k": 64, "rest": "truncate", "top_k": 64}),
    Job("forward-kl", bench={**_DISTIL, "estimator": "forward", "only": "kl_div$"}),
    Job("jsd", bench={**_DISTIL, "estimator": "jsd"}),
    Job("keep-sets", bench={**_DISTIL, "keep_size": 16}),
    Job("hidden-keep-sets", bench={**_DISTIL, **_HEAD, **_NO_PEERS, "keep_size": 16}),
    Job("logits-1024", bench={"tokens": 1024, "vocab": 151936, "dtypes": "bf16,fp32", "only": "Megatron CE"}),
    Job("tiling", seconds=90),
)
BY_NAME = {job.name: job for job in JOBS}
