"""Run slime's real passes, loss, training step and checkpoints at TP2 x CP2, in its actor's order.

slime_driver.py MODEL OTHER_MODEL FOLDER
"""

import functools
import random
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import yaml

from megatron_kl import cpu

cpu.enable()
cpu.enable_megatron_lm()

from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.training import arguments, get_args, initialize_megatron
from slime.backends.megatron_utils import checkpoint, data, loss
from slime.backends.megatron_utils import model as host
from slime.utils import accelerator
from slime.utils.misc import load_function

from megatron_kl.hosts import slime as adapter
from tests.hosts import support
from tests.mcore.head.test_head import ops_used
from tests.support.loops import Loop
from tests.support.models import load, logprobs, make_rollouts
from tests.support.ranks import ROOT

OFF = """allgather_cp ci_test enable_mtp_training get_mismatch_metrics normalize_advantages recompute_loss_function
    use_critic
    reset_optimizer_states use_dynamic_batch_size use_opd use_opsm use_rollout_entropy use_rollout_logprobs
    use_tensorboard use_tis use_unbiased_kl use_wandb wandb_always_use_train_step"""
UNSET = """custom_advantage_function_path custom_megatron_before_log_prob_hook_path eps_clip_c
    custom_megatron_before_train_step_hook_path custom_pg_loss_reducer_function_path
    save_debug_train_data ci_save_grad_norm ci_load_grad_norm"""
SETTINGS = {
    "advantage_estimator": "grpo",
    "loss_type": "policy_loss",
    "use_kl_loss": True,
    "kl_loss_type": "low_var_kl",
}
SETTINGS |= {"kl_coef": 0.0, "kl_loss_coef": 0.5, "entropy_coef": 0.01, "eps_clip": 0.2, "eps_clip_high": 0.2}
SETTINGS |= {
    "rollout_temperature": 0.7,
    "rollout_top_p": 1.0,
    "data_pad_size_multiplier": 4,
    "log_probs_chunk_size": -1,
}
ROWS = [
    {name: value * support.STRETCH if isinstance(value, list) else value for name, value in row.items()}
    for row in make_rollouts(4)
]
LAYOUT = {"tp": 2, "cp": 2, "sequence_parallel": True}


class InCpuMode(accelerator.cuda.CUDAAccelerator):
    def is_available(self):
        return True


def top_p_sets():
    """Return sets as slime's rollouts hold them. A tool's token has an empty set, and some sets lack their token."""
    rng = random.Random(0)
    columns = {"rollout_top_p_token_ids": [], "rollout_top_p_token_offsets": []}
    for row in ROWS:
        sets = [
            [token] * (rng.random() < 0.8) + rng.sample(range(support.VOCAB), rng.choice([0, 1, 3, 40]))
            for token in row["response_ids"]
        ]
        sets = [kept * scored for kept, scored in zip(sets, row["loss_mask"], strict=True)]
        columns["rollout_top_p_token_ids"].append(torch.tensor([each for kept in sets for each in kept]).int())
        columns["rollout_top_p_token_offsets"].append(torch.tensor([0, *map(len, sets)]).cumsum(0).int())
    return columns


class Actor:
    def __init__(self, folder, reference, settings=None, **changes):
        adapter.uninstall()
        self.args, self.loop, self.reference = get_args(), Loop(folder, [], LAYOUT), reference
        vars(self.args).update(
            {**dict.fromkeys(OFF.split(), False), **dict.fromkeys(UNSET.split()), **SETTINGS, **changes}
        )
        self.optimizer = self.loop.optimizer.megatron
        self.schedule = OptimizerParamScheduler(
            self.optimizer, 1e-3, 1e-3, 1e-3, 0, 100, "constant", 0, 0, 100, "constant"
        )
        if settings is not None:
            self.args.megatron_kl = settings
            load_function("megatron_kl.hosts.slime.install")(self.args)

    def rollout(self, number, *, old_pass=True):
        masks = [torch.tensor(row["loss_mask"]) for row in ROWS]
        batch = {"tokens": [torch.tensor(row["prompt_ids"] + row["response_ids"]) for row in ROWS], "loss_masks": masks}
        batch |= {"total_lengths": list(map(len, batch["tokens"])), "response_lengths": list(map(len, masks))}
        batch |= {"rewards": [row["reward"] - 0.5 for row in ROWS], "rollout_mask_sums": [mask.sum() for mask in masks]}
        batch["micro_batch_indices"] = [[0, 1], [2, 3]]
        if self.args.rollout_top_p != 1.0:
            batch |= top_p_sets()
        iterators, model = data.get_data_iterator(batch), self.loop.model
        score = functools.partial(
            host.forward_only,
            loss.get_log_probs_and_entropy,
            self.args,
            model,
            iterators,
            [2],
            use_rollout_top_p_replay=True,
        )
        policy = [parameter.data.clone() for parameter in model[0].parameters()]
        self.loop.load(self.reference)
        batch |= score(store_prefix="ref_")
        if self.args.use_opd:
            batch |= score(store_prefix="teacher_")
        for parameter, value in zip(model[0].parameters(), policy, strict=True):
            parameter.data.copy_(value)
        # Without that pass, slime reads the responses' shapes off the sampler's logprobs.
        batch |= score() if old_pass else {"rollout_log_probs": batch["ref_log_probs"]}
        loss.compute_advantages_and_returns(self.args, batch)
        host.train(number, model, self.optimizer, self.schedule, iterators, [2], [4])
        if not old_pass:
            return None
        mine = [
            loss.slice_log_prob_with_cp(m, len(t), len(m)) != 0 for m, t in zip(masks, batch["tokens"], strict=True)
        ]
        names = {"log_probs", "ref_log_probs", "teacher_log_probs", "entropy", "advantages"} & batch.keys()
        scored = {name: torch.cat(batch[name])[torch.cat(mine)] for name in names}
        moments = [state["exp_avg"].clone() for state in self.optimizer.chained_optimizers[0].optimizer.state.values()]
        return {**scored, "gradients": moments, "coef": self.args.kl_loss_coef}, torch.cat(batch["log_probs"])[
            ~torch.cat(mine)
        ]


