"""Kinds of model that people run, each as an edit of a GPTModel. For use on a rank.

Megatron Bridge needs Transformer Engine, so its multimodal wrapper, capped head and LoRA layer have stand-ins of the
same shape here. PEFT's classes are the real ones.
"""

import copy
import functools

import torch
import torch.utils.checkpoint
from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer.module import MegatronModule


def _normal(weight):
    return torch.nn.init.normal_(weight, std=0.1)


class Multimodal(MegatronModule):
    """A vision tower, on the first stage, whose output joins the language model's embeddings."""

    def __init__(self, model):
        super().__init__(model.config)
        self.language_model = model
        for name in ("pre_process", "post_process", "share_embeddings_and_output_weights", "model_type", "vp_stage"):
            setattr(self, name, getattr(model, name))
        if model.pre_process:
            size = model.config.hidden_size
            self.vision_model = torch.nn.Linear(size, size, bias=False, dtype=model.config.params_dtype)
            self.vision_model.weight.data.copy_(torch.randn(size, size, generator=torch.Generator().manual_seed(0)) / 9)
            self.vision_model.weight.sequence_parallel = model.config.sequence_parallel

    def set_input_tensor(self, tensor):
        self.language_model.set_input_tensor(tensor)

    def shared_embedding_or_output_weight(self):
        return self.language_model.shared_embedding_or_output_weight()

    def forward(self, input_ids, position_ids=None, attention_mask=None, labels=None, loss_mask=None, **options):
        if attention_mask is not None and attention_mask.dim() == 2:  # verl leaves the packing to such a model
            input_ids = input_ids[attention_mask][None]
        embedded = None
        if self.pre_process:
            embedded = self.language_model.embedding(input_ids, position_ids)
            embedded = embedded + self.vision_model(embedded)
        labels = None if labels is None else labels.clone()
        return self.language_model.forward(
            input_ids, position_ids, None, decoder_input=embedded, labels=labels, loss_mask=loss_mask, **options
        )


def _subclass(model, kind):
    model.__class__ = kind


class _PassesOn(GPTModel):
    def forward(self, *args, labels=None, **options):
        return super().forward(*args, labels=labels, **options)


class _CapsInForward(GPTModel):
    def transform(self, logits):
        return 2 * torch.tanh(logits / 2)

    def forward(self, *args, labels=None, **options):
        output = super().forward(*args, **options)
        if not self.post_process:
            return output
        logits = self.transform(output)
        return logits if labels is None else self.compute_language_model_loss(labels, logits.transpose(0, 1).clone())


class _EditsInPlace(_CapsInForward):
    def transform(self, logits):
        doubled = 2 * logits
        logits[..., ::3] -= 1
        return logits + doubled


def head(transform=None, **attributes):
    """A subclass of the output layer, which applies `transform(layer, logits)`."""

    def forward(self, *args, **options):
        logits, bias = ColumnParallelLinear.forward(self, *args, **options)
        return logits if transform is None else transform(self, logits), bias

    def edit(model):
        if model.post_process:
            _subclass(model.output_layer, type("Head", (ColumnParallelLinear,), {"forward": forward, **attributes}))

    return edit


class _HalvedGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, logits: logits.clone())
    backward = staticmethod(lambda ctx, grad: grad / 2)


class _HalvedGradientOfTheSameTensor(_HalvedGradient):
    forward = staticmethod(lambda ctx, logits: logits)


class _OwnGradientInForward(_CapsInForward):
    def transform(self, logits):
        return _HalvedGradient.apply(logits)


def disguised(gemm):
    """A head whose product is `gemm(stock, options)`, under the name of Megatron's."""
    stock = ColumnParallelLinear._forward_impl
    forward = functools.wraps(stock)(lambda self, **options: gemm(functools.partial(stock, self), options))
    return head(_forward_impl=forward)


def _hooked(logits):
    if logits.requires_grad:
        logits.register_hook(lambda grad: grad / 2)
    return logits


def megatrons_checkpoint(function, hidden):
    return tensor_parallel.checkpoint(function, False, hidden)


def torchs_checkpoint(function, hidden):
    return torch.utils.checkpoint.checkpoint(function, hidden, use_reentrant=False)


