"""Other trainers' masks, placeholders, named rewards and engines' batch files."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_kl.data.formats import ReadOptions
from megatron_kl.data.rollouts import read_rollouts
from tests.support.files import CONTAINERS, save

IDS = {"prompt_ids": [5, 9], "response_ids": [1, 2, 3]}


def read(tmp_path, *rows, container="jsonl", **options):
    return list(read_rollouts(save(tmp_path, rows, container), vocab_size=10, options=ReadOptions(**options)))


def read_twice(tmp_path, *rows, container="jsonl", **options):
    """As `train` reads what `score` wrote. Both readings must agree."""
    first = read(tmp_path, *rows, container=container, **options)
    second = read(tmp_path, *(rollout.fields for rollout in first), **options)
    for before, after in zip(first, second, strict=True):
        assert {**vars(before), "where": ""} == {**vars(after), "where": ""}
    return first


@pytest.mark.parametrize(
    "change",
    [
        {"prompt_ids": [0, 0, 5, 9], "prompt_mask": [0, 0, 1, 1], "loss_mask": [1, 1, 0]},
        {"prompt_ids": [-1, 5, 9], "attention_mask": [0, 1, 1, 1, 1, 0]},
        {"response_mask": [True, True, False]},
        {"Action Mask": [1.0, 1.0, 0.0]},
        {"loss_mask": [1, 1, 1], "completion_mask": [1, 1, 1], "tool_mask": [1, 1, 0]},
        {"labels": [-100, -100, 1, 2, -100]},
        {"prompt_ids": [0, 5, 9], "prompt_mask": [0, 1, 1], "labels": [-100, -100, -100, 1, 2, -100]},
    ],
)
def test_a_mask_is_honoured(tmp_path, change):
    for container in CONTAINERS:
        (rollout,) = read_twice(tmp_path, {**IDS, **change}, container=container)
        assert (rollout.prompt_ids, rollout.response_ids, rollout.loss_mask) == ([5, 9], [1, 2, 3], [1, 1, 0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"loss_mask": [-100, 1, 1]}, "loss_mask holds -100, where it needs 0 or 1"),
        ({"loss_mask": [0.1, 2, 1]}, "loss_mask holds 0.1"),
        ({"response_mask": [1, 1, 2]}, "response_mask holds 2"),
        ({"response_mask": [0, 0, 1, 1, 1]}, "response_mask has length 5, but the response has 3"),
        ({"attention_mask": [1, 1, 1, 0, 1]}, "hides a token inside the response"),
        ({"prompt_mask": [0, 0]}, "mask hides all of it"),
        ({"labels": [-100, 1, 2, 3, -100]}, "labels .* doesn't line up"),
        ({"assistant_masks": [1, 0, 1]}, "assistant_masks looks like a mask"),
        ({"input_attention_mask": [0, 1]}, "input_attention_mask looks like a mask"),
        ({"mask": [1, 0, 1]}, "mask looks like a mask"),
        ({"sample_loss_mask": 0}, "sample_loss_mask looks like a mask"),
        ({"ref_logprobs": [None, None, None]}, "ref_logprobs holds null"),
        ({"pixel_values": [[0.5]]}, "has pixel_values, and only text is read"),
        ({"reward": {"acc": 1}}, "the reward has the entries acc: choose one with --reward-key"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, change, message):
    with pytest.raises(ValueError, match=f"line 2: .*{message}"):
        read(tmp_path, IDS, {**IDS, **change})


@given(
    prompt=st.lists(st.integers(0, 9), min_size=1, max_size=4),
    response=st.lists(st.tuples(st.integers(0, 9), st.booleans()), min_size=1, max_size=4),
    padding=st.tuples(st.integers(0, 2), st.integers(0, 2)),
    name=st.sampled_from(["loss_mask", "response_mask", "completion_mask", "action_mask"]),
    container=st.sampled_from(CONTAINERS),
)
def test_padding_changes_no_scored_token(tmp_path_factory, prompt, response, padding, name, container):
    left, right = ([0] * count for count in padding)
    ids, mask = map(list, zip(*response, strict=True))
    row = {
        "prompt_ids": left + prompt,
        "response_ids": ids + right,
        "attention_mask": left + [1] * len(prompt + ids) + right,
        name: mask + [True] * len(right),
    }
    (rollout,) = read_twice(tmp_path_factory.mktemp("r"), row, container=container)
    assert (rollout.prompt_ids, rollout.response_ids, rollout.loss_mask) == (prompt, ids + right, mask + right)


def test_nemo_rls_weights_are_refused_and_its_masks_survive_scoring(tmp_path):
    row = {"token_ids": [5, 1, 2], "token_loss_mask": [0, 1, 1], "input_lengths": 3, "sample_loss_mask": 0}
    assert read_twice(tmp_path, row)[0].loss_mask == [0, 0]
    with pytest.raises(ValueError, match=r"sample_loss_mask is 0.5"):
        read(tmp_path, {**row, "sample_loss_mask": 0.5})
    with pytest.raises(ValueError, match="both loss_mask and NeMo-RL's"):
        read(tmp_path, {**row, "loss_mask": [1, 0]})


def test_a_mask_inside_an_engines_choice_is_honoured(tmp_path):
    choices = [{"token_ids": [1, 2], "response_mask": [1, 0]}, {"token_ids": [3]}]
    rollouts = read_twice(tmp_path, {"prompt_token_ids": [5], "choices": choices})
    assert [rollout.loss_mask for rollout in rollouts] == [[1, 0], [1]]


ZEROS = {**IDS, "logprobs": [0.0, 0.0, 0.0]}
ONE_ZERO = {**IDS, "response_ids": [1], "logprobs": [0.0]}


def test_a_file_of_zero_logprobs_has_none(tmp_path):
    with pytest.warns(UserWarning, match="count as missing"):
        rollouts = read(tmp_path, ONE_ZERO, ZEROS)
    assert [(rollout.logprobs, rollout.logprobs_fault) for rollout in rollouts] == [(None, None)] * 2


def test_zeros_among_real_logprobs_are_kept_only_where_they_are_believable(tmp_path):
    believable = [ONE_ZERO, {**ZEROS, "keep_ids": [[1], [2], [3]]}, {**ZEROS, "logprobs_measured": True}]
    placeholder, *rest = read(tmp_path, ZEROS, *believable, {**IDS, "logprobs": [0, -1, 0]})
    assert (placeholder.logprobs, "placeholder" in placeholder.logprobs_fault) == (None, True)
    assert [rollout.logprobs for rollout in rest] == [[0], [0, 0, 0], [0, 0, 0], [0, -1, 0]]


def test_a_reference_that_is_not_used_may_be_null(tmp_path):
    row = {**IDS, "ref_logprobs": [None] * 3}
    (rollout,) = read(tmp_path, {**row, "ref_top_ids": [None] * 3, "ref_top_logprobs": []}, uses_reference=False)
    assert (rollout.ref_logprobs, rollout.ref_top) == (None, None)
    (rollout,) = read(tmp_path, {**row, "ref_top_ids": [[1]] * 3, "ref_top_logprobs": [[-1]] * 3})
    assert (rollout.ref_logprobs, rollout.ref_top.ids.tolist()) == (None, [[1]] * 3)


@pytest.mark.parametrize(
    "rewards",
    [
        {"reward": {"acc": 0.5, "format": 1.0}},
        {"rewards": {"acc": 0.5}},
        {"reward": 1.0, "acc": 0.5},
        {"reward": 1.0, "reward_metrics": {"acc": 0.5}},
    ],
)
def test_the_reward_key_picks_an_entry_or_a_column(tmp_path, rewards):
    for container in CONTAINERS:
        assert read_twice(tmp_path, {**IDS, **rewards}, container=container, reward_key="acc")[0].reward == 0.5
    with pytest.raises(ValueError, match=r"--reward-key is ac, but this row has only .*acc"):
        read(tmp_path, {**IDS, **rewards}, reward_key="ac")


@pytest.mark.filterwarnings("ignore:The text was tokenised")
def test_verls_rollouts_of_one_prompt_form_one_group(tmp_path):
    uids = ["3f-a_0_0", "3f-a_1_0", "3f-a_10_1", "9c-b_0_0", "plain_7", f"pad{'0' * 32}_0_0"]
    rows = [{"input": "12", "output": "3", "score": 1, "acc": 0, "step": 1, "uid": uid} for uid in uids]
    with pytest.warns(UserWarning, match="filled up its batch"):
        rollouts = read(tmp_path, *rows, tokenize=lambda digits: list(map(int, digits)), reward_key="acc")
    assert [rollout.group for rollout in rollouts] == ["3f-a", "3f-a", "3f-a", "9c-b", "plain_7"]
    assert [rollout.part_of for rollout in rollouts] == ["3f-a_0", "3f-a_1", "3f-a_10", "9c-b_0", None]
    assert {rollout.reward for rollout in rollouts} == {0}


def test_what_a_slime_sample_says_about_itself(tmp_path):
    sample = {"tokens": [5, 1], "response_length": 1, "multimodal_inputs": {"images": None, "videos": []}}
    told = {**sample, "status": "truncated", "rollout_id": 0, "teacher_log_probs": [-2.0]}
    removed = {**sample, "status": "aborted", "remove_sample": True}
    found = [(r.truncated, r.part_of, r.ref_logprobs, r.loss_mask) for r in read_twice(tmp_path, told, removed)]
    assert found == [(True, "0", [-2], [1]), (False, None, None, [0])]
    for change, cause in [
        ({"status": "aborted"}, "aborted"),
        ({"status": "truncatd"}, "status is truncatd"),
        ({"remove_sample": "yes"}, "remove_sample is 'yes'"),
        ({"multimodal_inputs": {"images": ["a"]}}, "only text"),
    ]:
        with pytest.raises(ValueError, match=cause):
            read(tmp_path, {**sample, **change})


def batch_line(**more):
    choices = [
        {"index": 0, "token_ids": [1], "logprobs": {"content": [{"logprob": -0.5}]}, "finish_reason": "length"},
        {"index": 1, "token_ids": [2], "logprobs": {"content": [{"logprob": -1.5}]}, "finish_reason": "stop"},
    ]
    response = {"status_code": 200, "request_id": "r", "body": {"prompt_token_ids": [5, 9], "choices": choices}}
    return {"id": "vllm-1", "custom_id": "q1", "response": response, "error": None, **more}


@pytest.mark.parametrize("container", CONTAINERS)
def test_vllms_batch_output(tmp_path, container):
    rollouts = read_twice(tmp_path, batch_line(reward=1, group="g"), container=container)
    assert [(r.prompt_ids, r.response_ids, r.logprobs, r.truncated, r.reward, r.group) for r in rollouts] == [
        ([5, 9], [1], [-0.5], True, 1, "g"),
        ([5, 9], [2], [-1.5], False, 1, "g"),
    ]


def test_a_failed_request_of_a_batch_is_named(tmp_path):
    failed = batch_line(response={"status_code": 400, "body": None}, error={"message": "too long"})
    with pytest.raises(ValueError, match=r"line 2: the request q1 failed .*too long"):
        read(tmp_path, batch_line(), failed)


def test_sglangs_responses_one_by_one_or_in_lists(tmp_path):
    meta = {
        "prompt_tokens": 2,
        "finish_reason": {"type": "length", "length": 1},
        "input_token_logprobs": [[None, 5, None], [-2.0, 9, None]],
        "output_token_logprobs": [[-0.5, 1, None]],
    }
    response = {"text": "a", "meta_info": meta}
    (tmp_path / "lists.jsonl").write_text(2 * (json.dumps([response] * 2) + "\n"))
    rollouts = [*read_twice(tmp_path, response), *read_rollouts(tmp_path / "lists.jsonl")]
    found = [(r.prompt_ids, r.response_ids, r.logprobs, r.truncated) for r in rollouts]
    assert found == [([5, 9], [1], [-0.5], True)] * 5


def test_a_file_has_one_shape_which_is_announced_once(tmp_path, caplog):
    sample = {"tokens": [5, 1], "response_length": 1}
    read(tmp_path, sample, sample)
    assert caplog.messages == [f"megatron-kl: {tmp_path}/rows.jsonl is read as JSON, and holds slime's samples."]
    with pytest.raises(ValueError, match="line 2: this row holds slime's samples, but the file's first holds prompt"):
        read(tmp_path, IDS, sample)
