"""This package has the options of `train`, `score` and `bench`. This imports no torch."""

from megatron_kl.app.options.bench import BENCH_SIZES, BenchOptions
from megatron_kl.app.options.job import JobOptions, ScoreOptions
from megatron_kl.app.options.train import DEFAULTS, TrainOptions

__all__ = ["BENCH_SIZES", "DEFAULTS", "BenchOptions", "JobOptions", "ScoreOptions", "TrainOptions"]
