"""Distillation and truncated sampling, against transformers in float64. Each launch of the ranks makes many runs."""

import json
import shutil

import pytest
import tokenizers
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from megatron_kl._support import patched
from megatron_kl.app import cli
from tests.support.commands import _refusal, arguments, assert_identical_weights, assert_same_metrics, execute
from tests.support.models import distributions, load, make_rollouts, read_jsonl, write_jsonl
from tests.support.ranks import on_ranks

TOKENS = 101
BASE = {"steps": 2, "batch_size": 6, "lr": 1e-3, "adam_eps": 1e-5, "temperature": 0.8, "save_interval": 0}
SAMPLING = {"top_k": 12, "top_p": 0.7, "max_new_tokens": 6, "sample_batch_size": 4}
SPLIT = {"tp": 2, "pp": 2, "cp": 2, "packed": True, "sequence_parallel": True, "micro_batch_size": 4}
KEYS = ("loss", "grad_norm", "kl/mean")


def with_tokenizer(model, folder, *, order=range(TOKENS), **config):
    shutil.copytree(model, folder)
    vocabulary = {chr(0x100 + letter): index for index, letter in enumerate(order)}
    tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [])).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", **config}))
    return folder


@pytest.fixture(scope="module")
def given(tiny, tmp_path_factory):
    """A student, a wider teacher of another architecture whose head has 300 rows, and data with no rewards."""
    root = tmp_path_factory.mktemp("distillation")
    teacher = tiny("qwen3", hidden_size=48, num_hidden_layers=2, vocab_size=300)
    rows = [{name: row[name] for name in ("prompt_ids", "response_ids", "loss_mask")} for row in make_rollouts(9)]
    return {
        "model": with_tokenizer(tiny(eos_token_id=list(range(8))), root / "student"),
        "ref_model": with_tokenizer(teacher, root / "teacher", chat_template="{{ messages }}", pad_token=chr(0x105)),
        "rollouts": write_jsonl(root / "rollouts.jsonl", rows),
        "prompts": write_jsonl(root / "prompts.jsonl", [{"prompt_ids": list(range(9, 10 + 2 * n))} for n in range(4)]),
    }


def _in_turn(jobs):
    """Run (command, options) one after the other. Returns the batches that each trained on."""
    from megatron_kl.app.train.trainer import Trainer

    step, batches = Trainer.step, []

    def noting(self, rollouts):
        rows = [vars(rollout) for rollout in rollouts]
        batches[-1].append(rows)
        return step(self, rollouts)

    with patched(Trainer, step=noting):
        for command, options in jobs:
            batches.append([])
            execute(command, **options)
    return batches


def log_p(model, row, temperature=BASE["temperature"]):
    return distributions(model, row, temperature)[:, :TOKENS].log_softmax(-1)


def divergence(p, q, estimator, beta=0.5):
    def kl(a, b):
        return (a.exp() * (a - b)).sum(-1)

    mixture = (beta * q.exp() + (1 - beta) * p.exp()).log()
    return {"full": kl(p, q), "forward": kl(q, p), "jsd": beta * kl(q, mixture) + (1 - beta) * kl(p, mixture)}[
        estimator
    ]


def on_top_k(p, q, k, rest):
    """Both distributions over the teacher's likeliest k, with a bucket for the rest or renormalised."""
    ids = q.topk(k).indices
    picked = [each.gather(1, ids) for each in (p, q)]
    if rest == "renormalize":
        return [each.log_softmax(-1) for each in picked]
    return [torch.cat([each, (1 - each.exp().sum(-1, keepdim=True)).log()], -1) for each in picked]


def truncated(logprobs):
    """By transformers' own top-k and top-p."""
    cut = TopPLogitsWarper(SAMPLING["top_p"])(None, TopKLogitsWarper(SAMPLING["top_k"])(None, logprobs))
    return cut.isfinite()


def over_sets(logprobs, keep, row):
    return logprobs.masked_fill(~keep, -torch.inf).log_softmax(-1)[range(len(keep)), row["response_ids"]]


