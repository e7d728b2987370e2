"""Enter a user's function as a contender. It gets the arguments of our own ops."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from megatron_kl.app import user_code
from megatron_kl.app.bench import ours
from megatron_kl.app.bench.contenders import Contender, Inputs
from megatron_kl.app.bench.formulas import OUTPUT_NAMES, Outputs
from megatron_kl.app.bench.problem import Problem
from megatron_kl.ops.request import Scores

UsersFunction = Callable[..., object]
# A function may leave these out: it has them built in, or they only save work.
_OPTIONAL = ("mask", "entropy", "estimator", "jsd_beta", "rest", "ref_logprobs")


def load(specs: Sequence[str]) -> dict[str, UsersFunction]:
    """Import each `file.py:function`."""
    for spec in specs:
        if spec.endswith(".py") or ":" not in spec:
            raise ValueError(f"--only {spec} names no function: write a contender as file.py:function")
    functions = {spec: user_code.load_function(spec, kind="contender") for spec in specs}
    _check_siblings({Path(spec.rpartition(":")[0]).resolve().parent for spec in specs if ".py:" in spec})
    return functions


def _check_siblings(folders: set[Path]) -> None:
    """Two versions of a kernel, each in its folder, would both get the first one's helpers."""
    for path in (path for folder in folders for path in folder.glob("*.py")):
        imported = Path(getattr(sys.modules.get(path.stem), "__file__", None) or path).resolve()
        if imported.parent in folders and imported != path.resolve():
            raise ValueError(f"{imported} hides {path}, since Python has one module of each name: rename one of them")


def contender(spec: str, function: UsersFunction, problem: Problem) -> Contender:
    """Raise unless the function can be called with what the problem consists of."""
    names = _keyword_names(spec, function, problem)
    return Contender(
        name="".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in spec),
        build=lambda _: functools.partial(_call, function),
        inputs=functools.partial(_inputs, names=names),
        package=None,
        entropy=False,
        kl="any",
    )


def _keywords(problem: Problem) -> dict[str, Any]:
    common = {"mask": problem.mask, "tp_group": problem.group, "entropy": problem.options.entropy}
    return {**common, **ours.request(problem)}


def _keyword_names(spec: str, function: UsersFunction, problem: Problem) -> list[str]:
    """Return the keywords that the function takes."""
    offered = list(_keywords(problem))
    positional = ["logits", "labels"] if problem.case.op == "logits" else ["hidden", "weight", "labels"]
    needed = [name for name in offered if name not in _OPTIONAL and (name != "tp_group" or problem.case.ranks > 1)]
    try:
        signature = inspect.signature(function)
        takes_all = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
        names = [name for name in offered if takes_all or name in needed or name in signature.parameters]
        signature.bind(*positional, **dict.fromkeys(names))
    except (TypeError, ValueError) as error:
        optional = ", ".join(name for name in offered if name not in needed)
        raise ValueError(
            f"{spec} doesn't fit this problem: {error}. It has to be a Python function that takes "
            f"({', '.join([*positional, *needed])}), and it may also take {optional}."
        ) from None
    return names


def _inputs(problem: Problem, *, names: list[str]) -> Inputs:
    """Every tensor is a copy. As in a model, the operands aren't leaves, and so may be changed in place."""
    leaves = [operand.detach().requires_grad_(problem.case.backward) for operand in problem.operands]
    offered = _keywords(problem)
    return Inputs(
        leaves=leaves,
        arguments=[tensor.clone() for tensor in (*leaves, problem.labels)],
        keywords={
            name: offered[name].clone() if isinstance(offered[name], Tensor) else offered[name] for name in names
        },
    )


def _call(function: UsersFunction, *arguments: Tensor, **keywords: Any) -> Outputs:
    try:
        result = function(*arguments, **keywords)
    except SystemExit as error:
        raise RuntimeError(f"it called exit({error.code!r})") from error
    if isinstance(result, Tensor):
        return Outputs(logprobs=result)
    if isinstance(result, Scores):
        return ours.outputs_of(result)
    if not isinstance(result, Mapping) or not result.keys() <= set(OUTPUT_NAMES):
        found = f"the keys {list(result)}" if isinstance(result, Mapping) else f"a {type(result).__name__}"
        raise TypeError(f"return the logprobs, or a dict of any of {', '.join(OUTPUT_NAMES)}, and not {found}")
    for name, value in result.items():
        if not isinstance(value, Tensor | None):
            raise TypeError(f"{name} has to be a tensor, and not a {type(value).__name__}")
    return Outputs(**result)
