"""A job with a negligible coefficient is the job without us, whatever state Megatron keeps between forward passes.

It runs Transformer Engine's layers over stand-ins for their kernels, because several of these features need them.
"""

import contextlib
import functools
import io
import random

import pytest
import torch

from megatron_kl import KLRegularizer
from tests.support.cuda_libraries import transformer_engine_ranks
from tests.support.loops import Loop, lm_loss
from tests.support.models import make_rollouts
from tests.support.ranks import OLD_MEGATRON
from tests.support.strict_device import counting

ROWS = make_rollouts(4)
RECOMPUTED = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


class Feature:
    """A job, with what it does around its passes, and what it can observe."""

    def __init__(self, kind="dense", **config):
        self.kind, self.config = kind, config

    def start(self):
        pass

    def call(self, model, batch):
        return model(**batch)

    def after_update(self, loop):
        return None


class QKClip(Feature):
    def after_update(self, loop):
        layers = [layer.self_attention for layer in loop.chunks.models[0].decoder.layers]
        largest = [layer.core_attention.current_max_attn_logits.max().item() for layer in layers]
        assert max(largest) > self.config["qk_clip_threshold"]
        with torch.no_grad():
            for layer in layers:
                layer.clip_qk()
        return largest


class RoutingReplay(Feature):
    def start(self):
        from megatron.core.transformer.moe import router_replay

        self.replay, self.actions = router_replay.RouterReplay, router_replay.RouterReplayAction
        self.replay.clear_global_router_replay_instances()

    def call(self, model, batch):
        ids = batch["input_ids"].T.reshape(-1, 1)
        self.replay.set_replay_data([torch.cat([ids % 4, (ids + 1) % 4], 1)] * 2)
        self.replay.set_global_router_replay_action(self.actions.REPLAY_FORWARD)
        output = model(**batch)
        self.replay.set_global_router_replay_action(self.actions.REPLAY_BACKWARD)
        return output

    def after_update(self, loop):
        return [len(each.replay_backward_list) for each in self.replay.global_router_replay_instances]


class Offloading(Feature):
    def start(self):
        from megatron.core.pipeline_parallel.fine_grained_activation_offload import PipelineOffloadManager

        PipelineOffloadManager.reset_instance()


class Statistics(torch.nn.Module):
    """A layer of the user's, with a buffer and an attribute that its passes write."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()), persistent=False)
        self.calls = 0

    def forward(self, hidden):
        self.seen += hidden.detach().abs().mean()
        self.calls += 1
        return hidden * (1 + 0.1 * random.random())


class CustomLayer(Feature):
    def __init__(self):
        super().__init__(edit=self.add_layer)

    def add_layer(self, model):
        model.statistics = Statistics().cuda()
        model.decoder.register_forward_hook(lambda _, __, output: model.statistics(output))

    def after_update(self, loop):
        return loop.chunks.models[0].statistics.calls


class MambaCache(Feature):
    """The mixer's own `train` and decode cache, on an instance without the kernels that a CPU lacks."""

    def __init__(self):
        super().__init__(edit=self.add_mixer)

    def add_mixer(self, model):
        from einops import rearrange
        from megatron.core.ssm import mamba_mixer

        mamba_mixer.rearrange = rearrange
        mixer = model.mixer = mamba_mixer.MambaMixer.__new__(mamba_mixer.MambaMixer)
        torch.nn.Module.__init__(mixer)
        weights = [torch.nn.Parameter(torch.zeros(shape, device="cuda")) for shape in ((1,), (1, 1, 1), (1,))]
        mixer.A_log, mixer.conv1d_weight, mixer.conv1d_bias = weights
        cached = [torch.zeros(shape, device="cuda") for shape in ((1,), (1, 1), (1,))]
        mixer._inference_cache = mamba_mixer.MambaInferenceParamCache(*cached, None)
        mixer.headdim = mixer.d_state = 1
        model.decoder.register_forward_hook(lambda _, __, output: output * -mixer._get_decode_A_neg_exp().sum())

    def after_update(self, loop):
        loop.model[0].eval()  # to sample
        return self.decode(loop)

    @torch.no_grad()
    def decode(self, loop):
        return loop.chunks.models[0].mixer._get_decode_A_neg_exp().item()