def _checkpointed(checkpoint, *, least_rows=1):
    """The head's product is recomputed in backward, with a step before it that saves a tensor too."""

    def forward(self, hidden, **options):
        def product(hidden):
            return ColumnParallelLinear.forward(self, hidden.tanh(), **options)[0]

        return (checkpoint(product, hidden) if hidden.shape[1] >= least_rows else product(hidden)), None

    return head(forward=forward)


def _half_without_gradient(self, hidden, **options):
    with torch.no_grad():
        fixed = ColumnParallelLinear.forward(self, hidden, **options)[0]
    return (fixed + ColumnParallelLinear.forward(self, hidden, **options)[0]) / 2, None


class _EditsAView(_CapsInForward):
    def transform(self, logits):
        logits = logits.clone()
        logits.transpose(0, 1).mul_(2)
        return logits


def with_weight_hook(model):
    """Only every other token's row is trained, as when tokens are added to a model."""
    if model.post_process:
        weight = model.output_layer.weight
        weight.register_hook(lambda grad: grad * (torch.arange(len(weight)) % 2)[:, None])


def _with_gate(model):
    """It is exactly the plain head at the start, and stops being that as it trains."""
    head(lambda layer, logits: logits + layer.gate * logits.square())(model)
    if model.post_process:
        model.output_layer.gate = torch.nn.Parameter(torch.zeros(model.output_layer.output_size_per_partition))


def _with_bias(model):
    if model.post_process:
        layer = model.output_layer
        layer.bias = torch.nn.Parameter(torch.linspace(-1, 1, layer.output_size_per_partition))


class LoRALinear(MegatronModule):
    """Around a column-parallel layer. The adapter works on the whole sequence."""

    def __init__(self, layer, rank=4, in_place=False):
        super().__init__(layer.config)
        config = copy.copy(layer.config)
        config.sequence_parallel, config.perform_initialization = False, True
        shared = {"config": config, "init_method": _normal, "bias": False}
        self.to_wrap, self.enabled, self.in_place = layer, True, in_place
        self.linear_in = ColumnParallelLinear(
            layer.input_size, rank, gather_output=True, disable_grad_reduce=layer.sequence_parallel, **shared
        )
        self.linear_out = ColumnParallelLinear(rank, layer.output_size, **shared)
        self.linear_out.weight.data.zero_()

    weight = property(lambda self: self.to_wrap.weight)

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        """The wrapped layer keeps its keys."""
        entries = {}
        for name, layer in {"": self.to_wrap, "linear_in.": self.linear_in, "linear_out.": self.linear_out}.items():
            entries |= layer.sharded_state_dict(prefix + name, sharded_offsets, metadata)
        return entries

    def _load_from_state_dict(self, state, prefix, *_):
        for name in ("weight", "_extra_state"):
            if prefix + name in state:
                state[f"{prefix}to_wrap.{name}"] = state.pop(prefix + name)

    def forward(self, hidden, *args, **options):
        output, bias = self.to_wrap(hidden, *args, **options)
        if not self.enabled:
            return output, bias
        if self.to_wrap.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden)
        update = self.linear_out(self.linear_in(hidden)[0])[0] * 2.0
        if self.in_place:  # as Megatron Bridge 0.8.0 does
            output = output.clone()
            output.add_(update.reshape(output.shape))
            return output, bias
        return output + update.reshape(output.shape), bias


def with_lora(model, in_place=False):
    """On the head and on each layer's first MLP projection, with all else frozen."""
    model.requires_grad_(False)
    for layer in model.decoder.layers:
        layer.mlp.linear_fc1 = LoRALinear(layer.mlp.linear_fc1)
    if model.post_process:
        model.output_layer = LoRALinear(model.output_layer, in_place=in_place)


def with_peft(model, targets=("linear_qkv", "output_layer")):
    import peft
    from peft.tuners.lora.tp_layer import LoraParallelLinear

    config = copy.copy(model.config)
    config.perform_initialization, config.init_method = True, _normal
    lora = peft.LoraConfig(r=4, target_modules=list(targets), init_lora_weights=False)
    # PEFT 0.22 fails to dispatch to this class of its own, to initialise it, and to unpack Megatron's (output, bias).
    layer = functools.partial(LoraParallelLinear, backend=tensor_parallel, megatron_config=config)
    lora._register_custom_module({ColumnParallelLinear: layer})
    torch.manual_seed(0)
    wrapped = peft.get_peft_model(model, lora)
    for module in wrapped.modules():
        if isinstance(module, LoraParallelLinear):
            second = module.lora_B["default"]
            second.weight.data.zero_()
            second.forward = lambda hidden, forward=second.forward: forward(hidden)[0]
    return wrapped


