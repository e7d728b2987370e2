"""Apply other trainers' masks. Each one is honoured or refused."""

import itertools
import re

from megatron_kl.data.records import Fields, Record, as_number, read_mask, with_fields

_PROMPT_MASKS = ("prompt_mask", "prompt_attention_mask")
_LOSS_MASKS = ("loss_mask", "loss_masks", "completion_mask", "response_mask", "action_mask", "tool_mask", "env_mask")
_ATTENTION_MASK = "attention_mask"
# These were read where the row was translated, which left it with the field that each is paired with.
_TRANSLATED = {"token_loss_mask": "token_ids", "sample_loss_mask": "token_ids", "sampling_mask": "keep_ids"}
_IGNORED_LABEL = -100


def unpadded_prompt(record: Record, ids: list[int]) -> list[int]:
    """Remove the padding of a prompt in a file of prompts, which may be one of rollouts."""
    if "prompt_ids" in record and "response_ids" in record:
        return applied(Record(record.where, {**record.fields, "prompt_ids": ids})).token_ids("prompt_ids")
    names = (*_PROMPT_MASKS, _ATTENTION_MASK)
    _refuse_others(record, names)
    return list(itertools.compress(ids, _product(record, names, len(ids), of="the prompt")))


def applied(record: Record) -> Record:
    """Return the rollout without its prompt's padding, and with every mask of its response in loss_mask.

    Applying that twice changes nothing, so `score` can write the row and `train` can read it.
    """
    _refuse_others(record, (*_PROMPT_MASKS, *_LOSS_MASKS, _ATTENTION_MASK))
    if not any(name in record for name in (*_PROMPT_MASKS, *_LOSS_MASKS[1:], _ATTENTION_MASK, "labels")):
        return record
    prompt = record.items("prompt_ids")
    response = record.items("response_ids")
    kept = _product(record, _PROMPT_MASKS, len(prompt), of="the prompt")
    scored = _product(record, _LOSS_MASKS, len(response), of="the response")
    attended = _product(record, (_ATTENTION_MASK,), len(prompt) + len(response), of="the prompt with its response")
    kept = list(map(min, kept, attended))
    if prompt and not any(kept):
        raise record.error("the prompt's mask hides all of it. If that only says that it has no loss, remove it.")
    attended = attended[len(prompt) :]
    if attended != sorted(attended, reverse=True):
        raise record.error(f"{_ATTENTION_MASK} hides a token inside the response, not only padding at its end")
    scored = list(map(min, scored, attended))

    fields: Fields = {"prompt_ids": list(itertools.compress(prompt, kept))}
    fields.update({name: [1] * sum(kept) for name in _PROMPT_MASKS if name in record})
    if _ATTENTION_MASK in record:
        fields[_ATTENTION_MASK] = [1] * sum(kept) + attended
    labels = record.decoded("labels")
    if isinstance(labels, list) and _IGNORED_LABEL in map(as_number, labels):
        scored = list(map(min, scored, _labelled(record, len(prompt), response)))
        fields["labels"] = labels[len(labels) - len(response) :]
    return Record(record.where, with_fields(record.raw, {**fields, "loss_mask": scored}))


def choice_masks(choice: Record) -> Fields:
    """Return the masks that were added to one choice of an engine's response."""
    return {name: choice.get(name) for name in _mask_names(choice) if name not in _TRANSLATED}


def _mask_names(record: Record) -> list[str]:
    return [name for name in record.fields if name.rpartition("_")[2] in ("mask", "masks") and name in record]


def _product(record: Record, names: tuple[str, ...], length: int, *, of: str) -> list[int]:
    masks = [read_mask(record, name, length, of=of) for name in names if name in record]
    return list(map(min, zip([1] * length, *masks, strict=True)))


def _labelled(record: Record, prompt_length: int, response: list[int]) -> list[int]:
    """transformers' labels are the tokens themselves, with -100 for those that have no loss."""
    labels = list(map(as_number, record.items("labels")))
    if len(labels) == prompt_length + len(response):
        labels = labels[prompt_length:]
    pairs = zip(labels, response, strict=False)
    if len(labels) != len(response) or any(label not in (_IGNORED_LABEL, as_number(token)) for label, token in pairs):
        raise record.error("labels masks tokens with -100, but doesn't line up with the response. Give a loss_mask.")
    return [int(label != _IGNORED_LABEL) for label in labels]


def _refuse_others(record: Record, known: tuple[str, ...]) -> None:
    for name in _mask_names(record):
        original = re.sub("^(input_)+", "", name)  # `with_fields` moves a replaced mask aside under such a name
        if original in known and original in record.fields:
            continue
        if name not in _TRANSLATED or _TRANSLATED[name] not in record:
            raise record.error(f"{name} looks like a mask, but isn't one of {', '.join(known)}: rename or remove it")
