"""The ids and masks of chats, held against those that TRL's training variants of real templates mark."""

import itertools
import json

import pytest
import tokenizers

from megatron_kl.app.conversations import Encoder
from megatron_kl.data.records import Record
from tests.support.chats import CALL, TOOLS, assistant, byte_tokenizer, trl_template, user
from tests.support.files import CONTAINERS, save

SYSTEM = {"role": "system", "content": "Be brief."}
RESULT = {"role": "tool", "name": "weather", "tool_call_id": CALL["id"], "content": "rain"}
TURNS = {"messages": [SYSTEM, user("Hé?"), assistant("Hé, a b."), user("And?"), assistant("No more")]}
CALLS = {"messages": [user("Oslo?"), assistant("", tool_calls=[CALL]), RESULT, assistant("Rain")], "tools": TOOLS}
IM_END = "<|im_end|>"


def encode(tokenizer, row, **keywords):
    return Encoder(tokenizer, **keywords).encode(Record("f, line 7", row))


def marked(tokenizer, row, **keywords):
    """Each sequence as text, with its scored parts in «»."""
    texts = []
    for each in encode(tokenizer, row, **keywords):
        runs = itertools.groupby(zip(each.ids, each.scored, strict=True), key=lambda pair: pair[1])
        parts = [(scored, tokenizer.decode([token for token, _ in run])) for scored, run in runs]
        texts.append("".join(f"«{text}»" if scored else text for scored, text in parts))
    return texts


def trls(name, end, row):
    """TRL's ids and mask, but for what it scores after a turn's end token, which no model generates."""
    tokenizer = byte_tokenizer(trl_template(f"{name}_training"), end=end)
    made = tokenizer.apply_chat_template(row["messages"], tools=row.get("tools"), return_assistant_tokens_mask=True)
    ids, mask = made["input_ids"], []
    for scored, run in itertools.groupby(zip(ids, made["assistant_masks"], strict=True), key=lambda pair: pair[1]):
        tokens = [token for token, _ in run]
        length = tokens.index(tokenizer.eos_token_id) + 1 if scored else 0
        assert not scored or tokenizer.decode(tokens[length:]) in ("", "\n", f"\n{end}")
        mask += [1] * length + [0] * (len(tokens) - length)
    length = len(mask) - mask[::-1].index(1)
    return ids[:length], mask[:length]


@pytest.fixture(scope="module")
def smol():
    return byte_tokenizer(trl_template("smollm2"), end=IM_END)


@pytest.mark.parametrize(
    ("name", "end", "rows"),
    [
        ("smollm2", IM_END, [TURNS]),
        ("qwen2", IM_END, [TURNS]),
        ("qwen2_5", IM_END, [TURNS, CALLS]),
        ("qwen3_instruct_2507", IM_END, [TURNS, CALLS]),
        ("qwen3_coder", IM_END, [TURNS, CALLS]),
        ("llama3", "<|eot_id|>", [TURNS]),
        ("llama3_1", "<|eot_id|>", [TURNS, CALLS]),
        ("gemma3", "<end_of_turn>", [TURNS]),
        ("phi3", "<|end|>", [TURNS]),
        ("phi4", IM_END, [TURNS]),
        ("mistral", "</s>", [{"messages": TURNS["messages"][1:]}]),
    ],
)
def test_ids_and_masks_are_trls(name, end, rows):
    for variant, row in itertools.product(("", "_training"), rows):
        (ours,) = encode(byte_tokenizer(trl_template(name + variant), end=end), row)
        assert (ours.ids, ours.scored) == trls(name, end, row)


def test_each_turn_follows_its_own_prompt_where_the_template_drops_earlier_thinking():
    qwen = byte_tokenizer(trl_template("qwen3"), end=IM_END)
    row = {"messages": [user("a"), assistant("<think>x</think>1"), user("c"), assistant("2", reasoning_content="y")]}
    start = f"<|im_start|>user\na{IM_END}\n<|im_start|>assistant\n"
    assert marked(qwen, row) == [
        f"{start}«<think>\nx\n</think>\n\n1{IM_END}»",
        f"{start}1{IM_END}\n<|im_start|>user\nc{IM_END}\n<|im_start|>assistant\n«<think>\ny\n</think>\n\n2{IM_END}»",
    ]
    for chat in (row, TURNS, CALLS):
        ours = [token for each in encode(qwen, chat) for token in itertools.compress(each.ids, each.scored)]
        assert ours == list(itertools.compress(*trls("qwen3", IM_END, chat)))
    for off in ({"chat_template_kwargs": {"enable_thinking": False}}, {"enable_thinking": False}):
        quiet = {"messages": [user("a"), assistant("1")], **off}
        assert marked(qwen, quiet) == [f"{start}<think>\n\n</think>\n\n«1{IM_END}»"]