def with_mtp(model, depth=2, has_block=None):
    from megatron.core.transformer import multi_token_prediction as mtp
    from megatron.core.transformer.spec_utils import ModuleSpec

    from megatron_kl.app.model import build, layers

    mtp.is_inference_column_parallel_linear = lambda _: False  # it raises without Transformer Engine
    config = model.config
    config.init_method = config.output_layer_init_method = config.embedding_init_method = _normal
    config.perform_initialization, config.mtp_num_layers = True, depth
    names = {field.name for field in mtp.MultiTokenPredictionLayerSubmodules.__dataclass_fields__.values()}
    parts = mtp.MultiTokenPredictionLayerSubmodules(
        enorm=layers.RMSNorm,
        hnorm=layers.RMSNorm,
        layer_norm=layers.RMSNorm,
        eh_proj=ColumnParallelLinear,
        **{"mtp_model_layer" if "mtp_model_layer" in names else "transformer_layer": layers.local_layer_spec(config)},
    )
    block = mtp.MultiTokenPredictionBlockSubmodules(
        [ModuleSpec(mtp.MultiTokenPredictionLayer, submodules=parts)] * depth
    )
    return GPTModel(
        config,
        build._local_spec(config, None),
        model.vocab_size,
        model.max_sequence_length,
        pre_process=model.pre_process,
        post_process=model.post_process,
        share_embeddings_and_output_weights=model.share_embeddings_and_output_weights,
        position_embedding_type="rope",
        mtp_block_spec=block if (model.post_process if has_block is None else has_block) else None,
    )


def _capped_lora(model):
    with_lora(model)
    _subclass(model, _CapsInForward)


FUSED = {
    "multimodal": Multimodal,
    "peft": with_peft,
    "passes on *args": functools.partial(_subclass, kind=_PassesOn),
    "subclassed head": head(),
    "capped head": head(lambda _, logits: 1.5 * torch.tanh(logits / 1.5)),
    "scaled and capped head": head(lambda _, logits: (logits * 0.8).tanh() * 3 / 2),
    "capped in forward": functools.partial(_subclass, kind=_CapsInForward),
    "lora": with_lora,
    "lora in place": functools.partial(with_lora, in_place=True),
    "hook on the weight": with_weight_hook,
    "capped lora": _capped_lora,
    "mtp": with_mtp,
}
# With the reason that the user is given.
FROM_LOGITS = {
    "bias": (_with_bias, "its head has a bias"),
    "clamp": (head(lambda _, logits: logits.clamp(-50, 50).tanh()), "applies clamp"),
    "gate": (_with_gate, "applies square"),
    "own gradient": (head(lambda _, logits: _HalvedGradient.apply(logits)), "applies clone"),
    "own gradient of a view": (
        head(lambda _, logits: _HalvedGradientOfTheSameTensor.apply(logits).clone()),
        "fused head can't serve",
    ),
    "own gradient in forward": (functools.partial(_subclass, kind=_OwnGradientInForward), "applies clone"),
    "disguised gemm": (disguised(lambda gemm, options: 1.5 * gemm(**options)), "own logits differ"),
    "disguised hook": (disguised(lambda gemm, options: _hooked(gemm(**options))), "for the hidden states differs"),
    "disguised weight": (
        disguised(lambda gemm, options: gemm(**options | {"weight": _HalvedGradient.apply(options["weight"])})),
        "gradient for output_layer.weight differs",
    ),
    "tensor hook": (head(lambda _, logits: _hooked(logits)), "applies register_hook"),
    "checkpoint": (_checkpointed(megatrons_checkpoint), "runs in a checkpoint"),
    "torch's checkpoint": (_checkpointed(torchs_checkpoint), "runs in a checkpoint"),
    "checkpoint after the trial": (_checkpointed(megatrons_checkpoint, least_rows=2), "runs in a checkpoint"),
    "half without gradient": (head(forward=_half_without_gradient), "or without gradients"),
    "edits a view": (functools.partial(_subclass, kind=_EditsAView), "applies mul_"),
    "only in training": (head(lambda layer, logits: logits.sin() if layer.training else logits), "applies sin"),
    "edits in place": (functools.partial(_subclass, kind=_EditsInPlace), "applies __getitem__"),
}
