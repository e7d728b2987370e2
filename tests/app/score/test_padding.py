"""Where `score` cuts its micro-batches."""

from megatron_kl.app.score.padding import with_less_padding
from megatron_kl.rl.dispatch import dispatch


def test_short_sequences_are_not_padded_to_a_long_one_and_ranks_stay_in_step():
    lengths = [20, 900, 300, 22, 310, 305, 21, 18]
    plan = dispatch(lengths, dp_size=2, micro_batch_size=4)
    (step,) = with_less_padding(plan, lengths, pass_tokens=64, multiple=3).steps
    found = [[[lengths[index] for index in micro] for micro in share] for share in step]
    assert found == [[[900], [22, 20, 18], []], [[310, 305, 300], [21], []]]
    assert with_less_padding(plan, lengths, pass_tokens=3000, multiple=1) == plan
