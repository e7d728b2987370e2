import csv
import gzip
import io
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_kl.data import text
from megatron_kl.data.formats import ReadOptions, with_fields
from megatron_kl.data.prompts import read_prompts
from megatron_kl.data.rollouts import read_rollouts

ROW = {
    "prompt_ids": [1, 2],
    "response_ids": [3, 4, 5],
    "reward": 0.5,
    "group": 7,
    "logprobs": [-1.0, 0.0, -3.0],
    "loss_mask": [1, 0, 1],
}
MESSAGES = [{"role": "user", "content": "2 + 2?"}]
SAVED_AS = {
    "plain": str.encode,
    "bom": lambda s: s.encode("utf-8-sig"),
    "crlf": lambda s: s.replace("\n", "\r\n").encode(),
    "utf-16": lambda s: s.encode("utf-16"),
    "utf-16-be": lambda s: ("\n" * 200 + s).encode("utf-16-be"),
    "blank-lines": lambda s: f"\n \n{s}\n\n".encode(),
    "gzip": lambda s: gzip.compress(s.encode()),
}


def write(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def essence(path, **options):
    rollouts = read_rollouts(path, vocab_size=10, options=ReadOptions(**options))
    return [(r.prompt_ids, r.response_ids, r.loss_mask, r.logprobs, r.reward) for r in rollouts]


def prompts_in(path, **columns):
    return [(prompt.content, prompt.columns.get("answer")) for prompt in read_prompts(path, **columns)]


EXPECTED = [([1, 2], [3, 4, 5], [1, 0, 1], [-1.0, 0.0, -3.0], 0.5)]
sentences = st.text(
    st.characters(exclude_categories=["Cs"], exclude_characters="\r\x00\ufeff"), min_size=1, max_size=30
)


@pytest.mark.filterwarnings("ignore:.*header is on line")
@given(
    pairs=st.lists(st.tuples(sentences.filter(str.strip), sentences), min_size=1, max_size=4),
    container=st.sampled_from(["jsonl", "array", "indented", ",", ";", "\t"]),
    keys=st.sampled_from(
        [("prompt", "answer"), ("Prompt", "ANSWER"), ("input", "label"), ("Question", "Ground Truth")]
    ),
    saved_as=st.sampled_from(list(SAVED_AS)),
    title=st.booleans(),
)
def test_prompts_survive_any_container_and_any_way_of_saving(tmp_path_factory, pairs, container, keys, saved_as, title):
    rows, buffer = [dict(zip(keys, pair, strict=True)) for pair in pairs], io.StringIO()
    if len(container) == 1:
        buffer.write("Exported on Monday\n" * title)
        csv.writer(buffer, delimiter=container, quoting=csv.QUOTE_ALL, lineterminator="\n").writerows([keys, *pairs])
    elif container == "jsonl":
        buffer.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    else:
        json.dump(rows, buffer, ensure_ascii=False, indent=2 if container == "indented" else None)
    path = write(
        tmp_path_factory.mktemp("p"),
        "prompts.csv" if len(container) == 1 else "prompts",
        SAVED_AS[saved_as](buffer.getvalue()),
    )
    assert prompts_in(path) == pairs


@given(
    rows=st.lists(
        st.tuples(st.lists(st.integers(0, 9), min_size=1), st.lists(st.integers(0, 9)), st.floats(-9, 9)),
        min_size=1,
        max_size=4,
    ),
    spelling=st.sampled_from([lambda value: value, str, float]),
    saved_as=st.sampled_from(list(SAVED_AS)),
)
def test_rollouts_survive_numbers_as_strings_and_other_key_spellings(tmp_path_factory, rows, spelling, saved_as):
    lines = [
        {"Prompt_IDs": list(map(spelling, p)), "responseIds": list(map(spelling, r)), "REWARD": spelling(x)}
        for p, r, x in rows
    ]
    path = write(
        tmp_path_factory.mktemp("r"), "rollouts.jsonl", SAVED_AS[saved_as]("".join(json.dumps(x) + "\n" for x in lines))
    )
    assert essence(path) == [(p, r, [1] * len(r), None, x) for p, r, x in rows]


@given(position=st.integers(0, 200), junk=st.binary(max_size=4), cut=st.integers(0, 30), zipped=st.booleans())
def test_a_damaged_file_is_read_or_refused_with_its_name(tmp_path_factory, position, junk, cut, zipped):
    content = SAVED_AS["gzip" if zipped else "plain"](2 * (json.dumps(ROW) + "\n"))
    path = write(tmp_path_factory.mktemp("d"), "damaged.jsonl", content[:position] + junk + content[position + cut :])
    try:
        outcome = len(essence(path)) in (1, 2)
    except ValueError as error:
        outcome = "damaged.jsonl" in str(error)
    assert outcome


def test_prompt_shapes(tmp_path):
    assert prompts_in(write(tmp_path, "a.txt", "one, two\n\n[three]\n")) == [("one, two", None), ("[three]", None)]
    assert prompts_in(write(tmp_path, "b.json", '["one", "two"]')) == [("one", None), ("two", None)]
    assert prompts_in(write(tmp_path, "c.jsonl", json.dumps({"input": MESSAGES, "label": "4"}))) == [(MESSAGES, "4")]
    assert prompts_in(
        write(tmp_path, "d.csv", 'q,a\n"[{""role"": ""User"", ""content"": ""2 + 2?""}]",4'),
        prompt_column="Q",
        answer_column="a",
    ) == [(MESSAGES, "4")]
    (prompt,) = read_prompts(write(tmp_path, "e.jsonl", '{"prompt_ids": [4], "Level": 3}'))
    assert (prompt.ids, prompt.columns) == ([4], {"level": 3})


def test_prose_is_no_table_and_pandas_csv_is_read(tmp_path):
    lines = ["Question, please: what is 2+2?", "Hello, who are you?"]
    assert prompts_in(write(tmp_path, "a.txt", "\n".join(lines))) == [(line, None) for line in lines]
    assert prompts_in(write(tmp_path, "b.txt", "Prompt\tGround Truth\na, b\t1\n")) == [("a, b", "1")]
    assert prompts_in(write(tmp_path, "c.csv", f',prompt,answer\n0,"{MESSAGES}",\n')) == [(MESSAGES, None)]


def test_groups_and_blank_cells_in_a_table(tmp_path):
    rows = "".join(f"[1],[2],{group},\n" for group in ("1", "1.0", "1 ", "", "10"))
    path = write(tmp_path, "a.csv", f"prompt_ids,response_ids,group,loss_mask\n{rows}")
    assert [rollout.group for rollout in read_rollouts(path)] == ["1", "1", "1", None, "10"]


def test_sampler_logprobs_of_another_temperature_are_not_used(tmp_path):
    path = write(tmp_path, "a.jsonl", json.dumps({**ROW, "temperature": 0.5}))
    assert essence(path, temperature=0.5) == EXPECTED
    (rollout,) = read_rollouts(path)
    assert (rollout.logprobs, "made at temperature 0.5" in rollout.logprobs_fault) == (None, True)


def test_trls_ids_keep_their_mask(tmp_path):
    row = {"prompt_ids": [1], "completion_ids": [2, 3], "completion_mask": [1, 0]}
    sampled = {**row, "sampling_per_token_logps": [-1, -2], "old_per_token_logps": [-3, -4]}
    assert essence(write(tmp_path, "b.jsonl", json.dumps(sampled)))[0][3] == [-1, 0]
    assert essence(write(tmp_path, "a.jsonl", json.dumps(row))) == [([1], [2, 3], [1, 0], None, None)]


def test_scoring_twice_loses_no_field():
    assert with_fields(with_fields({"KL": 1}, {"kl": 2}), {"kl": 3}) == {"input_kl": 1, "input_input_kl": 2, "kl": 3}


def test_verls_parquet(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    row = {"prompt": MESSAGES, "data_source": "sums", "reward_model": {"style": "rule", "ground_truth": "4"}}
    parquet.write_table(pyarrow.Table.from_pylist([row] * 2), tmp_path / "train.parquet")
    assert prompts_in(tmp_path / "train.parquet") == [(MESSAGES, "4")] * 2
    with pytest.raises(ValueError, match="damaged Parquet"):
        prompts_in(write(tmp_path, "cut.parquet", (tmp_path / "train.parquet").read_bytes()[:-9]))


def test_slimes_dumps(tmp_path):
    sample = {
        "tokens": [1, 2, 3, 4, 5],
        "response_length": 3,
        "loss_mask": [1, 0, 1],
        "rollout_log_probs": [-1, -2, -3],
    }
    torch.save({"rollout_id": 0, "samples": [{**sample, "reward": {"acc": 0.5}, "group_index": 0}]}, tmp_path / "0.pt")
    assert essence(tmp_path / "0.pt", reward_key="acc") == EXPECTED
    with pytest.raises(ValueError, match=r"sample 1.*--reward-key"):
        essence(tmp_path / "0.pt")
    tensors = {
        "tokens": torch.arange(1, 6),
        "loss_masks": torch.tensor([1, 0, 1]),
        "rollout_log_probs": -torch.arange(1.0, 4),
    }
    torch.save(
        {"format_version": 2, "samples": [{**tensors, "response_lengths": 3, "rewards": 0.5}]}, tmp_path / "1.pt"
    )
    assert essence(tmp_path / "1.pt") == EXPECTED


def test_a_pickle_that_would_run_code_is_not_loaded(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"samples": [Touch()]}, tmp_path / "0.pt")
    with pytest.raises(ValueError, match="weights-only"):
        essence(tmp_path / "0.pt")
    assert not (tmp_path / "ran").exists()


def test_nemo_rls_log(tmp_path):
    row = {
        "token_ids": [[1, 2, 3, 4, 5, 0]],
        "token_loss_mask": [[0, 0, 1, 0, 1, 0]],
        "input_lengths": [5],
        "rewards": [0.5],
    }
    row.update(generation_logprobs=[[0, 0, -1, 0, -3, 0]], sample_loss_mask=[1.0])
    assert essence(write(tmp_path, "train_data_step1.jsonl", json.dumps(row))) == EXPECTED
    row.update(filtered_rewards=[0.5], rewards=[0.0])
    assert essence(write(tmp_path, "dynamic_sampling.jsonl", json.dumps(row))) == EXPECTED


def test_vllms_responses(tmp_path):
    chat = {
        "prompt_token_ids": [1, 2],
        "choices": [{"token_ids": [3], "logprobs": {"content": [{"token": "c", "logprob": -1}]}}] * 2,
    }
    completion = {"choices": [{"prompt_token_ids": [1], "token_ids": [4], "logprobs": {"token_logprobs": [None]}}]}
    path = write(tmp_path, "responses.jsonl", f"{json.dumps(chat)}\n{json.dumps(completion)}")
    assert essence(path) == [([1, 2], [3], [1], [-1], None)] * 2 + [([1], [4], [1], None, None)]
    first, second, third = read_rollouts(path)
    assert first.group == second.group != third.group
    assert "holds null" in third.logprobs_fault
    with pytest.raises(ValueError, match="--vllm-logprobs"):
        essence(path, temperature=0.7)
    assert [essence(path, temperature=0.7, vllm_logprobs=mode)[0][3] for mode in ("raw", "processed")] == [None, [-1]]


@pytest.mark.parametrize(
    "row", [{"input": "12", "output": "3", "score": 1}, {"prompt": "12", "completion": "3", "reward": 1}]
)
def test_text_dumps_only_on_request(tmp_path, row):
    path = write(tmp_path, "1.jsonl", json.dumps(row))
    with pytest.raises(ValueError, match="--retokenize"):
        essence(path)
    with pytest.warns(UserWarning, match="may differ"):
        assert essence(path, tokenize=lambda digits: list(map(int, digits))) == [([1, 2], [3], [1], None, 1)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"response_ids": [3, 4.5, 5]}, "4.5, which is no token id"),
        ({"response_ids": [3, True, 5]}, "True, which is no token id"),
        ({"response_ids": [3, 10, 5]}, "outside the model's vocabulary of 10"),
        ({"prompt_ids": []}, "prompt_ids is empty"),
        ({"response_ids": None}, "response_ids is missing"),
        ({"loss_mask": [1]}, "loss_mask has length 1"),
        ({"reward": "1,5"}, "reward must be a finite number"),
        ({"reward": float("nan")}, "reward must be a finite number"),
        ({"group": float("nan")}, "group must be a number or a string"),
        ({"Reward": 1}, "differ only in spelling"),
        ({"ref_logprobs": [-1, -1, -9999]}, "no logprob"),
    ],
)
def test_a_bad_rollout_names_its_line(tmp_path, change, message):
    with pytest.raises(ValueError, match=f"bad.jsonl, line 3: .*{message}"):
        essence(write(tmp_path, "bad.jsonl", f"{json.dumps(ROW)}\n\n{json.dumps({**ROW, **change})}\n"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "prompt\nfine\none, two\n", "line 3: 2 cell"),
        ("a.csv", 'prompt,answer\n"open,1\nnext,2\n', "line 2: invalid CSV"),
        ("a.csv", '"prompt"\na\n'.encode("utf-8-sig") * 2, "line 3: the header appears again"),
        ("a.csv", "text,answer\na,b\n", "no header"),
        ("a.csv", "text,type,answer\nWhy?,question,4\nGo.,order,5\n", "line 1: found no header.*--prompt-column"),
        ("a.csv", "text,type,\nWhy?,question,4\nGo.,order,5\n", "line 1: found no header"),
        ("a.csv", "text\nproblem\nGo.\n", "line 1: found no header"),
        ("a.jsonl", 'data: {"choices": []}\n', "line 1: this is a streamed response"),
        ("a.csv", "prompt\ncaf\xe9\n".encode("cp1252"), "a.csv is damaged, or isn't Unicode text .*0xe9"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "b"', "line 2: invalid JSON"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', "appears twice"),
        ("a.jsonl", '{"input": "a", "question": "b"}', "--prompt-column"),
        ("a.jsonl", '{"prompt": " "}', "empty"),
        ("a.jsonl", "\n", "no prompts"),
        ("a.jsonl", '{"prompt": "ab\\ud83d"}', "half of a surrogate pair"),
        ("a.csv", "prompt,\nhello, world\n", "line 2: 2 cell"),
        ("a.txt", "Question, please\nHello, you\n", "line 1: this could be a table's header"),
    ],
)
def test_an_ambiguous_prompt_file(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        prompts_in(write(tmp_path, name, content))


def test_the_limits(tmp_path):
    with pytest.raises(ValueError, match=r"deep.jsonl, line 1: maximum recursion depth"):
        prompts_in(write(tmp_path, "deep.jsonl", "[" * 10**6))
    assert prompts_in(write(tmp_path, "brackets.jsonl", json.dumps({"prompt": "[" * 500}))) == [("[" * 500, None)]
    with pytest.raises(ValueError, match="line 1: longer than the limit"):
        prompts_in(write(tmp_path, "long.txt.gz", gzip.compress(b"a" * (text.MAX_LINE + 1), 1)))
