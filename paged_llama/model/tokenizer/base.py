"""The base class of both tokenizers: encoding text and chats, and decoding tokens to bytes.

A subclass (hugging_face.py, meta.py) wraps a library, and supplies `_encode` and `_decode_token`.

A *control token*, such as `<|eot_id|>`, marks where a turn begins or ends. Hugging Face calls it a
special token. If a user's text contains such a name, it is encoded as ordinary text unless the
caller asks otherwise. A prompt could otherwise end its own turn and forge the next one.
"""

import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from functools import cache

from paged_llama.model.tokenizer.templates import ChatTemplate
from paged_llama.text import AnswerText

# These end an answer in Llama 3 and in ChatML, though a model's config may not list them.
END_TOKENS = ("<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>")
_MATCHES_NOTHING = "(?!)"


class Tokenizer(ABC):
    def __init__(
        self, controls: dict[str, int], template: ChatTemplate | None, eos_token: str | None = None
    ) -> None:
        self.controls = controls  # the id of each control token, by its name
        self.template = template  # None for a base model, which has no chat format
        endings = [*END_TOKENS, eos_token]
        self.stop_tokens = frozenset(id_ for name, id_ in controls.items() if name in endings)

        longest_first = sorted(controls, key=len, reverse=True)
        any_control = "|".join(re.escape(name) for name in longest_first) or _MATCHES_NOTHING
        self.control_pattern = re.compile(f"({any_control})")
        prefixes = {name[:end] for name in controls for end in range(1, len(name))}
        self._control_prefixes = tuple(prefixes)  # "<", "<|", "<|e" and so on
        self._control_names = {id_: name.encode() for name, id_ in controls.items()}
        self._cached_decode_token = cache(self._decode_token)

    @abstractmethod
    def _encode(self, text: str, controls: bool = False, start: bool = False) -> list[int]:
        """Tokenize. `controls` parses control tokens' names, and `start` adds the start token."""

    @abstractmethod
    def _decode_token(self, token: int) -> bytes:
        """The bytes of a token other than a control token, or b"" for an id that is not in use."""

    # ---- Text to tokens

    def plain(self, text: str) -> list[int]:
        """Encode ordinary text, with no start token and no control tokens."""
        return self._encode(text)

    def encode(self, text: str, controls: bool = False, start: bool = True) -> list[int]:
        """Encode a text for the model to continue. `start` adds the model's start token, if any.

        `controls` parses names such as `<|eot_id|>`, for text that is already in the chat format.
        """
        ids = self._encode(text, controls, start)
        if controls:
            # If the text began with the start token's name, the token is now there twice.
            start_ids = self._encode("", start=start)[:1]  # empty if none was added
            if ids[:2] == start_ids + start_ids:
                return ids[1:]
        return ids

    def has_controls(self, text: str) -> bool:
        return bool(self.control_pattern.search(text))

    def chat(
        self, messages: Iterable[Mapping[str, str]], /, **template_kwargs: object
    ) -> list[int]:
        """Encode a conversation with the chat template, up to where the assistant's turn begins."""
        if self.template is None:
            return self.encode("\n\n".join(message["content"] for message in messages))
        # The rendered text mixes the template's control tokens with the user's text. To tell them
        # apart, a random mark is first inserted into each control token's name that the user wrote:
        # "<|eot_id|>" becomes "<MARK|eot_id|>", which `control_pattern` does not match.
        mark = secrets.token_hex(16)
        variables = {**template_kwargs, "messages": list(messages)}
        escaped = {name: self._escape(value, mark) for name, value in variables.items()}
        marked_text = self.template.render(escaped)
        text = marked_text.replace(mark, "")
        if self.control_pattern.findall(text) == self.control_pattern.findall(marked_text):
            return self._encode(text, controls=True)  # the user wrote no control token
        return self._encode_around_controls(marked_text, mark)

    def _escape(self, value: object, mark: str) -> object:
        """A copy of a template's variable, with `mark` inside each control token of its strings."""
        if isinstance(value, Mapping):
            return {self._escape(k, mark): self._escape(v, mark) for k, v in value.items()}
        if isinstance(value, list):
            return [self._escape(item, mark) for item in value]
        if not isinstance(value, str):
            return value

        def insert_mark(match: re.Match[str]) -> str:
            name = match[0]
            return name[0] + mark + name[1:]

        text = self.control_pattern.sub(insert_mark, value)
        # The text may also end in half a control token, which the next text could complete. The
        # mark goes before any final spaces, so that a template can still trim them.
        stripped = text.rstrip()
        if stripped.endswith(self._control_prefixes):
            return stripped + mark + text[len(stripped) :]
        return text

    def _encode_around_controls(self, text: str, mark: str = "") -> list[int]:
        """Encode text with control tokens. A name with `mark` inside is encoded as plain text."""
        ids: list[int] = []
        for index, piece in enumerate(self.control_pattern.split(text)):
            is_control = index % 2 == 1  # split alternates between text and what it matched
            if is_control:
                ids.append(self.controls[piece])
            else:
                ids += self.plain(piece.replace(mark, ""))
        return ids

    # ---- Tokens to text

    def text_bytes(self, token: int) -> bytes:
        """A token's UTF-8 bytes, which may be part of a character. A control token gives b""."""
        return b"" if token in self._control_names else self._cached_decode_token(token)

    def token_bytes(self, token: int) -> bytes:
        """Like `text_bytes`, but a control token gives its name."""
        return self._control_names.get(token) or self._cached_decode_token(token)

    def token_name(self, token: int) -> str:
        """A token's text or, for a part of a character, OpenAI's spelling: `bytes:\\xf0\\x9f`."""
        data = self.token_bytes(token)
        text = data.decode(errors="backslashreplace")
        return text if text.encode() == data else f"bytes:{text}"

    def joined_bytes(self, ids: list[int]) -> bytes:
        return b"".join(map(self.text_bytes, ids))

    def continuation(self, ids: list[int]) -> str:
        """Decode ids that follow earlier text. A leading space is always kept."""
        return self.joined_bytes(ids).decode(errors="replace")

    def decode(self, ids: list[int]) -> str:
        """Decode ids that begin a text. Some tokenizers then drop a leading space."""
        return self.continuation(ids)

    def offsets(self, ids: list[int], text: str) -> Iterator[int]:
        """For each token of a prompt, the index in `text` of the character where it begins."""

        def bytes_in_text(new_tokens: list[int]) -> bytes:
            (token,) = new_tokens
            data = self.token_bytes(token)
            if text.startswith(data.decode(errors="ignore"), so_far.length):
                return data
            # `encode` added something that the text lacks: a start token, or a leading space.
            return self.text_bytes(token).removeprefix(b" ")

        # AnswerText counts characters correctly even where one character spans several tokens.
        so_far = AnswerText(bytes_in_text)
        for token in ids:
            so_far.add(token)
            yield so_far.offset


def well_formed(text: str) -> str:
    """Replace lone surrogates, which JSON and command lines can carry but tokenizers reject."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
