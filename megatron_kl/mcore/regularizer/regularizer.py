"""`KLRegularizer`: KL regularisation for an existing Megatron-Core training loop."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_kl._support import check_choice, check_integer, check_number
from megatron_kl.mcore import core
from megatron_kl.mcore.model.chunks import Chunks, Model
from megatron_kl.mcore.model.head import Head, HeadInput
from megatron_kl.mcore.regularizer.measurements import Measurements
from megatron_kl.mcore.regularizer.microbatch import MicroBatch, MiniBatch
from megatron_kl.mcore.regularizer.placement import place_penalties
from megatron_kl.mcore.regularizer.reference_pass import Context, Reference, forward_pass
from megatron_kl.mcore.regularizer.replay import LossFunc, Replay
from megatron_kl.mcore.regularizer.survey import Survey, survey
from megatron_kl.mcore.state import load_state, sharded_state
from megatron_kl.ops import groups
from megatron_kl.ops.divergences import is_dense
from megatron_kl.ops.scores import Scores
from megatron_kl.rl.advantages import estimator_for
from megatron_kl.rl.aggregation import check_aggregation, weighted_sum
from megatron_kl.rl.controllers import make_controller
from megatron_kl.rl.schedules import make_schedule
from megatron_kl.settings import RegularizerSettings


def check_settings(settings: RegularizerSettings) -> str:
    """Refuse settings that conflict, or that would be ignored. Returns the estimator."""
    estimator = estimator_for(settings.kl_placement, settings.kl_estimator)
    make_schedule(settings)
    make_controller(settings, None)
    check_choice("kl_reward_level", settings.kl_reward_level, ("token", "sequence"))
    check_choice("kl_source", settings.kl_source, ("learner", "sampler"))
    check_number("temperature", settings.temperature)
    check_aggregation(settings.aggregation, settings.norm_length)
    if settings.kl_reward_level != "token" and settings.kl_placement != "reward":
        raise ValueError("kl_reward_level only applies to kl_placement reward")
    if settings.kl_source == "sampler" and (settings.kl_placement == "loss" or is_dense(estimator)):
        raise ValueError("kl_source sampler needs a sampled estimator, placed in the reward or the advantage")
    if not settings.kl_off_policy_ratio and settings.kl_placement != "loss":
        raise ValueError("kl_off_policy_ratio only applies to kl_placement loss")
    if settings.importance_sampling is None and settings.importance_threshold != type(settings).importance_threshold:
        raise ValueError("importance_threshold only applies with importance_sampling")
    if settings.importance_sampling is not None and not settings.recompute_old_logprobs:
        raise ValueError(
            "importance_sampling compares recomputed logprobs with the sampler's: set recompute_old_logprobs"
        )
    return estimator


class KLRegularizer:
    """Adds a KL penalty towards a reference policy to a Megatron-Core loop, in any parallel layout.

        kl = KLRegularizer(model, kl_coef=0.1, kl_target=0.05)
        for ...:
            kl.forward_backward(forward_step_func=..., data_iterator=..., ...)   # in place of Megatron's schedule
            updated, *_ = optimizer.step()
            metrics = kl.step(updated)

    The forward step passes `labels=` and `loss_mask=` to the model, and gets the per-token cross-entropy back as
    usual. It runs several times for each micro-batch, so it must depend on its data iterator alone. Its `loss_func`
    runs once, may use `current`, and may have either of Megatron's return forms. Every rank makes every call.

    Args:
        model: This rank's GPTModel or HybridModel, or its list of chunks, as passed to the schedule.
        vocab_size: The tokenizer's true size, if the model's is padded.
        entropy: Also compute `current.entropy`.
        ref_checkpoint: The reference is this folder: a Megatron distributed checkpoint, or Hugging Face weights.
        ref_model: The reference is these chunks, in the policy's layout.
        ref_context: The reference is the policy inside `with ref_context():`, say with its adapters off.
        ref_precomputed: The forward step passes `ref_logprobs=` [b, s] to the model.
        settings: The fields of `megatron_kl.settings.RegularizerSettings`.
    """

    def __init__(
        self,
        model: Model,
        *,
        vocab_size: int | None = None,
        entropy: bool = False,
        ref_checkpoint: str | Path | None = None,
        ref_model: Model | None = None,
        ref_context: Context | None = None,
        ref_precomputed: bool = False,
        **settings: Any,
    ) -> None:
        self.settings = RegularizerSettings(**settings)
        self._estimator, self._entropy = check_settings(self.settings), entropy
        self._chunks = chunks = Chunks(model)
        self._vocab_size = (
            chunks.models[0].vocab_size if vocab_size is None else check_integer("vocab_size", vocab_size)
        )
        if self._vocab_size > chunks.models[0].vocab_size:
            raise ValueError(f"vocab_size is {vocab_size}, but the model has only {chunks.models[0].vocab_size} tokens")
        self._measurements = Measurements(chunks, self.settings, self._estimator)
        self.controller = self._measurements.controller
        self._uses_kl = self.controller.value > 0 or self.settings.kl_log_always or self.settings.kl_log_initial
        with groups.failing_together(chunks.world):
            overlap = chunks.ddp_option("overlap_grad_reduce")
            self._head = chunks.last and Head(
                chunks.last, self.settings, vocab_size=vocab_size, overlap_grad_reduce=overlap
            )
        self._reference = Reference(
            chunks,
            self._head,
            self.settings,
            exact=is_dense(self._estimator),
            used=self._uses_kl,
            ref_checkpoint=ref_checkpoint,
            ref_model=ref_model,
            ref_context=ref_context,
            ref_precomputed=ref_precomputed,
        )
        self.steps_done = 0
        self._batch: Survey | None = None
        self._trained = 0
        self._current: MicroBatch | None = None

    @property
    def current(self) -> MicroBatch:
        """Inside `loss_func`: the micro-batch, with its logprobs, old logprobs, penalties and weights."""
        if self._current is None:
            raise RuntimeError("KLRegularizer.current exists only inside loss_func")
        return self._current

    def forward_backward(self, *, forward_only: bool = False, **arguments: Any) -> list[Any]:
        """Megatron's schedule, with its keywords and its result: `prepare` and `train` for one optimizer step.

        With `forward_only` it is Megatron's own evaluation, with no KL.
        """
        if forward_only:
            schedule = core("pipeline_parallel.schedules").get_forward_backward_func()
            return schedule(forward_only=True, **{"model": self._chunks.wrapped, **arguments})
        check_integer("num_microbatches", arguments.get("num_microbatches"))
        return self.train(self.prepare(**arguments)[0])

    def prepare(
        self,
        *,
        forward_step_func: Callable[..., Any],
        data_iterator: Any,
        num_microbatches: int | Sequence[int],
        model: Model | None = None,
        **schedule: Any,
    ) -> list[MiniBatch]:
        """Start a rollout batch, and run the passes that need the reference's weights or the starting ones.

        `num_microbatches` may be a list, with an entry for each optimizer step. Other keywords go to the schedule.
        """
        if self._batch is not None:
            raise RuntimeError("the last rollout batch is still open: call KLRegularizer.step() after the optimizer's")
        if model is not None and Chunks(model).models != self._chunks.models:
            raise ValueError("model isn't the one that this KLRegularizer was made for")
        if self.controller.value > 0 and not self._uses_kl:
            raise ValueError("no reference was kept, because kl_coef started at 0: set kl_log_always to raise it later")
        counts = num_microbatches if isinstance(num_microbatches, Sequence) else [num_microbatches]
        replays = [
            Replay(forward_step_func, data_iterator, check_integer("num_microbatches", n), schedule) for n in counts
        ]
        batch = survey(self._chunks, replays, self._vocab_size, self.settings)
        self._check_extras(batch)
        if self._uses_kl:
            self._reference.score(batch)
        penalised = self.settings.kl_placement != "loss" and self.controller.value > 0
        self._score_start(batch, first_too=penalised and self.settings.kl_source == "learner")
        if penalised:
            place_penalties(self._chunks, batch.microbatches(), self.settings, self._estimator, self.controller.value)
        self._batch, self._trained = batch, 0
        return batch.minibatches

    def _check_extras(self, batch: Survey) -> None:
        if batch.has_ref_logprobs != self._reference.precomputed:
            raise ValueError("ref_precomputed=True and passing ref_logprobs= to the model go together")
        if not batch.has_sampler_logprobs and (
            self.settings.kl_source == "sampler" or self.settings.importance_sampling
        ):
            raise ValueError(
                "kl_source sampler and importance_sampling need the sampler's logprobs, and there are none"
            )

    def _score(self, head: Head, micro: MicroBatch, given: HeadInput, **options: Any) -> Scores:
        if micro.exact_reference is not None:
            options.update(estimator=self._estimator, exact_reference=micro.exact_reference)
        return head.score(given, micro.labels, mask=micro.mask, temperature=self.settings.temperature, **options)

    def _score_start(self, batch: Survey, *, first_too: bool) -> None:
        """Score on the starting weights. The first optimizer step runs on those anyway, and can report its own."""
        rolling = self._reference.rolling
        known = rolling is not None and rolling.source_step == self.steps_done and not is_dense(self._estimator)
        needed = self._uses_kl or self.settings.recompute_old_logprobs or not batch.has_sampler_logprobs

        def visit(head: Head, micro: MicroBatch, given: HeadInput) -> None:
            scores = self._score(head, micro, given)
            self._measurements.take(micro, scores.logprobs, scores.kl)

        for minibatch in batch.minibatches[0 if first_too else 1 :] if needed else []:
            if not known:
                forward_pass(self._chunks, self._head, minibatch, visit)
            for micro in minibatch.microbatches if known else []:
                assert micro.ref_logprobs is not None
                self._measurements.take(micro, micro.ref_logprobs, None)

    def train(self, minibatch: MiniBatch) -> list[Any]:
        """Forward and backward for the next of `prepare`'s optimizer steps. Returns what the schedule returns."""
        waiting = [] if self._batch is None else self._batch.minibatches[self._trained :]
        if not waiting or minibatch is not waiting[0]:
            raise RuntimeError("train() takes what prepare() returned, once each and in order")
        reported = torch.zeros(2, dtype=torch.long, device=self._chunks.device)  # tokens, and losses that counted them
        results = minibatch.replay.run(
            self._chunks,
            self._head,
            lambda index, given: self._train_head(minibatch.microbatches[index], given),
            lambda index, loss_func: functools.partial(self._loss, minibatch, index, loss_func, reported),
        )
        self._trained += 1
        if self._chunks.config.calculate_per_token_loss and self._in_loss:
            tokens, counted = groups.all_reduce(reported * self._chunks.reports, self._chunks.world).tolist()
            if counted and tokens != minibatch.num_tokens:
                raise ValueError(
                    f"loss_func counted {tokens} tokens, but {minibatch.num_tokens} are scored, so the KL's gradient "
                    "would be misweighted. Pass the loss's own mask to the model as loss_mask=."
                )
        return results

    @property
    def _in_loss(self) -> bool:
        return self.settings.kl_placement == "loss" and self.controller.value > 0

    def _train_head(self, micro: MicroBatch, given: HeadInput) -> Tensor:
        assert self._head is not None
        from_sampler = micro.sampler_logprobs is not None and not self.settings.recompute_old_logprobs
        old = micro.sampler_logprobs if from_sampler else micro.start_logprobs
        options: dict[str, Any] = {"entropy": self._entropy}
        if self._in_loss and micro.ref_logprobs is not None:
            ratio_to = old if self.settings.kl_off_policy_ratio else None
            options.update(estimator=self._estimator, ref_logprobs=micro.ref_logprobs, old_logprobs=ratio_to)
        scores = self._score(self._head, micro, given, **options)
        if micro.start_logprobs is None and self._trained == 0:
            self._measurements.take(micro, scores.logprobs, None if micro.exact_reference is None else scores.kl)
        micro.logprobs, micro.entropy, micro.kl = scores.logprobs, scores.entropy, scores.kl
        micro.old_logprobs = scores.logprobs.detach() if old is None else old
        return -scores.logprobs

    def _loss(self, minibatch: MiniBatch, index: int, loss_func: LossFunc, reported: Tensor, output: Any) -> Any:
        micro = self._current = minibatch.microbatches[index]
        try:
            loss, *rest = loss_func(output)
        finally:
            self._current = None
        if micro.penalty_pending:
            method = "penalize_advantages" if micro.reward_penalty is None else "penalize_rewards"
            raise RuntimeError(
                f"the KL is placed in the {self.settings.kl_placement}, but the loop never called {method}()"
            )
        num_tokens = rest[0] if len(rest) == 2 else None
        if num_tokens is not None:
            reported[0] += num_tokens.long().sum()
            reported[1] += 1
        if self._in_loss and micro.kl is not None:
            term = self.controller.value * weighted_sum(micro.kl, micro.weights)
            self._measurements.totals.add(kl_loss=term * self._chunks.reports)
            loss = loss + term * micro.scale.factor(num_tokens)
        micro.logprobs = micro.logprobs.detach()  # lets go of the graph
        micro.entropy = micro.kl = micro.exact_reference = None
        return loss, *rest

    def step(self, updated: bool = True) -> dict[str, float | None]:
        """End the rollout batch: update the coefficient on every rank, advance the reference, and return metrics.

        Pass `updated=False` if all of the batch's optimizer steps were skipped. The coefficient and an EMA then stay.
        """
        if self._batch is None or self._trained == 0:
            raise RuntimeError("KLRegularizer.step() follows forward_backward(), or prepare() and train()")
        rolling, reference = self._reference.rolling, self._reference
        # While the reference is the policy, a KL of 0 says nothing about the coefficient.
        informative = updated and not (rolling is not None and rolling.equals_policy)
        metrics = self._measurements.finish(update=informative, mismatch=self._batch.has_sampler_logprobs)
        metrics["kl/ref_step"] = None if reference.external else reference.schedule.source(self.steps_done)
        metrics["kl/loss"] = self._measurements.totals.reduce()["kl_loss"] / self._trained
        if rolling is not None:
            rolling.advance(updated)
        self._batch, self.steps_done = None, self.steps_done + 1
        return metrics

    def discard(self) -> None:
        """Forget a rollout batch that hasn't reached the optimizer, such as one that failed or is to be run again."""
        self._measurements.clear()
        if self._reference.rolling is not None:
            self._reference.rolling.restart_step()
        self._batch = None

    def sharded_state_dict(
        self, prefix: str = "kl.", sharded_offsets: tuple[Any, ...] = (), metadata: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """All state between two rollout batches, for `dist_checkpointing.save` and `load`, in any layout."""
        if self._batch is not None or sharded_offsets:
            raise RuntimeError("KLRegularizer is saved between rollout batches, after step(), and with no offsets")
        return sharded_state(self.steps_done, self.controller, self._reference.rolling, prefix, metadata)

    def load_state_dict(self, loaded: Mapping[str, Any]) -> None:
        """Take what `dist_checkpointing.load` made of `sharded_state_dict`. A fixed coefficient keeps its setting."""
        self._batch, self.steps_done = None, load_state(loaded, self.controller, self._reference.rolling)
