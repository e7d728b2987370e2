"""Score examples under two Megatron models, in any parallel layout."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor

from megatron_kl.app.model import build
from megatron_kl.app.model.batches import VARIABLE_SHAPES, Example, collate, responses
from megatron_kl.app.model.folder import ModelFiles
from megatron_kl.app.options import ScoreOptions
from megatron_kl.app.score.heads import Scored, Tokens, compare_heads
from megatron_kl.distributed import groups
from megatron_kl.mcore.head.head import Head, Task
from megatron_kl.mcore.head.operands import HeadInput, Operands
from megatron_kl.mcore.head.resplit import Resplit
from megatron_kl.mcore.head.teacher import Teacher
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.step.passes import run_pass
from megatron_kl.mcore.step.replay import Replay
from megatron_kl.mcore.step.survey import survey
from megatron_kl.ops.request import Request
from megatron_kl.settings import RegularizerSettings


class MegatronPair:
    """Making one is a collective, and so is `compare`. `reports` says whether this rank speaks for its replica."""

    def __init__(self, model: ModelFiles, other: ModelFiles, options: ScoreOptions, *, vocab_size: int) -> None:
        build.start_model_parallel(options, timeout=options.timeout)
        self._policy = Chunks(build.build_model(model.folder, options))
        self._reference = Chunks(build.build_model(other.folder, build.reference_layout(other.architecture, options)))
        for chunk in (*self._policy.wrapped, *self._reference.wrapped):
            chunk.eval()  # or each batch would switch every module there and back
        self._options = options
        self._vocab_size = vocab_size
        self._settings = RegularizerSettings(kl_fp32_logits=True)
        self._policy_head = Head.of(self._policy, self._settings, vocab_size=vocab_size)
        self._reference_head = Head.of(self._reference, self._settings, vocab_size=vocab_size)
        self.dp_rank: int = parallel_state.get_data_parallel_rank()
        self.reports = self._policy.counts_sequences

    @staticmethod
    def check(model: ModelFiles, other: ModelFiles, options: ScoreOptions) -> None:
        build.check_fit(model.architecture, options)
        build.reference_layout(other.architecture, options)

    def compare(self, microbatches: Sequence[Sequence[Example]], *, has_keep_sets: bool) -> list[Scored]:
        """Return each example's scores on the last stage, and nothing on the others."""
        policy = self._policy
        fields = ["loss_mask", "keep_ids"] if has_keep_sets else ["loss_mask"]
        batches = [collate(examples, fields, self._options, policy) for examples in microbatches]
        iterators = [iter(batches) for _ in policy.wrapped]
        replay = Replay(_forward_step, iterators, num_microbatches=len(batches), schedule=VARIABLE_SHAPES)
        (minibatch,) = survey(policy, [replay], self._settings, vocab_size=self._vocab_size).minibatches
        requests = [micro.request for micro in minibatch.microbatches]
        lined_up = Teacher(borrowed=False, resplit=Resplit.between(teacher=self._reference, policy=policy))
        references = _up_to_the_head(self._reference, self._reference_head, replay, requests, keep=lined_up)
        policies = _up_to_the_head(policy, self._policy_head, replay, requests, keep=Teacher(borrowed=False))

        results = []
        for index, micro in enumerate(minibatch.microbatches):
            examples = microbatches[index]
            rows: list[Scored] = [{} for _ in examples]
            for name, values in self._columns(policies[index], references[index], batches[index]).items():
                for row, part in zip(rows, responses(values, micro.sequences, examples, self._options), strict=True):
                    row[name] = part.tolist()
            results += rows
        return results

    def _columns(self, policy: Operands, reference: Operands, batch: dict[str, Any]) -> dict[str, Tensor]:
        """Return the fields as [b, s] or [b, s, K]."""
        scored = batch["loss_mask"].bool()
        places = scored.nonzero()
        tokens = Tokens(places=places, labels=batch["labels"][places.unbind(1)])
        if "keep_ids" in batch:  # the other positions have empty sets
            starts = batch["keep_offsets"][:-1].view_as(scored)[places.unbind(1)]
            offsets = torch.cat([starts, batch["keep_offsets"][-1:]])
            tokens = tokens._replace(keep_ids=batch["keep_ids"], keep_offsets=offsets)
        tp_group = self._policy.tp if groups.size(self._policy.tp) > 1 else None
        heads = self._batch_first(policy), self._batch_first(reference)
        columns = compare_heads(*heads, tokens, self._options, vocab_size=self._vocab_size, tp_group=tp_group)
        return {
            name: values.new_zeros(*scored.shape, *values.shape[1:]).index_put_(places.unbind(1), values)
            for name, values in columns.items()
        }

    def _batch_first(self, kept: Operands) -> HeadInput:
        hidden = kept.hidden.to(self._policy.device, non_blocking=True)
        if kept.sequence_parallel:
            hidden = groups.all_gather(hidden, self._policy.tp)
        return dataclasses.replace(kept, hidden=hidden.transpose(0, 1), sequence_parallel=False)


def _up_to_the_head(
    chunks: Chunks, head: Head | None, replay: Replay, requests: list[Request], *, keep: Teacher
) -> list[Any]:
    """Return each micro-batch's operands on the last stage, with the hidden states on the host."""
    tasks = [Task(request, keep=keep, with_scores=False) for request in requests]
    with chunks.scoring():
        return [result.kept for result in run_pass([replay], chunks, head, tasks, shares_draws=False).scored]


def _forward_step(data: Iterator[dict[str, Any]], model: Any) -> tuple[Tensor, None]:
    return model(**next(data)), None