def check_run(output, model, batches, losses):
    """`losses(student, row)` gives each response token's loss. Adam follows their mean over the scored tokens."""
    student = load(model)
    adam = torch.optim.Adam(student.parameters(), BASE["lr"], eps=BASE["adam_eps"])
    expected = []
    for step, batch in enumerate(batches):
        loss = torch.cat([losses(student, row)[torch.tensor(row["loss_mask"]).bool()] for row in batch]).mean()
        adam.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        adam.step()
        expected.append({"step": step, "loss": loss.item(), "grad_norm": norm.item()})
    assert_same_metrics(read_jsonl(output / "metrics.jsonl"), expected, keys=("loss", "grad_norm"))
    trained = dict(load(output / "hf").named_parameters())
    assert max((trained[name] - value).abs().mean() for name, value in student.named_parameters()) < 3e-5


def file_batches(path):
    rows = read_jsonl(path) * 2
    return [rows[:6], rows[6:12]]


def check_sets(student, row):
    """The row's sets and logprobs are those of transformers' truncation. Returns the sets as a mask."""
    with torch.no_grad():
        logprobs = log_p(student, row)
    keep = truncated(logprobs)
    assert row["keep_sets"].ids.tolist() == keep.nonzero()[:, 1].tolist()
    assert row["keep_sets"].sizes.tolist() == keep.sum(1).tolist()
    assert row["logprobs"] == pytest.approx(over_sets(logprobs, keep, row).tolist(), abs=1e-4)
    return keep


def test_on_one_rank_every_source_and_divergence_follows_float64(given, tmp_path):
    model, teacher = given["model"], load(given["ref_model"]).requires_grad_(False)
    models = {"model": model, "ref_model": given["ref_model"]}
    scored = tmp_path / "scored.jsonl"
    live = {**BASE, **models, "rollouts": given["rollouts"]}
    stored = {**BASE, "model": model, "rollouts": scored}
    (tmp_path / "reward.py").write_text("def score(response_ids):\n    return sum(response_ids) / 100\n")
    sampled = {**BASE, **models, **SAMPLING, "prompts": given["prompts"]}
    runs = {
        "file": live,
        "jsd": {**live, "kl_estimator": "jsd", "kl_jsd_beta": 0.2, "kl_coef": 0.04},
        "tail": stored,
        "renormalize": {**stored, "kl_estimator": "reverse", "kl_rest": "renormalize"},
        "samples": sampled,
        "rewards": {**sampled, "reward": f"{tmp_path}/reward.py:score", "group_size": 6, "kl_estimator": "k2"},
    }
    scoring = {**models, "rollouts": given["rollouts"], "output": scored, "temperature": 0.8, "ref_top_k": 5}
    jobs = [("train", {**options, "output": tmp_path / name}) for name, options in runs.items()]
    batches = dict(zip(runs, on_ranks(1, _in_turn, [("score", scoring), *jobs])[0][1:], strict=True))

    def both(student, row):
        return log_p(student, row), log_p(teacher, row)

    def sampled_reverse(student, row):
        check_sets(student, row)
        return divergence(*both(student, row), "full")

    def grpo(student, row):
        keep = check_sets(student, row)
        rewards = torch.tensor(
            [peer["reward"] for batch in batches["rewards"] for peer in batch if id(row) in map(id, batch)]
        )
        p, q = (over_sets(each, keep, row) for each in both(student, row))
        advantage = (row["reward"] - rewards.mean()) / (rewards.std() + 1e-6)
        return -advantage * (p - p.detach()).exp() + 0.04 * (p - q) ** 2 / 2

    from_file = {
        "file": lambda *args: divergence(*both(*args), "forward"),
        "jsd": lambda *args: 0.04 * divergence(*both(*args), "jsd", 0.2),
        "tail": lambda *args: divergence(*on_top_k(*both(*args), 5, "tail"), "forward"),
        "renormalize": lambda *args: divergence(*on_top_k(*both(*args), 5, "renormalize"), "full"),
    }
    for name, losses in from_file.items():
        check_run(tmp_path / name, model, file_batches(given["rollouts"]), losses)
    check_run(tmp_path / "samples", model, batches["samples"], sampled_reverse)
    check_run(tmp_path / "rewards", model, batches["rewards"], grpo)
    for row in read_jsonl(tmp_path / "samples" / "metrics.jsonl"):
        assert (row["reward"], row["kl/coef"], row["loss"]) == (None, 1, pytest.approx(row["kl/mean"]))
        assert row["mismatch/max_abs_diff"] < 1e-4
    _, again = cli.parse(["train", "--config", str(tmp_path / "samples" / "config.yaml")])
    assert (again.kl_coef, again.kl_estimator, again.group_size) == (1, "full", 1)


