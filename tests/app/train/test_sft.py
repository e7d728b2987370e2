"""Fine-tuning on chats, held against float64 on transformers, which scores each turn by itself after its prompt."""

import shutil

import pytest
import torch
import transformers

from megatron_kl.app import cli, report
from tests.support.chats import CALL, assistant, byte_tokenizer, trl_template, user
from tests.support.commands import arguments, assert_identical_weights, execute
from tests.support.folders import refused
from tests.support.models import distributions, load, read_jsonl, write_jsonl
from tests.support.ranks import on_ranks

END = "<|im_end|>"
ROWS = [
    {"messages": [user("a"), assistant("<think>hm</think>one"), user("b?"), assistant("two b")]},
    {"messages": [user("Oslo"), assistant("<think>ask</think>", tool_calls=[CALL]), {"role": "tool", "content": "wet"},
                  assistant("Rain")]},
    {"messages": [user("c"), assistant("wrong", weight=0), user("no"), assistant("right")]},
    {"prompt": "1 + 1 =", "completion": " 2"},
    {"prompt": [user("Hello")], "completion": [assistant("Hi")]},
]  # fmt: skip
HELD_OUT = [{"messages": [user("d"), assistant("four"), user("e"), assistant("5")]}, {"prompt": "x", "completion": "y"}]
# With the usual epsilon, Adam turns the rounding error of a gradient near 0 into a full step.
BASE = {"steps": 2, "batch_size": len(ROWS), "lr": 1e-3, "adam_eps": 1e-5, "save_interval": 0}


