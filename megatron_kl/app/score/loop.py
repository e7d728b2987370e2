"""Score a file of rollouts under two models, one window of it at a time."""

import contextlib
import functools
import itertools
import json
import math
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.core import parallel_state

from megatron_kl._support import require
from megatron_kl.app import job
from megatron_kl.app.files import written_whole
from megatron_kl.app.model import build
from megatron_kl.app.model.batches import Example, padded_length
from megatron_kl.app.model.folder import ModelFiles
from megatron_kl.app.options import ScoreOptions
from megatron_kl.app.score.comparison import compare
from megatron_kl.app.score.summary import Summary
from megatron_kl.data import foreign
from megatron_kl.data.rollouts import Rollout, read_rollouts
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.ops import groups

Scored = dict[str, list[float]]


def _rollouts(options: ScoreOptions, model: ModelFiles) -> Iterator[Rollout]:
    tokenize = functools.partial(model.tokenizer.encode, add_special_tokens=False) if options.retokenize else None
    reading = foreign.Options(options.temperature, options.vllm_logprobs, options.reward_key, tokenize)
    return read_rollouts(Path(str(options.rollouts)), vocab_size=model.architecture.vocab_size, options=reading)


def _check_and_count(rollouts: Iterator[Rollout], options: ScoreOptions) -> int:
    """Read the file once beforehand, so that a bad last line doesn't cost hours."""
    count = 0
    faults = 0
    first = ""
    for rollout in rollouts:
        count += 1
        if rollout.logprobs_fault:
            faults = faults + 1
            first = first or f"{rollout.where}: {rollout.logprobs_fault}"
        if options.max_tokens and padded_length(_example(rollout), options) > options.max_tokens:
            raise ValueError(f"{rollout.where}: the rollout is longer than --max-tokens {options.max_tokens}")
    if faults:
        warnings.warn(
            f"The mismatch leaves out {faults} rollout(s) with unusable sampler logprobs. {first}.", stacklevel=1
        )
    return count


def _example(rollout: Rollout) -> Example:
    return Example(rollout.prompt_ids, rollout.response_ids, {"loss_mask": [1] * len(rollout.response_ids)})


def _score_window(
    window: list[Rollout], policy: Chunks, reference: Chunks, options: ScoreOptions, vocab_size: int
) -> list[Scored]:
    examples = [_example(rollout) for rollout in window]
    dp_rank = parallel_state.get_data_parallel_rank()
    plan = job.plan([padded_length(example, options) for example in examples], options)
    share = [[examples[index] for index in micro] for micro in plan.steps[0][dp_rank]]
    mine = compare(policy, reference, share, options, temperature=options.temperature, vocab_size=vocab_size)
    gathered = groups.gather_objects({dp_rank: mine} if policy.counts_sequences else {}, policy.world)
    by_rank = {rank: scores for part in gathered for rank, scores in part.items()}
    return plan.restore([by_rank[rank] for rank in sorted(by_rank)])


def _line(rollout: Rollout, scores: Scored, temperature: float, decode: Callable[[int], str] | None) -> str:
    if not all(math.isfinite(value) for values in scores.values() for value in values):
        raise ValueError(
            f"{rollout.where}: a model's output isn't finite. Check its weights, or try --dtype bf16 or fp32."
        )
    added: dict[str, Any] = {**scores, "temperature": temperature}
    if decode is not None:
        added["response_tokens"] = [decode(token) for token in rollout.response_ids]
    return json.dumps(foreign.with_fields(rollout.fields, added), ensure_ascii=False, default=str) + "\n"


def score(options: ScoreOptions) -> None:
    world = dist.group.WORLD
    first = dist.get_rank() == 0
    output = Path(str(options.output))
    with contextlib.ExitStack() as stack:
        with groups.failing_together(world):
            tqdm = require("tqdm", "train").tqdm
            model = ModelFiles(str(options.model))
            other = ModelFiles(str(options.ref_model))
            model.check_same_vocabulary(other)
            for each in (model, other):
                build.check_fit(each.architecture, options)
            if output.resolve() == Path(str(options.rollouts)).resolve():
                raise ValueError("--output is the file of --rollouts: choose another name")
            total = _check_and_count(_rollouts(options, model), options) if first else None
            file = stack.enter_context(written_whole(output)) if first else None
            decode = functools.cache(lambda token: model.tokenizer.decode([token])) if model.has_tokenizer else None
        build.start_model_parallel(options, timeout=options.timeout)
        policy, reference = (Chunks(build.build_model(each.folder, options)) for each in (model, other))
        rollouts = _rollouts(options, model)
        summary = Summary()
        bar = stack.enter_context(tqdm(total=total, unit="rollout", disable=not first))
        while window := list(itertools.islice(rollouts, options.batch_size)):
            results = _score_window(window, policy, reference, options, model.architecture.vocab_size)
            with groups.failing_together(world):
                for rollout, scores in zip(window, results, strict=True):
                    if file is not None:
                        file.write(_line(rollout, scores, options.temperature, decode))
                        summary.add(rollout, scores)
            bar.update(len(window))
    if first:
        with written_whole(output.with_name(f"{output.stem}.summary.json")) as summary_file:
            json.dump(summary.result(), summary_file, indent=2)
        print(summary.text())
