"""Score a file under two models, one batch of it at a time."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from megatron_kl._support import require
from megatron_kl.app import inputs, job
from megatron_kl.app.model.batches import Example, check_max_tokens, padded_length
from megatron_kl.app.model.folder import ModelFiles
from megatron_kl.app.model.vocabulary import check_same_meaning, shared_vocab_size, tokenizer_fingerprint
from megatron_kl.app.options import ScoreOptions
from megatron_kl.app.score.heads import Scored
from megatron_kl.app.score.megatron_pair import MegatronPair
from megatron_kl.app.score.output import Output
from megatron_kl.app.score.padding import with_less_padding
from megatron_kl.app.score.source import Source
from megatron_kl.app.score.summary import Summary
from megatron_kl.app.score.transformers_pair import TransformersPair
from megatron_kl.data.rollouts import Rollout
from megatron_kl.distributed import groups
from megatron_kl.ops.divergences import is_dense
from megatron_kl.rl.dispatch import Dispatch
from megatron_kl.rl.kl_term import KLTerm

# Roughly how many tokens cost as much as starting another pass over a model.
_CPU_PASS_TOKENS = 64
_GPU_PASS_TOKENS = 1024


def _check_divergence(options: ScoreOptions) -> str:
    if not is_dense(options.kl_estimator):
        raise ValueError(
            f"score's --kl-estimator is full, forward or jsd, got {options.kl_estimator}. The summary always has the "
            "sampled k1, k2 and k3."
        )
    term = KLTerm.choose(
        placement="loss",
        estimator=options.kl_estimator,
        off_policy_ratio=False,
        jsd_beta=options.kl_jsd_beta,
        rest=options.kl_rest,
    )
    return term.estimator


def _length(rollout: Rollout) -> int:
    return len(rollout.prompt_ids) + len(rollout.response_ids)


def _check_context(rollout: Rollout, models: Sequence[ModelFiles]) -> None:
    """RoPE as we map it goes on beyond the context. transformers' models may fail there, or start to keep state."""
    length = _length(rollout)
    for model in models:
        if model.context is not None and length > model.context:
            problem = f"{rollout.where}: the sequence has {length} tokens, but {model.name} takes {model.context}"
            if model.unmapped_because:
                raise ValueError(f"{problem}. Shorten the row, or remove it.")
            warnings.warn(f"{problem}. It is scored whole.", stacklevel=1)


def _check_and_count(rollouts: Iterator[Rollout], options: ScoreOptions, models: Sequence[ModelFiles]) -> int:
    """Read the file once beforehand, so that a bad last line doesn't cost hours."""
    count = 0
    faults = 0
    first = ""
    longest = None
    for rollout in rollouts:
        count += 1
        if rollout.logprobs_fault:
            faults += 1
            first = first or f"{rollout.where}: {rollout.logprobs_fault}"
        check_max_tokens(rollout.where, _example(rollout), options, max_tokens=options.max_tokens)
        longest = max(longest or rollout, rollout, key=_length)
    if longest is None:
        raise ValueError(f"{options.rollouts} holds nothing to score")
    _check_context(longest, models)
    if faults:
        warnings.warn(
            f"The mismatch leaves out {faults} rollout(s) with unusable sampler logprobs. {first}.", stacklevel=1
        )
    return count


def _example(rollout: Rollout) -> Example:
    everything = {"loss_mask": [1] * len(rollout.response_ids)}
    return Example(rollout.prompt_ids, rollout.response_ids, everything, keep_sets=rollout.keep_sets)


def _plan(lengths: list[int], options: ScoreOptions) -> Dispatch:
    plan = job.plan(lengths, options)
    if options.packed:
        return plan
    pass_tokens = _GPU_PASS_TOKENS if torch.cuda.is_available() else _CPU_PASS_TOKENS
    return with_less_padding(plan, lengths, pass_tokens=pass_tokens, multiple=options.pp if options.vpp > 1 else 1)


def _score_batch(batch: list[Rollout], pair: MegatronPair | TransformersPair, options: ScoreOptions) -> list[Scored]:
    examples = [_example(rollout) for rollout in batch]
    plan = _plan([padded_length(example, options) for example in examples], options)
    share = [[examples[index] for index in micro] for micro in plan.steps[0][pair.dp_rank]]
    has_keep_sets = any(rollout.keep_sets is not None for rollout in batch)
    mine = pair.compare(share, has_keep_sets=has_keep_sets)
    gathered = groups.gather_objects({pair.dp_rank: mine} if pair.reports else {}, dist.group.WORLD)
    by_rank = {rank: scores for part in gathered for rank, scores in part.items()}
    return plan.restore([by_rank[rank] for rank in sorted(by_rank)])


def _about_scores(options: ScoreOptions, model: ModelFiles, other: ModelFiles) -> dict[str, Any]:
    """Return what `train` needs to know before it takes a line's logprobs for its reference."""
    about: dict[str, Any] = {"temperature": options.temperature, "ref_end_ids": sorted(other.stop_tokens())}
    if options.ref_top_k and (tokenizer := tokenizer_fingerprint(model) or tokenizer_fingerprint(other)):
        about["ref_top_tokenizer"] = tokenizer
    return about


def score(options: ScoreOptions) -> None:
    world = dist.group.WORLD
    first = dist.get_rank() == 0
    with contextlib.ExitStack() as stack:
        with groups.failing_together(world):
            tqdm = require("tqdm", "train").tqdm
            divergence = _check_divergence(options)
            model = ModelFiles(str(options.model), any_architecture=True)
            other = ModelFiles(str(options.ref_model), any_architecture=True)
            vocab_size = shared_vocab_size(model, other)
            if (options.ref_top_k or 0) > vocab_size:
                raise ValueError(f"--ref-top-k {options.ref_top_k} is more than the vocabulary's {vocab_size} tokens")
            about = _about_scores(options, model, other)
            kind = TransformersPair if model.unmapped_because or other.unmapped_because else MegatronPair
            kind.check(model, other, options)
            summary = Summary(divergence)
            source = Source(options, model, other, vocab_size=vocab_size)
            tokenizer = source.tokenizing.tokenizer if source.tokenizing.has_tokenizer else None
            output = Output(options, summary, about=about, tokenizer=tokenizer)
            if first:
                stack.enter_context(output.writing(inputs.all_files(options, model, other)))
            total = _check_and_count(source.rollouts(quiet=False), options, [model, other]) if first else None
            if first:
                again = source.rollouts(quiet=True)  # read only if the added tokens differ
                check_same_meaning(model, other, ((row.where, [*row.prompt_ids, *row.response_ids]) for row in again))
        pair = kind(model, other, options, vocab_size=vocab_size)
        rollouts = source.rollouts(quiet=True)
        bar = stack.enter_context(tqdm(total=total, unit="rollout", disable=not first))
        while batch := list(itertools.islice(rollouts, options.batch_size)):
            results = _score_batch(batch, pair, options)
            with groups.failing_together(world):
                if first:
                    for rollout, scores in zip(batch, results, strict=True):
                        output.add(rollout, scores)
            bar.update(len(batch))
        with groups.failing_together(world):
            stack.close()
    if first:
        print(summary.text())
