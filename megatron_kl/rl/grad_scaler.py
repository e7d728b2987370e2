"""Apply fp16 loss scaling for loops without Megatron's optimizer."""

import torch
import torch.distributed as dist

from megatron_kl.distributed import groups


@groups.required_with_several_ranks("group")
def scaled_step(
    scaler: torch.amp.GradScaler,
    optimizer: torch.optim.Optimizer,
    *,
    max_norm: float | None = None,
    group: groups.Group = None,
) -> bool:
    """Unscale, clip and step; or, if any rank's gradient isn't finite, skip on all ranks and lower the scale on all.

    Returns whether it stepped, for the controller's `update` and the reference's `updated`. A disabled scaler works
    too. Gradients are plain tensors that are already reduced, and `max_norm` bounds this rank's.
    """
    parameters = [p for part in optimizer.param_groups for p in part["params"] if p.grad is not None]
    largest = torch.nn.utils.get_total_norm([p.grad for p in parameters], float("inf"))
    overflow = (~largest.isfinite()).int().to(groups.device_for(group))
    skip = bool(groups.all_reduce(overflow, group, dist.ReduceOp.MAX))
    if skip:
        parameters[0].grad.fill_(float("inf"))  # so that this rank's scaler sees what another rank saw
    scaler.unscale_(optimizer)
    if not skip:
        if max_norm is not None:
            torch.nn.utils.clip_grad_norm_(parameters, max_norm)
        scaler.step(optimizer)
    scaler.update()
    return not skip
