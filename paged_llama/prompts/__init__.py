"""Prompt files: which field of a record holds the prompt, and what its shape means."""

import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import dropwhile, islice
from numbers import Integral
from typing import Any

from paged_llama.base.errors import BadInput
from paged_llama.base.terminal import note
from paged_llama.prompts.records import field_name, open_records, trim, whole_number

# The first group that a record has holds its prompt. In a request, the most exact form wins.
_REQUEST = ("prompt_token_ids", "messages", "conversations", "prompt")
_DATA_SET = ("conversation", "turns", "instruction", "question", "problem", "query")
_GROUPS = (_REQUEST, _DATA_SET, ("input", "inputs", "text"))
_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens")
_UNUSED = {"temperature", "top_p", "top_k", "n", "stop", "tools", "choices", "options"}
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
}


@dataclass(frozen=True)
class Prompt:
    """A chat to go through the chat template, or token ids to be used as they stand."""

    messages: tuple[dict[str, str], ...] = ()
    token_ids: tuple[int, ...] = ()
    max_tokens: int | None = None
    template_kwargs: dict[str, Any] | None = None


def read_prompts(
    path: str, count: int, field: str | None = None, quiet: bool = False
) -> list[Prompt]:
    """The first `count` usable records. Unless `quiet`, a note says when there are more."""
    names = [field_name(field)] if field else [key for group in _GROUPS for key in group]
    prompts: list[Prompt] = []
    usable, skipped, unused = 0, 0, set[str]()
    with open_records(path, names, table=bool(field)) as (name, records, small, delimiter):
        for number, (line, record) in enumerate(records, 1):
            try:
                prompt = parse_record(_cells(record, delimiter) if delimiter else record, field)
            except BadInput as error:
                raise BadInput(f"{name}, line {line}, record {number}: {error}") from None
            if prompt is None:
                skipped += 1
            elif (usable := usable + 1) <= count:
                prompts.append(prompt)
                unused |= _UNUSED & _request(record).keys()
            if usable > count and not small:
                break
    if count > 0 and not prompts:
        cause = "every record is empty or has no human turn" if skipped else "it is empty"
        raise BadInput(f"{name} has no prompts: {cause}; add one, or name another file")
    if skipped:
        note(f"{name}: skipped {skipped:,} record{'s' * (skipped > 1)} with no text or human turn")
    if unused:
        note(f"{name}: these fields have no effect here: {', '.join(sorted(unused))}")
    if usable > count and not quiet:
        total = f"its {usable:,} prompts" if small else "its prompts"
        note(f"{name}: using the first {count:,} of {total}; ask for more requests to use more")
    return prompts


def parse_record(record: object, field: str | None = None) -> Prompt | None:
    """The prompt in one record, or None if the record is empty or has no human turn."""
    if isinstance(record, str) and not field:
        return Prompt(({"role": "user", "content": _text(record)},)) if trim(record) else None
    if _empty(record):
        return None
    fields = _request(record)
    key = _choose(fields, field)
    limits = (_integer(fields[k], k, least=1) for k in _LIMITS if fields.get(k) is not None)
    value, max_tokens = fields[key], next(limits, None)
    if _empty(value):
        return None
    item = value[0] if isinstance(value, list | tuple) else None
    if item is None and key in ("prompt_token_ids", "messages", "conversations"):
        raise _wrong(f"{key} must be a list", value)
    if key == "prompt_token_ids" or isinstance(item, Integral):
        token_ids = tuple(_integer(token, "a token id", least=0) for token in value)
        return Prompt(token_ids=token_ids, max_tokens=max_tokens)
    if key in ("conversations", "conversation") and item:  # a log: its first question stands alone
        turns = list(islice((turn for turn in value if _turn(turn)[0] == "user"), 1))
    elif key == "messages" or _fields(item).keys() & {"role", "from"}:
        turns = list(dropwhile(lambda t: _turn(t)[0] in ("assistant", "system"), value[::-1]))[::-1]
    else:
        extras = [] if field or key == "prompt" else [k for k in ("input", "context") if k != key]
        text = _fields(item).get("content", item) if key == "turns" and item else value
        texts = map(_text, [text, *map(fields.get, extras)])
        turns = [{"role": "user", "content": "\n\n".join(filter(trim, texts))}]
    system = fields.get("system") or fields.get("system_prompt")
    if turns and system and key != "conversations" and _turn(turns[0])[0] != "system":
        turns.insert(0, {"role": "system", "content": system})
    messages = parse_messages(turns) if turns else ()
    return Prompt(messages, (), max_tokens) if turns and trim(messages[-1]["content"]) else None


