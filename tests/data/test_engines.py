"""Teachers' top logprobs and keep sets: in our format, and as vLLM, SGLang and slime write them."""

import base64
import json
import math
import struct

import pytest
import torch

from megatron_kl.data.formats import ReadOptions
from megatron_kl.data.rollouts import read_rollouts

PROMPT, RESPONSE = [1, 2], [3, 4]
IDS = {"prompt_ids": PROMPT, "response_ids": RESPONSE}
# (id, logprob) for each token of the prompt and the response. Every number is exact in fp32.
TOP = [None, [(2, -0.25), (9, -2.0)], [(3, -0.5), (7, -1.5)], [(8, -0.125), (4, -3.0)]]
TEACHER = [dict(top) for top in TOP[2:]]
SETS = [[3, 7, 5], [4]]


def read(tmp_path, *rows, **options):
    path = tmp_path / "in.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return list(read_rollouts(path, vocab_size=10, options=ReadOptions(**{"teacher": "auto", **options})))


def teacher_of(rollout):
    rows = zip(rollout.ref_top.ids.tolist(), rollout.ref_top.logprobs.tolist(), strict=True)
    return [{token: value for token, value in zip(*row, strict=True) if token != -1} for row in rows]


def sets_of(rollout):
    return [part.tolist() for part in torch.tensor(rollout.keep_sets.ids).split(rollout.keep_sets.sizes.tolist())]


def b64(code, values):
    return base64.b64encode(struct.pack(f"<{len(values)}{code}", *values)).decode()


def vllm(logprobs, **more):
    return {"prompt_token_ids": PROMPT, "choices": [{"token_ids": RESPONSE, "logprobs": logprobs, **more}]}


def vllm_content(entry):
    pairs = zip(RESPONSE, TOP[2:], strict=True)
    return {"content": [{**entry(t, dict(top)[t]), "top_logprobs": [entry(*e) for e in top]} for t, top in pairs]}


def triples(pairs):
    return pairs and [[logprob, token, None] for token, logprob in pairs]


def sglang(**meta):
    sampled = {"prompt_tokens": 2, "output_token_logprobs": triples([(3, -0.5), (4, -3.0)])}
    return {"prompt_token_ids": PROMPT, "output_ids": RESPONSE, "meta_info": {**sampled, **meta}}


def flat_top(side, tops, null_prefix):
    ids, logprobs = zip(*(pair for top in tops for pair in top), strict=True)
    arrays = {"idx_flat_b64": b64("i", ids), "val_flat_b64": b64("f", logprobs), "val_flat_b64_dtype": "float32"}
    fields = {**arrays, "shape": [len(tops), 2], "null_prefix": null_prefix}
    return {f"{side}_top_logprobs_{name}": value for name, value in fields.items()}


