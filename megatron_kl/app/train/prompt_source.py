"""Rollout batches that the policy samples from prompts."""

import dataclasses
import random

import torch
import torch.distributed as dist

from megatron_kl.app.model.folder import ModelFiles
from megatron_kl.app.options import TrainOptions
from megatron_kl.app.train.prompt_tokens import tokenized_prompts
from megatron_kl.app.train.rewards import Reward, Sample
from megatron_kl.app.train.sampling import Response, sample
from megatron_kl.data.prompts import Prompt
from megatron_kl.data.rollouts import Rollout
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.ops import groups
from megatron_kl.rl.dispatch import dispatch


class PromptSource:
    """Each lap over the prompts has its own order. `chunks` has to be set before the first batch."""

    chunks: Chunks

    def __init__(self, options: TrainOptions, model: ModelFiles, vocab_size: int) -> None:
        self._options = options
        self._vocab_size = vocab_size
        self.position = 0
        self.distils = options.reward is None
        self.fields = ["loss_mask", "sampler_logprobs", *(["keep_ids"] if options.truncates else [])]
        self._reward = None if options.reward is None else Reward(options.reward, chat=options.chat)
        self._prompts = tokenized_prompts(options, model, vocab_size)
        self._tokenizer = None
        if self._reward is not None:
            self._reward.check(prompt for prompt, _ in self._prompts)
            if model.has_tokenizer or self._reward.needs_text:
                self._tokenizer = model.tokenizer
        self._stop_tokens = model.stop_tokens()
        self._lap = -1
        self._order = list(range(len(self._prompts)))

    def _next_prompt(self) -> tuple[Prompt, list[int]]:
        lap, index = divmod(self.position, len(self._prompts))
        if lap != self._lap:
            self._lap = lap
            self._order = sorted(self._order)
            random.Random(f"prompts {self._options.seed} {lap}").shuffle(self._order)
        self.position += 1
        return self._prompts[self._order[index]]

    def next_batch(self, step: int) -> list[Rollout]:
        """The whole batch, on every rank."""
        size = self._options.group_size
        chosen = [self._next_prompt() for _ in range(self._options.batch_size // size)]
        items = [item for item in chosen for _ in range(size)]
        responses = self._sample([ids for _, ids in items], step)
        rollouts = [
            Rollout(
                where=prompt.where,
                prompt_ids=ids,
                response_ids=response.tokens,
                loss_mask=[1] * len(response.tokens),
                group=str(index // size),
                logprobs=response.logprobs,
                keep_sets=response.keep_sets,
            )
            for index, ((prompt, ids), response) in enumerate(zip(items, responses, strict=True))
        ]
        if self._reward is None:
            return rollouts
        samples = [self._as_sample(prompt, rollout) for (prompt, _), rollout in zip(items, rollouts, strict=True)]
        judgements = self._reward.judge(samples, ranks=dist.group.WORLD, step=step, steps=self._options.steps)
        return [dataclasses.replace(r, reward=judged.reward) for r, judged in zip(rollouts, judgements, strict=True)]

    def _sample(self, prompts: list[list[int]], step: int) -> list[Response]:
        options = self._options
        samplers = self.chunks.dp_cp
        generator = torch.Generator().manual_seed(random.Random(f"samples {options.seed} {step}").getrandbits(63))
        uniforms = torch.rand(len(prompts), options.max_new_tokens, dtype=torch.float64, generator=generator)
        plan = dispatch(
            list(map(len, prompts)), dp_size=groups.size(samplers), micro_batch_size=options.sample_batch_size
        )
        mine: list[Response] = []
        for indices in plan.steps[0][groups.rank(samplers)]:
            rows = indices or [0]  # a rank with nothing left still takes part
            mine += sample(
                self.chunks,
                [prompts[row] for row in rows],
                uniforms[rows],
                temperature=options.temperature,
                vocab_size=self._vocab_size,
                stop_tokens=self._stop_tokens,
                top_k=options.top_k,
                top_p=options.top_p,
            )[: len(indices)]
        return plan.restore(groups.gather_objects(mine, samplers))

    def _as_sample(self, prompt: Prompt, rollout: Rollout) -> Sample:
        tokenizer = self._tokenizer
        return Sample(
            prompt=prompt,
            prompt_ids=rollout.prompt_ids,
            response_ids=rollout.response_ids,
            group=str(rollout.group),
            prompt_text=None if tokenizer is None else tokenizer.decode(rollout.prompt_ids),
            response=None if tokenizer is None else tokenizer.decode(rollout.response_ids, skip_special_tokens=True),
        )
