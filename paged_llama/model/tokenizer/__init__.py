"""Text to tokens and back, with Hugging Face's tokenizer.json or Meta's tokenizer.model."""

from paged_llama.model.tokenizer.base import Tokenizer
from paged_llama.model.tokenizer.hugging_face import HuggingFaceTokenizer
from paged_llama.model.tokenizer.loader import load_tokenizer
from paged_llama.model.tokenizer.meta import MetaTokenizer

__all__ = ["HuggingFaceTokenizer", "MetaTokenizer", "Tokenizer", "load_tokenizer"]
