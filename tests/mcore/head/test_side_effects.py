"""Models that do more around their head than compute a loss, against Megatron's own schedule."""

import contextlib
import functools
import itertools

import pytest
import torch

from megatron_kl import KLRegularizer
from megatron_kl._support import patched
from tests.mcore.head.test_head import ROWS, check, drift, ops_used
from tests.support.loops import Loop, lm_loss
from tests.support.ranks import on_ranks


def _subclassed(**methods):
    def edit(model):
        model = getattr(model, "module", model)
        model.__class__ = type("Model", (type(model),), methods)

    return edit


def _trial(folder):
    from megatron.core import tensor_parallel

    from tests.support.model_kinds import head

    def forward(self, hidden, **options):
        self.calls += 1
        with tensor_parallel.get_cuda_rng_tracker().fork():
            hidden = torch.nn.functional.dropout(hidden, 0.5, self.training)
        hidden = torch.nn.functional.dropout(hidden, 0.5, self.training)
        return tensor_parallel.ColumnParallelLinear.forward(self, hidden, **options)

    loop = Loop(folder, ROWS, {"tp": 2}, edit=head(forward=forward), overlap=True)
    layer, hooked = loop.chunks.last.output_layer, []
    layer.register_buffer("calls", torch.zeros(()))
    layer.gradient_accumulation_fusion = True
    for parameter in loop.chunks.last.parameters():
        parameter.register_hook(hooked.append)

    def streams():
        return torch.get_rng_state(), dict(tensor_parallel.get_cuda_rng_tracker().get_states())

    before = streams()
    assert KLRegularizer(loop.model)._setup.head.obstacle is None
    torch.testing.assert_close(streams(), before)
    assert (hooked, layer.calls, layer.training, layer.gradient_accumulation_fusion) == ([], 0, True, True)
    assert all(p.grad is None and not p.main_grad.any() for p in loop.chunks.last.parameters())


def test_the_trial_leaves_no_trace(tiny):
    on_ranks(2, _trial, tiny(num_hidden_layers=2, tie_word_embeddings=True))


def _checkpointed_losses(folder, layout):
    from megatron.core.models.gpt import GPTModel

    from tests.support.model_kinds import megatrons_checkpoint, torchs_checkpoint

    for checkpoint, estimator in itertools.product((megatrons_checkpoint, torchs_checkpoint), ("k2", "full")):

        def whole(self, hidden_states, checkpoint=checkpoint, **options):
            return checkpoint(functools.partial(GPTModel._postprocess, self, **options), hidden_states)

        def head_alone(self, hidden_states, labels, checkpoint=checkpoint, **_):
            if not self.post_process:
                return hidden_states
            logits = checkpoint(lambda hidden: self.output_layer(hidden.tanh())[0], hidden_states)
            return self.compute_language_model_loss(labels, logits)

        loop = Loop(folder, ROWS, layout, edit=_subclassed(_postprocess=whole))
        with pytest.raises(ValueError, match="takes its loss inside a checkpoint"):
            KLRegularizer(loop.model, kl_estimator=estimator).forward_backward(**loop.arguments(lm_loss))
        loop = Loop(folder, ROWS, layout, edit=_subclassed(_postprocess=head_alone), calculate_per_token_loss=True)
        assert check(loop, estimator) in ("score_logits", None)


@pytest.mark.parametrize("stages", [1, 2])
def test_a_checkpoint_may_hold_the_head_but_not_the_loss(tiny, stages):
    on_ranks(stages, _checkpointed_losses, tiny(num_hidden_layers=2), {"pp": stages})


def _several_heads(folder):
    from megatron.core.tensor_parallel import ColumnParallelLinear

    from megatron_kl.mcore.head.teacher import Teacher
    from tests.support.model_kinds import head, with_lora

    def by_task(model):
        def forward(self, hidden, weight=None, **options):
            return ColumnParallelLinear.forward(self, hidden, (self.weight, self.other)[len(calls) % 2], **options)

        calls = []  # each pass has two micro-batches
        model.decoder.register_forward_pre_hook(lambda *_: calls.append(None))
        head(forward=forward)(model)
        model.output_layer.other = torch.nn.Parameter(model.output_layer.weight.detach().flip(1))

    def normalised(self, hidden, weight=None, **options):
        return ColumnParallelLinear.forward(self, hidden, torch.nn.functional.normalize(self.weight), **options)

    keep, kept = Teacher.keep, []
    for edit, copies in [(by_task, 2), (head(forward=normalised), 1), (with_lora, 1)]:
        loop = Loop(folder, ROWS, {"tp": 2}, edit=edit, calculate_per_token_loss=True)
        with patched(Teacher, keep=lambda *arguments: kept.append(keep(*arguments)) or kept[-1]):
            check(loop, "full")
        assert len({each.weight.data_ptr() for each in kept[-2:]}) == copies

    loop = Loop(folder, ROWS, {"tp": 2})
    layer = loop.chunks.last.output_layer
    kl = KLRegularizer(loop.model, kl_estimator="full")
    layer.register_forward_pre_hook(lambda *_: layer.weight.data.neg_() is None or None)
    with pytest.raises(RuntimeError, match="weight was overwritten"):
        kl.forward_backward(**loop.arguments())


