"""Catch a loop that would train on something other than it seems to. Each error is raised on every rank."""

import dataclasses
import weakref
import zlib
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_kl._support import first_that_applies
from megatron_kl.distributed import groups
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.step.microbatch import MicroBatch, MiniBatch
from megatron_kl.rl.fraction import Share
from megatron_kl.rl.meters import flattened

STEP = -1  # in place of a minibatch's index
# The mean KL that two runs of the same kernels on the same numbers stay far below.
_FULL_PRECISION_FLOOR = 1e-5
_HALF_PRECISION_FLOOR = 1e-2


@dataclasses.dataclass
class _Use:
    """All regularizers of one model share this record."""

    batches: int = 0  # that any has opened
    is_open: bool = False
    finalised_version: int | None = None  # of gradients that must be zeroed before the next pass
    is_rejected: bool = False  # whether those are of a pass past kl_old_limit


_USES: weakref.WeakKeyDictionary[torch.nn.Module, _Use] = weakref.WeakKeyDictionary()


class CallGuard:
    """Before each training pass and each `step`, the ranks tell each other what they are about to do.

    It also keeps two regularizers of one model out of each other's way.
    """

    def __init__(self, chunks: Chunks) -> None:
        self._chunks = chunks
        self._use = _USES.setdefault(chunks.models[0], _Use())
        self._batches_seen = self._use.batches

    def check_alone(self, *, has_open_batch: bool) -> None:
        """Refuse rollout batches that overlap. A batch left open before this regularizer was made doesn't count."""
        if self._batches_seen != self._use.batches and (has_open_batch or self._use.is_open):
            raise ValueError(
                "another KLRegularizer has a rollout batch on this model at the same time. Use one for a model, with "
                "domains= for several teachers."
            )

    def note_batch_opened(self) -> None:
        self._use.batches += 1
        self._use.is_open = True
        self._batches_seen = self._use.batches

    def note_batch_closed(self) -> None:
        if self._batches_seen == self._use.batches:
            self._use.is_open = False

    def check_same_on_all_ranks(self, call: int, *, has_changed_mode: bool = False) -> bool:
        """`call` is a minibatch's index, or STEP. Return whether the model has changed its mode on any rank."""
        accumulates = call != STEP and self._holds_finalised_gradients()
        # One all-reduce takes the largest of each, and the largest -call is the smallest call.
        local = torch.tensor([call, -call, accumulates, has_changed_mode], device="cpu")
        local = local.to(self._chunks.device, non_blocking=True)
        reduced = groups.all_reduce(local, self._chunks.world, dist.ReduceOp.MAX).tolist()
        highest, negated_lowest, any_accumulates, any_has_changed_mode = reduced
        _check_same_call(lowest=-negated_lowest, highest=highest)
        if any_accumulates and self._use.is_rejected:
            raise ValueError(
                "the gradients of the pass that was past kl_old_limit haven't been zeroed, and would enter this "
                "update. Call zero_grad_buffer() before each train()."
            )
        if any_accumulates:
            raise ValueError(
                f"the gradients of the last pass haven't been zeroed. With {_why_finalised_once(self._chunks)}, "
                "Megatron would finalise them a second time, and the update would be wrong. Pass all of an optimizer "
                "step's micro-batches in one call, and call zero_grad_buffer() before it."
            )
        return bool(any_has_changed_mode)

    def check_same_shares(self, shares: Sequence[Share]) -> None:
        """Stages that ran different micro-batches would score one's activations against another's labels."""
        digest = zlib.crc32(repr(shares).encode())
        local = torch.tensor([digest, -digest], device="cpu").to(self._chunks.device, non_blocking=True)
        highest, negated_lowest = groups.all_reduce(local, self._chunks.world, dist.ReduceOp.MAX).tolist()
        if highest != -negated_lowest:
            raise ValueError("kl_shares differs between ranks: draw it from one seed, and not from each stage's own")

    def note_training_pass(self, *, is_rejected: bool) -> None:
        self._use.is_rejected = is_rejected
        gradients = self._chunks.grad_buffers() if is_rejected or _why_finalised_once(self._chunks) else []
        self._use.finalised_version = gradients[0]._version if gradients else None

    def _holds_finalised_gradients(self) -> bool:
        if self._use.finalised_version is None:
            return False
        gradients = self._chunks.grad_buffers()
        # Zeroing them counts as a new version, which spares an ordinary loop a look at their values.
        return gradients[0]._version == self._use.finalised_version and any(each.any() for each in gradients)


