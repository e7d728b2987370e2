"""The adapter's own logic, over a stand-in for ms-swift. test_trainers.py runs the real one."""

import os
import runpy
import sys
from unittest import mock

import pytest
import torch

from megatron_kl.hosts import ms_swift
from tests.hosts.ms_swift import stand_in
from tests.hosts.ms_swift.float64 import divergence
from tests.hosts.ms_swift.jobs import PLUGIN
from tests.hosts.ms_swift.stand_in import MegatronSftArguments as Arguments
from tests.support.loops import Loop
from tests.support.models import VOCAB, distributions, load, make_rollouts
from tests.support.ranks import on_ranks, run

GRPO = {"rlhf_type": "grpo"}
GKD = {"rlhf_type": "gkd"}
REFUSED = [
    ("kl_coef=0.1", {"rlhf_type": "dpo"}, "can't act with --rlhf_type dpo"),
    ("kl_target=0.1", {"task_type": "embedding"}, "can't act with --task_type embedding"),
    ("kl_coef=0.1", GRPO | {"skip_megatron_init": True}, "can't act with --use_ray"),
    ("kl_vocab_size=100", {"rlhf_type": "kto"}, "kl_vocab_size needs megatron-kl's head"),
    ("kl_domains=domains.yaml", GRPO, "kl_domains"),
    ("kl_ref_checkpoint=base", {"tuner_type": "lora"}, "LoRA's adapters"),
    ("kl_coef=0.1", {"context_parallel_size": 2, "cp_partition_mode": "contiguous"}, "zigzag"),
    ("kl_estimator=k3+", GRPO | {"beta": 0}, "--beta is 0"),
    ("kl_target=0.1", GRPO | {"top_p": 0.9}, "--top_p 0.9"),
    ("kl_target=0.1", GRPO | {"repetition_penalty": 1.1}, "--repetition_penalty 1.1"),
    ("kl_target=0.1", GRPO | {"structured_outputs_regex": "[0-9]+"}, "--structured_outputs_regex"),
    ("kl_estimator=full", GRPO | {"kl_in_reward": True}, "this job's is in the reward"),
    ("kl_fraction=0.5", GRPO | {"kl_in_reward": True}, "this job's is in the reward"),
    ("kl_estimator=k3+", GRPO | {"loss_type": "real"}, "--loss_type real"),
    ("kl_coef=0", GKD, "no coefficient"),
    ("kl_penalty_step_lag=2", GKD, "no reference"),
    ("kl_estimator=k3", GKD, "full, forward or jsd"),
    ("kl_estimator=jsd,kl_jsd_beta=2", GKD, "from 0 to 1"),
]


def _load_plugin():
    """As ms-swift does, this puts the file's folder on the path."""
    sys.path.insert(0, str(PLUGIN.parent))
    runpy.run_path(str(PLUGIN))
    assert str(PLUGIN.parent) not in sys.path


def _refusals():
    stand_in.install()
    with mock.patch.dict(sys.modules):
        del sys.modules["swift.megatron.trainers.gkd_trainer"]
        with pytest.raises(ValueError, match=r"which has no swift\.megatron\.trainers\.gkd_trainer"):
            _load_plugin()
    _load_plugin()
    for settings, changes, message in REFUSED:
        os.environ["MEGATRON_KL"] = settings
        with pytest.raises(ValueError, match=message):
            Arguments(**changes)
    os.environ["MEGATRON_KL"] = "kl_estimator=full"
    Arguments(**GRPO, kl_in_reward=True, scale_rewards="gdpo")  # ms-swift then moves the KL to the loss
    with pytest.raises(ValueError, match="a trainer other than Megatron's"):
        stand_in.SwiftSft().run()
    os.environ["MEGATRON_KL"] = "1"
    with pytest.warns(UserWarning, match="can't honour --rlhf_type dpo"):
        Arguments(rlhf_type="dpo")


def test_what_cant_act_is_refused_as_the_arguments_are_parsed():
    on_ranks(1, _refusals)


