"""Score the same examples under two models, and take the exact divergence between them."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from megatron_kl.app.model.batches import VARIABLE_SHAPES, Example, collate, responses
from megatron_kl.app.options import ScoreOptions
from megatron_kl.mcore.head.head import Head
from megatron_kl.mcore.head.request import HeadInput
from megatron_kl.mcore.head.resplit import Resplit
from megatron_kl.mcore.head.teacher import Teacher
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.step.inputs import logprobs_request
from megatron_kl.mcore.step.replay import Replay
from megatron_kl.mcore.step.survey import survey
from megatron_kl.ops.scores import Scores
from megatron_kl.settings import RegularizerSettings

Scored = dict[str, list[Any]]


def compare(
    policy: Chunks,
    reference: Chunks,
    microbatches: Sequence[Sequence[Example]],
    options: ScoreOptions,
    *,
    vocab_size: int,
    has_keep_sets: bool,
) -> list[Scored]:
    """The fields that `score` adds for each response token of each example, on the last stage. A collective."""
    settings = RegularizerSettings(temperature=options.temperature, kl_fp32_logits=True)
    fields = ["loss_mask", "keep_ids"] if has_keep_sets else ["loss_mask"]
    batches = [collate(examples, fields, options, policy) for examples in microbatches]
    iterators = [iter(batches) for _ in policy.wrapped]
    replay = Replay(_forward_step, iterators, num_microbatches=len(batches), schedule=VARIABLE_SHAPES)
    (minibatch,) = survey(policy, [replay], settings, vocab_size=vocab_size).minibatches
    requests = [logprobs_request(micro, temperature=options.temperature) for micro in minibatch.microbatches]
    reference_head = Head.of(reference, settings, vocab_size=vocab_size)
    policy_head = Head.of(policy, settings, vocab_size=vocab_size)
    teacher = Teacher(borrowed=False, resplit=Resplit.between(teacher=reference, policy=policy))

    def score_reference(index: int, given: HeadInput) -> tuple[Scores, HeadInput]:
        assert reference_head is not None
        scores = reference_head.score(given, dataclasses.replace(requests[index], top_k=options.ref_top_k))
        return scores, teacher.keep(given)

    with reference.scoring():
        references = replay.score(reference, reference_head, score_reference, shares_draws=False)

    def score_policy(index: int, given: HeadInput) -> dict[str, Tensor | None]:
        assert policy_head is not None
        found, kept = references[index]
        request = dataclasses.replace(requests[index], estimator=options.kl_estimator, jsd_beta=options.kl_jsd_beta)
        scores = policy_head.score(given, dataclasses.replace(request, teacher=kept, entropy=True))
        columns = {
            "policy_logprobs": scores.logprobs,
            "ref_logprobs": found.logprobs,
            "entropy": scores.entropy,
            "kl": scores.kl,
        }
        if options.ref_top_k is None:
            return columns
        request = dataclasses.replace(
            request, rest=options.kl_rest, ref_top_ids=found.top_ids, ref_top_logprobs=found.top_logprobs
        )
        return {
            **columns,
            "ref_top_ids": found.top_ids,
            "ref_top_logprobs": found.top_logprobs,
            "ref_top_kl": policy_head.score(given, request).kl,
        }

    with policy.scoring():
        scored = replay.score(policy, policy_head, score_policy)
    results = []
    for index, columns in enumerate(scored):
        examples = microbatches[index]
        rows: list[Scored] = [{} for _ in examples]
        for name, values in columns.items():
            assert values is not None
            parts = responses(values, minibatch.microbatches[index].sequences, examples, options)
            for row, part in zip(rows, parts, strict=True):
                row[name] = part.tolist()
        results += rows
    return results


def _forward_step(data: Iterator[dict[str, Any]], model: Any) -> tuple[Tensor, None]:
    return model(**next(data)), None
