"""This module has the peers of the forward KL, the JSD, top-k references and keep sets."""

import importlib.util
import os
import types
from functools import partial
from importlib import import_module
from unittest import mock

from torch import Tensor

from megatron_kl.app.bench import hidden_peers, megatron_path
from megatron_kl.app.bench.contenders import Contender, Function
from megatron_kl.app.bench.formulas import Outputs
from megatron_kl.app.bench.problem import Case, Problem

_MEGATRON_KL = "megatron.core.ops.mtp_kl_loss"


def _megatrons_kl_module(*, compiled: bool) -> types.ModuleType:
    """Megatron reads its switch on import, so each row runs the installed file as a module of its own."""
    spec = importlib.util.find_spec(_MEGATRON_KL)
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError(name=_MEGATRON_KL)
    module = importlib.util.module_from_spec(spec)
    with mock.patch.dict(os.environ, MTP_KD_DISABLE_COMPILE="0" if compiled else "1"):
        spec.loader.exec_module(module)
    return module


def _megatron_forward_kl(problem: Problem, *, compiled: bool) -> Function:
    divergence = _megatrons_kl_module(compiled=compiled).vocab_parallel_kl_div
    return lambda logits: Outputs(kl=divergence(logits, problem.ref_logits, tp_group=problem.group))


def _verl_top_k(problem: Problem) -> Function:
    megatron_path.tensor_parallel()
    # Its caller, compute_forward_kl_topk, only unpacks the teacher's jagged tensors.
    divergence = import_module("verl.trainer.distillation.megatron.losses")._VocabParallelKLDivergence
    no_clamp = None  # as in verl's YAML. A clamp costs it one more collective.
    k = problem.case.ref_top_k
    problem.notes.append(f"verl's loss always finds the student's top {k} too, for a metric. --top-k {k} times ours.")

    def run(logits: Tensor) -> Outputs:
        assert problem.ref_top is not None
        kl, *_ = divergence.apply(logits, problem.ref_top.logprobs, problem.ref_top.ids, no_clamp)
        return Outputs(kl=kl)

    return run


def _trl_keep_sets(problem: Problem) -> Function:
    head = import_module("trl.kernels").ChunkedLogProbFunction
    live = slice(problem.live_rows)
    settings = hidden_peers.trl_settings(problem, outputs=())
    no_bias = None

    def run(hidden: Tensor, weight: Tensor) -> Outputs:
        support = problem.padded_keep_ids[live]
        logprobs, *_ = head.apply(hidden[live], weight, no_bias, problem.labels[live], *settings.values(), support)
        return Outputs(logprobs=hidden_peers.padded(problem, logprobs))

    return run


def _megatron_peer(name: str, *, compiled: bool) -> Contender:
    build = partial(_megatron_forward_kl, compiled=compiled)
    return Contender(name=name, build=build, package="megatron.core", entropy=False, kl="exact")


_MEGATRON = (
    _megatron_peer("Megatron vocab_parallel_kl_div", compiled=True),
    _megatron_peer("Megatron vocab_parallel_kl_div, eager", compiled=False),
)
_VERL = Contender(name="verl top-k loss", build=_verl_top_k, package="verl", entropy=False, kl="any")
_TRL = Contender(name="TRL chunked head", build=_trl_keep_sets, package="trl", entropy=False, tensor_parallel=False)


def peers(case: Case) -> tuple[Contender, ...]:
    """Return the peers that compute the very same function."""
    forward_from_logits = case.op == "logits" and case.beta == 0
    if case.keep_size is not None:
        return (_TRL,) if case.op == "hidden" else ()
    if case.ref_top_k is not None:
        return (_VERL,) if forward_from_logits and case.rest == "truncate" else ()
    if case.op == "hidden":
        return hidden_peers.DIVERGENCES
    return _MEGATRON if forward_from_logits else ()