CHAT = vllm(vllm_content(lambda token, logprob: {"token": f"token_id:{token}", "logprob": logprob}))
GENERATED = {
    "vllm-chat": CHAT,
    "vllm-generate": vllm(vllm_content(lambda token, logprob: {"token_id": token, "logprob": logprob})),
    "vllm-completions": vllm(
        {"token_logprobs": [-0.5, -3], "top_logprobs": [{f"token_id:{t}": v for t, v in top} for top in TOP[2:]]}
    ),
    "sglang": sglang(output_top_logprobs=list(map(triples, TOP[2:]))),
    "sglang-flat": sglang(**flat_top("output", TOP[2:], 0)),
    "sglang-chat": {
        "choices": [
            {
                "prompt_token_ids": PROMPT,
                "response_token_ids": RESPONSE,
                "meta_info": sglang(output_top_logprobs=list(map(triples, TOP[2:])))["meta_info"],
            }
        ]
    },
}
PROMPT_LOGPROBS = [top and {str(token): {"logprob": value, "rank": 1} for token, value in top} for top in TOP]
SGLANG_SCORES = {
    "prompt_tokens": 4,
    "input_token_logprobs": triples([(1, None), (2, -0.25), (3, -0.5), (4, -3.0)]),
    "output_token_logprobs": [],
}
NESTED_SCORES = {**SGLANG_SCORES, "input_top_logprobs": list(map(triples, TOP))}
VLLM_SCORES = {"prompt_token_ids": [1, 2, 3, 4], "prompt_logprobs": PROMPT_LOGPROBS}
SCORED = {
    "vllm-chat": {**VLLM_SCORES, "prompt_length": 2, "choices": [{"token_ids": [6]}]},
    "vllm-completions": {"prompt_length": 2, "choices": [{**VLLM_SCORES, "token_ids": [6]}]},
    "ours-with-vllms": {**IDS, "prompt_logprobs": PROMPT_LOGPROBS},
    "ours-with-sglangs": {**IDS, "meta_info": NESTED_SCORES},
    "sglang": {"output_ids": [], "prompt_length": 2, "meta_info": NESTED_SCORES},
    "sglang-flat": {
        "output_ids": [],
        "prompt_length": 2,
        "meta_info": {**SGLANG_SCORES, **flat_top("input", TOP[1:], 1)},
    },
    "slime": {"tokens": [1, 2, 3, 4], "response_length": 2, "reward": {"meta_info": NESTED_SCORES}},
}


@pytest.mark.parametrize("row", GENERATED.values(), ids=GENERATED)
def test_generated_top_logprobs_are_a_teacher_only_without_a_reward_or_on_request(tmp_path, row):
    (alone,) = read(tmp_path, row)
    assert (alone.prompt_ids, alone.response_ids, alone.logprobs) == (PROMPT, RESPONSE, [-0.5, -3])
    assert teacher_of(alone) == TEACHER
    assert read(tmp_path, {**row, "reward": 0})[0].ref_top is None
    assert read(tmp_path, row, teacher=None)[0].ref_top is None
    assert teacher_of(read(tmp_path, {**row, "reward": 0}, teacher="generated")[0]) == TEACHER
    assert read(tmp_path, row, temperature=0.5, vllm_logprobs="processed")[0].ref_top_temperature == 0.5


@pytest.mark.parametrize("row", SCORED.values(), ids=SCORED)
def test_prompt_logprobs_are_an_untempered_teacher(tmp_path, row):
    (rollout,) = read(tmp_path, row, temperature=0.5)
    assert (rollout.prompt_ids, rollout.response_ids, rollout.reward) == (PROMPT, RESPONSE, None)
    assert (teacher_of(rollout), rollout.ref_top_temperature) == (TEACHER, 1)


def test_without_a_prompt_length_every_scored_token_is_the_response(tmp_path):
    late = {"prompt_tokens": 4, "input_token_logprobs": triples([(2, None), (3, -0.5), (4, -3.0)])}
    late["input_top_logprobs"] = [None, *map(triples, TOP[2:])]
    rows = [
        {**VLLM_SCORES, "choices": [{"token_ids": [6]}]},
        {"input_ids": [1, 2, 3, 4], "output_ids": [], "meta_info": late},
    ]
    with pytest.warns(UserWarning, match="no prompt_length"):
        whole, part = read(tmp_path, *rows)
    assert (whole.response_ids, teacher_of(whole)) == ([2, 3, 4], [dict(top) for top in TOP[1:]])
    assert (part.prompt_ids, teacher_of(part)) == (PROMPT, TEACHER)


def test_a_scoring_request_is_its_prompt_whatever_it_went_on_to_generate(tmp_path):
    by_vllm = {**SCORED["vllm-chat"], "choices": [{"token_ids": [6], "finish_reason": "length"}]}
    by_sglang = {**SCORED["sglang"], "meta_info": {**NESTED_SCORES, "finish_reason": {"type": "length"}}}
    for teacher in ("auto", None):
        for rollout in read(tmp_path, by_vllm, by_sglang, teacher=teacher):
            assert (rollout.prompt_ids, rollout.response_ids, rollout.truncated) == (PROMPT, RESPONSE, False)


