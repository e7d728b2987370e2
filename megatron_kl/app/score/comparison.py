"""Score the same examples under two models, and take the exact KL between them."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from megatron_kl.app.model.batches import VARIABLE_SHAPES, Example, collate, responses
from megatron_kl.app.model.layout import Layout
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.model.head import Head
from megatron_kl.mcore.model.request import HeadInput, Request
from megatron_kl.mcore.model.teacher import Teacher
from megatron_kl.mcore.regularizer.microbatch import ReferenceScores
from megatron_kl.mcore.regularizer.replay import Replay
from megatron_kl.mcore.regularizer.survey import survey
from megatron_kl.ops.divergences import REVERSE_KL
from megatron_kl.settings import RegularizerSettings

FIELDS = ("policy_logprobs", "ref_logprobs", "entropy", "kl")


def compare(
    policy: Chunks,
    reference: Chunks,
    microbatches: Sequence[Sequence[Example]],
    layout: Layout,
    *,
    temperature: float,
    vocab_size: int,
) -> list[dict[str, list[float]]]:
    """`FIELDS` for each response token of each example, in order, on the last pipeline stage. A collective."""
    settings = RegularizerSettings(temperature=temperature, kl_fp32_logits=True)
    batches = [collate(examples, ["loss_mask"], layout, policy) for examples in microbatches]
    iterators = [iter(batches) for _ in policy.wrapped]
    replay = Replay(_forward_step, iterators, num_microbatches=len(batches), schedule=VARIABLE_SHAPES)
    (minibatch,) = survey(policy, [replay], settings, vocab_size=vocab_size).minibatches
    requests = [
        Request(labels=micro.labels, mask=micro.mask, temperature=temperature) for micro in minibatch.microbatches
    ]
    reference_head = Head.of(reference, settings, vocab_size=vocab_size)
    policy_head = Head.of(policy, settings, vocab_size=vocab_size)
    teacher = Teacher(borrowed=False)

    def score_reference(index: int, given: HeadInput) -> ReferenceScores:
        assert reference_head is not None
        logprobs = reference_head.score(given, requests[index]).logprobs
        return ReferenceScores(logprobs=logprobs, teacher=teacher.keep(given))

    references = replay.score(reference, reference_head, score_reference)

    def score_policy(index: int, given: HeadInput) -> dict[str, Tensor | None]:
        assert policy_head is not None
        found = references[index]
        request = dataclasses.replace(requests[index], estimator=REVERSE_KL, teacher=found.teacher, entropy=True)
        scores = policy_head.score(given, request)
        return dict(zip(FIELDS, (scores.logprobs, found.logprobs, scores.entropy, scores.kl), strict=True))

    results = []
    for index, columns in enumerate(replay.score(policy, policy_head, score_policy)):
        examples = microbatches[index]
        rows: list[dict[str, list[float]]] = [{} for _ in examples]
        for name, values in columns.items():
            assert values is not None
            parts = responses(values, minibatch.microbatches[index].sequences, examples, layout)
            for row, part in zip(rows, parts, strict=True):
                row[name] = part.tolist()
        results += rows
    return results


def _forward_step(data: Iterator[dict[str, Any]], model: Any) -> tuple[Tensor, None]:
    return model(**next(data)), None
