import copy
import sys

import pytest
import torch
import torch.distributed as dist

from megatron_kl import ReferenceSchedule, RollingReference, reference_step
from megatron_kl.rl import reference as reference_module
from megatron_kl.rl import snapshots
from megatron_kl.rl.snapshots import Replicated
from tests.support.ranks import on_ranks
from tests.support.scoring import DEVICE, collectives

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


def test_torch_alone_is_enough_for_a_reference_and_its_check_of_memory(monkeypatch):
    monkeypatch.setitem(sys.modules, "psutil", None)
    RollingReference(make_model(), ReferenceSchedule(step_lag=2))
    with pytest.raises(ValueError, match=r"need .* TiB .* free"):
        RollingReference(make_model(), ReferenceSchedule(step_lag=10**13))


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


@pytest.mark.slow_on_gpu
def test_snapshots_are_split_over_the_ranks_and_the_policy_survives_an_exception():
    shares, costs = zip(*on_ranks(2, _split), strict=True)
    assert sum(shares) == pytest.approx(3)
    assert max(shares) < 1.6
    assert "4 copies" in costs[0]


def _buckets():
    snapshots.SPARE_BYTES = 1024
    counts = []
    for sizes in ([8] * 600, [80] * 60, [4800]):
        values = torch.randn(sum(sizes), generator=torch.Generator().manual_seed(0))
        odd_ones = [torch.tensor(True), torch.ones(0), torch.ones(3, dtype=torch.bfloat16), torch.tensor(7)]
        tensors = [part.clone() for part in values.split(sizes)] + odd_ones
        start = [tensor.clone() for tensor in tensors]
        weights = {str(index): Replicated(tensor, dist.group.WORLD) for index, tensor in enumerate(tensors)}
        reference = RollingReference(weights, ReferenceSchedule(ema_decay=0.75), group=dist.group.WORLD)
        with reference.swapped():
            pass
        reference.advance()
        floats = [index for index, tensor in enumerate(tensors) if tensor.is_floating_point()]
        for index in floats:
            tensors[index] *= 5
        tensors[-1] += 1
        with collectives() as made, reference.swapped():
            torch.testing.assert_close([tensors[i] for i in floats], [2 * start[i] for i in floats])
            assert (tensors[-4].item(), tensors[-1].item()) == (True, 8)
        assert all(torch.equal(tensors[index], 5 * start[index]) for index in floats)
        counts.append(len(made))
    return counts


@pytest.mark.slow_on_gpu
def test_the_broadcasts_of_a_swap_grow_with_the_bytes_and_not_with_the_tensors():
    many, few, one = on_ranks(2, _buckets)[0]
    assert many == few == 2 * 20  # there and back, and 19200 bytes in buckets of 1024
    assert one == 2 * 2


def _one_rank_fails(others_are_stuck):
    reference_module._RESTORE_TIMEOUT = 0.5 if others_are_stuck else 30
    model = make_model("cpu")
    reference = RollingReference(model, group=dist.group.WORLD)
    set_all(model, 0)
    with reference.swapped():
        reference_step(0)
    reference.advance()
    set_all(model, 1)
    total = torch.ones(1)
    try:
        with reference.swapped():
            if dist.get_rank() == 0:
                raise KeyError("the real cause")
            if others_are_stuck:
                dist.all_reduce(total)  # the user's own, on the swap's group
    except KeyError as error:
        if not others_are_stuck:
            return held(model)
        dist.all_reduce(total)
        with pytest.raises(RuntimeError, match="go on from a checkpoint"):
            reference.state_dict()
        return error.__notes__[0], total.item()
    except RuntimeError as error:
        return str(error), total.item()
    return held(model)


@pytest.mark.slow_on_gpu
def test_an_exception_on_one_rank_surfaces_though_the_others_are_stuck():
    for message, total in on_ranks(2, _one_rank_fails, True, timeout=60):
        assert "couldn't be restored" in message
        assert total == 2


@pytest.mark.slow_on_gpu
def test_the_policy_survives_an_exception_on_one_rank_if_the_others_finish():
    assert on_ranks(2, _one_rank_fails, False, timeout=60) == [1, 1]


@pytest.mark.parametrize("schedule", [{}, {"step_lag": 2}, {"reset_interval": 2}, {"ema_decay": 0.5}])
def test_borrowing_shows_the_steps_reference_and_changes_nothing(schedule):
    model = torch.nn.Linear(4, 4).to(DEVICE)
    reference = RollingReference(model, ReferenceSchedule(**schedule), keep_initial=True)
    expected = {"step_lag": [1, 1, 1, 2], "reset_interval": [1, 1, 3, 3], "ema_decay": [1, 1.5, 2.25, 3.125]}
    set_all(model, 1)
    for step, value in enumerate(expected.get(next(iter(schedule), None), [1] * 4)):
        before = copy.deepcopy(reference.snapshots())
        with reference.borrowed():
            assert held(model) == value
        torch.testing.assert_close(reference.snapshots(), before, rtol=0, atol=0)
        with reference.swapped():
            assert held(model) == value
        set_all(model, step + 2)
        with reference.borrowed():
            assert held(model) == value
            reference.show_initial()
            assert held(model) == 1
        assert held(model) == step + 2
        reference.advance()


def test_an_ema_is_folded_once_though_its_step_is_given_up_and_resumed():
    model = torch.nn.Linear(1, 1).to(DEVICE)
    reference = RollingReference(model, ReferenceSchedule(ema_decay=0.5))
    set_all(model, 0)
    with reference.swapped():
        pass
    reference.advance()
    set_all(model, 4)
    with reference.swapped():
        pass
    reference.restart_step()
    resumed = RollingReference(model, ReferenceSchedule(ema_decay=0.5))
    resumed.load_state_dict(reference.state_dict())
    with resumed.swapped():
        assert held(model) == 2
