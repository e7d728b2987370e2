"""This package's ops and their peers, each as a function from the inputs to (logprobs, entropy, k3)."""

import dataclasses
import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_kl._support import patched
from megatron_kl.app.bench.problem import Problem
from megatron_kl.ops import groups
from megatron_kl.ops.hidden import score_hidden
from megatron_kl.ops.logits import score_logits

OURS = "megatron-kl"
Outputs = tuple[Tensor, Tensor | None, Tensor | None]
Function = Callable[..., tuple[Any, ...]]


@dataclasses.dataclass(frozen=True)
class Contender:
    """`build` imports the real package. A k3 of None is added in plain torch."""

    name: str
    build: Callable[[Problem], Function]
    entropy: bool
    tensor_parallel: bool = True
    gpu_only: bool = False
    checked: bool = True
    graph: bool = False


def _megatron(module: str = "tensor_parallel") -> Any:
    state = importlib.import_module("megatron.core.parallel_state")
    if not state.model_parallel_is_initialized():
        state.initialize_model_parallel(dist.get_world_size())
    return importlib.import_module(f"megatron.core.{module}")


def _ours(op: Callable[..., Any], entropy: bool, **settings: Any) -> Callable[[Problem], Function]:
    def build(p: Problem) -> Function:
        def run(*inputs: Tensor) -> Outputs:
            given = {"ref_logprobs": p.ref_logprobs, "mask": p.mask, "tp_group": p.group}
            scores = op(*inputs, p.labels, entropy=entropy, **given, **settings)
            return scores.logprobs, scores.entropy, scores.kl

        return run

    return build


def _megatron_cross_entropy(fused: bool, entropy: bool) -> Callable[[Problem], Function]:
    def build(p: Problem) -> Function:
        parallel = _megatron()

        def entropy_of(logits: Tensor) -> Tensor:
            maximum = groups.all_reduce(logits.detach().amax(1, keepdim=True).float(), p.group, dist.ReduceOp.MAX)
            shifted = logits - maximum
            weights = shifted.exp()
            total, moment = parallel.reduce_from_tensor_model_parallel_region(
                torch.stack([weights.sum(1), (weights * shifted).sum(1)])
            )
            return total.log() - moment / total

        def run(logits: Tensor) -> Outputs:
            first = entropy_of(logits) if entropy else None  # before the cross-entropy overwrites fp32 logits
            if fused:
                function = _megatron("fusions.fused_cross_entropy").fused_vocab_parallel_cross_entropy
                return -function(logits[:, None], p.labels[:, None], p.group)[:, 0], first, None
            return -parallel.vocab_parallel_cross_entropy(logits, p.labels), first, None

        return run

    return build


def _megatron_head(entropy: bool) -> Callable[[Problem], Function]:
    def build(p: Problem) -> Function:
        rest, copy = _megatron_cross_entropy(False, entropy)(p), _megatron().copy_to_tensor_model_parallel_region
        return lambda hidden, weight: rest(copy(hidden) @ weight.T)

    return build


def _megatron_rl(p: Problem) -> Function:
    parallel = _megatron()

    # The gather allocates on CUDA's current device. CPU mode would redirect that, but it rules out torch.compile.
    redirected = {"current_device": lambda: "cpu"} if p.device.type == "cpu" else {}

    def run(logits: Tensor) -> Outputs:
        with patched(torch.cuda, **redirected):
            gathered = parallel.gather_from_tensor_model_parallel_region(logits[:, None])[:, 0]
        return gathered.log_softmax(1).gather(1, p.labels[:, None])[:, 0], None, None

    return run


def _verl(p: Problem) -> Function:
    _megatron()
    module = importlib.import_module("verl.utils.megatron.tensor_parallel")

    def run(logits: Tensor) -> Outputs:
        logits = logits.float()  # as Megatron's half-precision wrapper hands them to verl
        copy = logits.clone()
        entropy = module.vocab_parallel_entropy(logits)
        return module.vocab_parallel_log_probs_from_logits(copy, p.labels), entropy, None

    return run


def _compiled(entropy: bool) -> Callable[[Problem], Function]:
    def formula(logits: Tensor, labels: Tensor, ref: Tensor) -> Outputs:
        everything = logits.float().log_softmax(1)
        logprobs = everything.gather(1, labels[:, None])[:, 0]
        k3 = (ref - logprobs).exp() - (ref - logprobs) - 1
        return logprobs, -(everything.exp() * everything).sum(1) if entropy else None, k3

    def build(p: Problem) -> Function:
        function = torch.compile(formula, dynamic=False)
        return lambda logits: function(logits, p.labels, p.ref_logprobs)

    return build


def _cross_entropy(module: str, call: Callable[..., Tensor]) -> Callable[[Problem], Function]:
    def build(p: Problem) -> Function:
        package = importlib.import_module(module)
        return lambda *inputs: (-call(package, p, *inputs).flatten(), None, None)

    return build