@pytest.mark.slow
def test_tp2_pp2_cp2_with_packing_equals_one_rank_and_resumes_exactly(given, tmp_path):
    model, teacher = given["model"], load(given["ref_model"]).requires_grad_(False)
    models = {"model": model, "ref_model": given["ref_model"]}
    student = load(model).requires_grad_(False)
    rows = read_jsonl(given["rollouts"])
    for row in rows[1:]:
        keep = truncated(log_p(student, row))
        keep[range(len(keep)), row["response_ids"]] = True
        row.update(keep_ids=[each.nonzero()[:, 0].tolist() for each in keep], ref_top_temperature=3)
    scored = tmp_path / "scored.jsonl"
    scoring = {**models, "rollouts": write_jsonl(tmp_path / "in.jsonl", rows), "output": scored, "temperature": 0.8}
    sampled = {**BASE, **models, **SAMPLING, "prompts": given["prompts"]}
    parts = {**sampled, **SPLIT, "output": tmp_path / "parts", "resume": True}
    jobs = [
        ("train", {**sampled, **SPLIT, "output": tmp_path / "many"}),
        ("train", {**parts, "steps": 1, "save_interval": 1, "export": False}),
        ("train", parts),
        ("score", {**scoring, **SPLIT, "ref_top_k": 5, "kl_estimator": "jsd", "kl_jsd_beta": 0.3}),
        ("train", {**BASE, **SPLIT, "model": model, "rollouts": scored, "output": tmp_path / "stored"}),
    ]
    many = on_ranks(8, _in_turn, jobs, timeout=400)[0][0]
    (one,) = on_ranks(1, _in_turn, [("train", {**sampled, "output": tmp_path / "one"})])[0]

    def essence(batches):
        return [(row["response_ids"], row["keep_sets"].ids.tolist()) for batch in batches for row in batch]

    metrics = {name: read_jsonl(tmp_path / name / "metrics.jsonl") for name in ("one", "many", "parts")}
    assert essence(many) == essence(one)
    assert_same_metrics(metrics["many"], metrics["one"], keys=KEYS)
    assert all(row["mismatch/max_abs_diff"] < 1e-4 for row in metrics["many"])
    assert metrics["parts"] == metrics["many"]
    assert_identical_weights(tmp_path / "parts", tmp_path / "many")

    for got, row in zip(read_jsonl(scored), rows, strict=True):
        p, q = log_p(student, row), log_p(teacher, row)
        keep = torch.ones_like(p).bool()
        if "keep_ids" in row:
            keep = torch.stack([torch.isin(torch.arange(TOKENS), torch.tensor(ids)) for ids in row["keep_ids"]])
        expected = {
            "policy_logprobs": over_sets(p, keep, row),
            "ref_logprobs": over_sets(q, keep, row),
            "kl": divergence(p, q, "jsd", 0.3),
            "ref_top_ids": q.topk(5).indices.double(),
            "ref_top_logprobs": q.topk(5).values,
            "ref_top_kl": divergence(*on_top_k(p, q, 5, "tail"), "jsd", 0.3),
        }
        found = {name: torch.tensor(got[name]).double() for name in expected}
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)

    def stored(student, row):
        return divergence(*on_top_k(log_p(student, row), log_p(teacher, row), 5, "tail"), "forward")

    check_run(tmp_path / "stored", model, file_batches(given["rollouts"]), stored)