def test_each_of_the_references_heads_is_kept_once(tiny):
    on_ranks(2, _several_heads, tiny(num_hidden_layers=2))


def _seen_logits(folder):
    from tests.support.model_kinds import head

    seen = []

    def with_z_loss(self, hidden_states, labels, **_):
        logits = self.output_layer(hidden_states)[0]
        return logits.pow(2).mean() + self.compute_language_model_loss(labels, logits)

    def hook(chunk, keep):
        chunk.module.output_layer.register_forward_hook(lambda _, __, output: seen.append(keep(output[0])))

    def keeps(chunk):
        head(lambda _, logits: seen.append(logits) or logits)(chunk.module)

    for edit in (
        functools.partial(hook, keep=torch.Tensor.detach),
        functools.partial(hook, keep=lambda logits: logits),
        keeps,
        _subclassed(_postprocess=with_z_loss),
    ):
        loop = Loop(folder, ROWS, {"dtype": "bf16"}, edit=edit)
        seen.clear()
        loop.stock(**loop.arguments(lm_loss))
        wanted_logits, wanted = list(seen), loop.grads()
        kl = KLRegularizer(loop.model, kl_coef=0)
        seen.clear()
        kl.forward_backward(**loop.arguments(lm_loss))
        drift(loop)
        for got, expected in zip(seen, wanted_logits, strict=True):
            assert torch.equal(got, expected)
        for got, expected in zip(loop.grads(), wanted, strict=True):
            assert (got - expected).norm() < 0.02 * expected.norm()

    addresses = []

    def noting(_, logits):
        if logits.requires_grad:
            address = logits.data_ptr()
            logits.register_hook(lambda grad: addresses.append(grad.data_ptr() == address))
        return logits

    loop = Loop(folder, ROWS, {"dtype": "bf16"}, edit=lambda chunk: head(noting)(chunk.module))
    kl = KLRegularizer(loop.model, kl_fused_head=False)
    addresses.clear()
    kl.forward_backward(**loop.arguments(lm_loss))
    assert addresses == [True, True]


def test_logits_are_overwritten_only_if_nothing_else_holds_them(tiny):
    on_ranks(1, _seen_logits, tiny(num_hidden_layers=2))


def _mtp_masks(folder, layout, config):
    from megatron.core import parallel_state

    from tests.support.model_kinds import Multimodal, with_mtp

    def edit(model):
        return with_mtp(model, has_block=parallel_state.get_pipeline_model_parallel_rank() == 1 if config else True)

    def ignored(batch):
        return batch["labels"].masked_fill(batch["labels"] % 3 == 0, -100)

    changes = [
        lambda batch: {"labels": ignored(batch), "loss_mask": None},
        lambda batch: {"labels": ignored(batch), "loss_mask": torch.ones(batch["labels"].shape)},
    ]
    for wrap in [edit] if config else [edit, lambda model: Multimodal(edit(model))]:
        loop = Loop(folder, ROWS, layout, edit=wrap, **config)
        loop.stock(**loop.arguments(change=lambda batch: {"loss_mask": (ignored(batch) >= 0).float()}))
        wanted = loop.grads()  # of MTP's loss alone
        assert loop.chunks.last is None or any(grad.any() for grad in wanted)
        for change in changes:
            kl = KLRegularizer(loop.model, kl_estimator="full")  # at equal weights it adds nothing
            with ops_used() as used:
                kl.forward_backward(**loop.arguments(change=change))
            assert "score_logits" not in used
            torch.testing.assert_close(loop.grads(), wanted, rtol=1e-4, atol=2e-6)
            assert kl.step()["kl/mean"] < 1e-6

        nothing = loop.arguments(change=lambda batch: {"labels": torch.full_like(batch["labels"], -100)})
        KLRegularizer(loop.model).forward_backward(**nothing)
        assert not any(grad.any() for grad in loop.grads())


@pytest.mark.parametrize(
    ("size", "layout", "config"),
    [(1, {}, {}), (3, {"pp": 3}, {"pipeline_model_parallel_layout": "Ett|tmm|L", "mtp_num_layers": 2})],
    ids=["on the last stage", "on another stage"],
)
def test_labels_of_minus_100_mask_the_loss_of_mtp(tiny, size, layout, config):
    on_ranks(size, _mtp_masks, tiny(num_hidden_layers=3), layout, config)


def _noisy_mtp(folder):
    from tests.support.model_kinds import with_mtp

    results = []
    for with_kl in (False, True):
        torch.manual_seed(0)
        loop = Loop(folder, ROWS, edit=with_mtp)
        for name, module in loop.chunks.last.named_modules():
            if name.endswith(".mlp"):
                module.register_forward_pre_hook(lambda _, inputs: torch.nn.functional.dropout(inputs[0], 0.1))
        run = KLRegularizer(loop.model, ref_context=contextlib.nullcontext).forward_backward if with_kl else loop.stock
        run(**loop.arguments(lm_loss))
        results.append(loop.grads())
    torch.testing.assert_close(*results, rtol=1e-4, atol=2e-6)


def test_with_noise_that_no_setting_names_mtp_gets_the_draws_of_the_job_without_us(tiny):
    on_ranks(1, _noisy_mtp, tiny(num_hidden_layers=2))
