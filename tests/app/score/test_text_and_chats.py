"""`score` on text and on conversations, and the figures that it gives."""

import json
import math
import shutil

import numpy as np
import pytest
import torch

from tests.app.report.pages import report
from tests.mcore.hf.test_weights import check_scores
from tests.support.chats import assistant, byte_tokenizer, user
from tests.support.commands import execute
from tests.support.folders import refused
from tests.support.models import distributions, load, read_jsonl, write_jsonl
from tests.support.ranks import on_ranks

TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
LONG = "a text that is far longer than the context of either model, " * 2
TEXTS = ["short", LONG, "<s>opened"]


def _run(folder, models):
    def scored(name, **options):
        execute("score", **models, rollouts=folder / name, output=folder / f"{name}.out.jsonl", **options)

    for name in ("text.txt", "text.jsonl", "chats.jsonl", "pairs.csv"):
        scored(name)
    scored("named.jsonl", text_column="body", window=5)
    training = {"model": models["model"], "steps": 1, "batch_size": 2, "save_interval": 0, "export": False}
    scored("chats.jsonl", ref_top_k=3)
    execute("train", **training, rollouts=folder / "chats.jsonl.out.jsonl", output=folder / "run")

    from megatron_kl.app.score import loop

    loop.MegatronPair.__init__ = None  # every row is checked before a model is built
    cases = [("named.jsonl", {}), ("bad.jsonl", {}), ("chats.jsonl", {"window": 9}), ("blank.jsonl", {})]
    return [refused(scored, name, **options) for name, options in cases]


@pytest.fixture(scope="module")
def job(tiny, tmp_path_factory):
    """A base model without a template, against a model that has one, more padding and another width."""
    folder = tmp_path_factory.mktemp("texts")
    sizes = {"num_hidden_layers": 1, "eos_token_id": 258}
    models = {
        "model": shutil.copytree(tiny(**sizes, vocab_size=260, max_position_embeddings=48), folder / "model"),
        "ref_model": shutil.copytree(tiny(**sizes, vocab_size=270, hidden_size=16), folder / "reference"),
    }
    tokenizer = byte_tokenizer("<|user|>")
    tokenizer.chat_template = None
    tokenizer.save_pretrained(models["model"])
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(models["ref_model"])
    (folder / "text.txt").write_text("\r\n\r\n".join(TEXTS))
    write_jsonl(folder / "text.jsonl", [{"text": text, "tokens": 7} for text in ["", *TEXTS]])
    write_jsonl(folder / "named.jsonl", [{"body": "seven!!"}])
    write_jsonl(folder / "bad.jsonl", [{"text": "fine"}] * 40 + [{"text": 7}])
    write_jsonl(folder / "blank.jsonl", [{"text": " "}])
    chats = [[user("a"), assistant("<b>"), user("c"), assistant("d")], [user("e"), assistant("f")]]
    write_jsonl(folder / "chats.jsonl", [{"messages": messages, "id": 5} for messages in chats])
    (folder / "pairs.csv").write_text("prompt;completion\n1+1=;2\n")
    (refusals,) = on_ranks(1, _run, folder, models)
    reference = load(models["ref_model"])
    reference.resize_token_embeddings(260)
    return folder, load(models["model"]), reference, refusals


def scored_text(line):
    return "".join(text for text, scored in zip(line["response_tokens"], line["loss_mask"], strict=True) if scored)


def test_long_text_is_scored_whole_in_windows(job):
    folder, policy, reference, _ = job
    lines = read_jsonl(folder / "text.jsonl.out.jsonl")
    assert [line["kl"] for line in lines] == [line["kl"] for line in read_jsonl(folder / "text.txt.out.jsonl")]
    assert "".join(map(scored_text, lines)) == f"short{LONG}opened"
    assert [line.get("window", line.get("text")) for line in lines] == ["short", 1, 2, 3, "<s>opened"]
    assert [line["prompt_text"] for line in lines] == ["<s>", "<s>", f"<s>{LONG[46]}", f"<s>{LONG[92]}", "<s>"]
    check_scores(lines, lines, policy, reference)
    assert list(map(scored_text, read_jsonl(folder / "named.jsonl.out.jsonl"))) == ["seve", "n!!"]


def test_only_the_answers_of_conversations_count_and_train_reads_the_result(job):
    folder, policy, reference, _ = job
    lines = read_jsonl(folder / "chats.jsonl.out.jsonl") + read_jsonl(folder / "pairs.csv.out.jsonl")
    assert list(map(scored_text, lines)) == ["<b></s>d</s>", "f</s>", "2</s>"]
    assert [line["prompt_text"] for line in lines[1:]] == ["<|user|>e</s><|assistant|>", "<s>1+1="]
    assert lines[0]["id"] == 5
    check_scores(lines, lines, policy, reference)
    assert read_jsonl(folder / "run" / "metrics.jsonl")[0]["kl/mean"] > 0


def test_bad_files_are_refused_before_a_model_is_built(job):
    causes = ["--text-column", "line 41: text must be text", "--window is for text", "holds nothing to score"]
    for cause, said in zip(causes, job[3], strict=True):
        assert cause in said


@pytest.mark.parametrize("name", ["text.txt", "chats.jsonl"])
def test_the_figures_in_the_summary_and_in_the_report(job, name):
    folder, policy, reference, _ = job
    rows = []
    for line in read_jsonl(folder / f"{name}.out.jsonl"):
        p, q = (distributions(model, line).detach() for model in (policy, reference))
        labels = range(len(p)), line["response_ids"]
        columns = [(p.exp() * (p - q)).sum(-1), p.argmax(-1) == q.argmax(-1), -p[labels], -q[labels]]
        rows.append(torch.stack(columns, dim=1)[torch.tensor(line["loss_mask"]).bool()])
    kl, agrees, loss, ref_loss = torch.cat(rows).T.numpy()
    wanted = {
        "kl_mean": kl.mean(),
        "kl_median": np.median(kl),
        **{f"kl_p{percent}": np.percentile(kl, percent) for percent in (90, 95, 99, 99.9)},
        "kl_max": kl.max(),
        "top1_agreement": agrees.mean(),
        "perplexity": math.exp(loss.mean()),
        "ref_perplexity": math.exp(ref_loss.mean()),
        "perplexity_ratio": math.exp(loss.mean() - ref_loss.mean()),
    }
    drift = json.loads((folder / f"{name}.out.summary.json").read_text())["drift"]
    assert {key: figure["value"] for key, figure in drift.items()} == pytest.approx(wanted, rel=1e-4)
    page = report(folder, folder / f"{name}.out.jsonl")
    for key, label in {
        "kl_median": "KL, median",
        "top1_agreement": "Top-1 agreement",
        "perplexity": "Perplexity",
    }.items():
        assert page.row(label)[0].split()[0] == f"{drift[key]['value']:.5g}"
