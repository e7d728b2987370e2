"""What several teachers read, what they leave alone, and what is refused."""

import contextlib
import functools
import re

import pytest
import torch
import torch.distributed as dist

from megatron_kl import KLRegularizer
from megatron_kl._support import patched
from tests.support.loops import zero_loss
from tests.support.models import VOCAB, load, logprobs
from tests.support.ranks import on_ranks, run, torchrun_command
from tests.support.teachers import SMALL, TEMPERATURE, Case, TeacherLoop, make_rows, rows_of_domains

TWO = {"a": {}, "b": {}}


def _count_sequences(teacher):
    """Return a list that gets the number of sequences in each call of the teacher."""
    seen = []

    def count(_, args, kwargs):
        pack = kwargs["packed_seq_params"]
        hidden = args[0] if args else kwargs["hidden_states"]  # by Megatron's version
        seen.append(hidden.shape[1] if pack is None else len(pack.cu_seqlens_q) - 1)

    teacher.decoder.layers[0].register_forward_pre_hook(count, with_kwargs=True)
    return seen


def _reads(case, layout, wanted):
    loop, kl = case.start(layout)
    seen = [_count_sequences(each._chunks.models[0]) for each in kl._references._domains_of]
    kl.evaluate(**loop.arguments())
    assert seen == wanted[dist.get_rank()]
    case.run(loop, kl)


@pytest.mark.parametrize(("kind", "layout"), [("llama", {"packed": True}), ("qwen3_moe", {"ep": 2})])
def test_a_teacher_reads_only_its_own_sequences_and_a_rank_with_none_keeps_in_step(tiny, kind, layout):
    # Rank 0 has the micro-batches (a, b), (a, a) and (none, none). Rank 1 has (a, none), (none, none) and (none, none).
    rows = rows_of_domains([0, 0, 1, -1, 0, -1, 0, -1, -1, -1, -1, -1])
    domains = {name: {"ref_model": tiny(kind, **SMALL, drift=drift)} for name, drift in {"a": 0.05, "b": -0.05}.items()}
    case = Case([tiny(kind, **SMALL)], rows, {}, domains | {"nobody's": {"ref_model": tiny(**SMALL)}})
    on_ranks(2, _reads, case, layout, [[[1, 2], [1], []], [[1, 1], [1], []]])


def _unknown_argument(case):
    loop, kl = case.start({})
    seen = [_count_sequences(each._chunks.models[0]) for each in kl._references._domains_of]
    metrics = kl.evaluate(**loop.arguments(change=lambda _: {"extra_block_kwargs": {}}))
    assert seen == [[2, 2], [2, 2]]
    assert metrics["kl/b/mean"] == pytest.approx(case.expected[0][0]["kl/b/mean"], rel=1e-4)


def test_with_an_argument_that_we_cannot_divide_a_teacher_reads_whole_micro_batches(tiny):
    domains = {name: {"ref_model": tiny(**SMALL, drift=drift)} for name, drift in {"a": 0.05, "b": -0.05}.items()}
    on_ranks(1, _unknown_argument, Case([tiny(**SMALL)], rows_of_domains([0, 1, 1, 0]), {}, domains))


def _noise(folder):
    from megatron_kl.app.model.build import build_model

    def draws_in_vain(model):
        model.decoder.register_forward_hook(lambda *_: torch.rand(1) and None)

    noisy = {"hidden_dropout": 0.2, "attention_dropout": 0.2}
    for options, sequences in [(noisy, 2), ({"edit": draws_in_vain}, 1)]:
        loop = TeacherLoop(folder, rows_of_domains([0, 1, 2, 0, 1, 2]), {"pp": 2}, **options)
        twin = build_model(folder, loop.layout)
        options.get("edit", id)(twin[0])
        seen = _count_sequences(twin[0])
        domains = {"start": {}, "checkpoint": {"ref_checkpoint": folder}, "twin": {"ref_model": twin}}
        kl = KLRegularizer(loop.model, vocab_size=VOCAB, domains=domains)
        for _ in range(2):
            seen.clear()
            kl.forward_backward(**loop.arguments())
            metrics = kl.step()
            assert [abs(metrics[f"kl/{name}/mean"]) < 1e-6 for name in domains] == [True] * 3, metrics
        assert seen == [sequences] * 2


