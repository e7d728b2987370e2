"""A student ends where it did before, and where its teacher does."""

import json

import transformers

from tests.support.commands import execute
from tests.support.models import read_jsonl, write_jsonl
from tests.support.ranks import on_ranks

STUDENTS = [9, *range(8)]
TEACHERS = list(range(50, 70))


def _runs(runs):
    for command, options in runs:
        execute(command, **options)


def test_a_student_stops_at_its_teachers_end_tokens_too_and_is_exported_with_both(tiny, tmp_path):
    (tmp_path / "reward.py").write_text("def score(response_ids):\n    return sum(response_ids) / 100\n")
    given = {
        "model": tiny(num_hidden_layers=1, eos_token_id=STUDENTS),
        "ref_model": tiny(num_hidden_layers=1, eos_token_id=TEACHERS, drift=0.05),
        "prompts": write_jsonl(tmp_path / "prompts.jsonl", [{"prompt_ids": [10, 11 + n]} for n in range(4)]),
        "batch_size": 16,
        "max_new_tokens": 6,
        "save_rollouts": True,
    }
    taught = {**given, "output": tmp_path / "taught"}
    watched = {**given, "output": tmp_path / "watched", "reward": f"{tmp_path}/reward.py:score", "group_size": 4}
    watched.update(steps=1, kl_coef=0, kl_log_always=True, save_interval=0)
    scoring = {"model": given["model"], "ref_model": given["ref_model"], "output": tmp_path / "scores.jsonl"}
    from_file = {"model": given["model"], "rollouts": scoring["output"], "output": tmp_path / "from_file"}
    runs = [
        ("train", {**taught, "steps": 1}),
        ("train", {**taught, "steps": 2, "resume": True}),
        ("train", watched),
        ("score", {**scoring, "rollouts": tmp_path / "taught" / "rollouts.jsonl", "ref_top_k": 4}),
        ("train", {**from_file, "steps": 1, "batch_size": 16, "save_interval": 0}),
    ]
    on_ranks(1, _runs, runs)

    rows = read_jsonl(tmp_path / "taught" / "rollouts.jsonl")
    for step in (rows[:16], rows[16:]):
        assert not any({*STUDENTS, *TEACHERS}.intersection(row["response_ids"][:-1]) for row in step)
        last = {row["response_ids"][-1] for row in step if not row["truncated"]}
        assert last.intersection(STUDENTS)
        assert last.intersection(TEACHERS)
    for kind in (transformers.AutoConfig, transformers.GenerationConfig):
        for run in ("taught", "from_file"):
            assert kind.from_pretrained(tmp_path / run / "hf").eos_token_id == STUDENTS + TEACHERS

    # A reference that is only logged teaches nothing.
    rows = read_jsonl(tmp_path / "watched" / "rollouts.jsonl")
    assert any(set(TEACHERS).intersection(row["response_ids"][:-1]) for row in rows)
    assert json.loads((tmp_path / "watched" / "hf" / "config.json").read_text())["eos_token_id"] == STUDENTS
