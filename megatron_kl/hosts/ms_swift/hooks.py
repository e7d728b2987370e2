"""Choose what a run of ms-swift gets, and keep our state beside its checkpoints."""

from pathlib import Path
from typing import Any

from megatron_kl._support import first_that_applies
from megatron_kl.hosts.common import saving, supervised
from megatron_kl.hosts.common.hooks import Hooks
from megatron_kl.hosts.common.patch_points import Original
from megatron_kl.hosts.common.settings import check_divergence_settings, read_variable, refuse_domains
from megatron_kl.hosts.ms_swift.gkd import Distillation
from megatron_kl.hosts.ms_swift.grpo import Grpo
from megatron_kl.hosts.ms_swift.job import HOST, Job
from megatron_kl.hosts.ms_swift.sft import FineTuning
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.settings import HostSettings

_JOBS: dict[str | None, Any] = {None: FineTuning, "grpo": Grpo, "gkd": Distillation}  # by --rlhf_type


class SwiftHooks(Hooks[saving.Saved]):
    host = HOST

    def __init__(self) -> None:
        super().__init__(HostSettings())
        self.job: Job | None = None

    def parsed(self, original: Original, args: Any) -> None:
        """An export has such arguments too, and gets us from its checkpoint or from a job earlier in the script."""
        self.job = self.state = None
        original()
        if any(kind.__name__ == "MegatronSftArguments" for kind in type(args).__mro__):
            self._kind_of_job(args)

    def run_without_megatron(self, original: Original, pipeline: Any) -> Any:
        self.settings = HostSettings(**read_variable())
        self._stay_out("a trainer other than Megatron's")
        return original()

    def _kind_of_job(self, args: Any) -> Any:
        """Read and check the settings. Return None for a job that stays as it is."""
        settings = self.settings = HostSettings(**read_variable())
        others = {
            "--use_ray": args.use_ray or args.skip_megatron_init,
            f"--rlhf_type {args.rlhf_type}": args.rlhf_type not in _JOBS,
            f"--task_type {args.task_type}": args.task_type not in (None, "causal_lm"),
        }
        if other := first_that_applies(others):
            self._stay_out(other)
            return None
        check_divergence_settings(settings, HOST)
        refuse_domains(settings, HOST)
        _JOBS[args.rlhf_type].check(args, settings)
        return _JOBS[args.rlhf_type]

    def _stay_out(self, feature: str) -> None:
        if supervised.asks_for_kl(self.settings) or self.settings.kl_plain_loss:
            raise ValueError(
                f"MEGATRON_KL's settings can't act with {feature}: megatron-kl serves {HOST}'s `megatron pt` and "
                "`megatron sft` of language models, and `megatron rlhf` with grpo or gkd"
            )
        self.can_fuse({feature: True})

    def start(self, original: Original, trainer: Any, *, args: Any) -> None:
        """The host's own call loads the models. An inference engine starts only after this."""
        kind = self._kind_of_job(args)
        self.job = self.state = None
        original()
        if kind is None:
            return
        bypass = Chunks(trainer.wrapped_models).bypasses_forward()
        for_any_job = {"--use_megatron_fsdp": args.use_megatron_fsdp, str(bypass): bypass}
        self.job = job = kind(trainer, self.settings, can_fuse=lambda features: self.can_fuse(for_any_job | features))
        if job.state is not None:
            self.resumed_from = _own_folder(args) if trainer.state.iteration else None
            saving.entries(self.register_state(job.state))  # so that a weight which can't be saved is refused now

    def save(self, original: Original, *, output_dir: str) -> Any:
        """Most jobs save only safetensors, so ours is a checkpoint of its own. The host's marks the folder complete."""
        if self.state is not None:
            saving.save_beside(self.state, output_dir)
        return original()


def _own_folder(args: Any) -> str:
    """Return our part of the checkpoint from which the host has taken its iteration."""
    if args.tuner_type == "full":
        checkpoint = args.mcore_model or args.model
    else:
        checkpoint = args.mcore_adapter or next(iter(args.adapters), args.model)
    return str(Path(checkpoint) / saving.OWN_FOLDER)
