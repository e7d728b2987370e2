"""A reference in the policy's own tensors is the right one, or is refused by name."""

import argparse
import json
import shutil

import pytest
import torch
import torch.distributed as dist
import yaml

from megatron_kl import KLRegularizer
from megatron_kl._support import patched
from tests.support.folders import FORMAT_1, SMALL
from tests.support.loops import Loop
from tests.support.models import VOCAB, distributions, load, make_rollouts
from tests.support.ranks import OLD_MEGATRON, on_ranks

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def _with_config(source, folder, **changes):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, **changes}))
    return folder


def _refuses(loop, folder, words):
    with pytest.raises(ValueError, match=words):
        KLRegularizer(loop.model, ref_checkpoint=folder)


def _hugging_face(dense, moe, tmp):
    loop = Loop(dense, [])
    rope = json.loads((dense / "config.json").read_text())["rope_parameters"]
    for changes, words in [
        ({"rope_parameters": {**rope, "rope_theta": 123.0}}, "RoPE has rope_theta 123"),
        ({"rope_parameters": {**rope, "rope_type": "linear", "factor": 2.0}}, "linear_factor 2"),
        ({"rope_parameters": {**rope, **LLAMA3, "original_max_position_embeddings": 16}}, "llama3_scaling"),
        ({"rms_norm_eps": 0.01}, "layernorm_epsilon is 0.01 there"),
        ({"model_type": "qwen2"}, "add_qkv_bias"),
        ({"tie_word_embeddings": True}, "share_embeddings"),
    ]:
        _refuses(loop, _with_config(dense, tmp / "edited", **changes), words)
    KLRegularizer(loop.model, ref_checkpoint=_with_config(dense, tmp / "edited", max_position_embeddings=7))
    for name, value in {
        "activation_func": torch.nn.functional.gelu,
        "layernorm_zero_centered_gamma": True,
        "rotary_interleaved": True,
        "softmax_scale": 1.0,
        "window_size": (4, 0),
    }.items():
        with patched(loop.chunks.config, **{name: value}):
            _refuses(loop, dense, name)

    loop = Loop(moe, [])
    KLRegularizer(loop.model, ref_checkpoint=moe)
    normalizes = json.loads((moe / "config.json").read_text())["norm_topk_prob"]
    _refuses(loop, _with_config(moe, tmp / "moe", num_experts_per_tok=3), "moe_router_topk")
    _refuses(loop, _with_config(moe, tmp / "moe", norm_topk_prob=not normalizes), "moe_router_pre_softmax")


def _megatron(dense, biased, tmp):
    from megatron.core import dist_checkpointing

    from megatron_kl.app.train.checkpoints import _WrittenByTheRank

    def saved(loop, name, **common):
        (tmp / name).mkdir()
        sharded = {**loop.chunks.models[0].sharded_state_dict(), **common}
        dist_checkpointing.save(sharded, str(tmp / name), _WrittenByTheRank("torch_dist", 1))
        return tmp / name

    loop = Loop(dense, [])
    base = loop.chunks.models[0].rotary_base
    args = {"rotary_base": base, "norm_epsilon": loop.chunks.config.layernorm_epsilon, "swiglu": True}
    KLRegularizer(loop.model, ref_checkpoint=saved(loop, "same", args=argparse.Namespace(**args)))
    for name, value, words in [
        ("rotary_base", 123, "rope_theta 123"),
        ("rotary_percent", 0.5, "rotary_percent"),
        ("norm_epsilon", 0.01, "layernorm_epsilon"),
        ("swiglu", False, "activation_func"),
    ]:
        _refuses(loop, saved(loop, name, args=argparse.Namespace(**{**args, name: value})), words)
    bare = saved(loop, "bare")
    _refuses(Loop(biased, []), bare, "lacks the policy's .*linear_qkv.bias")
    _refuses(loop, saved(Loop(biased, []), "biased"), "has .*linear_qkv.bias, which the policy lacks")
    (bare / "run_config.yaml").write_text(yaml.safe_dump({"model": {"rotary_base": 123}}))
    _refuses(loop, bare, "rope_theta 123")

    for run in (FORMAT_1 / "run", FORMAT_1 / "with_reference" / "run"):
        of_train = run / "checkpoints" / "step_0000003"
        KLRegularizer(Loop(SMALL["model"], []).model, ref_checkpoint=of_train)
    _refuses(Loop(_with_config(SMALL["model"], tmp / "small", rms_norm_eps=0.01), []), of_train, "layernorm_epsilon")


def test_a_hugging_face_folder_with_other_settings_is_refused(tiny, tmp_path):
    on_ranks(1, _hugging_face, tiny(), tiny("qwen3_moe"), tmp_path)


def test_a_megatron_checkpoint_of_another_model_is_refused(tiny, tmp_path):
    on_ranks(1, _megatron, tiny(), tiny("qwen2"), tmp_path)