def _features():
    balancing = {"moe_router_load_balancing_type": "global_aux_loss", "moe_aux_loss_coeff": 0.1}
    bias = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
    offloaded = {"offload_modules": ["qkv_linear", "core_attn", "attn_proj"], "min_offloaded_tensor_size": 1}
    return {
        "dropout": Feature(hidden_dropout=0.1, **RECOMPUTED),
        "qk_clip": QKClip(qk_clip=True, qk_clip_threshold=2.0),
        "routing replay": RoutingReplay("moe", moe_enable_routing_replay=True, **RECOMPUTED),
        "balancing": Feature("moe", moe_input_jitter_eps=0.1, moe_z_loss_coeff=0.01, **balancing, **bias),
        "offloading": Offloading(fine_grained_activation_offloading=True, **offloaded),
        "a custom layer": CustomLayer(),
        **({} if OLD_MEGATRON else {"mamba": MambaCache()}),
    }


def _job(folder, feature, *, with_kl):
    """Two rollout batches of two optimizer steps each. With us, it also evaluates."""
    from megatron.core.tensor_parallel import get_cuda_rng_tracker

    feature.start()
    random.seed(0)
    loop = Loop(
        folder, ROWS, {"dtype": "fp32"}, bias_activation_fusion=False, adam={"adam_eps": 1e-3}, **feature.config
    )
    kl = KLRegularizer(loop.model, kl_coef=1e-12, kl_backend="torch") if with_kl else None
    observed = []

    def forward_step(data, model):
        batch = next(data)
        return feature.call(model, batch), functools.partial(lm_loss, batch["loss_mask"])

    def arguments(**changes):
        return {**loop.arguments(), "forward_step_func": forward_step, **changes}

    for _ in range(2):
        if kl:
            kl.evaluate(**arguments())
        if isinstance(feature, MambaCache) and observed:
            assert feature.decode(loop) == observed[-1]
        loop.model[0].train()
        one = arguments(num_microbatches=1)
        for minibatch in kl.prepare(**{**one, "num_microbatches": [1, 1]}) if kl else range(2):
            loop.model[0].train()
            loop.optimizer.zero_grad()
            with counting() as counts, contextlib.redirect_stdout(io.StringIO()):
                reports = kl.train(minibatch) if kl else loop.stock(**one)
            loop.optimizer.step()
            offloaded = counts.of("download", inside="activation_offload").size
            observed += [reports[0]["loss"].item(), offloaded, feature.after_update(loop) or 0]
        if kl:
            kl.step()
    if isinstance(feature, Offloading):
        assert offloaded > 0
    model = loop.chunks.models[0]
    tensors = {name: tensor.detach().cpu() for name, tensor in [*model.named_parameters(), *model.named_buffers()]}
    streams = [torch.get_rng_state(), *get_cuda_rng_tracker().get_states().values(), random.random()]
    return {"observed": observed, "tensors": tensors, "streams": streams}


def _each_feature(folders):
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = torch.Tensor.record_stream = lambda *_: None
    for name, feature in _features().items():
        ours, stock = (_job(folders[feature.kind], feature, with_kl=with_kl) for with_kl in (True, False))
        torch.testing.assert_close(ours, stock, rtol=1e-4, atol=1e-6, msg=lambda text, name=name: f"{name}: {text}")

    loop = Loop(folders["dense"], ROWS, {"dtype": "fp32"})
    for changes, message in [
        ({"fp8": "hybrid", "fp8_recipe": "delayed"}, "amax history"),
        ({"cuda_graph_impl": "local"}, "would replay the training pass's graphs"),
    ]:
        vars(loop.chunks.config).update(changes)
        with pytest.raises(ValueError, match=message):
            KLRegularizer(loop.model)


@pytest.mark.slow(both_versions=True)
def test_a_job_with_a_negligible_coefficient_is_the_job_without_us(tiny):
    folders = {"dense": tiny("llama", num_hidden_layers=2), "moe": tiny("qwen3_moe", num_hidden_layers=2)}
    with transformer_engine_ranks() as on_ranks:
        on_ranks(1, _each_feature, folders)
