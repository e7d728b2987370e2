"""What users see of KLRegularizer: its keywords, and `current`."""

import weakref

import pytest

from megatron_kl import KLRegularizer
from tests.support.loops import Loop, zero_loss
from tests.support.models import make_rollouts
from tests.support.ranks import on_ranks


def test_a_misspelt_keyword_is_refused():
    with pytest.raises(TypeError, match="unexpected keyword argument 'kl_coeff'"):
        KLRegularizer(None, kl_coeff=1)


def _current(folder):
    loop = Loop(folder, make_rollouts(4))
    kl = KLRegularizer(loop.model, kl_estimator="full", entropy=True)

    graphs = []

    def loss_func(mask, output):
        graphs.append(weakref.ref(kl.current.kl))
        assert kl.current.keep_ids is None
        assert kl.current.kl.requires_grad
        for name in ("logprobs", "mask", "ref_logprobs"):
            with pytest.raises(AttributeError):
                setattr(kl.current, name, None)
        return zero_loss(mask, output)

    (minibatch,) = kl.prepare(**loop.arguments(loss_func))
    kl.train(minibatch)
    with pytest.raises(RuntimeError, match="only inside loss_func"):
        kl.current  # noqa: B018
    assert all(micro.teacher is not None for micro in minibatch.microbatches)  # for another epoch
    kl.step()
    assert len(minibatch.microbatches) == 2
    for micro in minibatch.microbatches:
        assert not micro.start_logprobs.requires_grad
        assert micro.teacher is None
    assert len(graphs) == 2
    assert all(graph() is None for graph in graphs)


def test_current_is_read_only_and_keeps_no_graph_or_teacher_after_the_step(tiny):
    on_ranks(1, _current, tiny())
