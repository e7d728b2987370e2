"""Megatron Bridge's `pretrain` and `finetune` get the fused head, a KL anchor, and our state in their checkpoints."""

import contextlib
import logging
import sys
from collections.abc import Callable, Mapping
from typing import Any

from megatron_kl._support import first_that_applies, patched
from megatron_kl.hosts.common import saving, supervised
from megatron_kl.hosts.common.hooks import Hooks
from megatron_kl.hosts.common.megatron_checkpoints import entries_to_save
from megatron_kl.hosts.common.patch_points import Adapter, Original, PatchPoint
from megatron_kl.hosts.common.settings import check_divergence_settings, read_variable, refuse_domains
from megatron_kl.mcore.step.regularizer import KLRegularizer
from megatron_kl.settings import HostSettings

_PACKAGE = "megatron.bridge"
_TRAIN = f"{_PACKAGE}.training.train"
_CHECKPOINTING = f"{_PACKAGE}.training.checkpointing"


class _Hooks(Hooks[KLRegularizer]):
    host = "Megatron Bridge"

    def __init__(self) -> None:
        super().__init__(HostSettings())
        self._regularizer: KLRegularizer | None = None
        self._head: supervised.FusedCrossEntropy | None = None  # in a job that needs no regularizer
        self._last_loaded: str | None = None

    def setup(self, original: Original, *, state: Any) -> Any:
        """This runs before the model is built, and again after each in-process restart."""
        ADAPTER.note_version(sys.modules[_PACKAGE].__version__.split("+")[0])
        if flag := next((word for word in sys.argv[1:] if word.startswith("--kl-")), None):
            raise ValueError(f"{self.host} has no command line for {flag}: put megatron-kl's settings in MEGATRON_KL")
        self.settings = HostSettings(**read_variable())
        self._last_loaded = None
        check_divergence_settings(self.settings, self.host)
        refuse_domains(self.settings, self.host)
        if supervised.asks_for_kl(self.settings):
            _check_job_can_have_kl(state.cfg, self.settings)
        return original()

    def warning_filter(self, original: Original, *, record: logging.LogRecord) -> Any:
        """By default Bridge drops every warning that is logged, and ours say what is active and what was restored."""
        return record.name.startswith("megatron_kl") or original()

    def load_global_checkpoint(self, original: Original, *, rank0: bool) -> Any:
        """With PEFT, Bridge loads the base model first and the run's own checkpoint last."""
        result = original()
        if not rank0:  # which reads only the metadata
            self._last_loaded = str(result[1])
        return result

    def train(self, original: Original, *, model: Any, global_state: Any) -> Any:
        try:
            self._start(model, global_state.cfg, step=global_state.train_state.step)
            return original()
        finally:  # the script may go on to convert, save or train another model
            self.state = self._regularizer = self._head = None

    def _start(self, model: Any, config: Any, *, step: int) -> None:
        if supervised.asks_for_kl(self.settings):
            # Weights that are only loaded to start from come back as step 0.
            self.resumed_from = self._last_loaded if step > 0 else None
            self._regularizer = self.register_state(supervised.make_regularizer(model, self.settings))
            if config.checkpoint.save:
                saving.entries(self._regularizer)  # so that a weight which can't be saved is refused now
        elif self.can_fuse(_need_own_head(config) | supervised.model_needs_own_head(model)):
            if self.settings.kl_plain_loss:
                self._regularizer = supervised.make_regularizer(model, self.settings)
            else:
                self._head = supervised.FusedCrossEntropy(model, self.settings, can_fuse=self.can_fuse)

    def train_step(
        self,
        original: Original,
        *,
        forward_step_func: Callable[..., Any],
        forward_backward_func: Callable[..., Any],
        global_state: Any,
    ) -> Any:
        if self._regularizer is None:
            with contextlib.nullcontext() if self._head is None else self._head.active():
                return original()

        def uncounted() -> contextlib.AbstractContextManager[None]:
            counts = {name: value for name, value in vars(global_state).items() if name.startswith("_flops_")}
            return patched(global_state, **counts)

        return supervised.train_step(
            self._regularizer,
            original,
            forward_step_func=forward_step_func,
            forward_backward_func=forward_backward_func,
            uncounted=uncounted,
        )

    def generate_state_dict(
        self, original: Original, *, ckpt_cfg: Any, iteration: int | None, model_sd_kwargs: Mapping[str, Any] | None
    ) -> Any:
        state_dict = original()
        # A load asks for this too, with no iteration. Ours is read later, in `train`.
        if self.state is not None and iteration is not None:
            metadata = (model_sd_kwargs or {}).get("metadata")
            state_dict.update(entries_to_save(self.state, metadata, is_async=ckpt_cfg.async_save))
        return state_dict

    def pretrain_mimo(self, original: Original) -> Any:
        self.settings = HostSettings(**read_variable())
        if supervised.asks_for_kl(self.settings):
            raise ValueError("megatron-kl can't add a KL to pretrain_megatron_mimo, which has a loop of its own")
        self.can_fuse({"pretrain_megatron_mimo": True})
        return original()


