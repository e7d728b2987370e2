"""The GPU command on a CPU: tiny sizes, the tests' strict device, and only the packages of a bare machine."""

import gc
import importlib.metadata
import sysconfig
import venv
import warnings
from collections.abc import Iterable
from pathlib import Path

from gpu_run import plan

PATIENCE = 5  # the limits only end a hang here: a CPU's speed says nothing about a GPU's.
ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
TINY = {"tokens": 2, "vocab": 128, "hidden": 128, "rounds": 1, "passes": "train"}
TINY_STEP = {"layers": 1}
TINY_TRAINING = ["--steps=2", "--batch-size=16", "--max-new-tokens=2"]


def _with_dependencies(names: Iterable[str]) -> list[importlib.metadata.Distribution]:
    from packaging.requirements import Requirement

    found = {}
    pending = [(name, "") for name in names]
    while pending:
        name, extra = pending.pop()
        if (name, extra) in found:
            continue
        found[name, extra] = importlib.metadata.distribution(name)
        for need in map(Requirement, found[name, extra].requires or []):
            if need.marker is None or need.marker.evaluate({"extra": extra}):
                pending += [(need.name, wanted) for wanted in ("", *need.extras)]
    return list(found.values())


def bare_python(folder: Path) -> Path:
    """An interpreter that sees, through links, only what a GPU machine is asked to have. This package isn't there."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", scheme="venv", vars={"base": str(folder)}))
    peers = [found for name in plan.PEERS for found in importlib.metadata.distributions(name=name)]
    for distribution in [*_with_dependencies(plan.NEEDED), *peers]:
        for top in {file.parts[0] for file in distribution.files or []} - {"..", "__pycache__"}:
            if not (site / top).is_symlink():
                (site / top).symlink_to(distribution.locate_file(top))
    return folder / "bin" / "python"


def simulate_device() -> None:
    from tests.support import interpreter, strict_device

    interpreter.speed_up()
    strict_device.enable()

    from megatron_kl.app.bench import machine

    warnings.filterwarnings("ignore", module="triton.runtime.interpreter")  # NumPy's, about masked lanes
    # These two would take most of the time.
    machine.buffer_bytes = lambda device: 1 << 16
    gc.collect = lambda *_: 0


def shorten_step() -> None:
    """A step's 32 micro-batches would take minutes in Triton's interpreter."""
    from megatron_kl.app import job

    job.import_megatron()
    from megatron_kl.app.bench import step

    step.OPTIMIZER_STEPS = 1
    step.MICRO_BATCHES = 1