def test_a_teachers_padding_row_joins_the_tail(tmp_path):
    tops = [triples([(3, -0.5), (12, -1.5)]), triples([(10, -0.125), (4, -3.0)])]
    assert teacher_of(read(tmp_path, sglang(output_top_logprobs=tops))[0]) == [{3: -0.5}, {4: -3}]


@pytest.mark.parametrize("prompt", [[1, 2], [8, 7, 6, 5, 1, 2]])
def test_the_prompts_end_is_taken_off_sglangs_output_ids(tmp_path, prompt):
    row = {"input_ids": prompt, "output_ids": [*prompt[-5:], 2, 3, 4], "meta_info": {"completion_tokens": 3}}
    assert read(tmp_path, row)[0].response_ids == [2, 3, 4]


def test_vllms_raw_top_logprobs_are_untempered(tmp_path):
    assert read(tmp_path, CHAT, temperature=0.5, vllm_logprobs="raw")[0].ref_top_temperature == 1


MASKED = {"output_token_sampling_mask": SETS}
FLAT_MASK = {"output_token_sampling_mask_flat": [3, 7, 5, 4], "output_token_sampling_mask_row_lengths": [3, 1]}
OVER_THE_SETS = {"token_logprobs": [-0.25, 0]}
KEPT = {
    "lists": {**IDS, "keep_ids": SETS, "logprobs": [-0.25, 0]},
    "padded": {**IDS, "keep_ids": [[3, 7, 5], [4, -1, -1]], "logprobs": [-0.25, 0]},
    "flat": {**IDS, "keep_ids": [3, 7, 5, 4], "keep_offsets": [0, 3, 4], "logprobs": [-0.25, 0]},
    "cells": {**IDS, "keep_ids": json.dumps(SETS), "logprobs": "[-0.25, 0]"},
    "vllm": vllm(OVER_THE_SETS, sampling_mask=SETS),
    "vllm-offline": vllm(OVER_THE_SETS, sampling_mask={"token_ids": SETS}),
    "sglang": sglang(**MASKED, output_token_sampling_logprobs=[-0.25, 0]),
    "sglang-support": sglang(**MASKED, output_token_sampling_logprobs=[[-0.25, -2, -3], [0]]),
    "sglang-flat": sglang(**FLAT_MASK, output_token_sampling_logprobs_flat=[-0.25, 0]),
    "sglang-base64-support": sglang(
        **{f"{name}_b64": b64("i", values) for name, values in FLAT_MASK.items()},
        output_token_sampling_logprobs_flat_b64=b64("f", [-0.25, -2, -3, 0]),
    ),
    "slimes-sglang": sglang(
        top_p_token_ids=b64("i", [3, 7, 5, 4]),
        top_p_token_offsets=b64("i", [0, 3, 4]),
        output_token_logprobs=triples([(3, -0.25), (4, 0)]),
    ),
    "slimes-sglang-kept": sglang(
        top_p_kept_token_ids=[3, 7, 5, 4],
        top_p_kept_token_offsets=[0, 3, 4],
        output_token_logprobs=triples([(3, -0.25), (4, 0)]),
    ),
}


@pytest.mark.parametrize("row", KEPT.values(), ids=KEPT)
def test_keep_sets_come_with_the_logprobs_over_them(tmp_path, row):
    (rollout,) = read(tmp_path, row, temperature=0.7)
    assert (sets_of(rollout), rollout.logprobs) == (SETS, [-0.25, 0])


def test_logprobs_over_the_whole_vocabulary_do_not_go_with_keep_sets(tmp_path):
    for rollout in read(tmp_path, sglang(**MASKED), KEPT["vllm"], vllm_logprobs="raw"):
        assert (sets_of(rollout), rollout.logprobs, bool(rollout.logprobs_fault)) == (SETS, None, True)


