"""GKD keeps the teacher's hidden states in place of its logits, and takes its divergence in the fused head."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatron_kl._support import patched
from megatron_kl.hosts.common import supervised
from megatron_kl.hosts.common.patch_points import Original, PatchPoint
from megatron_kl.hosts.ms_swift.job import TRAINERS, CanFuse, Job, deferred_heads
from megatron_kl.mcore.head.declared_loss import DeclaredLoss
from megatron_kl.mcore.head.operands import HeadInput, activations, with_activations
from megatron_kl.mcore.head.pairing import Pairing
from megatron_kl.mcore.head.resplit import Resplit
from megatron_kl.mcore.head.teacher import Teacher
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.step.loss_scale import LossScale
from megatron_kl.ops.divergences import REVERSE_KL, canonical_estimator, check_options, is_dense
from megatron_kl.ops.request import IGNORE_LABEL, Request, Scores
from megatron_kl.settings import HostSettings

_MODULE = f"{TRAINERS}.gkd_trainer"


class Distillation(Job):
    """The host's `loss_func` still adds the terms up, counts the tokens and reports."""

    @staticmethod
    def check(args: Any, settings: HostSettings) -> None:
        others = dataclasses.replace(settings, kl_estimator=None, kl_jsd_beta=HostSettings.kl_jsd_beta)
        if supervised.asks_for_kl(others) or settings.kl_coef is not None or settings.kl_plain_loss:
            raise ValueError(
                "in GKD the divergence to the teacher is the loss, with no coefficient and no reference of ours. "
                "Only kl_estimator, kl_jsd_beta and the head's settings can act there, and not kl_plain_loss."
            )
        if settings.kl_estimator:
            if not is_dense(settings.kl_estimator):
                raise ValueError(f"GKD takes kl_estimator full, forward or jsd, and not {settings.kl_estimator}")
            check_options(settings.kl_estimator, jsd_beta=settings.kl_jsd_beta, rest=settings.kl_rest)

    def __init__(self, trainer: Any, settings: HostSettings, *, can_fuse: CanFuse) -> None:
        if settings.kl_estimator:  # --beta is the teacher's share of the mixture, as kl_jsd_beta is
            ends = {REVERSE_KL: 1.0, "forward": 0.0}
            trainer.beta = ends.get(canonical_estimator(settings.kl_estimator), settings.kl_jsd_beta)
        self._chunks = Chunks(trainer.wrapped_models)
        teacher = Chunks(trainer.teacher_models or trainer.wrapped_models)
        self._resplit = Resplit.between(teacher=teacher, policy=self._chunks)
        heads = deferred_heads(trainer, settings) if can_fuse(_need_own_head(self._resplit, settings)) else {}
        self._student = heads.get(self._chunks.policies[0])
        self._teacher = heads.get(teacher.policies[0])

    def score_teacher(self, original: Original, trainer: Any, *, encoded_batches: list[dict[str, Any]]) -> None:
        head = self._teacher
        if head is None or head.head is None:
            return original()
        # Its head isn't trained before these batches are, and an offload leaves our tensor on the device.
        teacher = Teacher(borrowed=False, resplit=self._resplit)
        host = sys.modules[_MODULE]
        forward = host.forward_step_helper
        found: list[dict[str, Any]] = []

        def forward_and_keep(model: Any, inputs: dict[str, Any]) -> None:
            with head.holding_back():
                forward(model, inputs)
                assert head.held is not None
                if trainer.gkd_logits_topk is None:
                    found.append({"full_logits": teacher.keep(head.held.head_input)})
                    return
                anything = torch.zeros(head.held.shape, dtype=torch.long, device=self._chunks.device)
                scores = head.score(Request(labels=anything, top_k=trainer.gkd_logits_topk))
                found.append({"topk_logprobs": scores.top_logprobs, "topk_indices": scores.top_ids})

        with patched(host, forward_step_helper=forward_and_keep):
            original()
        for batch, fields in zip(encoded_batches, found, strict=True):
            batch["teacher_output"] = dataclasses.replace(batch["teacher_output"], **fields)

    def forward_step(self, original: Original, trainer: Any) -> Any:
        if self._student is None:
            return original()
        with self._student.holding_back():
            output, loss_func = original()
            held = self._student.held
        if held is None:  # an earlier pipeline stage
            return output, loss_func
        return output, functools.partial(self._loss, trainer, held.head_input, loss_func)

    def _loss(self, trainer: Any, student: HeadInput, loss_func: Any, stand_in: Tensor) -> Any:
        assert self._student is not None and self._student.head is not None
        head = self._student.head
        host = sys.modules[_MODULE]
        labels = loss_func.keywords["labels"]
        teacher = loss_func.keywords["teacher_output"]
        score = functools.partial(head.score, student)
        request = Request(labels=labels)
        if teacher.is_topk_mode:
            scores = score(request._replace(ids=_top_ids(teacher, labels)))
            # The host's formula renormalises over the top k, so their logprobs do as well as their logits.
            divergence = functools.partial(_top_k_loss, host.gkd_loss, scores.id_logprobs)
        else:
            sft_alpha = 0.0 if loss_func.keywords["data_source"] == "student" else max(trainer.sft_alpha, 0.0)
            scores = self._score_dense(score, request, teacher, trainer=trainer, sft_alpha=sft_alpha)
            divergence = functools.partial(_dense_loss, scores)
        with (
            patched(host, gkd_loss=divergence),
            patched(head.model, compute_language_model_loss=lambda *_: -scores.logprobs),
        ):
            return loss_func(stand_in)

    def _score_dense(
        self, score: Callable[..., Scores], request: Request, teacher: Any, *, trainer: Any, sft_alpha: float
    ) -> Scores:
        """The divergence is at the temperature, and the cross-entropy at 1."""
        rows = self._in_students_places(teacher, request.labels)
        dense = request._replace(temperature=trainer.temperature, estimator="jsd", jsd_beta=trainer.beta)
        if sft_alpha and trainer.temperature != 1:
            scores = score(dense, teacher=rows, loss=self._declared(lambda scores: scores.kl))
            plain = score(request, loss=self._declared(lambda scores: -sft_alpha * scores.logprobs))
            return dataclasses.replace(scores, logprobs=plain.logprobs)
        return score(dense, teacher=rows, loss=self._declared(lambda scores: scores.kl - sft_alpha * scores.logprobs))

    def _declared(self, per_token: Callable[..., Any]) -> DeclaredLoss | None:
        """The head then computes each logit once, and its backward pass asserts that the host's loss was this one."""
        if not torch.is_grad_enabled():
            return None
        scale = LossScale(chunks=self._chunks, num_microbatches=1, total_tokens=1)  # the host returns plain sums
        return DeclaredLoss(per_token, (), grad_scale=scale.final_gradient())

    def _in_students_places(self, teacher: Any, labels: Tensor) -> HeadInput:
        """A teacher with a prompt of its own has the same tokens in other places."""
        kept = teacher.full_logits
        if torch.equal(teacher.labels, labels):
            return kept
        sources, targets = _paired(teacher.labels, labels)
        pairing = Pairing(
            sources=sources.cpu(),
            targets=targets.cpu(),
            mask=labels != IGNORE_LABEL,
            num_with_set=0,
            exchange=None,
            tp_group=self._chunks.tp,
        )
        return pairing.spread(pairing.rows(with_activations(kept, activations(kept).to(labels.device))))


