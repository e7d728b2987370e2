"""Run the peers of `score_logits` with their best settings. Those that can skip masked rows are told of them."""

import inspect
from functools import partial
from importlib import import_module

import torch
from torch import Tensor

from megatron_kl._support import patched
from megatron_kl.app.bench import formulas, megatron_path
from megatron_kl.app.bench.contenders import Contender, Function, runs_triton
from megatron_kl.app.bench.formulas import Outputs
from megatron_kl.app.bench.problem import Problem


def _megatron(problem: Problem, *, fused: bool, entropy: bool) -> Function:
    return lambda logits: megatron_path.score(problem, logits, problem.ref_logits, fused=fused, entropy=entropy)


def _megatron_rl(problem: Problem) -> Function:
    parallel = megatron_path.tensor_parallel()
    # The gather allocates on CUDA's current device. CPU mode would redirect that, but it rules out torch.compile.
    redirected = {"current_device": lambda: "cpu"} if problem.device.type == "cpu" else {}

    def gather(shard: Tensor) -> Tensor:
        with patched(torch.cuda, **redirected):
            return parallel.gather_from_tensor_model_parallel_region(shard[:, None]).squeeze(1)

    def run(logits: Tensor) -> Outputs:
        ref_logits = None if problem.ref_logits is None else gather(problem.ref_logits)
        return formulas.by_definition(gather(logits), problem.labels, ref_logits, entropy=False)

    return run


def _verl(problem: Problem) -> Function:
    megatron_path.tensor_parallel()
    verl = import_module("verl.utils.megatron.tensor_parallel")

    def run(logits: Tensor) -> Outputs:
        logits = logits.float()  # as Megatron's half-precision wrapper hands them to verl
        copy = logits.clone()  # both functions overwrite their input
        entropy = verl.vocab_parallel_entropy(logits)
        return Outputs(logprobs=verl.vocab_parallel_log_probs_from_logits(copy, problem.labels), entropy=entropy)

    return run


def _compiled(problem: Problem, *, entropy: bool) -> Function:
    estimator = problem.case.estimator

    @torch.compile(dynamic=False, fullgraph=True)
    def formula(logits: Tensor, labels: Tensor, ref_logits: Tensor | None, ref_logprobs: Tensor) -> Outputs:
        outputs = formulas.by_sums(logits, labels, ref_logits, entropy=entropy)
        return formulas.with_kl(outputs, estimator, ref_logprobs)

    return lambda logits: formula(logits, problem.labels, problem.ref_logits, problem.ref_logprobs)


def _trl(problem: Problem) -> Function:
    # TRL's trainers take its kernel on a GPU and plain torch elsewhere. A rehearsal has to ask for the kernel.
    module = import_module("trl.kernels" if runs_triton(problem) else "trl.trainer.utils")
    row_mask = problem.mask if problem.case.masked else None

    def run(logits: Tensor) -> Outputs:
        logprobs, entropy = module.selective_log_softmax_and_entropy(logits, problem.labels, row_mask=row_mask)
        return Outputs(logprobs=logprobs, entropy=entropy)

    return run


def _liger(problem: Problem) -> Function:
    module = import_module("liger_kernel.transformers.vocab_parallel_cross_entropy")
    cross_entropy = module.LigerVocabParallelCrossEntropy()

    def run(logits: Tensor) -> Outputs:
        loss = cross_entropy(logits[:, None], problem.masked_labels[:, None], tp_group=problem.group)
        return Outputs(logprobs=-loss.flatten())

    return run


def _liger_grpo(problem: Problem) -> Function:
    grpo_loss = import_module("liger_kernel.transformers.grpo_loss").triton_grpo_loss

    def run(logits: Tensor) -> Outputs:
        # It has its loss built in and scores all rows but the last, so its result can't be checked against ours.
        ref_logprobs = problem.ref_logprobs[None, :-1]
        loss, *_ = grpo_loss(
            logits[None],
            old_logp=ref_logprobs,
            ref_logp=ref_logprobs,
            completion_ids=problem.labels[None, :-1],
            advantages=ref_logprobs.new_ones(1),
            completion_mask=problem.mask[None, :-1].int(),
            temperature=1.0,
            inplace=True,
        )
        return Outputs(kl=torch.nn.functional.pad(loss[0], (0, 1)))

    return run


def _quack(problem: Problem) -> Function:
    cross_entropy = import_module("quack.cross_entropy").cross_entropy

    def run(logits: Tensor) -> Outputs:
        return Outputs(logprobs=-cross_entropy(logits, problem.masked_labels, reduction="none", inplace_backward=True))

    return run


def _transformer_engine(problem: Problem) -> Function:
    cross_entropy = import_module("transformer_engine.pytorch.cross_entropy").parallel_cross_entropy
    if "overwrite_input" in inspect.signature(cross_entropy).parameters:
        cross_entropy = partial(cross_entropy, overwrite_input=True)  # or forward copies the logits

    def run(logits: Tensor) -> Outputs:
        loss = cross_entropy(logits[:, None], problem.masked_labels[:, None], dist_process_group=problem.group)
        return Outputs(logprobs=-loss.flatten())

    return run


def _megatron_peer(name: str, *, fused: bool, entropy: bool) -> Contender:
    build = partial(_megatron, fused=fused, entropy=entropy)
    return Contender(name=name, build=build, package="megatron.core", entropy=entropy, kl="any")


def _compiled_peer(*, entropy: bool) -> Contender:
    build = partial(_compiled, entropy=entropy)
    return Contender(
        name="torch.compile", build=build, package="torch", entropy=entropy, kl="any", tensor_parallel=False
    )


PEERS = (
    _megatron_peer("Megatron CE + entropy", fused=False, entropy=True),
    _megatron_peer("Megatron fused CE + entropy", fused=True, entropy=True),
    Contender(name="verl logprob + entropy", build=_verl, package="verl", entropy=True),
    Contender(name="TRL logprob + entropy", build=_trl, package="trl", entropy=True, tensor_parallel=False),
    _compiled_peer(entropy=True),
    _megatron_peer("Megatron CE", fused=False, entropy=False),
    _megatron_peer("Megatron fused CE", fused=True, entropy=False),
    Contender(
        name="Megatron RL: gather, log-softmax", build=_megatron_rl, package="megatron.core", entropy=False, kl="any"
    ),
    _compiled_peer(entropy=False),
    Contender(name="Liger vocab-parallel CE", build=_liger, package="liger_kernel", entropy=False, needs="triton"),
    Contender(
        name="Liger GRPO loss",
        build=_liger_grpo,
        package="liger_kernel",
        entropy=False,
        kl="k3",
        tensor_parallel=False,
        needs="triton",
        checked=False,
    ),
    Contender(name="quack", build=_quack, package="quack", entropy=False, tensor_parallel=False, needs="gpu"),
    Contender(
        name="Transformer Engine", build=_transformer_engine, package="transformer_engine", entropy=False, needs="gpu"
    ),
)
