"""Summarise a stream of scored rollouts as means per token."""

import collections
from collections.abc import Mapping
from typing import Any

import torch

from megatron_kl.app.token_mean import TokenMean
from megatron_kl.data.rollouts import Rollout
from megatron_kl.ops.estimators import kl_estimate


class Summary:
    """A Summary covers the tokens that the loss masks keep. `divergence` names what the exact figure is of."""

    def __init__(self, divergence: str) -> None:
        self._divergence = divergence
        self._means: dict[str, TokenMean] = collections.defaultdict(TokenMean)
        self._counts = dict.fromkeys(["rollouts", "tokens", "rollouts_with_sampler_logprobs"], 0)
        self._largest_mismatch: float | None = None

    def add(self, rollout: Rollout, scores: Mapping[str, list[Any]]) -> None:
        self._counts["rollouts"] += 1
        self._counts["tokens"] += sum(rollout.loss_mask)
        if not any(rollout.loss_mask):
            return
        mask = torch.tensor(rollout.loss_mask).bool()
        kept = {name: torch.tensor(values, dtype=torch.float64)[mask] for name, values in scores.items()}
        policy = kept["policy_logprobs"]
        values = {name: kl_estimate(policy, kept["ref_logprobs"], name) for name in ("k1", "k2", "k3")}
        values.update(exact=kept["kl"], entropy=kept["entropy"])
        if "ref_top_kl" in kept:
            values.update(top_k=kept["ref_top_kl"], top_k_mass=kept["ref_top_logprobs"].exp().sum(-1))
        if rollout.logprobs is not None:
            sampler = torch.tensor(rollout.logprobs, dtype=torch.float64)[mask]
            values.update(mismatch_abs_diff=(policy - sampler).abs(), mismatch_kl=kl_estimate(sampler, policy, "k3"))
            self._largest_mismatch = max(self._largest_mismatch or 0, values["mismatch_abs_diff"].max().item())
            self._counts["rollouts_with_sampler_logprobs"] += 1
        for name, value in values.items():
            self._means[name].add(value)

    def result(self) -> dict[str, Any]:
        means = {name: {"mean": each.mean, "standard_error": each.standard_error} for name, each in self._means.items()}
        return {
            **self._counts,
            "kl_estimator": self._divergence,
            "per_token": means,
            "mismatch_max_abs_diff": self._largest_mismatch,
        }

    def text(self) -> str:
        lines = [f"{self._counts['rollouts']} rollouts, {self._counts['tokens']} scored tokens. Means per token:"]
        for name, mean in self.result()["per_token"].items():
            error = "" if mean["standard_error"] is None else f" +- {mean['standard_error']:.2g}"
            label = f"exact ({self._divergence})" if name == "exact" and self._divergence != "full" else name
            lines.append(f"  {label:<18} {mean['mean']:>11.5g}{error}")
        if self._largest_mismatch is not None:
            count = self._counts["rollouts_with_sampler_logprobs"]
            lines.append(
                f"The largest mismatch is {self._largest_mismatch:.3g}, in {count} rollouts with sampler logprobs."
            )
        return "\n".join(lines)