def test_only_the_thinking_that_is_learnt_has_to_be_written():
    qwen = byte_tokenizer(trl_template("qwen3"), end=IM_END)
    last = assistant("2", reasoning_content="y")
    expected = marked(qwen, {"prompt": [user("a"), assistant("1"), user("c")], "completion": [last]})
    for earlier in (assistant("<think>x</think>1"), assistant("1", reasoning_content="x")):
        twice = {**last, "reasoning": "y"}  # as vLLM answers
        assert marked(qwen, {"prompt": [user("a"), earlier, user("c")], "completion": [twice]}) == expected


def test_a_row_that_passed_does_not_vouch_for_thinking_in_another_field(smol):
    encoder = Encoder(smol)
    encoder.encode(Record("f", {"messages": [user("a"), assistant("<think>x</think>1")]}))
    with pytest.raises(ValueError, match="leaves out the thinking"):
        encoder.encode(Record("f", {"messages": [user("a"), assistant("1", thinking="x")]}))


def test_a_header_that_swallows_the_answers_first_spaces_is_not_scored():
    phi = byte_tokenizer(trl_template("phi4_mini"), end="<|end|>")
    phi.add_tokens([tokenizers.AddedToken("<|assistant|>", rstrip=True, special=True)], special_tokens=True)
    phi.backend_tokenizer.post_processor = tokenizers.processors.ByteLevel(trim_offsets=False)  # as Phi's own
    assert marked(phi, {"messages": [user("a"), assistant("\n c")]}) == ["<|user|>a<|end|><|assistant|>«c<|end|>»"]


def test_every_way_to_score_only_the_last_turn(smol):
    (expected,) = marked(smol, TURNS)
    expected = expected.replace("«", "", 1).replace("»", "", 1)
    *before, first, question, last = TURNS["messages"]
    flags = [{"weight": 0}, {"train": False}, {"loss": False}, {"step_loss_mask": 0}]
    rows = [{"messages": [*before, {**first, **flag}, question, last, user("Bye")]} for flag in flags]
    rows += [{"prompt": [*before, first, question], "completion": answer} for answer in ([last], last["content"])]
    names = {"user": "human", "assistant": "gpt"}
    shared = [{"from": names[turn["role"]], "value": turn["content"]} for turn in TURNS["messages"][1:]]
    shared[1]["weight"] = 0.0
    rows.append({"system": SYSTEM["content"], "conversations": shared})
    for row in rows:
        assert marked(smol, row) == [expected], row


def test_a_turn_ends_at_the_templates_token_and_not_at_one_in_its_text(smol):
    base = byte_tokenizer(trl_template("smollm2"))  # as a base model, it stops at another token
    assert marked(base, TURNS) == marked(smol, TURNS)
    (text,) = marked(smol, {"messages": [user("?"), assistant(f"Write {IM_END} last")]})
    assert text.endswith(f"«Write {IM_END} last{IM_END}»")


def test_a_templates_own_marks_keep_a_header_out_that_its_prompt_lacks():
    turn = "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}{% else %}?{% endif %}"
    tokenizer = byte_tokenizer("{% for m in messages %}{{ m.role }}:" + turn + "</s>\n{% endfor %}")
    row = {"messages": [user(""), assistant("éa"), user(""), assistant(" c")]}
    assert marked(tokenizer, row) == ["user:?</s>\nassistant:«éa</s>»\nuser:?</s>\nassistant:« c</s>»"]


@pytest.mark.parametrize("around", ["<s> $A", "<s> $A </s>"])
def test_text_has_one_opening_and_one_end(around):
    tokenizer = byte_tokenizer(None, around=around)
    for prompt, completion in itertools.product(("a", "<s>a"), (" c ", " c </s>")):
        assert marked(tokenizer, {"prompt": prompt, "completion": completion}) == ["<s>a« c </s>»"]
    assert marked(tokenizer, {"prompt": "a ", "completion": "b"}) == ["<s>a« b</s>»"]  # one token spans both
    for data in ('[{"value": 3}]', '[{"from": "Oslo", "to": "Rome"}]'):  # which start as a serialized chat does
        assert marked(tokenizer, {"prompt": "a", "completion": data}) == [f"<s>a«{data}</s>»"]
    assert marked(tokenizer, {"prompt": "a ", "completion": "c"}) == ["<s>a «c</s>»"]


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_gives_the_same(tmp_path, container):
    tokenizer = byte_tokenizer(trl_template("qwen2_5"), end=IM_END)
    rows = [TURNS, CALLS, {"prompt": "1 +", "completion": " one"}]
    read = Encoder(tokenizer).read(save(tmp_path, rows, container))
    for row, (ours,) in zip(rows, read, strict=True):
        (expected,) = encode(tokenizer, row)
        assert (ours.ids, ours.scored) == (expected.ids, expected.scored)


