"""A field that is added to a record is sliced, saved and compiled with no other edit."""

from typing import NamedTuple

import pytest
import torch
from torch import Tensor

from megatron_kl.ops import records
from megatron_kl.ops.kernels.contract import Targets

Grown = NamedTuple("Grown", [*Targets.__annotations__.items(), ("picks", Tensor | None), ("beta", float)])


class Pair(NamedTuple):
    value: Tensor
    slope: Tensor


@records.operator(fake=lambda x, **_: Pair(torch.empty_like(x), torch.empty_like(x)))
def grown_operator(*, targets: Grown, x: Tensor) -> Pair:
    slope = targets.beta * targets.picks.sum(1)
    return Pair(value=slope * x, slope=slope)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, targets):
        records.save(ctx, targets=targets)
        return grown_operator(x=x, targets=targets).value

    @staticmethod
    def backward(ctx, grad):
        (targets,) = records.restore(ctx, targets=Grown)
        return grown_operator(targets=targets, x=grad).value, None


def grown():
    return Grown(*Targets(labels=torch.arange(6), vocab_size=9), picks=torch.arange(12.0).view(6, 2), beta=0.5)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_new_field_is_sliced_saved_and_compiled(compiled):
    def function(x, targets):
        return Scale.apply(x, records.take(targets, slice(4, 6)))

    x = torch.ones(2, requires_grad=True)
    value = (torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function)(x, grown())
    value.sum().backward()
    assert value.tolist() == x.grad.tolist() == [8.5, 10.5]
    assert "Tensor? targets_picks, float targets_beta" in str(torch.ops.megatron_kl.grown_operator.default._schema)


def test_autograd_watches_a_new_field():
    targets = grown()
    value = Scale.apply(torch.ones(6, requires_grad=True), targets)
    targets.picks.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.sum().backward()
