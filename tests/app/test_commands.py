"""The commands as a user meets them."""

import json
import statistics
import sys

import pytest
import torch
import yaml

from megatron_kl.app import cli
from megatron_kl.app.model.folder import ModelFiles
from megatron_kl.app.options import TrainOptions
from tests.app.train.test_resume import BUILT_IN
from tests.mcore.hf.test_weights import check_scores, score
from tests.support.commands import arguments, assert_same_metrics, execute, refusal, train
from tests.support.models import load, make_rollouts, read_jsonl, write_jsonl
from tests.support.ranks import OLD_MEGATRON, on_ranks, run, torchrun_command

MODULE = [sys.executable, "-m", "megatron_kl"]


@pytest.mark.slow
def test_the_built_in_task_is_learnt_under_torchrun_and_logged(tmp_path):
    words = [
        "train",
        "--config",
        "examples/quickstart.yaml",
        "--output",
        tmp_path,
        "--steps",
        40,
        "--tp",
        1,
        "--tensorboard",
    ]
    assert "40/40" in run(torchrun_command(2, "-m", "megatron_kl", *words)).stdout
    rows = read_jsonl(tmp_path / "metrics.jsonl")
    assert statistics.fmean(row["reward"] for row in rows[-5:]) > 2 * rows[0]["reward"]
    assert load(tmp_path / "hf").config.vocab_size == 16
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["steps"] == 40
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    logged = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("kl/coef")
    assert [event.value for event in logged] == pytest.approx([row["kl/coef"] for row in rows])


@pytest.mark.slow
def test_a_launcher_without_a_guard_trains_with_its_own_estimator_and_saves(tmp_path):
    launcher = tmp_path / "launcher.py"
    launcher.write_text(
        "import megatron_kl, megatron_kl.app.cli\n"
        "megatron_kl.register_estimator('square', value=lambda d: d * d, slope=lambda d: 2 * d)\n"
        "megatron_kl.app.cli.main()\n"
    )
    options = ["--tp=1", "--pp=1", "--steps=2", "--kl-estimator=square", "--output", tmp_path / "run"]
    run([sys.executable, launcher, "train", "--config", "examples/quickstart.yaml", *options])
    assert read_jsonl(tmp_path / "run" / "metrics.jsonl")[-1]["kl/mean"] > 0
    assert (tmp_path / "run" / "checkpoints" / "step_0000002").is_dir()


@pytest.mark.slow
def test_wandb_offline(tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    words = arguments("train", **BUILT_IN, steps=2, output=tmp_path, wandb_project="kl", save_interval=0)
    run([*MODULE, *words], env={"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"})
    assert b"kl/coef" in next(tmp_path.glob("wandb/offline-run-*/*.wandb")).read_bytes()


def test_bad_input_under_torchrun_is_one_line_and_no_traceback_of_ours(tmp_path):
    done = run(
        torchrun_command(2, "-m", "megatron_kl", *arguments("train", **BUILT_IN, output=tmp_path, tp=3)), check=False
    )
    assert done.returncode != 0
    assert "error: the world size 2 isn't divisible by tp 3" in done.stdout
    assert "megatron_kl/" not in done.stdout


@pytest.mark.parametrize(
    ("ranks", "change", "message"),
    [
        (3, {"tp": 3}, "4 attention heads aren't divisible by tp 3"),
        (3, {"pp": 3}, "4 layers aren't divisible by pp 3"),
        (2, {"rollouts": "absent.jsonl"}, "absent.jsonl doesn't exist"),
        (2, {"model": "/absent"}, "/absent doesn't exist"),
        (2, {"batch_size": 6}, "splits the group '1'"),
        (2, {"temperature": 0}, "--temperature must be"),
        (2, {"kl_estimator": "k9"}, "unknown KL estimator"),
        (2, {"kl_penalty_step_lag": 0}, "kl_penalty_step_lag"),
        (2, {"group_size": 8}, "would do nothing with --rollouts"),
        (2, {"row": {"response_ids": [101], "loss_mask": None}}, "line 8: response_ids holds the token id 101"),
        (
            2,
            {"row": {"response_ids": [5], "loss_mask": None, "logprobs": [-9999]}},
            "no logprob. Pass --recompute-old-logprobs",
        ),
        (2, {"row": {"reward": None}}, "line 8: the field reward is missing"),
        (1, {"row": {"prompt_ids": [1] * 30}, "packed": True, "max_tokens": 30}, "line 8: the rollout takes"),
        (1, {"importance_threshold": 3}, "only applies with importance_sampling"),
        (1, {"seed": 10**23}, "--seed must be below"),
    ],
)
def test_bad_input_stops_every_rank_with_the_same_message(tiny, tmp_path, ranks, change, message):
    rows, change = make_rollouts(), dict(change)
    rows[-1].update(change.pop("row", {}))
    options = {
        "model": tiny(),
        "rollouts": write_jsonl(tmp_path / "in.jsonl", rows),
        "batch_size": 8,
        "output": tmp_path / "run",
    }
    assert message in refusal(ranks, "train", **{**options, **change})
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("1 / 0", "raised ZeroDivisionError"),
        ("float('nan')", "returned nan"),
        ("__import__('torch').ones(2)", "returned tensor"),
    ],
)
def test_a_failing_reward_names_its_sample(tmp_path, body, message):
    (tmp_path / "reward.py").write_text(f"def judge(response, level):\n    return {body} if level == '2' else 0\n")
    (tmp_path / "prompts.csv").write_text("prompt,level\n0,1\nab,2\n")
    options = {**BUILT_IN, "prompts": tmp_path / "prompts.csv", "reward": f"{tmp_path}/reward.py:judge", "pp": 2}
    for said in on_ranks(2, _message, {**options, "output": tmp_path / "run"}):
        assert "prompts.csv, line 3, for the response '" in said
        assert message in said


