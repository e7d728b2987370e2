"""Score the same examples under two models, and take the exact KL between them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_kl.app.model.batches import VARIABLE_SHAPES, Example, collate, responses
from megatron_kl.app.model.layout import Layout
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.model.head import Head, HeadInput
from megatron_kl.mcore.regularizer.microbatch import MicroBatch
from megatron_kl.mcore.regularizer.reference_pass import forward_pass
from megatron_kl.mcore.regularizer.replay import Replay
from megatron_kl.mcore.regularizer.survey import survey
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
    replay = Replay(lambda data, model: (model(**next(data)), None), iterators, len(batches), VARIABLE_SHAPES)
    (minibatch,) = survey(policy, [replay], vocab_size, settings).minibatches
    columns: list[list[Tensor | None]] = []

    def on_reference(head: Head, micro: MicroBatch, given: HeadInput) -> None:
        micro.ref_logprobs = head.score(given, micro.labels, mask=micro.mask, temperature=temperature).logprobs
        micro.exact_reference = HeadInput(given.values.to("cpu"), given.weight)

    def on_policy(head: Head, micro: MicroBatch, given: HeadInput) -> None:
        exact: dict[str, Any] = {"estimator": "full", "exact_reference": micro.exact_reference, "entropy": True}
        scores = head.score(given, micro.labels, mask=micro.mask, temperature=temperature, **exact)
        columns.append([scores.logprobs, micro.ref_logprobs, scores.entropy, scores.kl])

    for chunks, visit in ((reference, on_reference), (policy, on_policy)):
        forward_pass(chunks, chunks.last and Head(chunks.last, settings, vocab_size=vocab_size), minibatch, visit)
    results = []
    for micro, examples, values in zip(minibatch.microbatches, microbatches, columns, strict=False):
        by_field = [responses(torch.as_tensor(value), micro.sequences, examples, layout) for value in values]
        results += [
            {name: part.tolist() for name, part in zip(FIELDS, parts, strict=True)}
            for parts in zip(*by_field, strict=True)
        ]
    return results
