"""Pieces of a user's Megatron loop, for use on a rank."""

import functools
import itertools

import torch

from megatron_kl.app.model.layout import Layout

# With what they hold at the prompt and the padding, where nothing may read them.
LISTED = {"keep_ids": None, "ref_top_ids": -1, "ref_top_logprobs": float("nan")}


class Loop:
    """A model under DDP, and this rank's share of `rows` in micro-batches of two."""

    def __init__(self, folder, rows, layout=None, *, edit=None, distributed=False, overlap=False, adam=None, **config):
        from megatron.core import parallel_state, tensor_parallel

        from megatron_kl.app.model import build
        from megatron_kl.app.model.optimizer import Optimizer

        self.layout, self.folder = Layout(**(layout or {})), folder
        if not parallel_state.model_parallel_is_initialized():
            build.start_model_parallel(self.layout)
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        model = build.build_model(folder, self.layout, **config)
        if edit:
            model = [edit(chunk) or chunk for chunk in model]
        self.optimizer = Optimizer(model, lr=1e-3, distributed=distributed or overlap, overlap=overlap, **(adam or {}))
        self.chunks, self.model = self.optimizer.chunks, self.optimizer.chunks.wrapped
        self.rows = rows[parallel_state.get_data_parallel_rank() :: parallel_state.get_data_parallel_world_size()]

    def examples(self):
        from megatron_kl.app.model.batches import Example

        examples = [Example(row["prompt_ids"], row["response_ids"], row) for row in self.rows]
        return [examples[start : start + 2] for start in range(0, len(examples), 2)]

    def arguments(self, loss_func=None, fields=("loss_mask",), change=None):
        """The keywords for Megatron's schedule. The default loss is 0."""

        def forward_step(data, model):
            batch = next(data)
            mask = batch.pop("loss_mask")  # a forward step may edit its batch
            batch = {**batch, "loss_mask": mask, **(change(batch) if change else {})}
            return model(**batch), functools.partial(loss_func or zero_loss, mask)

        batches = [self._batch(examples, fields) for examples in self.examples()]
        sizes = {"num_microbatches": len(batches), "seq_length": 1, "micro_batch_size": 1}
        self.optimizer.zero_grad()
        return {"forward_step_func": forward_step, "data_iterator": [iter(batches) for _ in self.model], **sizes}

    def _batch(self, examples, fields):
        """Fields with a list for each token follow a number that is collated in their place."""
        from megatron_kl.app.model.batches import Example, collate

        listed = [name for name in fields if name in LISTED]
        tokens, numbered = [{}], []
        for example in examples:
            row, first = example.per_token, len(tokens)
            tokens += [{name: row[name][i] for name in listed} for i in range(len(example.response))]
            numbered.append(Example(example.prompt, example.response, {**row, "number": range(first, len(tokens))}))
        batch = collate(
            numbered, [*(name for name in fields if name not in listed), "number"], self.layout, self.chunks
        )
        numbers = batch.pop("number").long()
        for name in listed:
            lists = [tokens[number].get(name, []) for number in numbers.flatten().tolist()]
            if name == "keep_ids":
                batch[name] = torch.tensor([token for kept in lists for token in kept], dtype=torch.int32)
                batch["keep_offsets"] = torch.tensor([0, *itertools.accumulate(map(len, lists))], dtype=torch.int32)
            else:
                padding = [LISTED[name]] * len(tokens[1][name])
                batch[name] = torch.tensor([values or padding for values in lists]).view(*numbers.shape, -1)
        return {name: value.to(numbers.device) if torch.is_tensor(value) else value for name, value in batch.items()}

    def stock(self, **arguments):
        from megatron.core.pipeline_parallel import get_forward_backward_func

        with self.chunks.safe_p2p():
            return get_forward_backward_func()(model=self.model, **arguments)

    def load(self, folder):
        from megatron_kl.mcore.hf import weights as hf_weights

        for model in self.chunks.models:
            hf_weights.load(model, folder)

    def grads(self):
        return [p.main_grad.clone() for model in self.chunks.models for p in model.parameters() if p.requires_grad]

    def check_grads(self, oracle):
        """Each of this rank's gradients, against its part of the transformers model's, or of those in a dict."""
        from megatron_kl.mcore.hf import names as hf_names
        from megatron_kl.mcore.hf import weights as hf_weights

        expected = oracle if isinstance(oracle, dict) else {name: p.grad for name, p in oracle.named_parameters()}
        architecture = hf_weights.read_architecture(self.folder)
        for entry in (entry for model in self.chunks.models for entry in model.sharded_state_dict().values()):
            if hf_names.shards_of(entry):
                entry.data = entry.data.main_grad
            for piece in (p for shard in hf_names.shards_of(entry) for p in hf_names.pieces(shard, architecture)):
                wanted = expected[piece.name]
                torch.testing.assert_close(
                    piece.local.cpu().double(), wanted[piece.place], rtol=0, atol=1e-4 * wanted.abs().max().item()
                )


def zero_loss(mask, output):
    return 0 * output.sum(), mask.sum().int(), {}


def lm_loss(mask, output):
    total = (output * mask).sum()
    return total.clone(), mask.sum().int(), {"loss": total.detach()}