def _message(options):
    with pytest.raises(ValueError, match="the reward") as caught:
        execute("train", **options)
    return str(caught.value)


def test_options_without_effect_are_named(tmp_path):
    options = {**BUILT_IN, "steps": 1, "save_interval": 0, "output": tmp_path, "kl_coef": 0, "kl_penalty_step_lag": 2}
    (said,) = on_ranks(1, execute, "train", **options, chat=True)
    assert [line.split()[0] for line in said if "has no effect" in line] == ["--kl-penalty-step-lag", "--chat"]


def _prompt_ids(**options):
    from megatron_kl.app.train.prompt_tokens import tokenized_prompts

    model = ModelFiles("builtin")
    model.tokenizer.chat_template = (
        "{% for m in messages %}f{{ m.content }}{% endfor %}{{ 'e' if add_generation_prompt }}"
    )
    given = {**options, "max_prompt_tokens": 4}
    with pytest.raises(ValueError, match="line 2: the prompt has 6 tokens, over the limit of 4"):
        tokenized_prompts(TrainOptions(**given), model, 16)
    modes = ("skip", "keep-start", "keep-end")
    with pytest.warns(UserWarning, match="1 prompt"):
        return [
            [ids for _, ids in tokenized_prompts(TrainOptions(**given, long_prompts=mode), model, 16)] for mode in modes
        ]


def test_chat_templates_and_long_prompts(tmp_path):
    path = write_jsonl(tmp_path / "p.jsonl", [{"prompt": [{"role": "user", "content": "1"}]}, {"prompt": "012345"}])
    assert on_ranks(1, _prompt_ids, prompts=str(path))[0] == [
        [[15, 1, 14]],
        [[15, 1, 14], [0, 1, 2, 3]],
        [[15, 1, 14], [2, 3, 4, 5]],
    ]


def test_flags_override_a_config_file(tmp_path):
    lines = ["model: m", "rollouts: r", "output: o", "LR: 1e-5", "kl-coef: '0.3'", "export: no", "packed: yes"]
    (tmp_path / "c.yaml").write_bytes("\r\n".join([*lines, "steps: 7"]).encode("utf-16"))
    _, options = cli.parse(["train", "--config", str(tmp_path / "c.yaml"), "--steps", "9", "--no-packed"])
    assert not options.packed
    assert (options.lr, options.kl_coef, options.export, options.steps, options.seed) == (1e-5, 0.3, False, 9, 0)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("kl_coeff: 1", "line 1: unknown key 'kl_coeff'. Did you mean kl_coef"),
        ("steps: 1\nsteps: 2", "line 2: steps is set twice"),
        ("steps: 1.5", "expected an integer"),
        ("kl:\n  coef: 1", "aren't nested"),
        ("steps: [", "invalid YAML"),
    ],
)
def test_a_bad_config_file(tmp_path, config, message):
    (tmp_path / "c.yaml").write_text(config)
    with pytest.raises(ValueError, match=message):
        cli.parse(["train", "--config", str(tmp_path / "c.yaml")])


def test_an_unknown_flag_gets_a_suggestion():
    with pytest.raises(ValueError, match="Did you mean --kl-target"):
        cli.parse(["train", "--kl-traget", "1"])


