"""Summarise a stream of scored rollouts as means per token, and in the figures of `Drift`."""

import collections
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from megatron_kl.app.drift import LABELS, Drift
from megatron_kl.app.drift.token_mean import TokenMean
from megatron_kl.app.drift.token_quantiles import Figure
from megatron_kl.data.rollouts import Rollout
from megatron_kl.ops.estimators import estimate


def _sampled(estimator: str, logprobs: np.ndarray, ref_logprobs: np.ndarray) -> np.ndarray:
    p, q = torch.from_numpy(logprobs), torch.from_numpy(ref_logprobs)
    return estimate(estimator, logprobs=p, ref_logprobs=q, old_logprobs=None).value.numpy()


def _for_json(figure: Figure) -> dict[str, float | None]:
    return {name: x if x is not None and math.isfinite(x) else None for name, x in figure._asdict().items()}


def _line(label: str, value: float, standard_error: float | None) -> str:
    return f"  {label:<29} {value:>11.5g}" + ("" if standard_error is None else f" +- {standard_error:.2g}")


class Summary:
    """A Summary covers the tokens that the loss masks keep. `divergence` names what the exact figure is of."""

    def __init__(self, divergence: str) -> None:
        self._divergence = divergence
        self._means: dict[str, TokenMean] = collections.defaultdict(TokenMean)
        self._drift = Drift()
        self._counts = dict.fromkeys(["rollouts", "tokens", "rollouts_with_sampler_logprobs"], 0)
        self._largest_mismatch: float | None = None

    def add(self, rollout: Rollout, scores: Mapping[str, list[Any]]) -> None:
        self._counts["rollouts"] += 1
        self._counts["tokens"] += sum(rollout.loss_mask)
        if not any(rollout.loss_mask):
            return
        mask = np.array(rollout.loss_mask, bool)
        kept = {name: np.array(values, float)[mask] for name, values in scores.items()}
        policy = kept["policy_logprobs"]
        agrees = kept["policy_argmax"] == kept["ref_argmax"]
        self._drift.add(kl=kept["kl"], policy=policy, reference=kept["ref_logprobs"], agrees=agrees)
        values = {name: _sampled(name, policy, kept["ref_logprobs"]) for name in ("k1", "k2", "k3")}
        values.update(exact=kept["kl"], entropy=kept["entropy"])
        if "ref_top_kl" in kept:
            values.update(top_k=kept["ref_top_kl"], top_k_mass=np.exp(kept["ref_top_logprobs"]).sum(-1))
        if rollout.logprobs is not None:
            sampler = np.array(rollout.logprobs, float)[mask]
            values.update(mismatch_abs_diff=abs(policy - sampler), mismatch_kl=_sampled("k3", sampler, policy))
            self._largest_mismatch = max(self._largest_mismatch or 0, values["mismatch_abs_diff"].max().item())
            self._counts["rollouts_with_sampler_logprobs"] += 1
        for name, value in values.items():
            self._means[name].add(value)

    @functools.cached_property
    def _figures(self) -> dict[str, Figure]:
        return self._drift.finish()

    def result(self) -> dict[str, Any]:
        means = {name: {"mean": each.mean, "standard_error": each.standard_error} for name, each in self._means.items()}
        return {
            **self._counts,
            "kl_estimator": self._divergence,
            "drift": {name: _for_json(figure) for name, figure in self._figures.items()},
            "per_token": means,
            "mismatch_max_abs_diff": self._largest_mismatch,
        }

    def text(self) -> str:
        lines = [f"{self._counts['rollouts']} rollouts, {self._counts['tokens']} scored tokens."]
        kl = {"full": "KL", "forward": "Forward KL"}.get(self._divergence, self._divergence.upper())
        lines += [_line(LABELS[name].replace("KL", kl), *figure) for name, figure in self._figures.items()]
        lines.append("Means per token:")
        for name, mean in self._means.items():
            label = f"exact ({self._divergence})" if name == "exact" and self._divergence != "full" else name
            lines.append(_line(label, mean.mean, mean.standard_error))
        if self._largest_mismatch is not None:
            count = self._counts["rollouts_with_sampler_logprobs"]
            lines.append(
                f"The largest mismatch is {self._largest_mismatch:.3g}, in {count} rollouts with sampler logprobs."
            )
        return "\n".join(lines)
