"""Several teachers in loops that differ from the usual one: no hang, no trace, and the same numbers."""

import pytest
import torch
import torch.distributed as dist

from megatron_kl import KLRegularizer
from tests.support.loops import lm_loss
from tests.support.models import VOCAB
from tests.support.ranks import on_ranks
from tests.support.teachers import SMALL, Case, TeacherLoop, rows_of_domains

DROPOUT = {"hidden_dropout": 0.2, "attention_dropout": 0.2}


def _two_teachers(tiny, domains, kind="llama"):
    teachers = {
        name: {"ref_model": tiny(kind, **SMALL, drift=drift)} for name, drift in {"a": 0.05, "b": -0.05}.items()
    }
    return Case([tiny(kind, **SMALL)], rows_of_domains(domains), {}, teachers)


def _check_step(case, loop, kl, **arguments):
    kl.forward_backward(**loop.arguments(**arguments))
    metrics, wanted = kl.step(), case.expected[0][0]
    assert {name: metrics[name] for name in wanted} == pytest.approx(wanted, rel=2e-4)


def _constant_loss(case):
    loop, kl = case.start({"pp": 2})
    _check_step(case, loop, kl, loss_func=lambda *_: (torch.zeros(()), {}))


def test_a_micro_batch_with_no_kl_and_no_loss_of_its_own_still_has_a_backward_pass(tiny):
    on_ranks(2, _constant_loss, _two_teachers(tiny, [0, 1, -1, -1, 1, 0]))


def _shared_inputs(case):
    loop, kl = case.start({})
    _check_step(case, loop, kl, change=lambda batch: {"position_ids": batch["position_ids"][:1]})
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    # Megatron's own attention takes a mask with any of these leading dimensions.
    config = TransformerConfig(num_layers=1, hidden_size=16, num_attention_heads=2, init_method_std=0.5)
    policy, teacher = (GPTModel(config, get_gpt_layer_local_spec(), 128, 32) for _ in range(2))
    kl = KLRegularizer(policy, vocab_size=VOCAB, domains={"a": {"ref_model": teacher}, "b": {}})
    means = []
    for leading in [(), (1, 1), (2, 1)]:

        def with_mask(batch, leading=leading):
            length = batch["labels"].shape[1]
            return {"attention_mask": torch.ones(*leading, length, length, dtype=torch.bool).triu(1)}

        means.append(kl.evaluate(**loop.arguments(change=with_mask))["kl/a/mean"])
    assert means == pytest.approx([means[1]] * 3, rel=1e-5)


def test_masks_and_positions_that_all_sequences_share_stay_whole(tiny):
    on_ranks(1, _shared_inputs, _two_teachers(tiny, [0, 1, 1, 0]))


def _data_parallel_collective(case):
    def counting_tokens(batch):
        dist.all_reduce(batch["labels"].sum())
        return {}

    _check_step(case, *case.start({"ep": 2}), change=counting_tokens)


def test_a_forward_step_with_a_collective_keeps_the_ranks_on_the_same_micro_batches(tiny):
    case = _two_teachers(tiny, [0, 1, 0, 1, 1, 0, 1, 0], "qwen3_moe")
    on_ranks(2, _data_parallel_collective, case, timeout=100)


def _under_dropout(folder):
    def losses(loop, kl, **arguments):
        torch.manual_seed(0)
        reports = kl.forward_backward(**loop.arguments(lm_loss, **arguments))
        return [report["loss"].item() for report in reports], kl.step()

    rows = rows_of_domains([1, 1, 0, 0])
    loop = TeacherLoop(folder, rows, {"pp": 2}, **DROPOUT)
    without, _ = losses(
        loop, KLRegularizer(loop.model, vocab_size=VOCAB, kl_coef=0), change=lambda _: {"domain_ids": None}
    )
    loop = TeacherLoop(folder, rows, {"pp": 2}, **DROPOUT)
    kl = KLRegularizer(loop.model, vocab_size=VOCAB, domains={"a": {}, "b": {"ref_checkpoint": folder}})
    assert losses(loop, kl)[0] == pytest.approx(without, rel=1e-6)

    if dist.get_rank() == 0:
        loop.chunks.models[0].embedding.eval()
    assert losses(loop, kl)[1]["kl/mean"] == pytest.approx(0, abs=1e-6)


def test_teachers_leave_the_policy_its_draws_and_follow_a_change_of_mode_on_one_stage(tiny):
    on_ranks(2, _under_dropout, tiny(**SMALL), timeout=100)


def _start_beside_two_checkpoints(start, moved, first, second):
    loop = TeacherLoop(start, rows_of_domains([0, 1]))
    settings = {"ref_checkpoint": first, "kl_log_initial": True}
    kl = KLRegularizer(loop.model, vocab_size=VOCAB, domains={"a": {}, "b": {"ref_checkpoint": second}}, **settings)
    drifts = []
    for folder in (start, moved, moved, moved):
        loop.load(folder)
        kl.forward_backward(**loop.arguments())
        drifts.append(kl.step()["kl/initial"])
    assert drifts[1] > 1e-3
    assert drifts == pytest.approx([0, *[drifts[1]] * 3], abs=1e-6)


def test_the_snapshot_of_the_start_survives_another_teachers_swaps(tiny):
    on_ranks(1, _start_beside_two_checkpoints, *(tiny(**SMALL, drift=drift) for drift in (0, 0.02, 0.05, -0.05)))


def _hints(folder):
    loop = TeacherLoop(folder, rows_of_domains([0, 0], hints=True), {"tp": 2, "sequence_parallel": True})
    kl = KLRegularizer(loop.model, vocab_size=VOCAB, domains={"a": {}})

    def odd_length(batch):
        view = batch["ref_inputs"]
        return {"ref_inputs": {name: torch.cat([0 * v[:, :1], v], 1) for name, v in view.items() if v is not None}}

    with pytest.raises(ValueError, match="sequence parallelism can't split"):
        kl.prepare(**loop.arguments(change=odd_length))
    (minibatch,) = kl.prepare(**loop.arguments())
    unhinted = kl.evaluate(**loop.arguments(change=lambda _: {"ref_inputs": None}))
    kl.train(minibatch)
    assert kl.step()["kl/mean"] > 1e-3
    assert unhinted["kl/mean"] == pytest.approx(0, abs=1e-6)


def test_a_view_is_checked_early_and_belongs_to_its_own_batch(tiny):
    on_ranks(2, _hints, tiny(**SMALL))


def _fixed_shapes():
    from megatron.core.transformer import TransformerConfig

    from megatron_kl.mcore.step.views import why_shapes_are_fixed

    def why(**settings):
        sizes = {"num_layers": 1, "hidden_size": 8, "num_attention_heads": 2, "num_moe_experts": 2}
        return why_shapes_are_fixed(TransformerConfig(**sizes, add_bias_linear=False, **settings))

    assert why() is None
    assert why(expert_model_parallel_size=2, moe_token_dispatcher_type="alltoall") is None
    assert "allgather" in why(expert_model_parallel_size=2, moe_token_dispatcher_type="allgather")
    assert "allgather" in why(expert_tensor_parallel_size=2, moe_token_dispatcher_type="allgather")


def test_experts_that_gather_tokens_from_other_ranks_need_the_policys_shapes():
    on_ranks(1, _fixed_shapes)
