"""Declare the options of `train`."""

import dataclasses
from typing import Any, Literal

from megatron_kl._support import check_integer, check_number, check_temperature
from megatron_kl.app.options.job import JobOptions, parse_template_arguments
from megatron_kl.flags import flag
from megatron_kl.settings import SCHEDULE_SETTINGS, KLSettings, RegularizerSettings, option, values_of

# With --sft, these say how its file is read. The other `PromptOptions` are for sampling.
_SFT_READING = ("max_prompt_tokens", "long_prompts", "prompt_column", "answer_column", "chat", "chat_template_kwargs")
# With --sft there are no advantages, no old policy and no stored logprobs for these to act on.
_NOT_IN_SFT = (
    "group_size", "save_rollouts", "optimizer_steps", "clip_low", "clip_high", "entropy_coef", "normalize_advantages",
    "temperature", "precomputed_reference", "teacher_logprobs", "vllm_logprobs", "kl_rest", "kl_placement",
    "kl_reward_level", "kl_source", "kl_off_policy_ratio", "recompute_old_logprobs", "importance_sampling",
    "importance_threshold",
)  # fmt: skip


@dataclasses.dataclass(frozen=True, kw_only=True)
class PromptOptions:
    """These options say how prompts are read, and how the trainer samples from them."""

    max_prompt_tokens: int | None = option(
        None, "the longest prompt, or with --sft the longest row; by default what the model's context leaves"
    )
    long_prompts: Literal["error", "skip", "keep-start", "keep-end"] = option("error", "what to do with longer ones")
    prompt_column: str | None = option(None, "the prompts' column, or several joined as in body+question")
    answer_column: str | None = option(None, "the answers' column, or a path such as extra_info.answer")
    bad_answers: Literal["error", "skip"] = option("error", "what to do with prompts whose answer can't be read")
    chat: bool = option(False, "put text prompts through the chat template too, as a user's message")
    chat_template_kwargs: str | None = option(
        None, 'variables of the chat template as JSON, such as {"enable_thinking": false}; a row\'s own come first'
    )
    assistant_turn: Literal["drop", "continue"] = option("drop", "what becomes of an assistant's turn that ends a chat")
    prompts: str | None = option(None, "a file of prompts, or 'builtin'")
    reward: str | None = option(
        None, "exact, contains, f1, math, count-up, module:function or file.py:function; without one, train distils"
    )
    group_size: int | None = option(None, "responses to each prompt; by default 4, and 1 in distillation")
    top_p: float = option(1.0, "sample from the fewest likeliest tokens whose probability reaches this")
    top_k: int | None = option(None, "sample from the likeliest N tokens; it acts before --top-p")
    max_new_tokens: int = option(64, "the longest response")
    stop: list[str] | None = option(None, "end a response where it holds this text; give the flag once for each")
    sample_batch_size: int = option(64, "sequences that a rank samples at once")
    save_rollouts: bool = option(False, "write the training samples to OUTPUT/rollouts.jsonl")

    def template_arguments(self) -> dict[str, Any]:
        return parse_template_arguments(self.chat_template_kwargs)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainOptions(RegularizerSettings, PromptOptions, JobOptions):
    kl_coef: float | None = option(  # type: ignore[assignment]
        None, "the KL coefficient, or its starting value; by default 0.04, and 1 in distillation"
    )
    sft: str | None = option(None, "fine-tune on this file of chats, or of prompts and completions")
    steps: int = option(100, "rollout batches in total, also when resuming")
    optimizer_steps: int = option(1, "optimizer steps in each rollout batch")
    lr: float = option(1e-6, "Adam's learning rate, at its peak")
    lr_warmup_iters: int = option(0, "steps over which the learning rate rises from 0")
    lr_decay_style: Literal["constant", "linear", "cosine", "inverse-square-root"] = option(
        "constant", "how the learning rate falls after the warm-up"
    )
    lr_decay_iters: int | None = option(None, "the step at which it reaches --min-lr; by default --steps")
    min_lr: float = option(0.0, "the learning rate that the decay ends at")
    adam_eps: float = option(1e-8, "Adam's epsilon")
    weight_decay: float = option(0.0, "decoupled weight decay")
    clip_grad: float = option(1.0, "the largest gradient norm; 0 for no clipping")
    clip_low: float = option(0.2, "PPO's ratio is clipped at 1 minus this")
    clip_high: float = option(0.2, "PPO's ratio is clipped at 1 plus this")
    entropy_coef: float = option(0.0, "take this times the entropy off the loss")
    normalize_advantages: bool = option(True, "divide advantages by their group's standard deviation")
    precomputed_reference: bool = option(True, "use the ref_logprobs or the teacher's top-k in a rollouts file")
    teacher_logprobs: Literal["generated", "prompt"] | None = option(
        None, "which top logprobs of vLLM's or SGLang's are the teacher; by default those of a file with no rewards"
    )
    seed: int = option(0, "seeds the order of prompts or chats, sampling and the built-in model")
    distributed_optimizer: bool = option(False, "split the optimizer's state over data-parallel ranks")
    overlap: bool = option(False, "overlap gradient reduction and parameter gathers with compute")
    recompute_activations: bool = option(False, "compute each layer again in backward")
    calculate_per_token_loss: bool = option(False, "Megatron's setting; it doesn't change the result")
    initial_loss_scale: float = option(65536.0, "fp16's starting loss scale")
    eval_prompts: str | None = option(
        None, "a file of held-out prompts, or 'builtin'; with --sft and no --reward, of held-out chats"
    )
    eval_interval: int | None = option(None, "evaluate on them every so many steps, besides at the start and the end")
    save_interval: int | None = option(
        None, "save every so many steps, and at the end; by default every ten minutes; 0 saves only on a signal"
    )
    keep_checkpoints: int = option(2, "how many checkpoints to keep")
    resume: bool = option(False, "go on from the output folder's newest checkpoint, or start if it has none")
    overwrite: bool = option(False, "replace the run that the output folder holds")
    export: bool = option(True, "write the final weights to OUTPUT/hf, for transformers")
    tensorboard: bool = option(False, "log to OUTPUT/tensorboard")
    wandb_project: str | None = option(None, "log to this Weights & Biases project")

    def check(self) -> None:
        super().check()
        if [self.prompts, self.rollouts, self.sft].count(None) != 2:
            raise ValueError("give either --prompts or --rollouts or --sft")
        if self.sft is not None:
            self._check_sft()
        for name in ("steps", "optimizer_steps", "keep_checkpoints", "max_new_tokens", "sample_batch_size"):
            check_integer(flag(name), getattr(self, name))
        for name in ("lr", "min_lr", "weight_decay", "clip_grad", "clip_low", "clip_high", "entropy_coef"):
            check_number(flag(name), getattr(self, name), allow_zero=True)
        check_temperature("--temperature", self.temperature)
        check_number("--adam-eps", self.adam_eps)
        if check_number("--initial-loss-scale", self.initial_loss_scale) < 1:
            raise ValueError(f"--initial-loss-scale must be at least 1, got {self.initial_loss_scale:g}")
        if check_integer("--seed", self.seed, 0) >= 2**62:
            raise ValueError(f"--seed must be below 2^62, got {self.seed}")
        check_integer("--save-interval", self.save_interval or 0, 0)
        if self.resume and self.overwrite:
            raise ValueError("--resume and --overwrite conflict: choose one")
        if self.batch_size < self.optimizer_steps:
            raise ValueError(f"--batch-size {self.batch_size} can't fill {self.optimizer_steps} optimizer steps")
        if self.teacher_logprobs and (self.prompts is not None or not self.precomputed_reference):
            raise ValueError("--teacher-logprobs needs --rollouts, and conflicts with --no-precomputed-reference")
        if self.eval_interval is not None:
            check_integer("--eval-interval", self.eval_interval)
            if self.eval_prompts is None:
                raise ValueError("--eval-interval needs --eval-prompts")
        self._check_learning_rate()
        self._check_sampling()
        self.template_arguments()
        if self.rollouts is not None:
            self._check_rollouts()
        if self.prompts is not None:
            self._check_prompts()

    def _check_learning_rate(self) -> None:
        check_integer("--lr-warmup-iters", self.lr_warmup_iters, 0)
        if self.lr_decay_style == "constant":
            if self.lr_decay_iters is not None or self.min_lr:
                raise ValueError("--lr-decay-iters and --min-lr need an --lr-decay-style other than constant")
            return
        if self.min_lr > self.lr:
            raise ValueError(f"--min-lr {self.min_lr:g} is above --lr {self.lr:g}")
        end = self.steps if self.lr_decay_iters is None else check_integer("--lr-decay-iters", self.lr_decay_iters)
        if self.lr_warmup_iters >= end:
            raise ValueError(f"--lr-warmup-iters {self.lr_warmup_iters} leaves no room for a decay that ends at {end}")

    def _check_sampling(self) -> None:
        if check_number("--top-p", self.top_p) > 1:
            raise ValueError(f"--top-p must be above 0 and at most 1, got {self.top_p:g}")
        if self.top_k is not None:
            check_integer("--top-k", self.top_k)
        if "" in (self.stop or []):
            raise ValueError("--stop is empty, and would end every response at its first token")

    def _check_sft(self) -> None:
        changed = [name for name, value in vars(self).items() if value != getattr(TrainOptions, name)]
        if unused := [name for name in changed if name in _NOT_IN_SFT]:
            raise ValueError(f"{flag(unused[0])} doesn't apply to --sft, whose loss is the cross-entropy plus the KL")
        sampling = {*values_of(self, PromptOptions), "reward_key"} - set(_SFT_READING)
        if (unused := [name for name in changed if name in sampling]) and not (self.eval_prompts and self.reward):
            raise ValueError(
                f"{flag(unused[0])} would do nothing with --sft, which samples only to evaluate, with both "
                "--eval-prompts and --reward"
            )
        if self.max_prompt_tokens is not None:
            check_integer("--max-prompt-tokens", self.max_prompt_tokens, 2)

    def _check_rollouts(self) -> None:
        values = values_of(self, PromptOptions)
        changed = [name for name, value in values.items() if value not in (None, getattr(DEFAULTS, name))]
        # Evaluation samples too, but it has no groups and saves nothing.
        unused = [name for name in changed if self.eval_prompts is None or name in ("group_size", "save_rollouts")]
        if unused:
            raise ValueError(f"{flag(unused[0])} applies to --prompts, and would do nothing with --rollouts")

    def _check_prompts(self) -> None:
        if self.reward is None and self.ref_model is None:
            raise ValueError("--prompts needs --reward, or --ref-model to distil from")
        distils = self.reward is None
        size = check_integer("--group-size", self.resolved(distils=distils).group_size, 1 if distils else 2)
        if self.batch_size % size:
            raise ValueError(f"--batch-size {self.batch_size} would split a group: use a multiple of {size}")

    def resolved(self, *, distils: bool, exact: bool = False) -> "TrainOptions":
        """Return the options with the defaults that depend on the data filled in.

        `distils` says that there are no rewards, and `exact` that a sampled estimator wouldn't serve.
        """
        values: dict[str, Any] = {"kl_coef": self.kl_coef}
        if self.kl_coef is None:
            values["kl_coef"] = 1.0 if distils else KLSettings.kl_coef
        if self.group_size is None and self.sft is None:
            values["group_size"] = 1 if distils and self.prompts is not None else 4
        if (distils or exact) and self.kl_estimator is None and self.kl_placement == "loss":
            values["kl_estimator"] = "forward" if distils and self.prompts is None and not self.samples_rest else "full"
        if self.lr_decay_style != "constant" and self.lr_decay_iters is None:
            values["lr_decay_iters"] = self.steps  # so that a resume with other --steps names the new curve
        if distils and values["kl_coef"] == 0:
            raise ValueError("with no rewards the divergence is the whole loss, so --kl-coef 0 would train nothing")
        if distils and self.kl_reward_level == "sequence":
            raise ValueError("--kl-reward-level sequence needs rewards, whose groups give it a baseline")
        return dataclasses.replace(self, **values)

    @property
    def samples_rest(self) -> bool:
        """Return whether the tokens outside a teacher's top k are estimated from the sampled one."""
        return self.kl_rest == "sampled"

    @property
    def truncates(self) -> bool:
        """Return whether sampling leaves tokens out."""
        return self.top_p < 1 or self.top_k is not None

    def ineffective_options(self, *, distils: bool) -> list[str]:
        """Return a sentence for each option that is set, and that the others leave without effect."""
        reference = " ".join(["ref_model", *SCHEDULE_SETTINGS, "kl_snapshot_dir"])
        only_built_in = {self.prompts, self.eval_prompts} - {None} == {"builtin"}
        cases = [
            ("initial_loss_scale", self.dtype != "fp16", "without --dtype fp16"),
            (reference, not self.uses_kl, "with --kl-coef 0, unless you pass --kl-log-always"),
            ("kl_target", self.kl_ref_reset_interval == 1, "when the reference is reset to the policy at every step"),
            ("normalize_advantages", distils, "without rewards"),
            ("clip_low clip_high importance_sampling", distils and self.kl_placement == "loss", "without rewards"),
            ("vllm_logprobs", self.prompts is not None, "with --prompts"),
            ("reward_key", self.prompts is not None and distils, "without rewards"),
            ("bad_answers", self.reward is None, "without --reward"),
            ("chat assistant_turn prompt_column answer_column", only_built_in, "with the built-in prompts"),
        ]
        sentences = []
        for names, applies, when in cases:
            changed = [name for name in names.split() if getattr(self, name) != getattr(TrainOptions, name)]
            if applies:
                sentences += [f"{flag(name)} has no effect {when}." for name in changed]
        if distils and self.kl_target is not None:
            sentences.append("Without rewards, --kl-target only rescales the whole loss, which Adam mostly undoes.")
        if self.lr_decay_iters is not None and self.lr_decay_iters < self.steps and self.min_lr == 0:
            sentences.append(f"The learning rate is 0 after step {self.lr_decay_iters}: raise --lr-decay-iters.")
        if any(text.startswith("\\n") for text in self.stop or []):
            sentences.append("--stop is taken as it stands, so \\n is no line break. In a shell, write $'\\n'.")
        return sentences


DEFAULTS = TrainOptions().resolved(distils=False)  # those of training on rewards
