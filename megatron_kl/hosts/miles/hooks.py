"""These hooks are miles's alone. Those that it has in common with slime are in slime/shared.py."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_kl._support import first_that_applies, patched
from megatron_kl.hosts.common import saving
from megatron_kl.hosts.common.megatron_checkpoints import CHECKPOINT_PATCH_POINTS
from megatron_kl.hosts.common.patch_points import Original, PatchPoint
from megatron_kl.hosts.common.rollout_batch import Phase
from megatron_kl.hosts.common.settings import kl_settings
from megatron_kl.hosts.miles import reference_adapters, sources
from megatron_kl.hosts.miles.head import ResponseRows
from megatron_kl.hosts.miles.reference_adapters import LORA
from megatron_kl.hosts.slime import checks, shared
from megatron_kl.hosts.slime.head import scores_every_token
from megatron_kl.hosts.slime.samples import Samples
from megatron_kl.ops.request import Request

_MODEL = "miles.backends.megatron_utils.model"
_CP = "miles.backends.training_utils.cp_utils"
_LOGITS = "miles.backends.training_utils.loss_hub.logit_processors"
_REPLAY = "miles.utils.replay_base"
KEEP_OWN_HEAD: dict[str, Callable[[Any], bool]] = {
    **shared.KEEP_OWN_HEAD,
    "--true-on-policy-mode": lambda args: args.true_on_policy_mode,
    "multi-LoRA": lambda args: args.multi_lora,
}


def _why_not_one_policy(args: Any) -> str | None:
    """Say why one coefficient and one reference can't serve this job."""
    return first_that_applies(
        {
            "multi-LoRA trains several policies, each with its own steps and saves": args.multi_lora,
            "--indep-dp, which fault-tolerant training sets, runs each replica as a job of its own": args.indep_dp,
        }
    )


class _JobsEstimator(str):
    """During the loss, this marks `args.kl_loss_type`. miles's mismatch metric may name the same formula."""


