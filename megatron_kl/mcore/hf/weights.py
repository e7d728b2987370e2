"""Read Hugging Face safetensors into a Megatron model, each rank only its part."""

import dataclasses
import itertools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_kl._support import require
from megatron_kl.mcore.hf.architecture import Architecture
from megatron_kl.mcore.hf.names import EMBEDDING, OUTPUT, hf_shapes, pieces, shards_of

ADAPTER = "adapter_config.json"
INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_FUSED_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
# Everything but weights that a model's folder needs.
SIDE_FILES = (
    "config.json", "generation_config.json", "*token*.json", "vocab.json", "merges.txt", "*.jinja", "*.model",
    "chat_template.json", "additional_chat_templates/*.jinja",
)  # fmt: skip


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} isn't valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return value


def read_config(folder: Path) -> dict[str, Any]:
    if (folder / ADAPTER).is_file():
        raise ValueError(
            f"{folder} has an {ADAPTER}, so transformers would add a PEFT adapter to its weights. Save the result of "
            "merge_and_unload() in a folder of its own, or move that file away to use the weights without it."
        )
    if not (folder / "config.json").is_file():
        raise ValueError(f"{folder} is no model folder: it has no config.json")
    return read_json(folder / "config.json")


def read_architecture(folder: Path) -> Architecture:
    return Architecture.from_config(read_config(folder))


def has_weights(folder: Path) -> bool:
    """Return whether it looks like a Hugging Face folder with safetensors."""
    config = folder / "config.json"
    return config.is_file() and (any(folder.glob("*.safetensors*")) or "transformers_weights" in read_json(config))


def _named_file(folder: Path, name: object, *, named_in: str) -> Path:
    is_safetensors = isinstance(name, str) and name.endswith((".safetensors", ".safetensors.index.json"))
    path = Path(str(name))
    if not is_safetensors or path.is_absolute() or ".." in path.parts:
        raise ValueError(f"{folder / named_in} names {name!r} as weights, which is no safetensors file in its folder")
    if not (folder / path).is_file():
        raise ValueError(f"{folder / path} is missing, though {named_in} names it")
    return folder / path


def _weight_files(folder: Path) -> list[Path]:
    """List what transformers would read: the file that config.json names, else the single file, else the index's."""
    named = read_json(folder / "config.json").get("transformers_weights")
    if named is not None:
        first = _named_file(folder, named, named_in="config.json")
    elif (folder / _SINGLE).is_file():
        first = folder / _SINGLE
    elif (folder / INDEX).is_file():
        first = folder / INDEX
    else:
        raise ValueError(
            f"{folder / _SINGLE} is missing, and so is {INDEX}. Weights have to be in safetensors files of these "
            "names, which save_pretrained writes when it is given no variant."
        )
    if first.suffix != ".json":
        return [first]
    weight_map = read_json(first).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ValueError(f"{first} has no weight_map")
    return [_named_file(folder, name, named_in=first.name) for name in sorted(set(map(str, weight_map.values())))]


def stored_tensors(folder: Path) -> dict[str, Any]:
    """Return lazy slices by name. Where two files have a tensor, the later one's counts, as in transformers."""
    safetensors = require("safetensors", "train")
    tensors = {}
    for path in _weight_files(folder):
        try:
            file = safetensors.safe_open(path, "pt")
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is damaged or cut short: {error}") from None
        tensors.update({name: file.get_slice(name) for name in file.keys() if not name.endswith("rotary_emb.inv_freq")})  # noqa: SIM118
    return tensors


@dataclasses.dataclass(frozen=True)
class _ExpertMatrix:
    """This reads some rows of one expert from a stored tensor [experts, rows, columns], as a safetensors slice does."""

    fused: Any
    expert: int
    first: int
    rows: int

    def get_shape(self) -> list[int]:
        return [self.rows, self.fused.get_shape()[2]]

    def __getitem__(self, place: Any) -> Tensor:
        return self.fused[self.expert, self.first : self.first + self.rows][place]


def _with_separate_experts(stored: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """transformers 5 can save all of a layer's experts in two tensors."""
    tensors = dict(stored)
    for name, fused in stored.items():
        prefix, _, kind = name.rpartition(".")
        if kind not in _FUSED_EXPERTS or len(fused.get_shape()) != 3:
            continue
        del tensors[name]
        experts, height, _ = fused.get_shape()
        rows, left_over = divmod(height, len(_FUSED_EXPERTS[kind]))
        if left_over:
            raise ValueError(f"{name} in {folder} has shape {tuple(fused.get_shape())}, which has no two equal halves")
        for expert, (index, part) in itertools.product(range(experts), enumerate(_FUSED_EXPERTS[kind])):
            separate = f"{prefix}.{expert}.{part}.weight"
            if separate in stored:
                raise ValueError(f"{folder} has an expert twice: in {name} and in {separate}")
            tensors[separate] = _ExpertMatrix(fused, expert=expert, first=index * rows, rows=rows)
    return tensors


def open_tensors(folder: Path, arch: Architecture) -> dict[str, Any]:
    """Return lazy slices by the names of `hf_shapes`, after checking that they are the architecture's tensors."""
    tensors = _with_separate_experts(stored_tensors(folder), folder)
    if arch.tied and OUTPUT in tensors:
        copy = tensors.pop(OUTPUT)
        if not torch.equal(tensors.setdefault(EMBEDDING, copy)[:], copy[:]):
            raise ValueError(
                f"{folder} sets tie_word_embeddings, but its {OUTPUT} differs from its embedding. To use both, as "
                "transformers would, set tie_word_embeddings to false in its config.json."
            )
    expected = hf_shapes(arch)
    for name in sorted(expected.keys() | tensors.keys()):
        if name not in tensors or name not in expected:
            raise ValueError(f"{folder} {'lacks the' if name in expected else 'has an unexpected'} tensor {name}")
        if (shape := tuple(tensors[name].get_shape())) != expected[name]:
            raise ValueError(f"{name} in {folder} has shape {shape}, but config.json implies {expected[name]}")
    return tensors


def fill(sharded: Mapping[str, Any], folder: Path) -> None:
    """Copy the checkpoint into the tensors of a sharded state dict. Padding of the vocabulary becomes 0."""
    arch = read_architecture(folder)
    tensors = open_tensors(folder, arch)
    for entry in sharded.values():
        for shard in shards_of(entry):
            shard.data.detach().zero_()
            for piece in pieces(shard, arch):
                piece.local.copy_(tensors[piece.name][piece.place])


def load(model: torch.nn.Module, folder: Path) -> None:
    """Load one chunk, and check that none of its parameters was left out."""
    sharded = model.sharded_state_dict()  # type: ignore[operator]
    parameters = set(map(id, model.parameters()))
    sharded = {key: entry for key, entry in sharded.items() if id(entry.data) in parameters}
    written = {id(entry.data) for entry in sharded.values() if shards_of(entry)}
    if missing := [name for name, parameter in model.named_parameters() if id(parameter) not in written]:
        raise ValueError(f"the checkpoint has nothing for the parameters {', '.join(missing)}")
    fill(sharded, folder)
