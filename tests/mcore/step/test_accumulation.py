"""Two training passes before one optimizer step add their gradients, or are refused."""

import pytest
import torch

from megatron_kl import KLRegularizer
from tests.support.loops import Loop, lm_loss
from tests.support.models import make_rollouts
from tests.support.ranks import on_ranks

ROWS = make_rollouts(4)


def _twice(tied, untied):
    from megatron.core import parallel_state

    for folder, layout, options, reason in [
        (untied, {"pp": 2}, {}, None),
        (tied, {"pp": 2}, {}, "an embedding on several pipeline stages"),
        (tied, {}, {}, None),
        (tied, {}, {"calculate_per_token_loss": True}, "calculate_per_token_loss"),
        (tied, {}, {"distributed": True}, "the distributed optimizer"),
        (tied, {"tp": 2}, {}, None),
        (tied, {"tp": 2, "sequence_parallel": True}, {}, "norms that are summed"),
    ]:
        parallel_state.destroy_model_parallel()
        loop = Loop(folder, ROWS, layout, **options)
        kl = KLRegularizer(loop.model)
        first, second = loop.arguments(lm_loss), loop.arguments(lm_loss)
        kl.forward_backward(**first)
        kl.step()
        once = loop.grads()
        if reason:
            with pytest.raises(ValueError, match=f"haven't been zeroed. With {reason}"):
                kl.forward_backward(**second)
            loop.optimizer.zero_grad()
        kl.forward_backward(**second)  # a refusal has read none of its data
        torch.testing.assert_close(loop.grads(), [grad * (1 if reason else 2) for grad in once])


def test_gradients_that_megatron_would_finalise_twice_are_refused(tiny):
    on_ranks(2, _twice, *(tiny(num_hidden_layers=2, tie_word_embeddings=tied) for tied in (True, False)))