def test_noise_is_no_divergence_in_any_domain_and_only_real_noise_costs_whole_micro_batches(tiny):
    on_ranks(2, _noise, tiny(**SMALL))


def _share_and_initial(start, moved, teacher):
    rows = rows_of_domains([0, 1, 1, 0, 0, -1, 1, 1])
    loop = TeacherLoop(start, rows)
    domains = {"a": {"ref_checkpoint": teacher}, "b": {"ref_checkpoint": teacher, "kl_coef": 2.0}}
    rule = {"kl_coef": 0.5, "kl_target": 1e-9, "kl_horizon": 10}
    settings = {"kl_estimator": "k2", "kl_fraction": 0.5, "kl_log_initial": True, "temperature": TEMPERATURE}
    kl = KLRegularizer(loop.model, vocab_size=VOCAB, domains=domains, **rule, **settings)
    assert len(kl._references._domains_of) == 2  # the start, and one teacher for both domains
    kl.forward_backward(**loop.arguments())
    kl.step()
    coefs = [controller.value for controller in kl.controllers.values()]
    loop.load(moved)
    in_share = []

    def loss_func(mask, output):
        in_share.extend([kl.current.ref_logprobs is not None] * 2)
        return zero_loss(mask, output)

    kl.forward_backward(**loop.arguments(loss_func))
    metrics = kl.step()
    assert sum(in_share) == 4
    policy, loss, initial = load(moved), 0, []
    for row in (row for row, is_in in zip(rows, in_share, strict=True) if is_in):
        mask, ours = torch.tensor(row["loss_mask"]).bool(), logprobs(policy, row, TEMPERATURE)
        gap, drift = ((ours - logprobs(load(other), row, TEMPERATURE))[mask] for other in (teacher, start))
        loss += 2 * [*coefs, 0][row["domain_ids"][0]] * gap.square().sum() / 2
        initial.append((-drift).exp() - 1 + drift)
    (loss / sum(sum(row["loss_mask"]) for row in rows)).backward()
    loop.check_grads(policy)
    assert metrics["kl/initial"] == pytest.approx(torch.cat(initial).mean().item(), rel=1e-4)
    # Ziegler's rule counts all of a domain's sequences, in the share or not.
    for name, coef, count in zip(domains, coefs, (3, 4), strict=True):
        assert kl.controllers[name].value == pytest.approx(coef * (1 + 0.2 * count / 10))


def test_a_share_of_the_domains_is_reweighted_and_the_start_is_measured_on_all_of_it(tiny):
    on_ranks(1, _share_and_initial, tiny(**SMALL), tiny(**SMALL, drift=0.02), tiny(**SMALL, drift=-0.03))


def _precomputed(case, teacher):
    """The data has no reference where a token has no KL."""
    rows, model = [], load(teacher)
    for row in case.rows:
        values = logprobs(model, row, TEMPERATURE).masked_fill(torch.tensor(row["domain_ids"]) < 0, torch.nan)
        rows.append({**row, "ref_logprobs": values.tolist()})
    loop = TeacherLoop(case.policies[0], rows)
    settings = {"kl_coef": 0.5, "kl_estimator": "k3", "temperature": TEMPERATURE, "ref_precomputed": True}
    kl = KLRegularizer(loop.model, vocab_size=VOCAB, domains=case.domains, **settings)

    def loss_func(_, output):
        assert not kl.current.kl[kl.current.domain_ids < 0].any()
        return *kl.current.aggregate(output), {}

    kl.forward_backward(**loop.arguments(loss_func, ["loss_mask", "ref_logprobs"]))
    reduced = []
    all_reduce = dist.all_reduce

    def noting(tensor, **options):
        reduced.append(tensor.shape)
        return all_reduce(tensor, **options)

    with patched(dist, all_reduce=noting):
        metrics = kl.step()
    assert reduced == [(1,), (3, 5, 4)]  # the loss, and all controllers
    wanted, grads = case.expected[0]
    assert {name: metrics[name] for name in wanted} == pytest.approx(wanted, rel=1e-4)
    assert metrics["kl/coef"] is None
    loop.check_grads(grads)


