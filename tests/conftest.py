import contextlib
import os
import sys

import tests.support.startup.sitecustomize  # noqa: F401  It speeds up the imports that follow.

# isort: split
import pytest
import torch
from hypothesis import settings

from megatron_kl import _support, cpu

if not torch.cuda.is_available():
    cpu.hide_cuda_libraries()  # peft, for one, imports Transformer Engine wherever it is installed
    os.environ["TRITON_INTERPRET"] = "1"
    from tests.support import interpreter

    interpreter.speed_up()
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # or Transformer Engine's fp32 GEMMs keep 10 bits
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# What these test doesn't depend on Megatron's version, and hardly on torch's.
VERSION_INDEPENDENT = (
    "tests/app/report/",
    "tests/app/run_folder/",
    "tests/app/train/test_built_in_rewards.py",
    "tests/app/train/test_prompt_tokens.py",
    "tests/app/train/test_reward_functions.py",
    "tests/data/",
    "tests/ops/test_accuracy.py",
    "tests/ops/test_distillation.py",
    "tests/rl/",
    "tests/test_gpu_check.py",
)


def pytest_configure(config):
    """Ranks wake each other thousands of times a second. That costs a third less if none interrupts another."""
    if sys.platform != "linux":
        return
    with contextlib.suppress(OSError):  # a sandbox may forbid it
        # Otherwise gloo's thread pre-empts the thread whose lock it needs, and spins.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if worker := getattr(config, "workerinput", None):
        cores = sorted(os.sched_getaffinity(0))
        number = int(worker["workerid"].removeprefix("gw"))
        os.sched_setaffinity(0, cores[number % len(cores) :: worker["workercount"]])


def _one_environment_is_enough(item):
    if item.get_closest_marker("skipif"):
        return False  # that one might skip it
    if slow := item.get_closest_marker("slow"):
        return not slow.kwargs.get("both_versions")
    return item.nodeid.startswith(VERSION_INDEPENDENT)


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in filter(_one_environment_is_enough, items):
        item.add_marker("once")
    # A long test that came last would leave the other workers idle.
    items.sort(key=lambda item: not item.get_closest_marker("slow"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("needs_gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _warnings_are_new_in_each_test():
    _support._warned.clear()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(kind, ...) is the folder of a small random model that transformers made."""
    from tests.support.models import TinyModels

    return TinyModels(tmp_path_factory.mktemp("models"))
