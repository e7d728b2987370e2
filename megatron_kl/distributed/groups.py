"""Make collectives over an explicit process group, where `None` means this process alone."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_kl._support import USER_ERRORS

Group = dist.ProcessGroup | None
P = ParamSpec("P")
R = TypeVar("R")


def size(group: Group) -> int:
    return 1 if group is None else dist.get_world_size(group)


def rank(group: Group) -> int:
    return 0 if group is None else dist.get_rank(group)


def device_for(group: Group) -> torch.device:
    """Return where a tensor has to be for a collective over `group`: NCCL takes no CPU tensors."""
    if group is None:
        return torch.device("cpu")
    served: str = dist.get_backend(group)
    if served == dist.Backend.UNDEFINED:  # torch chose, and on a GPU node it chose "cuda:nccl" alone
        served = dist.get_backend_config(group)
    is_for_gpus_alone = "cuda:" in served and "cpu:" not in served
    if "nccl" in served or is_for_gpus_alone:
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def all_reduce(tensor: Tensor, group: Group, op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM) -> Tensor:
    """Reduce a contiguous `tensor` in place, and return it."""
    if size(group) > 1:
        dist.all_reduce(tensor, op=op, group=group)
    return tensor


def all_gather(tensor: Tensor, group: Group) -> Tensor:
    """Concatenate every rank's `tensor` along the first dimension."""
    if size(group) == 1:
        return tensor
    gathered = tensor.new_empty(size(group) * tensor.shape[0], *tensor.shape[1:])
    # Not torch 2.13's new name for it: slime patches this one, for the groups that it rebuilds.
    dist.all_gather_into_tensor(gathered, tensor.contiguous(), group=group)
    return gathered


def all_gather_each(tensors: list[Tensor], group: Group) -> list[Tensor]:
    """Stack every rank's copy of each of these 32-bit tensors, in one collective."""
    if len(tensors) == 1 or size(group) == 1:
        return [all_gather(tensor[None], group) for tensor in tensors]
    sent = torch.cat([tensor.flatten().view(torch.int32) for tensor in tensors])
    pieces = all_gather(sent[None], group).split([tensor.numel() for tensor in tensors], dim=1)
    return [
        piece.contiguous().view(tensor.dtype).view(size(group), *tensor.shape)
        for piece, tensor in zip(pieces, tensors, strict=True)
    ]


def reduce_scatter(tensor: Tensor, group: Group) -> Tensor:
    """Sum `tensor` over the ranks, and return this rank's part of the first dimension."""
    if size(group) == 1:
        return tensor
    part = tensor.new_empty(tensor.shape[0] // size(group), *tensor.shape[1:])
    dist.reduce_scatter_tensor(part, tensor.contiguous(), group=group)
    return part


def required_with_several_ranks(argument: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Refuse a call that leaves out this group in a job of several ranks: Megatron's users expect a default one."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        name = function.__qualname__.removesuffix(".__init__")

        @functools.wraps(function)
        def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
            if argument not in kwargs and dist.is_initialized() and dist.get_world_size() > 1:
                raise ValueError(
                    f"{name} was called without {argument}= in a job with several ranks. "
                    f"Pass the process group, or {argument}=None to work on this rank alone."
                )
            return function(*args, **kwargs)

        return wrapper

    return decorate


@contextlib.contextmanager
def failing_together(group: Group) -> Iterator[None]:
    """Turn an exception on any rank into one on every rank. The block itself must not wait for other ranks."""
    failure: Exception | None = None
    try:
        yield
    except Exception as error:
        failure = error
    if all_reduce(torch.tensor(int(failure is not None), device=device_for(group)), group).item() == 0:
        return
    reports = gather_objects(None if failure is None else (isinstance(failure, USER_ERRORS), str(failure)), group)
    if failure is not None:
        raise failure
    source, (users, message) = next((index, report) for index, report in enumerate(reports) if report)
    if users:
        raise ValueError(message)
    raise RuntimeError(f"rank {source} failed: {message}")


def gather_objects(value: R, group: Group) -> list[R]:
    """Return every rank's `value`, on every rank."""
    values = [value] * size(group)
    if size(group) > 1:
        dist.all_gather_object(values, value, group=group)
    return values
