"""Each kind of model under KLRegularizer, against float64 on the model's own logits in Megatron's own schedule."""

import contextlib
import functools
import inspect
import zlib

import pytest
import torch
import torch.distributed as dist

from megatron_kl import KLRegularizer, _support
from megatron_kl._support import patched
from tests.support.loops import Loop, lm_loss
from tests.support.models import VOCAB, make_rollouts
from tests.support.ranks import on_ranks

ROWS = make_rollouts(4)
COEF = 0.7
TEMPERATURE = 0.8
LAYOUTS = [{"tp": 2}, {"tp": 2, "sequence_parallel": True}, {"pp": 2}]


def drift(loop):
    for name, parameter in loop.model[0].named_parameters():
        if parameter.requires_grad:
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)


def on_own_logits(loop, per_token, **options):
    """Megatron's schedule, with `per_token(log p over the vocabulary, labels)` as the main head's loss."""
    from megatron.core.tensor_parallel import gather_from_tensor_model_parallel_region

    model = loop.chunks.models[0]
    stock_loss, calls = model.compute_language_model_loss, []

    @functools.wraps(stock_loss)
    def loss(labels, logits, **more):
        calls.append(None)
        if len(calls) % (1 + (model.config.mtp_num_layers or 0)):
            return stock_loss(labels, logits, **more)
        whole = gather_from_tensor_model_parallel_region(logits.contiguous()).transpose(0, 1)[..., :VOCAB]
        return per_token((whole.double() / TEMPERATURE).log_softmax(-1), labels)

    with (
        patched(model, compute_language_model_loss=loss),
        patched(getattr(model, "output_layer", loop), gather_output=False),
    ):
        return loop.stock(**loop.arguments(lm_loss), **options)


@contextlib.contextmanager
def ops_used():
    from megatron_kl.mcore.head import head

    used = []

    def noting(score, source, *args, **kwargs):
        used.append(f"score_{type(source).__name__.lower()}")
        return score(source, *args, **kwargs)

    with patched(head, score=functools.partial(noting, head.score)):
        yield used


def check(loop, estimator, **settings):
    """Returns the op that the last training micro-batch used."""
    from megatron_kl.app.model.batches import collate

    kl = KLRegularizer(
        loop.model, kl_coef=COEF, kl_estimator=estimator, vocab_size=VOCAB, temperature=TEMPERATURE, **settings
    )
    references = []
    with torch.no_grad():
        on_own_logits(loop, lambda q, _: references.append(q) or q[..., 0], forward_only=True)
    kl.forward_backward(**loop.arguments(lm_loss))
    kl.step()
    drift(loop)

    cross_entropies, kls = [], []

    def penalised(p, labels):
        q = references.pop(0)
        logprobs, ref_logprobs = (each.gather(2, labels[..., None])[..., 0] for each in (p, q))
        kls.append((p.exp() * (p - q)).sum(-1) if estimator == "full" else (logprobs - ref_logprobs) ** 2 / 2)
        cross_entropies.append(-logprobs)
        return COEF * kls[-1] - logprobs

    on_own_logits(loop, penalised)
    wanted = loop.grads()
    with ops_used() as used:
        reports = kl.forward_backward(**loop.arguments(lm_loss))
    metrics = kl.step()
    for got, expected in zip(loop.grads(), wanted, strict=True):
        assert expected.any()
        torch.testing.assert_close(got, expected, rtol=0, atol=5e-5 * expected.abs().max().item())
    if loop.chunks.last is None:
        return None
    masks = [collate(examples, ["loss_mask"], loop.layout, loop.chunks)["loss_mask"] for examples in loop.examples()]
    for report, values, mask in zip(reports, cross_entropies, masks, strict=True):
        assert report["loss"].item() == pytest.approx((values * mask).sum().item(), rel=1e-5)
    mean = sum((values * mask).sum() for values, mask in zip(kls, masks, strict=True)) / sum(map(torch.sum, masks))
    assert metrics["kl/mean"] == pytest.approx(mean.item(), rel=1e-4)
    assert mean > 1e-3
    return used[-1]


def _fused(folder, layout):
    from tests.support.model_kinds import FUSED

    for name, edit in FUSED.items():
        for estimator in ("k2", "full"):
            loop = Loop(folder, ROWS, layout, edit=edit, calculate_per_token_loss=True)
            try:
                assert check(loop, estimator) in ("score_hidden", None)
            except Exception as error:
                raise AssertionError(f"{name} with {estimator}") from error


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_kinds_that_get_the_fused_head(tiny, layout):
    on_ranks(2, _fused, tiny(num_hidden_layers=2), layout)