def test_slimes_sets_gain_the_sampled_token_and_a_tools_token_has_none(tmp_path):
    sample = {"tokens": [1, 3, 6, 4], "response_length": 3, "loss_mask": [1, 0, 1], "rollout_log_probs": [-1, 0, -2]}
    sample.update(
        rollout_top_p_token_ids=torch.tensor([3, 7, 8]), rollout_top_p_token_offsets=torch.tensor([0, 2, 2, 3])
    )
    torch.save({"samples": [sample]}, tmp_path / "0.pt")
    (rollout,) = read_rollouts(tmp_path / "0.pt")
    assert (sets_of(rollout), rollout.logprobs) == ([[3, 7], [], [8, 4]], [-1, 0, -2])


def test_padding_repeats_zeros_and_masked_tokens_of_a_teacher_are_left_out(tmp_path):
    row = {"prompt_ids": [1], "response_ids": [3, 4, 5], "loss_mask": [1, 0, 1], "keep_ids": [[3], [9], []]}
    row["ref_top_ids"] = [[3, 3, -1, 6, 7], None, ["5"]]
    row["ref_top_logprobs"] = [[-0.25, -0.25, None, -9999, -math.inf], None, ["-1.5"]]
    (rollout,) = read(tmp_path, row)
    assert (teacher_of(rollout), sets_of(rollout)) == ([{3: -0.25}, {}, {5: -1.5}], [[3], [], []])


def ours(ids, logprobs):
    return {**IDS, "ref_top_ids": [[3], ids], "ref_top_logprobs": [[-1], logprobs]}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (ours([10], [-1]), "holds 10 at response token 1, outside the model's vocabulary of 10"),
        (ours([4, 2000], [-1, -2]), "holds 2000 at response token 1, outside the model's vocabulary"),
        (sglang(completion_tokens=3), "has 2 ids, but completion_tokens is 3"),
        (sglang(completion_tokens=1, output_token_logprobs=None), "has 2 ids, but completion_tokens is 1"),
        (sglang(prompt_tokens=9), "has 2 of its prompt's ids, and prompt_tokens is 9"),
        (sglang(finish_reason=None), "a piece of a streamed response"),
        (sglang(finish_reason={"type": "abort"}), "finish_reason is abort"),
        (vllm(None, finish_reason="Abort"), "finish_reason is Abort"),
        (vllm(None, finish_reason="lenght"), "finish_reason is lenght"),
        (sglang(finish_reason={"kind": "length"}), "finish_reason is {"),
        ({**IDS, "truncated": "maybe"}, "truncated is 'maybe'"),
        (vllm(None, finish_reason=None), "a piece of a streamed response"),
        ({"prompt_token_ids": PROMPT, "choices": [{"delta": {}}]}, "a piece of a streamed response"),
        (vllm({"token_logprobs": [None, -1, -1, -1]}), "without echo"),
        (ours([10**400], [-1]), "no token id"),
        (ours([4.5], [-1]), "4.5 at response token 1, which is no token id"),
        (ours([True], [-1]), "True at response token 1, which is no token id"),
        (ours([4], [2.5]), "2.5 at response token 1, which is no logprob"),
        (ours([4], [math.nan]), "no logprob"),
        (ours([4, 5], [-1]), "differ in length at response token 1"),
        (ours([4, 4], [-1, -2]), "twice, with different logprobs"),
        (ours([4, 5], [-0.3, -0.3]), "at response token 1 sum to 1.48"),
        (ours([], []), "no top logprobs at response token 1"),
        (ours(4, -1), "needs a list at response token 1"),
        ({**IDS, "ref_top_ids": [[3], [4]]}, "ref_top_logprobs is missing"),
        ({**IDS, "keep_ids": [[3], [5]]}, "response token 1, the id 4, is outside its keep set"),
        ({**IDS, "keep_ids": [[3], [4, 10]]}, "outside the model's vocabulary"),
        ({**IDS, "keep_ids": [[3]]}, "keep_ids has length 1"),
        ({**IDS, "keep_ids": [3, 4], "keep_offsets": [0, 1, 3]}, "keep_offsets doesn't fit"),
        ({**IDS, "keep_ids": [3, 4], "keep_offsets": [0, 3, 2]}, "keep_offsets doesn't fit"),
        ({**IDS, "keep_ids": [3, 4], "keep_offsets": []}, "keep_offsets doesn't fit"),
        (vllm({"token_logprobs": [-1, -1], "top_logprobs": [{"3": -1}, {"4": -1}]}), "return_tokens_as_token_ids"),
        ({**CHAT, "prompt_logprobs": PROMPT_LOGPROBS[:2]}, "choose with --teacher-logprobs"),
        ({**IDS, "response_ids": [3, 5], "prompt_logprobs": PROMPT_LOGPROBS}, "aren't those of these 4 tokens"),
        ({**IDS, "response_ids": [3, 5], "meta_info": NESTED_SCORES}, "aren't those of these 4 tokens"),
        ({**SCORED["sglang"], "prompt_length": 5}, "prompt_length 5 doesn't fit"),
        ({**sglang(), "prompt_token_ids": None}, "return_prompt_token_ids"),
        (sglang(top_p_token_ids="?", top_p_token_offsets="?"), "in base64"),
        (sglang(**{**FLAT_MASK, "output_token_sampling_mask_row_lengths": [3, 2]}), "row_lengths doesn't fit"),
    ],
)
def test_a_bad_teacher_or_keep_set_names_its_line(tmp_path, row, message):
    with pytest.raises(ValueError, match=f"in.jsonl, line 2: .*{message}"):
        read(tmp_path, IDS if "response_ids" in row else CHAT, row)


