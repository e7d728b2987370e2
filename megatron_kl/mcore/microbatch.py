"""The types that `KLRegularizer` returns, under the module name that they were released with."""

from megatron_kl.mcore.regularizer.microbatch import MicroBatch, MiniBatch

__all__ = ["MicroBatch", "MiniBatch"]