def test_domains_of_a_precomputed_reference_with_one_all_reduce_for_all_controllers(tiny):
    teacher, rows = tiny(**SMALL, drift=0.05), make_rows(8, num_domains=2, mixed=True, weights=True)
    case = Case([tiny(**SMALL)], rows, {"kl_estimator": "k3", "ref_model": teacher}, {"a": {}, "b": {"kl_coef": 3.0}})
    on_ranks(2, _precomputed, case, teacher)


def _on_last_rank(change):
    return lambda batch: change(batch) if dist.get_rank() == dist.get_world_size() - 1 else {}


def _in_view(**edits):
    def change(batch):
        view = batch["ref_inputs"]
        return {"ref_inputs": {**view, **{name: edit(view.get(name)) for name, edit in edits.items()}}}

    return change


def _without_second_sequences_tokens(mask):
    return mask * torch.tensor([[1], [0]])


def _bad_batches(folder):
    loop = TeacherLoop(folder, rows_of_domains([0, 1, 1, 0], hints=True), {"pp": 2})
    kl = KLRegularizer(loop.model, vocab_size=VOCAB, domains=TWO)
    refusals = {
        "domain_ids holds 2 .* domains are 0 to 1": lambda batch: {"domain_ids": batch["domain_ids"] + 1},
        "domain_ids holds -2": lambda batch: {"domain_ids": batch["domain_ids"] - 2},
        "domain_ids must be a tensor of integers": lambda batch: {"domain_ids": batch["domain_ids"].float()},
        "domain_ids has shape": lambda batch: {"domain_ids": batch["domain_ids"][:, 0]},
        "with domains, the forward step passes domain_ids": lambda _: {"domain_ids": None},
        "kl_weights holds nan": lambda batch: {"kl_weights": batch["labels"] * torch.nan},
        "kl_weights holds -1": lambda batch: {"kl_weights": -torch.ones_like(batch["labels"])},
        r"sequence 1 of micro-batch 0 on rank 1, .* has \d+ scored tokens, but 0 in ref_inputs": _in_view(
            loss_mask=_without_second_sequences_tokens
        ),
        "sequence 0 of micro-batch 0 .* is one of them shifted": _in_view(labels=lambda labels: labels.roll(1, 1)),
        "ref_inputs needs its own labels": _in_view(labels=lambda _: None),
        "ref_inputs holds kl_weights": _in_view(kl_weights=lambda _: torch.ones(1)),
        "can't be called with ref_inputs: .*'tokens'": _in_view(tokens=lambda _: torch.ones(1)),
        "ref_inputs must be a dictionary": lambda batch: {"ref_inputs": batch["labels"]},
        "only some pipeline stages pass ref_inputs": lambda _: {"ref_inputs": None},
    }
    for message, change in refusals.items():
        with pytest.raises(ValueError, match=message):
            kl.forward_backward(**loop.arguments(change=_on_last_rank(change)))
    with patched(loop.chunks.config, tp_comm_overlap=True), pytest.raises(ValueError, match="tp_comm_overlap"):
        kl.forward_backward(**loop.arguments())

    # Nothing is lost, and validation data needs no domains.
    kl.forward_backward(**loop.arguments())
    assert kl.step()["kl/a/mean"] > 1e-3
    kl.forward_backward(**loop.arguments(change=lambda _: {"domain_ids": None}), forward_only=True)
    with pytest.raises(ValueError, match="has no domains"):
        KLRegularizer(loop.model, vocab_size=VOCAB).forward_backward(**loop.arguments())