def parse_messages(turns: object) -> tuple[dict[str, str], ...]:
    """Every turn of a chat, as a role, its text, and its speaker's name if it has one."""
    if not isinstance(turns, list | tuple) or not turns:
        raise _wrong("messages must be a list of one turn or more", turns)
    if unknown := [role for role, _ in map(_turn, turns) if role not in _ROLES]:
        raise _wrong("a role must be system, user or assistant", unknown[0])
    plain = [{"role": role, "content": _text(content)} for role, content in map(_turn, turns)]
    names = [{"name": t["name"]} if isinstance(t.get("name"), str) else {} for t in turns]
    return tuple(message | name for message, name in zip(plain, names, strict=True))


def _choose(fields: dict[str, Any], field: str | None) -> str:
    cause = f"no {field or 'prompt'} under the fields {str(list(fields))[:300]}"
    for group in [(field_name(field),)] if field else _GROUPS:
        if present := [key for key in group if key in fields]:
            # A table has every column in every row, the unused ones empty.
            filled = [key for key in present if not _empty(fields[key])] or present[:1]
            if len(filled) == 1 or group is _REQUEST:
                return filled[0]
            cause = f"{' or '.join(filled)} could be the prompt"
            break
    raise BadInput(f"{cause}; choose one with --prompt-field")


def _request(record: object) -> dict[str, Any]:
    """A record's fields, with those of the request that a batch file wraps."""
    if not isinstance(record, str | Mapping):
        raise _wrong('a record must be a string or an object such as {"prompt": "Hi"}', record)
    fields = {"prompt": record} if isinstance(record, str) else _fields(record)
    return _fields(fields.get("body", fields.get("params"))) | fields


def _cells(row: dict[str, str], delimiter: str) -> dict[str, object]:
    """A table holds only text, so its token limits have to be made numbers."""
    limits = {key: whole_number(row.get(key, "").strip(), delimiter) for key in _LIMITS}
    return {key: limits.get(key) or trim(cell) or None for key, cell in row.items()}


def _turn(turn: object) -> tuple[str, object]:
    """Role and content. Data sets mix ShareGPT's names for the two with OpenAI's."""
    fields = _fields(turn)
    role = fields.get("role", fields.get("from"))
    if not isinstance(role, str) or not fields.keys() & {"content", "value"}:
        raise _wrong('a turn must have "role" and "content", or "from" and "value"', turn)
    return _ROLES.get(field_name(role), role), fields.get("content", fields.get("value"))


def _text(content: object) -> str:
    if isinstance(content, list):
        if bad := [part for part in content if not isinstance(_fields(part).get("text"), str)]:
            raise _wrong('a part must be text, as in {"type": "text", "text": "Hi"}', bad[0])
        content = "\n".join(_fields(part)["text"] for part in content)
    if not isinstance(content, str | None):
        raise _wrong("a prompt must be text in double quotes", content)
    # JSON can spell half of an emoji, which no tokenizer accepts.
    return re.sub("[\ud800-\udfff]", "\ufffd", str(content or ""))


def _fields(value: object) -> dict[str, Any]:
    """An object's fields under their plain names, with NumPy arrays as lists."""
    items = value.items() if isinstance(value, Mapping) else ()
    return {field_name(str(k)): v.tolist() if hasattr(v, "tolist") else v for k, v in items}


def _empty(value: object) -> bool:
    return value is None or (isinstance(value, str | list | tuple | dict) and not value)


def _integer(value: Any, what: str, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise _wrong(f"{what} must be an integer of at least {least}", value)
    return int(value)


def _wrong(rule: str, value: object) -> BadInput:
    return BadInput(f"{rule}, not {reprlib.repr(value)}")
