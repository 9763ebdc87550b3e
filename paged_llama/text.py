"""An answer's text, decoded as its tokens arrive. Streams and stop strings need that."""

import codecs
from collections.abc import Callable, Sequence

# The bytes that some tokens add to the text. A token may hold only a part of a character.
Decode = Callable[[list[int]], bytes]


def _continues_a_character(data: bytes) -> bool:
    """In UTF-8, each byte of a character after its first has the form 10xxxxxx."""
    return data[0] >> 6 == 0b10


class AnswerText:
    """Text that only ever grows, so that a client never has to take anything back.

    Two things are therefore held back until later tokens settle them: half a character, and an
    ending that may turn out to be the start of a stop string.
    """

    def __init__(self, decode: Decode, stop: Sequence[str] = ()) -> None:
        self.decode = decode
        self.stop = stop
        self.stopped = False  # whether the text has reached a stop string, which it leaves out
        self.length = 0  # in whole characters, including those held back
        self.offset = 0  # the index of the character in which the latest token begins
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held_back = ""
        self._pieces: list[str] = []
        self._pieces_taken = 0

    def __str__(self) -> str:
        return "".join(self._pieces)

    def add(self, token: int) -> None:
        data = self.decode([token])
        half_a_character, _ = self._utf8.getstate()
        self.offset = self.length
        if half_a_character and data and not _continues_a_character(data):
            self.offset += 1  # that half becomes U+FFFD, and this token begins after it
        self._append(self._utf8.decode(data))

    def end(self) -> None:
        """No more tokens will come, so nothing needs holding back."""
        self._append(self._utf8.decode(b"", final=True))
        self._pieces.append(self._held_back)
        self._held_back = ""

    def take(self) -> str:
        """What the text has gained since the last call."""
        new_pieces = self._pieces[self._pieces_taken :]
        self._pieces_taken = len(self._pieces)
        return "".join(new_pieces)

    def _append(self, characters: str) -> None:
        if self.stopped:
            return
        self.length += len(characters)
        text = self._held_back + characters
        stops_at = [text.index(stop) for stop in self.stop if stop in text]
        if stops_at:
            self._pieces.append(text[: min(stops_at)])
            self._held_back = ""
            self.stopped = True
        else:
            settled = self._settled_length(text)
            self._pieces.append(text[:settled])
            self._held_back = text[settled:]

    def _settled_length(self, text: str) -> int:
        """How much of `text` comes before any ending that a stop string begins with."""
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self.stop):
                return start
        return len(text)
