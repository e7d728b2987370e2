"""The first step shows what start-up can't know: whether the KL acts, and whether it measures noise."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from megatron_kl.distributed import groups
from megatron_kl.hosts.common import noise
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.model.streams import model_streams

# Rounding stays below these KLs between a host's scoring and training passes, which may pack their tokens differently.
# Half precision gives about 1e-3.
_ABOVE_FP32_ROUNDING = 1e-5
_ABOVE_HALF_ROUNDING = 2e-2


class FirstStep:
    """A FirstStep checks the first optimizer step that has a scored token, if it is `pending`, and no later one.

    Inside a pass it only keeps tensors, so it adds no sync there.
    """

    def __init__(self, chunks: Chunks, *, pending: bool) -> None:
        self._chunks = chunks
        self._pending = pending
        self._forget()

    def _forget(self) -> None:
        self._num_terms = 0
        self._raises_loss: list[Tensor] = []
        self._tokens: list[Tensor] = []
        self._gaps: list[Tensor] = []

    def _random_state(self) -> list[object]:
        return [stream.get_state() for stream in model_streams(self._chunks.modules(), self._chunks.device).values()]

    def watch(self, kl: Tensor) -> None:
        """Watch for the gradient of `kl`, the per-token term that the host is about to add to its loss."""
        if self._pending:
            self._num_terms += 1
            if kl.requires_grad:
                kl.register_hook(lambda grad: self._raises_loss.append((grad > 0).any()))

    def count(self, mask: Tensor, *, logprobs: Tensor | None, old_logprobs: Tensor | None) -> None:
        """Count some of the step's tokens. Give `old_logprobs` only if they were scored on these same weights."""
        if self._pending:
            self._tokens.append((mask != 0).sum())
            if logprobs is not None and old_logprobs is not None:
                self._gaps.append(torch.where(mask != 0, logprobs.detach() - old_logprobs, 0).square().sum() / 2)

    @contextlib.contextmanager
    def checking(self, *, advice: str) -> Iterator[None]:
        """Surround an optimizer step, on every rank. `advice` ends the error about a term that missed the loss."""
        if not self._pending:
            yield
            return
        self._forget()
        before = self._random_state()
        yield
        mine: list[float] = [self._num_terms, self._random_state() != before]
        mine += [sum(part.item() for part in parts) for parts in (self._raises_loss, self._tokens, self._gaps)]
        world = self._chunks.world
        sums = torch.tensor(mine, dtype=torch.float64, device=groups.device_for(world))
        num_terms, drew_numbers, raises_loss, tokens, gap = groups.all_reduce(sums, world).tolist()
        if num_terms and not tokens:
            return
        if not raises_loss:
            raise ValueError(f"megatron-kl's KL term didn't reach the loss in the first step: {advice}")
        # Neither sign will do alone: Transformer Engine's attention advances the generator without any dropout.
        is_fp32 = self._chunks.config.params_dtype == torch.float32
        if drew_numbers and gap / tokens > (_ABOVE_FP32_ROUNDING if is_fp32 else _ABOVE_HALF_ROUNDING):
            raise ValueError(
                f"the training pass is random: it is a KL of {gap / tokens:.2g} away from the scoring pass on the same "
                f"weights. {noise.ADVICE}"
            )
        self._pending = False
