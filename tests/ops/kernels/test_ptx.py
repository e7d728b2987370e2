"""The PTX that Triton compiles for real targets, in a simulation of a GPU, against float64.

A case goes through the public op, so whatever kernels it launches are compiled and simulated.
"""

import concurrent.futures
import dataclasses
import multiprocessing

import pytest
import torch
import triton
import triton.language as tl

from tests.ops.test_distillation import check_hidden, check_logits
from tests.ops.test_gathered import forced_head, with_sets_of
from tests.support.distillation import Ask, Problem
from tests.support.ptx.faults import FailedAssertion, Misaligned, OutOfBounds, Race
from tests.support.ptx.launches import simulated_gpu

pytestmark = pytest.mark.slow_on_gpu
SHAPE = (2, 3)
SEED = 6


@dataclasses.dataclass
class Case:
    """In bf16 a block has 4096 columns. So by default two are whole, one is partly padding, and one is only padding."""

    ask: Ask
    kernels: str = "stats merge grad"  # that it must launch
    vocab: int = 12001
    width: int = 12416
    dtype: torch.dtype = torch.bfloat16
    inplace: bool = True


CASES = {
    "padded": Case(Ask("sampled", "k2", entropy=True)),
    "exact KL": Case(Ask("dense", "full", entropy=True), vocab=5001, width=5120),
    "JSD": Case(Ask("dense", "jsd", beta=0.2), "stats merge mixture grad", vocab=5001, width=5120),
    "top-k teacher": Case(Ask("tail", "forward"), "arrange move stats buckets entry_grads grad"),
    "keep sets": Case(Ask("sampled", "k2", keep=True), "arrange move set_stats entry_grads grad"),
    "odd width": Case(Ask(temperature="tensor"), vocab=2501, width=2501, dtype=torch.float32, inplace=False),
    "soft cap": Case(Ask("dense", "forward", softcap=4.0), vocab=2500, width=2504, dtype=torch.float16),
}
# Compiling takes most of the time, so only sm_90 gets every case.
OTHER_TARGETS = [(80, "padded"), (100, "padded"), (100, "JSD")]


@pytest.fixture(scope="module")
def compiling():
    """Return a function that makes a call in a process of its own, since this one has Triton's interpreter on."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("TRITON_INTERPRET", raising=False)
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
            process.submit(int).result()  # this starts it
        yield lambda function, *args: process.submit(function, *args).result()


def _check(capability, name):
    case = CASES[name]
    problem = Problem(case.ask, SHAPE, case.vocab, seed=SEED)
    assert not problem.live.all()
    with simulated_gpu(capability) as launches:
        check_logits(problem, case.width, backend="triton", dtype=case.dtype, inplace=case.inplace)
    arguments = {kernel.removesuffix("_kernel"): given for kernel, given in launches}
    assert arguments.keys() >= set(case.kernels.split())
    assert not case.inplace or arguments["grad"]["out"].data_ptr() == arguments["grad"]["x"].data_ptr()


@pytest.mark.parametrize(
    ("capability", "name"),
    [*((90, name) for name in CASES), *(pytest.param(*each, marks=pytest.mark.slow) for each in OTHER_TARGETS)],
)
def test_the_simulated_kernels_match_float64(compiling, capability, name):
    compiling(_check, capability, name)


def _check_gathering_head():
    problem = with_sets_of(Problem(Ask(keep=True), SHAPE, 40, seed=SEED), 12)
    with simulated_gpu(90) as launches, forced_head(gathers=True):
        check_hidden(problem, 40, backend="triton")
    assert {kernel for kernel, _ in launches} >= {"project_kernel", "backpropagate_kernel"}


def test_the_simulated_head_that_gathers_keep_sets_matches_float64(compiling):
    compiling(_check_gathering_head)


def test_the_default_case_has_labels_in_whole_blocks_and_in_the_last():
    problem = Problem(Ask(), SHAPE, Case.vocab, seed=SEED)
    assert set((problem.labels[problem.live] // 4096).tolist()) == {0, 1, 2}


@triton.jit
def _doubling_kernel(values, count, FLAW: tl.constexpr):
    columns = tl.arange(0, 512)
    sources = values + columns
    if FLAW == "alignment":
        sources = tl.multiple_of(values + 1 + columns, 16)
    if FLAW == "assertion":
        tl.device_assert(count < 0)
    doubled = 2 * tl.load(sources)
    if FLAW == "race":
        columns += 4  # those of the next thread
    tl.store(values + columns, doubled)


def _double(flaw):
    values = torch.ones(1024)[: 511 if flaw == "bounds" else 1024]
    with simulated_gpu(90):
        _doubling_kernel[(1,)](values, len(values), FLAW=flaw, debug=flaw == "assertion")
    return values.tolist()


def test_a_sound_triton_kernel_passes(compiling):
    assert compiling(_double, "") == [2] * 512 + [1] * 512


@pytest.mark.parametrize(
    ("flaw", "fault"),
    [("bounds", OutOfBounds), ("alignment", Misaligned), ("race", Race), ("assertion", FailedAssertion)],
)
def test_a_flawed_triton_kernel_fails(compiling, flaw, fault):
    with pytest.raises(fault):
        compiling(_double, flaw)