def _liger(package: Any, p: Problem, logits: Tensor) -> Tensor:
    return package.LigerVocabParallelCrossEntropy()(logits[:, None], p.labels[:, None], p.group)


def _quack(package: Any, p: Problem, logits: Tensor) -> Tensor:
    return package.cross_entropy(logits, p.labels, reduction="none", inplace_backward=True)


def _transformer_engine(package: Any, p: Problem, logits: Tensor) -> Tensor:
    return package.parallel_cross_entropy(logits[:, None], p.labels[:, None], 0.0, False, p.group)


def _cut_cross_entropy(package: Any, p: Problem, hidden: Tensor, weight: Tensor) -> Tensor:
    return package.linear_cross_entropy(hidden, weight, p.labels.masked_fill(~p.mask, -100), reduction="none")


def _liger_grpo(p: Problem) -> Function:
    loss = importlib.import_module("liger_kernel.transformers.grpo_loss").triton_grpo_loss

    def run(logits: Tensor) -> Outputs:
        # It has its loss built in and scores all rows but the last, so its result can't be checked against ours.
        ref, labels, mask = (x[None, :-1].contiguous() for x in (p.ref_logprobs, p.labels, p.mask.int()))
        per_token = loss(logits[None], ref, ref, labels, ref.new_ones(1), mask, temperature=1.0, inplace=True)[0]
        padded = torch.nn.functional.pad(per_token[0], (0, 1))
        return padded, None, padded

    return run


def _verl_fused_head(p: Problem) -> Function:
    function = importlib.import_module("verl.utils.kernel.linear_cross_entropy").linear_cross_entropy
    group = p.group if p.ranks > 1 else None
    return lambda hidden, weight: (*function(hidden, weight, p.labels, 1.0, "none", group), None)


def _verl_chunked_head(p: Problem) -> Function:
    function = importlib.import_module("verl.utils.experimental.torch_functional").FusedLinearForPPO()
    return lambda hidden, weight: (*function(hidden, weight, p.labels), None)


def _bare_gemms(p: Problem) -> Function:
    @torch.no_grad()
    def run(hidden: Tensor, weight: Tensor) -> Outputs:
        logits = hidden @ weight.T
        if p.backward:
            torch.mm(logits, weight)
            torch.mm(logits.T, hidden)
        return p.ref_logprobs, None, p.ref_logprobs

    return run


def contenders(op: str, cuda_graph: bool) -> list[Contender]:
    """With and without entropy, the first of ours is what the others are compared with."""
    if op == "hidden":
        return [
            Contender(OURS, _ours(score_hidden, True), True),
            Contender(f"{OURS}, recompute", _ours(score_hidden, True, recompute=True), True),
            Contender("Megatron head + CE + entropy", _megatron_head(True), True),
            Contender("verl fused head", _verl_fused_head, True, gpu_only=True),
            Contender("verl chunked head", _verl_chunked_head, True, tensor_parallel=False),
            Contender("bare GEMMs, all rows", _bare_gemms, True, checked=False),
            Contender(OURS, _ours(score_hidden, False), False),
            Contender("Megatron head + CE", _megatron_head(False), False),
            Contender("Cut Cross-Entropy", _cross_entropy("cut_cross_entropy", _cut_cross_entropy), False, False, True),
        ]
    graph = Contender(f"{OURS}, CUDA graph", _ours(score_logits, True, inplace=True), True, graph=True)
    liger = _cross_entropy("liger_kernel.transformers.vocab_parallel_cross_entropy", _liger)
    engine = _cross_entropy("transformer_engine.pytorch.cross_entropy", _transformer_engine)
    return [
        Contender(f"{OURS}, in place", _ours(score_logits, True, inplace=True), True),
        Contender(OURS, _ours(score_logits, True), True),
        *[graph] * cuda_graph,
        Contender("Megatron CE + entropy", _megatron_cross_entropy(False, True), True),
        Contender("Megatron fused CE + entropy", _megatron_cross_entropy(True, True), True),
        Contender("verl logprob + entropy", _verl, True),
        Contender("torch.compile", _compiled(True), True, tensor_parallel=False),
        Contender(f"{OURS}, in place", _ours(score_logits, False, inplace=True), False),
        Contender("Megatron CE", _megatron_cross_entropy(False, False), False),
        Contender("Megatron fused CE", _megatron_cross_entropy(True, False), False),
        Contender("Megatron RL: gather, log-softmax", _megatron_rl, False),
        Contender("torch.compile", _compiled(False), False, tensor_parallel=False),
        Contender("Liger vocab-parallel CE", liger, False, gpu_only=True),
        Contender("Liger GRPO loss", _liger_grpo, False, tensor_parallel=False, gpu_only=True, checked=False),
        Contender("quack", _cross_entropy("quack.cross_entropy", _quack), False, tensor_parallel=False, gpu_only=True),
        Contender("Transformer Engine", engine, False, gpu_only=True),
    ]
