"""The arithmetic on logits that the fused kernels can take over, as data."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_kl.distributed import groups
from megatron_kl.mcore import core
from megatron_kl.mcore.head.operands import Operands

_MULTIPLY = ("mul", "multiply", "__mul__", "__rmul__")
_DIVIDE = ("div", "divide", "true_divide", "__truediv__")
_ADD = ("add", "__add__", "__radd__")
# Each operation in place, and the one whose result it leaves in its first argument.
IN_PLACE = {"add_": "add", "mul_": "mul", "div_": "div", "__idiv__": "div", "tanh_": "tanh"}
_SAME_VALUES = ("contiguous", "clone", "float", "half", "bfloat16")


class Product(NamedTuple):
    """factor * hidden @ weight.T"""

    hidden: Tensor
    weight: Tensor
    sequence_parallel: bool
    factor: float = 1.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Formula:
    """A formula is the sum of `products`, or `times_tanh` times the tanh of that sum. A LoRA is a second product."""

    products: tuple[Product, ...]
    shape: torch.Size  # [s, b, V/tp]
    fp32_logits: bool = False
    times_tanh: float | None = None
    batch_first: bool = False  # whether it has been transposed to [b, s, V/tp]

    @property
    def visible_shape(self) -> torch.Size:
        length, rows, width = self.shape
        return torch.Size((rows, length, width)) if self.batch_first else self.shape

    def scaled(self, factor: float) -> "Formula":
        if self.times_tanh is not None:
            return dataclasses.replace(self, times_tanh=self.times_tanh * factor)
        products = tuple(product._replace(factor=product.factor * factor) for product in self.products)
        return dataclasses.replace(self, products=products)

    def operands(self, tp_group: groups.Group) -> Operands:
        """Return the operands, using t * tanh(f x) = t f * cap(x) for a cap of 1 / f."""
        first = self.products[0]
        product = first if len(self.products) == 1 else _side_by_side(self.products, tp_group)
        return Operands(
            hidden=product.hidden,
            weight=product.weight,
            weight_parts=tuple(each.weight for each in self.products),
            scale=first.factor if self.times_tanh is None else first.factor * self.times_tanh,
            softcap=None if self.times_tanh is None else 1 / first.factor,
            sequence_parallel=product.sequence_parallel,
            fp32_logits=self.fp32_logits,
        )


def _side_by_side(products: Sequence[Product], tp_group: groups.Group) -> Product:
    """Use a @ A.T + b @ B.T = [a, b] @ [A, B].T. The result has the first one's factor and dtype."""
    first = products[0]
    sequence_parallel = all(product.sequence_parallel for product in products)
    hidden = []
    for product in products:
        part = product.hidden
        if product.sequence_parallel and not sequence_parallel:
            # The op sums the gradient over the ranks, so the gather's backward has only to split it.
            gather = core("tensor_parallel").gather_from_sequence_parallel_region
            part = gather(part, tensor_parallel_output_grad=False, group=tp_group)
        hidden.append((part * (product.factor / first.factor)).to(first.weight.dtype))
    return Product(
        hidden=torch.cat(hidden, dim=-1),
        weight=torch.cat([product.weight.to(first.weight.dtype) for product in products], dim=-1),
        sequence_parallel=sequence_parallel,
        factor=first.factor,
    )


def follow(name: str, arguments: Sequence[Any]) -> Formula | None:
    """Return the result of torch's operation `name` on formulas in place of logits, or None if it has no formula."""
    match arguments:
        case [Formula() as x] if name in _SAME_VALUES:
            return x
        case [Formula() as x] if name == "tanh" and x.times_tanh is None:
            return dataclasses.replace(x, times_tanh=1.0)
        case [Formula() as x, torch.dtype() as dtype] if name == "to" and dtype.is_floating_point:
            return x if dtype.itemsize > 1 else None
        case [Formula() as x, tuple() as shape] if name in ("reshape", "view") and shape == x.visible_shape:
            return x
        case [Formula() as x, 0, 1] | [Formula() as x, 1, 0] if name == "transpose":
            return dataclasses.replace(x, batch_first=not x.batch_first)
        case [Formula() as x, int() | float() as number] if name in _MULTIPLY and number > 0:
            return x.scaled(number)
        case [Formula() as x, int() | float() as number] if name in _DIVIDE and number > 0:
            return x.scaled(1 / number)
        case [Formula() as x, Formula() as y] if name in _ADD and _can_add(x, y):
            return dataclasses.replace(x, products=x.products + y.products)
    return None


def _can_add(x: Formula, y: Formula) -> bool:
    uncapped = x.times_tanh is None and y.times_tanh is None
    return uncapped and x.shape == y.shape and x.batch_first == y.batch_first
