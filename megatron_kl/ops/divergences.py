"""Every divergence between the policy p and the reference q: its names, what it needs, and its formula.

Other modules ask a divergence what it needs, and never compare its name.
"""

import dataclasses
import math
import re
from collections.abc import Callable
from numbers import Real
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from megatron_kl._support import check_choice
from megatron_kl.ops import buckets, dense
from megatron_kl.ops.softmax import Softmax

MAX_EXPONENT = 20.0
LOW_VAR_CAP = 10.0
REVERSE_KL = "full"
FORWARD_KL = "forward"
DEFAULT_BETA = 0.5
SAMPLED_REST = "sampled"
# What becomes of the tokens outside a top k. The first is the default.
RESTS = ("tail", "renormalize", "truncate", SAMPLED_REST)
_OF_REFERENCE = ("ref_maximum", "ref_total", "ref_target")


class Estimate(NamedTuple):
    value: Tensor
    slope: Tensor  # the derivative by the policy's logprob
    exponent: Tensor | None = None  # u, if the value grows as e^u. The off-policy ratio times e^u is bounded.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Divergence:
    """Each caveat ends the sentence "<name> in the <placement> ...", which users get as a warning."""

    name: str
    aliases: tuple[str, ...] = ()
    statistics: tuple[str, ...] = ()  # of kernels/contract.py, beyond those of the logprob
    caveat_in_loss: str | None = None
    caveat_in_reward: str | None = "doesn't give the gradient of any KL"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampled(Divergence):
    """It needs the reference's logprob of the sampled token. `formula` takes d = log p - log q of that token."""

    formula: Callable[[Tensor], Estimate]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dense(Divergence):
    """It needs the reference's distribution: its logits, or its top k.

    Attributes:
        formula: From the logits' statistics. See ops/dense.py.
        term: Its term of the gradient, as kernels/contract.py names them.
        on_buckets: From the logprobs of both sides and beta. See ops/buckets.py.
    """

    formula: Callable[[Softmax, dense.Named, Tensor], dense.Outcome]
    term: Literal["gap", "reference", "mixture"]
    on_buckets: Callable[[Tensor, Tensor, float], buckets.Terms]
    caveat_in_reward: str | None = "doesn't depend on the sampled token"

    @property
    def mixes(self) -> bool:
        """Say whether it has a beta, and so takes a second round over a dense reference."""
        return self.term == "mixture"


def _k1(d: Tensor) -> Estimate:
    return Estimate(value=d, slope=torch.ones_like(d))


def _k2(d: Tensor) -> Estimate:
    return Estimate(value=0.5 * d * d, slope=d)


def _abs(d: Tensor) -> Estimate:
    return Estimate(value=d.abs(), slope=d.sign())


def _k3(d: Tensor) -> Estimate:
    """Return e^u - 1 - u for u = min(-d, 20). Near 0 even expm1(u) - u cancels, so the Taylor series takes over."""
    u = (-d).clamp(max=MAX_EXPONENT)
    series = 0.5 * u * u * (1 + u / 3 * (1 + u / 4 * (1 + u / 5 * (1 + u / 6 * (1 + u / 7 * (1 + u / 8))))))
    growth = torch.expm1(u)
    return Estimate(value=torch.where(u.abs() < 0.1, series, growth - u), slope=-growth, exponent=u)


def _low_var_kl(d: Tensor) -> Estimate:
    k3 = _k3(d)
    assert k3.exponent is not None
    capped = k3.value > LOW_VAR_CAP
    return Estimate(
        value=k3.value.masked_fill(capped, LOW_VAR_CAP),
        slope=k3.slope.masked_fill(capped, 0),
        exponent=k3.exponent.masked_fill(capped, 0),
    )


DIVERGENCES: list[Divergence] = [
    Sampled(
        name="k1",
        aliases=("kl",),
        formula=_k1,
        caveat_in_loss="has an expected gradient of 0: it adds noise and doesn't regularise",
        caveat_in_reward=None,
    ),
    Sampled(name="k2", aliases=("mse", "mse_kl"), formula=_k2),
    Sampled(name="k3", formula=_k3),
    Sampled(name="low_var_kl", formula=_low_var_kl),
    Sampled(name="abs", formula=_abs),
    Dense(
        name=REVERSE_KL,
        aliases=("reverse",),
        statistics=(*_OF_REFERENCE, "gap"),
        formula=dense.reverse_kl,
        term="gap",
        on_buckets=buckets.reverse_kl,
    ),
    Dense(
        name=FORWARD_KL,
        statistics=(*_OF_REFERENCE, "ref_gap"),
        formula=dense.forward_kl,
        term="reference",
        on_buckets=buckets.forward_kl,
    ),
    Dense(name="jsd", statistics=_OF_REFERENCE, formula=dense.before_mixture, term="mixture", on_buckets=buckets.jsd),
]
_BUILT_IN = tuple(DIVERGENCES)


