"""`KLRegularizer`: KL regularisation for an existing Megatron-Core training loop."""

import types
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from megatron_kl._support import check_integer, check_number, warn_once
from megatron_kl.distributed import groups
from megatron_kl.distributed.shared_errors import SharedErrors
from megatron_kl.mcore import core
from megatron_kl.mcore.domains import read_domains
from megatron_kl.mcore.head.head import Head
from megatron_kl.mcore.model.chunks import Chunks, Model
from megatron_kl.mcore.model.modes import Modes, in_modes
from megatron_kl.mcore.model.streams import held_streams, rewound
from megatron_kl.mcore.state import KLState
from megatron_kl.mcore.step import checks
from megatron_kl.mcore.step.guards import STEP, CallGuard
from megatron_kl.mcore.step.microbatch import Current, MiniBatch
from megatron_kl.mcore.step.reference_source import Context, ReferenceSource
from megatron_kl.mcore.step.references import DOMAIN_SOURCES, References
from megatron_kl.mcore.step.replay import NothingToScoreError, Replay
from megatron_kl.mcore.step.rollout_batch import RolloutBatch
from megatron_kl.mcore.step.setup import Setup
from megatron_kl.mcore.step.survey import Survey, survey
from megatron_kl.rl.controllers import KLController
from megatron_kl.rl.fraction import Share
from megatron_kl.settings import PlainLoss, RegularizerSettings


