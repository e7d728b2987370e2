"""Teachers, top-k references and keep sets in KLRegularizer, against the float64 trainer."""

import contextlib
import functools
import itertools
import warnings

import pytest
import torch
import torch.distributed as dist

from megatron_kl import KLRegularizer, clipped_policy_loss
from megatron_kl._support import patched
from megatron_kl.rl.advantages import group_advantages
from tests.support.loops import LISTED, Loop
from tests.support.models import VOCAB, load, make_rollouts, with_keep_sets, with_top_k
from tests.support.oracle import Oracle
from tests.support.ranks import on_ranks

# With the usual epsilon, Adam turns the rounding error of a gradient near 0 into a full step.
ADAM = {"adam_eps": 1e-4, "weight_decay": 0}
BASE = {"kl_coef": 0.5, "temperature": 0.8, "vocab_size": VOCAB}
REWARDED = make_rollouts(4)
UNREWARDED = [{name: value for name, value in row.items() if name != "reward"} for row in REWARDED]
SMALL = {"num_hidden_layers": 2}
LARGER = {"hidden_size": 48, "num_hidden_layers": 4}
WIDE = {"vocab_size": 200}  # padded to 256, where 101 tokens are padded to 128


class Case:
    """A run of a few steps, and what the float64 trainer makes of it.

    `ref_model` is a folder here, which KLRegularizer gets under the keyword `source`.
    """

    def __init__(
        self,
        folder,
        rows,
        *,
        steps=1,
        optimizer_steps=1,
        adaptive=False,
        edits=(None, None),
        source="ref_model",
        **settings,
    ):
        self.folder, self.rows, self.steps, self.optimizer_steps = folder, rows, steps, optimizer_steps
        self.settings = {**BASE, **settings}
        self.source, (self.policy_edit, self.teacher_edit) = source, edits
        sizes = {"steps": steps, "optimizer_steps": optimizer_steps, "batch_size": len(rows), "lr": 1e-3, **ADAM}
        if adaptive:  # within 20% of the KL, where the coefficient follows every digit of it
            target = 1.05 * Oracle(folder, rows, **sizes, **self.settings).run()[-1]["kl/mean"]
            self.settings.update(kl_target=target, kl_horizon=8)
        oracle = Oracle(folder, rows, **sizes, **self.settings)
        self.metrics = [{name: step[name] for name in ("kl/mean", "kl/coef", "grad_norm")} for step in oracle.run()]
        self.grads = {name: parameter.grad for name, parameter in oracle.policy.named_parameters()}
        assert abs(self.metrics[-1]["kl/mean"]) > 1e-4
        assert not adaptive or self.metrics[-1]["kl/coef"] != BASE["kl_coef"]

    def start(self, layout, **options):
        from megatron_kl.app.model.build import build_model

        loop, settings = (
            Loop(self.folder, self.rows, layout, adam=ADAM, edit=self.policy_edit, **options),
            dict(self.settings),
        )
        if self.source == "ref_checkpoint":
            settings[self.source] = settings.pop("ref_model")
        elif self.source == "ref_context":
            settings[self.source] = functools.partial(_holding, loop, settings.pop("ref_model"))
        elif "ref_model" in settings:
            settings["ref_model"] = build_model(settings["ref_model"], loop.layout)
            if self.teacher_edit:
                self.teacher_edit(settings["ref_model"][0])
        return loop, KLRegularizer(loop.model, ref_precomputed="ref_top_ids" in self.rows[0], **settings)

    def step(self, loop, kl, **schedule):
        rewards = torch.tensor([row.get("reward", 0.0) for row in self.rows])
        advantages = iter(group_advantages(rewards, torch.zeros(len(rewards), dtype=torch.long)).split(2))

        def loss_func(*_):
            micro = kl.current
            if "reward" not in self.rows[0]:
                return torch.zeros(()), {}
            gains = micro.penalize_advantages(micro.sequences.spread(next(advantages)))
            return *micro.aggregate(clipped_policy_loss(micro.logprobs, micro.old_logprobs, gains)), {}

        arguments = loop.arguments(loss_func, ["loss_mask", *(name for name in LISTED if name in self.rows[0])])
        counts = [arguments["num_microbatches"] // self.optimizer_steps] * self.optimizer_steps
        norms = []
        for minibatch in kl.prepare(**{**arguments, "num_microbatches": counts, **schedule}):
            loop.optimizer.zero_grad()
            kl.train(minibatch)
            norms.append(loop.optimizer.step())
        metrics = kl.step()
        return {"kl/mean": metrics["kl/mean"], "kl/coef": metrics["kl/coef"], "grad_norm": sum(norms) / len(norms)}

    def check(self, loop, metrics):
        _assert_same(metrics, self.metrics, self.settings)
        loop.check_grads(self.grads)

    def run(self, layout, **options):
        loop, kl = self.start(layout, **options)
        metrics = [self.step(loop, kl) for _ in range(self.steps)]
        self.check(loop, metrics)
        return metrics


@contextlib.contextmanager
def _holding(loop, folder):
    own = [(parameter, parameter.detach().clone()) for parameter in loop.model[0].parameters()]
    loop.load(folder)
    yield
    for parameter, values in own:
        parameter.data.copy_(values)


def _assert_same(got, wanted, settings):
    for ours, theirs in zip(got, wanted, strict=True):
        assert ours == pytest.approx(theirs, rel=2e-4, abs=1e-7), settings


def _run_all(cases, layout):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(gradient|clearly negative|keep set|padding)", UserWarning)
        return [case.run(layout) for case in cases]


def _run_and_resume(cases, layout, scratch):
    """The last step is taken twice: once straight on, and once by a new model from a checkpoint."""
    from megatron.core import dist_checkpointing

    def sharded(loop, kl, loading):
        return {**loop.optimizer.sharded_state_dict(loading=loading), "kl": kl.sharded_state_dict()}

    results = []
    for index, case in enumerate(cases):
        loop, kl = case.start(layout)
        metrics = [case.step(loop, kl) for _ in range(case.steps - 1)]
        folder = scratch / str(index)
        folder.mkdir(exist_ok=True)
        dist.barrier()
        dist_checkpointing.save(sharded(loop, kl, False), str(folder))
        metrics.append(case.step(loop, kl))
        case.check(loop, metrics)

        resumed, resumed_kl = case.start(layout)
        state = dist_checkpointing.load(sharded(resumed, resumed_kl, True), str(folder))
        resumed.optimizer.load_state_dict(state)
        resumed_kl.load_state_dict(state["kl"])
        assert case.step(resumed, resumed_kl) == metrics[-1]
        assert all(map(torch.equal, resumed.model[0].parameters(), loop.model[0].parameters()))
        results.append(metrics)
    return results


@pytest.mark.slow
def test_tp2_pp2_cp2_with_packing_equals_one_rank_and_resumes_exactly(tiny, tmp_path):
    student, shared = tiny(**SMALL), {"steps": 2, "adaptive": True}
    top_k = with_top_k(UNREWARDED, load(tiny("qwen3", **LARGER)), 6, BASE["temperature"])
    cases = [
        Case(
            student,
            UNREWARDED,
            ref_model=tiny("qwen3", **LARGER, **WIDE),
            kl_estimator="jsd",
            kl_jsd_beta=0.3,
            **shared,
        ),
        Case(student, top_k, kl_estimator="forward", **shared),
        Case(student, with_keep_sets(REWARDED), kl_penalty_step_lag=1, steps=3, adaptive=True),
    ]
    (one,) = on_ranks(1, _run_all, cases, {})
    layout = {"tp": 2, "pp": 2, "cp": 2, "packed": True, "sequence_parallel": True}
    many = on_ranks(8, _run_and_resume, cases, layout, tmp_path, timeout=300)
    assert all(each == many[0] for each in many)
    for case, got, wanted in zip(cases, many[0], one, strict=True):
        _assert_same(got, wanted, case.settings)


def test_forward_and_jsd_with_each_reference_that_is_swapped_in(tiny):
    student, other = tiny(**SMALL), tiny(drift=0.02, **SMALL)
    forward, jsd = {"kl_estimator": "forward"}, {"kl_estimator": "jsd", "kl_jsd_beta": 0.2}
    cases = [
        Case(student, REWARDED, steps=2, **jsd),
        Case(student, REWARDED, steps=3, kl_penalty_step_lag=1, adaptive=True, **forward),
        Case(student, REWARDED, steps=4, kl_ref_reset_interval=2, **jsd),
        Case(student, REWARDED, steps=3, kl_ref_ema_decay=0.5, **forward),
        Case(student, UNREWARDED, ref_model=other, source="ref_checkpoint", **jsd),
        Case(student, UNREWARDED, ref_model=other, source="ref_context", **forward),
    ]
    on_ranks(1, _run_all, cases, {})


def _not_fused(model):
    model.output_layer.register_forward_hook(lambda *_: None)


def _gathered(model):
    _not_fused(model)
    model.parallel_output, model.output_layer.gather_output = False, True


def _in_small_blocks(cases, layout):
    from megatron_kl.mcore.head import teacher

    with patched(teacher, _BLOCK_TOKENS=6):
        _run_all(cases, layout)


def test_a_teacher_that_is_wider_or_narrower(tiny):
    cases = []
    for student, teacher in [({}, WIDE), (WIDE, {})]:
        pair = {"folder": tiny(**SMALL, **student), "ref_model": tiny("qwen3", **LARGER, **teacher)}
        cases += [
            Case(**pair, rows=UNREWARDED, kl_estimator="forward"),
            Case(**pair, rows=UNREWARDED, kl_estimator="reverse", edits=(None, _not_fused)),
            Case(**pair, rows=UNREWARDED, kl_estimator="jsd", edits=(None, _gathered)),
            Case(**pair, rows=UNREWARDED, kl_estimator="forward", edits=(_gathered, None)),
            Case(**pair, rows=with_keep_sets(UNREWARDED), kl_estimator="k3+"),
        ]
    on_ranks(2, _in_small_blocks, cases, {"tp": 2})
    on_ranks(1, _run_all, [cases[0], cases[6]], {})


def _every_width():
    from megatron_kl.mcore.head.resplit import Resplit

    size, rank = dist.get_world_size(), dist.get_rank()
    for teacher, policy in itertools.product([1, 2, 3, 7, 8], repeat=2):
        whole = 1 + torch.arange(size * teacher * 3).view(-1, 3).bfloat16()
        wanted = torch.cat([whole, whole.new_zeros(size * policy, 3)])[rank * policy : (rank + 1) * policy]
        resplit = Resplit(teacher_width=size * teacher, policy_width=size * policy, group=dist.group.WORLD)
        assert torch.equal(resplit.rows(whole.chunk(size)[rank]), wanted)
        assert torch.equal(resplit.rows(whole), wanted)


def test_a_head_is_split_again_for_any_two_widths():
    on_ranks(4, _every_width)


def _with_its_own_config(case, of_one_length):
    from megatron.core import parallel_state
    from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
    from megatron.core.process_groups_config import ProcessGroupCollection

    from megatron_kl.app.model.build import build_model
    from megatron_kl.app.model.layout import Layout

    loop = Loop(case.folder, case.rows, {"pp": 2}, adam=ADAM)
    teacher = build_model(case.settings["ref_model"], Layout(pp=2, dtype="bf16"), variable_seq_lengths=False)
    kl = KLRegularizer(loop.model, **{**case.settings, "ref_model": teacher})
    communicator = P2PCommunicator(parallel_state.get_pipeline_model_parallel_group(), loop.chunks.config)
    groups = ProcessGroupCollection.use_mpu_process_groups()
    metrics = case.step(loop, kl, p2p_communicator=communicator, pg_collection=groups)
    assert metrics == pytest.approx(case.metrics[0], rel=0.02)  # the teacher is rounded
    assert communicator.config is loop.chunks.config
    assert not teacher[0].config.variable_seq_lengths

    # With fixed shapes on both sides, each model's stages size their buffers from its own config.
    loop = Loop(of_one_length.folder, of_one_length.rows, {"pp": 2}, adam=ADAM, variable_seq_lengths=False)
    teacher = build_model(case.settings["ref_model"], loop.layout, variable_seq_lengths=False)
    kl = KLRegularizer(loop.model, **{**case.settings, "ref_model": teacher})
    of_one_length.check(loop, [of_one_length.step(loop, kl, seq_length=5, micro_batch_size=2)])


def test_a_teacher_in_another_dtype_and_with_fixed_shapes_goes_through_the_policys_pipeline(tiny):
    settings = {"ref_model": tiny("qwen3", **LARGER), "kl_estimator": "forward"}
    even = [{"prompt_ids": [i, 9], "response_ids": [3, i, 50, 7], "loss_mask": [1] * 4} for i in range(4)]
    on_ranks(2, _with_its_own_config, *(Case(tiny(**SMALL), rows, **settings) for rows in (UNREWARDED, even)))


def _with_overlap(cases):
    _run_all(cases, {"tp": 2})
    cases[-1].run({"tp": 2}, overlap=True)  # a head with no GEMM still has to tell DDP of its gradient


def test_each_rest_and_keep_sets_in_each_pass(tiny):
    """Two rows a micro-batch, so the sets have to be reordered; and two optimizer steps, so there is a start pass."""
    student, teacher = tiny(**SMALL), tiny("qwen3", **LARGER)
    top_k, kept = with_top_k(REWARDED, load(teacher), 6, BASE["temperature"]), with_keep_sets(REWARDED)
    twice = {"optimizer_steps": 2}
    cases = [
        Case(student, top_k, kl_estimator="reverse", kl_rest="truncate", **twice),
        Case(student, top_k, kl_estimator="jsd", kl_jsd_beta=0.8, kl_rest="renormalize", kl_fused_head=False),
        Case(student, with_keep_sets(top_k), kl_estimator="reverse", **twice),
        Case(student, kept, kl_estimator="forward", ref_model=teacher, **twice),
        Case(student, kept, kl_placement="reward", steps=2, kl_fused_head=False),
        Case(student, kept, steps=2, **twice),
    ]
    assert cases[0].metrics[0]["kl/mean"] < 0
    on_ranks(2, _with_overlap, cases)


def _metrics_over_the_sets(first, second):
    from tests.support.models import distributions

    rows = with_keep_sets(REWARDED)

    def over_the_sets(folder):
        model = load(folder)
        return [
            [
                (p[token] - (p[kept] if kept else p).logsumexp(0)).item()
                for p, token, kept in zip(distributions(model, row), row["response_ids"], row["keep_ids"], strict=True)
            ]
            for row in rows
        ]

    before, now = over_the_sets(first), over_the_sets(second)
    loop = Loop(first, [{**row, "sampler_logprobs": values} for row, values in zip(rows, before, strict=True)])
    kl = KLRegularizer(loop.model, vocab_size=VOCAB, kl_ref_reset_interval=1, kl_log_initial=True)
    metrics = []
    for folder in (first, second):
        loop.load(folder)
        kl.forward_backward(**loop.arguments(fields=("loss_mask", "sampler_logprobs", "keep_ids")))
        metrics.append(kl.step())
    mask = torch.tensor([flag for row in rows for flag in row["loss_mask"]]).bool()
    gap = (torch.tensor(list(itertools.chain(*before))) - torch.tensor(list(itertools.chain(*now))))[mask]
    assert metrics[0]["mismatch/max_abs_diff"] < 1e-5
    assert metrics[1]["mismatch/mean_abs_diff"] == pytest.approx(gap.abs().mean().item(), rel=1e-3)
    assert metrics[1]["kl/initial"] == pytest.approx((gap.exp() - 1 - gap).mean().item(), rel=1e-3)


def test_the_mismatch_and_the_kl_to_step_0_are_over_the_keep_sets(tiny):
    on_ranks(1, _metrics_over_the_sets, tiny(**SMALL), tiny(drift=0.02, **SMALL))


def _bad_input(folder, rows, wide, narrow):
    from megatron_kl.app.model.build import build_model

    loop = Loop(folder, rows, {"tp": 2, "pp": 2})
    kl = KLRegularizer(loop.model, vocab_size=VOCAB, kl_estimator="forward", ref_precomputed=True)
    everything = ("loss_mask", *LISTED)
    for change, message in [
        (lambda batch: {"ref_top_ids": batch["ref_top_ids"] + VOCAB}, "outside the vocabulary"),
        (lambda batch: {"ref_top_ids": batch["ref_top_ids"][:, 1:]}, "ref_top_ids has shape"),
        (lambda batch: {"ref_top_logprobs": None}, "go together"),
        (lambda batch: {"ref_top_logprobs": batch["ref_top_logprobs"] / 9}, "sum to"),
        (lambda batch: {"keep_ids": batch["keep_ids"] + VOCAB}, "outside the vocabulary"),
        (lambda batch: {"keep_ids": (batch["keep_ids"] + 1) % VOCAB}, "its keep set"),
        (lambda batch: {"keep_ids": batch["keep_ids"][1:]}, "keep_offsets"),
        (lambda batch: {"keep_offsets": batch["keep_offsets"][1:]}, "keep_offsets"),
        (lambda batch: {"keep_ids": None, "keep_offsets": None}, "2 of 4 micro-batches pass keep_ids"),
    ]:
        with pytest.raises(ValueError, match=message):  # on every rank, though only the last one has the fault
            kl.forward_backward(**loop.arguments(fields=everything, change=change if dist.get_rank() == 3 else None))
    kl.forward_backward(**loop.arguments(fields=everything))
    assert kl.step()["kl/mean"] > 0

    def with_logprobs(batch):
        return {"ref_logprobs": batch["labels"] * 0.0}

    precomputed = {"ref_precomputed": True, "kl_estimator": "full"}
    for settings, arguments, message in [
        ({"ref_precomputed": True}, {"fields": everything}, "set kl_estimator to forward, reverse or jsd"),
        ({"kl_estimator": "full"}, {"fields": everything}, "ref_precomputed=True goes together"),
        (precomputed, {}, "ref_precomputed=True goes together"),
        (precomputed, {"change": with_logprobs}, "needs the reference's weights"),
        (precomputed, {"fields": everything, "change": with_logprobs}, "only one can be the reference"),
    ]:
        with pytest.raises(ValueError, match=message):
            KLRegularizer(loop.model, **settings).forward_backward(**loop.arguments(**arguments))

    wide_loop = Loop(wide, rows, {"tp": 2, "pp": 2})
    for model, settings, message in [
        (loop, {"kl_estimator": "forward", "kl_rest": "renormalize"}, "kl_rest only applies.*has weights"),
        (loop, {"ref_precomputed": True, "kl_rest": "renormalize"}, "kl_rest only applies.*not to k3"),
        (loop, {**precomputed, "kl_rest": "drop"}, "must be one of"),
        (loop, {**precomputed, "kl_jsd_beta": 0.1}, "kl_jsd_beta only applies"),
        (loop, {"kl_estimator": "jsd", "kl_jsd_beta": 1.5}, "jsd_beta"),
        (loop, {**precomputed, "kl_estimator": "jsd", "kl_rest": "truncate"}, "truncate"),
        (loop, {"ref_model": build_model(wide, loop.layout)}, "256 tokens, and the policy 128.*vocab_size"),
        (wide_loop, {"ref_model": loop.model, "vocab_size": 200}, "only 128 tokens"),
        (loop, {"ref_checkpoint": narrow, "vocab_size": VOCAB}, "only 90 tokens"),
    ]:
        with pytest.raises(ValueError, match=message):
            KLRegularizer(model.model, **settings)


def _warnings(folder, rows):
    loop = Loop(folder, rows)
    kept, top_k = ("loss_mask", "keep_ids"), ("loss_mask", "ref_top_ids", "ref_top_logprobs")
    teacher = {"ref_precomputed": True, "kl_estimator": "forward"}
    for settings, name in [({}, "sampler_logprobs"), ({"ref_precomputed": True}, "ref_logprobs")]:
        arguments = loop.arguments(fields=kept, change=lambda b, name=name: {name: b["labels"] * 0 - 0.1})
        with pytest.raises(ValueError, match=f"{name} isn't 0"):
            KLRegularizer(loop.model, **settings).forward_backward(**arguments)
    for settings, fields, change, message in [
        (teacher, top_k, lambda b: {"ref_top_ids": b["ref_top_ids"] * 0 - 1}, "nothing but padding"),
    ]:
        with pytest.warns(UserWarning, match=message):
            KLRegularizer(loop.model, **settings).forward_backward(**loop.arguments(fields=fields, change=change))


@pytest.fixture
def rows(tiny):
    return with_keep_sets(with_top_k(REWARDED, load(tiny("qwen3", **LARGER)), 6))


def test_bad_teachers_sets_and_settings_fail_on_every_rank(tiny, rows):
    on_ranks(4, _bad_input, tiny(**SMALL), rows, tiny(**SMALL, **WIDE), tiny(**SMALL, vocab_size=90))


def test_data_that_is_a_mistake_is_refused_or_gets_a_warning(tiny, rows):
    on_ranks(1, _warnings, tiny(**SMALL), rows)