@pytest.fixture(scope="module")
def job(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sft")
    tokenizer = byte_tokenizer(trl_template("qwen3"), end=END)
    model = shutil.copytree(tiny(vocab_size=262, eos_token_id=tokenizer.eos_token_id), folder / "model")
    tokenizer.save_pretrained(model)
    sft, held_out = write_jsonl(folder / "chats.jsonl", ROWS), write_jsonl(folder / "held_out.jsonl", HELD_OUT)
    return {**BASE, "model": model, "sft": sft, "eval_prompts": held_out}


def turns(rows):
    tokenizer = byte_tokenizer(trl_template("qwen3"), end=END)
    for row in rows:
        if isinstance(row.get("prompt"), str):
            response = tokenizer.encode(row["completion"] + END, add_special_tokens=False)
            yield {"prompt_ids": tokenizer.encode(row["prompt"]), "response_ids": response}
            continue
        messages = row.get("messages") or row["prompt"] + row["completion"]
        for index, message in enumerate(messages):
            if message["role"] == "assistant" and message.get("weight", 1):
                prompt = tokenizer.apply_chat_template(messages[:index], add_generation_prompt=True, return_dict=False)
                whole = tokenizer.apply_chat_template(messages[: index + 1], return_dict=False)
                yield {"prompt_ids": prompt, "response_ids": whole[len(prompt) : -1]}  # without the line break


def measured(policy, reference, rows):
    """The mean cross-entropy and KL."""
    scored = list(turns(rows))
    log_p, log_q = (torch.cat([distributions(model, turn) for turn in scored]) for model in (policy, reference))
    labels = torch.tensor([token for turn in scored for token in turn["response_ids"]])
    return torch.nn.functional.nll_loss(log_p, labels), (log_p.exp() * (log_p - log_q.detach())).sum(-1).mean()


def check(output, *, model, kl_coef, ref_model=None, **_):
    policy, reference = load(model), load(ref_model or model)
    adam = torch.optim.Adam(policy.parameters(), lr=BASE["lr"], eps=BASE["adam_eps"])

    def held_out(prefix):
        cross_entropy, kl = measured(policy, reference, HELD_OUT)
        return {f"{prefix}cross_entropy": cross_entropy.item(), f"{prefix}kl": kl.item() if kl_coef else None}

    lines = read_jsonl(output / "metrics.jsonl")
    assert len(lines) == BASE["steps"]
    for line in lines:
        expected = held_out("eval/initial/") if line is lines[0] else {}
        cross_entropy, kl = measured(policy, reference, ROWS)
        adam.zero_grad()
        (loss := cross_entropy + kl_coef * kl).backward()
        norm = torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        adam.step()
        expected |= {"loss": loss.item(), "cross_entropy": cross_entropy.item(), "grad_norm": norm.item()}
        expected |= {"kl/mean": kl.item() if kl_coef else None, **(held_out("eval/") if line is lines[-1] else {})}
        for name, value in expected.items():
            assert line[name] == (None if value is None else pytest.approx(value, rel=2e-5, abs=1e-6)), name
    # Each weight has moved by about 2e-3.
    torch.testing.assert_close(load(output / "hf").state_dict(), policy.state_dict(), rtol=0, atol=2e-5)


def _run_all(runs):
    return [execute("train", **options) for options in runs]


@pytest.mark.slow
def test_every_layout_gives_float64s_loss_and_weights(job, tiny, tmp_path):
    teacher = tiny("qwen3", vocab_size=262, drift=0.1)
    layouts = [
        {"kl_coef": 0.5, "tp": 2, "pp": 2, "sequence_parallel": True, "micro_batch_size": 2},
        {"kl_coef": 0.5, "cp": 2, "packed": True, "max_tokens": 256, "ref_model": teacher},
        {"kl_coef": 0, "pp": 2, "vpp": 2, "distributed_optimizer": True, "overlap": True, "micro_batch_size": 1},
    ]
    runs = [{**job, **layout, "output": tmp_path / str(index)} for index, layout in enumerate(layouts)]
    on_ranks(4, _run_all, runs)
    for options in runs:
        check(**options)


def _one_rank(job, folder):
    from megatron.core.transformer.transformer_block import TransformerBlock

    from megatron_kl.mcore.head import head

    calls = []
    forward, declared = TransformerBlock.forward, head.score_with_declared_loss
    TransformerBlock.forward = lambda *args, **named: calls.append("layers") or forward(*args, **named)
    head.score_with_declared_loss = lambda *args, **named: calls.append("loss") or declared(*args, **named)
    base = shutil.copytree(job["model"], folder / "base")  # which doesn't stop at its template's end token
    tokenizer = byte_tokenizer(trl_template("qwen3"), end=END)
    tokenizer.eos_token = "</s>"
    tokenizer.save_pretrained(base)
    transformers.AutoConfig.from_pretrained(base, eos_token_id=258).save_pretrained(base)
    (base / "generation_config.json").unlink()
    execute("train", **{**job, "model": base, "eval_prompts": None}, output=folder / "plain", kl_coef=0)
    assert calls == ["layers", "loss"] * 2
    assert load(folder / "plain" / "hf").generation_config.eos_token_id == [258, tokenizer.convert_tokens_to_ids(END)]

    small = {**job, "batch_size": 2, "steps": 5, "kl_coef": 0.5, "kl_target": 0.01, "eval_interval": 2}
    execute("train", **small, output=folder / "whole")
    execute("train", **{**small, "steps": 2, "save_interval": 2}, output=folder / "resumed")
    assert not execute("train", **small, output=folder / "resumed", resume=True)

    one_by_one = {**job, "batch_size": 1, "steps": 10, "lr": 0, "kl_coef": 0, "export": False}
    prompts = write_jsonl(folder / "prompts.jsonl", [{"prompt": "1 + 1 =", "answer": "2"}])
    sampled = {"eval_prompts": prompts, "reward": "exact", "max_new_tokens": 2}
    execute("train", **one_by_one | sampled, output=folder / "epochs")


@pytest.mark.slow
def test_one_rank_makes_one_pass_resumes_exactly_shuffles_epochs_and_is_reported(job, tmp_path):
    on_ranks(1, _one_rank, job, tmp_path)
    assert read_jsonl(tmp_path / "resumed" / "metrics.jsonl") == read_jsonl(tmp_path / "whole" / "metrics.jsonl")
    assert_identical_weights(tmp_path / "resumed", tmp_path / "whole")

    lines = read_jsonl(tmp_path / "epochs" / "metrics.jsonl")
    losses = [line["loss"] for line in lines]
    model = load(job["model"])
    each_row = sorted(measured(model, model, [row])[0].item() for row in ROWS)
    assert sorted(losses[:5]) == sorted(losses[5:]) == pytest.approx(each_row, rel=1e-5)
    assert losses[:5] != losses[5:]
    assert lines[-1]["eval/reward"] == 0

    pytest.importorskip("matplotlib")
    report.main(cli.parse(["report", str(tmp_path / "whole"), "--output", str(tmp_path / "page.html")])[1])
    page = (tmp_path / "page.html").read_text()
    assert all(words in page for words in ('alt="Held-out cross-entropy"', "2 rows a step", "the exact KL"))


def _long_and_bad_rows(job, folder):
    from megatron_kl.app.model.folder import ModelFiles
    from megatron_kl.app.options import TrainOptions
    from megatron_kl.app.train.sft_source import read_rows

    model = ModelFiles(str(job["model"]))
    pairs = [("a", "c"), ("ac", "defg"), ("acdef", "g")]
    path = write_jsonl(folder / "long.jsonl", [{"prompt": prompt, "completion": rest} for prompt, rest in pairs])
    for fate, counts, expected in [
        ("skip", "2 skipped, and 0 cut", []),
        ("keep-start", "1 skipped, and 1 cut", [("<s>ac", "de")]),
        ("keep-end", "0 skipped, and 2 cut", [("d", f"efg{END}"), ("def", f"g{END}")]),
    ]:
        with pytest.warns(UserWarning, match=counts):
            rows = read_rows(path, TrainOptions(max_prompt_tokens=5, long_prompts=fate), model, 262)
        kept = [(each.prompt_ids, each.response_ids) for each in (row[0].rollout() for row in rows)]
        assert [tuple(map(model.tokenizer.decode, pair)) for pair in kept] == [("<s>a", f"c{END}"), *expected]

    bad = write_jsonl(folder / "bad.jsonl", [*ROWS, {"messages": [user("a")]}])
    for changes, cause in [
        ({"sft": path, "max_prompt_tokens": 5}, "long.jsonl, line 2: the row has 8 tokens"),
        ({"sft": path, "packed": True, "max_tokens": 6}, "long.jsonl, line 2: "),
        ({"sft": bad}, "bad.jsonl, line 6: the row has no assistant's turn"),
        ({"kl_estimator": "k1"}, "only on tokens that the policy sampled"),
        ({"eval_prompts": bad}, "bad.jsonl, line 6: "),
        ({"sft": write_jsonl(folder / "empty.jsonl", [])}, "holds no rows"),
    ]:
        assert cause in refused(execute, "train", **job | changes, output=folder / "run")
        assert not (folder / "run").exists()


def test_long_rows_are_counted_and_bad_ones_stop_the_run_before_it_starts(job, tmp_path):
    on_ranks(1, _long_and_bad_rows, job, tmp_path)


@pytest.mark.parametrize(
    ("name", "value"),
    [("rollouts", "r"), ("prompts", "p"), ("reward", "exact"), ("group_size", 4), ("top_p", 0.9), ("temperature", 0.7),
     ("kl_placement", "reward"), ("optimizer_steps", 2), ("save_rollouts", True), ("assistant_turn", "continue")],
)  # fmt: skip
def test_a_flag_that_cannot_act_is_refused(name, value):
    with pytest.raises(ValueError, match=f"--{name.replace('_', '-')} .*--sft"):
        cli.parse(arguments("train", model="m", output="o", sft="s", **{name: value}))
