"""Turning one record into a `Prompt`, for prompts.py and for the Python API.

Every API and data set stores its prompts differently:

    {"prompt": "Hi"}                                          text
    {"instruction": "Translate this.", "input": "Hallo"}      text in several fields
    {"messages": [{"role": "user", "content": "Hi"}]}         a chat (see chats.py)
    {"prompt_token_ids": [9906]}                              token ids

`choose_field` finds the field that holds the prompt, and `parse_record` converts its value.
docs/prompts.md lists the fields.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral

from paged_llama.base.errors import BadInput
from paged_llama.prompts import chats
from paged_llama.prompts.chats import Message, text_of
from paged_llama.prompts.fields import Fields, field_name, fields_of, is_empty, trim, wrong_value
from paged_llama.prompts.json_values import JSON_OPENING

# The fields that may hold the prompt, in three groups that are searched in this order. If a record
# fills several REQUEST_FIELDS, the first wins. Filling several of another group is an error.
REQUEST_FIELDS = ("prompt_token_ids", "messages", "conversations", "prompt")
DATA_SET_FIELDS = ("conversation", "turns", "instruction", "question", "problem", "query")
GENERIC_FIELDS = ("input", "inputs", "text")
PROMPT_FIELDS = (*REQUEST_FIELDS, *DATA_SET_FIELDS, *GENERIC_FIELDS)

LIST_FIELDS = ("prompt_token_ids", "messages", "conversations")  # always lists
TURN_FIELDS = ("conversation", "turns")  # usually lists of turns, but they may be plain text
LIMIT_FIELDS = ("max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens")
SYSTEM_FIELDS = ("system", "system_prompt")
APPENDED_FIELDS = ("input", "context")  # appended to an instruction or a question
# These fields often hold a part of the task too. Data sets disagree on how to join them to the
# prompt, so a record that has them is refused.
PASSAGE_FIELDS = ("body", "passage", "paragraph", "story", "article", "document")
CHOICE_FIELDS = ("choices", "options", "b", "option_b")  # MMLU has columns A, B, C and D


@dataclass(frozen=True)
class Prompt:
    """A chat to go through the chat template, or token ids to be used as they stand."""

    messages: tuple[Message, ...] = ()
    token_ids: tuple[int, ...] = ()
    max_tokens: int | None = None
    template_kwargs: Mapping[str, object] | None = None  # variables for the chat template


def parse_record(record: object, field: str | None = None) -> Prompt | None:
    """The prompt in a record, or None if the record is empty or has no turn from the user.

    `field` is the user's choice of the field that holds the prompt.
    """
    if is_empty(record):
        return None
    fields = request_fields(record)
    key = choose_field(fields, field)
    max_tokens = _token_limit(fields)
    value = fields[key]
    if is_empty(value):
        return None

    if not isinstance(value, list | tuple):
        if key in LIST_FIELDS or (key in TURN_FIELDS and JSON_OPENING.match(str(value))):
            raise wrong_value(f"{key} must be a list", value)
        # A field that the user chose is sent alone, without the record's input or context.
        text = text_of(value) if field else _whole_task(fields, key)
        messages = [_user_message(text)]
    elif key == "prompt_token_ids" or isinstance(value[0], Integral):
        token_ids = tuple(_integer(token, "a token id", minimum=0) for token in value)
        return Prompt(token_ids=token_ids, max_tokens=max_tokens)
    else:
        messages = _chat(key, value)

    if not messages or not trim(messages[-1]["content"]):
        return None
    if key != "conversations":  # ShareGPT's prompt is its first question and nothing else
        messages = _with_system_message(messages, fields)
    return Prompt(tuple(messages), max_tokens=max_tokens, template_kwargs=_template_kwargs(fields))


def request_fields(record: object) -> Fields:
    """A record's fields, including any that a batch API's file nests under "body" or "params"."""
    if isinstance(record, str):
        return {"prompt": record}
    if not isinstance(record, Mapping):
        raise wrong_value('a record must be a string or an object such as {"prompt": "Hi"}', record)
    fields = fields_of(record)
    return fields_of(fields.get("body", fields.get("params"))) | fields


def choose_field(fields: Fields, prompt_field: str | None) -> str:
    """The name of the field that holds the prompt. `prompt_field` is the user's choice, if any."""
    if prompt_field:
        if field_name(prompt_field) not in fields:
            raise _ask_for_field(f"no {prompt_field} under the fields {str(list(fields))[:300]}")
        return field_name(prompt_field)
    for group in (REQUEST_FIELDS, DATA_SET_FIELDS, GENERIC_FIELDS):
        if group is GENERIC_FIELDS:  # "text" may belong to a single turn of a chat
            _refuse_lone_turn(fields)
        present = [key for key in group if key in fields]
        filled = [key for key in present if not is_empty(fields[key])]
        if len(filled) > 1 and group is not REQUEST_FIELDS:
            raise _ask_for_field(f"{' or '.join(filled)} could be the prompt")
        if present:
            return filled[0] if filled else present[0]
    raise _ask_for_field(f"no prompt under the fields {str(list(fields))[:300]}")