def test_bad_domains_weights_and_views_are_errors_on_every_rank(tiny):
    on_ranks(2, _bad_batches, tiny(**SMALL))


def _bad_settings(folder):
    loop = TeacherLoop(folder, rows_of_domains([0, 1]))
    make = functools.partial(KLRegularizer, loop.model, vocab_size=VOCAB)
    refusals = {
        "one or more names": {"domains": {}},
        "a domain's name must be a string": {"domains": {0: {}}},
        "domain a: it can't set kl_estimator": {"domains": {"a": {"kl_estimator": "k3"}}},
        "Did you mean kl_coef": {"domains": {"a": {"coef": 1}}},
        "domain b: an adaptive kl_coef": {"domains": {"a": {}, "b": {"kl_coef": 0}}, "kl_target": 0.1},
        "domain a: .* conflict": {"domains": {"a": {"ref_checkpoint": folder, "kl_ref_step": 2}}},
        "with ref_precomputed": {"domains": {"a": {"ref_checkpoint": folder}}, "ref_precomputed": True},
        "kl_ref_ema_decay has no effect": {"domains": {"a": {"ref_checkpoint": folder}}, "kl_ref_ema_decay": 0.5},
        "kl_snapshot_dir needs": {"domains": {"a": {"ref_context": contextlib.nullcontext}}, "kl_snapshot_dir": folder},
    }
    for message, settings in refusals.items():
        with pytest.raises(ValueError, match=message):
            make(**settings)
    kl = make(domains=TWO)
    with pytest.raises(ValueError, match=r"controllers\[name\]"):
        kl.controller.value = 1
    saved = {"state": kl.sharded_state_dict()["state"].data}
    for other in (make(), make(domains={"a": {}, "c": {}})):
        with pytest.raises(ValueError, match=r"saved with the domains \['a', 'b'\]"):
            other.load_state_dict(saved)
    with pytest.raises(ValueError, match="domain b was saved with another reference"):
        make(domains={"a": {}, "b": {"kl_ref_ema_decay": 0.5}}).load_state_dict(saved)
    assert (
        len(make(ref_checkpoint=folder, domains={"a": {}, "b": {"ref_checkpoint": folder}})._references._domains_of)
        == 1
    )


def test_bad_settings_of_domains_are_refused_at_the_start(tiny):
    on_ranks(1, _bad_settings, tiny(**SMALL))


def _two_regularizers(case, other):
    loop, first = case.start({})
    make = functools.partial(KLRegularizer, loop.model, vocab_size=VOCAB)
    with_teacher = make(ref_checkpoint=other)
    first.forward_backward(**loop.arguments())
    for call in (with_teacher.forward_backward, with_teacher.prepare, with_teacher.evaluate):
        with pytest.raises(ValueError, match=r"at the same time.*domains="):
            call(**loop.arguments())
    first.discard()

    # They may take turns.
    with_teacher.forward_backward(**loop.arguments())
    with_teacher.step()
    case.run(loop, first)

    # A new one replaces one that was left open.
    first.forward_backward(**loop.arguments())
    make().forward_backward(**loop.arguments())
    with pytest.raises(ValueError, match="another KLRegularizer"):
        first.step()


def test_two_regularizers_on_one_model_work_or_are_refused(tiny):
    case = Case([tiny(**SMALL)], make_rows(2, num_domains=0), {"ref_checkpoint": tiny(**SMALL, drift=0.05)})
    on_ranks(1, _two_regularizers, case, tiny(**SMALL, drift=-0.05))


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "metrics"), [("domains", 3), ("hint", 1)])
def test_the_examples_students_learn_from_their_teachers(recipe, metrics):
    output = run(torchrun_command(2, "examples/teachers.py", recipe)).stdout
    printed = re.findall(r"mean: (\S+) before, (\S+) after", output)
    assert len(printed) == metrics
    assert all(float(before) > 0.5 and float(after) < 0.05 for before, after in printed), printed
