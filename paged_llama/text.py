"""Incremental detokenization: an answer's text, decoded one token at a time.

Streaming and stop strings need the text before the answer has ended. A `Request` (request.py)
keeps an `AnswerText` for each of its answers, and adds each new token to it.
"""

import codecs
from collections.abc import Callable, Sequence

# Turns token ids into UTF-8 bytes. A token may hold only some of a character's bytes.
Decode = Callable[[list[int]], bytes]


def _continues_a_character(data: bytes) -> bool:
    """In UTF-8, each byte of a character after its first has the form 10xxxxxx."""
    return data[0] >> 6 == 0b10


class AnswerText:
    """The text of one answer. It is append-only, because streamed text cannot be retracted.

    Two things are therefore held back until later tokens arrive: an incomplete UTF-8 character,
    and a suffix that may turn out to be the start of a stop string.
    """

    def __init__(self, decode: Decode, stop: Sequence[str] = ()) -> None:
        self.decode = decode
        self.stop = stop
        self.stopped = False  # whether a stop string was found. The text ends just before it.
        self.length = 0  # in whole characters, including those held back
        self.offset = 0  # the index of the character in which the latest token begins
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held_back = ""  # the suffix that may be the start of a stop string
        self._pieces: list[str] = []  # the text before that suffix
        self._pieces_taken = 0  # how many pieces `take` has returned

    def __str__(self) -> str:
        return "".join(self._pieces)

    def add(self, token: int) -> None:
        data = self.decode([token])
        pending_bytes, _ = self._utf8.getstate()  # of an incomplete character
        self.offset = self.length
        if pending_bytes and data and not _continues_a_character(data):
            self.offset += 1  # the pending bytes become U+FFFD, and this token begins after that
        self._append(self._utf8.decode(data))

    def end(self) -> None:
        """Release whatever is held back. Call this after the last token."""
        self._append(self._utf8.decode(b"", final=True))
        self._pieces.append(self._held_back)
        self._held_back = ""

    def take(self) -> str:
        """Return the text that is new since the last call."""
        new_pieces = self._pieces[self._pieces_taken :]
        self._pieces_taken = len(self._pieces)
        return "".join(new_pieces)

    def _append(self, characters: str) -> None:
        if self.stopped:
            return
        self.length += len(characters)
        text = self._held_back + characters
        stop_indices = [text.index(stop) for stop in self.stop if stop in text]
        if stop_indices:
            self._pieces.append(text[: min(stop_indices)])
            self._held_back = ""
            self.stopped = True
        else:
            start = self._partial_stop_start(text)
            self._pieces.append(text[:start])
            self._held_back = text[start:]

    def _partial_stop_start(self, text: str) -> int:
        """The index of the longest suffix that is a prefix of a stop string, or else len(text)."""
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self.stop):
                return start
        return len(text)
