"""slime: the fused head in all three passes, and a coefficient and reference that survive a resume.

    --custom-megatron-init-path megatron_kl.hosts.slime.install

The settings are in MEGATRON_KL, or in a mapping `megatron_kl` in the file of --custom-config-path.
"""

from typing import Any

from megatron_kl.hosts.common.seams import Adapter
from megatron_kl.hosts.slime.hooks import KEEP_OWN_HEAD, SEAMS, SlimeHooks

__all__ = ["ADAPTER", "KEEP_OWN_HEAD", "install", "uninstall"]

ADAPTER: Adapter[SlimeHooks] = Adapter(SlimeHooks.host, tested=("commit 624b824a8",), seams=SEAMS)


def install(args: Any) -> None:
    """The function for slime's --custom-megatron-init-path. `args` are slime's."""
    ADAPTER.install(ADAPTER.hooks or SlimeHooks(args))


def uninstall() -> None:
    """Give slime its own functions back."""
    ADAPTER.uninstall()
