"""From one record to a prompt: which field holds it, and what the field's shape means."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral

from paged_llama.base.errors import BadInput
from paged_llama.prompts import chats
from paged_llama.prompts.chats import Message, text_of
from paged_llama.prompts.fields import Fields, field_name, fields_of, is_empty, trim, wrong_value
from paged_llama.prompts.json_values import JSON_OPENING

# The prompt is under the first of these three ranks of fields that a record has.
REQUEST_FIELDS = ("prompt_token_ids", "messages", "conversations", "prompt")  # most exact first
DATA_SET_FIELDS = ("conversation", "turns", "instruction", "question", "problem", "query")
GENERIC_FIELDS = ("input", "inputs", "text")
PROMPT_FIELDS = (*REQUEST_FIELDS, *DATA_SET_FIELDS, *GENERIC_FIELDS)

LIST_FIELDS = ("prompt_token_ids", "messages", "conversations")
TURN_FIELDS = ("conversation", "turns")  # usually lists too, but they may be plain text
LIMIT_FIELDS = ("max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens")
SYSTEM_FIELDS = ("system", "system_prompt")
APPENDED_FIELDS = ("input", "context")  # what an instruction or a question is about
# These often hold a part of the task too, but data sets do not agree on how to join it.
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
    """The prompt in a record, or None if it is empty or has no turn from the user.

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
        messages = [_user(text_of(value) if field else _whole_task(fields, key))]
    elif key == "prompt_token_ids" or isinstance(value[0], Integral):
        token_ids = tuple(_integer(token, "a token id", least=0) for token in value)
        return Prompt(token_ids=token_ids, max_tokens=max_tokens)
    else:
        messages = _chat(key, value)

    if not messages or not trim(messages[-1]["content"]):
        return None
    if key != "conversations":  # ShareGPT's prompt is its first question and nothing else
        messages = _with_system_message(messages, fields)
    return Prompt(tuple(messages), max_tokens=max_tokens, template_kwargs=_template_kwargs(fields))


def request_fields(record: object) -> Fields:
    """A record's fields, with those of the request that a batch file wraps in it."""
    if isinstance(record, str):
        return {"prompt": record}
    if not isinstance(record, Mapping):
        raise wrong_value('a record must be a string or an object such as {"prompt": "Hi"}', record)
    fields = fields_of(record)
    return fields_of(fields.get("body", fields.get("params"))) | fields


def choose_field(fields: Fields, wanted: str | None) -> str:
    """The name of the field that holds the prompt."""
    if wanted:
        if field_name(wanted) not in fields:
            raise _ask_for_field(f"no {wanted} under the fields {str(list(fields))[:300]}")
        return field_name(wanted)
    for rank in (REQUEST_FIELDS, DATA_SET_FIELDS, GENERIC_FIELDS):
        if rank is GENERIC_FIELDS:
            _refuse_lone_turn(fields)
        present = [key for key in rank if key in fields]
        filled = [key for key in present if not is_empty(fields[key])]
        if len(filled) > 1 and rank is not REQUEST_FIELDS:
            raise _ask_for_field(f"{' or '.join(filled)} could be the prompt")
        if present:
            return filled[0] if filled else present[0]
    raise _ask_for_field(f"no prompt under the fields {str(list(fields))[:300]}")


def _ask_for_field(cause: str) -> BadInput:
    return BadInput(f"{cause}; choose one with --prompt-field", field="prompt_field")


def _refuse_lone_turn(fields: Fields) -> None:
    """A chat that was saved with one turn a record would have its answers sent as prompts."""
    for key in ("role", "from", "speaker"):
        role = chats.ROLES.get(field_name(str(fields.get(key))))
        if role in ("system", "assistant"):
            raise BadInput(
                f"this is the {role}'s turn of a chat, not a prompt; write the chat as one JSON "
                'record, {"messages": [...]}, or keep only the user\'s turns'
            )


def _chat(key: str, items: Sequence[object]) -> list[Message]:
    if key in ("conversations", "conversation"):  # ShareGPT, LMSYS
        return chats.first_user_turn(items)
    if key == "messages" or chats.is_turn(items[0]):  # OpenAI
        return chats.up_to_last_user_turn(items)
    if key == "turns":  # MT-Bench has strings, and Arena-Hard has objects
        return [_user(text_of(fields_of(items[0]).get("content", items[0])))]
    return [_user(text_of(list(items)))]  # OpenAI's parts of a text


def _whole_task(fields: Fields, key: str) -> str:
    """The text under `key`, joined with the other fields that are known to be part of it."""
    task = "\n\n".join(part for part in _parts_of_task(fields, key) if trim(part))
    if trim(task):
        _refuse_half_a_task(fields, key, task)
    return task


def _parts_of_task(fields: Fields, key: str) -> list[str]:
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
        ways = f"make it text, or send {key} alone with --prompt-field {key}"
        raise BadInput(f"{name} belongs to the prompt, but is not text; {ways}") from None


def _refuse_half_a_task(fields: Fields, key: str, task: str) -> None:
    """Refuse a record if a passage, or the choices of a question, would be left out of it."""
    passages = [*APPENDED_FIELDS, *PASSAGE_FIELDS]
    if key in ("question", "query"):
        passages.append("text")
    left_out = []
    for name in passages:
        passage = fields.get(name)
        if isinstance(passage, str) and text_of(passage).strip() not in task:
            left_out.append(name)
    if key != "prompt":  # beside a request's prompt, these hold its settings or its answers
        left_out += [name for name in CHOICE_FIELDS if not is_empty(fields.get(name))]
    if left_out:
        ways = f"join them in one field, or send {key} alone with --prompt-field {key}"
        raise BadInput(f"{left_out[0]} may be a part of the prompt beside {key}; {ways}")


def _user(text: str) -> Message:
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
            return _integer(fields[key], key, least=1)
    return None


def _template_kwargs(fields: Fields) -> dict[str, object] | None:
    """vLLM's `chat_template_kwargs`, and Qwen's switch, which some clients put beside it."""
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


def _integer(value: object, what: str, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise wrong_value(f"{what} must be an integer of at least {least}", value)
    return int(value)