def _from_logits(folder, layout):
    from tests.support.model_kinds import FROM_LOGITS

    for name, (edit, reason) in FROM_LOGITS.items():
        for estimator in ("k2", "full"):
            loop = Loop(folder, ROWS, layout, edit=edit, calculate_per_token_loss=True)
            _support._warned.clear()
            try:
                with pytest.warns(UserWarning, match=reason) if loop.chunks.last else contextlib.nullcontext():
                    assert check(loop, estimator) in ("score_logits", None)
            except Exception as error:
                raise AssertionError(f"{name} with {estimator}") from error


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.slow(both_versions=True)
def test_heads_that_only_look_plain_are_scored_from_their_logits(tiny, layout):
    on_ranks(2, _from_logits, tiny(num_hidden_layers=2), layout)


def _gathering(folder):
    from tests.support.model_kinds import Multimodal, head

    def favour_token_3(logits):
        return logits + (torch.arange(logits.shape[-1]) == 3)

    class Favours(Multimodal):
        def forward(self, labels, **options):
            logits = favour_token_3(super().forward(**options))
            return self.language_model.compute_language_model_loss(labels, logits.transpose(0, 1))

    def whole_loss(labels, logits):
        return torch.nn.functional.cross_entropy(logits.permute(1, 2, 0), labels, reduction="none")

    for edit, op in [
        (None, "score_hidden"),
        (Multimodal, "score_hidden"),
        (head(lambda _, logits: favour_token_3(logits)), "score_logits"),
        (Favours, "score_logits"),
    ]:
        loop = Loop(folder, ROWS, {"tp": 2}, edit=edit)
        arguments = functools.partial(loop.arguments, lm_loss, change=lambda _: {"runtime_gather_output": True})
        with patched(loop.chunks.last, compute_language_model_loss=whole_loss):
            wanted = loop.stock(**arguments()), loop.grads()
        with ops_used() as used:
            got = KLRegularizer(loop.model, kl_coef=0).forward_backward(**arguments()), loop.grads()
        assert set(used) == {op}
        torch.testing.assert_close(got, wanted, rtol=1e-4, atol=2e-6)
        kl = KLRegularizer(loop.model, kl_estimator="full")  # at equal weights it adds nothing
        torch.testing.assert_close((kl.forward_backward(**arguments()), loop.grads()), wanted, rtol=1e-4, atol=2e-6)
        assert kl.step()["kl/mean"] < 1e-6


def test_logits_are_gathered_only_for_code_that_needs_them(tiny):
    on_ranks(2, _gathering, tiny(num_hidden_layers=2))


def _in_bf16(folder):
    from tests.support.model_kinds import FUSED, disguised

    for name, edit in FUSED.items():
        # As Megatron builds a model: the edit first, and then Float16Module around it.
        def inside(chunk, edit=edit):
            chunk.module = (edit(chunk.module) or chunk.module).bfloat16()

        loop = Loop(folder, ROWS, {"tp": 2, "dtype": "bf16"}, edit=inside)
        drift(loop)
        with ops_used() as used:
            KLRegularizer(loop.model, kl_estimator="full").forward_backward(**loop.arguments(lm_loss))
        assert set(used) == {"score_hidden"}, name

    edit = disguised(lambda gemm, options: 1.02 * gemm(**options))
    with pytest.warns(UserWarning, match="own logits differ"):
        KLRegularizer(Loop(folder, ROWS, {"tp": 2, "dtype": "bf16"}, edit=lambda chunk: edit(chunk.module)).model)


def test_the_trial_tells_rounding_from_another_product_in_bf16(tiny):
    on_ranks(2, _in_bf16, tiny(num_hidden_layers=2))


def _mtp(folder):
    from tests.support.model_kinds import with_mtp

    loop = Loop(folder, ROWS, {"tp": 2}, edit=with_mtp, overlap=True, calculate_per_token_loss=True)
    runs = []
    model = loop.chunks.last
    patched_modules = (model, model.mtp, model.output_layer)
    signatures = [inspect.signature(module.forward) for module in patched_modules]

    def check_signatures(*_):  # verl and Megatron Bridge pass only the keywords that they find there
        assert [inspect.signature(module.forward) for module in patched_modules] == signatures

    model.decoder.register_forward_hook(check_signatures)
    loop.chunks.last.mtp.layers[0].register_forward_hook(lambda *_: runs.append(torch.is_grad_enabled()))
    kl = KLRegularizer(loop.model, kl_placement="advantage")
    kl.forward_backward(**loop.arguments(lambda mask, output: lm_loss(mask, kl.current.penalize_advantages(output))))
    assert runs == [True, True]
    assert loop.chunks.config.mtp_num_layers == 2
    kl.step()
    assert check(loop, "full") == "score_hidden"


def test_scoring_passes_skip_mtp_and_a_tied_weight_gets_both_gradients(tiny):
    on_ranks(2, _mtp, tiny(num_hidden_layers=2, tie_word_embeddings=True))


def _mtp_with_overlapped_gathers(folder):
    from tests.support.model_kinds import with_mtp

    def edit(model):
        model = with_mtp(model)
        if model.post_process and model.output_layer.weight is not None:
            model.output_layer.weight.requires_grad_(False)  # it is unused, and DDP would wait for its gradient
        return model

    loop = Loop(folder, make_rollouts(), {"pp": 2}, edit=edit, overlap=True)
    kl = KLRegularizer(loop.model, ref_context=contextlib.nullcontext, kl_estimator="k2")
    for _ in range(3):
        kl.forward_backward(**loop.arguments(lm_loss))
        loop.optimizer.step()
        assert kl.step()["kl/mean"] == 0


