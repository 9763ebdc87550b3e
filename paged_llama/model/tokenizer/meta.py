"""The `Tokenizer` for Llama 3's tokenizer.model, built on tiktoken.

The file holds only the vocabulary: a line for each token, with its bytes in base64 and its id.
Meta defines the control tokens, the word pattern and the chat format in code, so they are
constants here.
"""

import base64
import re
from collections.abc import Iterator
from pathlib import Path

from paged_llama.base.errors import BadInput
from paged_llama.model.tokenizer.base import Tokenizer, well_formed
from paged_llama.model.tokenizer.templates import ChatTemplate

TEXT_TOKENS = 128_000  # the size of the vocabulary. The control tokens' ids start here.
CONTROL_NAMES = [
    "begin_of_text",
    "end_of_text",
    "reserved_special_token_0",
    "reserved_special_token_1",
    "finetune_right_pad_id",
    "step_id",
    "start_header_id",
    "end_header_id",
    "eom_id",
    "eot_id",
    "python_tag",
    "image",
    *(f"reserved_special_token_{number}" for number in range(2, 246)),
]
# Text is first cut into words by this pattern, and no token spans two of them.
WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CHAT_TEMPLATE = (
    "<|begin_of_text|>"
    "{% for message in messages %}"
    "<|start_header_id|>{{ message.role }}<|end_header_id|>\n\n"
    "{{ message.content | trim }}<|eot_id|>"
    "{% endfor %}"
    "<|start_header_id|>assistant<|end_header_id|>{{ '\n\n' }}"
)
# tiktoken overflows its stack on a very long run of whitespace, so runs are cut to this length.
LONGEST_BLANK_RUN = 25_000
_LONG_BLANK_RUN = re.compile(rf"(?<!\s)(\s{{{LONGEST_BLANK_RUN},}})")


class MetaTokenizer(Tokenizer):
    def __init__(self, path: Path) -> None:
        import tiktoken  # imported late, because most models do not need it

        self.bpe = tiktoken.Encoding(
            "llama3",
            pat_str=WORD_PATTERN,
            mergeable_ranks=_read_vocabulary(path),
            special_tokens={},
        )
        controls = {f"<|{name}|>": id_ for id_, name in enumerate(CONTROL_NAMES, TEXT_TOKENS)}
        template = ChatTemplate(CHAT_TEMPLATE, token_names={}, description="the chat template")
        super().__init__(controls, template)

    def _encode(self, text: str, controls: bool = False, start: bool = False) -> list[int]:
        ids = [self.controls["<|begin_of_text|>"]] if start else []
        if controls:
            return ids + self._encode_around_controls(text)
        for piece in _cut_up_long_blank_runs(well_formed(text)):
            ids += self.bpe.encode_ordinary(piece)
        return ids

    def _decode_token(self, token: int) -> bytes:
        return self.bpe.decode_single_token_bytes(token) if token < TEXT_TOKENS else b""


def _read_vocabulary(path: Path) -> dict[bytes, int]:
    try:
        lines = [line.split() for line in path.read_bytes().splitlines() if line]
        vocabulary = {base64.b64decode(token, validate=True): int(id_) for token, id_ in lines}
        if sorted(vocabulary.values()) != list(range(TEXT_TOKENS)):
            raise ValueError(f"it does not have {TEXT_TOKENS:,} tokens")
    except ValueError as error:
        raise BadInput(f"{path} is damaged, or is not Llama 3's ({error})") from error
    return vocabulary


def _cut_up_long_blank_runs(text: str) -> Iterator[str]:
    for piece in _LONG_BLANK_RUN.split(text):
        if piece.isspace():
            for start in range(0, len(piece), LONGEST_BLANK_RUN):
                yield piece[start : start + LONGEST_BLANK_RUN]
        else:
            yield piece
