"""Prompt files: a JSON array, JSON Lines, or plain text with one prompt a line.

A file is read one record at a time, so a few prompts cost the same from a file of any size.
"""

import json
import re
import reprlib
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import PurePath

from paged_llama.errors import BadInput, note
from paged_llama.limits import MAX_NESTING, MAX_PROMPT_CHARS, MAX_RECORD_BYTES
from paged_llama.textfile import display_name, utf8_chunks

SMALL_FILE_BYTES = 4_000_000  # below this, checking a file to its end costs little

_FORMS = ("prompt_token_ids", "messages", "conversations", "prompt")  # the most exact comes first
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
}
_NO_TURN = 'no human turn (one from "human" or "user")'
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")


@dataclass(frozen=True)
class Prompt:
    """A chat to go through the chat template, or token ids to be used as they stand."""

    messages: tuple[dict[str, str], ...] = ()
    token_ids: tuple[int, ...] = ()
    max_tokens: int | None = None


def read_prompts(path: str, count: int) -> list[Prompt]:
    """The first `count` usable records, or all if there are fewer. "-" is standard input."""
    name, suffix = display_name(path), PurePath(path).suffix.lower()
    prompts: list[Prompt] = []
    skipped = 0
    with closing(utf8_chunks(path)) as chunks:
        source = _Source(chunks, name)
        small = not source.fill(SMALL_FILE_BYTES)
        for where, record in _records(source, suffix):
            try:
                prompt = parse_record(record)
            except BadInput as error:
                raise BadInput(f"{where}: {error}") from None
            if prompt is None:
                skipped += 1
            elif len(prompts) < count:
                prompts.append(prompt)
            if len(prompts) >= count and not small:
                break
    if count > 0 and not prompts:
        cause = f"every record is empty or has {_NO_TURN}" if skipped else "it is empty"
        raise BadInput(f"{name} has no prompts: {cause}; add one, or name another file")
    if skipped:
        records = "1 record that is empty or has"
        if skipped > 1:
            records = f"{skipped:,} records that are empty or have"
        note(f"{name}: skipped {records} {_NO_TURN}")
    return prompts


# One record


def parse_record(record: object) -> Prompt | None:
    """The prompt in one record, or None if the record is empty or has no human turn."""
    if record is None or record in ({}, []):
        return None
    if isinstance(record, str):
        record = {"prompt": record}
    fields = _fields(record, 'a record must be a string or an object such as {"prompt": "Hi"}')
    forms = [form for form in _FORMS if form in fields]
    if not forms:
        raise BadInput(
            f"no prompt under the keys {reprlib.repr(list(fields))}; "
            f"give each record one of {', '.join(_FORMS)}"
        )
    max_tokens = fields.get("max_tokens")
    if max_tokens is not None:
        max_tokens = _integer(max_tokens, "max_tokens", least=1)

    # A table exported as JSON has every column in every row, the unused ones empty.
    form = next((form for form in forms if fields[form] not in (None, "", [])), None)
    if form is None:
        return None
    value = fields[form]
    if form == "prompt":
        messages = [{"role": "user", "content": _text(value)}]
    elif not isinstance(value, list | tuple):
        raise _wrong(f"{form} must be a list", value)
    elif form == "prompt_token_ids":
        token_ids = tuple(_integer(token, "a token id", least=0) for token in value)
        return Prompt(token_ids=token_ids, max_tokens=max_tokens) if token_ids else None
    elif form == "messages":
        messages = _up_to_last_user_turn([_turn(turn) for turn in value])
    else:
        asked = (content for role, content in map(_turn, value) if role == "user")
        messages = [{"role": "user", "content": _text(next(asked, None))}]
    if not messages or _blank(messages[-1]["content"]):
        return None
    return Prompt(messages=tuple(messages), max_tokens=max_tokens)


def _up_to_last_user_turn(turns: list[tuple[str, object]]) -> list[dict[str, str]]:
    for role, _ in turns:
        # Even in a turn that is cut: a misspelt "user" would silently lose the question.
        if role not in _ROLES:
            raise _wrong("a role must be system, user or assistant", role)
    while turns and turns[-1][0] != "user":
        turns.pop()
    return [{"role": role, "content": _text(content)} for role, content in turns]


def _turn(turn: object) -> tuple[str, object]:
    """Role and content. Data sets mix ShareGPT's names for the two with OpenAI's."""
    rule = 'a turn must have "role" and "content", or "from" and "value"'
    fields = _fields(turn, rule)
    role = fields.get("role", fields.get("from"))
    if not isinstance(role, str) or not fields.keys() & {"content", "value"}:
        raise _wrong(rule, turn)
    return _ROLES.get(role.strip().lower(), role), fields.get("content", fields.get("value"))


