"""`KLRegularizer` and its passes."""

from megatron_kl.mcore.regularizer.checks import check_settings
from megatron_kl.mcore.regularizer.regularizer import KLRegularizer

__all__ = ["KLRegularizer", "check_settings"]
