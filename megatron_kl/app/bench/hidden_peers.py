"""Run the peers of `score_hidden` with their best settings. Those that can skip masked rows are told of them."""

from functools import cache, partial
from importlib import import_module

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_kl.app.bench import megatron_path
from megatron_kl.app.bench.contenders import Contender, Function
from megatron_kl.app.bench.formulas import Outputs
from megatron_kl.app.bench.problem import Problem

LIGER_FALLBACK = "Liger TP head ran its torch fallback: its kernels need liger-cute-kernels and bf16."
_TRL_VOCAB_CHUNK = 32768  # what TRL's own fused head passes


def _ref_logits(problem: Problem) -> Tensor | None:
    if not problem.case.exact:
        return None
    ref_hidden, ref_weight = problem.ref_operands
    return ref_hidden @ ref_weight.T


def _megatron(problem: Problem, *, entropy: bool) -> Function:
    parallel = megatron_path.tensor_parallel()

    def run(hidden: Tensor, weight: Tensor) -> Outputs:
        logits = parallel.copy_to_tensor_model_parallel_region(hidden) @ weight.T
        return megatron_path.score(problem, logits, _ref_logits(problem), fused=False, entropy=entropy)

    return run


def _verl_fused(problem: Problem) -> Function:
    head = import_module("verl.utils.kernel.linear_cross_entropy").linear_cross_entropy
    group = problem.group if problem.case.ranks > 1 else None
    temperature = 1.0
    reduction = "none"

    def run(hidden: Tensor, weight: Tensor) -> Outputs:
        # An autograd function's `apply`, which takes no keywords.
        logprobs, entropy = head(hidden, weight, problem.labels, temperature, reduction, group)
        return Outputs(logprobs=logprobs, entropy=entropy)

    return run


def _verl_chunked(problem: Problem) -> Function:
    head = import_module("verl.utils.experimental.torch_functional").FusedLinearForPPO()

    def run(hidden: Tensor, weight: Tensor) -> Outputs:
        logprobs, entropy = head(hidden, weight, problem.labels)
        return Outputs(logprobs=logprobs, entropy=entropy)

    return run


def _liger(problem: Problem) -> Function:
    head = import_module("liger_kernel.ops").LigerFusedLinearScaledCrossEntropyFunction

    def run(hidden: Tensor, weight: Tensor) -> Outputs:
        loss, entropy = head.apply(hidden, weight, problem.masked_labels, return_entropy=True)
        return Outputs(logprobs=-loss, entropy=entropy)

    return run


def _liger_with_loss(problem: Problem) -> Function:
    head = import_module("liger_kernel.transformers.fused_linear_cross_entropy").LigerFusedLinearCrossEntropyLoss()
    return lambda hidden, weight: Outputs(loss=head(weight, hidden, problem.masked_labels))


def _liger_divergence(problem: Problem) -> Function:
    head = import_module("liger_kernel.ops").LigerFusedLinearJSDFunction

    def run(hidden: Tensor, weight: Tensor) -> Outputs:
        return Outputs(loss=head.apply(hidden, weight, *problem.ref_operands, problem.masked_labels, problem.case.beta))

    return run


def _liger_compiled_divergence(problem: Problem) -> Function:
    module = import_module("liger_kernel.chunked_loss.jsd_loss")
    head = module.LigerFusedLinearJSDLoss(weight_hard_loss=0.0, weight_soft_loss=1.0, beta=problem.case.beta)
    return lambda hidden, weight: Outputs(loss=head(hidden, weight, *problem.ref_operands, problem.masked_labels))


@cache
def _start_ligers_native_kernels(*, tokens: int, hidden: int, width: int) -> bool:
    """Liger sizes their workspace once in a process. False means that it will fall back to plain torch."""
    runtime = import_module("liger_kernel.ops.configure")
    capacity = runtime.FusedLinearCrossEntropyConfig(
        max_tokens=tokens, hidden_size=hidden, local_vocab_size=width, group="tp"
    )
    return runtime.configure(process_groups={"tp": dist.group.WORLD}, flsce=capacity)


def _liger_parallel(problem: Problem) -> Function:
    head = import_module("liger_kernel.ops").LigerFusedLinearScaledCrossEntropyTPFunction
    options = problem.options
    native = _start_ligers_native_kernels(
        tokens=max(options.sizes("tokens")),
        hidden=max(options.sizes("hidden")),
        width=max(options.sizes("vocab")) // problem.case.ranks,
    )
    if not native or problem.dtype != torch.bfloat16:
        problem.notes.append(LIGER_FALLBACK)

    def run(hidden: Tensor, weight: Tensor) -> Outputs:
        loss, entropy = head.apply(hidden, weight, problem.masked_labels, tp_group=problem.group, return_entropy=True)
        return Outputs(logprobs=-loss, entropy=entropy)

    return run