def _check_same_call(*, lowest: int, highest: int) -> None:
    if lowest == highest:
        return
    if lowest == STEP:
        raise ValueError(
            f"some ranks call step() while others train minibatch {highest}: decide when to leave the epochs from a "
            "value that is reduced over all ranks"
        )
    raise ValueError(
        f"some ranks train minibatch {lowest} and some {highest}, but a minibatch's loss is normalised over all "
        "ranks: shuffle them with the same seed everywhere"
    )


def _why_finalised_once(chunks: Chunks) -> str | None:
    """Say what makes `finalize_model_grads` change a gradient that it has finalised before, if anything does."""
    config = chunks.config
    if config.finalize_model_grads_func is None:
        return None
    shares_embedding = chunks.models[0].share_embeddings_and_output_weights or config.mtp_num_layers
    reasons = {
        "calculate_per_token_loss": config.calculate_per_token_loss,
        "an embedding on several pipeline stages": shares_embedding and groups.size(chunks.pp) > 1,
        "norms that are summed over tensor-parallel ranks": groups.size(chunks.tp) > 1
        and (config.sequence_parallel or config.qk_layernorm),
        "the distributed optimizer": chunks.ddp_option("use_distributed_optimizer") and groups.size(chunks.dp_cp) > 1,
        "expert parallelism": config.expert_model_parallel_size > 1
        or config.expert_tensor_parallel_size != config.tensor_model_parallel_size,
    }
    return first_that_applies(reasons)


def kl_above_rounding(per_token: list[Tensor], chunks: Chunks, *, num_tokens: int) -> float | None:
    """Return the mean KL over the whole job, unless rounding could explain it. This is a collective."""
    total = torch.zeros((), dtype=torch.float64, device=chunks.device)
    if chunks.counts_tokens:
        total += flattened(per_token).sum()
    kl = groups.all_reduce(total, chunks.world).item() / max(num_tokens, 1)
    config = chunks.config
    is_rounded = config.params_dtype != torch.float32 or config.fp16 or config.bf16 or config.enable_autocast
    floor = _HALF_PRECISION_FLOOR if is_rounded or torch.is_autocast_enabled() else _FULL_PRECISION_FLOOR
    return kl if kl > floor else None


def check_equal_models_agree(minibatch: MiniBatch, chunks: Chunks, *, domains: list[int]) -> None:
    """The same weights have scored these `domains` of `minibatch` as the reference and as the policy."""
    per_token = [_within(domains, micro, _divergence(micro)) * minibatch.share.weight for micro in minibatch.in_share()]
    if kl := kl_above_rounding(per_token, chunks, num_tokens=minibatch.num_tokens):
        raise ValueError(
            f"the reference has the policy's own weights, yet the KL between them is {kl:.3g}. The model or the "
            "forward step has noise that can't be repeated for the reference, and that would count as divergence. "
            "Draw it from torch's, NumPy's or Python's generator, or from one that a module holds as an attribute."
        )


def _within(domains: list[int], micro: MicroBatch, values: Tensor) -> Tensor:
    if micro.domain_ids is None:
        return values
    return sum((torch.where(micro.domain_ids == domain, values, 0) for domain in domains), torch.zeros_like(values))


def _divergence(micro: MicroBatch) -> Tensor:
    assert micro.measured is not None
    if micro.measured.dense_kl is not None:
        return micro.measured.dense_kl.abs()
    assert micro.ref_logprobs is not None
    return (micro.measured.logprobs - micro.ref_logprobs).square() / 2
