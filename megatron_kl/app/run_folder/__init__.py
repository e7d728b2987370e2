"""This package decides who may write to a run's folder, which of its files are ours, and what each step adds."""

from megatron_kl.app.run_folder.folder import RunFolder, saved_options
from megatron_kl.app.run_folder.names import CHECKPOINTS, CONFIG, EXPORT, METRICS, ROLLOUTS, TIMINGS
from megatron_kl.app.run_folder.ownership import config_file

__all__ = [
    "CHECKPOINTS",
    "CONFIG",
    "EXPORT",
    "METRICS",
    "ROLLOUTS",
    "TIMINGS",
    "RunFolder",
    "config_file",
    "saved_options",
]
