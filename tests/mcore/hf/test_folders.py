"""A model folder gives the weights that transformers loads from it, or a refusal."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from megatron_kl.app.model.folder import ModelFiles
from megatron_kl.mcore.hf.names import EMBEDDING, OUTPUT
from megatron_kl.mcore.hf.weights import INDEX, open_tensors
from tests.mcore.hf.test_weights import LLAMA3, check_scores, score
from tests.support.commands import train, trained_tokenizer
from tests.support.models import load, make_rollouts, write_jsonl

SINGLE = "model.safetensors"
NORM = "model.norm.weight"


@pytest.fixture
def folder(tiny, tmp_path):
    """A model in several files."""
    return shutil.copytree(tiny(shard_size="40KB"), tmp_path / "model")


@pytest.fixture
def other(tiny):
    """Other weights of the same sizes."""
    return load_file(tiny(drift=0.02) / SINGLE)


def configure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def shards(folder):
    return sorted(folder.glob("model-*.safetensors"))


def save(tensors, path):
    save_file(tensors, path, metadata={"format": "pt"})


def a_single_file_beside_the_shards(folder, other):
    save(other, folder / SINGLE)


def a_single_file_and_an_index_whose_shards_are_gone(folder, other):
    for path in shards(folder):
        path.unlink()
    save(other, folder / SINGLE)


def shards_that_the_index_does_not_name(folder, other):
    save(other, folder / "model-00009-of-00009.safetensors")


def a_tensor_in_every_shard(folder, other):
    for number, path in enumerate(shards(folder)):
        save({**{name: t.clone() for name, t in load_file(path).items()}, NORM: other[NORM] + number}, path)


def other_formats_and_variants(folder, other):
    save(other, folder / "model.fp16.safetensors")
    save(other, folder / "consolidated.safetensors")
    torch.save(other, folder / "pytorch_model.bin")


def a_file_that_the_config_names(folder, other):
    save(other, folder / "tuned.safetensors")
    configure(folder, transformers_weights="tuned.safetensors")


def an_index_that_the_config_names(folder, other):
    save(other, folder / SINGLE)
    (folder / INDEX).rename(folder / "tuned.safetensors.index.json")
    configure(folder, transformers_weights="tuned.safetensors.index.json")


def tied_and_stored_twice(folder, other):
    save({**other, OUTPUT: other[EMBEDDING].clone()}, folder / SINGLE)
    configure(folder, tie_word_embeddings=True)


def tied_and_stored_as_the_head(folder, other):
    save({name: tensor for name, tensor in other.items() if name != EMBEDDING}, folder / SINGLE)
    configure(folder, tie_word_embeddings=True)


@pytest.mark.parametrize(
    "change",
    [
        a_single_file_beside_the_shards,
        a_single_file_and_an_index_whose_shards_are_gone,
        shards_that_the_index_does_not_name,
        a_tensor_in_every_shard,
        other_formats_and_variants,
        a_file_that_the_config_names,
        an_index_that_the_config_names,
        tied_and_stored_twice,
        tied_and_stored_as_the_head,
    ],
)
def test_the_weights_are_those_that_transformers_loads(folder, other, change):
    change(folder, other)
    ours = {name: tensor[:] for name, tensor in open_tensors(folder, ModelFiles(str(folder)).architecture).items()}
    ours.setdefault(OUTPUT, ours[EMBEDDING])
    torch.testing.assert_close(ours, dict(load(folder, torch.float32).state_dict()), rtol=0, atol=0)


def an_adapter_beside_the_weights(folder, _):
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')


def an_adapter_alone(folder, _):
    an_adapter_beside_the_weights(folder, _)
    (folder / "config.json").unlink()


def only_a_variant(folder, other):
    (folder / INDEX).unlink()
    save(other, folder / "model.fp16.safetensors")


def tied_but_for_the_last_token(folder, other):
    save({**other, OUTPUT: torch.cat([other[EMBEDDING][:-1], other[OUTPUT][-1:]])}, folder / SINGLE)
    configure(folder, tie_word_embeddings=True)


def untied_without_a_head(folder, other):
    save({name: tensor for name, tensor in other.items() if name != OUTPUT}, folder / SINGLE)


def a_base_that_rope_scaling_would_drop(folder, _):
    configure(folder, rope_parameters={"rope_theta": 500.0}, rope_scaling={"rope_type": "linear", "factor": 2.0})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (an_adapter_beside_the_weights, "merge_and_unload"),
        (an_adapter_alone, "merge_and_unload"),
        (only_a_variant, "no variant"),
        (tied_but_for_the_last_token, "differs from its embedding"),
        (untied_without_a_head, f"lacks the tensor {OUTPUT}"),
        (a_base_that_rope_scaling_would_drop, "both rope_scaling and rope_parameters"),
        (lambda folder, _: shards(folder)[1].unlink(), f"00002-of.* is missing, though {INDEX} names it"),
        (lambda folder, _: (folder / INDEX).write_text("{}"), "has no weight_map"),
        (lambda folder, _: configure(folder, transformers_weights="a.safetensors"), "a.safetensors is missing"),
        (lambda folder, _: configure(folder, transformers_weights="weights.bin"), "no safetensors file in its folder"),
        (lambda folder, _: configure(folder, transformers_weights=f"../{SINGLE}"), "no safetensors file in its folder"),
    ],
)
def test_refusals(folder, other, change, message):
    change(folder, other)
    with pytest.raises(ValueError, match=message):
        ModelFiles(str(folder))


@pytest.fixture
def fused(tiny, tmp_path):
    model = load(tiny("qwen3_moe"), torch.float32)
    model.config.output_router_logits = True
    model.save_pretrained(tmp_path / "fused", save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "fused" / SINGLE)
    return tmp_path / "fused"


def test_fused_experts_against_a_reference_with_rotary_settings_in_three_places(fused, folder, tmp_path):
    scaling = {"rope_type": "llama3", **LLAMA3}
    configure(folder, rope_parameters=None, rope_theta=500.0, rope_scaling=scaling, original_max_position_embeddings=64)
    rows = make_rollouts(4)
    scored = score(tmp_path, 4, rows, model=fused, ref_model=folder, tp=2, ep=2, sequence_parallel=True)
    check_scores(scored, rows, load(fused), load(folder))


def test_fused_experts_that_are_transposed_or_also_stored_apart_are_refused(tiny, fused):
    stored = {name: tensor.clone() for name, tensor in load_file(fused / SINGLE).items()}
    save({name: t.mT.contiguous() if t.dim() == 3 else t for name, t in stored.items()}, fused / SINGLE)
    with pytest.raises(ValueError, match="has shape"):
        ModelFiles(str(fused))
    save({**stored, **load_file(tiny("qwen3_moe") / SINGLE)}, fused / SINGLE)
    with pytest.raises(ValueError, match="has an expert twice"):
        ModelFiles(str(fused))


def test_the_export_keeps_every_named_chat_template(tiny, tmp_path):
    templates = {"default": "{{ messages[0].content }}", "tool_use": "{{ tools }}", "rag": "{{ documents }}"}
    model = trained_tokenizer(tiny(vocab_size=300, num_hidden_layers=1), tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = templates
    tokenizer.save_pretrained(model)
    rollouts = write_jsonl(tmp_path / "rollouts.jsonl", make_rollouts(4))
    train(1, tmp_path / "run", model=model, rollouts=rollouts, steps=1, batch_size=4)
    assert AutoTokenizer.from_pretrained(tmp_path / "run" / "hf").chat_template == templates
