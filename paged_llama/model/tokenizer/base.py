"""What every tokenizer does, whichever library is behind it.

A *control token*, such as `<|eot_id|>`, marks where a turn begins or ends. A user's text never
becomes one unless they ask for that, or else a prompt could end its own turn and forge the next.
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
        self.template = template
        endings = [*END_TOKENS, eos_token]
        self.stop_tokens = frozenset(id_ for name, id_ in controls.items() if name in endings)

        longest_first = sorted(controls, key=len, reverse=True)
        any_control = "|".join(re.escape(name) for name in longest_first) or _MATCHES_NOTHING
        self.control_pattern = re.compile(f"({any_control})")
        prefixes = {name[:end] for name in controls for end in range(1, len(name))}
        self._control_prefixes = tuple(prefixes)
        self._control_names = {id_: name.encode() for name, id_ in controls.items()}
        self._cached_bytes = cache(self._bytes)

    @abstractmethod
    def _ids(self, text: str, controls: bool = False, start: bool = False) -> list[int]:
        """Tokenize, with or without parsing control tokens and adding the start token."""

    @abstractmethod
    def _bytes(self, token: int) -> bytes:
        """The bytes of a token other than a control token, or b"" for an id that is not in use."""

    # ---- Text to tokens

    def plain(self, text: str) -> list[int]:
        """Text alone, with no start token."""
        return self._ids(text)

    def encode(self, text: str, controls: bool = False, start: bool = True) -> list[int]:
        """Text to be continued, with one start token if the model has one.

        `controls` reads `<|eot_id|>` and its like as tokens, for text already in the chat template.
        """
        ids = self._ids(text, controls, start)
        if controls:
            start_token = self._ids("", start=start)[:1]
            if ids[:2] == 2 * start_token:  # the text had its own
                return ids[1:]
        return ids

    def has_controls(self, text: str) -> bool:
        return bool(self.control_pattern.search(text))

    def chat(
        self, messages: Iterable[Mapping[str, str]], /, **template_kwargs: object
    ) -> list[int]:
        """A conversation, up to the point where the assistant speaks."""
        if self.template is None:
            return self.encode("\n\n".join(message["content"] for message in messages))
        # The template mixes its own control tokens with the user's text. To tell them apart
        # afterwards, we first break up those in the user's text with a mark that nobody can guess.
        mark = secrets.token_hex(16)
        variables = {**template_kwargs, "messages": list(messages)}
        escaped = {name: self._escape(value, mark) for name, value in variables.items()}
        marked_text = self.template.render(escaped)
        text = marked_text.replace(mark, "")
        if self.control_pattern.findall(text) == self.control_pattern.findall(marked_text):
            return self._ids(text, controls=True)  # all of them are the template's own
        return self._ids_around_controls(marked_text, mark)

    def _escape(self, value: object, mark: str) -> object:
        """A copy of a template's variable, with `mark` inside each control token of its strings."""
        if isinstance(value, Mapping):
            return {self._escape(k, mark): self._escape(v, mark) for k, v in value.items()}
        if isinstance(value, list):
            return [self._escape(item, mark) for item in value]
        if not isinstance(value, str):
            return value
        text = self.control_pattern.sub(lambda name: name[0][0] + mark + name[0][1:], value)
        # The text may also end in half a control token, which the next text could complete. The
        # mark goes before any final spaces, so that a template can still trim them.
        stripped = text.rstrip()
        if stripped.endswith(self._control_prefixes):
            return stripped + mark + text[len(stripped) :]
        return text

    def _ids_around_controls(self, text: str, mark: str = "") -> list[int]:
        """Parse the control tokens, but not those that `mark` breaks up."""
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
        """What a token adds to an answer: perhaps a part of a character, or nothing."""
        return b"" if token in self._control_names else self._cached_bytes(token)

    def token_bytes(self, token: int) -> bytes:
        """The same, but a control token gives its name."""
        return self._control_names.get(token) or self._cached_bytes(token)

    def token_name(self, token: int) -> str:
        """A token's text or, for a part of a character, OpenAI's spelling: `bytes:\\xf0\\x9f`."""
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

        def bytes_in_text(new_tokens: list[int]) -> bytes:
            (token,) = new_tokens
            data = self.token_bytes(token)
            if text.startswith(data.decode(errors="ignore"), so_far.length):
                return data
            # `encode` added something that the text lacks: a start token, or a leading space.
            return self.text_bytes(token).removeprefix(b" ")

        so_far = AnswerText(bytes_in_text)
        for token in ids:
            so_far.add(token)
            yield so_far.offset


def well_formed(text: str) -> str:
    """Replace half characters, which JSON and command lines can carry and tokenizers reject."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