def _text(content: object) -> str:
    if content is None:
        return ""
    if isinstance(content, list):
        rule = 'a part must be text, as in {"type": "text", "text": "Hi"}'
        texts = []
        for part in content:
            if not isinstance(text := _fields(part, rule).get("text"), str):
                raise _wrong(rule, part)
            texts.append(text)
        content = "\n".join(texts)
    if not isinstance(content, str):
        raise _wrong("a prompt must be text in double quotes", content)
    # JSON can spell half of an emoji, which no tokenizer accepts.
    return re.sub("[\ud800-\udfff]", "\ufffd", content)


def _blank(text: str) -> bool:
    """An over-long run of spaces is no slip of the hand: it goes on, to be refused as too long."""
    return len(text) <= MAX_PROMPT_CHARS and not text.strip()


def _fields(value: object, rule: str) -> dict[str, object]:
    if not isinstance(value, dict):
        raise _wrong(rule, value)
    return {str(key).strip().lower(): item for key, item in value.items()}


def _integer(value: object, what: str, least: int) -> int:
    if type(value) is not int or value < least:  # isinstance would let True through
        raise _wrong(f"{what} must be an integer of at least {least}", value)
    return value


def _wrong(rule: str, value: object) -> BadInput:
    return BadInput(f"{rule}, not {reprlib.repr(value)}")


# From a file to its records

_SPACE = re.compile(rb"[ \t\n]{1,65536}|\xef\xbb\xbf")  # joined files keep their byte-order marks
_STRUCTURE = re.compile(rb'\\.|["\[\]{}\n]')
_WORD = re.compile(rb"[-+.\w]{0,64}")


class _Source:
    """The part of a file that is read and not yet used, and the place where it starts."""

    def __init__(self, chunks: Iterator[bytes], name: str) -> None:
        self.chunks, self.name = chunks, name
        self.data = bytearray()
        self.line = self.column = 1

    def where(self) -> str:
        return f"{self.name}, line {self.line}"

    def fill(self, size: int) -> bool:
        """Read on until `size` bytes are at hand. False if the file ends first."""
        while len(self.data) < size and (chunk := next(self.chunks, b"")):
            self.data += chunk
        return len(self.data) >= size

    def take(self, size: int) -> str:
        text = self.data[:size].decode()
        del self.data[:size]
        self.line += text.count("\n")
        self.column = len(text) - text.rfind("\n") if "\n" in text else self.column + len(text)
        return text

    def peek(self) -> bytes:
        """The next byte after white space; empty at the end of the file."""
        self.fill(1)
        while space := _SPACE.match(self.data):
            self.take(space.end())
            self.fill(1)
        return bytes(self.data[:1])


def _records(source: _Source, suffix: str) -> Iterator[tuple[str, object]]:
    """Each record, after the words that locate it in a message."""
    if source.data.startswith(b"version https://git-lfs"):
        raise BadInput(f"{source.name} is a Git LFS pointer; fetch the file with `git lfs pull`")
    if suffix in (".csv", ".tsv"):  # as plain text, its header and commas would become prompts
        raise BadInput(f"{source.name} is a table; save its prompts as .txt, one a line, or JSON")
    start = source.data.lstrip()[:65_536].decode(errors="ignore")
    if suffix in _JSON_SUFFIXES:
        hint = "" if start.startswith(("[", "{")) else " (or, if it is plain text, name it .txt)"
    elif _looks_like_json(start, suffix):
        hint = " (or, if it is plain text, write its prompts as JSON strings)"
    else:
        return _text_records(source)
    return _json_records(source, hint)


def _looks_like_json(start: str, suffix: str) -> bool:
    """Judge by shape and not by parsing, so that damaged JSON counts as JSON."""
    lines = [line.strip() for line in start.split("\n") if line.strip()]
    if not lines:
        return False
    first = lines[0]
    key = re.compile(rf"""["']({"|".join(_FORMS)}|from|role)["']\s*:""", re.IGNORECASE)
    # Any line can give it away, since the damage may be at the top.
    if any(line in ("[", "]") or (line[0] in '[{"' and key.search(line)) for line in lines):
        return True
    if suffix != ".txt" and key.search(first):
        return True
    lines = [re.sub(r"\\.", "_", line) for line in lines]  # an escaped quote closes nothing
    quotes = lines[0].count('"')
    if first[0] == '"':
        whole = any(re.fullmatch(r'"[^"]*"[,\]]?', line) for line in lines)
        return all(line[0] == '"' for line in lines) and (whole or quotes == 1)
    words_after = re.search(r'[\]}][\s:,.?-]+\w[^"\[\]{}]*$', first[-1000:])
    if suffix == ".txt" and words_after and quotes % 2 == 0:  # as in `{"a": 1} means what?`
        return False
    opening = r"""\[\s*(["'“{\[\]]|/[/*]|null|[-\d\s,\]]*$)|\{\s*(["'“}]|/[/*]|\w+\s*:|$)"""
    return bool(re.match(opening, start))


