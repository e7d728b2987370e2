"""`KLRegularizer` and its passes."""

from megatron_kl.mcore.regularizer.regularizer import KLRegularizer, check_settings

__all__ = ["KLRegularizer", "check_settings"]
