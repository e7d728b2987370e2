"""A field that is added to a record is sliced, saved and compiled with no other edit."""

from typing import NamedTuple

import pytest
import torch
from torch import Tensor

from megatron_kl.ops import records
from megatron_kl.ops.request import Request

Grown = NamedTuple("Grown", [*Request.__annotations__.items(), ("extra", Tensor | None), ("beta", float)])
Grown.__new__.__defaults__ = (*Request._field_defaults.values(), None, 0.0)


class Pair(NamedTuple):
    value: Tensor
    slope: Tensor


@records.operator(fake=lambda x, **_: Pair(torch.empty_like(x), torch.empty_like(x)))
def grown_operator(*, request: Grown, x: Tensor) -> Pair:
    slope = request.beta * request.extra.sum(1)
    return Pair(value=slope * x, slope=slope)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, request):
        records.save(ctx, request=request)
        return grown_operator(x=x, request=request).value

    @staticmethod
    def backward(ctx, grad):
        (request,) = records.restore(ctx, request=Grown)
        return grown_operator(request=request, x=grad).value, None


def grown():
    return Grown(*Request(labels=torch.arange(6), vocab_size=9), extra=torch.arange(12.0).view(6, 2), beta=0.5)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_new_field_is_sliced_saved_and_compiled(compiled):
    def function(x, request):
        return Scale.apply(x, records.take(request, slice(4, 6)))

    x = torch.ones(2, requires_grad=True)
    value = (torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function)(x, grown())
    value.sum().backward()
    assert value.tolist() == x.grad.tolist() == [8.5, 10.5]
    assert "Tensor? request_extra, float request_beta" in str(torch.ops.megatron_kl.grown_operator.default._schema)


def test_autograd_watches_a_new_field():
    request = grown()
    value = Scale.apply(torch.ones(6, requires_grad=True), request)
    request.extra.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.sum().backward()
