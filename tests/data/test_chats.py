"""One conversation with tool calls, as each tool writes it."""

import json

import pytest

from megatron_kl.data import chats
from megatron_kl.data.records import Record

USER = {"role": "user", "content": "Weather?"}
FUNCTIONS = [{"name": "weather", "arguments": {"city": "Tromsø"}}, {"name": "clock", "arguments": {}}]
CALLS = [{"type": "function", "function": function} for function in FUNCTIONS]
AS_TEXT = [{**function, "arguments": json.dumps(function["arguments"])} for function in FUNCTIONS]
RESULT = {"role": "tool", "content": "Rain"}
SPELLINGS = {
    "transformers": [USER, {"role": "assistant", "tool_calls": CALLS}, RESULT],
    "openai": [
        {**USER, "tool_calls": []},
        {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": f} for f in AS_TEXT]},
        RESULT,
    ],
    "flat-text": [USER, {"role": "assistant", "content": "", "tool_calls": json.dumps(AS_TEXT)}, RESULT],
    "sharegpt": [
        {"from": "human", "value": "Weather?"},
        {"from": "function_call", "value": json.dumps(FUNCTIONS)},
        {"from": "observation", "value": "Rain"},
    ],
    "ms-swift": [
        USER,
        *({"role": "tool_call", "content": json.dumps(function)} for function in AS_TEXT),
        {"role": "tool_response", "content": "Rain"},
    ],
    "parts": [
        {"role": "user", "content": [{"type": "text", "value": "Wea"}, {"type": "text", "text": "ther?"}]},
        {"role": "assistant", "content": [], "tool_calls": CALLS},
        RESULT,
    ],
}


def read(turns, **columns):
    return chats.read_messages(Record("here", columns), turns)


@pytest.mark.parametrize("turns", SPELLINGS.values(), ids=SPELLINGS)
def test_every_spelling_gives_the_same_messages(turns):
    assert read(turns) == [USER, {"role": "assistant", "content": "", "tool_calls": CALLS}, RESULT]


def test_a_call_joins_the_text_before_it_and_keeps_its_id_and_weight():
    call = {"from": "function_call", "value": json.dumps({"id": "c1", **FUNCTIONS[0]}), "weight": 0}
    (message,) = read([{"from": "gpt", "value": "Wait."}, call])
    assert message == {"role": "assistant", "content": "Wait.", "weight": 0, "tool_calls": [{"id": "c1", **CALLS[0]}]}


def test_a_system_column_opens_the_chat_once():
    system = {"role": "system", "content": "Be brief."}
    assert read([USER], system="Be brief.") == read([system, USER], system_prompt="Be brief.") == [system, USER]
    with pytest.raises(ValueError, match="the column system and the chat's own system prompt differ"):
        read([system, USER], system="Be long.")


def test_bare_tools_are_wrapped():
    tools = [{"type": "function", "function": {"name": "clock"}}]
    for row in ({"tools": tools}, {"tools": '[{"name": "clock"}]'}, {"functions": [{"name": "clock"}]}):
        assert chats.template_arguments(Record("here", row)) == {"tools": tools}


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        ({"from": "narrator", "value": "a"}, "a turn is from 'narrator'"),
        ({"from": "function_call", "value": "clock()"}, "a tool call must be a JSON object"),
        ({"role": "assistant", "function_call": {"name": "a", "arguments": '{"b": '}}, "arguments must be a JSON"),
        ({"role": "user", "content": [{"type": "image_url", "value": "a.png"}]}, "a part of the type 'image_url'"),
        ({"role": "user", "content": 4}, "content must be text"),
    ],
)
def test_a_turn_that_cannot_be_read_is_refused_with_the_reason(turn, message):
    with pytest.raises(ValueError, match=f"here: .*{message}"):
        read([turn])