class MilesHooks(shared.SharedHooks):
    host = "miles"
    loss_module = "miles.backends.training_utils.loss"
    source_column = sources.COLUMN
    source_name = f'source (from metadata["source_name"], in the column "{sources.COLUMN}")'
    keep_own_head = KEEP_OWN_HEAD

    def __init__(self, args: Any) -> None:
        super().__init__(args)
        self._hosts_reference: Mapping[str, Tensor] = {}  # miles's own copy, which is empty once ours replaces it
        self._resumes_adapters = False  # until the reference has its own back

    def _find_placement(self) -> str | None:
        return None if _why_not_one_policy(self._args) else super()._find_placement()

    def _check_actor(self) -> None:
        args = self._args
        given = kl_settings(self.settings) or ["kl_coef"] * (self.settings.kl_coef is not None)
        if given and (reason := _why_not_one_policy(args)):
            raise ValueError(f"megatron-kl's {given[0]} can't act, because {reason}")
        biases = {
            f"--rollout-top-k {args.rollout_top_k}": args.rollout_top_k > 0,
            f"--rollout-top-p {args.rollout_top_p}": args.rollout_top_p < 1,
            "--rollout-temperature 0": args.rollout_temperature == 0,
            f"--recompute-logprobs-via-prefill, which ignores --rollout-temperature {args.rollout_temperature}": (
                args.recompute_logprobs_via_prefill and args.rollout_temperature != 1
            ),
        }
        checks.check_actor(args, self.settings, host=self.host, sampling_biases=biases)
        if self.settings.kl_domains is not None:
            sources.check_sources_arrive(args)

    def _replay_stage(self) -> Callable[[], contextlib.AbstractContextManager[object]]:
        stages = [(manager, manager.stage) for manager in sys.modules[_REPLAY].all_replay_managers]

        @contextlib.contextmanager
        def in_these_stages() -> Iterator[None]:
            with contextlib.ExitStack() as stack:
                for manager, stage in stages:
                    stack.enter_context(patched(manager, stage=stage))
                yield

        return in_these_stages

    def _this_ranks_part(self, values: Tensor, samples: Samples, index: int) -> Tensor:
        padded_lengths = samples.get("max_seq_lens")
        return sys.modules[_CP].slice_log_prob_with_cp(
            values,
            total_length=samples["total_lengths"][index],
            response_length=len(values),
            qkv_format=self._args.qkv_format,
            max_token_len=padded_lengths[index] if padded_lengths else None,
        )

    def get_log_probs_and_entropy(
        self,
        original: Original,
        *,
        args: Any,
        unconcat_tokens: Sequence[Tensor],
        total_lengths: Sequence[int],
        response_lengths: Sequence[int],
        with_entropy: bool,
        entropy_requires_grad: bool,
        max_seq_lens: Sequence[int] | None,
    ) -> Samples:
        deferred = None if self.state is None else self.state.deferred
        if deferred is None or deferred.held is None:
            result = original()
        else:
            lengths = {"total_lengths": total_lengths, "response_lengths": response_lengths}
            responses = functools.partial(
                sys.modules[_LOGITS].get_responses, args=args, max_seq_lens=max_seq_lens, **lengths
            )
            rows = ResponseRows(responses, shape=deferred.held.shape, total_lengths=total_lengths)
            in_loss, dense = self._scoring(deferred, unconcat_tokens, lay_out=rows.lay_out)
            labels = rows.lay_out(unconcat_tokens)
            scored = in_loss
            # miles's metric of a scoring pass's entropy may take the plain mean, over tool tokens too.
            if scores_every_token(args) or (with_entropy and self._batch.phase is not Phase.TRAINING):
                scored = rows.lay_out([torch.ones(length, dtype=torch.bool) for length in total_lengths])
            request = Request(
                labels=labels,
                mask=scored.to(labels.device, non_blocking=True),
                temperature=args.rollout_temperature if args.rollout_temperature > 0 else 1.0,
                entropy=with_entropy,
                num_scored=int(scored.sum()),
            )
            scores = (dense or deferred.score)(request)
            self._keep_head_in_graph(scores.logprobs)
            entropy = scores.entropy if scores.entropy is None or entropy_requires_grad else scores.entropy.detach()
            result = _handed_out(original, rows, logprobs=scores.logprobs, entropy=entropy)
            if scores.kl is not None:
                # With --allgather-cp, a rank without a response waits for the others in this value's backward pass.
                kl = scores.kl if scores.kl.requires_grad else scores.kl.detach().requires_grad_()
                self._dense_kl = torch.cat(_handed_out(original, rows, logprobs=kl, entropy=None)["log_probs"])
        self._logprobs = [values.detach() for values in result["log_probs"]]
        return result

    @contextlib.contextmanager
    def _taking_loss(self, batch: Samples) -> Iterator[None]:
        with super()._taking_loss(batch), patched(self._args, kl_loss_type=_JobsEstimator(self._args.kl_loss_type)):
            yield

    def compute_approx_kl(
        self, original: Original, *, log_probs: Tensor, log_probs_base: Tensor, kl_loss_type: str
    ) -> Tensor:
        if self._micro_batch is not None and not isinstance(kl_loss_type, _JobsEstimator):
            return original()
        unmarked = functools.partial(original, kl_loss_type=str(kl_loss_type))  # the function is compiled
        return self._kl_term(unmarked, log_probs=log_probs, log_probs_base=log_probs_base)

    def train_one_step(self, original: Original, *, model: Any, data_iterator: Any, opt_param_scheduler: Any) -> Any:
        def samples_trained() -> int:
            return 0 if opt_param_scheduler is None else opt_param_scheduler.num_steps

        # A step that miles skips may still report a gradient norm of 0, but it doesn't move the schedule.
        before = samples_trained()
        return self._take_step(
            original, model=model, data_iterator=data_iterator, updated=lambda _: samples_trained() != before
        )

    def save(self, original: Original, *, non_persistent_ckpt: bool) -> Any:
        """Fault-tolerant training sends such a checkpoint to a new replica. It has no KL setting, and so no state."""
        with patched(self, state=None if non_persistent_ckpt else self.state):
            return original()

    def backup(self, original: Original, backups: Any, *, tag: str) -> None:
        super().backup(original, backups, tag=tag)
        if tag == "ref":
            self._hosts_reference = backups.get(tag)
            if self._resumes_adapters and kl_settings(self.settings):
                reference_adapters.restore(self._hosts_reference, Path(self._args.lora_adapter_path))
            self._resumes_adapters = False

    def save_lora_checkpoint(self, original: Original, *, save_dir: str, iteration: int | None) -> Any:
        """An export for Hugging Face comes here too, with no iteration."""
        if self.state is not None and self._placement is not None and iteration is not None:
            saving.save_beside(self.state, save_dir)
            reference_adapters.save(self._hosts_reference, Path(save_dir))
        return original()

    def load_lora_adapter(self, original: Original, *, adapter_path: str) -> Any:
        """Adapters that are only loaded to start from come back with no iteration."""
        result = original()
        _, iteration = result
        if iteration is not None and self._placement is not None:
            self.resumed_from = str(Path(adapter_path) / saving.OWN_FOLDER)
            self._resumes_adapters = True
        return result


def _handed_out(original: Original, rows: ResponseRows, *, logprobs: Tensor, entropy: Tensor | None) -> Samples:
    """Let miles collect these values [b, s] as if it had scored each sample, and move them between the ranks."""
    columns = rows.by_sample(logprobs)
    entropies = [None] * len(columns) if entropy is None else rows.by_sample(entropy)
    results = zip((column[:, None] for column in columns), entropies, strict=True)
    with patched(sys.modules[_LOGITS], calculate_log_probs_and_entropy=lambda *_, **__: next(results)):
        return original(with_entropy=entropy is not None)


PATCH_POINTS = [
    *shared.shared_patch_points(MilesHooks),
    PatchPoint(_MODEL, "train_one_step", MilesHooks.train_one_step),
    PatchPoint(_MODEL, "save", MilesHooks.save),
    PatchPoint(MilesHooks.loss_module, "compute_approx_kl", MilesHooks.compute_approx_kl),
    PatchPoint(_LOGITS, "get_log_probs_and_entropy", MilesHooks.get_log_probs_and_entropy),
    PatchPoint(
        _LOGITS,
        "get_responses",
        parameters=("args", "unconcat_tokens", "total_lengths", "response_lengths", "max_seq_lens"),
    ),
    PatchPoint(_LOGITS, "calculate_log_probs_and_entropy"),
    PatchPoint(
        _CP, "slice_log_prob_with_cp", parameters=("total_length", "response_length", "qkv_format", "max_token_len")
    ),
    PatchPoint(_REPLAY, "BaseReplayManager"),
    PatchPoint(LORA, "_is_adapter_param_name"),
    PatchPoint(LORA, "save_lora_checkpoint", MilesHooks.save_lora_checkpoint),
    PatchPoint(LORA, "load_lora_adapter", MilesHooks.load_lora_adapter),
    *CHECKPOINT_PATCH_POINTS,
]
