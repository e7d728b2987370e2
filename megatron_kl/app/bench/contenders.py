"""Define what a contender is, and when it can't take part."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from torch import Tensor

from megatron_kl.app.bench.formulas import Outputs
from megatron_kl.app.bench.problem import Problem

Function = Callable[..., Outputs]


class Inputs(NamedTuple):
    """These are one run's own inputs. The gradients are taken by the `leaves`."""

    leaves: list[Tensor]
    arguments: list[Tensor]
    keywords: dict[str, Any]


class Results(NamedTuple):
    outputs: Outputs
    grads: tuple[Tensor | None, ...]  # by each operand


def _operands(problem: Problem) -> Inputs:
    """Copy them, because many contenders overwrite theirs."""
    leaves = [operand.clone().requires_grad_(problem.case.backward) for operand in problem.operands]
    return Inputs(leaves=leaves, arguments=leaves, keywords={})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Contender:
    """A Contender is one row of a table.

    Attributes:
        build: Imports the real package, and returns a function of the problem's operands. Where that gives no KL,
            the sampled estimator is added in plain torch, and timed with it.
        inputs: Makes that function's arguments for one run.
        package: The module whose version is recorded. A user's contender has none.
        entropy: Whether it computes the entropy too. Of a user's contender, only its results tell.
        kl: The KL that it can give: "k3" alone, any "sampled" estimator, the "exact" KL alone, or "any".
        plain: Whether it is the yardstick, which gives the logprob over the whole vocabulary and no KL.
        needs: "triton" is a GPU, or Triton's interpreter for a rehearsal.
        checked: Whether its results can be held against float64.
        graph: Whether to replay it as a CUDA graph.
        backend: The back end that is passed to our ops. A peer has none.
    """

    name: str
    build: Callable[[Problem], Function]
    inputs: Callable[[Problem], Inputs] = _operands
    package: str | None
    entropy: bool
    kl: Literal["k3", "sampled", "exact", "any"] = "sampled"
    plain: bool = False
    tensor_parallel: bool = True
    needs: Literal["gpu", "triton"] | None = None
    checked: bool = True
    graph: bool = False
    backend: str | None = None

    @property
    def ours(self) -> bool:
        return self.backend is not None

    def reason_to_skip(self, problem: Problem) -> str | None:
        """Return why it can't run this problem, if it can't."""
        case = problem.case
        if case.ranks > 1 and not self.tensor_parallel:
            return "it has no tensor parallelism"
        if case.exact and self.kl not in ("exact", "any"):
            return "it has no exact KL"
        if self.kl == "exact" and not case.exact:
            return "it has only the exact KL: pass --estimator full"
        if self.kl == "k3" and case.estimator != "k3":
            return "it has k3 built in"
        if self.needs == "gpu" and problem.device.type != "cuda":
            return "it needs a GPU"
        if self.needs == "triton" and not runs_triton(problem):
            return "it needs a GPU"
        return None


def interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def runs_triton(problem: Problem) -> bool:
    return problem.device.type == "cuda" or interpreted()
