"""Choose and check the reference that a file of rollouts brings along: its logprobs, its top k, or both."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from megatron_kl._limits import MAX_DISAGREEMENT
from megatron_kl.app.model.folder import ModelFiles
from megatron_kl.app.model.vocabulary import tokenizer_fingerprint
from megatron_kl.app.options import TrainOptions
from megatron_kl.data.rollouts import Rollout
from megatron_kl.data.token_sets import TopLogprobs
from megatron_kl.flags import flag
from megatron_kl.ops.checks import KEEP_SETS_HIDE_THE_REST
from megatron_kl.ops.divergences import is_dense
from megatron_kl.settings import SCHEDULE_SETTINGS

_MEND = "Score the file again, or pass --no-precomputed-reference."


def other_reference(options: TrainOptions) -> str | None:
    """Return the flag that names a reference with weights."""
    return next((flag(name) for name in ("ref_model", *SCHEDULE_SETTINGS) if getattr(options, name) is not None), None)


def reference_fields(rollouts: Sequence[Rollout], options: TrainOptions, model: ModelFiles) -> list[str]:
    """Return which of "ref_logprobs" and "ref_top_ids" the run uses, if any, and check every rollout for them."""
    has_logprobs = options.uses_kl and any(rollout.ref_logprobs is not None for rollout in rollouts)
    has_top = any(rollout.ref_top is not None for rollout in rollouts)
    if not options.precomputed_reference or not (has_logprobs or has_top):
        return []
    if other := other_reference(options):
        raise ValueError(
            f"{other} conflicts with the {'ref_logprobs' if has_logprobs else 'ref_top_logprobs'} in "
            f"{options.rollouts}: leave it out, or pass --no-precomputed-reference"
        )
    if options.samples_rest:
        if not has_top:
            raise ValueError(f"--kl-rest sampled needs a teacher's top logprobs, and {options.rollouts} has none")
        _check_top(rollouts, options, model)
        for rollout in rollouts:
            _check_sampled_rest(rollout)
        return ["ref_top_ids", "ref_logprobs"]
    dense = options.kl_placement == "loss" if options.kl_estimator is None else is_dense(options.kl_estimator)
    if dense and has_top:
        _check_top(rollouts, options, model)
        return ["ref_top_ids"]
    if not has_logprobs:
        raise ValueError(
            f"{options.rollouts} has a teacher's top-k, which needs --kl-estimator forward, reverse or jsd in the loss"
        )
    if is_dense(options.kl_estimator):
        raise ValueError(
            f"--kl-estimator {options.kl_estimator} needs more than the ref_logprobs in {options.rollouts}: score the "
            "file with --ref-top-k, or pass --ref-model and --no-precomputed-reference"
        )
    _check_logprobs(rollouts, options)
    has_samples = all(rollout.logprobs is not None for rollout in rollouts)
    if options.kl_estimator is None and options.kl_placement == "loss" and not has_samples:
        if all(rollout.reward is None and rollout.keep_sets is None for rollout in rollouts):
            return ["ref_top_ids"]  # see `with_own_tokens_as_top`
        raise ValueError(
            f"the ref_logprobs in {options.rollouts} give a KL only on tokens that the policy sampled, and the file "
            "lacks the sampler's logprobs. If it did sample them, pass --kl-estimator k3+. If not, pass --ref-model "
            "and --no-precomputed-reference."
        )
    return ["ref_logprobs"]


def with_own_tokens_as_top(rollout: Rollout) -> Rollout:
    """Return the rollout with each token as its teacher's set of one.

    The divergence between "this token" and "any other" is exact whoever wrote the tokens, which no sampled one is.
    """
    ids = np.where(rollout.loss_mask, rollout.response_ids, -1).astype(np.int32)
    logprobs = np.array(rollout.ref_logprobs, dtype=np.float32)
    return dataclasses.replace(rollout, ref_top=TopLogprobs(ids[:, None], logprobs[:, None]))


def _check_logprobs(rollouts: Sequence[Rollout], options: TrainOptions) -> None:
    for rollout in rollouts:
        if rollout.ref_logprobs is None:
            raise ValueError(f"{rollout.where}: ref_logprobs are missing, and other rollouts have them. {_MEND}")
        if not math.isclose(temperature := rollout.temperature or 1, options.temperature):
            raise ValueError(
                f"{rollout.where}: ref_logprobs were made at temperature {temperature:g}, but this run's "
                f"temperature is {options.temperature:g}. {_MEND}"
            )
    if all(rollout.keep_sets is None and not any(rollout.ref_logprobs or []) for rollout in rollouts):
        raise ValueError(f"{rollouts[0].where}: the file's ref_logprobs are all 0, which is a placeholder. {_MEND}")


def _check_top(rollouts: Sequence[Rollout], options: TrainOptions, model: ModelFiles) -> None:
    recorded = any(rollout.ref_top_tokenizer is not None for rollout in rollouts)
    tokenizer = tokenizer_fingerprint(model) if recorded else None
    for rollout in rollouts:
        if rollout.ref_top is None:
            raise ValueError(f"{rollout.where}: the teacher's top logprobs are missing, and other rollouts have them")
        if not math.isclose(rollout.ref_top_temperature, options.temperature, rel_tol=1e-6):
            raise ValueError(
                f"{rollout.where}: the teacher's logprobs were made at temperature {rollout.ref_top_temperature:g}, "
                f"but this run's temperature is {options.temperature:g}. Pass --temperature "
                f"{rollout.ref_top_temperature:g}, or score the file again."
            )
        if tokenizer is not None and rollout.ref_top_tokenizer not in (None, tokenizer):
            raise ValueError(
                f"{rollout.where}: the teacher's logprobs were made with another tokenizer than that of {model.name}"
            )


def _check_sampled_rest(rollout: Rollout) -> None:
    assert rollout.ref_top is not None
    if rollout.keep_sets is not None:
        raise ValueError(f"{rollout.where}: {KEEP_SETS_HIDE_THE_REST}")
    if rollout.logprobs is None:
        raise ValueError(
            f"{rollout.where}: {rollout.logprobs_fault or 'the sampler logprobs are missing'}. --kl-rest sampled gives "
            "a KL only on sampled tokens, and needs the logprobs with which they were drawn."
        )
    if rollout.ref_logprobs is None:
        raise ValueError(f"{rollout.where}: --kl-rest sampled needs ref_logprobs, the teacher's logprob of each token")
    is_token = rollout.ref_top.ids == np.array(rollout.response_ids)[:, None]
    gaps = np.abs(rollout.ref_top.logprobs - np.array(rollout.ref_logprobs)[:, None])
    if (differs := (is_token & (gaps > MAX_DISAGREEMENT)).any(1)).any():
        raise ValueError(
            f"{rollout.where}: ref_logprobs and ref_top_logprobs differ at response token {differs.argmax()}, so they "
            "aren't one teacher's at one temperature"
        )
