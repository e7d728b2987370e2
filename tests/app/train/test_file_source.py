"""What `train` takes from a file of rollouts, and that it reads back what it saved."""

import dataclasses

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from megatron_kl.app.model.folder import ModelFiles
from megatron_kl.app.options import TrainOptions
from megatron_kl.app.train.file_source import FileSource
from megatron_kl.data.rollouts import Rollout, saved_row
from megatron_kl.data.token_sets import KeepSets
from tests.support.files import save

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
