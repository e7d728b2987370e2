"""A forward step can't tell that it is replayed, and its errors end the job as they would without that."""

import collections
import dataclasses
import functools
import threading

import pytest
import torch
import torch.distributed as dist

from megatron_kl import KLRegularizer
from tests.support.loops import Loop, lm_loss
from tests.support.models import VOCAB, make_rollouts
from tests.support.ranks import on_ranks

ROWS = make_rollouts(4)
SHAPES = {"num_microbatches": 2, "seq_length": 6, "micro_batch_size": 2}


def _in_a_loop(scenario, folder):
    scenario(Loop(folder, ROWS, {"tp": 2}))


@pytest.fixture
def in_a_loop(tiny):
    return lambda scenario: on_ranks(2, _in_a_loop, scenario, tiny(num_hidden_layers=2))


@dataclasses.dataclass
class Batch:
    text: torch.Tensor
    mask: torch.Tensor
    advantages: torch.Tensor
    group: dist.ProcessGroup
    lock: object


def _one_buffer():
    """A loader that fills the same object again for each batch."""
    generator = torch.Generator().manual_seed(0)
    batch = Batch(torch.zeros(2, 7).long(), torch.zeros(2, 6), torch.zeros(2, 6), dist.group.WORLD, threading.Lock())
    while True:
        batch.text.random_(VOCAB - 1, generator=generator)
        batch.mask.bernoulli_(0.7, generator=generator)
        batch.advantages.fill_(1)
        yield batch


def _call(model, text, mask):
    positions = torch.arange(6).expand(2, 6)
    return model(text[:, :-1], positions, None, labels=text[:, 1:], loss_mask=mask)


def _edited_batches(loop):
    static_mask = torch.zeros(2, 6)

    def forward_step(data, model):
        batch = next(data)
        batch.advantages *= 2
        batch.text += 1
        output = _call(model, batch.text.clone(), static_mask.copy_(batch.mask))
        static_mask.zero_()
        assert batch.advantages.unique().tolist() == [2]
        return batch.advantages.clone() * output, functools.partial(lm_loss, batch.mask.clone())

    results = []
    for schedule in (loop.stock, KLRegularizer(loop.model).forward_backward):
        loop.optimizer.zero_grad()
        results.append((schedule(forward_step_func=forward_step, data_iterator=_one_buffer(), **SHAPES), loop.grads()))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_edits_and_reused_buffers_do_not_show(in_a_loop):
    in_a_loop(_edited_batches)


class Loader:
    def __init__(self, texts):
        self.texts, self.count = texts, 0

    def __next__(self):
        self.count += 1
        return self.texts[self.count - 1]

    def __len__(self):
        return len(self.texts) - self.count

    def read(self):
        return next(self)


def _other_iterators(loop):
    """Two steps on whatever else a loop passes as its iterator."""
    texts = torch.randint(VOCAB, (4, 2, 7), generator=torch.Generator().manual_seed(0))
    for make, read in [
        (lambda: collections.deque(texts), lambda data: (data.popleft(), len(data))),
        (lambda: {"a": (text for text in texts), "b": iter(range(4))}, lambda data: (next(data["a"]), next(data["b"]))),
        (lambda: Loader(texts), lambda data: (data.read(), 2 * data.count + len(data))),
    ]:

        def forward_step(data, model, read=read):
            text, weight = read(data)
            return _call(model, text, torch.ones(2, 6)), functools.partial(lm_loss, torch.full((2, 6), weight + 1))

        kl = KLRegularizer(loop.model)
        ours, stock = ({"forward_step_func": forward_step, "data_iterator": make(), **SHAPES} for _ in range(2))
        for _ in range(2):
            torch.testing.assert_close(kl.forward_backward(**ours), loop.stock(**stock, forward_only=True))
            kl.step()


def test_iterators_of_other_kinds_give_what_they_give_without_us(in_a_loop):
    in_a_loop(_other_iterators)


def _failing_loader(loop):
    """Rank 0 reads and broadcasts. Its error must reach it while its peer still waits in that broadcast."""
    kl = KLRegularizer(loop.model)

    def broadcast(text):
        dist.broadcast(text, 0, group=loop.chunks.tp)
        return text

    def forward_step(data, model):
        text = broadcast(torch.zeros(2, 7).long() if data is None else next(data))
        return _call(model, text, torch.ones(2, 6)), functools.partial(lm_loss, torch.ones(2, 6))

    def loader(error):
        yield torch.ones(2, 7).long()
        if error:
            raise error

    for error, kind, message in [(KeyError("shard 3"), KeyError, "shard 3"), (None, ValueError, "data ran out")]:
        if dist.get_rank() == 0:
            with pytest.raises(kind, match=message):
                kl.forward_backward(forward_step_func=forward_step, data_iterator=loader(error), **SHAPES)
            broadcast(torch.ones(2, 7).long())  # lets the peer go, as the end of this process would
        else:
            with pytest.raises((RuntimeError, ValueError), match=f"rank 0 failed with {kind.__name__}.*{message}"):
                kl.forward_backward(forward_step_func=forward_step, data_iterator=None, **SHAPES)

    data = iter([torch.ones(2, 7).long()] * 2) if dist.get_rank() == 0 else None
    with pytest.raises(TypeError, match=r"no keyword seq_len\. Did you mean seq_length\?"):
        kl.forward_backward(forward_step_func=forward_step, data_iterator=data, **SHAPES, seq_len=6)
    kl.forward_backward(forward_step_func=forward_step, data_iterator=data, **SHAPES)  # no batch was lost
    assert kl.step()["kl/mean"] == 0


def test_a_loaders_error_waits_for_nobody_and_loses_no_batch(in_a_loop):
    in_a_loop(_failing_loader)