def _gradients(folder, other, checkpoint):
    stand_in.install()
    _load_plugin()
    rows = make_rollouts(4, sampler=load(folder))
    layout = {"tp": 2, "sequence_parallel": True, "dtype": "fp32"}
    loop, frozen = (Loop(each, rows, layout, calculate_per_token_loss=True) for each in (folder, other))
    others = [model.requires_grad_(False) for model in frozen.chunks.policies]
    models = load(folder), load(other).requires_grad_(False)

    def check(kind, settings, per_token, *, arguments=(), **given):
        """`per_token` gets both models' distributions at a temperature, a picker of labels, and the sampler's."""
        os.environ["MEGATRON_KL"] = f"kl_vocab_size={VOCAB},{settings}"
        trainer = kind(Arguments(**dict(arguments)), loop, **given)
        reports, *_ = trainer.train_step()
        losses = []
        for row in rows:
            labels = torch.tensor(row["response_ids"])[:, None]
            values = per_token(
                lambda temperature, row=row: [distributions(model, row, temperature) for model in models],
                lambda logprobs, labels=labels: logprobs.gather(1, labels)[:, 0],
                torch.tensor(row["logprobs"]),
            )
            losses.append(values[torch.tensor(row["loss_mask"]) == 1])
        models[0].zero_grad()
        torch.cat(losses).mean().backward()
        loop.check_grads(models[0])
        return trainer, reports[-1]

    def cross_entropy(at, picked, _):
        return -picked(at(1)[0])

    def anchored(at, picked, _):
        return -picked(at(1)[0]) + 0.5 * divergence(*at(1), 1)

    def distilled(at, picked, _):
        return divergence(*at(0.8), 0.3) - 0.3 * picked(at(1)[0])

    def hosts_k3(at, picked, _):
        gap = torch.sub(*map(picked, at(0.8)))
        return 0.5 * ((-gap).exp() + gap)

    def true_gradient(at, picked, sampler):
        p, q = map(picked, at(0.8))
        return 0.5 * ((p - sampler).exp() * (p - q)).detach() * p

    check(stand_in.MegatronTrainer, "", cross_entropy)
    check(
        stand_in.MegatronGKDTrainer, "kl_estimator=jsd,kl_jsd_beta=0.3", distilled, arguments=GKD, teacher_models=others
    )
    grpo = {"arguments": GRPO | {"beta": 0.5}, "ref_models": others}
    check(stand_in.MegatronGRPOTrainer, "kl_estimator=full", lambda at, *_: 0.5 * divergence(*at(0.8), 1), **grpo)
    check(stand_in.MegatronGRPOTrainer, "kl_estimator=k3+", true_gradient, **grpo)
    trainer, _ = check(stand_in.MegatronGRPOTrainer, "kl_target=1e-3", hosts_k3, **grpo)
    assert trainer.train_step()[0][-1]["kl/coef"] > 0.5

    settings = f"kl_coef=0.5,kl_target=1e-3,kl_ref_checkpoint={other}"
    trainer, report = check(stand_in.MegatronTrainer, settings, anchored)
    sys.modules["swift.megatron.utils.megatron_lm_utils"].save_mcore_checkpoint(output_dir=checkpoint)
    next_coef = trainer.train_step()[0][-1]["kl/coef"]
    resumed = stand_in.MegatronTrainer(Arguments(model=checkpoint, iteration=1), loop)
    assert report["kl/coef"] == 0.5 < next_coef == resumed.train_step()[0][-1]["kl/coef"]

    stand_in.RLHFMegatronArgumentsMixin().__post_init__()  # an export's, which has none of a trainer's options
    sys.modules["swift.megatron.utils.megatron_lm_utils"].save_mcore_checkpoint(output_dir=f"{checkpoint}/export")
    assert not os.path.exists(f"{checkpoint}/export")

    os.environ["MEGATRON_KL"] = "kl_target=1e-3"
    with pytest.raises(ValueError, match="would then take as the reference too"):
        stand_in.MegatronGRPOTrainer(Arguments(**GRPO, model=checkpoint, iteration=1), loop, ref_models=others)

    class WithoutKL(stand_in.MegatronGRPOTrainer):
        def loss_func(self, output_tensor, data):
            return output_tensor.sum(), data["grpo_batch"].completion_mask.sum(), {}

    os.environ["MEGATRON_KL"] = "kl_estimator=k3+"
    with pytest.raises(ValueError, match="didn't reach the loss"):
        WithoutKL(Arguments(**GRPO), loop, ref_models=others).train_step()
    ms_swift.ADAPTER.uninstall()


def test_each_trainers_gradient_is_float64s_at_tp2_and_the_state_resumes(tiny, tmp_path):
    on_ranks(2, _gradients, *(tiny(num_hidden_layers=1, drift=drift) for drift in (0, 0.05)), str(tmp_path))


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("sft --lr 1", "sft --lr 1 --external_plugins ours.py"),
        ("rlhf --external_plugins a.py b.py --lr 1", "rlhf --external_plugins ours.py a.py b.py --lr 1"),
        ("rlhf --external_plugins=a.py", "rlhf --external_plugins ours.py a.py"),
        ("rlhf {tmp}/recipe.yaml --lr 1", "rlhf {tmp}/recipe.yaml --lr 1 --custom_register_path ours.py"),
    ],
)
def test_the_example_keeps_the_recipes_own_plugins(tmp_path, words, expected):
    for name, printed in {"python": "ours.py", "megatron": '"$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\necho {printed}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "recipe.yaml").write_text("external_plugins: [a.py]\n")
    words, expected = (text.format(tmp=tmp_path) for text in (words, expected))
    path = os.pathsep.join([str(tmp_path), os.environ["PATH"]])
    assert run(["examples/hosts/ms_swift.sh", *words.split()], env={"PATH": path}).stdout.strip() == expected