def _need_own_head(config: Any) -> dict[str, object]:
    """These run another schedule than Megatron's plain one, or read the logits."""
    model = config.model
    return {
        "model.moe_expert_rank_capacity_factor": getattr(model, "moe_expert_rank_capacity_factor", None) is not None,
        "model.dist_train": getattr(getattr(model, "dist_train", None), "use_dist_train", False),
        "ModelOpt's distillation": getattr(model, "teacher", None) is not None,
        "FSDP": config.ddp.use_megatron_fsdp or config.dist.use_torch_fsdp2,
    }


def _check_job_can_have_kl(config: Any, settings: HostSettings) -> None:
    if feature := first_that_applies(_need_own_head(config) | {"DPO": config.dpo is not None}):
        raise ValueError(f"megatron-kl can't add a KL to a job with {feature}")
    if config.validation.skip_train:
        raise ValueError("megatron-kl's KL can't act, because validation.skip_train is set")
    if config.peft is not None and settings.kl_ref_checkpoint is not None:
        raise ValueError(
            "kl_ref_checkpoint is swapped into the policy's weights, which PEFT's adapters would then change. "
            "Without it, the reference is the model that the job starts from."
        )
    if config.checkpoint.save or config.checkpoint.load:
        _check_checkpoints_hold_our_state(config.checkpoint)


def _check_checkpoints_hold_our_state(saved: Any) -> None:
    strictness = getattr(saved.dist_ckpt_strictness, "value", saved.dist_ckpt_strictness)
    lose_our_state = {
        f"checkpoint.ckpt_format {saved.ckpt_format}": saved.ckpt_format != "torch_dist",
        "checkpoint.non_persistent_ckpt_type local": saved.non_persistent_ckpt_type == "local",
        "checkpoint.custom_manager_class": saved.custom_manager_class is not None,
        "checkpoint.dist_ckpt_strictness raise_all": strictness == "raise_all",
    }
    if option := first_that_applies(lose_our_state):
        raise ValueError(
            f"with {option}, a resume couldn't restore megatron-kl's coefficient and reference: "
            "leave that option at Bridge's default"
        )


ADAPTER: Adapter[_Hooks] = Adapter(
    _Hooks.host,
    tested=("0.8.0",),
    patch_points=[
        PatchPoint(f"{_PACKAGE}.training.setup", "setup", _Hooks.setup),
        PatchPoint(f"{_PACKAGE}.training.utils.log_utils", "warning_filter", _Hooks.warning_filter),
        PatchPoint(_TRAIN, "train", _Hooks.train),
        PatchPoint(_TRAIN, "train_step", _Hooks.train_step),
        PatchPoint(_CHECKPOINTING, "generate_state_dict", _Hooks.generate_state_dict),
        PatchPoint(_CHECKPOINTING, "_load_global_dist_base_checkpoint", _Hooks.load_global_checkpoint),
        PatchPoint(f"{_PACKAGE}.training.pretrain_megatron_mimo", "pretrain_megatron_mimo", _Hooks.pretrain_mimo),
    ],
    lazy=True,
)


def install() -> None:
    """Call this at any time before `pretrain` or `finetune`, which read the settings from MEGATRON_KL."""
    ADAPTER.install(ADAPTER.hooks or _Hooks())


def uninstall() -> None:
    """Give Megatron Bridge its own functions back."""
    ADAPTER.uninstall()
