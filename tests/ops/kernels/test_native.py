"""What is particular to the native back end: its build, its cache, its number formats and its threads."""

import concurrent.futures
import contextlib
import io
import os
import platform
import sys

import pytest
import torch

from megatron_kl import score_logits
from megatron_kl.app import doctor
from megatron_kl.ops.kernels import native_backend, native_build
from megatron_kl.ops.kernels.contract import SAVED, Upstream
from megatron_kl.ops.request import Request
from tests.ops.test_logits import compare
from tests.support.ranks import on_ranks, run
from tests.support.scoring import DEVICE, DTYPES, Case

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="the helpers make their tensors on the GPU")
CAPABILITY = torch.backends.cpu.get_cpu_capability()
# torch's names for the instruction sets that this CPU can run.
RUNNABLE = {"AVX512": ["DEFAULT", "AVX2", "AVX512"], "AVX2": ["DEFAULT", "AVX2"]}.get(CAPABILITY, [CAPABILITY])


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, in a process that hasn't loaded the library yet."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    native_build._outcome.cache_clear()
    yield tmp_path / "cache" / "megatron-kl"
    native_build._outcome.cache_clear()


@pytest.fixture(params=RUNNABLE)
def each_instruction_set(request, monkeypatch):
    monkeypatch.setitem(native_build.VECTOR_FLAGS, CAPABILITY, native_build.VECTOR_FLAGS.get(request.param, ()))
    native_build._outcome.cache_clear()
    yield
    native_build._outcome.cache_clear()


def check_first_use(backend="native"):
    native_build._outcome.cache_clear()
    compare(Case((3,), 1100), 1104, torch.bfloat16, backend)


@pytest.mark.usefixtures("each_instruction_set")
def test_each_instruction_set_against_float64():
    for dtype in DTYPES:
        for estimator in ("k3", "full"):
            compare(Case((5,), 3001, estimator, "tensor"), 3010, dtype, "native", inplace=True)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86-64")
@pytest.mark.parametrize(("capability", "register"), [("AVX2", "%ymm"), ("AVX512", "%zmm")])
def test_the_arithmetic_is_vectorised(capability, register):
    flags = [*native_build.FLAGS, *native_build.VECTOR_FLAGS[capability], "-Wall", "-Werror"]
    assembly = run(["cc", *flags, "-S", "-o", "-", native_build.SOURCE]).stdout.splitlines()
    fused = [line for line in assembly if "vfmadd" in line]
    assert sum(register in line for line in fused) > 0.8 * len(fused) > 0


@pytest.mark.usefixtures("each_instruction_set")
@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("width", [1, 8])  # one logit goes through plain C, and eight through vector instructions
def test_every_half_precision_number_is_read_and_rounded_as_torch_does(dtype, width):
    numbers = torch.arange(-(2**15), 2**15).short().view(dtype)
    request = Request(labels=torch.zeros(len(numbers), dtype=torch.long), vocab_size=width)
    logits = numbers[None, :, None].repeat(1, 1, width)
    stats = native_backend.shard_stats(request, logits=logits, ref_logits=None)
    read = stats[request.statistics().index("target")]
    torch.testing.assert_close(read, numbers.float(), rtol=0, atol=0, equal_nan=True)

    # With these saved numbers, the label's gradient is the upstream one. Try each tie, and its two neighbours.
    saved = torch.zeros(len(SAVED), len(numbers))
    saved[SAVED.index("off_label_share")] = 1
    ties = (numbers.double() / 2 + numbers.roll(1).double() / 2).float()
    worst_nan = torch.full((len(numbers),), 2**31 - 1, dtype=torch.int32).view(torch.float32)
    for values in (ties, ties.nextafter(2 * ties), ties.nextafter(0 * ties), 1.0003 * numbers.float(), worst_nan):
        out = torch.empty_like(logits)
        upstream = Upstream(logprobs=values, entropy=None, kl=None)
        native_backend.shard_grad(request, out=out, logits=logits, ref_logits=None, saved=saved, upstream=upstream)
        torch.testing.assert_close(out[0, :, 0], values.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_subnormal_numbers_still_work_afterwards():
    score_logits(torch.zeros(1, 2), torch.tensor([0]), backend="native")
    assert (torch.tensor(1e-30) * 1e-10).item() > 0


def _threads_started():
    logits = torch.zeros(64, 8)  # too small for torch to start any
    counts = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        before = len(os.listdir("/proc/self/task"))
        native_backend.shard_stats(Request(torch.zeros(64).long(), vocab_size=8), logits=logits[None], ref_logits=None)
        counts.append(len(os.listdir("/proc/self/task")) - before)
    return counts


def test_it_runs_on_torchs_number_of_threads():
    assert on_ranks(1, _threads_started) == [[0, 2]]


def test_a_later_process_needs_no_compiler(cache, monkeypatch):
    check_first_use()
    monkeypatch.setenv("PATH", "")
    check_first_use()
    assert len(os.listdir(cache)) == 1


def _first_use_on_a_rank(folder):
    os.environ["XDG_CACHE_HOME"] = str(folder)
    torch.distributed.barrier()
    check_first_use()


@pytest.mark.slow
def test_many_ranks_build_at_once(cache):
    on_ranks(4, _first_use_on_a_rank, cache.parent)
    assert [path.suffix for path in cache.iterdir()] == [".so"]


@pytest.mark.slow
@pytest.mark.skipif(len(RUNNABLE) < 2, reason="this CPU has one instruction set")
def test_nodes_with_different_cpus_share_a_cache(cache):
    code = """if True:
        import torch, megatron_kl
        megatron_kl.score_logits(torch.ones(1, 2), torch.tensor([0]), backend="native")
        print(*{line.split()[-1] for line in open("/proc/self/maps") if "/native-" in line})
    """

    def loaded(capability):
        return run([sys.executable, "-c", code], env={"ATEN_CPU_CAPABILITY": capability.lower()}).stdout.split()[-1]

    with concurrent.futures.ThreadPoolExecutor() as pool:
        libraries = list(pool.map(loaded, RUNNABLE[:2]))
    assert sorted(libraries) == sorted(map(str, cache.iterdir()))


def test_a_damaged_library_is_replaced_and_never_loaded(cache):
    check_first_use()
    (path,) = cache.iterdir()
    code = path.read_bytes()
    path.unlink()  # this process has it mapped
    path.write_bytes(code[: len(code) // 2])
    check_first_use()
    assert [each.read_bytes() for each in cache.iterdir()] == [code]


def test_a_cache_that_cannot_be_written(cache, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/proc/self")  # read-only for root too
    check_first_use()


@pytest.mark.parametrize(
    ("compiler", "cause"),
    [("no-such-cc", "no C compiler named no-such-cc"), ("cc -include absent.h", "cc failed with status 1.*absent.h")],
)
def test_without_a_build_auto_says_why_once_native_raises_and_doctor_shows_it(cache, monkeypatch, compiler, cause):
    monkeypatch.setenv("CC", compiler)
    with pytest.warns(UserWarning, match=cause) as caught:
        [check_first_use("auto") for _ in range(2)]
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match=cause):
        check_first_use("native")
    assert not cache.exists()
    (said,) = on_ranks(1, _doctor, compiler)
    assert "Back end            torch" in said
    assert "Native kernels      not usable: BuildError: the native back end can't be built, because" in said


def _doctor(compiler):
    os.environ["CC"] = compiler
    native_build._outcome.cache_clear()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        doctor.main(None)
    return output.getvalue()
