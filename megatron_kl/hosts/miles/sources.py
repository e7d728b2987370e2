"""Bring each sample's source to the trainer, for `kl_domains`. miles's own conversion leaves the metadata behind."""

import importlib
from collections.abc import Sequence
from typing import Any

COLUMN = "prompt"  # miles passes only certain columns on to the trainer. This one holds text, and it never reads it.
_CONVERSION = "megatron_kl.hosts.miles.with_sources"


def with_sources(args: Any, samples: Sequence[Any]) -> dict[str, Any]:
    """Add the sources to miles's own conversion. Name this in --custom-convert-samples-to-train-data-path."""
    if args.multi_lora:
        raise ValueError(f"{_CONVERSION} can't serve multi-LoRA: miles doesn't tell it which adapters are to step")
    path = args.custom_reward_post_process_path
    post_process = importlib.import_module("miles.utils.misc").load_function(path) if path else None
    # miles has already trimmed the samples to such a batch.
    metadata = {"dynamic_global_batch_size": len(samples)} if args.use_dynamic_global_batch_size else {}
    data = importlib.import_module("miles.ray.rollout.train_data_conversion").convert_samples_to_train_data(
        args,
        samples,
        metadata=metadata,
        custom_convert_samples_to_train_data_func=None,
        custom_reward_post_process_func=post_process,
    )
    return data | {COLUMN: [str((sample.metadata or {}).get("source_name", "unknown")) for sample in samples]}


def check_sources_arrive(args: Any) -> None:
    if args.custom_convert_samples_to_train_data_path is None:
        raise ValueError(
            "kl_domains needs each sample's source, which miles doesn't send to its trainer: pass "
            f"--custom-convert-samples-to-train-data-path {_CONVERSION}"
        )
