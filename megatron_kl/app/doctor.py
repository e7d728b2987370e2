"""`megatron-kl doctor` shows what is installed, what would run, and whether it computes the right numbers."""

import argparse
import importlib
import importlib.util
import os
import platform
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import torch

import megatron_kl
from megatron_kl import cpu
from megatron_kl.app import job
from megatron_kl.app.model.layout import Layout
from megatron_kl.hosts.common.patch_points import Adapter
from megatron_kl.hosts.verl.head import ENGINE
from megatron_kl.mcore.head.head import Head
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.ops.kernels import native_build
from megatron_kl.ops.kernels.registry import AUTO, choose_backend
from megatron_kl.settings import KLSettings

# Each host's adapter, and the module that shows the host to be there.
_HOSTS = {
    "megatron_lm": "megatron.training",
    "megatron_rl": "megatron.rl",
    "megatron_bridge": "megatron.bridge",
    "ms_swift": "swift.megatron",
    "verl": "verl",
    "slime": "slime",
    "miles": "miles",
}
# These hosts also install and import without Megatron, and we need this part of them.
_MEGATRON_PARTS = {"verl": ENGINE, "ms_swift": "swift.megatron.trainers.base"}


def _is_there(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:
        return False


def _attempt(action: Callable[[], str]) -> str:
    try:
        with warnings.catch_warnings(action="ignore"):
            return action()
    except Exception as error:  # a broken library raises anything, and reporting that is this command's job
        return f"not usable: {type(error).__name__}: {(str(error).splitlines() or [''])[0]}"


def _package(module: str, needs: str = "") -> str:
    if cpu.is_hidden(module):
        return "installed, and hidden in CPU mode"
    if not _is_there(module):
        return "not installed"

    def load() -> str:
        importlib.import_module(needs or module)
        return str(getattr(importlib.import_module(module), "__version__", "usable"))

    return _attempt(load)


def _adapter(name: str) -> Adapter:
    return importlib.import_module(f"megatron_kl.hosts.{name}").ADAPTER


def _patch_points(name: str) -> str:
    adapter = _adapter(name)
    missing = adapter.check()
    tested = f"tested with {', '.join(adapter.tested)}"
    if error := missing.get(_MEGATRON_PARTS.get(name, "")):
        return f"found, but its Megatron engine doesn't import, so no job can use it: {error} ({tested})"
    unchecked = f"; unchecked, because they don't import here: {', '.join(missing)}" if missing else ""
    return f"found, and its patch points fit ({tested}){unchecked}"


def _host(name: str) -> str:
    return _attempt(lambda: _patch_points(name)) if _is_there(_HOSTS[name]) else "not found"


def _head() -> str:
    """Return the path that this Megatron's GPTModel gets. Some commits build it with another output layer."""
    if not _is_there("megatron.core"):
        return "unknown, without megatron-core"
    with job.process_group(timeout=60), tempfile.TemporaryDirectory() as folder:
        job.import_megatron()
        from megatron_kl.app.model import build, builtin

        layout = Layout(dtype="fp32")
        build.start_model_parallel(layout)
        builtin.write_model(Path(folder), seed=0)
        chunks = Chunks(build.build_model(Path(folder), layout))
        return Head(chunks, KLSettings(), vocab_size=None).path()


def _verl_job() -> str:
    if ENGINE in _adapter("verl").check():
        return "none of our head, because verl's Megatron engine doesn't import"
    text = os.environ.get("MEGATRON_KL", "")
    if text in ("", "0"):
        return "verl's own head and KL, because MEGATRON_KL isn't set"
    from megatron_kl.hosts import verl

    if not verl.settings_from(text).kl_fused_head:
        return "scored from its logits, because MEGATRON_KL turns kl_fused_head off"
    return _fused_unless("verl")


def _fused_unless(host: str) -> str:
    options = importlib.import_module(f"megatron_kl.hosts.{host}").KEEP_OWN_HEAD
    return f"our head, unless the job has one of these, which need {host}'s own: {', '.join(options)}"


def _paths() -> dict[str, str]:
    paths = {"Head": _attempt(_head)}
    if _is_there("verl"):
        paths["A verl job gets"] = _attempt(_verl_job)
    if _is_there("slime"):
        paths["A slime job gets"] = _attempt(lambda: _fused_unless("slime"))
    if _is_there("miles"):
        paths["A miles job gets"] = _attempt(lambda: f"{_fused_unless('miles')}. On FSDP it gets nothing of ours.")
    return paths


def _native() -> str:
    native_build.library()
    return f"usable, for {torch.backends.cpu.get_cpu_capability()} on {torch.get_num_threads()} thread(s)"


def _self_check(device: str) -> str:
    """Hold both ops' values and gradients against float64 autograd."""
    torch.manual_seed(0)
    hidden = torch.randn(16, 32, device=device, requires_grad=True)
    weight = torch.randn(5008, 32, device=device) / 3
    labels = torch.randint(5003, (16,), device=device)
    ref = torch.full((16,), -10.0, device=device)
    everything = (hidden.double() @ weight.double().T / 0.7)[:, :5003].log_softmax(1)
    chosen = everything.gather(1, labels[:, None])[:, 0]
    totals = [chosen - (everything.exp() * everything).sum(1) + (chosen - ref) ** 2 / 200]
    options = {"ref_logprobs": ref, "estimator": "k2", "entropy": True, "temperature": 0.7, "vocab_size": 5003}
    for scores in (
        megatron_kl.score_logits(hidden @ weight.T, labels, **options),  # type: ignore[arg-type]
        megatron_kl.score_hidden(hidden, weight, labels, **options),  # type: ignore[arg-type]
    ):
        totals.append(scores.logprobs + torch.as_tensor(scores.entropy) + torch.as_tensor(scores.kl) / 100)
    right, *others = (torch.cat([total[:, None], torch.autograd.grad(total.sum(), hidden)[0]], 1) for total in totals)
    error = (torch.stack(others) - right).abs().max().item()
    return f"{'passed' if error < 1e-4 else 'FAILED'}, largest error {error:.1e}"


def main(_: argparse.Namespace) -> None:
    on_gpu = not cpu.enable()
    torch.backends.cuda.matmul.allow_tf32 = False  # some containers turn it on, and it would fail the check
    device = "cuda" if on_gpu else "cpu"
    check = _attempt(lambda: _self_check(device))
    rows = {
        "megatron-kl": megatron_kl.__version__,
        "Python": platform.python_version(),
        "torch": torch.__version__,
        "Device": f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
        if on_gpu
        else "CPU (Megatron runs in CPU mode)",
        "Back end": _attempt(lambda: choose_backend(AUTO, torch.device(device)).name),
        "Native kernels": _attempt(_native),
        "Triton": _package("triton"),
        "megatron-core": _package("megatron.core"),
        "Transformer Engine": _package("transformer_engine", "transformer_engine.pytorch"),
        "Apex": _package("apex", "amp_C"),  # PyPI's apex is an unrelated package, and has no such kernels
        **{f"Host {name}": _host(name) for name in _HOSTS},
        **_paths(),
        "Self-check": check,
    }
    print("\n".join(f"{name:<19} {value}" for name, value in rows.items()))
    if not check.startswith("passed"):
        raise SystemExit(1)
