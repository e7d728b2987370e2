"""Record what a recipe's job gives, and compare that with the stock job."""

from typing import NamedTuple

import torch

# As in examples/hosts.
KL_SETTINGS = "kl_coef=0.001,kl_estimator=k3+,kl_target=0.01"


class NotRunnableError(Exception):
    """The recipe needs something that a CPU lacks."""


class Result(NamedTuple):
    metrics: list[dict[str, float]]  # for each log of the host's
    gradients: torch.Tensor  # Adam's running mean of them
    ops: set[str]  # those of ours that ran
    notices: list[str]


def difference(ours: Result, stock: Result) -> str | None:
    """Gradients must agree to 0.1% of the largest, and the host's metrics to 0.1%."""
    if not stock.gradients.any():
        return "DIFFERS: the stock job has no gradient to compare"
    try:
        for got, wanted in zip(ours.metrics, stock.metrics, strict=True):
            torch.testing.assert_close({name: got[name] for name in wanted}, wanted, rtol=1e-3, atol=2e-5)
        torch.testing.assert_close(
            ours.gradients, stock.gradients, rtol=0, atol=1e-3 * stock.gradients.abs().max().item()
        )
    except (AssertionError, KeyError, ValueError) as error:
        return f"DIFFERS: {' '.join(str(error).split())}"
    return None


def head_of(ours: Result) -> str:
    if ours.notices:
        return f"fell back: {ours.notices[0]}"
    if "score_logits" in ours.ops:
        return "fell back: it is scored from its logits"
    return "fused" if ours.ops else "DIFFERS: our head never ran, and nothing said so"


def notices() -> list[str]:
    """Collect the warnings that say that the host's own head runs."""
    from megatron_kl import _support

    return [message for message in _support._warned if "own head runs" in message]


def gradients_of(optimizer) -> torch.Tensor:
    states = [state for part in optimizer.chained_optimizers for state in part.optimizer.state.values()]
    return torch.cat([state["exp_avg"].flatten() for state in states])