class KLRegularizer:
    """A regularizer adds a KL penalty towards a reference policy to a Megatron-Core loop, in any parallel layout.

        kl = KLRegularizer(model, kl_coef=0.1, kl_target=0.05)
        for ...:
            kl.forward_backward(forward_step_func=..., data_iterator=..., ...)   # in place of Megatron's schedule
            updated, *_ = optimizer.step()
            metrics = kl.step(updated)

    The forward step passes `labels=` and `loss_mask=` to the model, and gets the per-token cross-entropy back as
    usual. It runs several times for each micro-batch, so it must depend on its data iterator alone. Its `loss_func`
    runs once, may use `current`, and may have either of Megatron's return forms. Every rank makes every call.

    After top-p or top-k sampling, the forward step also passes `keep_ids=` and `keep_offsets=`. The policy's and the
    reference's logprobs are then over those sets, and so are the policy ratio and a sampled KL.

    It may also pass `kl_weights=` [b, s] to weight each token's KL, and `ref_inputs=`, the keywords with which the
    reference is called in place of the policy's.

    Args:
        model: This rank's model, or its list of chunks, as passed to the schedule. It is a GPTModel or a HybridModel,
            or a multimodal or PEFT model around one.
        vocab_size: The tokenizer's true size, if the model's is padded.
        entropy: Also compute `current.entropy`.
        plain_loss: Declare that `loss_func` returns the masked sum of the "cross-entropy" with its count of tokens, or
            "zero". The head then takes the loss at once, as `loss_from_hidden` does. Any other gradient is an error.
        ref_checkpoint: The reference is this folder: a Megatron distributed checkpoint, or Hugging Face weights.
        ref_model: The reference is these chunks, in the policy's layout. They may be of any size and architecture
            that has the same tokenizer. If they are padded to another width, `vocab_size` is needed.
        ref_context: The reference is the policy inside `with ref_context():`, say with its adapters off.
        ref_precomputed: The forward step passes `ref_logprobs=` [b, s] to the model; or, for full, forward and jsd,
            `ref_top_ids=` and `ref_top_logprobs=` [b, s, K].
        domains: `{name: {setting: value}}`. A domain may have its own coefficient, target and reference, and what it
            doesn't set is the regularizer's. The forward step passes `domain_ids=` [b, s], with -1 for no KL.
        teacher_heads_gib: For full, forward and jsd, several references keep their heads on the device up to this
            size. The others wait on the host, and come one at a time.
        kl_old_limit: `past_limit` is set once a training pass finds a larger mean KL to the old policy.
        settings: `kl_coef`, `kl_target` and the other fields of `megatron_kl.settings.RegularizerSettings`.
    """

    def __init__(
        self,
        model: Model,
        *,
        vocab_size: int | None = None,
        entropy: bool = False,
        plain_loss: PlainLoss | None = None,
        ref_checkpoint: str | Path | None = None,
        ref_model: Model | None = None,
        ref_context: Context | None = None,
        ref_precomputed: bool = False,
        domains: Mapping[str, Mapping[str, Any]] | None = None,
        teacher_heads_gib: float = 4.0,
        kl_old_limit: float | None = None,
        **settings: Any,
    ) -> None:
        self.settings = RegularizerSettings(**settings)
        by_domain = [] if domains is None else read_domains(domains, self.settings, sources=DOMAIN_SOURCES)
        checks.check_settings(self.settings, domains=by_domain)
        heads_bytes = check_number("teacher_heads_gib", teacher_heads_gib, allow_zero=True) * 2**30
        self._old_limit = None if kl_old_limit is None else check_number("kl_old_limit", kl_old_limit)
        self._is_past_limit = False
        checks.check_plain_loss(plain_loss, self.settings)
        self._chunks = chunks = Chunks(model)
        self._vocab_size = _true_vocab_size(chunks, vocab_size)
        with groups.failing_together(chunks.world):
            checks.check_model(chunks)
            head = Head.of(chunks, self.settings, vocab_size=vocab_size)
            if head is not None:
                head.check_loss()
        if head is not None:
            head.announce_path()

        source = ReferenceSource(
            checkpoint=ref_checkpoint, model=ref_model, context=ref_context, precomputed=ref_precomputed
        )
        self._references = references = References(
            source, self.settings, by_domain, policy=chunks, head=head, vocab_size=vocab_size, heads_bytes=heads_bytes
        )
        self._state = KLState(chunks, self.settings, reference=references.own.state, domains=references.domains)
        self._setup = Setup(
            chunks=chunks,
            head=head,
            settings=self.settings,
            term=checks.term_of(self.settings),
            correction=checks.correction_of(self.settings),
            entropy=entropy,
            plain_loss=plain_loss,
            references=self._references,
            state=self._state,
        )
        self._errors = SharedErrors(chunks.world)
        self._guard = CallGuard(chunks)
        self._has_trained = False
        self._has_seen_mask = False
        self._training_modes: Modes = {}  # of the latest training pass
        self._batch: RolloutBatch | None = None
        self._has_one_pass = False  # whether the open batch is forward_backward's, which no rank can train again

    @property
    def controller(self) -> KLController:
        """The controller, whose `value` is the coefficient."""
        self._check_has_one_controller()
        return self._state.controller

    @controller.setter
    def controller(self, controller: KLController) -> None:
        self._check_has_one_controller()
        self._state.controller = controller

    def _check_has_one_controller(self) -> None:
        if self._state.domains:
            raise ValueError("each domain has its own controller: use KLRegularizer.controllers[name]")

    @property
    def controllers(self) -> Mapping[str, KLController]:
        """Each domain's controller, by its name."""
        return types.MappingProxyType({domain.name: domain.controller for domain in self._state.domains})

    @property
    def past_limit(self) -> bool:
        """After `train`, whether that pass has found the policy past `kl_old_limit`. It is equal on all ranks.

        The loop then skips the optimizer's step, and leaves its epochs for `step`.
        """
        return self._is_past_limit

    @property
    def steps_done(self) -> int:
        """How many rollout batches `step` has ended."""
        return self._state.steps_done

    @property
    def current(self) -> Current:
        """Inside `loss_func`, this is the micro-batch, with its logprobs, old logprobs, penalties and weights."""
        if self._setup.current is None:
            raise RuntimeError("KLRegularizer.current exists only inside loss_func")
        return self._setup.current

    def forward_backward(self, *, forward_only: bool = False, **arguments: Any) -> list[Any]:
        """Run Megatron's schedule, with its keywords and result. It is `prepare` and `train` for one optimizer step.

        With `forward_only`, the forward step and `current` get what they get in training, but no state changes and
        no `step` follows.
        """
        check_integer("num_microbatches", arguments.get("num_microbatches"))
        if forward_only:
            return self._validate(**arguments)
        if self._old_limit is not None:
            raise ValueError("kl_old_limit stops the epochs of prepare() and train(), and forward_backward() has none")
        self._check_no_batch_is_open()
        self._guard.check_same_on_all_ranks(0)
        batch = self._open_batch(**arguments)
        self._has_one_pass = True
        (minibatch,) = batch.minibatches
        results = batch.train(minibatch)
        self._after_training_pass(batch, minibatch)
        batch.release_teacher()
        return results

    def _validate(self, *, model: Model | None = None, **arguments: Any) -> list[Any]:
        if not self._is_ours(model):
            schedule = core("pipeline_parallel.schedules").get_forward_backward_func()
            return schedule(forward_only=True, model=model, **arguments)
        self._guard.check_alone(has_open_batch=self._batch is not None)
        (replay,) = _replays(**arguments)
        try:
            surveyed = self._survey([replay])
        except NothingToScoreError as error:
            warn_once(f"This forward-only pass is Megatron's own, with no temperature and no KL. For those, {error}.")
        else:
            if surveyed.has_reference:
                self._check_passed_reference(surveyed)
            batch = RolloutBatch(self._setup, surveyed)
            batch.score_reference(held_out=True, may_stand_in=self._reference_may_stand_in())
            batch.prepare_losses()
            return batch.validate()
        with replay.schedule_for(self._chunks) as schedule:
            return schedule(
                forward_step_func=replay.forward_step,
                data_iterator=replay.rewind(may_read_on=True),
                num_microbatches=replay.num_microbatches,
                forward_only=True,
            )

    def prepare(
        self,
        *,
        forward_step_func: Callable[..., Any],
        data_iterator: Any,
        num_microbatches: int | Sequence[int],
        model: Model | None = None,
        kl_shares: Sequence[Share] | None = None,
        **schedule: Any,
    ) -> list[MiniBatch]:
        """Start a rollout batch, and run the passes that need the reference's weights or the starting ones.

        `num_microbatches` may be a list, with an entry for each optimizer step. Other keywords go to the schedule.

        `kl_shares` is for a loop that draws `kl_fraction`'s sequences itself, and puts them in their own micro-batches.
        For each optimizer step it has those micro-batches' indices and the weight of their KL, alike on all ranks.
        """
        self._check_no_batch_is_open()
        # The model may still be in evaluation mode from sampling, and these passes need the training pass's noise.
        with in_modes(self._training_modes):
            batch = self._open_batch(
                forward_step_func=forward_step_func,
                data_iterator=data_iterator,
                num_microbatches=num_microbatches,
                model=model,
                kl_shares=kl_shares,
                **schedule,
            )
        self._has_one_pass = False
        return list(batch.minibatches)

    def _open_batch(
        self, *, model: Model | None = None, kl_shares: Sequence[Share] | None = None, **arguments: Any
    ) -> RolloutBatch:
        self._check_is_ours(model)
        coef = max(self._state.coefs())
        if coef > 0 and not self._references.is_kept:
            raise ValueError("no reference was kept, because kl_coef started at 0: set kl_log_always to raise it later")
        checks.check_fraction_fits_placement(self.settings, coef=coef)
        replays = _replays(**arguments)
        shares = self._shares([replay.num_microbatches for replay in replays], kl_shares)
        surveyed = self._survey(replays)
        self._check_batch(surveyed)
        checks.check_passed_sampler(surveyed.passed, self.settings)
        for minibatch, share in zip(surveyed.minibatches, shares, strict=True):
            minibatch.share = share
        batch = RolloutBatch(self._setup, surveyed)
        batch.score_reference(held_out=False, may_stand_in=self._reference_may_stand_in())
        batch.prepare_losses()
        self._batch = batch
        self._is_past_limit = False
        self._guard.note_batch_opened()
        return batch

    def train(self, minibatch: MiniBatch) -> list[Any]:
        """Run forward and backward for one of `prepare`'s minibatches, and return what the schedule returns.

        They may come in any order and any number of times, as in PPO's epochs, but alike on all ranks.
        """
        batch = self._batch
        if batch is None or minibatch not in batch.minibatches:
            raise RuntimeError("train() takes one of the minibatches that prepare() returned, until step() ends them")
        if self._is_past_limit:
            raise RuntimeError(
                "the policy is past kl_old_limit: leave the epochs when past_limit is set, and call step()"
            )
        self._guard.check_alone(has_open_batch=self._batch is not None)
        self._training_modes = self._chunks.modes()
        index = batch.minibatches.index(minibatch)
        has_changed_mode = self._training_modes != batch.modes
        has_changed_mode = self._guard.check_same_on_all_ranks(index, has_changed_mode=has_changed_mode)
        if has_changed_mode and batch.trained:
            raise ValueError(
                "the model has gone from train() to eval() or back within one rollout batch, so the reference's "
                "pass had other noise than this one would. Keep one mode from the first train() until step()."
            )
        if has_changed_mode:
            self._state.discard()
            batch.score_reference(held_out=False, may_stand_in=False)
            batch.prepare_losses()
        results = batch.train(minibatch)
        self._after_training_pass(batch, minibatch)
        return results

    def _after_training_pass(self, batch: RolloutBatch, minibatch: MiniBatch) -> None:
        if self._old_limit is not None:
            self._is_past_limit = not batch.kl_to_old(latest=True) <= self._old_limit  # also if it is NaN
        self._guard.note_training_pass(is_rejected=self._is_past_limit)
        if not self._has_trained and not batch.has_own_view:
            self._references.check_noise_is_shared(minibatch)
        self._has_trained = True

    def evaluate(
        self,
        *,
        forward_step_func: Callable[..., Any],
        data_iterator: Any,
        num_microbatches: int,
        model: Model | None = None,
        **schedule: Any,
    ) -> dict[str, float | None]:
        """Measure the KL on held-out batches, at any time. It takes the keywords of `forward_backward`.

        It runs without dropout and never calls `loss_func`. The coefficient, the reference, the gradients and
        the model's random streams stay as they were. The metrics are equal on all ranks:

            kl/mean       the estimator's mean, in the controller's unit
            kl/ref_step   the step whose weights were the reference
            kl/tokens     how many tokens were scored
            kl/sequences  how many sequences had one

        `kl/NAME/mean`, `kl/initial` and `mismatch/*` are as `step` gives them.
        """
        self._check_is_ours(model)
        check_integer("num_microbatches", num_microbatches)
        if not self._references.is_kept:
            raise ValueError("no reference was kept, because kl_coef started at 0: set kl_log_always to evaluate")
        self._guard.check_alone(has_open_batch=self._batch is not None)
        with self._chunks.without_noise(), rewound(held_streams(self._chunks.modules())):
            surveyed = self._survey(_replays(forward_step_func, data_iterator, num_microbatches, **schedule))
            self._check_batch(surveyed)
            batch = RolloutBatch(self._setup, surveyed)
            batch.score_reference(held_out=True, may_stand_in=self._reference_may_stand_in())
            batch.score_start_weights()
        meters = self._state.meters()
        measured = batch.finish(meters)
        means = {name: value for name, value in meters.finish(updated=False).items() if name.endswith("/mean")}
        (minibatch,) = batch.minibatches
        return {
            **means,
            "kl/ref_step": None if self._state.rolling is None else self._state.rolling.source_step,
            "kl/tokens": minibatch.num_tokens,
            "kl/sequences": minibatch.num_sequences,
            **measured,
        }

    def step(self, updated: bool = True) -> dict[str, float | None]:
        """End the rollout batch: update the coefficient on every rank, advance the reference, and return metrics.

        Pass `updated=False` if all of the batch's optimizer steps were skipped. The coefficient and an EMA then stay.

        The metrics are equal on all ranks, and None where nothing was measured:

            kl/mean      the estimator's mean, with each token as the policy's first pass over it found it
            kl/controller_input  under PI control, the estimate of the true KL that it steers by
            kl/coef      the coefficient that the batch used
            kl/loss      what the KL added to the loss, as a mean over the batch's optimizer steps
            kl/ref_step  the step whose weights were the reference
            kl/initial   with kl_log_initial, k3 to step 0
            kl/old       with kl_old_limit or several training passes, their mean k3 from the old policy
            mismatch/*   with the sampler's logprobs, how far those are from the starting weights'

        Each domain has its own kl/NAME/mean, coef, ref_step and controller_input. `kl/mean` is then over the tokens
        of all domains, and `kl/coef` is None.
        """
        batch = self._batch
        if batch is None or batch.trained == 0:
            raise RuntimeError("KLRegularizer.step() follows forward_backward(), or prepare() and train()")
        if updated not in (True, False):
            raise TypeError(
                f"updated must be True or False, got {updated!r}. It is the first result of a Megatron optimizer's "
                "step(). With a torch optimizer, call step() with no argument."
            )
        self._guard.check_alone(has_open_batch=self._batch is not None)
        if not self._has_one_pass:
            self._guard.check_same_on_all_ranks(STEP)
        measured = batch.finish(self._state)
        if batch.trained > 1 or self._old_limit is not None:
            measured["kl/old"] = batch.kl_to_old(latest=False)
        num_sequences = sum(minibatch.num_sequences for minibatch in batch.minibatches)
        metrics = self._state.finish(
            updated=bool(updated), num_sequences=num_sequences, by_domain=batch.sequences_by_domain
        )
        self._close_batch()
        return {**metrics, **measured}

    def discard(self) -> None:
        """Forget a rollout batch that hasn't reached the optimizer, such as one that failed or is to be run again."""
        self._state.discard()
        if self._batch is not None:
            self._batch.release_teacher()
        self._close_batch()

    def _close_batch(self) -> None:
        self._batch = None
        self._guard.note_batch_closed()

    def sharded_state_dict(
        self, prefix: str = "kl.", sharded_offsets: tuple[Any, ...] = (), metadata: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Return all state between two rollout batches, for `dist_checkpointing.save` and `load` in any layout."""
        if self._batch is not None or sharded_offsets:
            raise RuntimeError("KLRegularizer is saved between rollout batches, after step(), and with no offsets")
        return self._state.sharded_state_dict(prefix, metadata=metadata)

    def load_state_dict(self, loaded: Mapping[str, Any]) -> None:
        """Take what `dist_checkpointing.load` made of `sharded_state_dict`. A fixed coefficient keeps its setting."""
        self._state.load_state_dict(loaded)
        self._close_batch()

    def _shares(self, counts: list[int], drawn: Sequence[Share] | None) -> list[Share]:
        """Return which of each optimizer step's `counts` micro-batches the reference scores."""
        if drawn is not None:
            with self._errors.block():
                shares = checks.checked_shares(drawn, counts=counts, fraction=self.settings.kl_fraction)
            self._guard.check_same_shares(shares)
            return shares
        multiple = self._chunks.microbatch_multiple
        return [self._state.draw_share(count, minibatch=index, multiple=multiple) for index, count in enumerate(counts)]

    def _survey(self, replays: list[Replay]) -> Survey:
        return survey(
            self._chunks,
            replays,
            self.settings,
            vocab_size=self._vocab_size,
            num_domains=len(self._state.domains),
            errors=self._errors,
        )

    def _reference_may_stand_in(self) -> bool:
        """The first batch runs both passes, to compare them. Within an open batch, the policy may have moved on."""
        return self._has_trained and self._batch is None

    def _is_ours(self, model: Model | None) -> bool:
        return model is None or Chunks(model).models == self._chunks.models

    def _check_is_ours(self, model: Model | None) -> None:
        if not self._is_ours(model):
            raise ValueError("model isn't the one that this KLRegularizer was made for")

    def _check_no_batch_is_open(self) -> None:
        if self._batch is not None:
            raise RuntimeError("the last rollout batch is still open: call KLRegularizer.step() after the optimizer's")
        self._guard.check_alone(has_open_batch=self._batch is not None)

    def _check_passed_reference(self, surveyed: Survey) -> None:
        precomputed = self._references.precomputed
        checks.check_passed_reference(surveyed.passed, term=self._setup.term, precomputed=precomputed)

    def _check_batch(self, surveyed: Survey) -> None:
        self._check_passed_reference(surveyed)
        if self._state.domains and "domain_ids" not in surveyed.passed:
            raise ValueError("with domains, the forward step passes domain_ids= [b, s] to the model")
        # A loop that masks by labels of -100 may have a batch without any, later on.
        self._has_seen_mask |= surveyed.has_mask
        if self._references.is_kept and not self._has_seen_mask:
            raise ValueError(
                "the model got no loss_mask= and no label of -100, so the KL would cover prompts and padding too. "
                "Pass the mask of your loss to the model as loss_mask=, also if it is 1 everywhere."
            )


def _replays(
    forward_step_func: Callable[..., Any], data_iterator: Any, num_microbatches: int | Sequence[int], **schedule: Any
) -> list[Replay]:
    """Return one for each optimizer step."""
    counts = num_microbatches if isinstance(num_microbatches, Sequence) else [num_microbatches]
    if not counts:
        raise ValueError("num_microbatches is an empty list: it needs an entry for each optimizer step")
    counts = [check_integer("num_microbatches", count) for count in counts]
    return [Replay(forward_step_func, data_iterator, num_microbatches=count, schedule=schedule) for count in counts]


def _true_vocab_size(chunks: Chunks, vocab_size: int | None) -> int:
    padded = chunks.models[0].vocab_size
    if vocab_size is None:
        return padded
    if check_integer("vocab_size", vocab_size) > padded:
        raise ValueError(f"vocab_size is {vocab_size}, but the model has only {padded} tokens")
    return vocab_size
