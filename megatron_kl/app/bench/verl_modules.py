"""Import verl's kernels without the rest of verl, whose packages import Ray and much else as they load."""

import contextlib
import importlib.machinery
import importlib.util
import sys
import types
from collections.abc import Iterator
from pathlib import Path

# Their `__init__` files aren't run.
_PACKAGES = ("verl", "verl.utils", "verl.trainer.distillation")
# The module of the top-k loss imports these names, for a function that isn't called here.
_UNUSED = {
    "verl.models.mcore.util": ("preprocess_bshd_engine", "preprocess_thd_engine"),
    "verl.workers.config": ("DistillationConfig", "DistillationLossConfig"),
}


def _bare_package(name: str, folder: Path) -> types.ModuleType:
    spec = importlib.machinery.ModuleSpec(name, loader=None, is_package=True)
    spec.submodule_search_locations = [str(folder)]
    return importlib.util.module_from_spec(spec)


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Inside, importing a kernel's module runs that file and what it imports. Afterwards verl imports as ever."""
    spec = None if "verl" in sys.modules else importlib.util.find_spec("verl")
    if spec is None or spec.origin is None:
        yield
        return
    root = Path(spec.origin).parents[1]
    for name in _PACKAGES:
        sys.modules[name] = _bare_package(name, root.joinpath(*name.split(".")))
    for name, unused in _UNUSED.items():
        sys.modules[name] = types.ModuleType(name)
        vars(sys.modules[name]).update(dict.fromkeys(unused))
    try:
        yield
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "verl"]:
            del sys.modules[name]
