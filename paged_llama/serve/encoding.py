"""Incremental JSON encoding, for the replies that replies.py builds.

Python's JSON encoder holds the global interpreter lock (GIL) for a whole call. A reply can have a
million log-probabilities, and encoding them in one call would pause the engine and every other
client. So each token's entry is encoded when the token arrives and is kept in an `EncodedList`.
`to_json` then only has to join those strings.
"""

import json
from collections.abc import Iterable
from typing import Any

Json = dict[str, Any]

# Non-ASCII characters are escaped, so a client cannot mistake one such as U+2028 for the line
# break that ends a server-sent event.
_encode = json.JSONEncoder(separators=(",", ":")).encode


class EncodedList:
    """A JSON array that keeps its items as JSON text."""

    def __init__(self, items: Iterable[object]) -> None:
        self.items = [_encode(item) for item in items]


def to_json(value: object) -> str:
    """Like json.dumps, but `value` may contain an `EncodedList`. Dict keys are not escaped."""
    if isinstance(value, EncodedList):
        return "[" + ",".join(value.items) + "]"
    if isinstance(value, list):
        return "[" + ",".join(to_json(item) for item in value) + "]"
    if isinstance(value, dict):
        return "{" + ",".join(f'"{key}":{to_json(item)}' for key, item in value.items()) + "}"
    return _encode(value)
