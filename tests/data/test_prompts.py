"""Columns and conversations, in rows that are shaped like those of public data sets."""

import math
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_kl.data.prompts import read_prompts
from tests.support.files import CONTAINERS, save

SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "2 + 2?"}
ASSISTANT = {"role": "assistant", "content": "4"}
RULE = {"style": "rule", "ground_truth": "4"}
PARTS = [{"type": "text", "text": "2 + "}, {"type": "text", "text": "2?"}]
TURNS = [{"from": "human", "value": "2 + 2?"}, {"from": "gpt", "value": "4"}]
BATCH = {"custom_id": "1", "method": "POST", "url": "/v1/chat/completions"}
# The row, its prompt and its answer.
DATA_SETS = {
    "gsm8k": ({"question": "q", "answer": "2 + 2\n#### 4"}, "q", "2 + 2\n#### 4"),
    "math-500": ({"problem": "q", "solution": r"So \boxed{4}.", "answer": "4"}, "q", "4"),
    "math": ({"problem": "q", "solution": r"So \boxed{4}."}, "q", r"So \boxed{4}."),
    "olympiadbench": ({"question": "q", "solution": ["Try 5 first"], "final_answer": ["7"]}, "q", ["7"]),
    "dapo": ({"prompt": [USER], "reward_model": RULE, "extra_info": {"index": "a"}}, [USER], "4"),
    "verl": ({"prompt": [USER], "answer": "2 + 2\n#### 4", "reward_model": RULE}, [USER], "4"),
    "verl-commas": ({"prompt": "q", "answer": "#### 1,048", "reward_model": {"ground_truth": "1048"}}, "q", "1048"),
    "deepmath": ({"question": "q", "final_answer": "4", "topic": "Mathematics -> Algebra -> Rings"}, "q", "4"),
    "openhermes": ({"conversations": TURNS, "custom_instruction": False}, [USER], None),
    "equal-columns": ({"question": "q", "problem": "q", "answer": "7", "label": 7.0}, "q", "7"),
    "alpaca": ({"instruction": "Sort these.", "input": "3 1 2", "output": "1 2 3"}, "Sort these.\n\n3 1 2", None),
    "alpaca-text": ({"instruction": "Sort.", "input": "3 1", "text": "Do: Sort.\nOn: 3 1\n1 3"}, "Sort.\n\n3 1", None),
    "numina": ({"problem": "2 + 2?", "messages": [USER, ASSISTANT], "source": "amc aime"}, [USER], None),
    "humaneval": ({"prompt": "q", "canonical_solution": "a b c d e", "test": "a b c d e"}, "q", None),
    "alpaca-no-input": ({"instruction": "Say hi.", "input": "", "output": "hi"}, "Say hi.", None),
    "dolly": ({"instruction": "Who?", "context": "It was Ann.", "response": "Ann"}, "Who?\n\nIt was Ann.", None),
    "ultrachat": ({"prompt": "2 + 2?", "prompt_id": "a", "messages": [USER, ASSISTANT]}, "2 + 2?", None),
    "sft": ({"messages": [USER, ASSISTANT, USER, ASSISTANT, ASSISTANT]}, [USER, ASSISTANT, USER], None),
    "sharegpt": ({"conversations": TURNS}, [USER], None),
    "sharegpt-system": ({"conversations": TURNS, "system": "Be brief."}, [SYSTEM, USER], None),
    "text-parts": ({"messages": [{"role": "user", "content": PARTS}]}, [USER], None),
    "batch-chat": ({**BATCH, "body": {"model": "m", "messages": [USER]}, "answer": "4"}, [USER], "4"),
    "batch-completions": ({**BATCH, "body": {"model": "m", "prompt": "q"}}, "q", None),
    "batch-prefill": (
        {**BATCH, "body": {"messages": [USER, ASSISTANT], "continue_final_message": True}},
        [USER, ASSISTANT],
        None,
    ),
}


def read(tmp_path, *rows, container="jsonl", **options):
    return [
        (p.ids or p.content, p.columns.get("answer")) for p in read_prompts(save(tmp_path, rows, container), **options)
    ]


@pytest.mark.parametrize(("row", "prompt", "answer"), DATA_SETS.values(), ids=DATA_SETS)
def test_a_data_sets_row_in_every_container(tmp_path, row, prompt, answer):
    for container in CONTAINERS:
        held = str(answer) if container == "csv" and isinstance(answer, list) else answer
        assert read(tmp_path, row, container=container) == [(prompt, held)], container


def test_a_cell_keeps_its_leading_spaces_unless_the_header_is_spaced_too(tmp_path):
    for container in CONTAINERS:
        assert read(tmp_path, {"answer": "4", "prompt": "    return"}, container=container) == [("    return", "4")]
    (tmp_path / "typed.csv").write_text('answer, prompt\n4, "a, b"\n5,  c\n')
    assert [prompt.content for prompt in read_prompts(tmp_path / "typed.csv")] == ["a, b", "c"]


