"""Text to tokens and back. A user's text becomes a control token only if they ask for that."""

import base64
import json
import re
import secrets
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import tokenizers
from jinja2.exceptions import SecurityError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from paged_llama.base.errors import BadInput, first_line
from paged_llama.base.terminal import note
from paged_llama.model.checkpoint import refuse_lfs_pointer
from paged_llama.model.config import is_meta, read_json
from paged_llama.text import AnswerText

_ENDINGS = ("<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>")
_TOKENIZERS_1 = hasattr(tokenizers.Tokenizer, "compile")  # 1.0 changed the interface
# A byte-level vocabulary spells a byte as its Latin-1 letter, but these as U+0100 and onwards.
_UNPRINTABLE_BYTES = dict(enumerate([*range(33), *range(127, 161), 173], 256))


class Tokenizer(ABC):
    template: jinja2.Template | None
    source = "the chat template"  # in messages

    def __init__(self, controls: dict[str, int], names: dict[str, Any]) -> None:
        """`names` are what a chat template calls some control tokens, such as `eos_token`."""
        self.controls, self.names = controls, names
        self.name_of = {id_: name.encode() for name, id_ in controls.items()}
        # What a token adds to an answer, which leaves control tokens out.
        self.text_bytes = cache(lambda id_: b"" if id_ in self.name_of else self._bytes(id_))
        longest_first = sorted(controls, key=len, reverse=True)
        self.control_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self.beginnings = tuple({name[:end] for name in controls for end in range(1, len(name))})
        endings = *_ENDINGS, names.get("eos_token")
        self.stop_tokens = frozenset(controls[end] for end in endings if end in controls)

    @abstractmethod
    def _ids(self, text: str, controls: bool = False, start: bool = False) -> list[int]:
        """Tokenize, with or without parsing control tokens and adding the start token."""

    @abstractmethod
    def _bytes(self, token: int) -> bytes:
        """Those of any id but a control token's. A model may have ids with none."""

    def plain(self, text: str) -> list[int]:
        """Text alone, with no start token."""
        return self._ids(text)

    def encode(self, text: str, controls: bool = False, start: bool = True) -> list[int]:
        """Text to be continued, with one start token if the model has one.

        `controls` reads `<|eot_id|>` and its like as tokens, for text already in the chat template.
        """
        ids = self._ids(text, controls, start)
        doubled = controls and ids[:2] == 2 * self._ids("", start=start)[:1]
        return ids[1:] if doubled else ids

    def chat(self, messages: Iterable[Mapping[str, str]], /, **template_kwargs: Any) -> list[int]:
        """A conversation, up to the point where the assistant speaks."""
        if self.template is None:
            return self.encode("\n\n".join(message["content"] for message in messages))
        # The template mixes its own control tokens with the user's text. Break up those in the
        # text with a mark beforehand, so that the two can be told apart afterwards.
        mark = secrets.token_hex(16)

        def disarm(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {disarm(key): disarm(item) for key, item in value.items()}
            if not isinstance(value, str):
                return list(map(disarm, value)) if isinstance(value, list) else value
            text = self.control_pattern.sub(lambda m: m[0][0] + mark + m[0][1:], value)
            body = text.rstrip()  # which the next text in the template could complete
            return body + mark + text[len(body) :] if body.endswith(self.beginnings) else text

        names = self.names | {"add_generation_prompt": True} | disarm(template_kwargs)
        try:
            text = self.template.render(messages=disarm(list(messages)), **names)
        except Exception as error:
            what = "reaches outside its sandbox" if isinstance(error, SecurityError) else "failed"
            raise BadInput(f"{self.source} {what} ({first_line(error)})") from error
        bare = text.replace(mark, "")
        harmless = self.control_pattern.findall(bare) == self.control_pattern.findall(text)
        return self._ids(bare, controls=True) if harmless else self._around_controls(text, mark)

    def has_controls(self, text: str) -> bool:
        return bool(self.control_pattern.search(text))

    def _around_controls(self, text: str, mark: str = "") -> list[int]:
        """Parse the control tokens, but not those that `mark` breaks up."""
        ids: list[int] = []
        for index, piece in enumerate(self.control_pattern.split(text)):
            ids += [self.controls[piece]] if index % 2 else self.plain(piece.replace(mark, ""))
        return ids

    def token_bytes(self, token: int) -> bytes:
        """They may be a part of a character. A control token's are its name."""
        return self.name_of.get(token) or self.text_bytes(token)

    def token_name(self, token: int) -> str:
        """Its text, or as OpenAI writes a part of a character: `bytes:\\xf0\\x9f`."""
        data = self.token_bytes(token)
        text = data.decode(errors="backslashreplace")
        return text if text.encode() == data else f"bytes:{text}"

    def joined_bytes(self, ids: list[int]) -> bytes:
        return b"".join(map(self.text_bytes, ids))

    def continuation(self, ids: list[int]) -> str:
        """The text that these ids add to some earlier text."""
        return self.joined_bytes(ids).decode(errors="replace")

    def decode(self, ids: list[int]) -> str:
        """The text of these ids, with nothing before them."""
        return self.continuation(ids)

    def offsets(self, ids: list[int], text: str) -> Iterator[int]:
        """Where each of a prompt's tokens begins in its text."""

        def written(token: int) -> bytes:  # not so a start token or a space that `encode` added
            data = self.token_bytes(token)
            there = text.startswith(data.decode(errors="ignore"), so_far.length)
            return data if there else self.text_bytes(token).removeprefix(b" ")

        so_far = AnswerText(lambda new: written(*new))
        for token in ids:
            so_far.add(token)
            yield so_far.offset


def _well_formed(text: str) -> str:
    """Replace half characters, which JSON and command lines can carry and tokenizers reject."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class MetaTokenizer(Tokenizer):
    """Llama 3's tokenizer.model: a line for each token, in base64, and its rank."""

    # Constants of the format.
    PATTERN = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    CONTROLS = (
        "begin_of_text end_of_text reserved_special_token_0 reserved_special_token_1 "
        "finetune_right_pad_id step_id start_header_id end_header_id eom_id eot_id python_tag image"
    )
    template = jinja2.Template(
        "<|begin_of_text|>{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>"
        "\n\n{{ m.content | trim }}<|eot_id|>{% endfor %}"
        "<|start_header_id|>assistant<|end_header_id|>{{ '\n\n' }}"
    )

    def __init__(self, path: Path) -> None:
        import tiktoken

        try:
            lines = (line.split() for line in path.read_bytes().splitlines() if line)
            ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
            if len(ranks) != 128_000 or set(ranks.values()) != set(range(128_000)):
                raise ValueError("it does not have 128,000 tokens")
        except ValueError as error:
            raise BadInput(f"{path} is damaged, or is not Llama 3's ({error})") from error
        self.bpe = tiktoken.Encoding(
            "llama3", pat_str=self.PATTERN, mergeable_ranks=ranks, special_tokens={}
        )
        names = self.CONTROLS.split() + [f"reserved_special_token_{n}" for n in range(2, 246)]
        super().__init__({f"<|{name}|>": id_ for id_, name in enumerate(names, len(ranks))}, {})

    def _ids(self, text: str, controls: bool = False, start: bool = False) -> list[int]:
        ids = [self.controls["<|begin_of_text|>"]] if start else []
        if controls:
            return ids + self._around_controls(text)
        # tiktoken's pattern overflows its stack on a huge run of blanks, so such a run is cut up.
        pieces = re.split(r"(?<!\s)(\s{25000,})", _well_formed(text))
        for index, piece in enumerate(pieces):
            size = 25_000 if index % 2 else max(len(piece), 1)
            for at in range(0, len(piece), size):
                ids += self.bpe.encode_ordinary(piece[at : at + size])
        return ids

    def _bytes(self, token: int) -> bytes:
        return self.bpe.decode_single_token_bytes(token) if token < self.bpe.n_vocab else b""


class _Sandbox(ImmutableSandboxedEnvironment):
    """A chat template is a program that came with a download."""

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        raise SecurityError(f"it asks for the attribute {attribute!r}")  # Jinja would print nothing


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _read_template(file: Path, settings: dict[str, Any]) -> jinja2.Template | None:
    """The chat template, with the names that transformers gives to one."""
    source = file.read_text("utf-8-sig") if file.exists() else settings.get("chat_template")
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}["default"]
    # {% generation %} marks the assistant's words for training. Like `with`, it adds no text.
    source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", source or "")
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    sandbox.globals.update(tools=None, documents=None, raise_exception=_raise_exception)
    sandbox.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
    sandbox.filters["tojson"] = lambda x, **how: json.dumps(x, **{"ensure_ascii": False} | how)
    return sandbox.from_string(source) if source else None