def _need_own_head(widths: Resplit, settings: HostSettings) -> dict[str, object]:
    width, teachers_width = widths.policy_width, widths.teacher_width
    if settings.kl_vocab_size is not None and settings.kl_vocab_size > min(width, teachers_width):
        raise ValueError(
            f"kl_vocab_size is {settings.kl_vocab_size}, but the student has {width} tokens "
            f"and the teacher {teachers_width}"
        )
    # The host fills the narrower model's logits up with the other's, which is no divergence of ours.
    differ = width != teachers_width and settings.kl_vocab_size is None
    feature = f"a teacher of {teachers_width} tokens for a student of {width}, with no kl_vocab_size"
    if differ and settings.kl_estimator:
        raise ValueError(f"kl_estimator can't act for {feature}: set that to the tokenizer's size")
    return {feature: differ}


def _paired(teachers_labels: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the flat places of the teacher's scored tokens and of the student's."""
    sources, targets = ((each.flatten() != IGNORE_LABEL).nonzero()[:, 0] for each in (teachers_labels, labels))
    if len(sources) != len(targets):
        raise ValueError(f"the teacher has {len(sources)} response tokens here, and the student {len(targets)}")
    return sources, targets


def _top_ids(teacher: Any, labels: Tensor) -> Tensor:
    """Return the teacher's ids [b, s, K] at the student's tokens."""
    sources, targets = _paired(labels if teacher.labels is None else teacher.labels, labels)
    ids = teacher.topk_indices.flatten(0, 1)
    placed = ids.new_zeros(labels.numel(), ids.shape[-1])
    placed[targets] = ids[sources]
    return placed.unflatten(0, labels.shape)


def _top_k_loss(gkd_loss: Any, id_logprobs: Tensor | None, stand_in: Tensor, *args: Any, **options: Any) -> Any:
    return gkd_loss(id_logprobs, *args, **options | {"gather_fn": lambda gathered, ids: gathered})


def _dense_loss(scores: Scores, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
    assert scores.kl is not None
    return scores.kl.sum(), scores.mask.sum()


PATCH_POINTS = [
    Distillation.point("gkd_trainer", "MegatronGKDTrainer._compute_teacher_logits_local", Distillation.score_teacher),
    Distillation.point("gkd_trainer", "MegatronGKDTrainer.forward_step", Distillation.forward_step),
    PatchPoint(_MODULE, "MegatronGKDTrainer.loss_func", parameters=("labels", "teacher_output", "data_source")),
    PatchPoint(_MODULE, "forward_step_helper", parameters=("model", "inputs")),
    PatchPoint(_MODULE, "gkd_loss", parameters=("student_logits", "gather_fn")),
]