def test_the_nan_of_pandas_is_a_missing_value(tmp_path):
    rows = [{"instruction": "a", "input": math.nan, "answer": math.nan, "label": math.nan}]
    rows.append({"instruction": "b", "input": "c", "answer": "1", "label": 1})
    assert read(tmp_path, *rows) == [("a", None), ("b\n\nc", "1")]


def test_answers_that_spell_lists_stay_text(tmp_path):
    rows = [{"prompt": "a", "answer": "['7']"}, {"prompt": "b", "answer": "[0, 1)"}]
    assert read(tmp_path, *rows, container="csv") == [("a", "['7']"), ("b", "[0, 1)")]


STORY = "Ann has three apples and eats one."
LEFT_OUT = {
    "messages": {"prompt": "Be brief.", "messages": [SYSTEM, USER]},
    "prompt_ids": {"prompt": "q", "prompt_ids": [1, 2]},
    "body": {"Body": "3 apples.", "Question": "How many?", "Type": "Subtraction"},
    "choices": {"question": "Which?", "choices": ["3", "4"]},
    "option_a": {"question": "Which?", "Option A": 3},
    "system": {"question": "q", "system": "Be brief."},
    "history": {"instruction": "q", "input": "r", "history": [["Hi", "Ho"]]},
    "instruction": {"instruction": "q", "question": "r"},
    "chat": {"prompt": "Be brief.", "chat": [SYSTEM, {"role": "user", "content": "Hi"}]},
    "question_text": {"prompt": "Be brief.", "question_text": "2+2"},
    "source": {"instruction": "Translate.", "source": "Good morning."},
    "data": {"question": "How many?", "data": {"story": STORY}},
    "images": {"messages": [USER], "images": ["a.png"]},
    "tools": {"prompt": "q", "tools": [{"name": "add"}]},
    "scenario": {"question": "How many?", "scenario": STORY},
}


@pytest.mark.parametrize(("name", "row"), LEFT_OUT.items(), ids=LEFT_OUT)
def test_no_part_of_a_prompt_is_left_out_in_silence(tmp_path, name, row):
    for container in CONTAINERS:
        with pytest.raises(ValueError, match=f" and {name} could be the prompt, or a part of it.*--prompt-column"):
            read(tmp_path, row, container=container)


def test_one_prompt_for_all_rows_is_asked_about(tmp_path):
    rows = [{"id": index, "prompt": "Translate.", "word": word} for index, word in enumerate(["cat", "dog"])]
    with pytest.raises(ValueError, match=r"both prompt and word could be .* --prompt-column prompt\+word"):
        read(tmp_path, *rows)


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"question": "q", "choices": ["x", "y"], "answer": 1}, "q\n\n0. x\n1. y"),
        ({"question": "q", "options": ["x", "y"], "answer": "B"}, "q\n\nA. x\nB. y"),
        ({"question": "q", "choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answerKey": "2"}, "q\n\n1. x\n2. y"),
        ({"question": "q", "A": "x", "B": "y", "answer": "B"}, "q\n\nA. x\n\nB. y"),
        ({"article": "a", "question": "q", "options": ["x"], "answer": "A"}, "a\n\nq\n\nA. x"),
        ({"Body": "b", "Question": "q", "Equation": "( 7.0 - 2.0 )", "Answer": 5}, "b\n\nq"),
    ],
    ids=["mmlu", "mmlu-pro", "arc", "c-eval", "race", "svamp"],
)
def test_the_flag_that_the_question_names_gives_the_whole_prompt(tmp_path, row, prompt):
    for container in CONTAINERS:
        with pytest.raises(ValueError, match="could be the prompt") as asked:
            read(tmp_path, row, container=container)
        named = re.search(r"--prompt-column ([\w+]+)", str(asked.value))[1]
        ((found, answer),) = read(tmp_path, row, container=container, prompt_column=named)
        assert (found, str(answer)) == (prompt, str([*row.values()][-1]))


def test_the_ways_to_say_what_a_column_is(tmp_path):
    assert read(tmp_path, LEFT_OUT["body"], prompt_column="Body+Question") == [("3 apples.\n\nHow many?", None)]
    assert read(tmp_path, LEFT_OUT["messages"], prompt_column="messages") == [([SYSTEM, USER], None)]
    assert read(tmp_path, LEFT_OUT["scenario"], reward_columns={"scenario"}) == [("How many?", None)]
    assert read(tmp_path, {"question": "2 + 2?", "system": "Be brief."}, chat=True) == [([SYSTEM, USER], None)]
    with pytest.raises(ValueError, match="the field bdy is missing"):
        read(tmp_path, LEFT_OUT["body"], prompt_column="bdy+question")


@pytest.mark.parametrize(
    "columns",
    [
        {"label": "algebra", "solution": "4"},
        {"label": "algebra", "solution": "Add them."},
        {"label": "algebra", "target": "4"},
        {"label": "algebra", "gold_answer": "4"},
        {"answer": "5", "correct_answer": "4"},
        {"answer": "B", "solution": "Paris"},
        {"answer": "B", "solution": 4},
        {"reward_model": RULE, "answer": "14"},
    ],
)
def test_a_column_that_could_also_be_the_answer_is_asked_about(tmp_path, columns):
    with pytest.raises(ValueError, match=r"could be the answer.*--answer-column"):
        read(tmp_path, {"problem": "2+2", **columns})
    assert read(tmp_path, {"problem": "2+2", **columns}, needs_answer=False) == [("2+2", columns.get("answer"))]


