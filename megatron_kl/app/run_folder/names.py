"""Name the parts of a run's folder."""

METRICS = "metrics.jsonl"
TIMINGS = "timings.jsonl"
ROLLOUTS = "rollouts.jsonl"
LOGS = (TIMINGS, ROLLOUTS, METRICS)
CONFIG = "config.yaml"
CONFIGS = "config*.yaml"  # the user's own may have taken the first name
CHECKPOINTS = "checkpoints"
EXPORT = "hf"
TENSORBOARD = "tensorboard"
RECORD = ".megatron-kl.json"
LOCK = ".lock"
# A folder in the making. It lies beside its final place, so that both are on one file system.
PARTIAL = ".megatron-kl.partial"
DELETING = ".megatron-kl.deleting.partial"
# An export that is whole, while its files take the place of the earlier one's.
NEW_EXPORT = ".megatron-kl.new-export"
# What was cut from the logs. It stays until the run has logged those steps again.
EARLIER = ".megatron-kl.earlier"
MAKE_ROOM = " If the disk is full, make room and pass --resume."