def padded(problem: Problem, live: Tensor) -> Tensor:
    """TRL's heads take no mask: its trainers hand them the live rows alone."""
    return torch.nn.functional.pad(live, (0, problem.case.tokens - problem.live_rows))


def _trl_divergence(problem: Problem) -> Function:
    divergence = import_module("trl.kernels.chunked_divergence").ChunkedDivergenceFunction
    live = slice(problem.live_rows)
    no_bias = None
    beta = problem.case.beta

    def run(hidden: Tensor, weight: Tensor) -> Outputs:
        ref_hidden, ref_weight = problem.ref_operands
        # It gives no logprobs, and its entropy has no gradient.
        kl, _ = divergence.apply(hidden[live], weight, no_bias, ref_hidden[live], ref_weight, no_bias, beta)
        return Outputs(kl=padded(problem, kl))

    return run


def trl_settings(problem: Problem, *, outputs: tuple[str, ...]) -> dict[str, object]:
    """Return the settings for TRL's logprob's head, in the order of its arguments: `apply` takes no keywords."""
    return {
        "temperature": 1.0,
        "chunk_size": min(_TRL_VOCAB_CHUNK, problem.width),
        "final_logit_softcapping": None,
        "logit_scale": 1.0,
        "outputs": outputs,  # by default it computes four
    }


def _trl(problem: Problem) -> Function:
    head = import_module("trl.kernels").ChunkedLogProbFunction
    divergence = _trl_divergence(problem) if problem.case.exact else None
    live = slice(problem.live_rows)
    settings = trl_settings(problem, outputs=("entropy",))
    no_bias = None

    def run(hidden: Tensor, weight: Tensor) -> Outputs:
        logprobs, entropy, *_ = head.apply(hidden[live], weight, no_bias, problem.labels[live], *settings.values())
        kl = None if divergence is None else divergence(hidden, weight).kl
        return Outputs(logprobs=padded(problem, logprobs), entropy=padded(problem, entropy), kl=kl)

    return run


def _cut_cross_entropy(problem: Problem) -> Function:
    head = import_module("cut_cross_entropy").linear_cross_entropy

    def run(hidden: Tensor, weight: Tensor) -> Outputs:
        return Outputs(logprobs=-head(hidden, weight, problem.masked_labels, reduction="none"))

    return run


def _bare_gemms(problem: Problem) -> Function:
    @torch.no_grad()
    def run(hidden: Tensor, weight: Tensor) -> Outputs:
        _ref_logits(problem)
        logits = hidden @ weight.T
        if problem.case.backward:
            torch.mm(logits, weight)
            torch.mm(logits.T, hidden)
        return Outputs()

    return run


def _megatron_peer(name: str, *, entropy: bool) -> Contender:
    build = partial(_megatron, entropy=entropy)
    return Contender(name=name, build=build, package="megatron.core", entropy=entropy, kl="any")


# These take a mean over the tokens inside the head, so they have no per-token result to check.
_liger_mean = partial(Contender, package="liger_kernel", entropy=False, tensor_parallel=False, checked=False)

DIVERGENCES = (
    _liger_mean(name="Liger fused JSD, mean loss", build=_liger_divergence, kl="exact", needs="gpu"),
    _liger_mean(name="Liger compiled JSD, mean loss", build=_liger_compiled_divergence, kl="exact"),
    Contender(
        name="TRL chunked divergence, no logprobs",
        build=_trl_divergence,
        package="trl",
        entropy=False,
        kl="exact",
        tensor_parallel=False,
    ),
)
PEERS = (
    _megatron_peer("Megatron head + CE + entropy", entropy=True),
    Contender(name="verl fused head", build=_verl_fused, package="verl", entropy=True, needs="gpu"),
    Contender(name="verl chunked head", build=_verl_chunked, package="verl", entropy=True, tensor_parallel=False),
    Contender(name="Liger TP head", build=_liger_parallel, package="liger_kernel", entropy=True, needs="gpu"),
    Contender(name="Liger head", build=_liger, package="liger_kernel", entropy=True, tensor_parallel=False),
    Contender(name="TRL chunked head", build=_trl, package="trl", entropy=True, kl="any", tensor_parallel=False),
    Contender(name="bare GEMMs, all rows", build=_bare_gemms, package="torch", entropy=True, kl="any", checked=False),
    _megatron_peer("Megatron head + CE", entropy=False),
    _liger_mean(name="Liger fused CE, mean loss, no KL", build=_liger_with_loss, needs="triton"),
    *DIVERGENCES,
    Contender(
        name="Cut Cross-Entropy",
        build=_cut_cross_entropy,
        package="cut_cross_entropy",
        entropy=False,
        tensor_parallel=False,
        needs="gpu",
    ),
)
