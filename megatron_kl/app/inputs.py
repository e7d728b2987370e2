"""List the files that a command reads. None of them is ever replaced or deleted."""

import sys
from pathlib import Path

from megatron_kl.app.model import builtin
from megatron_kl.app.model.folder import ModelFiles
from megatron_kl.app.options import JobOptions, TrainOptions
from megatron_kl.mcore.hf.export import side_files


def _reward_file(reward: str | None) -> str | None:
    """Return the source of a reward that has been loaded, unless it is built in."""
    source = (reward or "").rpartition(":")[0]
    return source if source.endswith(".py") else getattr(sys.modules.get(source), "__file__", None)


def data_files(options: JobOptions) -> dict[str, Path]:
    names = {"--rollouts": options.rollouts}
    if isinstance(options, TrainOptions):
        names["--sft"] = options.sft
        prompts = {"--prompts": options.prompts, "--eval-prompts": options.eval_prompts}
        names |= {flag: name for flag, name in prompts.items() if name != builtin.NAME}
        names["--reward"] = _reward_file(options.reward)
    return {flag: Path(name) for flag, name in names.items() if name is not None}


def all_files(options: JobOptions, model: ModelFiles, reference: ModelFiles | None) -> list[Path]:
    paths = list(data_files(options).values())
    if options.config is not None:
        paths.append(Path(options.config))
    for folder in (each.folder for each in (model, reference) if each is not None):
        paths += folder.glob("*.safetensors*")
        paths += [folder / name for name in side_files(folder)]
    return paths
