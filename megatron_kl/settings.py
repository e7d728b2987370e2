"""Every KL setting is declared once, here. The field `kl_coef` is a keyword, the flag --kl-coef and a YAML key.

This module imports no torch, so that --help answers at once. Whatever uses a setting checks it.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

SCHEDULE_SETTINGS = ("kl_penalty_step_lag", "kl_ref_step", "kl_ref_reset_interval", "kl_ref_ema_decay")

Unit = Literal["token", "sequence_mean", "sequence_sum"]
BackendName = Literal["auto", "triton", "native", "torch"]
RestWithoutSamples = Literal["tail", "renormalize", "truncate"]
Rest = Literal[RestWithoutSamples, "sampled"]
Placement = Literal["loss", "reward", "advantage"]
RewardLevel = Literal["token", "sequence"]
PlainLoss = Literal["cross-entropy", "zero"]
Source = Literal["learner", "sampler"]
Correction = Literal["token-truncate", "token-mask", "sequence-truncate", "sequence-mask"]
Aggregation = Literal["token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"]


def option(default: Any, text: str) -> Any:
    """Return a dataclass field with the help text of its flag."""
    return dataclasses.field(default=default, metadata={"help": text})


@dataclasses.dataclass(frozen=True, kw_only=True)
class KLSettings:
    """KLSettings hold the coefficient, the estimator, the reference and the head: what every host offers."""

    kl_coef: float = option(0.04, "the KL coefficient, or its starting value")
    kl_target: float | None = option(None, "adapt the coefficient, so that the mean KL reaches this")
    kl_horizon: float | None = option(None, "use Ziegler's rule with this horizon in sequences, and not PI control")
    kl_unit: Unit = option("token", "how the mean KL is taken")
    kl_min_coef: float | None = option(None, "the adaptive coefficient's floor; by default its start / 1000")
    kl_max_coef: float | None = option(None, "the adaptive coefficient's ceiling; by default its start * 1000")
    kl_estimator: str | None = option(
        None,
        "k1, k2, k3, low_var_kl, abs or a registered name, each with an optional +; or full (also called reverse), "
        "forward or jsd. In the loss the default is k3+ with the sampler's logprobs, and full without. Elsewhere it is "
        "k1, and in an RL host the host's own",
    )
    kl_jsd_beta: float = option(0.5, "the reference's share of jsd's mixture; 0 is forward and 1 is full")
    kl_rest: Rest = option("tail", "what becomes of the tokens outside a top-k reference")
    kl_fraction: float = option(1.0, "the share of each optimizer step's data that the reference scores")
    kl_penalty_step_lag: int | None = option(None, "the reference is the policy of this many steps ago")
    kl_ref_step: int | None = option(None, "the reference is the policy of this step, and step 0's until then")
    kl_ref_reset_interval: int | None = option(None, "reset the reference to the policy every so many steps")
    kl_ref_ema_decay: float | None = option(None, "the reference is a moving average of the policy, with this decay")
    kl_snapshot_dir: str | None = option(None, "keep the reference's snapshots in files here, not in host memory")
    kl_fused_head: bool = option(True, "score from hidden states, so that masked tokens skip the head")
    kl_recompute_logits: bool = option(False, "hold one chunk of logits at a time, for a fourth GEMM")
    kl_fp32_logits: bool = option(False, "keep the head's fp32 result, rather than round it to the weights' dtype")
    kl_backend: BackendName = option("auto", "the kernels; auto takes Triton on a GPU and the native ones on a CPU")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RegularizerSettings(KLSettings):
    """RegularizerSettings hold what `KLRegularizer` adds for a loop whose loss it has a hand in."""

    kl_placement: Placement = option("loss", "where the KL acts")
    kl_reward_level: RewardLevel = option(
        "token", "in the reward: each token's KL to the end of its sequence, or the whole sequence's"
    )
    kl_source: Source = option("learner", "whose logprobs a reward or advantage penalty uses")
    kl_off_policy_ratio: bool = option(True, "weight the KL in the loss by the ratio to the old logprobs")
    kl_log_always: bool = option(False, "measure the KL even with coefficient 0")
    kl_log_initial: bool = option(False, "also measure k3 to step 0, for one more pass and snapshot")
    recompute_old_logprobs: bool = option(False, "old logprobs come from the step's starting weights, not the sampler")
    importance_sampling: Correction | None = option(
        None, "correct for the sampler's mismatch; needs recomputed old logprobs"
    )
    importance_threshold: float = option(2.0, "the largest importance weight")
    aggregation: Aggregation = option("token-mean", "how per-token losses become one")
    norm_length: float | None = option(None, "the constant that seq-mean-token-sum-norm divides by")
    temperature: float = option(1.0, "the temperature at which tokens are sampled and scored")

    @property
    def uses_kl(self) -> bool:
        """Say whether a reference is kept."""
        return self.kl_coef != 0 or self.kl_log_always or self.kl_log_initial


@dataclasses.dataclass(frozen=True, kw_only=True)
class HostSettings(KLSettings):
    """HostSettings are for the adapters. What isn't set stays as the host has it."""

    kl_coef: float | None = option(None, "the KL coefficient, or its starting value; by default the host's own")  # type: ignore[assignment]
    kl_vocab_size: int | None = option(None, "the true vocabulary size, to keep padding out of the softmax")
    kl_ref_checkpoint: str | None = option(None, "for pre-training and SFT: the reference is this checkpoint folder")
    kl_plain_loss: bool = option(
        False, "for pre-training and SFT: the script's loss is the plain cross-entropy, so take it inside the head"
    )
    kl_domains: str | None = option(None, "for verl and slime: a YAML file of domains, each with its own KL")
    kl_off_policy_ratio: bool | None = option(
        None, "for RL: weight kl_estimator in the loss by the policy's ratio to the sampler; on unless set to false"
    )


def describe_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """Return what differs among the names that both have, or an empty string."""
    return "; ".join(
        f"{name} was {before[name]}, is {now[name]}" for name in now if before.get(name, now[name]) != now[name]
    )


def values_of(settings: object, kind: type) -> dict[str, Any]:
    """Return the attributes of `settings` that are fields of the dataclass `kind`."""
    return {field.name: getattr(settings, field.name) for field in dataclasses.fields(kind)}
