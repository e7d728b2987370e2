"""Compute the estimators and the right answers in plain torch. They share no code with the ops that they check."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

OUTPUT_NAMES = ("logprobs", "entropy", "kl")  # in the order of `Outputs.differentiable`
_LOW_VAR_CAP = 10


class Outputs(NamedTuple):
    """Outputs holds the per-token results. None stands for one that isn't computed.

    A head that has its loss inside it gives that `loss`, and only that has a gradient.
    """

    logprobs: Tensor | None = None
    entropy: Tensor | None = None
    kl: Tensor | None = None
    top_ids: Tensor | None = None
    top_logprobs: Tensor | None = None
    loss: Tensor | None = None

    @property
    def differentiable(self) -> tuple[Tensor | None, ...]:
        return self.logprobs, self.entropy, self.kl


def sampled_kl(estimator: str, logprobs: Tensor, ref_logprobs: Tensor) -> Tensor:
    """Return the estimator of this canonical name, with its gradient left to autograd."""
    gap = logprobs - ref_logprobs
    base = estimator.removesuffix("+")
    if base == "k1":
        value = gap
    elif base == "k2":
        value = gap.square() / 2
    elif base == "abs":
        value = gap.abs()
    elif base == "k3":
        value = (-gap).exp() + gap - 1
    elif base == "low_var_kl":
        value = ((-gap).exp() + gap - 1).clamp(max=_LOW_VAR_CAP)
    else:
        raise ValueError(f"bench has no formula for the estimator {estimator}")
    if not estimator.endswith("+"):
        return value
    k2 = gap.square() / 2  # "+" keeps the value, and takes k2's gradient
    return value.detach() + (k2 - k2.detach())


def with_kl(outputs: Outputs, estimator: str, ref_logprobs: Tensor) -> Outputs:
    """Add the sampled estimator to outputs that have no KL yet."""
    if outputs.kl is not None or outputs.logprobs is None:
        return outputs
    return outputs._replace(kl=sampled_kl(estimator, outputs.logprobs, ref_logprobs))


def by_definition(logits: Tensor, labels: Tensor, ref_logits: Tensor | None, *, entropy: bool) -> Outputs:
    """Compute the outputs from the whole log-softmax. With reference logits, the KL is the exact reverse one."""
    log_p = logits.log_softmax(1)
    outputs = Outputs(logprobs=log_p.gather(1, labels[:, None]).squeeze(1))
    if not entropy and ref_logits is None:
        return outputs
    p = log_p.exp()
    if entropy:
        outputs = outputs._replace(entropy=-(p * log_p).sum(1))
    if ref_logits is not None:
        outputs = outputs._replace(kl=(p * (log_p - ref_logits.log_softmax(1))).sum(1))
    return outputs


def divergence(log_p: Tensor, log_q: Tensor, *, beta: float) -> Tensor:
    """Return beta KL(q || M) + (1 - beta) KL(p || M), M = beta q + (1 - beta) p. 0 is KL(q || p), and 1 KL(p || q)."""
    if beta == 0:
        return _kl(log_q, log_p)
    if beta == 1:
        return _kl(log_p, log_q)
    log_mixture = (beta * log_q.exp() + (1 - beta) * log_p.exp()).log()
    return beta * _kl(log_q, log_mixture) + (1 - beta) * _kl(log_p, log_mixture)


def _kl(log_a: Tensor, log_b: Tensor) -> Tensor:
    return (log_a.exp() * (log_a - log_b)).sum(1)


def top_k_divergence(log_p: Tensor, ids: Tensor, top_log_q: Tensor, *, beta: float, rest: str | None) -> Tensor:
    """Return the divergence between p and q at the K ids, with the other tokens treated as `rest` says."""
    top_log_p = log_p.gather(1, ids)
    if rest == "renormalize":
        return divergence(top_log_p.log_softmax(1), top_log_q.log_softmax(1), beta=beta)
    if rest == "tail":
        return divergence(_with_tail(top_log_p), _with_tail(top_log_q), beta=beta)
    return divergence(top_log_p, top_log_q, beta=beta)


def _with_tail(logprobs: Tensor) -> Tensor:
    return torch.cat([logprobs, (1 - logprobs.exp().sum(1, keepdim=True)).log()], dim=1)


def keep_set_logprobs(logits: Tensor, labels: Tensor, sets: Sequence[Tensor]) -> Tensor:
    """Return each label's logprob under the softmax over its set."""
    rows = zip(logits, labels, sets, strict=True)
    return torch.stack([row[label] - row[ids].logsumexp(0) for row, label, ids in rows])


def by_sums(logits: Tensor, labels: Tensor, ref_logits: Tensor | None, *, entropy: bool) -> Outputs:
    """Compute what `by_definition` does, in the form that compiles best: no sum waits for another."""
    shifted = _shifted(logits)
    weights = shifted.exp()
    total = weights.sum(1)
    logprobs = shifted.gather(1, labels[:, None]).squeeze(1) - total.log()
    entropies = None
    if entropy:
        entropies = total.log() - (weights * shifted).sum(1) / total
    kl = None
    if ref_logits is not None:
        ref_shifted = _shifted(ref_logits)
        mean_gap = (weights * (shifted - ref_shifted)).sum(1) / total
        kl = mean_gap - total.log() + ref_shifted.exp().sum(1).log()
    return Outputs(logprobs=logprobs, entropy=entropies, kl=kl)


def _shifted(logits: Tensor) -> Tensor:
    logits = logits.to(torch.float32)
    return logits - logits.detach().amax(1, keepdim=True)
