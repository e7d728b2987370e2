"""What `train` takes from a file of rollouts, and that it reads back what it saved."""

import dataclasses
import math

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from megatron_kl.app.model.folder import ModelFiles
from megatron_kl.app.options import TrainOptions
from megatron_kl.app.train.file_source import FileSource
from megatron_kl.data.rollouts import Rollout, saved_row
from megatron_kl.data.token_sets import KeepSets
from tests.support.commands import execute
from tests.support.files import save
from tests.support.models import distributions, load, read_jsonl, write_jsonl
from tests.support.ranks import on_ranks

ROW = {"prompt_ids": [5, 9], "response_ids": [1, 2], "reward": 1.0, "group": "a"}


def source(folder, rows, **options):
    options = TrainOptions(rollouts=str(save(folder, rows)), batch_size=len(rows), **options)
    return FileSource(options, ModelFiles("builtin"), 16)


def test_placeholder_logprobs_never_reach_the_loss(tmp_path):
    zeros = {**ROW, "logprobs": [0.0, 0.0]}
    real = {**ROW, "logprobs": [-1.0, 0.0]}
    assert source(tmp_path, [real, real]).fields == ["loss_mask", "sampler_logprobs"]
    with pytest.warns(UserWarning, match="count as missing"):
        assert source(tmp_path, [zeros, zeros]).fields == ["loss_mask"]
    with pytest.raises(ValueError, match=r"line 2: .*placeholder. Pass --recompute-old-logprobs"):
        source(tmp_path, [real, zeros])


@pytest.mark.parametrize("unused", [{"precomputed_reference": False}, {"kl_coef": 0.0}, {"ref_model": "builtin"}])
def test_null_ref_logprobs_are_refused_only_by_a_run_that_would_use_them(tmp_path, unused):
    rows = [{**ROW, "ref_logprobs": [None, None], "temperature": 1.0}] * 2
    assert source(tmp_path, rows, **unused).fields == ["loss_mask"]
    with pytest.raises(ValueError, match="line 1: ref_logprobs holds null"):
        source(tmp_path, rows)


def test_ref_logprobs_that_are_placeholders_or_of_another_temperature_are_refused(tmp_path):
    row = {**ROW, "logprobs": [-1, -1]}
    with pytest.raises(ValueError, match="ref_logprobs are all 0"):
        source(tmp_path, [{**row, "ref_logprobs": [0, 0]}] * 2)
    with pytest.raises(ValueError, match="made at temperature 1, but this run's"):
        source(tmp_path, [{**row, "ref_logprobs": [-1, 0]}] * 2, temperature=0.5)


def slime(rollout_id, reward, **more):
    return {"tokens": [5, 1], "response_length": 1, "group_index": 0, "rollout_id": rollout_id, "reward": reward} | more


@pytest.mark.parametrize(
    ("sibling", "options", "cause"),
    [
        (slime(0, 0.5), {}, "with another reward"),
        (slime(0, 1, group_index=1), {}, "in another group"),
        (slime(0, 1), {"aggregation": "seq-mean-token-mean"}, "a sequence of its own"),
    ],
)
def test_the_parts_of_an_episode_must_count_as_one(tmp_path, sibling, options, cause):
    with pytest.raises(ValueError, match=f"line 2 is a part of the same episode as .*line 1, .*{cause}"):
        source(tmp_path, [slime(0, 1), sibling], **options)


def _first_steps(folder, model, jobs):
    for name, options in jobs.items():
        common = {"steps": 1, "batch_size": 4, "save_interval": 0, "export": False}
        execute("train", model=model, rollouts=folder / f"{name}.jsonl", output=folder / name, **common, **options)


def test_the_loss_of_episodes_and_of_a_teacher_without_a_top_k(tiny, tmp_path):
    texts = [{"prompt_ids": [5, 9], "response_ids": [index, 2, 7], "loss_mask": [1, 0, 1]} for index in range(4)]
    student = load(tiny())
    p = torch.stack([distributions(student, row, 1.0).log_softmax(-1)[range(3), row["response_ids"]] for row in texts])
    p = p.detach()
    q = torch.tensor([-0.5, -9.0, 0.0], dtype=p.dtype).expand_as(p)
    taught = [{**row, "ref_logprobs": q[0].tolist()} for row in texts]
    write_jsonl(tmp_path / "texts.jsonl", taught)
    write_jsonl(
        tmp_path / "samples.jsonl", [{**row, "logprobs": own} for row, own in zip(taught, p.tolist(), strict=True)]
    )
    write_jsonl(tmp_path / "episodes.jsonl", [slime(0, 1)] * 3 + [slime(1, 0)])
    on_ranks(
        1, _first_steps, tmp_path, tiny(), {"texts": {}, "samples": {}, "episodes": {"normalize_advantages": False}}
    )
    found = {name: read_jsonl(tmp_path / name / "metrics.jsonl")[0] for name in ("texts", "samples", "episodes")}
    binary = q.exp() * (q - p) + torch.xlogy(1 - q.exp(), (1 - q.exp()) / (1 - p.exp()))
    assert found["texts"]["loss"] == pytest.approx(binary[:, [0, 2]].mean().item(), rel=1e-4)
    assert found["samples"]["kl/mean"] == pytest.approx(
        ((q - p).exp() - (q - p) - 1)[:, [0, 2]].mean().item(), rel=1e-4
    )
    # The baseline is 0.5, so three tokens have an advantage of 0.5, and one has -0.5. At 0.75 they would cancel.
    assert found["episodes"]["loss"] == pytest.approx(-0.25, abs=1e-5)
    assert all(0 < row["grad_norm"] < math.inf for row in found.values())


def test_the_reward_key_picks_a_saved_metric(tmp_path):
    rows = [{**ROW, "reward_metrics": {"format": value}} for value in (0.25, 0.5)]
    assert [rollout.reward for rollout in source(tmp_path, rows, reward_key="format").next_batch(1)] == [0.25, 0.5]


@given(
    tokens=st.lists(st.tuples(st.integers(0, 14), st.just(0.0) | st.floats(-30, 0)), min_size=1, max_size=4),
    text=st.text('a"\n{你', max_size=8),
    temperature=st.sampled_from([1.0, 0.7]),
    truncated=st.booleans(),
    has_keep_sets=st.booleans(),
)
@example(tokens=[(1, 0.0), (2, 0.0)], text="", temperature=1.0, truncated=False, has_keep_sets=False)
def test_saved_rollouts_read_back_as_sampled(tmp_path_factory, tokens, text, temperature, truncated, has_keep_sets):
    ids, logprobs = map(list, zip(*tokens, strict=True))
    sets = KeepSets(ids=np.array([[token, 15] for token in ids]).ravel(), sizes=np.full(len(ids), 2))
    sampled = Rollout(
        where="",
        prompt_ids=[5, 9],
        response_ids=ids,
        loss_mask=[1] * len(ids),
        reward=0.5,
        group="3-0",
        logprobs=logprobs,
        temperature=temperature,
        keep_sets=sets if has_keep_sets else None,
        truncated=truncated,
        fields={"prompt": text, "response": text, "answer": [text]},
    )
    rows = [{"step": 3, **saved_row(sampled)}] * 2
    read, _ = source(tmp_path_factory.mktemp("s"), rows, temperature=temperature).next_batch(1)
    assert dataclasses.replace(read, where="", keep_sets=None) == dataclasses.replace(
        sampled, group="0:3-0", keep_sets=None, ref_top_temperature=temperature
    )
    assert saved_row(read).get("keep_ids") == ([[token, 15] for token in ids] if has_keep_sets else None)
