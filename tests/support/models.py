"""Small random models and rollouts, and what transformers computes on them in float64."""

import json
import random

import torch
import transformers

VOCAB = 101
KINDS = {
    "llama": {},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "norm_topk_prob": True},
}


class TinyModels:
    def __init__(self, root):
        self._root, self._made = root, {}

    def __call__(self, kind="llama", *, drift=0.0, shard_size="1GB", **changes):
        """With `drift`, the same model plus noise of that size."""
        key = repr((kind, drift, shard_size, changes))
        if key not in self._made:
            sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "vocab_size": VOCAB}
            heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "eos_token_id": 2, "bos_token_id": 1}
            config = transformers.AutoConfig.for_model(kind, **{**sizes, **heads, **KINDS.get(kind, {}), **changes})
            model, generator = transformers.AutoModelForCausalLM.from_config(config), torch.Generator().manual_seed(0)
            for name, parameter in model.named_parameters():
                # Norms and biases too, which start as ones and zeros and would hide a mix-up.
                weight, noise = torch.randn(2, *parameter.shape, generator=generator)
                parameter.data = ("norm" in name) + 0.15 * weight + drift * noise
            self._made[key] = self._root / f"{kind}-{len(self._made)}"
            model.save_pretrained(self._made[key], max_shard_size=shard_size)
        return self._made[key]


def load(folder, dtype=torch.float64):
    options = {"dtype": dtype, "attn_implementation": "sdpa", "experts_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def distributions(model, row, temperature=1.0):
    """log p over the vocabulary at each response token."""
    tokens = torch.tensor([row["prompt_ids"] + row["response_ids"]])
    return (model(tokens).logits[0, len(row["prompt_ids"]) - 1 : -1].double() / temperature).log_softmax(-1)


def logprobs(model, row, temperature=1.0):
    return distributions(model, row, temperature).gather(1, torch.tensor(row["response_ids"]).long()[:, None])[:, 0]


def make_rollouts(count=8, *, group_size=4, seed=0, sampler=None):
    """Unequal lengths, with multi-turn masks. With a `sampler` model, also its logprobs plus noise."""
    rng, rows = random.Random(seed), []
    for index in range(count):
        if index % group_size == 0:
            prompt = [rng.randrange(VOCAB) for _ in range(rng.randint(1, 6))]
        response = [rng.randrange(VOCAB) for _ in range(rng.randint(1, 12))]
        row = {"prompt_ids": prompt, "response_ids": response, "reward": rng.random(), "group": index // group_size}
        row["loss_mask"] = [1] + [int(rng.random() < 0.8) for _ in response[1:]]
        if sampler is not None:
            row["logprobs"] = [min(0, value + rng.gauss(0, 0.3)) for value in logprobs(sampler, row).tolist()]
        rows.append(row)
    return rows


def with_top_k(rows, teacher, k, temperature=1.0):
    """With the `teacher`'s best tokens. Every third token has fewer, and is padded."""
    result = []
    for row in rows:
        values, ids = distributions(teacher, row, temperature).topk(k)
        ids[::3, k // 2 :] = -1
        result.append({**row, "ref_top_ids": ids.tolist(), "ref_top_logprobs": values.tolist()})
    return result


def with_keep_sets(rows, seed=0):
    """Sets of unequal sizes around each response token. Some hold only that token, and some are empty."""
    rng = random.Random(seed)

    def around(token):
        size = rng.choice([0, 1, 2, 5, 30])
        return sorted({token, *rng.sample(range(VOCAB), size - 1)}, key=lambda _: rng.random()) if size else []

    return [{**row, "keep_ids": [around(token) for token in row["response_ids"]]} for row in rows]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
