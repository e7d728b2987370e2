"""The GEMMs of a head that finishes each chunk of rows, forward and backward, before it begins the next."""

import math

import torch
from torch import Tensor

from megatron_kl._support import check_integer
from megatron_kl.ops.checks import wants_gradient
from megatron_kl.ops.divergences import is_dense
from megatron_kl.ops.gemm import matmul_into
from megatron_kl.ops.hidden import Hidden
from megatron_kl.ops.logits import Logits

# Each chunk reads the weight three times, and reads and writes its fp32 gradient. This many rows hide that.
_GPU_CHUNK = 2048
_CPU_CHUNK = 512
_FP16_PEAK_EXPONENT = 14  # fp16 ends just below 2^16
_LEAST_PEAK = 2.0**-60  # keeps the scale, and its product with the weight's gradient, far from fp32's end


class ChunkHead:
    """A ChunkHead makes each chunk's logits in buffers that it reuses, and sums what follows from their gradient.

    Attributes:
        grad_hidden: This shard's part of the gradient of `hidden`, in fp32. It is None if it isn't wanted.
        grad_weight: The weight's gradient in fp32, likewise.
        adds_to_weight_grad: Whether that is the source's `weight_grad` itself.
    """

    def __init__(
        self,
        source: Hidden,
        *,
        hidden: Tensor,
        ref_hidden: Tensor | None,
        estimator: str | None,
        grad_scale: Tensor | None,
    ) -> None:
        """`hidden` and `ref_hidden` [n, H] are the rows to score, without a graph."""
        weight = source.weight.detach()
        self._hidden = hidden
        self._weight = weight
        self._ref_hidden = ref_hidden
        self._ref_weight = None if source.ref_weight is None else source.ref_weight.detach()
        self._wants_gradient = wants_gradient(source.hidden, source.weight)
        self._rounds = not (source.fp32_logits or is_dense(estimator))
        # The loss scale that keeps a gradient within fp16's range isn't known yet, so each chunk chooses its own.
        self._rescales = self._wants_gradient and weight.dtype == torch.float16 and grad_scale is None

        dtype = weight.dtype if self._rounds and not self._rescales else torch.float32
        self._rows = _chunk_rows(len(hidden), source, widens=dtype != weight.dtype)
        self._logits = weight.new_empty(self._rows, len(weight), dtype=dtype)
        self._narrow = None  # a GEMM's operand, where the logits have another dtype
        if self._wants_gradient and dtype != weight.dtype:
            self._narrow = weight.new_empty(self._rows, len(weight))
        self._ref_logits = None
        if self._ref_weight is not None:
            self._ref_logits = weight.new_empty(self._rows, len(self._ref_weight), dtype=torch.float32)

        self.grad_hidden = torch.empty_like(hidden, dtype=torch.float32) if wants_gradient(source.hidden) else None
        self.grad_weight = None
        self.adds_to_weight_grad = grad_scale is not None and source.weight_grad is not None
        if wants_gradient(source.weight) and self.adds_to_weight_grad:
            self.grad_weight = source.weight_grad
        elif wants_gradient(source.weight):
            self.grad_weight = weight.new_empty(weight.shape, dtype=torch.float32)

    def spans(self) -> list[slice]:
        """Return each chunk's rows. Without any rows there is one empty chunk."""
        count = len(self._hidden)
        return [slice(begin, min(begin + self._rows, count)) for begin in range(0, max(count, 1), self._rows)]

    def logits(self, span: slice) -> Logits:
        """Return a chunk's logits, as a leaf that its gradient may overwrite. They last until the next call."""
        hidden = self._hidden[span]
        logits = self._logits[: len(hidden)]
        if self._rounds and self._narrow is not None:
            logits.copy_(matmul_into(self._narrow[: len(hidden)], hidden, self._weight.T))
        else:
            matmul_into(logits, hidden, self._weight.T)
        ref_logits = None
        if self._ref_logits is not None and self._ref_hidden is not None and self._ref_weight is not None:
            ref_logits = matmul_into(self._ref_logits[: len(hidden)], self._ref_hidden[span], self._ref_weight.T)
        return Logits(logits=logits.detach().requires_grad_(self._wants_gradient), ref_logits=ref_logits, inplace=True)

    def backpropagate(self, span: slice, grad_logits: Tensor) -> None:
        """Run a chunk's backward GEMMs. The chunks come in order, and `grad_logits` may be overwritten."""
        scale = _fp16_scale(grad_logits) if self._rescales and len(grad_logits) else None
        if scale is not None:
            grad_logits.mul_(scale)
        if self._narrow is not None:
            grad_logits = self._narrow[: len(grad_logits)].copy_(grad_logits)
        if self.grad_hidden is not None:
            _product(self.grad_hidden[span], grad_logits, self._weight, scale=scale, accumulate=False)
        if self.grad_weight is not None:
            accumulate = self.adds_to_weight_grad or span.start > 0
            _product(self.grad_weight, grad_logits.T, self._hidden[span], scale=scale, accumulate=accumulate)


def _chunk_rows(count: int, source: Hidden, *, widens: bool) -> int:
    """Return how many of `count` rows go into a chunk, such that the last chunk is about as large as the others."""
    most = source.chunk_size
    if most is None:
        most = _CPU_CHUNK if source.weight.is_cpu else _GPU_CHUNK
        if widens:
            most //= 2
    most = check_integer("chunk_size", most)
    return math.ceil(count / math.ceil(count / most)) if count else 1


def _fp16_scale(gradient: Tensor) -> Tensor:
    """Return the power of 2 that takes the largest entry of `gradient` near the top of fp16's range."""
    peak = torch.linalg.vector_norm(gradient, math.inf).clamp_(min=_LEAST_PEAK)
    return (_FP16_PEAK_EXPONENT - peak.log2_().floor_()).exp2_()


def _product(out: Tensor, a: Tensor, b: Tensor, *, scale: Tensor | None, accumulate: bool) -> None:
    """Write a @ b / scale to `out`, or add it. The scale is on the device, so it can't be the GEMM's alpha."""
    if scale is not None and accumulate:
        out.mul_(scale)
    matmul_into(out, a, b, accumulate=accumulate)
    if scale is not None:
        out.div_(scale)
