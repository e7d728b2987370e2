"""A prompt's tokens, held against transformers' apply_chat_template on the templates of real models."""

import functools
import importlib.util
import json
from pathlib import Path

import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_kl.app import cli
from megatron_kl.app.conversations import Encoder
from megatron_kl.app.model.folder import ModelFiles
from megatron_kl.app.options import TrainOptions
from megatron_kl.app.train.prompt_tokens import tokenized_prompts
from megatron_kl.app.train.rewards import Reward
from megatron_kl.app.train.rewards.thinking import decode_with_marks
from tests.support.files import CONTAINERS, save

USER = {"role": "user", "content": "Weather?"}
ASSISTANT = {"role": "assistant", "content": "It is"}


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "description": "d", "parameters": parameters}}


def called(name, **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return [USER, {"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "ok"}]


def model_with(template, *, around="<s> $A"):
    """Its tokenizer has a token for each byte, and puts special ones `around` a text."""
    if (trl := importlib.util.find_spec("trl")) is None:
        pytest.skip("the chat templates come with trl")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.add_special_tokens(["<s>", "</s>", "<|im_start|>"])
    core.post_processor = tokenizers.processors.TemplateProcessing(around, special_tokens=[("<s>", 256), ("</s>", 257)])
    model = ModelFiles("builtin")
    model.tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    model.tokenizer.chat_template = (Path(trl.origin).parent / "chat_templates" / f"{template}.jinja").read_text()
    return model


@pytest.fixture(scope="module")
def qwen():
    return model_with("qwen3")


def tokens(model, path, **options):
    options = TrainOptions(prompts=str(path), max_prompt_tokens=10_000, **options)
    return [ids for _, ids in tokenized_prompts(options, model, 259)]


def templated(model, messages, **arguments):
    arguments.setdefault("add_generation_prompt", True)
    return model.tokenizer.apply_chat_template(messages, return_dict=False, **arguments)


@pytest.mark.parametrize("template", ["qwen3", "llama3_1"])
def test_tools_and_their_calls_give_the_same_tokens_in_every_container(tmp_path, template):
    model = model_with(template)
    rows = [
        {"messages": called("weather", city="Oslo"), "tools": [tool("weather", city={"type": "string"})]},
        {"messages": called("clock", zone=1), "tools": [tool("clock", zone={"type": "integer", "minimum": 0})]},
        {"messages": [USER], "tools": None},
    ]
    expected = [templated(model, row["messages"], tools=row["tools"]) for row in rows]
    as_text = [{**row, "tools": json.dumps(row["tools"])} for row in rows]
    for container in CONTAINERS:
        assert tokens(model, save(tmp_path, rows, container)) == expected, container
        assert tokens(model, save(tmp_path, as_text, container)) == expected, container


def test_a_role_that_the_template_passes_over_is_refused(tmp_path, qwen):
    messages = [{"role": "human", "content": "Where?"}, USER]
    assert templated(qwen, messages) == templated(qwen, [USER])
    path = save(tmp_path, [{"messages": messages}])
    with pytest.raises(ValueError, match="line 1: the chat template leaves out a message whose role is 'human'"):
        tokens(qwen, path)
    llama = model_with("llama3_1")
    assert tokens(llama, path) == [templated(llama, messages)]


@pytest.mark.parametrize("template", ["qwen2_5", "llama3_1"])
def test_arguments_that_are_json_text_are_written_once(tmp_path, template):
    model = model_with(template)
    as_text = called("weather", city="Oslo")
    as_text[1]["tool_calls"][0]["function"]["arguments"] = '{"city": "Oslo"}'
    assert tokens(model, save(tmp_path, [{"messages": as_text}])) == [templated(model, called("weather", city="Oslo"))]


def test_a_template_that_wants_arguments_as_text_gets_text(tmp_path):
    model = model_with("deepseekv3_v2")
    model.tokenizer.add_special_tokens({"eos_token": "<\uff5cend\u2581of\u2581sentence\uff5c>"})
    as_text = called("weather", city="Oslo")
    as_text[1]["tool_calls"][0]["function"]["arguments"] = '{"city": "Oslo"}'
    path = save(tmp_path, [{"messages": as_text}, {"messages": called("weather", city="Oslo")}])
    options = TrainOptions(prompts=str(path), max_prompt_tokens=10_000)
    assert [ids for _, ids in tokenized_prompts(options, model, 260)] == [templated(model, as_text)] * 2
    scored = [row[0].ids for row in Encoder(model.tokenizer).read(path)]
    assert scored == [templated(model, as_text[:2], add_generation_prompt=False)] * 2


def test_a_call_that_the_template_passes_over_is_refused(tmp_path):
    with pytest.raises(ValueError, match="line 1: the chat template leaves out a tool call"):
        tokens(model_with("smollm2"), save(tmp_path, [{"messages": called("weather")}]))


def test_unreadable_answers_are_counted_and_can_be_skipped(tmp_path, qwen):
    rows = [{"prompt": "a", "answer": answer} for answer in ("1", None, {"result": 2}, "3")]
    options = {"prompts": str(save(tmp_path, rows)), "max_prompt_tokens": 9}
    with pytest.raises(ValueError, match=r"line 2: .* 2 of the 4 prompts .* --bad-answers skip"):
        tokenized_prompts(TrainOptions(**options), qwen, 259, reward=Reward("exact"))
    with pytest.warns(UserWarning, match="2 of the 4 prompts have no readable answer, and were skipped"):
        kept = tokenized_prompts(TrainOptions(**options, bad_answers="skip"), qwen, 259, reward=Reward("exact"))
    assert [prompt.columns["answer"] for prompt, _ in kept] == ["1", "3"]


def test_marks_of_thinking_survive_as_special_tokens():
    tokenizer = model_with("qwen3").tokenizer
    tokenizer.add_special_tokens({"additional_special_tokens": ["[THINK]", "[/THINK]"]})
    ids = tokenizer.encode("[THINK]2[/THINK]4</s>", add_special_tokens=False)
    plain = functools.partial(tokenizer.decode, skip_special_tokens=True)
    assert (plain(ids), decode_with_marks(tokenizer, ids, plain)) == ("2 4", "[THINK]2[/THINK]4")


def test_a_null_that_a_tool_really_has_stays(tmp_path, qwen):
    tools = [tool("clock", zone={"type": "string", "default": None})]
    expected = [templated(qwen, [USER], tools=tools)]
    assert tokens(qwen, save(tmp_path, [{"messages": [USER], "tools": tools}])) == expected
    assert tokens(qwen, save(tmp_path, [{"messages": [USER], "tools": json.dumps(tools)}], "parquet")) == expected


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_rows_template_variables_come_before_the_flags(tmp_path, qwen, container):
    thinking, direct = (templated(qwen, [USER], enable_thinking=value) for value in (True, False))
    assert thinking != direct
    rows = [{"prompt": USER["content"], "chat_template_kwargs": {"enable_thinking": value}} for value in (True, False)]
    path = save(tmp_path, [*rows, {"prompt": USER["content"]}], container)
    assert tokens(qwen, path, chat=True) == [thinking, direct, thinking]
    assert tokens(qwen, path, chat=True, chat_template_kwargs='{"enable_thinking": false}') == [
        thinking,
        direct,
        direct,
    ]


def test_template_variables_in_a_config_file_and_a_flag_that_is_no_object(tmp_path):
    (tmp_path / "c.yaml").write_text("chat_template_kwargs:\n  enable_thinking: false\n")
    words = ["train", "--model", "m", "--prompts", "p", "--reward", "f1", "--output", "o"]
    _, options = cli.parse([*words, "--config", str(tmp_path / "c.yaml")])
    assert options.template_arguments() == {"enable_thinking": False}
    with pytest.raises(ValueError, match="--chat-template-kwargs must be a JSON object"):
        cli.parse([*words, "--chat-template-kwargs", "enable_thinking=false"])


def test_template_variables_that_do_nothing_are_named(tmp_path, qwen):
    path = save(tmp_path, [{"prompt": "hi", "chat_template_kwargs": {"enable_thinkin": False}}])
    with pytest.warns(UserWarning, match="never mentions enable_thinkin"):
        tokens(qwen, path, chat=True, chat_template_kwargs=None)
    with pytest.warns(UserWarning, match="on text without --chat"):
        tokens(qwen, path)


def test_tools_that_the_template_would_leave_out_are_refused(tmp_path):
    model = model_with("qwen3")
    model.tokenizer.chat_template = "{{ messages[0].content }}"
    with pytest.raises(ValueError, match=r"line 1: .* would leave this prompt's tools out"):
        tokens(model, save(tmp_path, [{"messages": [USER], "tools": [tool("add")]}]))


def test_an_assistants_last_turn_is_dropped_or_continued(tmp_path, qwen):
    path = save(tmp_path, [{"messages": [USER, ASSISTANT]}])
    assert tokens(qwen, path) == [templated(qwen, [USER])]
    continued = templated(qwen, [USER, ASSISTANT], add_generation_prompt=False, continue_final_message=True)
    assert tokens(qwen, path, assistant_turn="continue") == [continued]


@pytest.mark.parametrize("around", ["$A", "<s> $A", "<s> $A </s>"])
def test_no_special_token_comes_twice(tmp_path, around):
    model = model_with("llama3_1", around=around)
    rendered = model.tokenizer.apply_chat_template([USER], add_generation_prompt=True, tokenize=False)
    texts = ["hi", model.tokenizer.decode([256]) + "hi", "<s>hi</s>", rendered]
    plain, opened, closed, chat = tokens(model, save(tmp_path, [{"prompt": text} for text in texts]))
    hi = model.tokenizer.encode("hi", add_special_tokens=False)
    ending = [257] * around.endswith("</s>")
    assert plain == model.tokenizer.encode("hi")
    assert (opened, closed) == ([256, *hi, *ending], [256, *hi, 257])
    assert chat == templated(model, [USER]) + ending


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "<|im_start|>user\nhi"}, "--chat would add again"),
        ({"prompt": "hi", "tools": "[{"}, "tools must be a list of objects"),
        ({"prompt": "hi", "chat_template_kwargs": "no"}, "chat_template_kwargs must be an object"),
        ({"prompt": "hi", "chat_template_kwargs": {"tokenize": False}}, "sets tokenize"),
    ],
)
def test_what_the_template_cannot_take_is_refused_with_its_line(tmp_path, qwen, row, message):
    with pytest.raises(ValueError, match=f"line 2: .*{message}"):
        tokens(qwen, save(tmp_path, [{"prompt": "fine"}, row]), chat=True)


SPELLINGS = {
    "openai": lambda role, text: {"role": role, "content": text},
    "parts": lambda role, text: {"role": role, "content": [{"type": "text", "text": text}]},
    "sharegpt": lambda role, text: {"from": {"user": "human", "assistant": "gpt"}[role], "value": text},
}


@settings(max_examples=40)
@given(
    chats=st.lists(st.lists(st.text("ab \"'\n{é你", max_size=6), min_size=1, max_size=4), min_size=1, max_size=3),
    spelling=st.sampled_from(list(SPELLINGS)),
    container=st.sampled_from(CONTAINERS),
)
def test_a_chat_has_the_templates_tokens_however_it_is_saved(tmp_path_factory, qwen, chats, spelling, container):
    turns = [[(("user", "assistant")[index % 2], text) for index, text in enumerate(chat)] for chat in chats]
    rows = [{"messages": [SPELLINGS[spelling](*turn) for turn in chat]} for chat in turns]
    asked = [chat if len(chat) % 2 else chat[:-1] for chat in turns]
    expected = [templated(qwen, [SPELLINGS["openai"](*turn) for turn in chat]) for chat in asked]
    assert tokens(qwen, save(tmp_path_factory.mktemp("c"), rows, container)) == expected