def check_start_up(folder, other):
    with pytest.raises(ValueError, match="can't start from --kl-loss-coef 0"):
        Actor(folder, other, {"kl_target": 0.1}, kl_loss_coef=0.0)
    with pytest.raises(ValueError, match="kl_target needs slime's --use-kl-loss"):
        Actor(folder, other, {"kl_target": 0.1}, use_kl_loss=False)
    # A critic's arguments have no KL, whatever the actor's have.
    critic = Actor(folder, other, {"kl_target": 0.1}, use_kl_loss=False, use_critic=True)
    critic.loop.model[0].role = "critic"
    critic.rollout(0)
    assert adapter.ADAPTER.hooks.state is None

    example = yaml.safe_load((ROOT / "examples/hosts/slime.yaml").read_text())["megatron_kl"]
    with ops_used() as used:
        assert Actor(folder, other, example, kl_loss_coef=0.0).rollout(0)[0]["coef"] > example["kl_coef"]
    assert set(used) == {"score_hidden"}


def check_released_metric_name(folder, other):
    actor = Actor(folder, other, {"kl_target": 0.1})
    with mock.patch.object(host.logging_utils, "log", wraps=host.logging_utils.log) as log:
        actor.rollout(0)
    logged = [call.args[1]["train/kl/coef"] for call in log.call_args_list]
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, logged)
    assert [coefs for coefs in everyones if coefs] == [[SETTINGS["kl_loss_coef"]]]  # one rank logs


def check_one_step(folder, other, gaps):
    """With one optimizer step, slime takes the old logprobs from the training pass."""
    d = torch.cat(gaps)
    Actor(folder, other, {"kl_target": 0.1}).rollout(0, old_pass=False)
    weighted_k3 = (d.exp() * (torch.expm1(-d) + d)).mean().item()  # the reference stands in for the sampler here
    assert adapter.ADAPTER.hooks.state.controller.last_input == pytest.approx(weighted_k3, rel=1e-3)


def check_kl_acts(folder, other):
    in_reward = {"use_kl_loss": False, "kl_coef": 0.1}
    with pytest.raises(ValueError, match="grpo ignores --kl-coef"):
        Actor(folder, other, {"kl_target": 0.1}, **in_reward)
    Actor(folder, other, {"kl_target": 0.1}, **in_reward, advantage_estimator="reinforce_plus_plus_baseline").rollout(0)
    custom = {"loss_type": "custom_loss", "custom_loss_function_path": f"{loss.__name__}.sft_loss_function"}
    with pytest.raises(ValueError, match="didn't reach the loss"):
        Actor(folder, other, {"kl_target": 0.1}, **custom).rollout(0)
    plain, recomputed = (
        Actor(folder, other, {"kl_estimator": "k3+"}, recompute_loss_function=again).rollout(0)[0]
        for again in (False, True)
    )
    torch.testing.assert_close(recomputed, plain, rtol=1e-4, atol=2e-6)


