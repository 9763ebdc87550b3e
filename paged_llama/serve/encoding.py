"""JSON that is encoded a piece at a time.

Python's encoder holds the interpreter's lock for the whole of a call. A reply can have a million
log-probabilities, and encoding them in one call would stop the engine and every other client. So
each token's part is encoded as it arrives, and in the end the parts are only joined.
"""

import json
from collections.abc import Iterable
from typing import Any

Json = dict[str, Any]

# The output is ASCII, so no character in an answer can be taken for the end of a stream's event.
_encode = json.JSONEncoder(separators=(",", ":")).encode


class EncodedList:
    """A JSON array that keeps its items as JSON text."""

    def __init__(self, items: Iterable[object]) -> None:
        self.items = [_encode(item) for item in items]


def to_json(value: object) -> str:
    """As json.dumps, for a value that may hold an `EncodedList`. Keys are plain words."""
    if isinstance(value, EncodedList):
        return "[" + ",".join(value.items) + "]"
    if isinstance(value, list):
        return "[" + ",".join(to_json(item) for item in value) + "]"
    if isinstance(value, dict):
        return "{" + ",".join(f'"{key}":{to_json(item)}' for key, item in value.items()) + "}"
    return _encode(value)
