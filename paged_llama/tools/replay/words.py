"""The text of single tokens, which the page shows in their slots and calls "words"."""

from paged_llama.base.terminal import printable
from paged_llama.model.tokenizer import Tokenizer
from paged_llama.text import AnswerText


def words_of(tokenizer: Tokenizer, tokens: list[int]) -> list[str]:
    """Each token's text. If a character spans several tokens, the last of them gets it."""
    text = AnswerText(tokenizer.joined_bytes)
    words = []
    for token in tokens:
        text.add(token)
        words.append(printable(text.take()))
    return words


def quoted(word: str) -> str:
    """A token's text in quotes. Invisible text gets the same signs as in page/scripts/text.js."""
    if not word:
        return "“◇”"
    visible = word.replace("\n", "↵").strip() or "␣"
    return f"“{visible}”"
