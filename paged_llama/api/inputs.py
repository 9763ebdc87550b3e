"""Parse the forms of prompt that `LLM` and `Engine` accept into a `Prompt` or a `Text`.

`Engine.prepare` calls `parse`, and model/workload.py then tokenizes the result. A malformed prompt
raises BadInput, and a key that is not used causes a warning.
"""

import warnings
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any, TypeVar

from paged_llama.base.errors import BadInput
from paged_llama.base.limits import check_whole
from paged_llama.model.workload import Text
from paged_llama.prompts import Prompt, parse_messages, parse_record

# Text to continue, token ids, {"prompt": text}, {"prompt_token_ids": ...} or {"messages": ...}.
Input = str | Iterable[int] | Mapping[str, object]
Fields = dict[str, Any]  # a prompt or a chat turn given as a dict, with unchecked values
Value = TypeVar("Value")

# The keys that can hold the prompt itself. If a dict has several, the first listed here is used.
_PROMPT_KEYS = ("prompt_token_ids", "messages", "conversations", "prompt")
# The keys of a turn that reach the chat template. The last two are ShareGPT's names.
_TURN_KEYS = ("role", "content", "name", "from", "value")


def to_builtin(value: object) -> object:
    """Convert arrays, tensors and other collections to lists or dicts, and scalars to Python's."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: to_builtin(item) for key, item in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        # Most items are token ids, and a recursive call for each id would be slow.
        return [item if type(item) is int else to_builtin(item) for item in value]
    return value


def list_prompts(prompts: object) -> list[Any]:
    """Turn one prompt or several into a list of prompts. A flat list of ids is one prompt."""
    prompts = to_builtin(prompts)
    if not isinstance(prompts, list):
        return [prompts]
    if prompts and all(isinstance(item, Integral) for item in prompts):
        return [prompts]
    return prompts


def list_conversations(messages: object) -> list[Any]:
    """Turn one conversation or several into a list of them. A conversation is a list of turns."""
    messages = to_builtin(messages)
    if isinstance(messages, list) and all(isinstance(item, list) for item in messages):
        return messages
    return [messages]


def parse(prompt: Input) -> tuple[Prompt | Text, str | None]:
    """Return the parsed prompt and its cache_salt, which only a dict can have."""
    given = to_builtin(prompt)
    if isinstance(given, str):
        return Text(given), None
    if isinstance(given, list):
        return _parse_dict({"prompt_token_ids": given})
    if isinstance(given, dict):
        return _parse_dict(given)
    raise BadInput(f"it must be a string, a list of ids or a dict, not {given!r:.40}")


def _parse_dict(given: Fields) -> tuple[Prompt | Text, str | None]:
    """Pop each field as it is used, and then warn about the fields that remain."""
    fields = {str(key).lower(): value for key, value in given.items()}
    if not fields.keys() & _PROMPT_KEYS:
        raise BadInput(f"it has none of the keys {', '.join(_PROMPT_KEYS)}")
    fields = {key: value for key, value in fields.items() if value not in (None, "", [])}

    cache_salt = _pop_typed(fields, "cache_salt", str)
    max_tokens = fields.pop("max_tokens", None)
    if max_tokens is not None:
        check_whole("max_tokens", max_tokens, 1)
    prompt = _pop_prompt(fields, max_tokens)
    _warn_of_unused(fields.keys())
    return prompt, cache_salt


def _pop_prompt(fields: Fields, max_tokens: int | None) -> Prompt | Text:
    keys = [key for key in _PROMPT_KEYS if key in fields]
    if not keys:
        raise BadInput("it is empty")
    key = keys[0]
    value = fields.pop(key)

    if key == "prompt" and isinstance(value, str):
        return Text(
            text=value,
            max_tokens=max_tokens,
            parse_special=bool(fields.pop("parse_special", False)),
            add_special_tokens=bool(fields.pop("add_special_tokens", True)),
        )
    if key == "messages":
        messages = parse_messages(value)
        _warn_of_unused(_unused_turn_keys(value))
        template_kwargs = _pop_typed(fields, "chat_template_kwargs", dict)
        return Prompt(messages=messages, max_tokens=max_tokens, template_kwargs=template_kwargs)

    # Token ids and ShareGPT conversations go through the parser for prompt files.
    prompt = parse_record({key: value, "max_tokens": max_tokens})
    if prompt is None:
        raise BadInput("it is empty, or has no turn from the user")
    return prompt


def _pop_typed(fields: Fields, key: str, kind: type[Value]) -> Value | None:
    """Remove and return an optional field, which must have the type `kind`."""
    value = fields.pop(key, None)
    if value is None or isinstance(value, kind):
        return value
    raise BadInput(f"{key} must be a {kind.__name__}, not {value!r:.40}", field=key)


def _unused_turn_keys(turns: list[Fields]) -> set[str]:
    filled = {key for turn in turns for key, value in turn.items() if value is not None}
    return {key for key in filled if key.lower() not in _TURN_KEYS}


def _warn_of_unused(keys: Iterable[str]) -> None:
    names = ", ".join(sorted(keys))
    if names:
        warnings.warn(f"a prompt's {names} is not used", stacklevel=2)
