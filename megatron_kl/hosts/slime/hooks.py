"""These hooks are slime's alone. Those that it has in common with miles are in shared.py."""

import contextlib
import functools
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_kl._support import patched
from megatron_kl.hosts.common.megatron_checkpoints import CHECKPOINT_PATCH_POINTS
from megatron_kl.hosts.common.patch_points import Original, PatchPoint
from megatron_kl.hosts.slime import checks, head
from megatron_kl.hosts.slime.samples import Samples
from megatron_kl.hosts.slime.shared import KEEP_OWN_HEAD, SharedHooks, shared_patch_points

_MODEL = "slime.backends.megatron_utils.model"
_LOSS = "slime.backends.megatron_utils.loss"
_CP = "slime.backends.megatron_utils.cp_utils"
_REPLAY_STAGE = "ROUTING_REPLAY_STAGE"


@contextlib.contextmanager
def _routing_replay_stage(stage: str | None) -> Iterator[None]:
    if stage is None:
        yield
        return
    before = os.environ[_REPLAY_STAGE]
    os.environ[_REPLAY_STAGE] = stage
    try:
        yield
    finally:
        os.environ[_REPLAY_STAGE] = before


class SlimeHooks(SharedHooks):
    host = "slime"
    loss_module = _LOSS
    source_column = "source_names"
    source_name = 'source or metadata["source_name"]'
    keep_own_head = KEEP_OWN_HEAD

    def _check_actor(self) -> None:
        # With top-p, slime records the sets that it sampled from, and every pass is renormalised over them.
        top_k = getattr(self._args, "rollout_top_k", -1)
        biases = {f"--rollout-top-k {top_k} and no --rollout-top-p": top_k > 0 and self._args.rollout_top_p == 1}
        checks.check_actor(self._args, self.settings, host=self.host, sampling_biases=biases)

    def _replay_stage(self) -> Callable[[], contextlib.AbstractContextManager[object]]:
        return functools.partial(_routing_replay_stage, os.environ.get(_REPLAY_STAGE))

    def _this_ranks_part(self, values: Tensor, samples: Samples, index: int) -> Tensor:
        return sys.modules[_CP].slice_log_prob_with_cp(values, samples["total_lengths"][index], len(values))

    def get_log_probs_and_entropy(
        self,
        original: Original,
        *,
        logits: Tensor,
        args: Any,
        unconcat_tokens: Sequence[Tensor],
        total_lengths: Sequence[int],
        response_lengths: Sequence[int],
        top_p_token_ids: Sequence[head.Integers] | None,
        top_p_token_offsets: Sequence[head.Integers] | None,
    ) -> Any:
        deferred = None if self.state is None else self.state.deferred
        if deferred is None or deferred.held is None:
            result = original()
        else:
            lengths = {"total_lengths": total_lengths, "response_lengths": response_lengths}

            def lay_out(samples: Sequence[Tensor]) -> Tensor:
                """Return this rank's labels, on the CPU."""
                return sys.modules[_LOSS]._build_shifted_tokens(
                    T=logits.shape[1],
                    device=torch.device("cpu"),
                    unconcat_tokens=samples,
                    allgather_cp=args.allgather_cp,
                    **lengths,
                )

            in_loss, dense = self._scoring(deferred, unconcat_tokens, lay_out=lay_out)
            replay = None
            if top_p_token_ids is not None and top_p_token_offsets is not None:
                replay = head.TopPReplay(
                    token_ids=top_p_token_ids, offsets=top_p_token_offsets, lay_out=lay_out, **lengths
                )
            # slime isn't given the sets, or it would build a mask [T, V/tp] of them.
            without_sets = functools.partial(original, top_p_token_ids=None, top_p_token_offsets=None)

            def score(*arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor | None]:
                keywords |= {"num_in_loss": int(in_loss.sum()), "through": dense}
                logprobs, entropy = head.score(deferred, args, replay, *arguments, **keywords)
                self._keep_head_in_graph(logprobs)
                return logprobs, entropy

            with patched(sys.modules[_LOSS], calculate_log_probs_and_entropy=score):
                result = without_sets()
            if dense is not None and (kl := dense.kl) is not None:
                # In the logprobs' place, slime slices it into responses and moves it between the ranks.
                with patched(sys.modules[_LOSS], calculate_log_probs_and_entropy=lambda *_, **__: (kl.T, None)):
                    self._dense_kl = torch.cat(without_sets(with_entropy=False)[1]["log_probs"])
        _, per_sample = result
        self._logprobs = [values.detach() for values in per_sample["log_probs"]]
        return result

    def compute_approx_kl(self, original: Original, *, log_probs: Tensor, log_probs_base: Tensor) -> Tensor:
        return self._kl_term(original, log_probs=log_probs, log_probs_base=log_probs_base)

    def train_one_step(self, original: Original, *, model: Any, data_iterator: Any) -> Any:
        def updated(result: Any) -> bool:
            _, grad_norm = result
            return grad_norm is None or math.isfinite(grad_norm)

        return self._take_step(original, model=model, data_iterator=data_iterator, updated=updated)


PATCH_POINTS = [
    *shared_patch_points(SlimeHooks),
    PatchPoint(_MODEL, "train_one_step", SlimeHooks.train_one_step),
    PatchPoint(_LOSS, "compute_approx_kl", SlimeHooks.compute_approx_kl, parameters=("kl_loss_type",)),
    PatchPoint(_LOSS, "get_log_probs_and_entropy", SlimeHooks.get_log_probs_and_entropy, parameters=("with_entropy",)),
    PatchPoint(
        _LOSS, "calculate_log_probs_and_entropy", parameters=("logits", "tokens", "with_entropy", "with_entropy_grad")
    ),
    PatchPoint(
        _LOSS,
        "_build_shifted_tokens",
        parameters=("T", "device", "unconcat_tokens", "total_lengths", "response_lengths", "allgather_cp"),
    ),
    PatchPoint(_CP, "slice_log_prob_with_cp", parameters=("total_length", "response_length")),
    *CHECKPOINT_PATCH_POINTS,
]
