"""One forward pass of the last stage, with the main head's GEMM deferred and multi-token prediction left alone."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from megatron_kl._support import in_place_of, patched
from megatron_kl.distributed import groups
from megatron_kl.mcore.head.lazy_logits import AutogradMode, Trace
from megatron_kl.mcore.head.output_layer import defer_gemms, projections
from megatron_kl.mcore.model.streams import global_streams


def _mtp_depth(config: Any) -> int:
    """ms-swift's models count their depths in `mtp_unroll_steps`, because those may share one layer."""
    return getattr(config, "mtp_unroll_steps", config.mtp_num_layers) or 0


class Takeover:
    """`model` is the language model.

    Args:
        fuses: Whether to defer the main head's GEMM.
        is_local: Whether the model is known to treat each column of its logits alike. One shard of them will then do
            where it asks for all.

    Attributes:
        in_mtp: Whether the latest call of the output layer was for multi-token prediction.
        mode: Autograd's, as the pass began.
        trace: That of the latest call which was deferred.
    """

    def __init__(self, model: Any, tp_group: groups.Group, *, fuses: bool, is_local: bool) -> None:
        self.in_mtp = False
        self.trace: Trace | None = None
        self.mode = AutogradMode.now()
        self._model = model
        self._tp_group = tp_group
        self._fuses = fuses
        self._is_local = is_local
        self._has_mtp_block = getattr(model, "mtp", None) is not None
        # Megatron calls the output layer once for each depth, and then for the main head. A block on an earlier
        # stage has always run. One on this stage says when it has.
        self._mtp_calls = 0 if self._has_mtp_block else _mtp_depth(model.config)
        self._patches = contextlib.ExitStack()
        self._skips_mtp = self._has_mtp_block and not self.mode.with_grad
        self._streams_at_start = self._stream_states()

    def _stream_states(self) -> list[Any]:
        """If the decoder moves these, then its kind of layer in the MTP block would too."""
        if not (self._skips_mtp and self._model.training):
            return []
        device = next(self._model.mtp.parameters()).device
        return [stream.get_state() for stream in global_streams(device).values()]

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        layer = self._model.output_layer
        with self._patches:
            self._patches.enter_context(patched(layer, forward=in_place_of(layer.forward, self._output_layer)))
            if not hasattr(layer, "gather_output"):  # newer models read this, and an adapter doesn't pass it on
                gathers = any(linear.gather_output for linear in projections(layer))
                self._patches.enter_context(patched(layer, gather_output=gathers))
            if self._has_mtp_block:
                block = self._model.mtp
                self._patches.enter_context(patched(block, forward=in_place_of(block.forward, self._mtp_block)))
            yield

    def _mtp_block(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        config = self._model.config
        if self._skips_mtp and "hidden_states" in kwargs:
            has_noise = config.hidden_dropout or config.attention_dropout or config.moe_input_jitter_eps
            has_drawn = self._stream_states() != self._streams_at_start
            if (has_noise or has_drawn) and self._model.mtp.training:
                forward(*args, **kwargs)  # for its random draws, after which the next micro-batch's come
            # Its only result is a gradient. Without the setting, the model goes straight on to its main head.
            self._patches.enter_context(patched(config, mtp_num_layers=None, mtp_unroll_steps=0))
            self._wait_for_tied_weight()
            return kwargs["hidden_states"]
        self._mtp_calls = _mtp_depth(config)
        return forward(*args, **kwargs)

    def _wait_for_tied_weight(self) -> None:
        """The skipped block would have run the embedding, whose hook from DDP waits for an overlapped gather."""
        if self._model.share_embeddings_and_output_weights:
            embedding = self._model.embedding.word_embeddings
            for hook in embedding._forward_pre_hooks.values():
                if getattr(hook, "__module__", "").startswith("megatron.core."):
                    hook(embedding, ())

    def _output_layer(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # Distillation into the MTP heads makes one more call, without gradients. A checkpoint will call again.
        is_aside = AutogradMode.now() != self.mode
        self.in_mtp = self._mtp_calls > 0
        if self.in_mtp and not is_aside:
            self._mtp_calls -= 1
        if self.in_mtp or is_aside:
            return forward(*args, **kwargs)

        linears = projections(self._model.output_layer)
        gathers = kwargs.get("runtime_gather_output")
        if gathers is None:
            gathers = any(linear.gather_output for linear in linears)
        if gathers and ("runtime_gather_output" not in kwargs or not (self._fuses or self._is_local)):
            return forward(*args, **kwargs)
        if gathers:
            kwargs["runtime_gather_output"] = False
        if not self._fuses:
            return forward(*args, **kwargs)
        with defer_gemms(linears, self._tp_group) as self.trace:
            self.trace.lacks_columns = gathers and groups.size(self._tp_group) > 1 and not self._is_local
            return forward(*args, **kwargs)
