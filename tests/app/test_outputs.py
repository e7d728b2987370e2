"""How `score`, `report` and `bench` treat their outputs, and how paths are given."""

import json
import os
import shutil
import signal

import pytest
import tokenizers
import transformers

from megatron_kl.app import cli
from megatron_kl.app.bench import output as bench_output
from tests.app.train.test_resume import BUILT_IN
from tests.support.commands import arguments, execute
from tests.support.folders import FORMAT_1, SMALL, contents, refused, room_for
from tests.support.models import read_jsonl
from tests.support.ranks import on_ranks

SCORE = {"model": SMALL["model"], "ref_model": SMALL["model"], "rollouts": SMALL["rollouts"]}


def test_a_tilde_is_the_home_folder_in_paths_and_nowhere_else(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    names = ["model", "ref_model", "prompts", "reward", "output", "kl_snapshot_dir"]
    lines = [f"{name}: ~/{name}" for name in names] + ["rollouts: ~", "stop: ['~', none]", "prompt_column: ~/a"]
    (tmp_path / "c.yaml").write_text("\n".join(lines))
    _, options = cli.parse(["train", "--config=~/c.yaml", "--eval-prompts=~/eval_prompts"])
    assert all(getattr(options, name) == str(tmp_path / name) for name in [*names, "eval_prompts"])
    assert (options.rollouts, options.stop, options.prompt_column) == (None, ["~", "none"], "~/a")
    _, options = cli.parse(["report", "~/run", "--output=~/page"])
    assert (options.runs, options.output) == ([f"{tmp_path}/run"], f"{tmp_path}/page")
    assert cli.parse(["bench", "--output=~/b"])[1].output == f"{tmp_path}/b"


def _score_outputs(tmp):
    model = shutil.copytree(SMALL["model"], tmp / "model")
    (tmp / "link.jsonl").symlink_to(tmp / "scores.jsonl")
    for temperature in (1.0, 0.5):
        execute("score", **SCORE, output=tmp / "link.jsonl", temperature=temperature)
        assert read_jsonl(tmp / "scores.jsonl")[0]["temperature"] == temperature
    os.link(tmp / "scores.jsonl", tmp / "hard.jsonl")
    for name in ("notes.txt", "other.summary.json"):
        (tmp / name).write_text('{"mine": 1}')
    before = contents(tmp)
    options = {**SCORE, "ref_model": model, "rollouts": tmp / "scores.jsonl"}
    for name in ("link.jsonl", "hard.jsonl", "model/config.json", "model/model.safetensors"):
        assert "would replace the input" in refused(execute, "score", **options, output=tmp / name)
    for name in ("notes.txt", "other.jsonl"):
        assert "is in the way" in refused(execute, "score", **options, output=tmp / name)
    with room_for(1000):
        assert f"couldn't write {tmp}/link.jsonl" in refused(execute, "score", **SCORE, output=tmp / "link.jsonl")
    assert contents(tmp) == before


def test_score_replaces_only_scores_and_leaves_nothing_when_it_fails(tmp_path):
    on_ranks(1, _score_outputs, tmp_path)


def _terminated(output):
    from megatron_kl.app.score.summary import Summary

    Summary.result = lambda _: signal.raise_signal(signal.SIGTERM)  # both files are open by then
    execute("score", **SCORE, output=output)


def test_sigterm_to_score_leaves_nothing(tmp_path):
    with pytest.raises(AssertionError, match=rf"ended with \[{128 + signal.SIGTERM}\]"):
        on_ranks(1, _terminated, tmp_path / "scores.jsonl")
    assert os.listdir(tmp_path) == []


def _train_and_score(run):
    execute("train", **BUILT_IN, steps=2, save_interval=0, save_rollouts=True, output=run)
    models = {"model": run / "hf", "ref_model": "builtin"}
    execute("score", **models, rollouts=run / "rollouts.jsonl", output=run / "scores.jsonl")


def test_score_carries_over_what_a_run_saved(tmp_path):
    on_ranks(1, _train_and_score, tmp_path)
    scored = read_jsonl(tmp_path / "scores.jsonl")
    assert len(scored) == 16
    for line, saved in zip(scored, read_jsonl(tmp_path / "rollouts.jsonl"), strict=True):
        assert line.items() >= saved.items()
        assert (line["prompt_text"], "".join(line["response_tokens"])) == (saved["prompt"], saved["response"])
    settings = json.loads((tmp_path / "scores.summary.json").read_text())["settings"]
    assert (settings["model"], settings["ref_model"]) == (str(tmp_path / "hf"), "builtin")


def _token_texts():
    from megatron_kl.app.score.output import token_texts

    vocabulary = ["▁a", "▁b", *(f"<0x{byte:02X}>" for byte in "北".encode())]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({word: i for i, word in enumerate(vocabulary)}, []))
    steps = tokenizers.decoders
    tokenizer.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)]
    )
    return token_texts(transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer), [0, 1, 2, 3, 4, 0, 2])


def test_the_texts_of_tokens_keep_spaces_and_split_characters():
    assert on_ranks(1, _token_texts)[0] == ["a", " b", "", "", "北", " a", "\N{REPLACEMENT CHARACTER}"]


def test_report_and_bench_replace_only_their_own_files(tmp_path, capsys):
    from matplotlib.figure import Figure

    run = shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    for _ in range(2):
        bench_output.check(f"{tmp_path}/ours")
        bench_output.write_results(f"{tmp_path}/ours", dict.fromkeys(["options", "machine", "tables"]))
        bench_output.write_plot(f"{tmp_path}/ours", Figure((1, 1)))
    Figure((1, 1)).savefig(tmp_path / "plot.png")
    (tmp_path / "data.json").write_text("{}")
    before = contents(tmp_path)
    commands = [["report", str(run), "--output", str(run / name)] for name in ("metrics.jsonl", "config.yaml")]
    commands += [arguments("bench", output=tmp_path / name) for name in ("plot", "data")]
    for words in commands:
        with pytest.raises(SystemExit):
            cli.main(words)
        assert "another --output" in capsys.readouterr().err
    assert contents(tmp_path) == before
