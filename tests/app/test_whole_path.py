"""From a file of prompts through `train` and `score` to `report`."""

import html
import os
import statistics

import pytest
import transformers

from megatron_kl.app import cli
from tests.support.commands import assert_same_metrics, execute, trained_tokenizer
from tests.support.models import distributions, load, read_jsonl, write_jsonl
from tests.support.ranks import on_ranks

REWARD = """
import os

async def judge(response, answer):
    if os.environ.get("JUDGE_IS_DOWN_FOR") == answer:
        raise ConnectionError
    return {"score": len(response) % 5, "letters": len(response)}
"""
STEPS = 4
BATCH = 8
LIMIT = 6


def _commands(folder, model):
    """Train without a break; then with a crash after a logged step that no checkpoint holds; then on the samples."""
    common = {"model": model, "steps": STEPS, "batch_size": BATCH, "lr": 1e-3, "temperature": 0.9, "top_p": 0.9}
    sampling = {
        **common,
        "prompts": folder / "train.csv",
        "eval_prompts": folder / "test.jsonl",
        "eval_interval": 2,
        "reward": f"{folder}/reward.py:judge",
        "chat": True,
        "stop": ["e", "r"],
        "max_new_tokens": LIMIT,
        "save_rollouts": True,
    }
    execute("train", **sampling, output=folder / "whole", save_interval=0)
    saved = folder / "whole" / "rollouts.jsonl"
    os.environ["JUDGE_IS_DOWN_FOR"] = read_jsonl(saved)[-1]["answer"]
    with pytest.raises(ValueError, match="raised ConnectionError"):
        execute("train", **sampling, output=folder / "run", save_interval=2)
    assert read_jsonl(folder / "run" / "rollouts.jsonl")[-1]["step"] == 2
    del os.environ["JUDGE_IS_DOWN_FOR"]
    execute("train", **sampling, output=folder / "run", save_interval=0, resume=True, tensorboard=True)
    execute("train", **{**common, "top_p": None}, rollouts=saved, output=folder / "replay", save_interval=0)
    trained = folder / "run" / "hf"
    execute("score", model=trained, ref_model=model, rollouts=saved, temperature=0.9, output=folder / "scores.jsonl")


def test_prompts_to_train_to_score_to_report(tiny, tmp_path):
    model = trained_tokenizer(tiny(vocab_size=300, eos_token_id=0), tmp_path / "model")
    questions = {f"what comes after {number}, <b>": str(number + 1) for number in range(8)}
    lines = [f'"{question}",{answer}\n' for question, answer in questions.items()]
    (tmp_path / "train.csv").write_text("question,answer\n" + "".join(lines))
    write_jsonl(tmp_path / "test.jsonl", [{"question": "what comes before twelve", "answer": "11"}])
    (tmp_path / "reward.py").write_text(REWARD)
    on_ranks(2, _commands, tmp_path, model)
    run = tmp_path / "run"

    for name in ("metrics.jsonl", "rollouts.jsonl"):
        assert (run / name).read_text() == (tmp_path / "whole" / name).read_text()
    metrics = read_jsonl(run / "metrics.jsonl")
    samples = read_jsonl(run / "rollouts.jsonl")
    assert [sample["step"] for sample in samples] == [step for step in range(STEPS) for _ in range(BATCH)]
    assert_same_metrics(
        read_jsonl(tmp_path / "replay" / "metrics.jsonl"), metrics, keys=("loss", "grad_norm", "truncated")
    )
    _check_samples(samples, questions, transformers.AutoTokenizer.from_pretrained(model))
    for row in metrics:
        batch = [sample for sample in samples if sample["step"] == row["step"]]
        assert row["truncated"] == statistics.fmean(sample["truncated"] for sample in batch)
        assert row["reward"] == statistics.fmean(len(sample["response"]) % 5 for sample in batch)
        assert row["reward/letters"] == statistics.fmean(len(sample["response"]) for sample in batch)
    _check_timings(run, samples)

    trained = load(run / "hf")
    for sample, scored in zip(samples, read_jsonl(tmp_path / "scores.jsonl"), strict=True):
        assert scored["response"] == sample["response"]
        tokens = zip(distributions(trained, sample, 0.9), sample["response_ids"], sample["keep_ids"], strict=True)
        over_sets = [(p[token] - p[kept].logsumexp(0)).item() for p, token, kept in tokens]
        assert scored["policy_logprobs"] == pytest.approx(over_sets, abs=1e-4)

    cli.main(["report", str(run), str(tmp_path / "scores.jsonl"), "--output", str(tmp_path / "report.html")])
    page = (tmp_path / "report.html").read_text()
    assert any(html.escape(question) in page for question in questions)
    assert not any(question in page for question in questions)


def _check_samples(samples, questions, tokenizer):
    assert {sample["truncated"] for sample in samples} == {False, True}
    for sample in samples:
        ids = sample["response_ids"]
        assert tokenizer.decode(sample["prompt_ids"]) == sample["prompt"] + "<turn>"
        assert sample["answer"] == questions[sample["prompt"]]
        assert tokenizer.decode(ids, skip_special_tokens=True).startswith(sample["response"])
        assert not {"e", "r"} & {*tokenizer.decode(ids[:-1]), *sample["response"][:-1]}
        has_ended = bool({"e", "r"} & set(tokenizer.decode(ids)))  # as in <end> and <turn>
        assert sample["truncated"] != has_ended
        assert has_ended or len(ids) == LIMIT


def _check_timings(run, samples):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    timings = read_jsonl(run / "timings.jsonl")
    assert [row["step"] for row in timings] == list(range(STEPS))
    last = timings[-1]
    assert (
        0 < sum(last[f"seconds/{phase}"] for phase in ("sample", "reward", "reference", "train")) < last["seconds/step"]
    )
    sampled = sum(len(sample["response_ids"]) for sample in samples[-BATCH:])
    assert last["tokens_per_second/sample"] * last["seconds/sample"] == pytest.approx(sampled)
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    assert board.Scalars("seconds/eval")[-1].value == pytest.approx(last["seconds/eval"])