def check_top_p_replay(folder, other):
    def run(settings, **changes):
        actor = Actor(folder, other, settings, rollout_top_p=0.9, **changes)
        if actor.args.allgather_cp:
            # Only DSA's attention reads that layout. What the layers compute doesn't matter to the head.
            actor.loop.model[0].register_forward_pre_hook(
                lambda _, args, kwargs: (args, kwargs | {"packed_seq_params": None}), with_kwargs=True
            )
        with mock.patch.object(host.logging_utils, "log", wraps=host.logging_utils.log) as log:
            results, of_tools = actor.rollout(0)
        assert not of_tools.any()
        metrics = {name: float(value) for call in log.call_args_list for name, value in call.args[1].items()}
        metrics.pop("train/kl/coef", None)
        return results, metrics

    for changes in (
        {"use_rollout_entropy": True},
        {"use_opd": True, "opd_kl_coef": 1.0, "opd_type": "megatron", "entropy_coef": 0.0, "use_unbiased_kl": True},
        {"advantage_estimator": "reinforce_plus_plus_baseline", "use_kl_loss": False, "kl_coef": 0.1},
        {"allgather_cp": True},
    ):
        stock = run(None, **changes)
        with ops_used() as used, mock.patch.object(loss, "_build_topp_keep_mask", None), support.no_warning_of_ours():
            ours = run({}, **changes)
        assert set(used) == {"score_hidden"}
        torch.testing.assert_close(ours, stock, rtol=1e-4, atol=2e-6)

    # A rolling reference's pass is put off until the policy is back, and is still masked by the policy's sets.
    rolling, _ = run({"kl_penalty_step_lag": 1})
    torch.testing.assert_close(rolling["ref_log_probs"], rolling["log_probs"])
    torch.testing.assert_close(rolling["log_probs"], run(None)[0]["log_probs"], rtol=1e-4, atol=2e-6)


def check(folder, other, saved):
    for changes in ({}, {"advantage_estimator": "reinforce_plus_plus_baseline", "use_kl_loss": False, "kl_coef": 0.1}):
        (stock, masked), (ours, skipped) = (
            Actor(folder, other, settings, **changes).rollout(0) for settings in (None, {})
        )
        torch.testing.assert_close(ours, stock, rtol=1e-4, atol=1e-6)
        assert masked.all()
        assert (
            skipped.all() if changes else not skipped.any()
        )  # tool tokens never reach the head, unless rewards need them
    check_start_up(folder, other)
    check_released_metric_name(folder, other)
    check_top_p_replay(folder, other)
    with pytest.warns(UserWarning, match="--recompute-loss-function"):
        Actor(folder, other, {}, recompute_loss_function=True)

    Actor(folder, other, {"kl_target": 1e-9, "kl_horizon": 8, "kl_estimator": "k2", "kl_unit": "sequence_sum"}).rollout(
        0
    )
    assert get_args().kl_loss_coef == pytest.approx(0.5 * (1 + 0.2 * 4 / 8))
    gaps = [
        (logprobs(load(folder), row, 0.7) - logprobs(load(other), row, 0.7))[torch.tensor(row["loss_mask"]).bool()]
        for row in ROWS
    ]
    target = torch.stack([gap.square().mean() / 2 for gap in gaps]).mean().item() / 1.1
    Actor(
        folder, other, {"kl_target": target, "kl_horizon": 4, "kl_estimator": "k2", "kl_unit": "sequence_mean"}
    ).rollout(0)
    assert get_args().kl_loss_coef == pytest.approx(0.55, rel=1e-4)
    check_one_step(folder, other, gaps)
    check_kl_acts(folder, other)

    settings = {"kl_target": 0.01, "kl_penalty_step_lag": 2}
    actor, whole = Actor(folder, other, settings, save=str(saved), load=str(saved)), []
    for number in range(5):
        whole.append(actor.rollout(number)[0])
        if number == 2:
            host.save(number, actor.loop.model, actor.optimizer, actor.schedule)
    for number, source in enumerate([0, 0, 0, 1, 2]):
        torch.testing.assert_close(whole[number]["ref_log_probs"], whole[source]["log_probs"])
    actor = Actor(folder, other, settings)
    checkpoint.load_checkpoint(actor.loop.model, actor.optimizer, actor.schedule, {}, False)
    torch.testing.assert_close([actor.rollout(number)[0] for number in (3, 4)], whole[3:], rtol=0, atol=0)


def measure(folder, other):
    actor = Actor(folder, other, {})

    variants = support.with_and_without(adapter.ADAPTER, lambda: actor.rollout(0))

    def chunked():
        with mock.patch.object(actor.args, "log_probs_chunk_size", 32):
            variants["stock"]()

    support.measure("slime", {**variants, "stock, --log-probs-chunk-size 32": chunked})


if __name__ == "__main__":
    folder, other, saved = map(Path, sys.argv[1:])
    sys.argv[1:] = [
        *support.ON_A_CPU,
        *support.TINY_GPT,
        "--tensor-model-parallel-size",
        "2",
        "--context-parallel-size",
        "2",
    ]
    accelerator.set_accelerator(InCpuMode())
    if hasattr(arguments, "parse_and_validate_args"):  # in older commits, the next line does that too
        arguments.parse_and_validate_args()
    initialize_megatron()
    measure(folder, other) if support.MEASURING else check(folder, other, saved)
    dist.barrier()
    print("slime's checks passed")
