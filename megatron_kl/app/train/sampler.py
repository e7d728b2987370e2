"""Turn prompts into rollouts: the ranks share the sampling, and the reward scores the responses."""

import dataclasses
import random
from collections.abc import Sequence

import torch

from megatron_kl.app.model.batches import Example, check_max_tokens
from megatron_kl.app.model.folder import ModelFiles
from megatron_kl.app.options import TrainOptions
from megatron_kl.app.train.prompt_tokens import tokenized_prompts
from megatron_kl.app.train.rewards import Reward, Sample
from megatron_kl.app.train.rewards.thinking import decode_with_marks
from megatron_kl.app.train.sampling import Response, sample
from megatron_kl.app.train.stop_criteria import StopCriteria
from megatron_kl.app.train.timings import Timings
from megatron_kl.data.prompts import Prompt
from megatron_kl.data.rollouts import Rollout
from megatron_kl.distributed import groups
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.rl.dispatch import dispatch

Tokenized = tuple[Prompt, list[int]]


class Sampler:
    """A Sampler reads and checks the training prompts, or the `held_out` ones.

    Attributes:
        prompts: Each prompt, with its ids.
        fields: The per-token data of the rollouts, as the model's keywords.
    """

    def __init__(self, options: TrainOptions, model: ModelFiles, vocab_size: int, *, held_out: bool = False) -> None:
        self._options = options
        self._vocab_size = vocab_size
        self._reward = None
        if options.reward is not None:
            self._reward = Reward(options.reward, key=options.reward_key, chat=options.chat, own_globals=held_out)
        self._stops = StopCriteria(model, options.stop or [])
        self.fields = ["loss_mask", "sampler_logprobs", *(["keep_ids"] if options.truncates else [])]
        self.prompts = tokenized_prompts(
            options,
            model,
            vocab_size,
            path=options.eval_prompts if held_out else options.prompts,
            reward=self._reward,
        )
        prompt, ids = max(self.prompts, key=lambda item: len(item[1]))
        longest = Example(ids, range(options.max_new_tokens), {})
        advice = ", or lower --max-new-tokens"
        check_max_tokens(prompt.where, longest, options, max_tokens=options.max_tokens, advice=advice)
        needs_text = self._reward is not None and self._reward.needs_text
        self._tokenizer = model.tokenizer if model.has_tokenizer or needs_text else None

    def rollouts(
        self, chunks: Chunks, prompts: Sequence[Tokenized], *, group_size: int, seed: str, step: int, timings: Timings
    ) -> list[Rollout]:
        """Return a group for each prompt, all on every rank. Their `fields` have the text, for people to read."""
        items = [item for item in prompts for _ in range(group_size)]
        with timings.phase("sample"):
            responses = self._sample(chunks, [ids for _, ids in items], seed)
        timings.count("sample", sum(len(response.tokens) for response in responses))
        samples = [
            Sample(
                prompt=prompt,
                prompt_ids=ids,
                response_ids=response.tokens,
                group=f"{step}-{index // group_size}",
                prompt_text=None if self._tokenizer is None else self._tokenizer.decode(ids),
                response=None if self._tokenizer is None else self._stops.text(response.tokens),
                marked_response=self._marked(response.tokens),
            )
            for index, ((prompt, ids), response) in enumerate(zip(items, responses, strict=True))
        ]
        rollouts = list(map(self._rollout, samples, responses))
        if self._reward is None:
            return rollouts
        with timings.phase("reward"):
            results = self._reward.score(samples, ranks=chunks.world, step=step, steps=self._options.steps)
        return [
            dataclasses.replace(
                rollout, reward=result.reward, fields={**rollout.fields, "reward_metrics": result.metrics or None}
            )
            for rollout, result in zip(rollouts, results, strict=True)
        ]

    def _marked(self, tokens: list[int]) -> str | None:
        return None if self._tokenizer is None else decode_with_marks(self._tokenizer, tokens, self._stops.text)

    def _sample(self, chunks: Chunks, prompts: list[list[int]], seed: str) -> list[Response]:
        options = self._options
        samplers = chunks.dp_cp
        generator = torch.Generator().manual_seed(random.Random(seed).getrandbits(63))
        uniforms = torch.rand(len(prompts), options.max_new_tokens, dtype=torch.float64, generator=generator)
        plan = dispatch(
            list(map(len, prompts)), dp_size=groups.size(samplers), micro_batch_size=options.sample_batch_size
        )
        mine: list[Response] = []
        for indices in plan.steps[0][groups.rank(samplers)]:
            rows = indices or [0]  # a rank with nothing left still takes part
            mine += sample(
                chunks,
                [prompts[row] for row in rows],
                uniforms[rows],
                temperature=options.temperature,
                vocab_size=self._vocab_size,
                has_ended=[self._stops.watcher() for _ in rows],
                top_k=options.top_k,
                top_p=options.top_p,
            )[: len(indices)]
        return plan.restore(groups.gather_objects(mine, samplers))

    def _rollout(self, drawn: Sample, response: Response) -> Rollout:
        prompt = drawn.prompt
        return Rollout(
            where=prompt.where,
            prompt_ids=drawn.prompt_ids,
            response_ids=response.tokens,
            loss_mask=[1] * len(response.tokens),
            group=drawn.group,
            logprobs=response.logprobs,
            temperature=self._options.temperature,
            keep_sets=response.keep_sets,
            truncated=response.truncated,
            fields={
                "prompt": prompt.content if isinstance(prompt.content, str) else drawn.prompt_text,
                "response": drawn.response,
                "answer": prompt.columns.get("answer"),
            },
        )
