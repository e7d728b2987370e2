"""ms-swift's Megatron trainers for SFT, GRPO and GKD, which load us through `plugin.py`."""

import importlib.util
import sys

from megatron_kl.hosts.common.patch_points import Adapter, PatchPoint, PatchPointError
from megatron_kl.hosts.ms_swift import gkd, grpo, sft
from megatron_kl.hosts.ms_swift.hooks import SwiftHooks
from megatron_kl.hosts.ms_swift.job import HOST, TRAINERS

ADAPTER: Adapter[SwiftHooks] = Adapter(
    HOST,
    tested=("4.6.0",),
    lazy=True,  # a checkpoint remembers its plugins, so `swift infer` loads us too, perhaps without Megatron
    patch_points=[
        PatchPoint(
            "swift.megatron.arguments.megatron_args", "RLHFMegatronArgumentsMixin.__post_init__", SwiftHooks.parsed
        ),
        PatchPoint(f"{TRAINERS}.base", "BaseMegatronTrainer.__init__", SwiftHooks.start),
        PatchPoint("swift.megatron.utils.megatron_lm_utils", "save_mcore_checkpoint", SwiftHooks.save),
        PatchPoint("swift.pipelines.train.sft", "SwiftSft.run", SwiftHooks.run_without_megatron),
        *sft.PATCH_POINTS,
        *grpo.PATCH_POINTS,
        *gkd.PATCH_POINTS,
    ],
)


def install() -> None:
    """Call this before ms-swift makes its trainer. The settings are read from MEGATRON_KL."""
    if "swift.megatron" in sys.modules:
        version = sys.modules["swift"].__version__
        # A module that has moved would never be imported, and so never be checked.
        for module in dict.fromkeys(point.module for point in ADAPTER.patch_points):
            if not _exists(module):
                raise PatchPointError(
                    f"megatron-kl doesn't fit {HOST} {version}, which has no {module}. "
                    f"It is tested with {', '.join(ADAPTER.tested)}."
                )
        ADAPTER.note_version(version)
    ADAPTER.install(SwiftHooks())


def _exists(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False
