"""Score the same examples under two models, and take the exact divergence between them."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from megatron_kl.app.model.batches import VARIABLE_SHAPES, Example, collate, responses
from megatron_kl.app.options import ScoreOptions
from megatron_kl.mcore.head.head import Head, Task
from megatron_kl.mcore.head.resplit import Resplit
from megatron_kl.mcore.head.teacher import Teacher
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.step.passes import run_pass
from megatron_kl.mcore.step.replay import Replay
from megatron_kl.mcore.step.survey import survey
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
    """Return, on the last stage, the fields that `score` adds for each response token. This is a collective."""
    settings = RegularizerSettings(temperature=options.temperature, kl_fp32_logits=True)
    fields = ["loss_mask", "keep_ids"] if has_keep_sets else ["loss_mask"]
    batches = [collate(examples, fields, options, policy) for examples in microbatches]
    iterators = [iter(batches) for _ in policy.wrapped]
    replay = Replay(_forward_step, iterators, num_microbatches=len(batches), schedule=VARIABLE_SHAPES)
    (minibatch,) = survey(policy, [replay], settings, vocab_size=vocab_size).minibatches
    requests = [micro.request for micro in minibatch.microbatches]
    reference_head = Head.of(reference, settings, vocab_size=vocab_size)
    policy_head = Head.of(policy, settings, vocab_size=vocab_size)

    teacher = Teacher(borrowed=False, resplit=Resplit.between(teacher=reference, policy=policy))
    tasks = [Task(request._replace(top_k=options.ref_top_k), keep=teacher) for request in requests]
    with reference.scoring():
        references = run_pass([replay], reference, reference_head, tasks, shares_draws=False).scored

    requests = [request._replace(estimator=options.kl_estimator, jsd_beta=options.kl_jsd_beta) for request in requests]
    # The divergence to the reference's top k scores the policy's hidden states once more.
    keep = None if options.ref_top_k is None else Teacher(borrowed=False)
    tasks = [
        Task(request._replace(entropy=True), teacher=result.kept, keep=keep)
        for request, result in zip(requests, references, strict=True)
    ]
    with policy.scoring():
        policies = run_pass([replay], policy, policy_head, tasks).scored

    scored = []
    for request, (ref_scores, _), (scores, kept) in zip(requests, references, policies, strict=True):
        assert policy_head is not None and ref_scores is not None and scores is not None
        columns = {
            "policy_logprobs": scores.logprobs,
            "ref_logprobs": ref_scores.logprobs,
            "entropy": scores.entropy,
            "kl": scores.kl,
        }
        if kept is not None:
            top_k: dict[str, Any] = {"ref_top_ids": ref_scores.top_ids, "ref_top_logprobs": ref_scores.top_logprobs}
            request = request._replace(rest=options.kl_rest, gathered=None, **top_k)
            columns |= {**top_k, "ref_top_kl": policy_head.score(kept, request).kl}
        scored.append(columns)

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
