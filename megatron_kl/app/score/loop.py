"""Score a file of rollouts under two models, one window of it at a time."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.core import parallel_state

from megatron_kl._support import require
from megatron_kl.app import inputs, job
from megatron_kl.app.model import build
from megatron_kl.app.model.batches import Example, check_max_tokens, padded_length
from megatron_kl.app.model.folder import ModelFiles
from megatron_kl.app.model.vocabulary import check_same_meaning, shared_vocab_size, tokenizer_fingerprint
from megatron_kl.app.options import ScoreOptions
from megatron_kl.app.score.comparison import Scored, compare
from megatron_kl.app.score.output import Output
from megatron_kl.app.score.summary import Summary
from megatron_kl.data import formats
from megatron_kl.data.rollouts import Rollout, read_rollouts
from megatron_kl.distributed import groups
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.ops.divergences import is_dense
from megatron_kl.rl.kl_term import KLTerm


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


def _rollouts(options: ScoreOptions, model: ModelFiles, vocab_size: int, *, quiet: bool) -> Iterator[Rollout]:
    tokenize = functools.partial(model.tokenizer.encode, add_special_tokens=False) if options.retokenize else None
    reading = formats.ReadOptions(
        options.temperature, options.vllm_logprobs, options.reward_key, tokenize, uses_reference=False
    )
    return read_rollouts(Path(str(options.rollouts)), vocab_size=vocab_size, options=reading, quiet=quiet)


def _check_and_count(rollouts: Iterator[Rollout], options: ScoreOptions) -> int:
    """Read the file once beforehand, so that a bad last line doesn't cost hours."""
    count = 0
    faults = 0
    first = ""
    for rollout in rollouts:
        count += 1
        if rollout.logprobs_fault:
            faults += 1
            first = first or f"{rollout.where}: {rollout.logprobs_fault}"
        check_max_tokens(rollout.where, _example(rollout), options, max_tokens=options.max_tokens)
    if faults:
        warnings.warn(
            f"The mismatch leaves out {faults} rollout(s) with unusable sampler logprobs. {first}.", stacklevel=1
        )
    return count


def _example(rollout: Rollout) -> Example:
    everything = {"loss_mask": [1] * len(rollout.response_ids)}
    return Example(rollout.prompt_ids, rollout.response_ids, everything, keep_sets=rollout.keep_sets)


def _score_window(
    window: list[Rollout], policy: Chunks, reference: Chunks, options: ScoreOptions, vocab_size: int
) -> list[Scored]:
    examples = [_example(rollout) for rollout in window]
    dp_rank = parallel_state.get_data_parallel_rank()
    plan = job.plan([padded_length(example, options) for example in examples], options)
    share = [[examples[index] for index in micro] for micro in plan.steps[0][dp_rank]]
    has_keep_sets = any(rollout.keep_sets is not None for rollout in window)
    mine = compare(policy, reference, share, options, vocab_size=vocab_size, has_keep_sets=has_keep_sets)
    gathered = groups.gather_objects({dp_rank: mine} if policy.counts_sequences else {}, policy.world)
    by_rank = {rank: scores for part in gathered for rank, scores in part.items()}
    return plan.restore([by_rank[rank] for rank in sorted(by_rank)])


def _about_scores(options: ScoreOptions, model: ModelFiles, other: ModelFiles) -> dict[str, Any]:
    """Return what `train` needs to know before it takes a line's logprobs for its reference."""
    about: dict[str, Any] = {"temperature": options.temperature}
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
            model = ModelFiles(str(options.model))
            other = ModelFiles(str(options.ref_model))
            vocab_size = shared_vocab_size(model, other)
            if (options.ref_top_k or 0) > vocab_size:
                raise ValueError(f"--ref-top-k {options.ref_top_k} is more than the vocabulary's {vocab_size} tokens")
            about = _about_scores(options, model, other)
            build.check_fit(model.architecture, options)
            other_layout = build.reference_layout(other.architecture, options)
            summary = Summary(divergence)
            output = Output(options, summary, about=about, tokenizer=model.tokenizer if model.has_tokenizer else None)
            if first:
                stack.enter_context(output.writing(inputs.all_files(options, model, other)))
            total = _check_and_count(_rollouts(options, model, vocab_size, quiet=False), options) if first else None
            if first:
                again = _rollouts(options, model, vocab_size, quiet=True)  # read only if the added tokens differ
                check_same_meaning(model, other, ((row.where, [*row.prompt_ids, *row.response_ids]) for row in again))
        build.start_model_parallel(options, timeout=options.timeout)
        policy = Chunks(build.build_model(model.folder, options))
        reference = Chunks(build.build_model(other.folder, other_layout))
        rollouts = _rollouts(options, model, vocab_size, quiet=True)
        bar = stack.enter_context(tqdm(total=total, unit="rollout", disable=not first))
        while window := list(itertools.islice(rollouts, options.batch_size)):
            results = _score_window(window, policy, reference, options, vocab_size)
            with groups.failing_together(world):
                if first:
                    for rollout, scores in zip(window, results, strict=True):
                        output.add(rollout, scores)
            bar.update(len(window))
        with groups.failing_together(world):
            stack.close()
    if first:
        print(summary.text())
