"""Call the user's `loss_func` with `current` in place, and add the KL to what it returns."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatron_kl.distributed import groups
from megatron_kl.mcore.domains import NO_KL
from megatron_kl.mcore.head.declared_loss import DeclaredLoss
from megatron_kl.mcore.head.head import HeadResult, Task
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.step.coefficients import coefficients, weighted
from megatron_kl.mcore.step.microbatch import Current, MicroBatch, MiniBatch, policy_scores
from megatron_kl.mcore.step.setup import Setup, policy_task
from megatron_kl.ops.request import Scores
from megatron_kl.rl.kl_term import KLTerm
from megatron_kl.rl.meters import flattened


class Loss:
    """One pass over a minibatch takes this loss.

    Args:
        on_start_weights: Whether the model still has the weights that the rollout batch started with.

    Attributes:
        kl_terms: Each micro-batch's part of the aggregated KL, where that is in the loss.
        coef: Their factor: the coefficient, times the weight that makes up for `kl_fraction`. With domains, the
            coefficients are in the terms.
        old_and_new: Each micro-batch's old logprobs and this pass's, unless the pass is its own anchor.
    """

    def __init__(self, setup: Setup, minibatch: MiniBatch, term: KLTerm, *, on_start_weights: bool) -> None:
        self.kl_terms: list[Tensor] = []
        self.old_and_new: list[tuple[Tensor, Tensor]] = []
        self.coef, self._by_domain = coefficients(setup.state)
        self.coef *= minibatch.share.weight
        self._setup = setup
        self._minibatch = minibatch
        self._term = term
        self._on_start_weights = on_start_weights
        self._has_kl = term.placement == "loss" and any(setup.state.coefs())
        self._token_counts: list[Tensor] = []  # as the user's loss_func returned them

    def tasks(self, *, for_training: bool) -> list[Task]:
        """Return what the head has to compute for each micro-batch."""
        tasks = []
        for micro in self._minibatch.microbatches:
            task = policy_task(micro, self._term)
            request = task.request._replace(entropy=self._setup.entropy)
            if self._has_kl and not self._term.dense and micro.ref_logprobs is not None:
                request = request._replace(
                    estimator=self._term.estimator,
                    ref_logprobs=micro.ref_logprobs,
                    old_logprobs=self._term.ratio_to(self._anchor(micro)),
                )
            tasks.append(task._replace(request=request, loss=self._declared(micro) if for_training else None))
        return tasks

    def _declared(self, micro: MicroBatch) -> DeclaredLoss | None:
        """Return the micro-batch's whole loss, if the loop has declared its own part and each token's stands alone."""
        if micro.declared is not None:
            if self._setup.correction is not None and micro.measured is None:
                return None  # its importance weights are still to come from this pass
            own_loss, args = micro.declared
            own_weights: Tensor | float = micro.weights
        elif self._setup.plain_loss is not None:
            own_loss, args = _cross_entropy, ()
            own_weights = 0.0 if self._setup.plain_loss == "zero" else 1 / micro.scale.factor(micro.num_scored)
        else:
            return None

        def per_token(
            scores: Scores,
            own_weights: Any,
            weights: Tensor,
            anchor: Tensor | None,
            importance_weights: Any,
            *args: Any,
        ) -> Tensor:
            old_logprobs = scores.logprobs.detach() if anchor is None else anchor
            losses = own_weights * own_loss(scores, old_logprobs, importance_weights, *args)
            if self._has_kl and scores.kl is not None:
                return losses.addcmul(scores.kl, weights, value=self.coef)
            return losses

        all_args = (own_weights, self._kl_weights(micro), self._anchor(micro), micro.importance_weights, *args)
        return DeclaredLoss(per_token, all_args, grad_scale=micro.scale.final_gradient())

    def _kl_weights(self, micro: MicroBatch) -> Tensor:
        return weighted(micro.weights, micro, by_domain=self._by_domain)

    def _anchor(self, micro: MicroBatch) -> Tensor | None:
        """Return the policy ratio's denominator, or None where this pass is its own."""
        if micro.sampler_logprobs is not None and not self._setup.settings.recompute_old_logprobs:
            return micro.sampler_logprobs
        return micro.start_logprobs

    def without_kl(
        self, index: int, result: HeadResult, loss_func: Callable[..., Any], output: Any, **options: Any
    ) -> Any:
        """Return what the user's `loss_func` returns."""
        micro = self._minibatch.microbatches[index]
        scores = result.scores
        assert scores is not None
        if micro.domain_ids is not None and scores.kl is not None:
            scores = dataclasses.replace(scores, kl=torch.where(micro.domain_ids == NO_KL, 0, scores.kl))
        anchor = self._anchor(micro)
        self._setup.current = Current(micro, scores, old_logprobs=anchor)
        is_first = micro.measured is None
        if micro.measured is None:
            micro.measured = policy_scores(
                micro,
                scores.logprobs,
                dense_kl=scores.kl if self._term.dense else None,
                correction=self._setup.correction,
                on_start_weights=self._on_start_weights,
            )
        if anchor is not None:
            self.old_and_new.append((anchor, micro.measured.logprobs if is_first else scores.logprobs.detach().clone()))
        try:
            return loss_func(output, **options)
        finally:
            self._setup.current = None

    def with_kl(self, index: int, result: HeadResult, loss_func: Callable[..., Any], output: Any) -> tuple[Any, ...]:
        """Return what the user's `loss_func` returns, with the KL added where it is placed in the loss."""
        micro = self._minibatch.microbatches[index]
        loss, num_tokens, report = _unpack(self.without_kl(index, result, loss_func, output))
        if micro.penalty is not None and not micro.penalty.taken:
            method = "penalize_rewards" if micro.penalty.per_sequence else "penalize_advantages"
            raise RuntimeError(f"the KL is placed in the {self._term.placement}, but the loop never called {method}()")

        # Megatron scales a (loss, report) as the whole sequences' loss, and a sum as this rank's part of it.
        micro.sequences.ranks_share_the_loss = num_tokens is None
        if num_tokens is None and micro.scale.needs_token_count():
            loss = micro.scale.as_sum(loss)
            num_tokens = micro.num_tokens()
        scores = result.scores
        assert scores is not None
        if self._has_kl and scores.kl is not None:
            term = (scores.kl * self._kl_weights(micro)).sum()  # the ops give 0 where masked
            self.kl_terms.append(term.detach())
            loss = loss + term * (self.coef * micro.scale.factor(num_tokens))
        elif self._has_kl or micro.declared is not None or self._setup.plain_loss is not None:
            # Whatever the user's loss is, a backward pass must follow: other stages and a declared loss count on it.
            loss = loss + scores.logprobs[:0].sum()
        if num_tokens is None:
            return loss, report
        self._token_counts.append(num_tokens)
        return loss, num_tokens, report

    def check_token_counts(self, chunks: Chunks, *, has_weighted_mask: bool) -> None:
        """Where Megatron divides the gradient by the tokens that `loss_func` reports, those must be the scored ones."""
        if not (chunks.config.calculate_per_token_loss and self._has_kl):
            return
        reported = torch.zeros(2, dtype=torch.float64, device=chunks.device)
        if chunks.counts_tokens and self._token_counts:
            counts = flattened([torch.as_tensor(count) for count in self._token_counts])
            reported[0].copy_(counts.sum(dtype=torch.float64), non_blocking=True)
            reported[1].fill_(len(self._token_counts))
        tokens, losses = groups.all_reduce(reported, chunks.world).tolist()
        if not losses or tokens == self._minibatch.num_tokens:
            return
        advice = (
            "A token is scored unless its label is -100 or the model's loss_mask= is 0 there. Return "
            "kl.current.mask.sum() as num_tokens, or give the model the mask that your loss counts."
        )
        if has_weighted_mask:
            advice = (
                "loss_mask holds weights, and a token counts once whatever its weight. Keep the weights in your "
                "loss, and return (loss_mask != 0).sum() or kl.current.mask.sum() as num_tokens."
            )
        raise ValueError(
            f"loss_func counted {tokens:.0f} tokens, but {self._minibatch.num_tokens} are scored, so the KL's "
            f"gradient would be misweighted. {advice}"
        )


def _cross_entropy(scores: Scores, *_: Any) -> Tensor:
    return -scores.logprobs


def _unpack(result: Any) -> tuple[Tensor, Tensor | None, Any]:
    """Megatron takes (loss, report) or (sum, num_tokens, report)."""
    match result:
        case (loss, report):
            return loss, None, report
        case (loss, num_tokens, report):
            return loss, num_tokens, report
    raise ValueError(f"loss_func must return (loss, report) or (sum, num_tokens, report), got {result!r:.200}")
