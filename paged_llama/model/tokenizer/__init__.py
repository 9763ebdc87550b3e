"""Text to tokens and back.

base.py            `Tokenizer`, the interface and the logic that both formats share
hugging_face.py    the subclass for tokenizer.json
meta.py            the subclass for tokenizer.model
templates.py       chat templates
loader.py          `load_tokenizer`, which picks the subclass
"""

from paged_llama.model.tokenizer.base import Tokenizer
from paged_llama.model.tokenizer.hugging_face import HuggingFaceTokenizer
from paged_llama.model.tokenizer.loader import load_tokenizer
from paged_llama.model.tokenizer.meta import MetaTokenizer

__all__ = ["HuggingFaceTokenizer", "MetaTokenizer", "Tokenizer", "load_tokenizer"]
