"""Parsing the turns of a chat, for records.py and for the Python API's `messages`.

A *turn* is one message as a file spells it. Data sets mix two formats:

    OpenAI      {"role": "user", "content": "Hi"}
    ShareGPT    {"from": "human", "value": "Hi"}

Both are converted to a `Message` in OpenAI's format, which is what chat templates expect.
"""

import re
from collections.abc import Sequence

from paged_llama.prompts.fields import field_name, fields_of, wrong_value

Message = dict[str, str]  # "role" and "content", and perhaps "name"

# The names that data sets give to speakers, and the standard role for each name.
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
# Half of a UTF-16 pair. JSON allows a lone surrogate in a string, but tokenizers reject it.
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


def parse_messages(turns: object) -> tuple[Message, ...]:
    """Convert a whole chat. Raises BadInput if the chat is empty or a turn is malformed."""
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
    """The first question of a logged chat. Later questions depend on another model's answers."""
    for turn in turns:
        if role_of(turn) == "user":
            return [parse_turn(turn)]
    return []


def up_to_last_user_turn(turns: Sequence[object]) -> list[Message]:
    """A saved chat without its final answer, which our model is to generate."""
    kept = list(turns)
    while kept and role_of(kept[-1]) in ("assistant", "system"):
        kept.pop()
    return [parse_turn(turn) for turn in kept]


def text_of(content: object) -> str:
    """A turn's content as one string. OpenAI also allows a list of text parts."""
    if content is None:
        return ""
    if isinstance(content, list):
        content = "\n".join(_text_of_part(part) for part in content)
    if not isinstance(content, str):
        raise wrong_value("a prompt must be text in double quotes", content)
    return _LONE_SURROGATE.sub("\ufffd", content)


def _text_of_part(part: object) -> str:
    text = fields_of(part).get("text")
    if not isinstance(text, str):
        raise wrong_value('a part must be text, as in {"type": "text", "text": "Hi"}', part)
    return text
