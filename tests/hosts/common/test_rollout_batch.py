"""Test the record of a rollout batch, without a host or a model."""

import pytest
import torch

from megatron_kl.hosts.common.rollout_batch import Logprobs, Phase, RolloutBatch


def test_a_phase_lasts_for_its_block_and_only_a_finished_scoring_pass_is_recorded():
    batch = RolloutBatch()
    for phase in (Phase.REFERENCE, Phase.OLD_LOGPROBS, Phase.TRAINING):
        with batch.running(phase):
            assert batch.phase is phase
    with pytest.raises(MemoryError), batch.running(Phase.REFERENCE):
        raise MemoryError
    assert batch.phase is Phase.IDLE
    assert batch.scored == [Phase.REFERENCE, Phase.OLD_LOGPROBS]


def test_the_first_epoch_ends_with_its_samples_and_one_update_is_enough():
    batch = RolloutBatch(num_samples=4)
    seen = []
    for updated in (False, True, False):
        batch.count_step(updated=updated, num_samples=2)
        seen.append((batch.steps, batch.in_first_epoch, batch.updated))
    assert seen == [(1, True, False), (2, False, True), (3, False, True)]


def test_the_controller_gets_the_old_logprobs_only_if_they_are_the_policys():
    logprobs = Logprobs(*torch.rand(4, 3))
    assert RolloutBatch().policy_logprobs(logprobs) is logprobs.old
    assert RolloutBatch().policy_logprobs(logprobs._replace(old=None)) is logprobs.current
    assert RolloutBatch(old_is_policy=False).policy_logprobs(logprobs) is logprobs.current
