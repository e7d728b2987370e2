"""A trainer with Megatron Bridge's patch points, around a real Megatron model and real checkpoints."""

import logging
import sys
import types
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.support.loops import Loop, lm_loss

_MODULES = {
    "setup": ["setup"],
    "utils/log_utils": ["warning_filter"],
    "train": ["train", "train_step"],
    "checkpointing": ["generate_state_dict", "_load_global_dist_base_checkpoint"],
    "pretrain_megatron_mimo": ["pretrain_megatron_mimo"],
}


def register(folder):
    """Make `megatron.bridge` importable. Its modules stay unloaded, as they are when a script starts."""
    package = Path(folder) / "training"
    (package / "utils").mkdir(parents=True, exist_ok=True)
    for module, names in _MODULES.items():
        (package / f"{module}.py").write_text(f"from {__name__} import {', '.join(names)}\n")
    sys.modules["megatron.bridge"] = bridge = types.ModuleType("megatron.bridge")
    vars(bridge).update(__path__=[str(folder)], __version__="0.8.0")


def config(**changes):
    """`changes` are such as checkpoint__save."""
    saved = dict.fromkeys(["save", "load", "non_persistent_ckpt_type", "custom_manager_class", "async_save"])
    saved |= {"ckpt_format": "torch_dist", "dist_ckpt_strictness": "assume_ok_unexpected", "finetune": False}
    sections = {
        "model": {},
        "checkpoint": saved,
        "ddp": {"use_megatron_fsdp": False},
        "dist": {"use_torch_fsdp2": False},
        "validation": {"skip_train": False},
    }
    made = SimpleNamespace(peft=None, dpo=None, **{name: SimpleNamespace(**each) for name, each in sections.items()})
    for path, value in changes.items():
        section, _, name = path.rpartition("__")
        setattr(getattr(made, section) if section else made, name, value)
    return made


def warning_filter(record):
    return record.levelno != logging.WARNING


def setup(state):
    logging.getLogger("megatron_kl").filters = [warning_filter]
    state.loop = Loop(state.folder, state.rows, edit=state.edit)
    if state.cfg.checkpoint.load:
        wanted = generate_state_dict(state.cfg.checkpoint, state.loop.model)
        loaded, _ = _load_global_dist_base_checkpoint(state.cfg.checkpoint.load, False, wanted)
        state.loop.chunks.models[0].load_state_dict(loaded["model"])
        state.train_state.step = 0 if state.cfg.checkpoint.finetune else loaded["iteration"]


def generate_state_dict(ckpt_cfg, model, iteration=None, model_sd_kwargs=None):
    return {"model": model[0].module.sharded_state_dict()} | ({} if iteration is None else {"iteration": iteration})


def _load_global_dist_base_checkpoint(load_dir, rank0, sharded_state_dict):
    from megatron.core import dist_checkpointing

    return dist_checkpointing.load(sharded_state_dict, load_dir), load_dir


def train(model, global_state):
    from megatron.core import dist_checkpointing
    from megatron.core.pipeline_parallel import get_forward_backward_func

    rows = []
    while global_state.train_state.step < 4:
        global_state._flops_calls = 0
        arguments = global_state.loop.arguments(lm_loss)

        def forward_step(*args, step=arguments.pop("forward_step_func")):  # noqa: B008
            global_state._flops_calls += 1
            return step(*args)

        losses, *_ = train_step(forward_step, get_forward_backward_func(), global_state, arguments)
        rows.append({name: float(value) for name, value in losses.items()} | {"calls": global_state._flops_calls})
        global_state.train_state.step += 1
        if global_state.cfg.checkpoint.save and global_state.train_state.step == 2:
            state_dict = generate_state_dict(global_state.cfg.checkpoint, model, iteration=2)
            dist_checkpointing.save(state_dict, global_state.cfg.checkpoint.save)
    return rows


def train_step(forward_step_func, forward_backward_func, global_state, arguments):
    model = global_state.loop.model
    reports = forward_backward_func(forward_step_func=forward_step_func, model=model, forward_only=False, **arguments)
    with torch.no_grad():
        for parameter in model[0].parameters():
            parameter -= 0.1 * parameter.main_grad
    return {"lm loss": sum(report["loss"] for report in reports)}, 0, False, False


def pretrain_megatron_mimo():
    return "trained"


def pretrain(cfg, folder, rows, *, edit=None):
    import megatron.bridge.training.checkpointing
    import megatron.bridge.training.setup
    import megatron.bridge.training.train
    import megatron.bridge.training.utils.log_utils  # noqa: F401

    state = SimpleNamespace(cfg=cfg, folder=folder, rows=rows, edit=edit)
    state.train_state = SimpleNamespace(step=0)
    setup(state)
    return train(state.loop.model, state)
