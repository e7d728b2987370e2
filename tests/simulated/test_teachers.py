"""Several teachers on the strict device: right, with no sync inside a pass, and with one head at a time."""

import weakref

import pytest

from megatron_kl._support import patched
from megatron_kl.mcore.head.head import Head
from tests.support.strict_device import counting, on_strict_ranks
from tests.support.teachers import OTHER_SIZE, SMALL, Case, make_rows


def _most_heads_alive(case, layout):
    loop, kl = case.start({**layout, "dtype": "fp32"})
    heads, most, score = [], 0, Head.score

    def watching(self, head_input, request, *, teacher=None, **options):
        nonlocal most
        if teacher is not None:
            heads.append(weakref.ref(teacher.weight.untyped_storage()))
            most = max(most, len({id(head()) for head in heads if head() is not None}))
        return score(self, head_input, request, teacher=teacher, **options)

    with patched(Head, score=watching), counting() as counts:
        case.run(loop, kl)
    assert not counts.of("sync", by="ours", inside="run_pass")
    return most


def _run(case, layout):
    assert _most_heads_alive(case, layout) == 2
    case.settings["teacher_heads_gib"] = 0
    assert _most_heads_alive(case, layout) == 1


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{"cp": 2, "packed": True}, {"tp": 2, "sequence_parallel": True}])
def test_heads_that_do_not_fit_come_to_the_device_one_at_a_time(tiny, layout):
    domains = {"a": {"ref_checkpoint": tiny(**SMALL, drift=0.05)}, "b": {"ref_model": tiny(**OTHER_SIZE)}}
    rows = make_rows(4, num_domains=2, hints=True, weights=True, mixed=True)
    settings = {"kl_backend": "torch", "kl_recompute_logits": True}
    on_strict_ranks(2, _run, Case([tiny(**SMALL)], rows, settings, domains), layout)
