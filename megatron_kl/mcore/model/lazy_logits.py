"""Logits that are computed only if the model does something with them that the fused kernels can't.

The output layer's own code runs, and so does whatever comes after it, but its GEMM returns a `LazyLogits`. Operations
that `formula.follow` knows only change that object's formula. Any other makes the real logits, exactly as the model
would have. So a head is fused for what it does in each call, and never for its class or its name.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from megatron_kl.mcore.model.formula import Formula, follow

_DESCRIPTIONS = ("shape", "dtype", "device", "ndim", "is_cuda", "requires_grad", "size", "dim", "is_floating_point")


class _Step(NamedTuple):
    """An argument that stands for the result of an earlier call of the trace."""

    number: int


class _Call(NamedTuple):
    function: Callable[..., Tensor]
    args: Any
    kwargs: dict[str, Any]
    with_grad: bool


def _autograd_mode() -> tuple[bool, bool]:
    """Forward mode is off inside an autograd function, which shows one even in a pass without gradients."""
    return torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()


class NeedsWholeVocabularyError(Exception):
    """The model is about to work on one shard as if it were all the logits. The argument names the operation."""


class Trace:
    """The calls that one run of an output layer has put off.

    Attributes:
        computed_for: The operation that had them made after all, if one has.
        lacks_columns: Whether the model asked for the whole vocabulary, and the logits are only one shard of it.
    """

    def __init__(self) -> None:
        self.computed_for: str | None = None
        self.lacks_columns = False
        self.mode = _autograd_mode()
        self._calls: list[_Call] = []
        self._results: list[Tensor] = []

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    def put_off(
        self,
        function: Callable[..., Tensor],
        args: Any,
        kwargs: dict[str, Any],
        *,
        formula: Formula,
        dtype: torch.dtype,
    ) -> "LazyLogits":
        # Steps and not the tensors, which refer to the trace: a cycle would keep activations alive.
        args = [_Step(arg.number) if isinstance(arg, LazyLogits) else arg for arg in args]
        self._calls.append(_Call(function, args, kwargs, with_grad=torch.is_grad_enabled()))
        # It only ties the result to the graph, and an empty tensor costs no launch.
        anchor = torch.empty(0, dtype=dtype, device=formula.products[0].hidden.device, requires_grad=True)
        lazy = _Tripwire.apply(anchor).expand(formula.visible_shape).as_subclass(LazyLogits)
        lazy.origin = self
        lazy.number = len(self._calls) - 1
        lazy.formula = formula
        return lazy

    def result(self, number: int, *, needed_for: str) -> Tensor:
        """Every call so far is made, in order, so that an edit in place reaches just what it would have."""
        self.computed_for = self.computed_for or needed_for
        for call in self._calls[len(self._results) :]:
            args = [self._results[arg.number] if isinstance(arg, _Step) else arg for arg in call.args]
            with torch.set_grad_enabled(call.with_grad):
                self._results.append(call.function(*args, **call.kwargs))
        return self._results[number]


class _Tripwire(torch.autograd.Function):
    """An autograd function is linked to the lazy tensor itself. Its gradient would be lost, so it raises."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor) -> Tensor:
        return anchor.new_full((), torch.nan)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise ValueError("the model passes its logits to an autograd function of its own: turn kl_fused_head off")


class LazyLogits(Tensor):
    """It has the logits' shape and dtype. Its own storage is a single NaN."""

    origin: Trace
    number: int
    formula: Formula

    @property
    def is_pending(self) -> bool:
        return self.origin.computed_for is None

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", str(func))
        if name == "__get__":
            name = func.__self__.__name__
        lazy = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, LazyLogits)]
        trace = lazy[0].origin
        if all(each.origin is trace and each.is_pending for each in lazy):
            if name in _DESCRIPTIONS:
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **kwargs)
            formula = (
                None if kwargs else follow(name, [arg.formula if isinstance(arg, LazyLogits) else arg for arg in args])
            )
            # Code under no_grad, or inside an autograd function, has another gradient than its formula.
            if formula is not None and _autograd_mode() == trace.mode:
                dtype = func(*[_without_data(arg) if isinstance(arg, LazyLogits) else arg for arg in args]).dtype
                return trace.put_off(func, args, kwargs, formula=formula, dtype=dtype)
        if trace.lacks_columns:
            raise NeedsWholeVocabularyError(name)
        args, kwargs = tree_map_only(LazyLogits, lambda each: computed(each, needed_for=name), (args, kwargs))
        return func(*args, **kwargs)


def _without_data(lazy: LazyLogits) -> Tensor:
    return torch.empty(lazy.shape, dtype=lazy.dtype, device="meta")


def computed(value: Any, *, needed_for: str) -> Any:
    """The real logits, if `value` is lazy."""
    return value.origin.result(value.number, needed_for=needed_for) if isinstance(value, LazyLogits) else value
