"""Each check of the PTX simulation fails on a small kernel that is wrong on purpose, and passes once that is mended."""

import pytest
import torch

from tests.support.ptx.faults import Divergence, Misaligned, OutOfBounds, Race, Unsupported
from tests.support.ptx.scheduling import simulate

THREADS = 64
# Each thread has its number in %r1, and the addresses of its own word in %rd2 (global) and %r2 (shared).
# %p1 holds in the first warp, and %p2 in its first half.
KERNEL = """
.visible .entry k(.param .u64 k_param_0)
{
    ld.param.b64 %rd1, [k_param_0];
    mov.u32 %r1, %tid.x;
    mad.wide.u32 %rd2, %r1, 4, %rd1;
    shl.b32 %r2, %r1, 2;
    setp.lt.u32 %p1, %r1, 32;
    setp.lt.u32 %p2, %r1, 16;
    BODY
    ret;
}
"""


def run(body, *, words=None, programs=1):
    words = torch.zeros(THREADS, dtype=torch.int32) if words is None else words
    ptx = KERNEL.replace("BODY", body)
    simulate(ptx, {"words": words}, grid=(programs,), threads=THREADS, shared_bytes=4 * THREADS)
    return words.tolist()


def exchange(*, distance, barrier):
    """Each thread gets the number of another through shared memory."""
    return f"""
        st.shared.b32 [%r2], %r1;
        {barrier}
        xor.b32 %r3, %r2, {4 * distance};
        ld.shared.b32 %r4, [%r3];
        st.global.b32 [%rd2], %r4;
    """


@pytest.mark.parametrize(("distance", "barrier"), [(32, "bar.sync 0;"), (1, "bar.warp.sync -1;")])
def test_an_exchange_behind_a_barrier_passes(distance, barrier):
    assert run(exchange(distance=distance, barrier=barrier)) == [thread ^ distance for thread in range(THREADS)]


def test_threads_that_come_late_to_a_barrier_are_waited_for():
    late = "@%p2 bra LATE; BACK: bar.sync 0; bra ON; LATE: mov.b32 %r5, 0; bra BACK; ON:"
    assert run(exchange(distance=32, barrier=late)) == [thread ^ 32 for thread in range(THREADS)]


def test_threads_may_write_one_value_to_one_word():
    assert run("st.global.b32 [%rd1], 7;", programs=2)[:2] == [7, 0]


def test_atomic_operations_do_not_race_with_each_other():
    assert run("atom.global.gpu.relaxed.add.u32 %r3, [%rd1], 3;", programs=2)[0] == 3 * 2 * THREADS


WRONG = [
    (Race, "update and read", "atom.global.gpu.relaxed.or.b32 %r3, [%rd1], 1; ld.global.b32 %r3, [%rd1];"),
    (Race, "write and update", "st.global.b32 [%rd2], 0; atom.global.gpu.relaxed.or.b32 %r3, [%rd1], 1;"),
    (Misaligned, "row of a matrix", "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r3}, [%r2];"),
    (OutOfBounds, "leaves words", "ld.global.b32 %r3, [%rd2+4];"),
    (OutOfBounds, "leaves words", "st.global.b32 [%rd2+-4], %r1;"),
    (OutOfBounds, "leaves shared memory", "st.shared.b32 [%r2+4], %r1;"),
    (OutOfBounds, "near no argument", "ld.global.b32 %r3, [%rd9];"),
    (Misaligned, "8 bytes to words", "@%p1 ld.global.v2.b32 {%r3, %r4}, [%rd2];"),
    (Misaligned, "4 bytes to shared memory", "@%p1 st.shared.b32 [%r2+2], %r1;"),
    (Race, "two warps write and read", exchange(distance=32, barrier="")),
    (Race, "two warps write and read", exchange(distance=32, barrier="bar.warp.sync -1;")),
    (Race, "two threads write and read", exchange(distance=1, barrier="")),
    (Race, "two threads read and write", "@%p2 ld.global.b32 %r3, [%rd2+4]; st.global.b32 [%rd2], %r1;"),
    (Race, "read and write", "ld.global.b32 %r3, [%rd1]; setp.eq.u32 %p3, %r1, 63; @%p3 st.global.b32 [%rd1], 1;"),
    (Race, "two warps write different", "@%p1 st.global.b32 [%rd1], 1; @!%p1 st.global.b32 [%rd1], 2;"),
    (Race, "at once", "st.global.b32 [%rd1], %r1;"),
    (Divergence, "32 threads wait for ever", "@%p1 bra END; bar.sync 0; END:"),
    (Divergence, "wait for ever .* and", "@%p1 bra OTHER; bar.sync 0; ret; OTHER: bar.sync 0;"),
    (Divergence, "only some threads", "@%p1 bar.sync 0;"),
    (Divergence, "16 threads wait for ever", "@%p2 bra END; shfl.sync.bfly.b32 %r3, %r1, 1, 31, -1; END:"),
    (Unsupported, "sin.approx", "ret; sin.approx.f32 %r3, %r1;"),
    (Unsupported, "add.sat", "add.sat.s32 %r3, %r1, 1;"),
    (Unsupported, "%clock", "mov.u32 %r3, %clock;"),
]


@pytest.mark.parametrize(("fault", "message", "body"), WRONG, ids=[message for _, message, _ in WRONG])
def test_a_wrong_kernel_fails(fault, message, body):
    with pytest.raises(fault, match=message):
        run(body)


def test_no_barrier_orders_two_programs():
    body = "ld.global.b32 %r3, [%rd2]; bar.sync 0; st.global.b32 [%rd2], %r1; bar.sync 0;"
    assert run(body) == list(range(THREADS))
    with pytest.raises(Race, match="two programs"):
        run(body, programs=2)


def test_the_gaps_of_a_view_are_out_of_bounds():
    with pytest.raises(OutOfBounds):
        run("ld.global.b32 %r3, [%rd2];", words=torch.zeros(2 * THREADS, dtype=torch.int32)[::2])


@pytest.mark.parametrize(
    ("instruction", "bits"),
    [
        ("max.f32 %r3, 0f7FC00000, 0f3F800000", 0x3F800000),
        ("max.NaN.f32 %r3, 0f7FC00000, 0f3F800000", 0x7FC00000),
        ("ex2.approx.f32 %r3, 0fC3020000", 1 << 19),  # 2^-130
        ("ex2.approx.ftz.f32 %r3, 0fC3020000", 0),
        ("fma.rn.f32 %r3, 0f3F800001, 0f3F800001, 0fBF800002", 0x28800000),  # 2^-46 is lost in a rounded product
        ("cvt.rn.bf16x2.f32 %r3, 0f3F808000, 0f3F818000", 0x3F803F82),  # both are ties
        ("mul.lo.s32 %r3, 65537, 65536", 65536),
        ("div.s32 %r3, -7, 2", -3),
        ("shr.s32 %r3, -8, 70", -1),
        ("shl.b32 %r3, 1, 32", 0),
        ("bfe.s32 %r3, 0xF0, 4, 4", -1),
        ("prmt.b32 %r3, 0x33221180, 0x77665544, 0x1870", 0x11FF7780),
    ],
)
def test_the_arithmetic_is_that_of_ptx(instruction, bits):
    assert run(f"{instruction}; st.global.b32 [%rd2], %r3;") == [bits] * THREADS