def _both_descriptions(folder):
    from megatron.core import dist_checkpointing

    from megatron_kl.mcore import ref_settings
    from megatron_kl.mcore.unpickling import data_only

    with data_only():
        common = dist_checkpointing.load_common_state_dict(str(folder))
    return ref_settings.from_checkpoint(folder, common), ref_settings.from_checkpoint(folder, {})


@pytest.mark.skipif(OLD_MEGATRON, reason="0.21 wrote the checkpoint")
def test_megatron_lms_arguments_are_read_as_it_resolved_them_itself():
    folder = FORMAT_1.with_name("hosts_format_1") / "megatron_lm" / "saved" / "iter_0000003"
    ((from_arguments, resolved),) = on_ranks(1, _both_descriptions, folder)
    assert from_arguments.keys() >= {"rope", "num_query_groups", "activation_func", "layernorm_epsilon"}
    assert from_arguments == {name: resolved[name] for name in from_arguments}


def _step(loop, kl):
    kl.forward_backward(**loop.arguments())
    return kl.step()["kl/mean"]


def _frozen(start, moved, tmp):
    from megatron.core import dist_checkpointing

    from megatron_kl.app.train.checkpoints import _WrittenByTheRank

    loop = Loop(start, rows := make_rollouts(4), {"pp": 2})
    (model,) = loop.chunks.models
    with torch.no_grad():
        pairs = [(distributions(load(moved), row), distributions(load(start), row), row) for row in rows]
        kls = torch.cat([(p.exp() * (p - q)).sum(-1)[torch.tensor(row["loss_mask"]).bool()] for p, q, row in pairs])
    true_kl = pytest.approx(kls.mean().item(), rel=1e-3)
    # Each is on one stage only.
    head = model.output_layer if dist.get_rank() == 1 else torch.nn.Identity()
    first_layer = model.decoder.layers[0] if dist.get_rank() == 0 else torch.nn.Identity()

    def made_with_frozen(module):
        loop.load(start)
        module.requires_grad_(False)
        kl = KLRegularizer(loop.model, vocab_size=VOCAB, kl_estimator="full", kl_unit="token")
        _step(loop, kl)
        module.requires_grad_(True)
        return kl

    def saved(kl, name):
        (tmp / name).mkdir(exist_ok=True)
        dist_checkpointing.save(kl.sharded_state_dict(), str(tmp / name), _WrittenByTheRank("torch_dist", 1))
        return str(tmp / name)

    kl = made_with_frozen(head)
    for call in (kl.forward_backward, kl.evaluate):
        with pytest.raises(ValueError, match=r"output_layer\.weight was frozen"):
            call(**loop.arguments())
    head.requires_grad_(False)
    kl.forward_backward(**loop.arguments())
    head.requires_grad_(True)
    with pytest.raises(ValueError, match=r"output_layer\.weight was frozen"):
        kl.step()

    # One layer among trained ones has copies all the same. So has a weight that is frozen later.
    kl = made_with_frozen(first_layer)
    head.requires_grad_(False)
    loop.load(moved)
    assert _step(loop, kl) == true_kl
    head.requires_grad_(True)
    folder = saved(kl, "trained")
    resumed = KLRegularizer(loop.model, vocab_size=VOCAB, kl_estimator="full", kl_unit="token")
    resumed.load_state_dict(dist_checkpointing.load(resumed.sharded_state_dict(), folder))
    assert _step(loop, resumed) == true_kl

    headless = made_with_frozen(head)
    with pytest.raises(ValueError, match=r"output_layer\.weight was trained in the saved run"):
        headless.load_state_dict(dist_checkpointing.load(headless.sharded_state_dict(), folder))
    folder = saved(headless, "frozen")
    with pytest.raises(BaseException, match=r"output_layer\.weight"):  # where Megatron misses it first, as torch's kind
        resumed.load_state_dict(dist_checkpointing.load(resumed.sharded_state_dict(), folder))


def test_a_weight_that_is_frozen_or_unfrozen_later_is_right_or_named_on_every_rank(tiny, tmp_path):
    on_ranks(2, _frozen, tiny(), tiny(drift=0.05), tmp_path)


def _interleaved(folder):
    loop = Loop(folder, [])
    config = loop.chunks.config

    def rolling(**changes):
        with patched(config, **changes):
            return KLRegularizer(loop.model)._state.rolling

    with patched(config, moe_shared_expert_glu_interleave_size=4):
        _refuses(loop, folder, "moe_shared_expert_glu_interleave_size mixes them")
    saved = rolling(moe_mlp_glu_interleave_size=4).state_dict()
    rolling(moe_mlp_glu_interleave_size=4).load_state_dict(saved)
    for changes in ({}, {"moe_mlp_glu_interleave_size": 4, "expert_tensor_parallel_size": 2}):
        with pytest.raises(ValueError, match="GLU rows were saved in the order"):
            rolling(**changes).load_state_dict(saved)


def test_interleaved_glu_rows_are_never_read_in_another_order(tiny):
    on_ranks(1, _interleaved, tiny())
