"""Let Transformer Engine's layers load a checkpoint of the local ones, and the other way round."""

from collections.abc import Container
from typing import Any

from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedObject, ShardedTensor

# Megatron gives the two kinds of layer the same keys, except for the norm before the experts.
_ENGINE_NORM = ".pre_mlp_layernorm.weight"
_LOCAL_NORM = ".mlp.linear_fc1.layer_norm_weight"


def matched(sharded: dict[str, Any], stored: Container[str]) -> dict[str, Any]:
    """Return a sharded state dict to load into, changed to ask for the keys in `stored`."""

    def match(entry: Any) -> Any:
        if isinstance(entry, ShardedObject) and "_extra_state" in entry.key and entry.unique_key not in stored:
            return LocalNonpersistentObject(entry.data)  # it is empty without FP8, which `train` doesn't use
        if isinstance(entry, ShardedTensor) and entry.key not in stored:
            for ours, theirs in ((_ENGINE_NORM, _LOCAL_NORM), (_LOCAL_NORM, _ENGINE_NORM)):
                if (key := entry.key.replace(ours, theirs)) in stored:
                    entry.key = key
        return entry

    return dict_list_map_outplace(match, sharded)
