"""What editors and users see of KLRegularizer: its keywords, and `current`."""

import dataclasses
import inspect

import pytest

from megatron_kl import KLRegularizer
from megatron_kl.settings import RegularizerSettings
from tests.support.loops import Loop, zero_loss
from tests.support.models import make_rollouts
from tests.support.ranks import on_ranks


def test_every_setting_is_a_keyword_with_its_type_and_default():
    parameters = inspect.signature(KLRegularizer).parameters
    fields = dataclasses.fields(RegularizerSettings)
    own = {"model", "vocab_size", "entropy", "ref_checkpoint", "ref_model", "ref_context", "ref_precomputed"}
    assert parameters.keys() - own - {"misspelt"} == {field.name for field in fields}
    for field in fields:
        assert (parameters[field.name].annotation, parameters[field.name].default) == (field.type, field.default)


@pytest.mark.parametrize(("wrong", "right"), [("kl_coeff", "kl_coef"), ("ref_checkpoints", "ref_checkpoint")])
def test_a_misspelt_keyword_gets_a_suggestion(wrong, right):
    with pytest.raises(TypeError, match=rf"no keyword {wrong}\. Did you mean {right}\?"):
        KLRegularizer(None, **{wrong: 1})


def _current(folder):
    loop = Loop(folder, make_rollouts(4))
    kl = KLRegularizer(loop.model, kl_estimator="full", entropy=True)

    def loss_func(mask, output):
        assert kl.current.kl.requires_grad
        for name in ("logprobs", "mask", "ref_logprobs"):
            with pytest.raises(AttributeError):
                setattr(kl.current, name, None)
        return zero_loss(mask, output)

    (minibatch,) = kl.prepare(**loop.arguments(loss_func))
    kl.train(minibatch)
    with pytest.raises(RuntimeError, match="only inside loss_func"):
        kl.current  # noqa: B018
    assert all(micro.reference.teacher is not None for micro in minibatch.microbatches)  # for another epoch
    kl.step()
    assert len(minibatch.microbatches) == 2
    for micro in minibatch.microbatches:
        assert not micro.logprobs.requires_grad
        assert (micro.entropy, micro.kl, micro.reference.teacher) == (None, None, None)


def test_current_is_read_only_and_keeps_no_graph_or_teacher_after_the_step(tiny):
    on_ranks(1, _current, tiny())