def _text_records(source: _Source) -> Iterator[tuple[str, object]]:
    while source.fill(1):
        where, searched = source.where(), 0
        while (end := source.data.find(b"\n", searched)) < 0:
            searched = end = len(source.data)
            if end > MAX_RECORD_BYTES or not source.fill(end + 1):
                break
        if end > MAX_RECORD_BYTES:
            raise BadInput(f"{where}: longer than {MAX_RECORD_BYTES:,} bytes; shorten or split it")
        line = source.take(end + 1).removesuffix("\n").removeprefix("\ufeff")
        if not _blank(line):
            yield where, line if len(line) > MAX_PROMPT_CHARS else line.strip()


def _json_records(source: _Source, hint: str) -> Iterator[tuple[str, object]]:
    def damaged(cause: str) -> BadInput:
        if not source.peek():
            return _cut_off(source.where(), hint)
        return _not_json(source.where(), source.column, cause, hint)

    array = source.peek() == b"["
    if array:
        source.take(1)
    last, number = b"]" if array else b"", 0
    while source.peek() != last:
        if array and number:
            if source.peek() != b",":
                raise damaged("a comma or ] is missing")
            source.take(1)
        if source.peek() in (b"", b"]", b","):
            raise damaged("a comma or bracket too many")
        number += 1
        where = f"{source.where()}, record {number}"
        yield where, _json_value(source, where, hint)
        line = source.line
        if not array and source.peek() and source.line == line:
            raise damaged("more follows the record on its line, with no [ ] around the file")
    source.take(1)
    if source.peek():
        raise damaged("more follows the ] that ends the array")


def _json_value(source: _Source, where: str, hint: str) -> object:
    line, column = source.line, source.column
    size = _value_size(source, where)
    text = source.take(len(source.data) if size is None else size)
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        where = f"{source.name}, line {line + error.lineno - 1}"
        if size is None and "\n" not in text[error.pos :].rstrip():
            raise _cut_off(where, hint) from None
        column = error.colno + (column - 1 if error.lineno == 1 else 0)
        # The text at fault says more than the parser does about a comment or a code fence.
        found = (text[error.pos :][:20] + source.data[:20].decode(errors="ignore"))[:20]
        cause = f"{error.msg[0].lower()}{error.msg[1:].removesuffix(' at')} at {found!r}"
        raise _not_json(where, column, cause, hint) from None
    except ValueError:  # Python's own bound on the digits of an integer
        raise BadInput(f"{where}: a number has thousands of digits; correct it") from None


def _value_size(source: _Source, where: str) -> int | None:
    """The bytes in the next JSON value, or None if the file ends inside it.

    Finding the end first applies the limits before any object is built, which matters because
    parsed JSON can take twenty times the memory of its text.
    """
    if source.data[0] not in b'"[{':
        source.fill(64)
        return len(_WORD.findall(source.data[:64])[0])
    depth, quoted, end = 0, False, 0
    while True:
        for match in _STRUCTURE.finditer(source.data, end, MAX_RECORD_BYTES):
            mark, end = match[0], match.end()
            if mark == b'"':
                quoted = not quoted
            elif quoted:
                if mark == b"\n":  # no JSON string holds one; the parser says what went wrong
                    return end
            elif mark in (b"[", b"{"):
                depth += 1
                if depth > MAX_NESTING:
                    raise BadInput(
                        f"{where}: nested more than {MAX_NESTING} deep; flatten it, "
                        "or add the missing closing brackets"
                    )
            elif mark in (b"]", b"}"):
                depth -= 1
            if depth == 0 and not quoted:
                return end
        if len(source.data) > MAX_RECORD_BYTES:
            raise BadInput(
                f"{where}: longer than {MAX_RECORD_BYTES:,} bytes; shorten it, "
                "or add the missing closing bracket"
            )
        end = max(end, len(source.data) - 1)  # the last byte may be half of an escape
        if not source.fill(len(source.data) + 1):
            return None


def _cut_off(where: str, hint: str) -> BadInput:
    return BadInput(
        f"{where}: the JSON is cut off; get a whole copy, or close its quotes and brackets{hint}"
    )


def _not_json(where: str, column: int, cause: str, hint: str) -> BadInput:
    return BadInput(f"{where}, column {column}: not valid JSON ({cause}); correct it{hint}")
