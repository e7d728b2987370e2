"""Read a row as a chat, or as a prompt and its completion, and say which turns are scored."""

from typing import Any, NamedTuple

from megatron_kl.data import chats
from megatron_kl.data.chats import Messages
from megatron_kl.data.columns import check_whole, joined
from megatron_kl.data.records import Record, as_bit, as_number, is_blank, normal_key, texts

_CHAT_COLUMNS = ("messages", "conversations", "conversation")
COLUMNS = (*_CHAT_COLUMNS, "prompt", "completion")
_ANSWER_COLUMNS = ("chosen", "response", "output", "answer", "target")
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "environment")
# With these, OpenAI, Axolotl, ms-swift, LLaMA-Factory and slime say whether a turn is scored.
_TURN_FLAGS = ("weight", "train", "training", "loss", "loss_scale", "loss_weight", "step_loss_mask")
_ROW_WEIGHTS = ("weight", "sample_weight", "loss_scale")
_MEDIA_COLUMNS = ("image", "images", "audio", "audios", "video", "videos")


class Chat(NamedTuple):
    """`scored` has a flag for each message."""

    messages: Messages
    scored: list[bool]


class Completion(NamedTuple):
    prompt: str
    completion: str


def is_conversation(record: Record) -> bool:
    """Return whether the row has a chat, or a prompt and a completion, under their usual names."""
    return any(name in record for name in _CHAT_COLUMNS) or ("prompt" in record and "completion" in record)


def read_row(
    record: Record, *, prompt_column: str | None = None, completion_column: str | None = None, as_chat: bool = False
) -> Chat | Completion:
    """With `as_chat`, two texts are a user's and an assistant's message. A `prompt_column` alone names a chat."""
    _check_is_example(record)
    completion_name = completion_column or "completion"
    has_completion = completion_column is not None or not is_blank(record.get(completion_name))
    named = [prompt_column] if prompt_column else [name for name in _CHAT_COLUMNS if not is_blank(record.get(name))]
    if len(named) > 1 or (named and not prompt_column and has_completion and "prompt" in record):
        both = f"{named[0]} and {named[1] if len(named) > 1 else 'prompt'}"
        raise record.error(f"both {both} could hold the conversation: choose with --prompt-column")
    if not named and "prompt" not in record.fields:
        raise record.error(
            f"found neither messages nor a prompt and a completion among {', '.join(map(str, record.raw))}. Name the "
            "columns, as in Alpaca's --prompt-column instruction+input --answer-column output. --chat puts them "
            "through the chat template."
        )
    name = named[0] if named else "prompt"
    prompt = _cell(record, name)
    row: Chat | Completion
    chat = _chat(record, prompt) if named and isinstance(prompt, list) and not completion_column else None
    is_answered = chat is not None and chat.messages[-1]["role"] == "assistant"
    if chat is not None and (not has_completion or (prompt_column and is_answered)):
        row = chat
        if not is_answered and (answers := [each for each in _ANSWER_COLUMNS if not is_blank(record.get(each))]):
            raise record.error(f"{name} ends unanswered: pass --answer-column {answers[0]}, or remove that column")
    else:
        row = _pair(record, prompt, _cell(record, completion_name), as_chat=as_chat)
    _check_has_context(record, row.messages if isinstance(row, Chat) else row.prompt)
    if not prompt_column:
        used = [normal_key(completion_name), "tools", "functions"]
        check_whole(record, row.messages if isinstance(row, Chat) else list(row), chosen=[name], used=used)
    if isinstance(row, Chat) and not any(row.scored):
        raise record.error("the row has no assistant's turn to score: remove it")
    return row


def _cell(record: Record, name: str) -> str | list[Any]:
    first, *others = names = name.split("+")
    if others and (unknown := [each for each in names if normal_key(each).partition(".")[0] not in record.fields]):
        record.need(unknown[0])
    value = joined(record, names) if others else record.find(first)
    if is_blank(value) or value == []:
        raise record.error(
            f"{name} is missing or empty. The row has {', '.join(map(str, record.raw))}, and --prompt-column and "
            "--answer-column name other columns."
        )
    if chats.is_serialized(value):
        items = Record(record.where, {name: value}).items(name)
        turn = Record(record.where, items[0])
        if "role" in turn or ("from" in turn and "value" in turn):  # other JSON is text to be learnt
            return items
    if isinstance(value, dict):  # one message
        return [value]
    if type(value) is int:
        return str(value)
    if not isinstance(value, str | list):
        raise record.error(f"{name} must be text or a list of messages, got {value!r:.60}")
    return value


def _pair(record: Record, prompt: str | list[Any], completion: str | list[Any], *, as_chat: bool) -> Chat | Completion:
    if isinstance(prompt, str) and isinstance(completion, str) and not as_chat:
        return Completion(prompt, completion)
    asked = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    answered = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
    before = chats.read_messages(record, asked)
    if before[-1]["role"] == "assistant":
        raise record.error("the prompt ends with the assistant's turn: move that text into the completion")
    messages, scored = _chat(record, [*asked, *answered])
    if messages[len(before)]["role"] in ("user", "system"):
        raise record.error(
            "the completion doesn't start with the assistant's turn. If it is the whole chat, name it with "
            "--prompt-column alone."
        )
    return Chat(messages, [False] * len(before) + scored[len(before) :])


def _chat(record: Record, items: list[Any]) -> Chat:
    messages = chats.read_messages(record, items)
    return Chat(messages, [_is_scored(Record(record.where, message)) for message in messages])


def _is_scored(turn: Record) -> bool:
    role = turn.get("role")
    if "train_detail" in turn:
        raise turn.error("train_detail scores a part of a turn, and only whole turns are scored: remove it")
    bits = {name: as_bit(turn.get(name)) for name in _TURN_FLAGS if name in turn}
    for name, bit in bits.items():
        if bit is None:
            raise turn.error(f"a turn's {name} must be 0 or 1, got {turn.get(name)!r:.60}")
        if bit and role != "assistant":
            raise turn.error(f"a {role}'s turn has {name} 1, but only the assistant's turns are scored")
    if role not in _ROLES and not bits:  # many templates write any role, and a misspelt assistant wouldn't be scored
        raise turn.error(f"the role {role!r:.40} isn't one of {', '.join(_ROLES)}: rename it, or give it weight 0")
    return role == "assistant" and all(bits.values())


def _check_has_context(record: Record, prompt: Messages | str) -> None:
    """Alpaca's rows have these beside the columns that a user names, and their answers depend on them."""
    whole = " ".join(texts(prompt))
    if any(first not in whole for first in texts(record.decoded("history"))[:1]):
        raise record.error("the row's history would be left out: put its turns into messages, or remove the column")
    for name in chats.SYSTEM_COLUMNS:
        if isinstance(prompt, str) and any(text not in whole for text in texts(record.get(name))):
            raise record.error(f"the row's {name} would be left out: pass --chat, or join it with + in --prompt-column")


def _check_is_example(record: Record) -> None:
    """Refuse the fields with which other trainers make a row mean something else than an example to follow."""
    for name in _ROW_WEIGHTS:
        if not is_blank(record.get(name)) and as_number(record.get(name)) != 1:
            raise record.error(f"{name} is {record.get(name)!r:.40}, but all rows count the same: remove the column")
    for name in ("label", "kto_tag"):
        if str(record.get(name)).strip().lower() == "false":
            raise record.error(f"{name} is false, which marks an answer to avoid: remove the row, or the column")
    for name in _MEDIA_COLUMNS:
        if record.get(name):
            raise record.error(f"the row has {name}, and only text is read")