def test_other_columns_can_be_named(smol):
    row = {"question": "2+2", "answer": "4"}
    named = marked(smol, row, prompt_column="question", completion_column="answer", as_chat=True)
    assert named == marked(smol, {"prompt": "2+2", "messages": [user("2+2"), assistant("4")]})
    assert named == marked(smol, {"prompt": "2+2", "completion": 4}, as_chat=True)
    both = {"prompt": "x", "completion": "y", "messages": [user("2+2"), assistant("4")]}
    assert named == marked(smol, both, prompt_column="messages")
    preferred = {"conversations": [user("2+2")], "chosen": {"from": "gpt", "value": "4"}}
    assert named == marked(smol, preferred, completion_column="chosen")
    alpaca = {"instruction": "Add", "input": "2+2", "output": "4"}
    columns = {"prompt_column": "instruction+input", "completion_column": "output"}
    assert marked(smol, alpaca, **columns) == [f"<s>Add\n\n2+2«4{IM_END}»"]
    for name, value in {"history": [["Hi", "Hello"]], "system": "Be brief."}.items():
        with pytest.raises(ValueError, match=f"{name} would be left out"):
            encode(smol, alpaca | {name: value}, **columns)
    assert marked(smol, alpaca | {"history": "[]", "system": ""}, **columns) == marked(smol, alpaca, **columns)
    with pytest.raises(ValueError, match="the field inputs is missing"):
        encode(smol, alpaca, **columns | {"prompt_column": "instruction+inputs"})


PAIR = [user("a"), assistant("b")]


@pytest.mark.parametrize(
    ("template", "row", "cause"),
    [
        ("smollm2", {"messages": [user("a")]}, "no assistant's turn"),
        ("smollm2", {"messages": [user("a"), assistant("b", weight=0)]}, "no assistant's turn"),
        ("smollm2", {"messages": [user("a"), assistant("b", weight=0.5)]}, "weight must be 0 or 1"),
        ("smollm2", {"messages": [user("a", train=True), assistant("b")]}, "only the assistant's turns"),
        ("smollm2", {"messages": [assistant("Hello"), *PAIR]}, "starts with the assistant's turn"),
        ("smollm2", {"messages": PAIR, "weight": 2}, "all rows count the same"),
        ("smollm2", {"messages": PAIR, "prompt": "Be brief."}, "both messages and prompt"),
        ("smollm2", {"messages": PAIR, "prompt": "a", "completion": "c"}, "choose with --prompt-column"),
        ("smollm2", {"prompt": "a", "completion": "b", "label": False}, "an answer to avoid"),
        ("smollm2", {"prompt": "a", "completion": "b", "context": "c"}, "both prompt and context"),
        ("smollm2", {"prompt": "a", "completion": ""}, "completion is missing or empty"),
        ("smollm2", {"prompt": "a", "completion": "\ud83d"}, "surrogate"),
        ("smollm2", {"prompt": PAIR, "completion": "c"}, "prompt ends with the assistant's turn"),
        ("smollm2", {"prompt": "a", "completion": PAIR}, "completion doesn't start with the assistant's turn"),
        ("smollm2", {"messages": [*PAIR, user("c")], "chosen": "d", "rejected": "e"}, "--answer-column chosen"),
        ("smollm2", {"messages": [user("a"), {"role": "asistant", "content": "b"}, *PAIR]}, "'asistant'"),
        ("smollm2", {"text": "a"}, "found neither messages nor a prompt"),
        ("smollm2", CALLS, "tools out"),
        ("smollm2", {"messages": CALLS["messages"]}, "leaves out tool call 1 of message 2"),
        ("smollm2", {"messages": [user("a"), assistant("b", reasoning_content="c")]}, "leaves out the reasoning"),
        ("phi3", {"messages": [user("a"), RESULT, assistant("b")]}, "leaves out the content of message 2"),
        ("deepseek_r1_distill", {"messages": [user("a"), assistant("<think>\nc</think>b")]}, "leaves out the thinking"),
        ("deepseek_r1_distill", {"messages": PAIR}, "can't be told apart"),
        ("glm4moe", {"messages": PAIR}, "no end token"),
        ("llama3_1_v2", {"messages": PAIR}, "no end token"),  # the next header follows, and <|eot_id|> is no stop here
        (None, {"messages": PAIR}, "need a chat template"),
    ],
)
def test_a_row_that_would_be_misread_is_refused_by_its_line(template, row, cause):
    with pytest.raises(ValueError, match=rf"^f, line 7: .*{cause}"):
        encode(byte_tokenizer(template and trl_template(template)), json.loads(json.dumps(row)))
