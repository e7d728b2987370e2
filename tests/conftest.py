import os

import pytest
import torch
from hypothesis import settings

from megatron_kl import _support, cpu

if not torch.cuda.is_available():
    cpu.hide_cuda_libraries()  # peft, for one, imports Transformer Engine wherever it is installed
    os.environ["TRITON_INTERPRET"] = "1"
    from tests.support import interpreter

    interpreter.patch_once_for_each_launch()
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # or Transformer Engine's fp32 GEMMs keep 10 bits
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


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
