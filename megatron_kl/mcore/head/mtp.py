"""Multi-token prediction keeps Megatron's own loss. Here it learns which labels are masked."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from megatron_kl._support import in_place_of, patched
from megatron_kl.mcore.model.intercept import Call
from megatron_kl.ops.request import IGNORE_LABEL


@contextlib.contextmanager
def masking_labels(model: Any, call: Call, *, is_wrapped: bool) -> Iterator[Call]:
    """Yield `call`, in which the language `model` gets a loss_mask that is also 0 at labels of -100.

    That is all that Megatron masks MTP's loss by. It takes that loss on the last stage, wherever the block is.
    """
    if not model.config.mtp_num_layers:
        yield call
        return
    masked = functools.partial(_with_mask, call.arguments()["labels"])
    method = "_postprocess" if hasattr(model, "_postprocess") else "forward"  # a HybridModel has only the latter
    if method == "forward" and not is_wrapped:
        yield call._replace(forward=in_place_of(call.forward, masked))
        return
    with patched(model, **{method: in_place_of(getattr(model, method), masked)}):
        yield call


def _with_mask(labels: Tensor, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("labels") is not None:
        labels = kwargs["labels"]
    loss_mask = kwargs.get("loss_mask")
    if loss_mask is None:
        loss_mask = torch.ones_like(labels)
    return method(*args, **{**kwargs, "loss_mask": loss_mask.masked_fill(labels == IGNORE_LABEL, 0)})


def safe_when_empty(loss: Any) -> Any:
    """Return one depth's per-token `loss`, with a gradient of 0 if no token is left. 0.16.1 divides by their count."""
    if isinstance(loss, Tensor) and loss.requires_grad:
        loss.register_hook(lambda grad: grad.nan_to_num(nan=0, posinf=math.inf, neginf=-math.inf))
    return loss