def test_score_summarises_and_its_output_is_a_precomputed_reference(tiny, tmp_path):
    policy, reference = tiny(), tiny(drift=0.02)
    rows = make_rollouts(sampler=load(policy))
    scored = score(
        tmp_path, 4, rows, model=policy, ref_model=reference, temperature=0.8, cp=2, packed=True, max_tokens=40
    )
    check_scores(scored, rows, load(policy), load(reference), 0.8)
    summary = json.loads((tmp_path / "out.summary.json").read_text())
    masks = [torch.tensor(row["loss_mask"]) for row in scored]
    sums = torch.stack([(torch.tensor(row["kl"]) * mask).sum() for row, mask in zip(scored, masks, strict=True)])
    counts = torch.stack([mask.sum() for mask in masks])
    mean = sums.sum() / counts.sum()
    error = (sums - mean * counts).std() / counts.float().mean() / len(rows) ** 0.5
    assert summary["per_token"]["exact"] == pytest.approx(
        {"mean": mean.item(), "standard_error": error.item()}, rel=1e-4
    )
    assert {"k1", "k2", "k3", "mismatch_kl"} < summary["per_token"].keys()

    options = {
        "model": policy,
        "rollouts": tmp_path / "out.jsonl",
        "steps": 2,
        "batch_size": 8,
        "lr": 1e-4,
        "temperature": 0.8,
    }
    swapped = train(1, tmp_path / "a", **options, ref_model=reference, precomputed_reference=False)
    assert_same_metrics(train(1, tmp_path / "b", **options), swapped)
    assert "made at temperature 0.8" in refusal(1, "train", **{**options, "temperature": 1, "output": tmp_path / "c"})


def test_score_refuses_other_vocabularies_and_leaves_no_half_file(tiny, tmp_path):
    options = {
        "model": tiny(),
        "rollouts": write_jsonl(tmp_path / "in.jsonl", make_rollouts()),
        "output": tmp_path / "out.jsonl",
    }
    assert "vocabularies differ" in refusal(2, "score", **options, ref_model=tiny(vocab_size=102))
    assert "isn't finite" in refusal(2, "score", **options, ref_model=tiny(drift=float("nan")))
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]


def test_doctor():
    output = run([*MODULE, "doctor"]).stdout
    assert "Self-check          passed" in output
    assert "Back end            native" in output
    assert "its patch points fit" in output
    assert ("its Megatron engine doesn't import" in output) == (not OLD_MEGATRON)
    assert "GPTModel gets the fused head" in output


def _with_other_added_tokens(tmp):
    import tokenizers

    from megatron_kl.app.model import builtin

    for name in ("model", "ref_model"):
        (tmp / name).mkdir()
        builtin.write_model(tmp / name, seed=len(name))
        tokenizer = tokenizers.Tokenizer(
            tokenizers.models.BPE({digit: int(digit, 16) for digit in "0123456789abcde"}, [])
        )
        tokenizer.add_special_tokens([f"<{name}>"])
        tokenizer.save(str(tmp / name / "tokenizer.json"))
    rows = [{"prompt_ids": [1], "response_ids": [2]}, {"prompt_ids": [15], "response_ids": [2]}]
    models = {"model": tmp / "model", "ref_model": tmp / "ref_model"}
    execute("score", **models, rollouts=write_jsonl(tmp / "plain.jsonl", rows[:1]), output=tmp / "scores.jsonl")
    path = write_jsonl(tmp / "rows.jsonl", rows)
    for command, data in (("score", "rollouts"), ("train", "rollouts"), ("train", "prompts")):
        with pytest.raises(ValueError, match=r"line 2: the two models would read different texts.*'<ref_model>'"):
            execute(command, **models, **{data: path}, output=tmp / f"{command}-{data}")


def test_an_added_token_that_the_reference_reads_as_another_is_refused_where_it_is_used(tmp_path):
    on_ranks(1, _with_other_added_tokens, tmp_path)


def _advantages_with_an_unscored_sample(tmp):
    from megatron_kl.app.train.trainer import Trainer

    (tmp / "r.py").write_text("def judge(completions): return [1.0, None, 0.0, None]")
    compute = Trainer._compute_advantages
    seen = []
    Trainer._compute_advantages = lambda *args: seen.append(compute(*args)) or seen[-1]
    options = {**BUILT_IN, "reward": f"{tmp}/r.py:judge", "batch_size": 4, "steps": 1, "save_interval": 0}
    execute("train", **options, output=tmp / "run")
    return seen[0].tolist()


def test_an_unscored_sample_leaves_its_groups_advantages_as_without_it(tmp_path):
    (advantages,) = on_ranks(1, _advantages_with_an_unscored_sample, tmp_path)
    assert advantages == pytest.approx([0.5**0.5, 0, -(0.5**0.5), 0], abs=1e-5)
