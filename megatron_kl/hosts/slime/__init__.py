"""slime gets the fused head in all three passes, and a coefficient and reference that survive a resume.

    --custom-megatron-init-path megatron_kl.hosts.slime.install

The settings are in MEGATRON_KL, or in a mapping `megatron_kl` in the file of --custom-config-path.
"""

from typing import Any

from megatron_kl.hosts.common.patch_points import Adapter
from megatron_kl.hosts.slime.checks import check_host
from megatron_kl.hosts.slime.hooks import PATCH_POINTS, SlimeHooks
from megatron_kl.hosts.slime.shared import KEEP_OWN_HEAD

__all__ = ["ADAPTER", "KEEP_OWN_HEAD", "install", "uninstall"]

ADAPTER: Adapter[SlimeHooks] = Adapter(SlimeHooks.host, tested=("commit 624b824a8",), patch_points=PATCH_POINTS)


def install(args: Any) -> None:
    """Patch slime, given its `args`. Name this function in --custom-megatron-init-path."""
    check_host(ADAPTER.host)
    ADAPTER.install(ADAPTER.hooks or SlimeHooks(args))


def uninstall() -> None:
    """Give slime its own functions back."""
    ADAPTER.uninstall()