def _read_tokenizer(path: Path, settings: dict[str, Any]) -> Any:
    """tokenizer.json, changed as transformers changes it on loading."""
    raw: dict[str, Any] = json.loads(path.read_bytes()) | {"truncation": None, "padding": None}
    llama_2 = str(settings.get("tokenizer_class")).startswith("LlamaTokenizer")
    if llama_2 and raw["model"].get("byte_fallback"):
        # Older files add a space after each control token too, which only `legacy` keeps.
        where = "always" if settings.get("legacy") else "first"
        where = "never" if settings.get("add_prefix_space") is False else where
        spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": where, "split": False}
        raw |= {"normalizer": None, "pre_tokenizer": spaces}
    inner = tokenizers.Tokenizer.from_str(json.dumps(raw))
    known = {token["content"] for token in raw.get("added_tokens", ())}
    listed = sorted((settings.get("added_tokens_decoder") or {}).items(), key=lambda p: int(p[0]))
    inner.add_tokens([tokenizers.AddedToken(**t) for _, t in listed if t["content"] not in known])
    return inner


class HuggingFaceTokenizer(Tokenizer):
    """tokenizer.json, and the chat template beside it."""

    def __init__(self, path: Path) -> None:
        self.source, self.lock = f"the chat template in {path.parent}", threading.Lock()
        settings = read_json(path.with_name("tokenizer_config.json"))
        if "added_tokens_decoder" not in settings:  # an older layout
            settings |= read_json(path.with_name("special_tokens_map.json"))
        names = {
            name: value.get("content") if isinstance(value, dict) else value
            for name, value in settings.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        try:
            inner = _read_tokenizer(path, settings)
            self.inner = inner.compile() if _TOKENIZERS_1 else inner
        except Exception as error:  # the library raises nothing more specific
            raise BadInput(f"{path} is damaged ({first_line(error)})") from error
        added = self.inner.added_tokens if _TOKENIZERS_1 else inner.get_added_tokens_decoder()
        controls = {token.content: id_ for id_, token in added.items() if token.special}
        super().__init__(controls, names)
        self.anchor = self.plain("a")
        try:
            self.template = _read_template(path.with_name("chat_template.jinja"), settings)
        except Exception as error:
            raise BadInput(f"{self.source} cannot be read ({first_line(error)})") from error
        if self.template is None:
            note(f"{path.parent} has no chat template, so a prompt is continued as it stands")

    def _ids(self, text: str, controls: bool = False, start: bool = False) -> list[int]:
        text, how = _well_formed(text), {"add_special_tokens": start}
        if _TOKENIZERS_1:
            return list(self.inner.encode(text, encode_special_tokens=not controls, **how).ids)
        with self.lock:  # the switch is shared by all threads
            self.inner.encode_special_tokens = not controls
            return list(self.inner.encode(text, **how).ids)

    def decode(self, ids: list[int]) -> str:
        return str(self.inner.decode(ids, skip_special_tokens=True))

    def _bytes(self, token: int) -> bytes:
        # Llama 2's decoder drops a leading space, so it is given something to follow.
        text = self.decode([*self.anchor, token])[len(self.decode(self.anchor)) :]
        if "\ufffd" not in text or "\ufffd" in (piece := self.inner.id_to_token(token)):
            return text.encode()
        if piece.startswith("<0x"):  # how Llama 2's vocabulary spells a byte
            return bytes.fromhex(piece[3:5])
        return str(piece).translate(_UNPRINTABLE_BYTES).encode("latin-1")


def load_tokenizer(folder: Path) -> Tokenizer:
    names = ["tokenizer.json", "tokenizer.model", "original/tokenizer.model"]
    if is_meta(folder):
        names.insert(0, "tokenizer.model")
    for path in (folder / name for name in names):
        if path.is_file():
            refuse_lfs_pointer(path)
            return HuggingFaceTokenizer(path) if path.suffix == ".json" else MetaTokenizer(path)
    raise BadInput(f"{folder} has no tokenizer: neither tokenizer.json nor tokenizer.model")
