"""A chat's turns, in OpenAI's spelling or in ShareGPT's, which data sets mix freely."""

import re
from collections.abc import Sequence

from paged_llama.prompts.fields import field_name, fields_of, wrong_value

Message = dict[str, str]  # "role" and "content", and perhaps "name"

ROLES = {
    "user": "user",
    "human": "user",
    "system": "system",
    "developer": "system",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bing": "assistant",
    "bard": "assistant",
    "model": "assistant",
}
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")  # JSON can spell one, and tokenizers reject it


def parse_messages(turns: object) -> tuple[Message, ...]:
    """Every turn of a chat, as a role, its text, and its speaker's name if it has one."""
    if not isinstance(turns, list | tuple) or not turns:
        raise wrong_value("messages must be a list of one turn or more", turns)
    return tuple(parse_turn(turn) for turn in turns)


def parse_turn(turn: object) -> Message:
    role = role_of(turn)
    if role not in ROLES:
        raise wrong_value("a role must be system, user or assistant", role)
    fields = fields_of(turn)
    message = {"role": role, "content": text_of(fields.get("content", fields.get("value")))}
    name = fields.get("name")
    if isinstance(name, str):
        message["name"] = name
    return message


def role_of(turn: object) -> str:
    """Who speaks: "user", "system", "assistant", or an unknown role as the turn spells it."""
    fields = fields_of(turn)
    role = fields.get("role", fields.get("from"))
    if not isinstance(role, str) or not ("content" in fields or "value" in fields):
        raise wrong_value('a turn must have "role" and "content", or "from" and "value"', turn)
    return ROLES.get(field_name(role), role)


def is_turn(value: object) -> bool:
    fields = fields_of(value)
    return "role" in fields or "from" in fields


def first_user_turn(turns: Sequence[object]) -> list[Message]:
    """The question that opened a logged conversation, which makes sense by itself."""
    for turn in turns:
        if role_of(turn) == "user":
            return [parse_turn(turn)]
    return []


def up_to_last_user_turn(turns: Sequence[object]) -> list[Message]:
    """A saved chat without its last answer, which is for our model to give."""
    kept = list(turns)
    while kept and role_of(kept[-1]) in ("assistant", "system"):
        kept.pop()
    return [parse_turn(turn) for turn in kept]


def text_of(content: object) -> str:
    """A turn's content as one string. OpenAI allows a list of parts in its place."""
    if content is None:
        return ""
    if isinstance(content, list):
        content = "\n".join(_text_of_part(part) for part in content)
    if not isinstance(content, str):
        raise wrong_value("a prompt must be text in double quotes", content)
    return _HALF_CHARACTER.sub("\ufffd", content)


def _text_of_part(part: object) -> str:
    text = fields_of(part).get("text")
    if not isinstance(text, str):
        raise wrong_value('a part must be text, as in {"type": "text", "text": "Hi"}', part)
    return text
