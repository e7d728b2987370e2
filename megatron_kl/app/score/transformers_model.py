"""Run a model of transformers' up to its head, which is held back wherever a trial shows that we compute the same."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_kl._support import patched
from megatron_kl.app.score.heads import chunks_of_logits
from megatron_kl.mcore.head.formula import Formula, Product
from megatron_kl.mcore.head.lazy_logits import LazyLogits, Trace, computed
from megatron_kl.mcore.head.operands import HeadInput

_TRIAL_LENGTH = 12
_RULED_OUT = -1e4
_BIAS_COLUMNS = 8  # one holds the bias, and the others keep the GEMM aligned


class TransformersModel:
    """Making one runs the trial, and raises unless the model is causal.

    Attributes:
        obstacle: Why the model is scored from its own logits, or None if it gets the chunked head.
        width: How many logits it has for a token.
        takes_padding: Whether a longer neighbour in the batch leaves a sequence's results as they are.
    """

    def __init__(self, model: Any, *, name: str, vocab_size: int) -> None:
        self._model = model
        self._name = name
        self._layer = model.get_output_embeddings()
        # Such a RoPE changes all of its frequencies with the length of the batch.
        rope = getattr(model.config.get_text_config(decoder=True), "rope_parameters", None)
        self.takes_padding = "longrope" not in str(rope)

        half = _TRIAL_LENGTH // 2
        ids = torch.randint(vocab_size, (2, _TRIAL_LENGTH), generator=torch.Generator().manual_seed(0))
        ids[1, :half] = ids[0, :half]
        ids = ids.to(model.device)
        try:
            own = self._logits(ids)
        except Exception as error:
            raise ValueError(f"{name} can't be run on text alone: {type(error).__name__}: {error}") from error
        if own.shape[:-1] != ids.shape:
            raise ValueError(f"{name} gives logits {tuple(own.shape)} for tokens {tuple(ids.shape)}, not one row each")
        self.width: int = own.shape[-1]
        if not own.isfinite().any(-1).all() or own.isnan().any():
            raise ValueError(f"the output of {name} isn't finite. Check its weights, or try --dtype bf16 or fp32.")
        if _distance(own[0, :half], own[1, :half]) > torch.finfo(model.dtype).eps ** 0.5:
            raise ValueError(f"{name} is no causal language model: its logits depend on the tokens that follow")
        self.obstacle = self._try_head(ids, own)

    def path(self) -> str:
        """Say which path the model gets, and why."""
        how = f"is scored from its logits, because {self.obstacle}" if self.obstacle else "gets the chunked head"
        return f"{self._name} runs as transformers' {type(self._model).__name__}, and {how}"

    def up_to_the_head(self, ids: Tensor) -> HeadInput:
        """Return the head's operands with hidden states [b, s, H], or else the logits [b, s, V]."""
        if self.obstacle:
            return self._logits(ids)
        logits, _ = self._traced_logits(ids)
        return _operands_or_logits(logits)

    @torch.no_grad()
    def _logits(self, ids: Tensor) -> Tensor:
        return self._model(input_ids=ids, use_cache=False, return_dict=True).logits

    @torch.no_grad()
    def _try_head(self, ids: Tensor, own: Tensor) -> str | None:
        """Return why the chunked head doesn't give the logits `own`, or None if it does."""
        layer = self._layer
        if not isinstance(layer, torch.nn.Linear):
            return "its output layer isn't a Linear"
        rows = layer.weight[:_TRIAL_LENGTH]  # any will do as hidden states
        if not torch.equal(layer.forward(rows), F.linear(rows, layer.weight, layer.bias)):
            return "its output layer computes more than a Linear"
        self._weight = layer.weight
        if layer.bias is not None:  # h W^T + b = [h, 1] [W, b]^T
            self._weight = torch.cat([layer.weight, F.pad(layer.bias[:, None], (0, _BIAS_COLUMNS - 1))], dim=1)
        logits, trace = self._traced_logits(ids)
        head = _operands_or_logits(logits)
        if trace.computed_for is not None:
            return f"it applies {trace.computed_for} to them"
        if isinstance(head, Tensor):
            return "they don't come from its output layer"
        places = torch.ones_like(ids).nonzero()
        (ours,) = chunks_of_logits(head, places, rows=len(places))
        if not _distance(own.flatten(0, 1), ours) <= max(4 * torch.finfo(layer.weight.dtype).eps, 1e-5):
            return "they differ from the chunked head's"
        return None

    @torch.no_grad()
    def _traced_logits(self, ids: Tensor) -> tuple[Tensor, Trace]:
        trace = Trace()
        forward = self._layer.forward

        def deferred(hidden: Tensor) -> Tensor:
            if hidden.dim() != 3:
                return forward(hidden)
            operand = hidden if self._layer.bias is None else F.pad(hidden, (0, _BIAS_COLUMNS), value=1)
            formula = Formula(
                products=(Product(hidden=operand, weight=self._weight, sequence_parallel=False),),
                shape=torch.Size((*hidden.shape[:2], len(self._weight))),
            )
            return trace.defer(forward, (hidden,), {}, formula=formula, dtype=self._weight.dtype)

        with patched(self._layer, forward=deferred):
            return self._logits(ids), trace


def _distance(first: Tensor, second: Tensor) -> float:
    """Return the relative distance of two sets of logits. Tokens that a model rules out don't count."""
    allowed = first > _RULED_OUT
    return ((first - second)[allowed].double().norm() / first[allowed].double().norm().clamp(min=1e-30)).item()


def _operands_or_logits(logits: Tensor) -> HeadInput:
    if isinstance(logits, LazyLogits) and logits.is_pending and not logits.formula.batch_first:
        return logits.formula.operands(None)
    return computed(logits, needed_for="transpose")