def _ask_for_field(cause: str) -> BadInput:
    return BadInput(f"{cause}; choose one with --prompt-field", field="prompt_field")


def _refuse_lone_turn(fields: Fields) -> None:
    """Refuse a chat saved as one record per turn, whose answers would be sent as prompts."""
    for key in ("role", "from", "speaker"):
        role = chats.ROLES.get(field_name(str(fields.get(key))))
        if role in ("system", "assistant"):
            raise BadInput(
                f"this is the {role}'s turn of a chat, not a prompt; write the chat as one JSON "
                'record, {"messages": [...]}, or keep only the user\'s turns'
            )


def _chat(key: str, items: Sequence[object]) -> list[Message]:
    """The messages to send for a list, by the convention of the data sets that use this key."""
    if key in ("conversations", "conversation"):  # ShareGPT, LMSYS
        return chats.first_user_turn(items)
    if key == "messages" or chats.is_turn(items[0]):  # OpenAI
        return chats.up_to_last_user_turn(items)
    if key == "turns":  # MT-Bench has strings, and Arena-Hard has objects
        return [_user_message(text_of(fields_of(items[0]).get("content", items[0])))]
    return [_user_message(text_of(list(items)))]  # OpenAI's list of text parts


def _whole_task(fields: Fields, key: str) -> str:
    """The text under `key`, joined with the other fields that are known to be part of it."""
    task = "\n\n".join(part for part in _parts_of_task(fields, key) if trim(part))
    if trim(task):
        _refuse_incomplete_task(fields, key, task)
    return task


def _parts_of_task(fields: Fields, key: str) -> list[str]:
    """The texts to join, in order. The comments name the data sets that need each rule."""
    parts = [text_of(fields[key])]
    if key == "prompt":
        return parts
    if key == "question" and isinstance(fields.get("body"), str):  # SVAMP
        parts.insert(0, text_of(fields["body"]))
    for name in APPENDED_FIELDS:  # Alpaca, Dolly
        if name != key:
            parts.append(_appended_text(fields, name, key))
    instances = fields.get("instances")
    if isinstance(instances, list) and instances:  # Self-Instruct
        parts.append(text_of(fields_of(instances[0]).get("input", instances[0])))
    return parts


def _appended_text(fields: Fields, name: str, key: str) -> str:
    try:
        return text_of(fields.get(name))
    except BadInput:
        advice = f"make it text, or send {key} alone with --prompt-field {key}"
        raise BadInput(f"{name} belongs to the prompt, but is not text; {advice}") from None


def _refuse_incomplete_task(fields: Fields, key: str, task: str) -> None:
    """Refuse a record that has a passage or multiple-choice options which `task` leaves out."""
    passages = [*APPENDED_FIELDS, *PASSAGE_FIELDS]
    if key in ("question", "query"):
        passages.append("text")
    left_out = []
    for name in passages:
        passage = fields.get(name)
        if isinstance(passage, str) and text_of(passage).strip() not in task:
            left_out.append(name)
    if key != "prompt":  # in a saved API request, "options" are settings and "choices" are answers
        left_out += [name for name in CHOICE_FIELDS if not is_empty(fields.get(name))]
    if left_out:
        advice = f"join them in one field, or send {key} alone with --prompt-field {key}"
        raise BadInput(f"{left_out[0]} may be a part of the prompt beside {key}; {advice}")


def _user_message(text: str) -> Message:
    return {"role": "user", "content": text}


def _with_system_message(messages: list[Message], fields: Fields) -> list[Message]:
    if messages[0]["role"] == "system":
        return messages
    for key in SYSTEM_FIELDS:
        if fields.get(key):
            return [{"role": "system", "content": text_of(fields[key])}, *messages]
    return messages


def _token_limit(fields: Fields) -> int | None:
    for key in LIMIT_FIELDS:
        if fields.get(key) is not None:
            return _integer(fields[key], key, minimum=1)
    return None


def _template_kwargs(fields: Fields) -> dict[str, object] | None:
    """vLLM's `chat_template_kwargs`, plus Qwen's `enable_thinking` if that is a separate field."""
    given = fields.get("chat_template_kwargs")
    if not isinstance(given, Mapping | None):
        raise wrong_value("chat_template_kwargs must be an object", given)
    kwargs = dict(given or {})
    if fields.get("enable_thinking") is not None:
        kwargs.setdefault("enable_thinking", fields["enable_thinking"])
    # A template would take the text "false" for true.
    if not isinstance(kwargs.get("enable_thinking"), bool | None):
        raise wrong_value("enable_thinking must be true or false", kwargs["enable_thinking"])
    return kwargs or None


def _integer(value: object, what: str, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise wrong_value(f"{what} must be an integer of at least {minimum}", value)
    return int(value)
