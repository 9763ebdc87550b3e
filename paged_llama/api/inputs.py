"""What the Python API takes as a prompt. Nothing in one is dropped or reinterpreted in silence."""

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
Fields = dict[str, Any]  # a prompt that came as a dict. Its values are not checked yet.
Value = TypeVar("Value")

# The keys that can hold the prompt itself. If a dict has several, the first in this list counts.
_PROMPT_KEYS = ("prompt_token_ids", "messages", "conversations", "prompt")
# The keys of a turn that reach the chat template. The last two are ShareGPT's names.
_TURN_KEYS = ("role", "content", "name", "from", "value")


def to_builtin(value: object) -> object:
    """Arrays, tensors and other collections as lists, and NumPy's numbers as Python's."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: to_builtin(item) for key, item in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        # Most items are token ids, and a call for each of those would be slow.
        return [item if type(item) is int else to_builtin(item) for item in value]
    return value


def list_prompts(prompts: object) -> list[Any]:
    """A call's prompts, whether it gave one or several. A bare list of ids is one prompt."""
    prompts = to_builtin(prompts)
    if not isinstance(prompts, list):
        return [prompts]
    if prompts and all(isinstance(item, Integral) for item in prompts):
        return [prompts]
    return prompts


def list_conversations(messages: object) -> list[Any]:
    """A call's conversations, whether it gave one or several. Each is a list of turns."""
    messages = to_builtin(messages)
    if isinstance(messages, list) and all(isinstance(item, list) for item in messages):
        return messages
    return [messages]


def parse(prompt: Input) -> tuple[Prompt | Text, str | None]:
    """The prompt, and its cache_salt."""
    given = to_builtin(prompt)
    if isinstance(given, str):
        return Text(given), None
    if isinstance(given, list):
        return _parse_dict({"prompt_token_ids": given})
    if isinstance(given, dict):
        return _parse_dict(given)
    raise BadInput(f"it must be a string, a list of ids or a dict, not {given!r:.40}")


def _parse_dict(given: Fields) -> tuple[Prompt | Text, str | None]:
    """Each field is removed as it is used, so that those left over can be warned of."""
    fields = {str(key).lower(): value for key, value in given.items()}
    if not fields.keys() & _PROMPT_KEYS:
        raise BadInput(f"it has none of the keys {', '.join(_PROMPT_KEYS)}")
    fields = {key: value for key, value in fields.items() if value not in (None, "", [])}

    cache_salt = _pop(fields, "cache_salt", str)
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
        template_kwargs = _pop(fields, "chat_template_kwargs", dict)
        return Prompt(messages=messages, max_tokens=max_tokens, template_kwargs=template_kwargs)

    # Token ids and ShareGPT's conversations are read as they are in a prompt file.
    prompt = parse_record({key: value, "max_tokens": max_tokens})
    if prompt is None:
        raise BadInput("it is empty, or has no turn from the user")
    return prompt


def _pop(fields: Fields, key: str, kind: type[Value]) -> Value | None:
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
