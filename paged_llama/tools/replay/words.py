"""Tokens as the page shows them, one to a slot."""

from paged_llama.base.terminal import printable
from paged_llama.model.tokenizer import Tokenizer
from paged_llama.text import AnswerText


def words_of(tokenizer: Tokenizer, tokens: list[int]) -> list[str]:
    """Each token's text. A character that is spread over several tokens goes to the last."""
    text = AnswerText(tokenizer.joined_bytes)
    words = []
    for token in tokens:
        text.add(token)
        words.append(printable(text.take()))
    return words


def quoted(word: str) -> str:
    """A word within a sentence, with the signs that the page's slots have for invisible ones."""
    if not word:
        return "“◇”"
    visible = word.replace("\n", "↵").strip() or "␣"
    return f"“{visible}”"
