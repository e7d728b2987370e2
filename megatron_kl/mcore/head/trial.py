"""Run an output layer forward and backward on a few random rows, and leave no trace of that in the model."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_kl._support import patched
from megatron_kl.distributed import groups
from megatron_kl.mcore import core
from megatron_kl.mcore.head.lazy_logits import AutogradMode
from megatron_kl.mcore.head.operands import Operands
from megatron_kl.mcore.head.output_layer import projections
from megatron_kl.mcore.model.chunks import Chunks

_ROWS = 4
# With these, Megatron's and Transformer Engine's layers add to main_grad by themselves.
_ACCUMULATING = ("gradient_accumulation_fusion", "fuse_wgrad_accumulation")
_SKETCH_WIDTH = 8  # a matrix's gradient is compared through its product with so many random columns
_GRADIENT_ROUNDINGS = 4  # a gradient is rounded on the way there and on the way back


class Outcome(NamedTuple):
    """These are in fp32. A gradient that doesn't arrive is None."""

    logits: Tensor
    gradients: dict[str, Tensor | None]


class Trial:
    """Each run is a collective over the tensor-parallel ranks. `model` is the language model."""

    def __init__(self, chunks: Chunks, model: Any) -> None:
        self._chunks = chunks
        self._model = model
        self._layer = model.output_layer
        self._tied = model.shared_embedding_or_output_weight() if model.share_embeddings_and_output_weights else None
        self._weight = projections(self._layer)[0].weight if self._tied is None else self._tied
        self._inputs: dict[str, Tensor] = {}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Surround one run. Each gets the same random draws, and stand-ins for the parameters and buffers."""
        modes = {module: module.training for module in self._model.modules()}
        with self._chunks.scoring(), torch.inference_mode(False), torch.enable_grad(), contextlib.ExitStack() as stack:
            hidden = _noise(_ROWS, 1, self._weight.shape[1], like=self._weight).requires_grad_()
            self._inputs = {"the hidden states": hidden}
            if self._tied is not None:
                self._inputs["the tied weight"] = _stand_in(self._tied)
            for module, is_training in modes.items():
                # DDP's hooks would start a gather of parameters that no forward pass is there to finish.
                stack.enter_context(patched(module, training=is_training, _forward_pre_hooks={}))
            for prefix, module in self._layer.named_modules(prefix="output_layer"):
                parameters = {name: None if p is None else _stand_in(p) for name, p in module._parameters.items()}
                self._inputs |= {f"{prefix}.{name}": p for name, p in parameters.items() if p is not None}
                attributes = {
                    "_parameters": parameters,
                    "_buffers": {name: None if b is None else b.clone() for name, b in module._buffers.items()},
                    **{name: False for name in _ACCUMULATING if name in vars(module)},
                }
                stack.enter_context(patched(module, **attributes))
            yield

    def logits(self) -> Tensor:
        """Return what the layer returns."""
        weight = self._inputs.get("the tied weight")
        return self._layer(self._inputs["the hidden states"], weight=weight, runtime_gather_output=False)[0]

    def modes_at_loss(self) -> list[AutogradMode]:
        """Return autograd's mode wherever `_postprocess` takes a loss. One that needs more input shows none."""
        modes = []
        hidden = self._inputs["the hidden states"]
        length = _ROWS * (groups.size(self._chunks.tp) if self._model.config.sequence_parallel else 1)
        labels = torch.zeros(1, length, dtype=torch.long, device=hidden.device)
        unused = dict.fromkeys(("position_ids", "rotary_pos_emb", "rotary_pos_cos", "rotary_pos_sin"))

        def loss(labels: Tensor, logits: Tensor, **_: Any) -> Tensor:
            modes.append(AutogradMode.now())
            return logits[..., 0].T.float()

        with (
            patched(self._model, compute_language_model_loss=loss),
            patched(self._model.config, mtp_num_layers=None),
            contextlib.suppress(Exception),
        ):
            self._model._postprocess(hidden_states=hidden, input_ids=labels, labels=labels, **unused)
        return modes

    def as_fused(self, operands: Operands) -> Tensor:
        """Return the logits that the fused head takes `operands` for, with its sum of their gradient over the ranks."""
        tensor_parallel = core("tensor_parallel")
        spread = tensor_parallel.copy_to_tensor_model_parallel_region
        if operands.sequence_parallel:
            spread = tensor_parallel.gather_from_sequence_parallel_region
        return operands.product(spread(operands.hidden, group=self._chunks.tp))

    def outcome(self, logits: Tensor) -> Outcome:
        """Run backward from `logits`. Unlike `backward`, `grad` writes to no .grad and calls none of DDP's hooks."""
        trained = {name: tensor for name, tensor in self._inputs.items() if tensor.requires_grad}
        upstream = _noise(*logits.shape, like=logits, seed=1 + groups.rank(self._chunks.tp))
        gradients = torch.autograd.grad(logits, list(trained.values()), upstream, allow_unused=True)
        return Outcome(logits.detach().float(), dict(zip(trained, map(_sketch, gradients), strict=True)))

    def difference(self, own: Outcome, fused: Outcome) -> str | None:
        """Say what differs by more than rounding, with its verb."""
        # The layer rounds a few times where we round once, and in fp32 it may use TF32.
        rounding = max(torch.finfo(self._weight.dtype).eps, 1e-3)
        if _differ(own.logits, fused.logits, tolerance=rounding):
            return "logits differ"
        for name, gradient in own.gradients.items():
            if _differ(gradient, fused.gradients[name], tolerance=_GRADIENT_ROUNDINGS * rounding):
                return f"gradient for {name} differs"
        return None


def _noise(*shape: int, like: Tensor, seed: int = 0) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, device="cpu").to(like.device, like.dtype)


def _stand_in(parameter: Tensor) -> Tensor:
    """It shares the values and Megatron's attributes, but has no hooks and no main_grad."""
    stand_in = torch.nn.Parameter(parameter.detach(), requires_grad=parameter.requires_grad)
    vars(stand_in).update({name: value for name, value in vars(parameter).items() if name != "main_grad"})
    return stand_in


def _sketch(gradient: Tensor | None) -> Tensor | None:
    """A weight's gradient is too large to keep through the second run."""
    if gradient is None:
        return None
    if gradient.dim() == 2:
        width = gradient.shape[1]
        gradient = gradient @ (_noise(width, _SKETCH_WIDTH, like=gradient, seed=2**16) / width**0.5)
    return gradient.float()


def _differ(own: Tensor | None, fused: Tensor | None, *, tolerance: float) -> bool:
    if own is None or fused is None:
        return own is not fused
    return own.shape != fused.shape or bool((own - fused).norm() > tolerance * fused.norm())