def test_a_kind_of_top_logprobs_that_was_asked_for_must_be_there(tmp_path):
    for row in (CHAT, IDS):
        with pytest.raises(ValueError, match="line 1: --teacher-logprobs is prompt"):
            read(tmp_path, row, teacher="prompt")


@pytest.mark.parametrize("name", ["ours-with-vllms", "ours-with-sglangs", "slime"])
def test_for_a_sampled_rest_a_teacher_also_gives_each_tokens_logprob(tmp_path, name):
    (rollout,) = read(tmp_path, SCORED[name], samples_rest=True)
    assert (teacher_of(rollout), rollout.ref_logprobs) == (TEACHER, [-0.5, -3])


@pytest.mark.parametrize("ranks", [(1, 2, 2), (5, 2, 2), (2, 2, 7), (None, None, None)])
def test_for_a_sampled_rest_the_token_that_vllm_appended_is_removed(tmp_path, ranks):
    """k is 1. One position shows that: by having one entry, or by a rank past its entries."""
    scores = [None]
    for token, rank in zip([2, 3, 4], ranks, strict=True):
        is_best = rank == 1 or (rank is None and token == 2)
        best = {} if is_best else {"9": {"logprob": -1.0, "rank": rank and 1}}
        scores.append({str(token): {"logprob": -1.0, "rank": rank}, **best})  # a tie, as bf16 makes many
    (rollout,) = read(tmp_path, {**IDS, "prompt_logprobs": scores}, samples_rest=True)
    assert (teacher_of(rollout), rollout.ref_logprobs) == ([{9: -1}, {9: -1}], [-1, -1])


@pytest.mark.parametrize("row", [*GENERATED.values(), SCORED["vllm-chat"], SCORED["sglang"]])
def test_a_teachers_response_alone_has_no_samples_for_a_sampled_rest(tmp_path, row):
    with pytest.raises(ValueError, match="line 1: --kl-rest sampled needs the student's samples"):
        read(tmp_path, row, samples_rest=True)


def test_for_a_sampled_rest_vllms_lists_must_be_as_it_wrote_them(tmp_path):
    scores = [None, *({str(id_): {"logprob": -2.0} for id_ in ids} for ids in ([2], [3, 5, 6], [4]))]
    with pytest.raises(ValueError, match="line 1: prompt_logprobs has lists of many lengths"):
        read(tmp_path, {**IDS, "prompt_logprobs": scores}, samples_rest=True)