def _refusals(scoring, cases):
    execute("score", **scoring)
    return [_refusal(command, options) for command, options in cases]


def test_bad_input_stops_every_rank_before_step_0(given, tiny, tmp_path):
    model = given["model"]
    scored = tmp_path / "scored.jsonl"
    scoring = {"model": model, "ref_model": given["ref_model"], "rollouts": given["rollouts"], "ref_top_k": 3}
    shuffled = with_tokenizer(tiny(), tmp_path / "shuffled", order=[1, 0, *range(2, TOKENS)])
    longer = with_tokenizer(tiny(vocab_size=300), tmp_path / "longer", order=range(200))
    live = {"rollouts": given["rollouts"], "ref_model": given["ref_model"]}
    cases = {
        "token 0 is 'Ā' in": ("train", {**live, "ref_model": shuffled}),
        "aren't padding": ("train", {**live, "ref_model": longer}),
        "give each folder its tokenizer": ("train", {**live, "ref_model": tiny(vocab_size=300)}),
        "--ref-model: the model's 3 layers": ("train", {**live, "ref_model": tiny(num_hidden_layers=3), "pp": 2}),
        "line 1: the field reward is missing. Training needs rewards, or a": ("train", {**live, "ref_model": None}),
        "would train nothing": ("train", {**live, "kl_coef": 0}),
        "kl_rest only applies": ("train", {**live, "kl_rest": "truncate"}),
        "line 1: the teacher's logprobs were made at temperature 1,": ("train", {"temperature": 0.5}),
        "line 1: the teacher's logprobs were made with another tokenizer": ("train", {"model": shuffled}),
        "--ref-model conflicts": ("train", {"ref_model": given["ref_model"]}),
        "more than the vocabulary's 101": ("score", {**scoring, "ref_top_k": 102}),
        "is full, forward or jsd": ("score", {**scoring, "kl_estimator": "k3"}),
    }
    defaults = {"model": model, "rollouts": scored, "output": tmp_path / "out"}
    jobs = [(command, {**defaults, **options}) for command, options in cases.values()]
    first, second = on_ranks(2, _refusals, {**scoring, "output": scored}, jobs)
    assert first == second
    for wanted, said in zip(cases, first, strict=True):
        assert wanted in said
    assert not (tmp_path / "out" / "metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompts": "p"}, "needs --reward, or --ref-model"),
        ({"prompts": "p", "ref_model": "t", "top_p": 0}, "--top-p must be"),
        ({"prompts": "p", "ref_model": "t", "top_p": 1.5}, "--top-p must be"),
        ({"prompts": "p", "ref_model": "t", "top_k": 0}, "--top-k must be"),
        ({"prompts": "p", "ref_model": "t", "group_size": 4, "batch_size": 6}, "would split a group"),
        ({"prompts": "p", "ref_model": "t", "teacher_logprobs": "prompt"}, "needs --rollouts"),
        ({"rollouts": "r", "top_p": 0.9}, "would do nothing with --rollouts"),
    ],
)
def test_bad_flags(options, message):
    with pytest.raises(ValueError, match=message):
        cli.parse(arguments("train", model="m", output="o", **options))


def _kept(cases):
    from megatron_kl.app.train.sampling import keep_mask

    logits = torch.tensor([[1.0, 2, 2, 1, 2]]).double().log()
    return [keep_mask(logits, top_k=top_k, top_p=top_p)[0].nonzero()[:, 0].tolist() for top_k, top_p in cases]


def test_ties_go_to_the_lower_id_and_a_set_is_never_empty():
    cases = [(2, 1.0), (4, 1.0), (9, 1.0), (None, 1e-9), (None, 0.8), (3, 0.6)]
    assert on_ranks(1, _kept, cases)[0] == [[1, 2], [0, 1, 2, 4], [0, 1, 2, 3, 4], [1], [0, 1, 2, 4], [1, 2]]