def test_columns_are_chosen_for_the_whole_file(tmp_path):
    alpaca = [{"instruction": "a", "input": ""}, {"instruction": "b", "input": "c"}, {"instruction": "d"}]
    assert read(tmp_path, *alpaca) == [("a", None), ("b\n\nc", None), ("d", None)]
    proof = {"question": "prove it", "solution": "Long.", "final_answer": None}
    assert read(tmp_path, proof, {**proof, "final_answer": "7"}) == [("prove it", None), ("prove it", "7")]
    worked = [{"problem": "a", "solution": "So 4.", "answer": "4"}, {"problem": "b", "solution": "5", "answer": "5 km"}]
    assert read(tmp_path, *worked) == [("a", "4"), ("b", "5 km")]
    with pytest.raises(ValueError, match="line 2: the field prompt is missing"):
        read(tmp_path, {"prompt": "a b", "question": "b"}, {"question": "c"})


def test_answers_that_differ_are_asked_about_when_one_is_needed(tmp_path):
    rows = [{"prompt": "a", "answer": "1", "label": "1"}, {"prompt": "b", "answer": "2", "label": "B"}]
    with pytest.raises(ValueError, match=r"line 2: both answer and label .* '2' and 'B'. Choose with --answer-column"):
        read(tmp_path, *rows)
    assert read(tmp_path, *rows, answer_column="Label") == [("a", "1"), ("b", "B")]
    assert read(tmp_path, *rows, needs_answer=False) == [("a", "1"), ("b", "2")]


def test_a_named_column_may_be_nested_and_is_taken_alone(tmp_path):
    row = {"instruction": "a", "input": "b", "extra_info": {"answer": "c"}, "chosen": [USER, ASSISTANT]}
    assert read(tmp_path, row, prompt_column="instruction", answer_column="extra_info.answer") == [("a", "c")]
    assert read(tmp_path, row, prompt_column="chosen") == [([USER], None)]
    with pytest.raises(ValueError, match=r"the field extra_info.label is missing"):
        read(tmp_path, row, answer_column="extra_info.label")


def test_the_choices_are_announced_once(tmp_path, caplog):
    row = {"messages": [USER, ASSISTANT], "solution": "Add.", "final_answer": "4"}
    read(tmp_path, row, row, container="parquet")
    (message,) = caplog.messages
    assert "read as Parquet, and holds 2 prompt(s)." in message
    assert "The prompt is messages, and the answer is final_answer." in message
    assert "last turn is dropped from 2" in message
    assert read(tmp_path, row, continue_assistant=True) == [([USER, ASSISTANT], "4")]


@pytest.mark.parametrize("mask", ["prompt_mask", "attention_mask"])
def test_a_prompts_padding_is_removed(tmp_path, mask):
    assert read(tmp_path, {"prompt_ids": [0, 0, 5, 9], mask: [0, 0, 1, 1]}) == [([5, 9], None)]
    assert read(tmp_path, {"input_ids": [5, 0], mask: [1, 0]}, prompt_column="input_ids") == [([5], None)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"chosen": "Human: hi\n\nAssistant: ho", "rejected": "Human: hi"}, "found no prompt among chosen, rejected"),
        ({"question": "a", "problem": "b"}, "both question and problem .* --prompt-column"),
        ({"messages": [SYSTEM, ASSISTANT]}, "nothing is asked"),
        ({"messages": [{"role": "user", "content": [*PARTS, {"type": "image_url"}]}]}, "a part of the type"),
        ({"messages": '[{"role": "user"'}, "neither JSON nor a Python list"),
        ({"prompt_ids": [1, 2], "padding_mask": [1, 0]}, "padding_mask looks like a mask"),
        ({"prompt_ids": [1, 2], "prompt_mask": [1]}, "prompt_mask has length 1, but the prompt has 2"),
    ],
)
def test_a_row_that_is_unclear_is_refused(tmp_path, row, message):
    with pytest.raises(ValueError, match=f"line 1: .*{message}"):
        read(tmp_path, row)


words = st.text("ab \"',;\n{[é你", min_size=1, max_size=8).filter(str.strip)


@given(rows=st.lists(st.tuples(words, st.none() | st.just("") | words), min_size=1, max_size=4), data=st.data())
def test_neither_container_nor_order_changes_an_instructions_prompt(tmp_path_factory, rows, data):
    rows = data.draw(st.permutations(rows))
    saved = [{"input": detail, "instruction": instruction} for instruction, detail in rows]
    found = read(tmp_path_factory.mktemp("p"), *saved, container=data.draw(st.sampled_from(CONTAINERS)))
    assert found == [("\n\n".join(filter(None, row)), None) for row in rows]
