import copy
import time

import pytest
import torch
import torch.distributed as dist

from megatron_kl import ReferenceSchedule, RollingReference, reference_step
from megatron_kl.rl import reference as reference_module
from tests.support.ranks import on_ranks
from tests.support.scoring import DEVICE

pytestmark = pytest.mark.gpu


def test_reference_step():
    assert [reference_step(step, 2) for step in range(5)] == [0, 0, 0, 1, 2]
    assert reference_step(7) == 0


@pytest.mark.parametrize("lag", [0, -1, 1.5, 2.0, True, "2"])
def test_a_lag_is_none_or_a_positive_integer(lag):
    with pytest.raises(ValueError, match="kl_penalty_step_lag"):
        reference_step(3, lag)


def test_conflicting_schedules():
    with pytest.raises(ValueError, match="step_lag and ema_decay conflict"):
        ReferenceSchedule(step_lag=1, ema_decay=0.5)


def set_all(model, value):
    for tensor in model.state_dict().values():
        tensor.fill_(value)


def held(model):
    (value,) = {x for tensor in model.state_dict().values() for x in tensor.flatten().tolist()}
    return value


def make_model(device=DEVICE):
    return torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 16), torch.nn.BatchNorm1d(16)).to(device)


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize(
    ("schedule", "expected", "kept"),
    [
        ({}, [0] * 7, 1),
        ({"step_lag": 2}, [0, 0, 0, 1, 2, 3, 4], 2),
        ({"fixed_step": 3}, [0, 0, 0, 3, 3, 3, 3], 1),
        ({"reset_interval": 3}, [0, 0, 0, 3, 3, 3, 6], 1),
        ({"reset_interval": 1}, list(range(7)), 0),
    ],
)
def test_schedules_with_a_resume_at_every_step(tmp_path, schedule, expected, kept, on_disk):
    model, state = make_model(), None
    for step, source in enumerate(expected):
        reference = RollingReference(
            model, ReferenceSchedule(**schedule), folder=tmp_path if on_disk else None, keep_initial=True
        )
        if state:
            reference.load_state_dict(state)
        set_all(model, step)
        with reference.swapped():
            assert held(model) == source == reference.source_step
            reference.show_initial()
            assert held(model) == 0
        assert (held(model), reference.equals_policy) == (step, source == step)
        reference.advance()
        state = copy.deepcopy(reference.state_dict())
    assert len(reference.snapshots()) == kept + 1
    assert not list(tmp_path.iterdir())


def test_an_ema_keeps_what_bf16_would_round_away_and_rests_on_a_skipped_step():
    model = torch.nn.Linear(1, 1).to(DEVICE, torch.bfloat16)
    reference = RollingReference(model, ReferenceSchedule(ema_decay=0.999))
    for step in range(201):
        set_all(model, 1 + (step > 0))
        with reference.swapped():
            seen = held(model)
        reference.advance(updated=step % 2 == 0)
    assert reference.snapshots()["ema"]["weight"].item() == pytest.approx(2 - 0.999**100, rel=1e-5)
    assert seen == pytest.approx(2 - 0.999**100, abs=0.01)


def test_misuse_is_refused_before_it_can_undo_an_update():
    model = make_model()
    reference = RollingReference(model)
    with pytest.raises(RuntimeError, match="has to swap"):
        reference.advance()
    with reference.swapped():
        pass
    with pytest.raises(RuntimeError, match="already swapped"), reference.swapped():
        pass
    reference.advance()
    with pytest.raises(ValueError, match=r"saved with no schedule.*step_lag"):
        RollingReference(model, ReferenceSchedule(step_lag=1)).load_state_dict(reference.state_dict())


@pytest.mark.parametrize("on_disk", [False, True])
def test_what_will_not_fit_is_refused_at_the_start(tmp_path, on_disk):
    with pytest.raises(ValueError, match=r"need .* TiB .* free"):
        RollingReference(make_model(), ReferenceSchedule(step_lag=10**13), folder=tmp_path if on_disk else None)


def _split():
    model = make_model("cpu")
    reference = RollingReference(model, ReferenceSchedule(step_lag=3), group=dist.group.WORLD)
    for step in range(6):
        set_all(model, step)
        with pytest.raises(ZeroDivisionError), reference.swapped():
            _ = 1 / 0
        assert held(model) == step
        with reference.swapped():
            assert held(model) == max(0, step - 3)
        reference.advance()
    stored = sum(tensor.nbytes for snapshot in reference.snapshots().values() for tensor in snapshot.values())
    return stored / sum(tensor.nbytes for tensor in model.state_dict().values()), reference.cost


def test_snapshots_are_split_over_the_ranks_and_the_policy_survives_an_exception():
    shares, costs = zip(*on_ranks(2, _split), strict=True)
    assert sum(shares) == pytest.approx(3)
    assert max(shares) < 1.6
    assert "4 copies" in costs[0]


def _one_rank_fails():
    reference_module._RESTORE_TIMEOUT = 0.5
    reference, other = RollingReference(make_model("cpu"), group=dist.group.WORLD), dist.new_group()
    with reference.swapped():
        reference_step(0)
    reference.advance()
    try:
        with reference.swapped():
            if dist.get_rank() == 0:
                raise KeyError("the real cause")
            dist.barrier(other)  # stuck until rank 0 has given up
    except KeyError as error:
        dist.barrier(other)
        time.sleep(0.5)
        return error.__notes__
    return None


def test_an_exception_on_one_rank_surfaces_though_the_others_are_stuck():
    assert "couldn't be restored" in on_ranks(2, _one_rank_fails, timeout=30)[0][0]