def test_a_pass_that_skips_mtp_still_waits_for_the_tied_weight(tiny):
    on_ranks(4, _mtp_with_overlapped_gathers, tiny(num_hidden_layers=2, tie_word_embeddings=True))


def _adapters(folder, scratch):
    from megatron.core import dist_checkpointing

    from tests.support.model_kinds import Multimodal, with_lora, with_peft

    loop = Loop(folder, ROWS, {"tp": 2, "sequence_parallel": True}, edit=with_peft, calculate_per_token_loss=True)
    # The adapters start at 0, so the model without them is the one that `check` takes as the reference.
    assert check(loop, "full", ref_context=loop.chunks.policies[0].disable_adapter) == "score_hidden"
    loop = Loop(folder, ROWS, {"tp": 2}, edit=functools.partial(with_peft, targets=["linear_qkv"]))
    with pytest.raises(ValueError, match=r"lora_B.* calls it replicated"):
        KLRegularizer(loop.model).sharded_state_dict()

    for name, edit in {"linear_": with_lora, "vision_model": Multimodal}.items():
        loop = Loop(folder, ROWS, {"tp": 2}, edit=edit)
        kl = KLRegularizer(loop.model, kl_penalty_step_lag=2)
        for _ in range(2):
            kl.forward_backward(**loop.arguments(lm_loss))
            kl.step()
            drift(loop)
        state = kl.sharded_state_dict()
        trainable = {f"0.{key}" for key, p in loop.chunks.policies[0].named_parameters() if p.requires_grad}
        assert state["snapshots"]["0"].keys() == trainable
        assert any(name in key for key in trainable)
        (scratch / name).mkdir(exist_ok=True)
        dist.barrier()
        dist_checkpointing.save(state, str(scratch / name))
        resumed = KLRegularizer(loop.model, kl_penalty_step_lag=2)
        resumed.load_state_dict(dist_checkpointing.load(resumed.sharded_state_dict(), str(scratch / name)))
        means = [each.forward_backward(**loop.arguments()) and each.step()["kl/mean"] for each in (kl, resumed)]
        assert means[0] == means[1] > 1e-3


def test_adapters_off_as_the_reference_and_snapshots_of_only_what_is_trained(tiny, tmp_path):
    on_ranks(2, _adapters, tiny(num_hidden_layers=2), tmp_path)


def _other_heads_as_teachers(folder):
    from megatron_kl.app.model.build import build_model
    from tests.support.model_kinds import FROM_LOGITS, FUSED

    layout = {"tp": 2, "sequence_parallel": True}
    edits = [FUSED["scaled and capped head"], FUSED["capped head"], FROM_LOGITS["bias"][0]]
    for policy, teacher in zip(edits, edits[1:] + edits[:1], strict=True):
        loop = Loop(folder, ROWS, layout, edit=policy)
        reference = build_model(folder, loop.layout)
        teacher(reference[0])
        means = []
        for fused in (True, False):
            kl = KLRegularizer(loop.model, kl_estimator="full", ref_model=reference, kl_fused_head=fused)
            kl.forward_backward(**loop.arguments())
            means.append((kl.step()["kl/mean"], loop.grads()))
        assert means[0][0] > 1e-3
        torch.testing.assert_close(*means, rtol=1e-4, atol=1e-7)


def test_a_teacher_may_have_another_kind_of_head(tiny):
    on_ranks(2, _other_heads_as_teachers, tiny(num_hidden_layers=2))


def _refusals(folder):
    from tests.support.model_kinds import Multimodal

    loop = Loop(folder, ROWS)
    model = loop.chunks.models[0]
    twins = torch.nn.ModuleDict({"thinker": model, "talker": Loop(folder, ROWS).chunks.models[0]})
    for wrong, message in [(torch.nn.Linear(1, 1), "but got a Linear"), (twins, "which of thinker, talker")]:
        with pytest.raises(ValueError, match=message):
            KLRegularizer(wrong)
    with patched(model.config, cuda_graph_scope=["full_iteration_inference"]):
        KLRegularizer(model)
    with patched(model.config, cuda_graph_scope=["full_iteration"]), pytest.raises(ValueError, match="CUDA graph"):
        KLRegularizer(model)

    class Shifts(Multimodal):
        def forward(self, labels, **options):
            return super().forward(labels=labels[:, 1:], **options)

    loop = Loop(folder, ROWS, edit=Shifts)
    with pytest.raises(ValueError, match="changes the labels"):
        KLRegularizer(loop.model).forward_backward(**loop.arguments())


def test_what_cannot_be_scored_is_refused_by_name(tiny):
    on_ranks(1, _refusals, tiny(num_hidden_layers=2))
