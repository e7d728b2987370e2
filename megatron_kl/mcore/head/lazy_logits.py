"""Logits that are computed only if the model does something with them that the fused kernels can't.

The output layer's own code runs, and so does whatever comes after it, but its GEMM returns a `LazyLogits`. Operations
that `formula.follow` knows only change that object's formula. Any other makes the real logits, exactly as the model
would have. So a head is fused for what it does in each call, and never for its class or its name.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from megatron_kl.mcore.head.formula import IN_PLACE, Formula, follow
from megatron_kl.ops.logits import saves_through_hooks

_DESCRIPTIONS = ("shape", "dtype", "device", "ndim", "is_cuda", "requires_grad", "size", "dim", "is_floating_point")


class _Step(NamedTuple):
    """This argument stands for the result of an earlier call of the trace."""

    number: int


class _Call(NamedTuple):
    function: Callable[..., Tensor]
    args: Any
    kwargs: dict[str, Any]
    with_grad: bool


class AutogradMode(NamedTuple):
    """Code that runs in another mode than its caller, as in a checkpoint, has another gradient than its formula."""

    with_grad: bool
    in_function: bool  # this shows an autograd function even in a pass without gradients
    saves_through_hooks: bool

    @classmethod
    def now(cls) -> "AutogradMode":
        return cls(
            with_grad=torch.is_grad_enabled(),
            in_function=not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()),
            saves_through_hooks=saves_through_hooks(),
        )


class NeedsWholeVocabularyError(Exception):
    """The model is about to work on one shard as if it were all the logits. The argument names the operation."""


class Trace:
    """A trace has the calls that one run of an output layer has deferred.

    Attributes:
        computed_for: The operation that had them made after all, if one has.
        has_gemm_apart: Whether a GEMM ran in another autograd mode than the layer, and so wasn't deferred.
        lacks_columns: Whether the model asked for the whole vocabulary, and the logits are only one shard of it.
    """

    def __init__(self) -> None:
        self.computed_for: str | None = None
        self.lacks_columns = False
        self.has_gemm_apart = False
        self.mode = AutogradMode.now()
        self._calls: list[_Call] = []
        self._results: list[Tensor] = []
        self._aliased: set[int] = set()  # the calls whose results may share their memory with another's
        self._handed_out: list[weakref.ref[LazyLogits]] = []

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    @property
    def is_held(self) -> bool:
        """Say whether anything still refers to one of its lazy logits."""
        return any(lazy() is not None for lazy in self._handed_out)

    def _record(self, function: Callable[..., Tensor], args: Any, kwargs: dict[str, Any]) -> None:
        # Steps and not the tensors, which refer to the trace: a cycle would keep activations alive.
        args = [_Step(arg.number) if isinstance(arg, LazyLogits) else arg for arg in args]
        self._calls.append(_Call(function, args, kwargs, with_grad=torch.is_grad_enabled()))

    def defer(
        self,
        function: Callable[..., Tensor],
        args: Any,
        kwargs: dict[str, Any],
        *,
        formula: Formula,
        dtype: torch.dtype,
    ) -> "LazyLogits":
        self._record(function, args, kwargs)
        # It only ties the result to the graph, and an empty tensor costs no launch.
        anchor = torch.empty(0, dtype=dtype, device=formula.products[0].hidden.device, requires_grad=True)
        lazy = _Tripwire.apply(anchor).expand(formula.visible_shape).as_subclass(LazyLogits)
        lazy.origin = self
        lazy.number = len(self._calls) - 1
        lazy.formula = formula
        self._handed_out.append(weakref.ref(lazy))
        return lazy

    def follow(self, name: str, function: Callable[..., Tensor], args: tuple[Any, ...]) -> "LazyLogits | None":
        """Defer an operation on lazy logits, if a formula describes its result."""
        formulas = [arg.formula if isinstance(arg, LazyLogits) else arg for arg in args]
        formula = follow(IN_PLACE.get(name, name), formulas)
        if formula is None or AutogradMode.now() != self.mode:
            return None
        first: LazyLogits = args[0]
        if name in IN_PLACE:
            if first.number in self._aliased:  # the edit would reach other lazy logits too
                return None
            self._record(function, args, {})
            first.formula = formula
            return first
        blanks = [_without_data(arg) if isinstance(arg, LazyLogits) else arg for arg in args]
        blank = function(*blanks)
        result = self.defer(function, args, {}, formula=formula, dtype=blank.dtype)
        if blank is blanks[0] or blank._is_view():
            self._aliased |= {first.number, result.number}
        return result

    def compute_all(self, *, needed_for: str) -> None:
        self.result(len(self._calls) - 1, needed_for=needed_for)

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
            if not kwargs and (result := trace.follow(name, func, args)) is not None:
                return result
        if trace.lacks_columns:
            raise NeedsWholeVocabularyError(name)
        args, kwargs = tree_map_only(LazyLogits, lambda each: computed(each, needed_for=name), (args, kwargs))
        return func(*args, **kwargs)


def _without_data(lazy: LazyLogits) -> Tensor:
    return torch.empty(lazy.shape, dtype=lazy.dtype, device="meta")


def computed(value: Any, *, needed_for: str) -> Any:
    """Return the real logits, if `value` is lazy."""
    return value.origin.result(value.number, needed_for=needed_for) if isinstance(value, LazyLogits) else value
