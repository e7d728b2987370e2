"""miles gets what slime does: the fused head in every pass, and a coefficient and reference that survive a resume.

    --custom-megatron-init-path megatron_kl.hosts.miles.install

The settings are in MEGATRON_KL, or in a mapping `megatron_kl` in the file of --custom-config-path.
"""

from typing import Any

from megatron_kl.hosts.common.patch_points import Adapter
from megatron_kl.hosts.miles.hooks import KEEP_OWN_HEAD, PATCH_POINTS, MilesHooks
from megatron_kl.hosts.miles.sources import with_sources
from megatron_kl.hosts.slime.checks import check_host

__all__ = ["ADAPTER", "KEEP_OWN_HEAD", "install", "uninstall", "with_sources"]

ADAPTER: Adapter[MilesHooks] = Adapter(MilesHooks.host, tested=("commit 31f1ca961",), patch_points=PATCH_POINTS)


def install(args: Any) -> None:
    """Patch miles, given its `args`. Name this function in --custom-megatron-init-path."""
    check_host(ADAPTER.host)
    ADAPTER.install(ADAPTER.hooks or MilesHooks(args))


def uninstall() -> None:
    """Give miles its own functions back."""
    ADAPTER.uninstall()
