"""Declare the options of `bench`."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any, Literal

from megatron_kl._support import check_choice, check_integer
from megatron_kl.flags import flag
from megatron_kl.settings import RestWithoutSamples, option

BENCH_SIZES = ("tokens", "vocab", "hidden")
_OP_DEFAULTS = {"tokens": 1024, "vocab": 151936, "hidden": 4096, "dtypes": "bf16", "estimator": "k3"}
_STEP_DEFAULTS = {"tokens": 128, "vocab": 4096, "hidden": 256, "layers": 2, "estimator": "k3+"}
_ONLY_FOR_OPS = ("passes", "only", "cuda_graph", "jsd_beta", "ref_top_k", "rest", "keep_size", "top_k", "entropy")
_NAMES_A_FUNCTION = re.compile(r"\.py(:|$)|/|:\w+$")
STEP_HEAD_SIZE = 64


def _by_op(name: str, text: str) -> Any:
    """Return a field whose default depends on --op."""
    return option(None, f"{text}; by default {_OP_DEFAULTS[name]}, and {_STEP_DEFAULTS[name]} for --op step")


def _check_distinct(name: str, values: Sequence[object]) -> None:
    for value in values:
        if values.count(value) > 1:
            raise ValueError(f"{flag(name)} lists {value} twice")


@dataclasses.dataclass(frozen=True, kw_only=True)
class BenchOptions:
    op: Literal["logits", "hidden", "step"] = option(
        "logits", "time score_logits, the heads on hidden states, or a model's whole step with and without the KL"
    )
    tokens: int | tuple[int, ...] = _by_op(
        "tokens", "rows, or a micro-batch's tokens; a list such as 256,1024,4096 gives a sweep"
    )
    vocab: int | tuple[int, ...] = _by_op("vocab", "the whole vocabulary, or a list; an op's ranks each hold a shard")
    hidden: int | tuple[int, ...] = _by_op("hidden", "the hidden size, or a list, for a head or a model")
    layers: int | None = option(None, f"the model's layers, for --op step; by default {_STEP_DEFAULTS['layers']}")
    dtypes: str | None = option(
        None, "any of bf16, fp16 and fp32, with commas between; by default bf16, but fp32 for --op step on a CPU"
    )
    passes: Literal["train", "forward", "both"] = option("train", "train is forward and backward")
    masked: float = option(0.0, "the share of rows that are masked")
    only: list[str] | None = option(
        None, "a regular expression for the peers to run, or your own contender as file.py:function; one flag for each"
    )
    rounds: int = option(5, "timed rounds, after one to warm up")
    cuda_graph: bool = option(False, "also replay score_logits as a CUDA graph")
    output: str | None = option(None, "write OUTPUT.json and OUTPUT.png")
    estimator: str = _by_op("estimator", "a sampled estimator's name, or full, forward or jsd for an exact divergence")
    backend: str = option("auto", "our ops' back end, or several with commas between; the first is the baseline")
    jsd_beta: float | None = option(None, "the reference's weight in --estimator jsd; by default 0.5")
    ref_top_k: int | None = option(None, "give full, forward or jsd only the reference's top K logprobs")
    rest: RestWithoutSamples | None = option(None, "what becomes of the tokens outside --ref-top-k; by default tail")
    keep_size: int | None = option(None, "score each token over a keep set, drawn with this mean size, at most V")
    top_k: int | None = option(None, "add a row of ours that also finds the policy's top K")
    entropy: bool = option(True, "run the rows that compute the entropy too")

    def __post_init__(self) -> None:
        if isinstance(self.only, str):
            object.__setattr__(self, "only", [self.only])
        for name, default in (_STEP_DEFAULTS if self.op == "step" else _OP_DEFAULTS).items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, default)

    def sizes(self, name: str) -> tuple[int, ...]:
        """Return the one or more values of tokens, vocab or hidden."""
        value = getattr(self, name)
        return tuple(value) if isinstance(value, tuple | list) else (value,)

    @property
    def dtype_names(self) -> list[str]:
        return [] if self.dtypes is None else self.dtypes.split(",")

    @property
    def backends(self) -> list[str]:
        return [name.strip() for name in self.backend.split(",")]

    @property
    def functions(self) -> list[str]:
        """Return the user's own contenders."""
        return [entry for entry in self.only or [] if _NAMES_A_FUNCTION.search(entry)]

    @property
    def _patterns(self) -> list[str]:
        return [entry for entry in self.only or [""] if entry not in self.functions]

    def wants_peer(self, name: str) -> bool:
        return any(re.search(pattern, name) for pattern in self._patterns)

    def check(self) -> None:
        """The names of the estimator and the back ends are left to the ops, which need torch."""
        for name in BENCH_SIZES:
            if not self.sizes(name):
                raise ValueError(f"{flag(name)} needs at least one size")
            for size in self.sizes(name):
                check_integer(flag(name), size)
            _check_distinct(name, self.sizes(name))
        if self.op == "step":
            self._check_step()
        elif self.layers is not None:
            raise ValueError("--layers needs --op step")
        if self.op == "logits" and len(self.sizes("hidden")) > 1:
            raise ValueError("a sweep over --hidden needs --op hidden")
        check_integer("--rounds", self.rounds)
        smallest_vocab = min(self.sizes("vocab"))
        for name in ("ref_top_k", "keep_size", "top_k"):
            size = getattr(self, name)
            if size is not None and check_integer(flag(name), size) >= smallest_vocab:
                raise ValueError(f"{flag(name)} must be less than --vocab {smallest_vocab}, got {size}")
        if self.rest is not None and self.ref_top_k is None:
            raise ValueError("--rest needs --ref-top-k")
        for name in self.dtype_names:
            check_choice("--dtypes", name, ("bf16", "fp16", "fp32"))
        if "" in self.backends:
            raise ValueError(f"--backend needs a name, or several with commas between, got {self.backend!r}")
        _check_distinct("backend", self.backends)
        if not 0 <= self.masked < 1:
            raise ValueError(f"--masked must be at least 0 and below 1, got {self.masked}")
        _check_distinct("only", self.functions)
        try:
            for pattern in self._patterns:
                re.compile(pattern)
        except re.error as error:
            raise ValueError(f"--only is no regular expression: {error}") from None

    def _check_step(self) -> None:
        for name in _ONLY_FOR_OPS:
            if getattr(self, name) != getattr(BenchOptions, name):
                raise ValueError(f"{flag(name)} has no effect with --op step")
        lists = {
            **{name: self.sizes(name) for name in BENCH_SIZES},
            "dtypes": self.dtype_names,
            "backend": self.backends,
        }
        for name, values in lists.items():
            if len(values) > 1:
                raise ValueError(f"--op step has no sweeps, so {flag(name)} takes one value")
        check_integer("--layers", self.layers)
        (hidden,) = self.sizes("hidden")
        if hidden % STEP_HEAD_SIZE:
            raise ValueError(f"--op step needs a --hidden that is a multiple of {STEP_HEAD_SIZE}, got {hidden}")