def register_estimator(name: str, *, value: Callable[[Tensor], Tensor], slope: Callable[[Tensor], Tensor]) -> None:
    """Add a sampled estimator of your own. Everything that takes an estimator's name then takes `name` and `name+`.

    Call it in every process, before the name is used. Both functions work element by element on
    d = logprobs - ref_logprobs, in plain torch and not in place. Nothing bounds their results, so clamp what can
    overflow. They may give anything at masked tokens.

    Args:
        name: Lower-case letters, digits and underscores. A name that you have registered before gets the new functions.
        value: The estimate at each token.
        slope: Its derivative by d. A wrong one would fail silently, so it is compared with autograd's here, at a
            dozen points from -27 to 23. Both functions must be finite there, and at 0.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise ValueError(f"an estimator's name has lower-case letters, digits and underscores, got {name!r}")
    if any(name == known.name or name in known.aliases for known in _BUILT_IN):
        raise ValueError(f"there already is an estimator named {name}")
    _check_slope(name, value=value, slope=slope)
    DIVERGENCES[:] = [known for known in DIVERGENCES if known.name != name]
    DIVERGENCES.append(Sampled(name=name, formula=lambda d: Estimate(value=value(d), slope=slope(d))))


def _check_slope(name: str, *, value: Callable[[Tensor], Tensor], slope: Callable[[Tensor], Tensor]) -> None:
    # Uneven numbers, so that none lies on a kink. Every run starts at 0, which may be one.
    points = [-27.1, -11.3, -4.3, -1.7, -0.61, -0.037, 0.023, 0.41, 1.3, 3.9, 9.7, 23.3, 0.0]
    d = torch.tensor(points, dtype=torch.float64, device="cpu", requires_grad=True)
    results = {}
    with torch.enable_grad():
        for what, function in {"value": value, "slope": slope}.items():
            argument = d.clone()
            results[what] = result = function(argument)
            if not isinstance(result, Tensor) or result.shape != d.shape:
                raise ValueError(f"the {what} of {name} must return a tensor of its argument's shape")
            if not torch.equal(argument, d):
                raise ValueError(f"the {what} of {name} changes its argument in place")
            if not result.isfinite().all():
                raise ValueError(f"the {what} of {name} isn't finite at d = {d[~result.isfinite()][0]:g}")
        if not results["value"].requires_grad:
            raise ValueError(f"the value of {name} must be computed from its argument with torch's operations")
        (actual,) = torch.autograd.grad(results["value"].sum(), d)
    for point, got, wanted in zip(points, results["slope"].tolist(), actual.tolist(), strict=True):
        if point != 0 and not math.isclose(got, wanted, rel_tol=1e-6, abs_tol=1e-9):
            raise ValueError(
                f"the slope of {name} is {got:g} at d = {point:g}, but its value's derivative is {wanted:g}"
            )


def _names(kind: type[Divergence]) -> str:
    chosen = [divergence for divergence in DIVERGENCES if isinstance(divergence, kind)]
    names = [divergence.name for divergence in chosen]
    aliases = [alias for divergence in chosen for alias in divergence.aliases]
    return ", ".join([*names, *aliases])


def divergence_of(estimator: str) -> Divergence:
    """Find it by its name or an alias, in any letter case. The name of a sampled one may end in "+"."""
    name = estimator.lower() if isinstance(estimator, str) else ""
    for divergence in DIVERGENCES:
        bare = name.removesuffix("+") if isinstance(divergence, Sampled) else name
        if bare == divergence.name or bare in divergence.aliases:
            return divergence
    raise ValueError(
        f"unknown KL estimator {estimator!r}. Valid: {_names(Sampled)}, each with an optional '+'; "
        f"or, from the reference's logits or top k, {_names(Dense)}. "
        "One of your own needs register_estimator in this process."
    )


def canonical_estimator(estimator: str) -> str:
    """Resolve letter case and aliases: "MSE+" gives "k2+"."""
    name = divergence_of(estimator).name
    return f"{name}+" if estimator.endswith("+") else name


def is_dense(estimator: str | None) -> bool:
    """Say whether `estimator` needs the reference's distribution, and not just its logprobs of the labels."""
    return estimator is not None and isinstance(divergence_of(estimator), Dense)


def has_beta(estimator: str | None) -> bool:
    divergence = None if estimator is None else divergence_of(estimator)
    return isinstance(divergence, Dense) and divergence.mixes


def at_beta(estimator: str, jsd_beta: float) -> str:
    """Return the canonical name of `estimator` at this beta. The JSD's formula tends to 0 at both of its ends."""
    if has_beta(estimator) and jsd_beta in (0, 1):
        return REVERSE_KL if jsd_beta else FORWARD_KL
    return canonical_estimator(estimator)


def check_options(estimator: str, *, jsd_beta: float, rest: str) -> None:
    if isinstance(jsd_beta, bool) or not isinstance(jsd_beta, Real) or not 0 <= float(jsd_beta) <= 1:
        raise ValueError(f"jsd_beta must be a number from 0 to 1, got {jsd_beta!r}")
    check_choice("rest", rest, RESTS)
    if rest == "truncate" and has_beta(at_beta(estimator, jsd_beta)):
        raise ValueError("the JSD can't truncate its sum over the top k: take the rest as 'tail' or 'renormalize'")
    if rest == SAMPLED_REST and at_beta(estimator, jsd_beta) != REVERSE_KL:
        raise ValueError(f"a sampled rest estimates the reverse KL, so its estimator is {REVERSE_KL}, not {estimator}")
